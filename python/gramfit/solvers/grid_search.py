"""Held-out errors for a grid of options, from one set of moments per fold."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from gramfit.core.double_double import to_float64
from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.options import FitOptions
from gramfit.core.solution import Solution
from gramfit.core.types import Float64Array, Precision
from gramfit.design.folds import compute_fold_moments
from gramfit.design.splits import Splits, read_targets, repeat_rows
from gramfit.inputs.dataset import Dataset
from gramfit.kernels import Backend
from gramfit.solvers.elimination import EliminationSolver
from gramfit.solvers.precision import FLOAT64_MOMENT_ERROR
from gramfit.solvers.problem import MemoryProblem, Problem
from gramfit.solvers.protocol import SolveFunction, is_moment_matrix_large
from gramfit.solvers.quadratic import select_targets
lazy from gramfit.solvers.dual.held_out import compute_held_out_errors
lazy from gramfit.solvers.lasso.path import LassoGrid
lazy from gramfit.solvers.lasso.solver import resolve_lassos, solve_lasso_grid

_SCORE_TOLERANCE = 1e-9  # the relative error allowed in a held-out error from float64 moments


class _InsufficientPrecisionError(Exception):
    """A training fit or a held-out error needs double-double moments."""


class GridScores(NamedTuple):
    """Mean squared errors, as (degrees, ridges, lassos, splits), divided by 4**exponent."""

    scaled: Float64Array
    exponent: int  # near that of |y|, whose square may overflow float64
    lassos: Float64Array
    total: MomentMatrix | None = None  # of all the rows, at the highest degree that has moments

    def make_problem(self, dataset: Dataset, options: FitOptions, backend: Backend) -> Problem:
        """Return the problem of all the rows, which needs no further pass if there is a `total`."""
        problem = MemoryProblem(dataset, options, backend)
        if self.total and self.total.transform.terms.degree >= options.degree:
            problem.set_moments(_select_degree(self.total, options))
        return problem


@dataclass(frozen=True, eq=False)
class GridSearch:
    """Scores `grid[i][j]` on each of `splits`. The options in one row of `grid` share a degree.

    With `lassos`, each candidate is a path, whose values multiply its options' lasso.
    """

    dataset: Dataset
    splits: Splits
    grid: list[list[FitOptions]]
    backend: Backend
    solve: SolveFunction
    lassos: LassoGrid | None = None

    def run(self) -> GridScores:
        try:
            return self._search(Precision.FLOAT64)
        except _InsufficientPrecisionError:
            return self._search(Precision.DOUBLE_DOUBLE)

    @np.errstate(all="ignore")
    def _search(self, precision: Precision) -> GridScores:
        problems = [MemoryProblem(self.dataset, row[0], self.backend) for row in self.grid]
        is_wide = [is_moment_matrix_large(p) or self._is_eliminated(p) for p in problems]
        narrow = [index for index, wide in enumerate(is_wide) if not wide]
        total = None
        if narrow:
            compute_folds = partial(
                compute_fold_moments,
                terms=max((problems[index].terms for index in narrow), key=lambda t: t.degree),
                precision=precision,
                backend=self.backend,
                threads=self.grid[0][0].threads,
            )
            total, pairs = self.splits.compute_moments(self.dataset, compute_folds)
            for index in narrow:
                problems[index].set_moments(_select_degree(total, problems[index].options))
        lassos = self.lassos and resolve_lassos(problems, self.lassos)
        values = np.zeros(1) if lassos is None else np.asarray(lassos.values)
        scores = np.empty((len(self.grid), len(self.grid[0]), len(values), self.splits.split_count))
        exponent = (
            int(total.transform.target_exponent.max())
            if total
            else get_target_exponent(self.dataset)
        )
        for split, (train, test) in enumerate(pairs if narrow else ()):
            test = test.apply_transform(train.transform)
            for index in narrow:
                errors = self._score_moments(train, test, self.grid[index], lassos)
                errors = np.ldexp(errors, 2 * (train.transform.target_exponent - exponent))
                scores[index, :, :, split] = errors.mean(axis=2)
        for index in np.flatnonzero(is_wide).tolist():
            scores[index] = self._score_rows(problems[index], self.grid[index], lassos, exponent)
        return GridScores(scores, exponent, values, total)

    def _is_eliminated(self, problem: Problem) -> bool:
        """Whether a pass over the rows of each split costs less than the moments of the dummies."""
        return (
            self.lassos is None
            and EliminationSolver().get_unsupported_reason(
                problem.with_options(replace(problem.options, standardize=False))
            )
            is None
        )

    def _solve_candidates(
        self, problem: Problem, candidates: list[FitOptions], lassos: LassoGrid | None
    ) -> list[Solution]:
        """Return solutions whose targets, taken together, are (candidates, lassos, targets)."""
        problems = map(problem.with_options, candidates)
        if lassos is None:
            return list(map(self.solve, problems))
        return [part for each in problems for part in solve_lasso_grid(each, lassos, self.solve)]

    def _score_moments(
        self,
        train: MomentMatrix,
        test: MomentMatrix,
        candidates: list[FitOptions],
        lassos: LassoGrid | None,
    ) -> Float64Array:
        """Return mean squared errors as (candidates, lassos, targets), in the shared units."""
        train, test = _select_degree(train, candidates[0]), _select_degree(test, candidates[0])
        get_moments = partial(_require_precision, train)
        problem = Problem(self.dataset.schema, candidates[0], self.backend, get_moments)
        solutions = self._solve_candidates(problem, candidates, lassos)
        coefficients = np.hstack([solution.transformed_coefficients for solution in solutions])
        # Each candidate gets its own copy of the targets, so that one product scores them all.
        size, target_count = test.cross.shape
        test = select_targets(test, np.arange(coefficients.shape[1]) % target_count)
        squares = np.maximum(to_float64(test.compute_residual_products(coefficients)[1]), 0.0)
        magnitude = test.diagonal[:size] @ coefficients**2 + test.diagonal[size:]
        if not (FLOAT64_MOMENT_ERROR * magnitude <= _SCORE_TOLERANCE * squares).all():
            _require_precision(test, Precision.DOUBLE_DOUBLE)
        squares[np.isnan(squares)] = np.inf  # an overflow: the fold is far outside the others
        return np.asarray(squares.reshape(len(candidates), -1, target_count) / test.total_weight)

    def _score_rows(
        self,
        problem: MemoryProblem,
        candidates: list[FitOptions],
        lassos: LassoGrid | None,
        exponent: int,
    ) -> Float64Array:
        """Fit wide or sparse training rows. Return the scores, as (candidates, lassos, splits)."""
        dataset, scores = self.dataset, []
        if lassos is None and not self._is_eliminated(problem):
            errors = compute_held_out_errors(problem, candidates, self.splits, exponent)
            if errors is not None:
                return errors[:, None]
        dataset.validate()  # later errors would be about the rows of one split
        for train, test in self.splits.iterate_counts(dataset.n_rows):
            training = MemoryProblem(repeat_rows(dataset, train), candidates[0], self.backend)
            solutions = self._solve_candidates(training, candidates, lassos)
            tested = MemoryProblem(repeat_rows(dataset, test), candidates[0], self.backend)
            errors = np.hstack([_compute_errors(tested, each, exponent) for each in solutions])
            scores.append(
                errors.reshape(len(candidates), -1, dataset.schema.n_targets).mean(axis=2)
            )
        return np.stack(scores, axis=2)


def get_target_exponent(dataset: Dataset) -> int:
    """Return the power of two of the largest target in an active row."""
    magnitudes = np.abs(read_targets(dataset)[0])
    return max(int(np.frexp(magnitudes.max(initial=0.0))[1]), -1000)


def _compute_errors(problem: MemoryProblem, solution: Solution, exponent: int) -> Float64Array:
    """Return the mean squared error of each column of `solution`, divided by 4**exponent."""
    dataset = problem.dataset
    targets, weights = read_targets(dataset)
    predictions = problem.design.compute_predictions(solution)
    if dataset.active_mask is not None:
        predictions = predictions[dataset.active_mask]
    residuals = predictions - np.tile(targets, predictions.shape[1] // targets.shape[1])
    return np.asarray(np.average(np.ldexp(residuals, -exponent) ** 2, axis=0, weights=weights))


def _select_degree(moments: MomentMatrix, options: FitOptions) -> MomentMatrix:
    terms = moments.transform.terms
    if options.degree == terms.degree:
        return moments
    return moments.select_terms(options.get_terms(terms.n_variables), range(terms.n_variables))


def _require_precision(moments: MomentMatrix, precision: Precision) -> MomentMatrix:
    if precision is Precision.DOUBLE_DOUBLE and not moments.is_double_double:
        raise _InsufficientPrecisionError
    return moments
