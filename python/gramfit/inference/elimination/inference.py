"""The Inference of a solution whose dummies were eliminated."""

from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy import sparse

from gramfit.core.double_double import (
    DoubleDouble,
    ldexp,
    multiply_split,
    sqrt,
    to_double_double,
    to_float64,
)
from gramfit.core.options import FitOptions
from gramfit.core.solution import Solution
from gramfit.core.threads import map_ordered
from gramfit.core.types import BoolArray, Float64Array, Int64Array, Precision, RealArray
from gramfit.design.block_rows import BlockRows
from gramfit.inference.dense import WEIGHT_ROUNDING, scale_weights
from gramfit.inference.elimination.sandwich import Sandwich
from gramfit.inference.elimination.scores import LevelScoreBlock, LevelScoreContext
from gramfit.inference.elimination.whitening import (
    BlockWhitening,
    Coordinates,
    factorize_with_constant,
    restore_factor,
)
from gramfit.inference.protocol import (
    Combinations,
    InferenceError,
    Influence,
    RobustCovariance,
    WaldTest,
)
from gramfit.inputs.dataset import Dataset
from gramfit.kernels import Backend
from gramfit.solvers.normal_equation import solve_moments


class EliminationInference:
    """An Inference whose results take time and memory in proportion to the levels.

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
        if solution.inference_error:
            raise InferenceError(solution.inference_error)
        self._solution, self._options, self._covariance = solution, options, covariance
        self._whitening = BlockWhitening(restore_factor(solution, options, backend))
        self._backend, self._blocks = backend, self._whitening.blocks
        self.moments = self._blocks.others
        self.test_df = solution.residual_df if covariance is None else covariance.test_df
        self._residual_norm = solution.metrics.scale_residual_norm(solution.transform)
        self._residual_sd: Float64Array = self._residual_norm / np.sqrt(solution.residual_df)
        self._sandwich = None
        if covariance is not None:
            is_undefined = self._whitening.is_singleton & (covariance.kind in ("HC2", "HC3"))
            self._sandwich = Sandwich(covariance, is_undefined, self._residual_sd)

    def find_unidentified(self) -> BoolArray:
        is_unidentified = np.asarray(
            self._whitening.null_support[:, ~self._is_excluded].any(axis=1)
        )
        is_unidentified[self._whitening.factor.redundant_columns] = True
        return is_unidentified

    def compute_standard_errors(self) -> Float64Array:
        errors = self._whitening.map_coefficients(lambda rows: self._compute_errors(rows).T)
        errors[self.find_unidentified()] = np.nan
        return np.ldexp(errors, self._blocks.transform.theta_exponent).T

    def compute_combinations(self, columns: Int64Array, weights: DoubleDouble) -> Combinations:
        whitening, blocks, transform = self._whitening, self._blocks, self._blocks.transform
        scaled, exponent = scale_weights(weights, transform.design_exponent[columns])
        start, stop = blocks.dummy_columns.start, blocks.dummy_columns.stop
        is_dummy = (columns >= start) & (columns < stop)
        others = to_double_double(np.zeros((blocks.size, len(weights))))
        others[np.searchsorted(blocks.other_columns, columns[~is_dummy])] = scaled[~is_dummy]
        own, shifted = blocks.others.transform, blocks.others.transform.unshifted
        others = own.translate_monomials(others, shifted.compute_offset(own)).T
        levels, level_weights = (
            columns[is_dummy] - start + blocks.dummy_levels.start,
            scaled[is_dummy].T,
        )
        means = to_double_double(whitening.schur.means.select_rows(levels).to_dense())
        centered = others - multiply_split(level_weights, means[:, : blocks.size])
        entries = sparse.coo_array(level_weights.hi)
        shape = len(weights), len(blocks.weights)
        dummies = sparse.csr_array((entries.data, (entries.row, levels[entries.col])), shape)
        coordinates = whitening.compute_coordinates(centered, dummies)

        null_values = self._compute_violations(
            centered,
            dummies,
            coordinates,
            self.moments.storage_epsilon,
            np.abs(centered.hi) * WEIGHT_ROUNDING,
        )
        # The coefficient of an excluded term is 0, so only its own weight is restricted.
        excluded = np.flatnonzero(self._is_excluded)
        has_weight = (scaled.hi != 0).T @ (
            columns[:, None] == whitening.factor.null_columns[excluded]
        )
        null_values[:, excluded] *= has_weight
        empty_weights = level_weights.hi[:, to_float64(blocks.weights)[levels] == 0]

        if self._sandwich is None:
            rows = np.hstack([coordinates.others, coordinates.levels[:, levels].toarray()])
            roots = self._residual_sd[:, None, None] * rows
        else:
            roots = self._sandwich.compute_roots(coordinates)
        coefficients = to_double_double(self._solution.transformed_coefficients)
        estimates = to_double_double(others) @ coefficients[blocks.other_columns]
        estimates = estimates + multiply_split(level_weights, coefficients[columns[is_dummy]])
        estimates = estimates + others[:, :1] * own.compute_offset(shifted)[own.terms.n_variables :]
        target_exponent = transform.target_exponent[:, None] + exponent
        return Combinations(
            to_double_double(ldexp(estimates.T, target_exponent)),
            np.ldexp(roots, target_exponent[..., None]),
            np.ldexp(np.hstack([null_values, empty_weights]), exponent[:, None]),
        )

    def test_directly(self, columns: Int64Array) -> WaldTest | None:
        """Compare with the model without the eliminated dummies, whose moments are at hand."""
        solution, options, dummies = self._solution, self._options, self._blocks.dummy_columns
        if self._covariance is not None or (solution.redundant and options.redundant == "drop"):
            return None
        if not np.array_equal(columns, np.arange(dummies.start, dummies.stop)):
            return None
        options = replace(options, redundant="drop")
        if (reduced := solve_moments(self.moments, options, self._backend)) is None:
            return None
        df = reduced.finalize(options).residual_df - solution.residual_df
        with np.errstate(all="ignore"):
            ratio = reduced.metrics.residual_norm / solution.metrics.residual_norm
            statistic = np.maximum(ratio**2 - 1, 0.0) * solution.residual_df / (df or np.nan)
        return WaldTest(statistic, df)

    def compute_influence(self, dataset: Dataset) -> Influence:
        context, scales = (
            LevelScoreContext(self._whitening, self._residual_norm),
            self._whitening.level_scales,
        )
        residuals = np.full((dataset.n_rows, len(self._residual_sd)), np.nan)
        leverage, complements = np.full((2, dataset.n_rows), np.nan)

        def fill_block(block: LevelScoreBlock) -> None:
            squares = (block.coordinates**2).sum(axis=1) + scales[block.levels] ** 2
            residuals[block.indices], complements[block.indices] = (
                block.residuals,
                block.complements,
            )
            leverage[block.indices] = block.weights * squares

        list(context.map_blocks(fill_block, dataset, self._options.threads, needs_leverage=True))
        leverage[complements == 0] = 1.0
        return Influence(
            np.ldexp(residuals, self.moments.transform.target_exponent), leverage, complements
        )

    def compute_mean_errors(self, dataset: Dataset) -> Float64Array:
        whitening, blocks = self._whitening, self._blocks
        rows, errors = (
            BlockRows(dataset, blocks),
            np.full((dataset.n_rows, len(self._residual_sd)), np.nan),
        )
        epsilon = dataset.storage_epsilon[blocks.other_columns[1:] - 1]
        is_empty = (to_float64(blocks.weights) == 0) * 1.0
        precision = (
            Precision.DOUBLE_DOUBLE if len(whitening.factor.null_columns) else whitening.precision
        )

        @np.errstate(all="ignore")
        def fill_block(span: slice) -> None:
            block = rows.read_block(span, precision)
            centered = whitening.subtract_means(block.columns, block.dummies)
            coordinates = whitening.compute_coordinates(centered, block.dummies)
            violations = self._compute_violations(centered, block.dummies, coordinates, epsilon)
            is_unidentified = violations.any(axis=1) | (abs(block.dummies) @ is_empty > 0)
            errors[block.indices] = np.where(
                is_unidentified, np.nan, self._compute_errors(coordinates)
            ).T

        list(map_ordered(fill_block, rows.split_rows(), self._options.threads))
        return np.ldexp(errors, blocks.transform.target_exponent)

    def compute_model_f(self) -> Float64Array:
        solution, covariance = self._solution, self._covariance
        count = solution.n_rows - solution.residual_df - solution.is_r2_centered
        if not count or (covariance is not None and 0 < covariance.cluster_count <= count):
            return np.full(len(self._residual_sd), np.nan)
        effects, constant = self._compute_effects()
        if self._sandwich is None:
            return np.asarray(((effects / self._residual_sd) ** 2).sum(axis=0) / count)
        is_used, compute = (
            self._whitening.schur.is_eliminated,
            self._sandwich.compute_wald_statistic,
        )
        return (
            np.array([compute(t, column, constant, is_used) for t, column in enumerate(effects.T)])
            / count
        )

    def compute_variance_inflation(self) -> Float64Array:
        whitening, blocks = self._whitening, self._blocks
        if not self._options.intercept:
            whitening = BlockWhitening(factorize_with_constant(whitening.factor))
        gram, diagonal = self.moments.gram, np.arange(blocks.size)
        total, weights = gram[0, 0], blocks.weights
        squares = blocks.join_rows(
            gram[diagonal, diagonal] - gram[0] * (gram[0] / total),
            weights * (total - weights) / total,
        )
        factors: Float64Array = (
            to_float64(squares) * whitening.map_coefficients(Coordinates.compute_norms) ** 2
        )
        support, factor = whitening.null_support, whitening.factor
        is_constant = support[1:].sum(axis=0) == 1
        if self._options.redundant != "drop":
            factors[support[:, ~is_constant].any(axis=1)] = np.inf
        factors[factor.redundant_columns] = factors[0] = np.nan
        factors[factor.null_columns[~is_constant]] = np.inf
        return factors

    @cached_property
    def _is_excluded(self) -> BoolArray:
        """Which of the null columns were dropped, on request or for being constant."""
        support, columns = self._whitening.null_support, self._whitening.factor.null_columns
        is_excluded = (support[1:].sum(axis=0) == 1) | (self._options.redundant == "drop")
        return np.asarray(is_excluded & ~self._solution.theta[columns].any(axis=1))

    def _compute_errors(self, rows: Coordinates) -> Float64Array:
        """Return (targets, rows), under the transform."""
        if self._sandwich is None:
            return self._residual_sd[:, None] * rows.compute_norms()
        return self._sandwich.compute_errors(rows)

    def _compute_violations(
        self,
        centered: RealArray,
        dummies: sparse.csr_array,
        coordinates: Coordinates,
        storage_epsilon: Float64Array,
        row_errors: Float64Array | None = None,
    ) -> Float64Array:
        """Return the product of each row and each null vector, or 0 where it is rounding error."""
        whitening = self._whitening
        if not len(whitening.factor.null_columns):
            return np.zeros((len(centered), 0))
        values = whitening.compute_null_values(centered, dummies)
        tolerances = np.outer(
            coordinates.compute_norms(), whitening.compute_null_tolerances(storage_epsilon)
        )
        if row_errors is not None:
            tolerances += row_errors @ np.abs(to_float64(whitening.other_null_vectors))
        return np.where(np.abs(values) > tolerances, values, 0.0)

    def _compute_effects(self) -> tuple[Float64Array, Float64Array | None]:
        """Return the whitened targets, less the constant if R² is centered, and its unit vector."""
        whitening, blocks = self._whitening, self._blocks
        schur, transform = whitening.schur, self.moments.transform
        columns = np.r_[0, blocks.size : blocks.size + transform.n_targets]
        selection = np.eye(blocks.size + transform.n_targets)[:, columns]
        by_level = blocks.sums.multiply(selection) * sqrt(schur.inverse_pivots)[:, None]
        others = to_double_double(whitening.inverse).T @ schur.shifted_moments.products[:, columns]
        constant, effects = np.hsplit(np.vstack([others.hi, to_float64(by_level)]), [1])
        if not self._solution.is_r2_centered:
            offset = transform.compute_offset(transform.unshifted).hi[transform.terms.n_variables :]
            return effects + constant * offset, None
        constant = constant[:, 0] / np.linalg.norm(constant)
        return effects - np.outer(constant, constant @ effects), constant
