"""A lasso path for wide or sparse X, from the moments of a working set of its columns.

After each solve, one pass over X gives the gradient of every column. The solution stands if no
column outside the working set reaches its threshold.
"""

from dataclasses import replace

import numpy as np

from gramfit.core.polynomial_terms import MAX_TERMS
from gramfit.core.solution import FitMetrics
from gramfit.core.term_values import TermValues
from gramfit.core.threads import ThreadPool
from gramfit.core.types import BoolArray, Float64Array, Int64Array
from gramfit.inputs.column_subset import select_columns
from gramfit.solvers.lasso.moment_path import compute_entry_multiplier, solve_moment_path
from gramfit.solvers.lasso.path import PathSettings, PathSolution
from gramfit.solvers.lasso.warm_start import estimate_slopes
from gramfit.solvers.precision import FLOAT64_MOMENT_ERROR
from gramfit.solvers.problem import MemoryProblem

_ADDED_RANGE = 64, 1024  # of the minimum number of columns that a round adds
_SOLVE_COST = 100  # of an entry of the working set's moments, relative to a value of a pass
_STEPS_PER_PASS = 8
_MAX_ESTIMATED_FRACTION = 0.2  # of the columns; with more, an estimate costs several passes
_MAX_PRUNING_ROUNDS = 12  # for one step; afterwards the working set only grows, which must end


@np.errstate(all="ignore")
def solve_working_set_path(problem: MemoryProblem, settings: PathSettings) -> PathSolution:
    """Solve each step of `settings` for a `problem` of degree 1.

    Raises:
        ValueError: If the working set needs more than MAX_TERMS columns.
    """
    _check_positive_size(problem)
    columns, target_count = _Columns(problem), problem.schema.n_targets
    multipliers, l1 = settings.multipliers, problem.penalty.l1
    theta = np.zeros((1 + len(l1), target_count))
    margins = columns.compute_margins(theta, multipliers[:1])[0]
    is_free = (l1 == 0) & (not problem.options.positive)
    # A working set of k columns takes about k² operations, which should balance one pass.
    min_added_count = int(
        np.clip((problem.design.estimate_pass_cost() / _SOLVE_COST) ** 0.5, *_ADDED_RANGE)
    )
    violated = np.flatnonzero(margins[0] > 0)
    max_count = min(_MAX_ESTIMATED_FRACTION * len(l1), MAX_TERMS - int(is_free.sum()))
    if min_added_count < len(violated) < max_count:
        estimate = _Columns(columns.select_problem(violated)).estimate_theta(multipliers[0])
        theta[1 + violated] = estimate
        margins = columns.compute_margins(theta, multipliers[:1])[0]
    is_working, parts, step, rounds = is_free, [], 0, 0
    while step < len(multipliers):
        is_kept = is_free | theta[1:].any(axis=1)
        is_kept |= is_working & (rounds >= _MAX_PRUNING_ROUNDS)
        # Columns that tie stay too, since the minimum-norm solution depends on them.
        is_kept |= is_working & (margins[0] >= 0)
        added_count = max(min_added_count, int(np.count_nonzero(is_kept)) // 2)
        if len(multipliers) == 1:
            # Near the solution, few columns are violated, and as many again serve as a reserve.
            violated_count = int(np.count_nonzero((margins[0] > 0) & ~is_kept))
            added_count = min(added_count, max(_ADDED_RANGE[0], 2 * violated_count))
        is_working = _extend_working_set(is_kept, margins[0], added_count)
        steps = multipliers[step : step + _STEPS_PER_PASS]
        part = columns.solve(
            np.flatnonzero(is_working), settings._replace(multipliers=steps), theta
        )
        margins, entry_multiplier = columns.compute_margins(part.theta, steps)
        is_violated = (margins[:, ~is_working] > 0).any(axis=1)
        count = int(is_violated.argmax()) if is_violated.any() else len(steps)
        if count:
            parts.append((part, count * target_count))
        step, rounds = step + count, 0 if count else rounds + 1
        last = min(count, len(steps) - 1)
        theta = part.theta[:, last * target_count : (last + 1) * target_count]
        margins = margins[last:].max(axis=0, keepdims=True)
    theta = np.hstack([part.theta[:, :count] for part, count in parts])
    return part._replace(
        theta=theta,
        transformed_coefficients=columns.transform_theta(theta),
        metrics=FitMetrics(*np.hstack([np.array(p.metrics)[:, :count] for p, count in parts])),
        active_counts=np.hstack([part.active_counts[:count] for part, count in parts]),
        entry_multiplier=entry_multiplier,
    )


def _check_positive_size(problem: MemoryProblem) -> None:
    """Without a lasso, about half of the terms enter, and reaching MAX_TERMS takes minutes."""
    l2, l1 = problem.penalty
    max_rank = problem.dataset.active_row_count + int(np.count_nonzero(l2))
    if problem.options.positive and not l1.any() and min(len(l1), max_rank) > MAX_TERMS:
        raise ValueError(
            f"positive=True without a lasso is limited to {MAX_TERMS:,} terms, unless there are at "
            f"most {MAX_TERMS:,} rows and no ridge, but there are {len(l1):,} terms. Use fewer "
            "columns or levels, or add a lasso."
        )


def _extend_working_set(is_kept: BoolArray, margins: Float64Array, count: int) -> BoolArray:
    """Add the `count` columns of the largest `margins`."""
    kept_count = int(np.count_nonzero(is_kept))
    if kept_count >= MAX_TERMS and len(is_kept) > MAX_TERMS:
        raise ValueError(
            f"The fit needs more than {MAX_TERMS:,} nonzero coefficients, which is the limit. "
            "Use a larger lasso, or fewer columns or levels."
        )
    count = min(count, MAX_TERMS - kept_count, len(margins))
    is_working = is_kept.copy()
    is_working[np.argpartition(np.where(is_kept, np.inf, -margins), count - 1)[:count]] = True
    return is_working


class _Columns:
    def __init__(self, problem: MemoryProblem) -> None:
        self.problem, self.options, self.penalty = problem, problem.options, problem.penalty
        self.statistics = statistics = problem.design.compute_column_statistics(
            problem.options.intercept
        )
        self.transform, weight = statistics.transform, statistics.total_weight
        self.norms = np.sqrt(weight * (statistics.variance + statistics.mean**2))
        self.target_norms = np.sqrt(
            weight * (statistics.target_variance + statistics.target_mean**2)
        )
        self.thresholds = self.penalty.compute_thresholds(self.transform, weight)

    def select_problem(self, indices: Int64Array) -> MemoryProblem:
        """Return the problem of the columns `indices`."""
        ridge, lasso = (TermValues.from_array(values[indices]) for values in self.penalty)
        options = replace(self.options, ridge=ridge, lasso=lasso)
        dataset = select_columns(self.problem.dataset, indices, options.threads)
        return MemoryProblem(dataset, options, self.problem.backend)

    def estimate_theta(self, multiplier: float) -> Float64Array:
        """Return approximate slopes, without the intercept's row, for the lasso at `multiplier`."""
        exponent, statistics = self.transform.theta_exponent, self.statistics
        curvatures = statistics.total_weight * statistics.variance
        slopes = estimate_slopes(
            lambda x: self._compute_gradient(self.transform_theta(np.ldexp(x, exponent))),
            (curvatures if self.options.intercept else self.norms**2)[:, None],
            self.thresholds * multiplier,
            self.penalty.compute_gram_diagonal(self.transform)[:, None],
            self.options.positive,
        )
        return np.nan_to_num(np.ldexp(slopes, exponent)[1:], posinf=0.0, neginf=0.0)

    def solve(
        self, indices: Int64Array, settings: PathSettings, start: Float64Array
    ) -> PathSolution:
        """Solve on the columns `indices`. The result has a row of theta for every column."""
        rows = np.append(0, 1 + indices)
        part = solve_moment_path(self.select_problem(indices), settings, start[rows])

        def expand(values: Float64Array) -> Float64Array:
            expanded = np.zeros((len(start), values.shape[1]))
            expanded[rows] = values
            return expanded

        return part._replace(
            transform=self.transform,
            theta=expand(part.theta),
            redundant=tuple(indices[list(part.redundant)].tolist()),
            null_vectors=None if part.null_vectors is None else expand(part.null_vectors),
        )

    def transform_theta(self, theta: Float64Array) -> Float64Array:
        """Return the slopes of `theta` under `transform`, with the best intercept for them."""
        targets = np.arange(theta.shape[1]) % self.transform.n_targets
        coefficients = np.ldexp(theta, -self.transform.theta_exponent[:, targets])
        coefficients[0] = 0.0
        if self.options.intercept:
            means = np.einsum("i,ij->j", self.statistics.mean, coefficients)
            coefficients[0] = self.statistics.target_mean[targets] - means
        return coefficients

    def compute_margins(
        self, theta: Float64Array, multipliers: Float64Array
    ) -> tuple[Float64Array, float]:
        """Return how far each gradient may exceed its threshold, as (steps, terms).

        The second result is `PathSolution.entry_multiplier`.
        """
        target_count, positive = self.transform.n_targets, self.options.positive
        coefficients = self.transform_theta(theta)
        gradient = self._compute_gradient(coefficients)
        shape = len(multipliers), target_count, -1
        magnitudes = np.einsum("i,ij->j", self.norms, np.abs(coefficients)).reshape(shape)
        errors = FLOAT64_MOMENT_ERROR * (magnitudes + self.target_norms[:, None])
        gradient, thresholds = gradient.T.reshape(shape), self.thresholds.T
        excess = (gradient if positive else np.abs(gradient)) - np.multiply.outer(
            multipliers, thresholds
        )
        # With a threshold of 0, an exact fit would tie every column, so only violations count.
        margins = excess / self.norms + np.where(thresholds > 0, errors, -errors)
        margins /= np.where(self.target_norms > 0, self.target_norms, np.inf)[:, None]
        entry_multiplier = compute_entry_multiplier(
            gradient[-1], errors[-1] * self.norms, thresholds, positive
        )
        return np.fmax(margins, -np.inf).max(axis=1)[:, 1:], entry_multiplier

    def _compute_gradient(self, coefficients: Float64Array) -> Float64Array:
        """Return Σ w f (y - model) for the centered design columns f, if there is an intercept."""
        design, count = self.problem.design, self.transform.n_targets
        steps = map(np.ascontiguousarray, np.hsplit(coefficients, coefficients.shape[1] // count))
        with ThreadPool(self.options.threads) as pool:
            sums = [design.compute_cost_and_gradient(x, self.transform, pool=pool) for x in steps]
        gradient = np.hstack([each.gradient for each in sums])
        if self.options.intercept:
            gradient -= self.statistics.mean[:, None] * gradient[0]
        return -gradient
