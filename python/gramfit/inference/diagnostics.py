"""Statistics of the residuals of a least-squares fit."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gramfit.core.options import FitOptions
from gramfit.core.solution import Solution
from gramfit.core.types import Float64Array, Int64Array
from gramfit.inference.protocol import Influence
from gramfit.inference.whitening import compute_row_norms
from gramfit.inputs.arrays import ArrayColumns
from gramfit.inputs.dataset import Dataset
from gramfit.kernels import Backend
from gramfit.solvers.problem import MemoryProblem
from gramfit.solvers.selection import select_solver

_MIN_REMAINING_SHARE = 1e-4  # of Σ w r² after deleting a row; a smaller difference loses digits
_CONSTANT_TOLERANCE = 1e-12  # of the range of w r², relative to its mean


class TrainingRows(NamedTuple):
    """The rows of a fit, and what is needed to fit them again."""

    dataset: Dataset
    options: FitOptions
    backend: Backend

    @property
    def active(self) -> Int64Array:
        mask = self.dataset.active_mask
        return np.arange(self.dataset.n_rows) if mask is None else np.flatnonzero(mask)

    def read_targets(self) -> Float64Array:
        """Return y as (rows, targets)."""
        blocks = [block.read(slice(None))[0] for block in self.dataset.y]
        return np.hstack(blocks, dtype=np.float64)

    def apply_weights(self, values: Float64Array) -> Float64Array:
        """Return sqrt(w) · `values` for the active rows, as (targets, active rows)."""
        weights, active = self.dataset.read_weights(slice(None)), self.active
        roots = 1.0 if weights is None else np.sqrt(weights[active], dtype=np.float64)
        return np.asarray(values[active].T * roots)

    def solve(self, dataset: Dataset, *, intercept: bool) -> Solution:
        """Return the least-squares fit of `dataset` with the same terms."""
        options = FitOptions(
            intercept=intercept,
            degree=self.options.degree,
            interactions=self.options.interactions,
            redundant="drop",
            solver="normal",
            threads=self.options.threads,
        )
        problem = MemoryProblem(dataset, options, self.backend)
        return select_solver(problem).solve(problem).finalize(options)


@np.errstate(all="ignore")
def compute_deletion_statistics(
    rows: TrainingRows, influence: Influence, residual_df: int
) -> tuple[Float64Array, Float64Array]:
    """Return the externally studentized residuals and Cook's distances, as (rows, targets).

    Both are NaN for inactive rows, and for rows with a leverage of 1.
    """
    active, residuals = rows.active, rows.apply_weights(influence.residuals)
    complements = np.where(influence.complements > 0, influence.complements, np.nan)[active]
    norms = compute_row_norms(residuals)[:, None]
    ratios = residuals / norms / np.sqrt(complements)
    remaining_shares = 1 - ratios**2  # of Σ w r², in the fit without the row
    if residual_df == 1:
        remaining_shares[:] = np.nan
    for index in np.flatnonzero((remaining_shares < _MIN_REMAINING_SHARE).any(axis=0)):
        missing_mask = np.ones(rows.dataset.n_rows, bool)
        missing_mask[np.delete(active, index)] = False
        dataset = replace(rows.dataset, missing_mask=missing_mask)
        metrics = rows.solve(dataset, intercept=rows.options.intercept).metrics
        remaining_shares[:, index] = (metrics.residual_norm / norms[:, 0]) ** 2
    studentized, distances = np.full((2, *influence.residuals.shape), np.nan)
    studentized[active] = (ratios * np.sqrt((residual_df - 1) / remaining_shares)).T
    odds = influence.leverage[active] / complements
    distances[active] = (ratios**2 * odds * residual_df / (len(active) - residual_df)).T
    return studentized, distances


@np.errstate(all="ignore")
def compute_durbin_watson(rows: TrainingRows, residuals: Float64Array) -> Float64Array:
    """Return Σ (e[i] - e[i - 1])² / Σ e² for each target, where e = sqrt(w) r on active rows."""
    weighted = rows.apply_weights(residuals)
    return (compute_row_norms(np.diff(weighted)) / compute_row_norms(weighted)) ** 2


def compute_breusch_pagan(rows: TrainingRows, residuals: Float64Array) -> tuple[Float64Array, int]:
    """Return Koenker's n R² of w r² on a constant and the terms, and its degrees of freedom."""
    weighted, active = rows.apply_weights(residuals), rows.active
    norms = compute_row_norms(weighted)[:, None]
    squares = np.zeros(residuals.shape)
    squares[active] = (weighted / np.where(norms > 0, norms, 1.0)).T ** 2 * len(active)
    mask = rows.dataset.active_mask
    dataset = replace(
        rows.dataset,
        y=(ArrayColumns(squares),),
        weights=None,
        missing_mask=None if mask is None else ~mask,
    )
    solution = rows.solve(dataset, intercept=True)
    # The R² of squares that are constant up to rounding would describe only that rounding.
    is_constant = np.ptp(squares[active], axis=0) <= _CONSTANT_TOLERANCE
    statistic = np.where(is_constant, 0.0, len(active) * np.maximum(solution.metrics.r2, 0.0))
    df = len(active) - 1 - solution.residual_df
    return statistic if df else statistic * math.nan, df
