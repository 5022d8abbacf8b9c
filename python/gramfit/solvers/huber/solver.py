"""From the least-squares solution to the Huber solution and its covariance.

The covariance comes from Huber's pseudo-observations f·θ + (K / m)·ψ(r). Here ψ clips sqrt(w) r at
the cutoff, m is the share of the n rows that it leaves unchanged, and K = 1 + p (1 - m) / (n m) for
p parameters. Their least-squares fit is θ, and its classical covariance is Huber's H1. So the
Solution holds their moments and factor, and inference needs no case of its own.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from gramfit.core.double_double import to_float64
from gramfit.core.errors import ConvergenceWarning, warn
from gramfit.core.huber import Huber, HuberScale
from gramfit.core.solution import Solution
from gramfit.core.types import Float64Array
from gramfit.design.splits import read_targets
from gramfit.inputs.arrays import ArrayColumns
from gramfit.inputs.dataset import Dataset
from gramfit.solvers.huber.iteration import MAX_ITERATIONS, HuberIteration, TargetFit
from gramfit.solvers.huber.rows import Residuals, make_converted_problem
from gramfit.solvers.problem import MemoryProblem, SourceProblem
from gramfit.solvers.protocol import SolveFunction

type ResidualFunction = Callable[[Dataset], list[Residuals]]
type _RowSummary = tuple[float, Float64Array]  # Σ ln w, and each target's least |y| above 0


def solve_huber(problem: SourceProblem, solve: SolveFunction) -> Solution:
    """Solve a `problem` with the Huber loss. `solve` solves a least-squares problem."""
    loss, source = problem.options.loss, problem.source
    assert isinstance(loss, Huber)
    problem = problem.with_options(replace(problem.options, loss="squared"))
    start = solve(problem).finalize(problem.options)
    log_weights, minima = source.reduce_batches(_summarize_rows, _combine_summaries)
    root_weight = math.exp(log_weights / start.n_rows / 2)
    minima = np.where(np.isfinite(minima), minima, 1.0)
    fits = [
        HuberIteration(problem, start, target, loss.threshold, root_weight, minimum, solve).run()
        for target, minimum in enumerate(minima.tolist())
    ]
    if not (converged := all(fit.converged for fit in fits)):
        warn(
            f"The Huber fit did not converge in {MAX_ITERATIONS:,} iterations. Raise the "
            "threshold, or fit fewer terms.",
            ConvergenceWarning,
        )

    evaluate: ResidualFunction = partial(_compute_residuals, fits)
    if isinstance(problem, MemoryProblem):  # both passes below read the same residuals
        evaluate = lru_cache(maxsize=1)(evaluate)
    sums = source.reduce_batches(partial(_sum_losses, fits, evaluate), operator.add)
    counts, squares, losses, weights = sums
    shares = np.maximum(counts, 1) / start.n_rows
    parameter_ratio = 1 - start.residual_df / start.n_rows
    factors = (1 + parameter_ratio * (1 - shares) / shares) / shares
    convert = partial(_make_pseudo_observations, fits, evaluate, factors)
    solution = solve(make_converted_problem(problem, convert, problem.schema))

    # The iteration's coefficients and residuals avoid the rounding of the pseudo-observations.
    theta = fits[0].coefficients[:, [0] * len(fits)]
    for index, fit in enumerate(fits):
        theta[:, [index]] = fit.model.remainder.transform.to_theta(fit.coefficients)
    is_excluded = ~(start.theta.any(axis=1) | solution.theta.any(axis=1))
    is_excluded[[0] * problem.options.intercept] = False
    theta[is_excluded] = 0.0
    units, scales, resolutions = np.array([(f.unit, f.scale, f.resolution) for f in fits]).T
    with np.errstate(over="ignore"):
        cost, norms = losses / weights * units, np.sqrt(squares) * units
    return replace(
        solution,
        theta=to_float64(theta) + 0.0,
        transformed_coefficients=to_float64(solution.transform.from_theta(theta)),
        metrics=solution.metrics._replace(cost=cost, residual_norm=factors * norms),
        converged=converged,
        iterations=max(fit.iterations for fit in fits),
        history=None,
        huber_scale=HuberScale(scales, resolutions),
    )


def _summarize_rows(dataset: Dataset) -> _RowSummary:
    targets, weights = read_targets(dataset)
    minima = np.abs(targets).min(axis=0, where=targets != 0, initial=np.inf)
    return (0.0 if dataset.weights is None else float(np.log(weights).sum())), minima


def _combine_summaries(left: _RowSummary, right: _RowSummary) -> _RowSummary:
    return left[0] + right[0], np.minimum(left[1], right[1])


def _compute_residuals(fits: list[TargetFit], dataset: Dataset) -> list[Residuals]:
    return [fit.model.compute_residuals(dataset) for fit in fits]


def _sum_losses(
    fits: list[TargetFit], evaluate: ResidualFunction, dataset: Dataset
) -> Float64Array:
    """Return the rows within the cutoff, Σ (ψ / unit)², Σ loss / unit and Σ w, by target."""
    sums = []
    for fit, residuals in zip(fits, evaluate(dataset), strict=True):
        magnitudes, weights = residuals.select_active(), residuals.weights
        scaled = np.minimum(magnitudes, fit.cutoff)
        scaled /= fit.unit
        squares = np.einsum("i,i", scaled, scaled)
        loss = np.einsum("i,i", scaled, magnitudes) - squares / 2 * fit.unit
        weight = len(magnitudes) if weights is None else weights.sum()
        sums.append((np.count_nonzero(magnitudes <= fit.cutoff), squares, loss, weight))
    return np.array(sums, np.float64).T


def _make_pseudo_observations(
    fits: list[TargetFit], evaluate: ResidualFunction, factors: Float64Array, dataset: Dataset
) -> Dataset:
    columns = []
    for fit, residuals, factor in zip(fits, evaluate(dataset), factors, strict=True):
        values = residuals.clip_values(fit.cutoff)
        values *= factor
        values += residuals.remainders
        values += fit.model.center
        columns.append(ArrayColumns(values[:, None]))
    return replace(dataset, y=tuple(columns))
