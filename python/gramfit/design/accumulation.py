"""Accumulating the moments of rows, under a transform that centers and scales them."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from gramfit.core.column_transform import ColumnTransform, compute_scale_exponent
from gramfit.core.double_double import to_float64
from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.polynomial_terms import PolynomialTerms
from gramfit.core.row_block import RowBlock
from gramfit.core.threads import split_range
from gramfit.core.types import Float64Array, Precision
from gramfit.core.witness import WitnessRows
from gramfit.inputs.dataset import Dataset
from gramfit.kernels import Backend

_SAMPLE_ROWS = 16
_GOLDEN_RATIO = 0.6180339887498949  # gives an even sample that aliases with no period of the data
_MAX_MEAN_SQUARE = 2.0**600  # beyond this, or its inverse, products may overflow or underflow
_RECENTERING_PASSES = 3  # each gains 16 digits; only extreme weights need more than one
_TALL_ROWS = 10_000
_BLOCK_VALUES = 1 << 16  # keeps temporaries in cache


def accumulate_moments(
    dataset: Dataset,
    terms: PolynomialTerms,
    precision: Precision,
    backend: Backend,
    threads: int | None,
    total: MomentMatrix | None = None,
    *,
    keeps_witness: bool = True,
) -> MomentMatrix | None:
    """Return `total` plus the moments of `dataset`, or None if there is still no active row."""
    terms.check_size()
    earlier = total
    if total is not None and total.witness:
        total = replace(total, witness=None)
    for _, block in dataset.iterate_blocks():
        reader = _BlockReader(dataset, block, terms, precision, backend, threads)
        if total is not None:
            # Most blocks suit the transform of the earlier ones, and add without a conversion.
            with np.errstate(all="ignore"):
                part = reader.compute_moments(total.transform)
                combined = total + part
            if _is_finite(part) and reader.is_in_range(combined) and _is_centered(combined):
                total = combined
                continue
        if (local := reader.compute_centered_moments()) is not None:
            total = local if total is None else total + local
    return add_witness(total, dataset, earlier) if total and keeps_witness else total


def add_witness(
    total: MomentMatrix, dataset: Dataset, earlier: MomentMatrix | None
) -> MomentMatrix:
    """Return `total`, the moments of `earlier` and `dataset`, with witness rows if it needs any."""
    if not total.n_rows or not total.is_double_double:
        return total
    if not (earlier and earlier.witness) and not total.needs_witness:
        return total
    witness = None if earlier is None else earlier.get_witness(dataset.storage_epsilon)
    if not (witness and witness.is_conclusive) and not total.has_extreme_weights:
        # Keep no rows if the sums alone show full rank.
        witness = total.get_witness(dataset.storage_epsilon) or witness
    return replace(total, witness=select_witness_rows(dataset, total.transform.terms, witness))


def select_witness_rows(
    dataset: Dataset, terms: PolynomialTerms, earlier: WitnessRows | None = None
) -> WitnessRows:
    """Return the witness rows of the valid `dataset`, and of the `earlier` rows."""
    witness = WitnessRows(terms, np.empty((0, terms.n_variables)), dataset.storage_epsilon)
    witness = earlier + witness if earlier else witness
    row_count = max(2 * witness.sample_size, _BLOCK_VALUES // (1 + terms.count))
    for rows in split_range(dataset.n_rows, row_count):
        if witness.is_conclusive:
            break
        block = dataset.read_block(rows)
        values = np.hstack(block.x, dtype=np.float64)
        witness = witness.add_rows(values if block.weights is None else values[block.weights > 0])
    return witness


class _BlockReader:
    def __init__(
        self,
        dataset: Dataset,
        block: RowBlock,
        terms: PolynomialTerms,
        precision: Precision,
        backend: Backend,
        threads: int | None,
    ) -> None:
        self.dataset, self.block, self.terms = dataset, block, terms
        self.precision, self.threads = precision, threads
        self.kernels, self.compiled = backend.kernels, backend.solvers

    def compute_moments(self, transform: ColumnTransform) -> MomentMatrix:
        sums = self.kernels.compute_moments(self.block, transform, self.precision, self.threads)
        return MomentMatrix(transform, *sums, self.dataset.storage_epsilon, self._log_weights)

    @cached_property
    def _log_weights(self) -> float:
        weights = self.block.weights
        if weights is None:
            return 0.0
        parts = (weights[rows] for rows in split_range(len(weights), _BLOCK_VALUES))
        return sum(float(np.log(part[part > 0], dtype=np.float64).sum()) for part in parts)

    def compute_centered_moments(self) -> MomentMatrix | None:
        """Return the moments under a transform chosen for the block. None if no row is active."""
        moments: MomentMatrix | None
        if self.compiled is not None and self.block.n_rows:
            epsilon = self.dataset.storage_epsilon
            try:
                moments = self.compiled.accumulate_moments(
                    self.block, epsilon, self.terms, self.precision, self.threads
                )
            except ValueError:
                self.dataset.validate()  # raises the same error with the user's column names
                raise
            return moments
        transform = self._make_transform_from_sample()
        moments = None if transform is None else self.compute_moments(transform)
        if moments is None or not self.is_in_range(moments):
            self.dataset.validate()
            transform = self._make_transform_from_range()
            if transform is None:
                return None
            moments = self.compute_moments(transform)
        for _ in range(_RECENTERING_PASSES):
            if _is_centered(moments):
                break
            moments = self.compute_moments(
                replace(moments.transform, shift=moments.compute_means())
            )
        return moments

    def is_in_range(self, moments: MomentMatrix) -> bool:
        """Whether no sum overflowed or underflowed."""
        if not _is_finite(moments) or not 0 < moments.total_weight <= _MAX_MEAN_SQUARE**0.5:
            return False
        squares = moments.diagonal / moments.total_weight
        squares = squares[squares != 0]
        if not ((squares < _MAX_MEAN_SQUARE) & (squares > 1 / _MAX_MEAN_SQUARE)).all():
            return False
        # With a shift of 0, a sum of zero may come from values whose squares underflowed.
        is_zero = (moments.compute_mean_and_square()[1] == 0) & (moments.transform.shift == 0)
        if not is_zero.any():
            return True
        minimum, maximum = self.kernels.compute_column_range(self.block, self.threads)
        return bool(((minimum >= 0) & (maximum <= 0))[is_zero].all())

    def _make_transform_from_sample(self) -> ColumnTransform | None:
        rows = np.arange(min(self.block.n_rows, _SAMPLE_ROWS))
        if self.block.n_rows > _SAMPLE_ROWS:
            rows = ((rows + 1) * _GOLDEN_RATIO % 1 * self.block.n_rows).astype(np.int64)
        sample, max_weight = self.block.select_rows(rows), 1.0
        if sample.weights is not None:
            max_weight = float(sample.weights.max(initial=0))
            sample = sample.select_rows(sample.weights > 0)
        if not sample.n_rows:
            return None
        values = np.hstack(sample.parts, dtype=np.float64)
        with np.errstate(all="ignore"):
            center = values[0] + (values - values[0]).mean(axis=0)
            half_range = np.abs(values - center).max(axis=0)
        if not np.isfinite(half_range).all() or not np.isfinite(max_weight):
            return None
        return self._make_transform(center, half_range, max_weight)

    def _make_transform_from_range(self) -> ColumnTransform | None:
        weights = self.block.weights
        max_weight = 1.0 if weights is None else float(weights.max(initial=0))
        if not self.block.n_rows or max_weight == 0:
            return None
        minimum, maximum = self.kernels.compute_column_range(self.block, self.threads)
        half_range = maximum / 2 - minimum / 2
        return self._make_transform(minimum + half_range, half_range, max_weight)

    def _make_transform(
        self, center: Float64Array, half_range: Float64Array, max_weight: float
    ) -> ColumnTransform:
        # A shift of 0 is subtracted exactly, and one with few bits usually is. Double-double
        # kernels are faster on exact values, and on tall data they have digits to spare.
        prefers_zero = (
            self.precision is Precision.DOUBLE_DOUBLE
            and self.terms.degree == 1
            and self.block.n_rows >= _TALL_ROWS
            and not self._log_weights
        )
        grid_exponent = np.frexp(half_range)[1] - 3
        with np.errstate(over="ignore"):
            quantized = np.ldexp(np.rint(np.ldexp(center, -grid_exponent)), grid_exponent)
        shift = np.where((half_range > 0) & np.isfinite(quantized), quantized, center)
        shift[np.abs(center) / (4.0 if prefers_zero else 0.25) <= half_range] = 0.0
        magnitude = np.where(half_range > 0, half_range, np.abs(center))
        exponent = compute_scale_exponent(magnitude, self.terms.degree)
        weight_exponent = int(compute_scale_exponent(np.array(max_weight), 1)) // 2 * 2
        return ColumnTransform(self.terms, shift, exponent, weight_exponent)


def _is_finite(moments: MomentMatrix) -> bool:
    sums = (moments.diagonal, to_float64(moments.cross))
    return all(np.isfinite(values).all() for values in sums)


def _is_centered(moments: MomentMatrix) -> bool:
    """Whether each shift is within a few standard deviations of its mean, or equal in float64."""
    mean, square = moments.compute_mean_and_square()
    limit = 4.0
    if moments.transform.terms.degree == 1:
        limit = 256.0 if moments.n_rows >= _TALL_ROWS and not moments.log_weights else 16.0
    is_near = mean**2 <= limit * (square - mean**2)
    return bool((is_near | (moments.compute_means() == moments.transform.shift)).all())
