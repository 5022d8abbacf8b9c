"""The scores w·r·z of rows, for weights w, residuals r and whitened coordinates z.

In whitened coordinates the bread of a sandwich estimator is the identity, so the covariance is a
sum of outer products of scores.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.double_double import (
    DoubleDouble,
    match_precision,
    multiply_split,
    to_double_double,
    to_float64,
)
from gramfit.core.instruments import FirstStage
from gramfit.core.level_codes import LevelCodes
from gramfit.core.polynomial_terms import get_polynomial_terms
from gramfit.core.row_block import RowBlock
from gramfit.core.types import Float64Array, Int64Array, Precision, RealArray
from gramfit.design.selection import is_coded, make_design
from gramfit.inference.context import InferenceContext
from gramfit.inference.polynomials import (
    MAX_FLOAT64_CANCELLATION,
    ActiveRows,
    Polynomials,
    pack_unweighted,
)
from gramfit.inference.whitening import compute_row_norms
from gramfit.inputs.arrays import ArrayColumns
from gramfit.inputs.coded_columns import CodedColumns
from gramfit.inputs.dataset import Dataset
from gramfit.kernels import Backend
from gramfit.solvers.rank import DOUBLE_DOUBLE_PIVOT_TOLERANCE

HIGH_LEVERAGE = 0.99  # leverages sum to the rank, so few rows exceed this
LEVERAGE_MARGIN = 16.0  # 1 - h is zero up to this multiple of its error bound
_SMALL_VALUE_COUNT = 1 << 14  # rows × design columns, up to which double-double is nearly free
_MAX_FLOAT64_SUM_AMPLIFICATION = 1e4  # leaves two digits for the cancellation within a level
_MIN_ROWS_PER_COORDINATE = 16  # amortizes the double-double work on a square matrix
_MIN_CODED_WIDTH_RATIO = 3  # of the coordinates to the stored columns; pays for double-double
_MIN_FLOAT64_PIVOT = 1e-4  # relative to its diagonal entry


class ScoreBlock(NamedTuple):
    """The active rows of one block of a batch, under the transform of the factor."""

    indices: slice | Int64Array  # of the rows in the batch
    rows: ActiveRows
    coordinates: Float64Array  # (rows, coordinates)
    residuals: Float64Array  # (targets, rows)
    weights: Float64Array
    threads: int | None  # available for work on this block

    def compute_scores(self) -> Float64Array:
        """Return (rows, targets × coordinates). With one target, it overwrites `coordinates`."""
        columns, factors = self.coordinates.T[None], (self.residuals * self.weights)[:, None]
        scores = np.multiply(columns, factors, out=columns if len(factors) == 1 else None)
        return scores.reshape(-1, len(self.weights)).T


class OuterProducts:
    """Sums and factorizes the outer products of scores."""

    def __init__(self, backend: Backend, threads: int | None) -> None:
        self.backend, self.threads = backend, threads

    def sum_outer_products(
        self, rows: Float64Array, weights: Float64Array | None, threads: int | None
    ) -> DoubleDouble:
        """Return Σ w z zᵀ over the `rows` z, with small relative error in every direction."""
        kernels, block = self.backend.kernels, RowBlock((rows,), (), weights)
        identity = ColumnTransform.make_identity(get_polynomial_terms(rows.shape[1]), 0)
        sums = kernels.compute_moments(block, identity, Precision.FLOAT64, threads).products[1:, 1:]
        factor = kernels.factorize_cholesky(sums, _MIN_FLOAT64_PIVOT * sums.diagonal(), threads)
        if not factor.diagonal().all():
            sums = kernels.compute_moments(block, identity, Precision.DOUBLE_DOUBLE, threads)
            sums = sums.products[1:, 1:]
        return to_double_double(sums)

    def factorize_sums(self, sums: Sequence[DoubleDouble], scale: float) -> Float64Array:
        """Return R with R[t]ᵀR[t] = `scale` · sums[t], for positive semidefinite `sums`.

        Without pivoting, a pivot of the size of the rounding error corrupts all later columns.
        Adding that error's spectral norm to the diagonal makes the matrix positive definite, so
        the factorization is backward stable at any rank and in any column order.
        """
        roots = []
        for matrix in sums:
            check_finite_sums(matrix)
            shift = len(matrix) * DOUBLE_DOUBLE_PIVOT_TOLERANCE * matrix.hi.diagonal()
            factor = self.backend.kernels.factorize_cholesky(
                matrix + np.diag(shift), shift / 2, self.threads
            )
            roots.append(factor.hi)
        return np.asarray(np.array(roots) * np.sqrt(scale))


class ScoreContext(OuterProducts):
    """What a pass over the rows needs from a solution. It pickles, to run on any worker.

    With a `first_stage`, the rows also hold instruments. Their coordinates are then those of the
    fitted regressors, and their residuals those of the observed ones. `nested_rank` is the number
    of absorbed parameters that the small-sample correction does not count.
    """

    def __init__(
        self,
        context: InferenceContext,
        backend: Backend,
        threads: int | None,
        first_stage: FirstStage | None = None,
        nested_rank: int = 0,
    ) -> None:
        super().__init__(backend, threads)
        whitening = context.whitening
        self.row_count, self.residual_df = context.moments.n_rows, context.residual_df
        self.target_count = whitening.transform.n_targets
        self.coordinate_count = len(whitening.independent)
        self.score_width = self.target_count * self.coordinate_count
        self._whitening, self._nested_rank = whitening, nested_rank
        self._transform, self._factor = whitening.transform, whitening.factor.matrix
        self._coefficients, self._projection = whitening.coefficients, None
        inverse, amplification = whitening.inverse, whitening.amplification
        magnitudes = whitening.compute_magnitudes(self._coefficients)
        if first_stage is not None:
            moments, projection = first_stage
            self._transform, self._projection = moments.transform, to_double_double(projection)
            inverse = projection @ inverse
            self._coefficients = match_precision(inverse, np.zeros(moments.cross.shape))
            self._coefficients[: len(whitening.coefficients)] = whitening.coefficients
            norms = np.sqrt(moments.diagonal[: len(inverse)])
            amplification = max(amplification, *compute_row_norms(to_float64(inverse).T * norms))
            magnitudes = compute_row_norms(to_float64(self._coefficients).T * norms)
        self.leverage_error = whitening.moment_error * amplification**2
        self.unit_leverage_tolerance = min(LEVERAGE_MARGIN * self.leverage_error, 1 - HIGH_LEVERAGE)
        max_magnitude = MAX_FLOAT64_CANCELLATION * context.residual_norm
        use_double_double = bool(
            self.row_count * self._transform.design_column_count <= _SMALL_VALUE_COUNT
            or amplification > MAX_FLOAT64_CANCELLATION
            or (magnitudes > max_magnitude).any()
        )
        make_polynomials = partial(
            Polynomials, self._transform, use_double_double=use_double_double
        )
        self._polynomials = make_polynomials((inverse, self._coefficients))
        self._inverse, self._model = inverse, make_polynomials((self._coefficients,))
        cancels = use_double_double or amplification > _MAX_FLOAT64_SUM_AMPLIFICATION
        self._sum_precision = Precision.DOUBLE_DOUBLE if cancels else Precision.FLOAT64

    def get_coefficient_map(self) -> tuple[Float64Array, Int64Array]:
        """Return the square A and e for which 2**e · A maps whitened to reported coefficients."""
        whitening, kept = self._whitening, self._whitening.independent
        return whitening.theta_coordinates[kept], -whitening.transform.design_exponent[kept]

    def compute_correction(self, count: int) -> float:
        """Return the small-sample factor for `count` clusters or times."""
        return count / (count - 1) * (self.row_count - 1) / (self.residual_df + self._nested_rank)

    def map_blocks[Result](
        self, map_block: Callable[[ScoreBlock], Result], batch: Dataset
    ) -> Iterator[Result]:
        """Apply `map_block` to the blocks of `batch` in parallel. Yield the results in order."""
        return self._map_blocks(map_block, batch, self._polynomials)

    def map_residuals[Result](
        self, map_block: Callable[[ScoreBlock], Result], batch: Dataset
    ) -> Iterator[Result]:
        """Do the same as `map_blocks`, with blocks that have no coordinates."""
        return self._map_blocks(map_block, batch, self._model)

    def prefers_moments(self, batch: Dataset) -> bool:
        """Whether `sum_weighted_coordinates` is as accurate as sums over blocks, and faster."""
        return (
            self._projection is None
            and self._sum_precision is Precision.FLOAT64
            and batch.n_rows >= _MIN_ROWS_PER_COORDINATE * self.coordinate_count
            and self.coordinate_count >= _MIN_CODED_WIDTH_RATIO * _count_stored_columns(batch)
            and self._model.reads_codes(batch)
        )

    def sum_weighted_coordinates(self, batch: Dataset, weights: Float64Array) -> DoubleDouble:
        """Return Σ `weights` z zᵀ, by whitening the double-double moments under these weights."""
        size, kept = self._transform.design_column_count, self._whitening.independent
        check_finite_sums(to_double_double(weights.max(initial=0.0)))
        rows = replace(batch, weights=ArrayColumns(weights[:, None]))
        design = make_design(rows, self._transform.terms, self.backend, self.threads)
        moments = design.accumulate_moments(Precision.DOUBLE_DOUBLE, None)
        sums = to_double_double(np.zeros((size, size)))
        if moments is not None:
            sums = moments.apply_transform(replace(self._transform, weight_exponent=0)).gram
        for _ in range(2):
            sums = self.backend.kernels.solve_triangular(
                to_double_double(self._factor), sums, True
            ).T
        return sums[np.ix_(kept, kept)]

    def sum_scores_by_level(
        self, batch: Dataset, codes: Sequence[LevelCodes]
    ) -> list[Float64Array]:
        """Return (levels, targets × coordinates) for each of `codes`.

        The kernel sums the design columns with the weights w·r, so only the sums are whitened.
        """
        weights = self._compute_weighted_residuals(batch)
        full, count = self._transform, self._transform.terms.n_variables
        transform = ColumnTransform(full.terms, full.shift[:count], full.exponent[:count])
        tables = []
        with np.errstate(all="ignore"):
            for values in weights:
                column = ArrayColumns(values[:, None])
                rows = replace(batch, y=(), weights=column, missing_mask=None)
                design = make_design(rows, full.terms, self.backend, self.threads)
                sums = design.sum_design_columns(transform, codes, self._sum_precision)
                tables.append(list(map(self._whiten, sums)))
        return [np.hstack(p) if len(p) > 1 else p[0] for p in zip(*tables, strict=True)]

    def _compute_weighted_residuals(self, batch: Dataset) -> Float64Array:
        """Return w·r as (targets, rows), with 0 in the inactive rows."""
        products = np.zeros((self.target_count, batch.n_rows))

        def store_active_rows(block: ScoreBlock) -> None:
            products[:, block.indices] = block.residuals * block.weights

        def store_all_rows(block: ScoreBlock) -> None:
            assert isinstance(block.indices, slice)
            out = products[:, block.indices]
            if (weights := batch.read_weights(block.indices)) is None:
                out[:] = block.residuals
                return
            scaled = weights
            if exponent := self._transform.weight_exponent:
                scaled = np.ldexp(weights, -exponent, dtype=np.float64)
            np.multiply(block.residuals, scaled, out=out, where=weights != 0)

        if self._model.use_double_double or is_coded(batch, self._transform.terms):
            list(self.map_residuals(store_active_rows, batch))
        else:  # evaluating the inactive rows is faster than copying the active ones
            all_rows = replace(batch, weights=None, missing_mask=None)
            list(self.map_residuals(store_all_rows, all_rows))
        return products

    def _whiten(self, rows: RealArray) -> Float64Array:
        """Map (rows, design columns) to (rows, coordinates)."""
        if isinstance(rows, DoubleDouble):
            return np.asarray(multiply_split(rows, to_double_double(self._inverse)).hi)
        terms = get_polynomial_terms(rows.shape[1])
        identity = ColumnTransform.make_identity(terms, self.coordinate_count)
        coefficients = np.pad(to_float64(self._inverse), ((1, 0), (0, 0)))
        predict = self.backend.kernels.compute_predictions
        return predict(RowBlock((rows,)), identity, coefficients, self.threads)[0]

    def _map_blocks[Result](
        self, map_block: Callable[[ScoreBlock], Result], batch: Dataset, polynomials: Polynomials
    ) -> Iterator[Result]:
        """`polynomials` are the coordinates, if the blocks need them, and then the model."""
        transform, size = self._transform, -self.target_count
        targets = slice(transform.terms.n_variables, None)
        target_transform = ColumnTransform(
            get_polynomial_terms(0), transform.shift[targets], transform.exponent[targets]
        )
        is_precise = polynomials.use_double_double
        precision = Precision.DOUBLE_DOUBLE if is_precise else Precision.FLOAT64

        def run_block(
            indices: slice | Int64Array, rows: ActiveRows, values: RealArray, threads: int | None
        ) -> Result:
            observed = pack_unweighted(RowBlock((), rows.y), target_transform, precision)[1:]
            residuals = to_float64(observed - values[:, size:].T)
            weights = np.ones(rows.n_rows)
            if rows.weights is not None:
                weights = np.ldexp(rows.weights, -transform.weight_exponent, dtype=np.float64)
            coordinates = to_float64(values)[:, :size]
            return map_block(ScoreBlock(indices, rows, coordinates, residuals, weights, threads))

        return polynomials.map_blocks(run_block, batch, self.backend, self.threads)

    def compute_leverage_complements(self, block: ScoreBlock) -> Float64Array:
        """Return 1 - h for each row.

        Where it cancels so do the residuals. Both are recomputed there in double-double, and
        `block.residuals` is updated in place.
        """
        coordinates, weights = block.coordinates, block.weights
        complements: Float64Array = 1 - weights * np.einsum("ij,ij->i", coordinates, coordinates)
        high = np.flatnonzero(complements < 1 - HIGH_LEVERAGE)
        if len(high):
            rows, size = block.rows.select_rows(high), self._transform.design_column_count
            panel = pack_unweighted(rows, self._transform, Precision.DOUBLE_DOUBLE)
            factor, coefficients = map(to_double_double, (self._factor, self._coefficients))
            fitted = panel[:size] if self._projection is None else self._projection.T @ panel[:size]
            whitened = self.backend.kernels.solve_triangular(factor, fitted, True)
            complements[high] = (1.0 - (whitened * whitened).sum(0) * weights[high]).hi
            block.residuals[:, high] = (panel[size:] - coefficients.T @ panel[:size]).hi
        return complements

    def sum_score_products(
        self, scores: Float64Array, weights: Float64Array | None, threads: int | None
    ) -> list[DoubleDouble]:
        """Apply `sum_outer_products` to the columns of each target in `scores`."""
        parts = np.hsplit(scores, self.target_count)
        return [self.sum_outer_products(part, weights, threads) for part in parts]


def _count_stored_columns(dataset: Dataset) -> int:
    """Return the number of numeric columns and code columns in `dataset.x`."""
    return sum(1 if isinstance(block, CodedColumns) else block.shape[1] for block in dataset.x)


def check_finite_sums(sums: DoubleDouble) -> None:
    if not np.isfinite(sums.hi).all():
        raise ValueError("The robust standard errors are too large for float64. Rescale X or y.")
