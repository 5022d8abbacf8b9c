"""Inference from the dense Cholesky factor of the moments."""

import math

import numpy as np

from gramfit.core.double_double import DoubleDouble, ldexp, to_double_double, to_float64
from gramfit.core.options import FitOptions
from gramfit.core.solution import Solution
from gramfit.core.types import BoolArray, Float64Array, Int64Array, RealArray
from gramfit.inference.context import make_context
from gramfit.inference.polynomials import MAX_FLOAT64_CANCELLATION, Polynomials
from gramfit.inference.protocol import Combinations, InferenceError, Influence, RobustCovariance
from gramfit.inference.scores import ScoreBlock, ScoreContext
from gramfit.inference.whitening import Whitening, compute_row_norms, find_violations
from gramfit.inputs.dataset import Dataset
from gramfit.kernels import Backend

MIN_ERROR_RATIO = 1e-10  # a smaller ratio of robust to classical error is rounding error
MAX_UNIT_LEVERAGE_COSINE = 1e-7  # above the error of a whitened row
WEIGHT_ROUNDING = 1e-14  # the relative error allowed in the weights of a combination


class DenseInference:
    """An Inference in whitened coordinates, where the classical covariance is σ² I.

    Raises:
        InferenceError: If standard errors are undefined for `solution`.
    """

    def __init__(
        self,
        solution: Solution,
        options: FitOptions,
        backend: Backend,
        covariance: RobustCovariance | None,
    ) -> None:
        context = make_context(solution, options, backend)
        self.moments = context.moments
        self.test_df = context.residual_df if covariance is None else covariance.test_df
        self._solution, self._options, self._covariance = solution, options, covariance
        self._whitening, self._residual_sd = context.whitening, context.residual_sd
        self._context, self._backend = context, backend

    def find_unidentified(self) -> BoolArray:
        support, dependent = self._whitening.null_support, self._whitening.dependent
        is_excluded = self._find_excluded()
        is_unidentified: BoolArray = np.asarray(support[:, ~is_excluded].any(axis=1))
        is_unidentified[dependent] = True
        return is_unidentified

    def compute_standard_errors(self) -> Float64Array:
        errors = self._compute_errors(self._whitening.theta_coordinates)
        errors[:, self.find_unidentified()] = np.nan
        return np.ldexp(errors, self._whitening.transform.theta_exponent.T)

    def compute_combinations(self, columns: Int64Array, weights: DoubleDouble) -> Combinations:
        whitening, transform = self._whitening, self._whitening.transform
        rows = to_double_double(np.zeros((transform.design_column_count, len(weights))))
        rows[columns], exponent = scale_weights(weights, transform.design_exponent[columns])
        null_values = to_double_double(np.zeros((len(weights), 0)))
        dependent, is_excluded = whitening.dependent, self._find_excluded()
        is_violated = np.ones((len(weights), len(dependent)), bool)
        if len(dependent):
            null_vectors = to_double_double(whitening.null_vectors)
            null_vectors = transform.translate_coefficients(null_vectors, transform.unshifted)
            null_values = rows[columns].T @ null_vectors[columns]
            rounding = np.abs(rows.hi.T) @ np.abs(to_float64(null_vectors)) * WEIGHT_ROUNDING
            is_violated = np.abs(null_values.hi) > rounding
            # The coefficient of an excluded term is 0, so any weight on it is equivalent. Choose
            # the weight that is orthogonal to its null vector.
            excluded = dependent[is_excluded]
            is_violated[:, is_excluded] &= rows.hi[excluded].T != 0
            rows[excluded] = rows[excluded] - null_values[:, is_excluded].T
        target_shift = np.ldexp(transform.shift, -transform.exponent)[transform.terms.n_variables :]
        offsets = rows[:1] * target_shift[:, None]
        shifted = transform.translate_monomials(rows, transform.unshifted.compute_offset(transform))
        coordinates = to_float64(whitening.solve(shifted, transposed=True))[whitening.independent].T
        if len(dependent):
            tolerances = whitening.compute_null_tolerances(self.moments.storage_epsilon)
            is_violated &= find_violations(coordinates, null_values.hi, tolerances)

        roots = self._residual_sd[:, None, None] * coordinates
        if self._covariance is not None:
            roots = coordinates @ self._covariance.root.mT
            roots[np.isnan(self._compute_errors(coordinates))] = np.nan
        target_exponent = transform.target_exponent[:, None] + exponent
        estimates = self._get_coefficients().T @ shifted + offsets
        return Combinations(
            to_double_double(ldexp(estimates, target_exponent)),
            np.ldexp(roots, target_exponent[..., None]),
            np.ldexp(np.where(is_violated, null_values.hi, 0.0), exponent[:, None]),
        )

    def test_directly(self, columns: Int64Array) -> None:
        return None

    def compute_influence(self, dataset: Dataset) -> Influence:
        if self._solution.instrument_statistics is not None:
            raise InferenceError("A fit with instruments has no leverages.")
        if self._solution.absorbed_rank:
            raise InferenceError(
                "The leverages of absorbed effects are not known. Fit them as categorical columns."
            )
        context = ScoreContext(self._context, self._backend, self._options.threads)
        residuals = np.full((dataset.n_rows, context.target_count), np.nan)
        leverage, complements = np.full((2, dataset.n_rows), np.nan)

        def fill_block(block: ScoreBlock) -> None:
            complements[block.indices] = context.compute_leverage_complements(block)
            leverage[block.indices] = block.weights * compute_row_norms(block.coordinates) ** 2
            residuals[block.indices] = block.residuals.T

        list(context.map_blocks(fill_block, dataset))
        is_unit = complements <= context.unit_leverage_tolerance
        leverage[is_unit], complements[is_unit] = 1.0, 0.0
        residuals = np.ldexp(residuals, self._whitening.transform.target_exponent)
        return Influence(residuals, leverage, complements)

    def compute_mean_errors(self, dataset: Dataset) -> Float64Array:
        whitening = self._whitening
        transform, size = whitening.transform, len(whitening.independent)
        groups, tolerances = [whitening.inverse], np.zeros(0)
        if len(whitening.dependent):
            groups.append(whitening.null_vectors)
            tolerances = whitening.compute_null_tolerances(dataset.storage_epsilon)
        cancels = whitening.amplification > MAX_FLOAT64_CANCELLATION
        polynomials = Polynomials(transform, groups, use_double_double=cancels)
        errors = np.full((dataset.n_rows, transform.n_targets), np.nan)

        def fill_block(rows: slice | Int64Array, _: object, values: RealArray, __: object) -> None:
            values = to_float64(values)
            block_errors = self._compute_errors(values[:, :size]).T
            if len(tolerances):
                violations = find_violations(values[:, :size], values[:, size:], tolerances)
                block_errors[violations.any(axis=1)] = np.nan
            errors[rows] = block_errors

        list(polynomials.map_blocks(fill_block, dataset, self._backend, self._options.threads))
        return np.ldexp(errors, transform.target_exponent)

    def compute_model_f(self) -> Float64Array:
        whitening, covariance = self._whitening, self._covariance
        effects, first = whitening.whitened_coefficients, int(self._options.intercept)
        constant = None
        if self._solution.is_r2_centered and not self._options.intercept:
            # The constant is no single coordinate. Project it out before rounding to float64.
            constant = whitening.solve(whitening.moments.gram[:, :1], transposed=True)
            constant = constant / np.sqrt(whitening.moments.total_weight)
            effects = effects - (effects * constant).sum(0)[None] * constant
        effects = to_float64(effects)[whitening.independent[first:]].T
        count = len(whitening.independent) - self._solution.is_r2_centered
        if not count:
            return np.full(len(effects), np.nan)
        if covariance is None:
            return np.asarray((compute_row_norms(effects) / self._residual_sd) ** 2 / count)
        # The scores of G clusters sum to zero, so their rank is at most G - 1.
        if len(covariance.unit_leverage_rows) or 0 < covariance.cluster_count <= count:
            return np.full(len(effects), np.nan)
        roots = covariance.root[..., first:]
        if constant is not None:
            basis = np.linalg.qr(to_float64(constant)[whitening.independent], "complete").Q[:, 1:]
            roots, effects = roots @ basis, effects @ basis
        cases = zip(roots, effects, self._residual_sd, strict=True)
        return np.array([_compute_wald_statistic(*case) / count for case in cases])

    def compute_variance_inflation(self) -> Float64Array:
        whitening = self._whitening
        if not self._options.intercept:
            whitening = Whitening.from_moments(
                self.moments, whitening.kernels, self._options.threads
            )
        transform, support = whitening.transform, whitening.null_support
        # Row j of Uᵀ is design column j in whitened coordinates. Coordinate 0 is its mean.
        columns = transform.translate_monomials(
            whitening.factor.matrix.T, transform.compute_offset(transform.unshifted)
        )
        centered_norms = compute_row_norms(to_float64(columns)[:, 1:])
        factors = (centered_norms * compute_row_norms(whitening.theta_coordinates)) ** 2
        is_constant = support[1:].sum(axis=0) == 1
        if self._options.redundant != "drop":
            factors[support[:, ~is_constant].any(axis=1)] = np.inf
        factors[whitening.dependent] = np.where(is_constant, np.nan, np.inf)
        factors[0] = np.nan
        return factors

    def _find_excluded(self) -> BoolArray:
        """Return which redundant terms were dropped, on request or for being constant.

        They are not in the model, so their null vectors leave the other coefficients identified.
        """
        support, dependent = self._whitening.null_support, self._whitening.dependent
        is_excluded = (support[1:].sum(axis=0) == 1) | (self._options.redundant == "drop")
        return np.asarray(is_excluded & ~self._solution.theta[dependent].any(axis=1))

    def _get_coefficients(self) -> DoubleDouble:
        """Return the reported solution under the factor's transform, with all known digits."""
        solution, whitening = self._solution, self._whitening
        if solution.solver == "normal" and isinstance(whitening.factor.matrix, DoubleDouble):
            return to_double_double(whitening.coefficients)
        theta = solution.transform.to_theta(to_double_double(solution.transformed_coefficients))
        return to_double_double(whitening.transform.from_theta(theta))

    def _compute_errors(self, combinations: Float64Array) -> Float64Array:
        """Return (targets, rows), under the transform, for rows of whitened coordinates."""
        norms, covariance = compute_row_norms(combinations), self._covariance
        classical = self._residual_sd[:, None] * norms
        if covariance is None:
            return classical
        errors = np.array([compute_row_norms(combinations @ root.T) for root in covariance.root])
        if len(covariance.unit_leverage_rows):
            projections = compute_row_norms(combinations @ covariance.unit_leverage_rows.T)
            errors[:, projections > MAX_UNIT_LEVERAGE_COSINE * norms] = np.nan
        return np.where(errors < MIN_ERROR_RATIO * classical, np.nan, errors)


def scale_weights(
    weights: DoubleDouble, design_exponent: Int64Array
) -> tuple[DoubleDouble, Int64Array]:
    """Return each combination as a column of magnitude about 1, and the power of two removed."""
    units = -design_exponent[:, None]
    magnitudes = np.frexp(weights.hi.T)[1] + units
    exponent = magnitudes.max(axis=0, where=weights.hi.T != 0, initial=magnitudes.min(initial=0))
    return to_double_double(ldexp(weights.T, units - exponent)), exponent


def _compute_wald_statistic(root: Float64Array, effect: Float64Array, residual_sd: float) -> float:
    """Return effectᵀ (rootᵀ root)⁻¹ effect, or NaN if that covariance is singular."""
    _, singular_values, axes = np.linalg.svd(root, full_matrices=False)
    if singular_values[-1] <= MIN_ERROR_RATIO * max(singular_values[0], residual_sd):
        return math.nan
    return float(((axes @ effect / singular_values) ** 2).sum())
