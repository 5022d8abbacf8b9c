"""Effects of rows in memory, where each step of refinement is another pass."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from gramfit.core.column_transform import ColumnTransform, compute_scale_exponent
from gramfit.core.level_codes import LevelCodes
from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.polynomial_terms import get_polynomial_terms
from gramfit.core.types import Float64Array, Precision, RealArray
from gramfit.core.witness import RESOLUTION
from gramfit.design.dense import DenseDesign
from gramfit.design.level_sums import accumulate_level_sums
from gramfit.inputs.dataset import Dataset
from gramfit.inputs.effects import encode_levels, list_effects, select_labels
from gramfit.inputs.label_lists import select_label_names
from gramfit.kernels import Backend
from gramfit.kernels.levels_protocol import Grouping, LevelSums
from gramfit.solvers.absorption.cells import Cells
from gramfit.solvers.absorption.protocol import OVERFLOW_MESSAGE
from gramfit.solvers.absorption.row_moments import WithinReader
from gramfit.solvers.absorption.within import (
    RowEncoder,
)
from gramfit.sources.memory import MemorySource
from gramfit.sources.protocol import DataSource

_SAMPLE_ROWS = 64
_MAX_MAGNITUDE = 2.0**250  # of a transformed sum; beyond it, or its inverse, squares are unsafe


class MemoryEffectData:
    """The EffectData of a MemorySource. Each active row is a cell."""

    def __init__(self, source: MemorySource, backend: Backend) -> None:
        self._dataset = dataset = source.dataset
        self._backend, self._threads = backend, source.threads
        self.source: DataSource = source
        self.schema, self.dropped_row_count = dataset.schema, dataset.dropped_row_count
        if not dataset.active_row_count:
            raise ValueError(dataset.describe_empty())
        effects = list_effects(source.label_names)
        encoded = [encode_levels(e, select_labels(dataset.labels, e)) for e in effects]
        self.levels = [levels for levels, _ in encoded]
        self._codes = row_codes = [codes for _, codes in encoded]
        self.encode_rows: RowEncoder = lambda _: row_codes
        self.cells, self._max_weight, weight_exponent = self._make_cells()
        self.transform, self.norms = self._sample_columns(weight_exponent)
        results = self._sum_by_level(dataset, self.transform)
        if not _is_in_range(results):
            self.transform, self.norms = self._measure_columns(weight_exponent)
            results = self._sum_by_level(dataset, self.transform)
            if not all(np.isfinite(sums).all() for sums, _ in results):
                raise ValueError(OVERFLOW_MESSAGE)
        self.row_counts = [counts for _, counts in results]
        self.level_weights = [sums[:, 0].copy() for sums, _ in results]
        self.level_sums = [np.ascontiguousarray(sums[:, 1:]) for sums, _ in results]

    def compute_moments(self) -> MomentMatrix:
        kernel, transform = self._backend.kernels.compute_moments, self.transform
        blocks = (block for _, block in self._dataset.iterate_blocks())
        parts = [kernel(block, transform, Precision.FLOAT64, self._threads) for block in blocks]
        products, squares = (sum(part[field] for part in parts) for field in range(2))
        return self._make_moments(transform, products, squares)

    def compute_within_sums(self, values: Sequence[RealArray]) -> list[Float64Array]:
        reader = self._make_reader(values)
        dataset = replace(self._dataset, x=(reader.subtract_effects(self._dataset),), y=())
        results = self._sum_by_level(dataset, reader.make_joint_transform(0))
        return [np.ascontiguousarray(sums[:, 1:]) for sums, _ in results]

    def compute_within_moments(
        self, values: Sequence[RealArray], precision: Precision
    ) -> MomentMatrix:
        sums = self._make_reader(values).sum_moments(self.source, precision)
        return self._make_moments(self.transform.unshifted, *sums).to_precision(precision)

    def compute_resolution(self, centered_norms: Float64Array, norms: Float64Array) -> Float64Array:
        return RESOLUTION * (centered_norms + RESOLUTION * norms)

    def _make_moments(
        self, transform: ColumnTransform, products: RealArray, squares: RealArray
    ) -> MomentMatrix:
        totals = len(self.cells.codes[0]), self._max_weight, self._dataset.storage_epsilon
        return MomentMatrix(transform, products, squares, *totals, self._log_weights)

    @cached_property
    def _log_weights(self) -> float:
        if (weights := self.cells.weights) is None:
            return 0.0
        scale = len(weights) * self.transform.weight_exponent * np.log(2)
        return float(np.log(weights).sum() + scale)

    def _make_cells(self) -> tuple[Cells, float, int]:
        """Return the cells with scaled weights, the largest of these, and their exponent."""
        dataset = self._dataset
        names = select_label_names(self.source.label_names, "clusters")
        clusters = [dataset.labels[name].codes.astype(np.int32, copy=False) for name in names]
        weights = None if dataset.weights is None else dataset.read_weights(slice(None))
        cells = Cells(self._codes, weights, clusters)
        if dataset.active_mask is not None:
            cells = cells.select_cells(dataset.active_mask)
        if cells.weights is None:
            return cells, 1.0, 0
        if not (cells.weights.min() > 0 and np.isfinite(maximum := float(cells.weights.max()))):
            dataset.validate()
        exponent = int(compute_scale_exponent(np.array(maximum), 1)) // 2 * 2
        weights = np.ldexp(cells.weights, -exponent, dtype=np.float64)
        if not weights.min() > 1 / _MAX_MAGNITUDE:
            raise ValueError(
                "The weights differ too much for absorbed effects: the smallest is below 1e-60 of "
                "the largest. Set such weights to 0."
            )
        return cells._replace(weights=weights), float(weights.max()), exponent

    @np.errstate(all="ignore")
    def _sample_columns(self, weight_exponent: int) -> tuple[ColumnTransform, Float64Array]:
        """Return a transform and `norms`, from evenly spaced rows."""
        dataset = self._dataset
        block = dataset.read_block(slice(None, None, dataset.n_rows // _SAMPLE_ROWS | 1))
        sample = np.hstack(block.parts, dtype=np.float64)
        sample = sample if block.weights is None else sample[block.weights > 0]
        if not len(sample) or not np.isfinite(sample).all():
            return self._measure_columns(weight_exponent)
        center = np.sort(sample, axis=0)[len(sample) // 2]
        deviation = np.sort(abs(sample - center), axis=0)[len(sample) * 7 // 8]
        return self._make_transform(center, deviation, weight_exponent)

    def _measure_columns(self, weight_exponent: int) -> tuple[ColumnTransform, Float64Array]:
        """Return what `_sample_columns` does, from all the rows. This validates them."""
        terms = get_polynomial_terms(self.schema.n_variables)
        design = DenseDesign(self._dataset, terms, self._backend, self._threads)
        statistics = design.compute_column_statistics()
        variance = np.append(statistics.variance[1:], statistics.target_variance)
        deviation = np.ldexp(np.sqrt(variance), statistics.transform.exponent)
        return self._make_transform(statistics.transform.shift, deviation, weight_exponent)

    def _make_transform(
        self, center: Float64Array, deviation: Float64Array, weight_exponent: int
    ) -> tuple[ColumnTransform, Float64Array]:
        exponent = compute_scale_exponent(np.where(deviation > 0, deviation, abs(center)), 1)
        terms, weights = get_polynomial_terms(self.schema.n_variables), self.cells.weights
        total_weight = len(self.cells.codes[0]) if weights is None else weights.sum()
        shift = np.where(abs(center) > deviation, center, 0.0)
        norms = np.ldexp(deviation, -exponent) * np.sqrt(total_weight)
        return ColumnTransform(terms, shift, exponent, weight_exponent), norms

    def _make_reader(self, values: Sequence[RealArray]) -> WithinReader:
        return WithinReader(values, self.transform, self.encode_rows, self._backend, self._threads)

    @np.errstate(all="ignore")
    def _sum_by_level(self, dataset: Dataset, transform: ColumnTransform) -> list[LevelSums]:
        codes = [LevelCodes(*item) for item in zip(self._codes, map(len, self.levels), strict=True)]
        groupings = [Grouping((j,), 1 + len(transform.shift)) for j in range(len(codes))]
        return accumulate_level_sums(
            dataset, transform, codes, groupings, Precision.FLOAT64, self._backend, self._threads
        )


def _is_in_range(results: Sequence[LevelSums]) -> bool:
    """Whether the sums of the smallest effect are finite, and can be squared."""
    sums = min((sums for sums, _ in results), key=len)
    totals = np.einsum("ij->j", abs(sums))
    return bool(((totals < _MAX_MAGNITUDE) & ((totals == 0) | (totals > 1 / _MAX_MAGNITUDE))).all())
