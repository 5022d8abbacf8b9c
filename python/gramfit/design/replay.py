"""The check that a later pass over a source reads the rows that its moments came from."""

from functools import partial

import numpy as np

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.double_double import to_float64
from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.types import Float64Array
from gramfit.design.coded_products import CodedProducts
from gramfit.design.selection import make_design
from gramfit.inputs.dataset import Dataset
from gramfit.kernels import Backend
from gramfit.sources.errors import NOT_REPLAYABLE_MESSAGE, EmptySourceError, ReplayError
from gramfit.sources.protocol import Combine, DataSource, Map, Update

_RELATIVE_TOLERANCE = 1e-11
_MIN_ROOT_MEAN_SQUARE = 1e-12  # of a transformed column; a constant column has 0

type Checked[T] = tuple[T, int, Float64Array]  # a result, its active row count, and its checksum


class VerifiedSource:
    """A DataSource whose passes raise ReplayError unless they read rows with these `moments`.

    This is Freivalds' check. For fixed pseudorandom coefficients, Σ w f r and Σ w r² follow from
    the moments, and cost O(rows × terms) from the rows, in any order and any batches.
    """

    def __init__(
        self, source: DataSource, moments: MomentMatrix | CodedProducts, backend: Backend
    ) -> None:
        self._source, self._moments, self._backend = source, moments, backend
        self.is_replayable, self.label_names = source.is_replayable, source.label_names
        self.threads = source.threads

    def reduce_batches[T](
        self, map_batch: Map[T], combine: Combine[T], update: Update[T] | None = None
    ) -> T:
        moments, size = self._moments, self._moments.transform.design_column_count
        norms = np.sqrt(abs(moments.diagonal) + _MIN_ROOT_MEAN_SQUARE**2 * moments.total_weight)
        column_norms, target_norms = norms[:size, None], norms[size:]
        coefficients = np.sin(np.arange(1.0, size + 1)[:, None] ** 2) * target_norms / column_norms
        arguments = moments.transform, coefficients, self._backend, self.threads
        try:
            result, row_count, checksum = self._source.reduce_batches(
                partial(_map_and_check, map_batch, *arguments), partial(_combine_checked, combine)
            )
        except EmptySourceError:
            raise ReplayError(NOT_REPLAYABLE_MESSAGE) from None
        expected = np.vstack(list(map(to_float64, moments.compute_residual_products(coefficients))))
        residual_bound = (size + 1) * target_norms
        scale = np.vstack([column_norms * residual_bound, residual_bound**2])
        if row_count != moments.n_rows:
            change = f"{row_count:,} rows, but the first read {moments.n_rows:,}"
        elif not (abs(checksum - expected) <= _RELATIVE_TOLERANCE * scale).all():
            change = "other values than the first"
        else:
            return result
        raise ReplayError(
            f"A later pass over the source read {change}. The source must give the same rows each "
            "time it is read: seed its random numbers, or write it to files first."
        )


def _map_and_check[T](
    map_batch: Map[T],
    transform: ColumnTransform,
    coefficients: Float64Array,
    backend: Backend,
    threads: int | None,
    dataset: Dataset,
) -> Checked[T]:
    design = make_design(dataset, transform.terms, backend, threads)
    with np.errstate(all="ignore"):
        sums = design.compute_cost_and_gradient(coefficients, transform)
    checksum = np.vstack([-sums.gradient, sums.squares])
    return map_batch(dataset), dataset.active_row_count, checksum


def _combine_checked[T](combine: Combine[T], left: Checked[T], right: Checked[T]) -> Checked[T]:
    return combine(left[0], right[0]), left[1] + right[1], left[2] + right[2]
