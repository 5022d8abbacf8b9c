"""The moments of the within-transformed rows, from a pass over those rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.double_double import DoubleDouble, to_double_double
from gramfit.core.polynomial_terms import get_polynomial_terms
from gramfit.core.row_block import RowBlock
from gramfit.core.types import Precision, RealArray
from gramfit.inputs.dataset import Dataset
from gramfit.kernels import Backend
from gramfit.solvers.absorption.within import (
    ColumnEffects,
    RowEncoder,
    WithinColumns,
    convert_to_data_units,
)
from gramfit.sources.protocol import DataSource

type Sums = tuple[DoubleDouble, DoubleDouble]  # `MomentMatrix.products` and `squares`


@dataclass(frozen=True, eq=False)
class WithinReader:
    """Reads [X y] minus the effects `values`, which are under `transform`. It pickles."""

    values: Sequence[RealArray]
    transform: ColumnTransform
    encode_rows: RowEncoder
    backend: Backend
    threads: int | None

    def subtract_effects(self, batch: Dataset) -> WithinColumns:
        tables = convert_to_data_units(self.values, self.transform)
        effects, codes = ColumnEffects(tables, np.zeros(0, bool)), self.encode_rows(batch)
        return WithinColumns(batch, batch.x + batch.y, effects, codes, self.backend, self.threads)

    def make_joint_transform(self, copy_count: int) -> ColumnTransform:
        """Return the scales for all columns as variables, and `copy_count` copies as targets."""
        exponent = np.tile(self.transform.exponent, 1 + copy_count)
        terms = get_polynomial_terms(len(self.transform.exponent))
        shift = np.zeros(len(exponent))
        return ColumnTransform(terms, shift, exponent, self.transform.weight_exponent)

    def sum_moments(self, source: DataSource, precision: Precision) -> Sums:
        """Return the sums under `transform.unshifted`."""
        return source.reduce_batches(partial(self._sum_batch, precision), _add_sums)

    @np.errstate(all="ignore")
    def _sum_batch(self, precision: Precision, batch: Dataset) -> Sums:
        columns, transform = self.subtract_effects(batch), self.transform.unshifted
        count, kernels = transform.terms.count, self.backend.kernels
        products = to_double_double(np.zeros((1 + count, 1 + len(transform.shift))))
        squares = to_double_double(np.zeros(transform.n_targets))
        for rows in batch.split_rows():
            (high, low), weights = columns.read_words(rows), batch.read_weights(rows)
            block = RowBlock((high[:, :count],), (high[:, count:],), weights)
            sums = kernels.compute_moments(block, transform, precision, self.threads)
            products, squares = products + sums.products, squares + sums.squares
            if len(low):  # its own square is negligible
                block, joint = RowBlock((high,), (low,), weights), self.make_joint_transform(1)
                sums = kernels.compute_moments(block, joint, Precision.FLOAT64, self.threads)
                cross = sums.products[1:, 1 + high.shape[1] :]
                cross = cross + cross.T
                products[1:, 1:] = products[1:, 1:] + cross[:count]
                squares = squares + cross.diagonal()[count:]
        return products, squares


def _add_sums(left: Sums, right: Sums) -> Sums:
    return left[0] + right[0], left[1] + right[1]
