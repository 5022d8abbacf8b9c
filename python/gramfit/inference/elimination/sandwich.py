"""Arithmetic on a robust covariance of whitened coordinates whose block of levels is diagonal."""

import math

import numpy as np
from scipy import sparse

from gramfit.core.types import BoolArray, Float64Array
from gramfit.inference.dense import MAX_UNIT_LEVERAGE_COSINE, MIN_ERROR_RATIO
from gramfit.inference.elimination.whitening import Coordinates
from gramfit.inference.protocol import InferenceError, LevelCovariance, RobustCovariance
from gramfit.inference.whitening import compute_row_norms

_MIN_VARIANCE_RATIO = 1e-13  # of a sum to its terms; a smaller one is rounding error


class Sandwich:
    """`covariance` with its levels. HC2 and HC3 are undefined for the levels `is_undefined`."""

    def __init__(
        self, covariance: RobustCovariance, is_undefined: BoolArray, residual_sd: Float64Array
    ) -> None:
        assert covariance.levels is not None
        self._covariance, self._is_undefined = covariance, is_undefined
        self._levels: LevelCovariance = covariance.levels
        self._residual_sd = residual_sd

    def compute_errors(self, rows: Coordinates) -> Float64Array:
        """Return (targets, rows), with NaN where a variance is unknown or is rounding error."""
        levels, norms = self._levels, rows.compute_norms()
        scale = 1 / np.where(norms > 0, norms, 1.0)  # keeps the squares in range
        others, entries = rows.others * scale[:, None], rows.levels.multiply(scale[:, None]).tocsr()
        terms = (entries.power(2) @ levels.variances.T).T
        terms += [compute_row_norms(others @ root.T) ** 2 for root in self._covariance.root]
        cross = np.array([np.einsum("ij,ij->i", entries @ part, others) for part in levels.cross])
        variances = terms + 2 * cross
        floor = np.maximum(
            _MIN_VARIANCE_RATIO * terms, (MIN_ERROR_RATIO * self._residual_sd[:, None]) ** 2
        )
        is_unknown = (variances < floor) & (norms > 0)
        is_unknown |= (
            self._compute_unit_leverage_cosines(others, entries) > MAX_UNIT_LEVERAGE_COSINE
        )
        if not levels.is_diagonal:
            is_unknown |= (entries != 0).sum(axis=1) > 1
        return np.sqrt(np.where(is_unknown, np.nan, variances)) * norms

    def compute_roots(self, rows: Coordinates) -> Float64Array:
        """Return (targets, rows, any), such that the covariance of `rows` is roots @ roots.T."""
        levels, used = self._levels, np.unique(rows.levels.indices[rows.levels.data != 0])
        if len(used) > 1 and not levels.is_diagonal:
            raise InferenceError(
                "With clusters and so many levels, the fit keeps no covariances between the "
                'dummies of its largest column. Up to 10,000 terms, solver="normal" keeps them.'
            )
        entries, roots = rows.levels[:, used].toarray(), []
        for root, cross, variances in zip(
            self._covariance.root, levels.cross[:, used], levels.variances[:, used], strict=True
        ):
            deviations = np.sqrt(variances)
            loadings = cross / np.where(deviations > 0, deviations, np.inf)[:, None]
            if len(used):
                values, vectors = np.linalg.eigh(root.T @ root - loadings.T @ loadings)
                root = (vectors * np.sqrt(np.maximum(values, 0.0))).T
            roots.append(
                np.hstack([rows.others @ root.T, rows.others @ loadings.T + entries * deviations])
            )
        return np.where(np.isnan(self.compute_errors(rows))[..., None], np.nan, roots)

    def compute_wald_statistic(
        self, target: int, effects: Float64Array, constant: Float64Array | None, is_used: BoolArray
    ) -> float:
        """Return the statistic of `effects` apart from the unit vector `constant`, or NaN.

        Both have the other coordinates and then one for each level, of which `is_used` count.
        """
        covariance, levels = self._covariance, self._levels
        if not levels.is_diagonal or len(covariance.unit_leverage_rows) or self._is_undefined.any():
            return math.nan
        root, size = covariance.root[target], covariance.root.shape[2]
        vectors = np.array([effects, 0.0 * effects if constant is None else constant])
        other_parts, level_parts = vectors[:, :size], vectors[:, size:][:, is_used]
        cross, variances = levels.cross[target, is_used], levels.variances[target, is_used]
        floor = (MIN_ERROR_RATIO * self._residual_sd[target]) ** 2
        slopes = cross / np.where(variances > floor, variances, np.inf)[:, None]
        values, axes = np.linalg.eigh(root.T @ root - cross.T @ slopes)
        values[values <= _MIN_VARIANCE_RATIO * (root**2).sum(axis=0).max(initial=0.0)] = 0.0
        # In these coordinates the covariance is diagonal.
        effect, direction = np.hstack([(other_parts - level_parts @ slopes) @ axes, level_parts])
        variances = np.append(values, variances)
        is_singular = variances <= floor
        weights = 1 / np.where(is_singular, np.inf, variances)
        # The hypothesis leaves the constant free, which can make up for one singular direction.
        if (
            is_singular.sum() > 1
            or (np.abs(direction[is_singular]) <= MAX_UNIT_LEVERAGE_COSINE).any()
        ):
            return math.nan
        if constant is not None:
            fit_weights = (is_singular if is_singular.any() else weights) * direction
            effect = effect - direction * (fit_weights @ effect) / (fit_weights @ direction)
        return float(weights @ effect**2)

    def _compute_unit_leverage_cosines(
        self, others: Float64Array, entries: sparse.csr_array
    ) -> Float64Array:
        """Return the norm of each row's projections on the training rows of leverage 1."""
        levels, directions = self._levels, self._covariance.unit_leverage_rows
        squares = entries.power(2) @ self._is_undefined.astype(np.float64)
        if len(directions):
            own = entries[:, levels.unit_leverage_levels].toarray() * levels.unit_leverage_entries
            squares += compute_row_norms(others @ directions.T + own) ** 2
        return np.asarray(np.sqrt(squares))
