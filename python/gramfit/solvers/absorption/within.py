"""Rows from which the effects are subtracted a block at a time: the within transformation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import numpy as np

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.double_double import DoubleDouble, ldexp, to_float64
from gramfit.core.effects import EffectLevels
from gramfit.core.types import BoolArray, Float64Array, Int32Array, RealArray
from gramfit.inputs.arrays import ArrayColumns
from gramfit.inputs.column_block import ColumnBlock
from gramfit.inputs.dataset import Dataset
from gramfit.inputs.effects import find_levels, select_labels
from gramfit.kernels import Backend
from gramfit.solvers.absorption.cells import find_singleton_rows
from gramfit.sources.errors import ReplayError
from gramfit.sources.protocol import Combine, DataSource, Map, Update

_MAX_STORED_VALUES = 1 << 24  # 128 MB; up to here, the readers of a batch share one subtraction

type RowEncoder = Callable[[Dataset], Sequence[Int32Array]]


def convert_to_data_units(
    values: Sequence[RealArray], transform: ColumnTransform
) -> list[RealArray]:
    """Undo `transform` in the `values` of each effect. The smallest one takes the shift."""
    tables = [ldexp(v, transform.exponent) if transform.exponent.any() else v for v in values]
    smallest = min(range(len(tables)), key=lambda effect: len(tables[effect]))
    if transform.shift.any():
        tables[smallest] = tables[smallest] + transform.shift
    return tables


class ColumnEffects:
    """The values of each effect, in the data's units, for some adjacent columns.

    Double-double values are subtracted in double-double. Columns that are `is_absorbed` become 0.
    """

    def __init__(self, values: Sequence[RealArray], is_absorbed: BoolArray) -> None:
        self._values, self._is_absorbed = values, is_absorbed
        self.is_compensated = isinstance(values[0], DoubleDouble)
        self.zero_columns = np.flatnonzero(is_absorbed)

    @cached_property
    def tables(self) -> list[Float64Array]:
        """The high words of each effect, and then any low words."""
        low_words = [v.lo for v in self._values if isinstance(v, DoubleDouble)]
        return list(map(np.ascontiguousarray, [*map(to_float64, self._values), *low_words]))

    def select_columns(self, columns: slice) -> ColumnEffects:
        return ColumnEffects([v[:, columns] for v in self._values], self._is_absorbed[columns])


class WithinColumns(ColumnBlock):
    """The `blocks` of `dataset` minus their `effects`. They count as exact: their rank is known."""

    def __init__(
        self,
        dataset: Dataset,
        blocks: tuple[ColumnBlock, ...],
        effects: ColumnEffects,
        codes: Sequence[Int32Array],
        backend: Backend,
        threads: int | None,
        column_count: int | None = None,  # limits `read` to the first columns
    ) -> None:
        self._dataset = replace(dataset, x=blocks, y=(), weights=None)
        self._effects, self._backend, self._threads = effects, backend, threads
        self._codes = [*codes] * (1 + effects.is_compensated)
        self.shape = dataset.n_rows, effects.tables[0][:, :column_count].shape[1]
        self.chunk_offsets = next((b.chunk_offsets for b in blocks if b.chunk_offsets), ())

    def read(self, rows: slice) -> tuple[Float64Array, None]:
        values = self.read_words(rows)[0]
        values[:, self._effects.zero_columns] = 0.0
        return values[:, : self.shape[1]], None

    def read_words(self, rows: slice) -> tuple[Float64Array, Float64Array]:
        """Return the high words of `rows`, and the low words if the effects are double-double."""
        effects, block = self._effects, self._dataset.read_block(rows)
        codes = [column[rows] for column in self._codes]
        return self._backend.effects.subtract_effects(
            block, codes, effects.tables, effects.is_compensated, self._threads
        )


@dataclass(frozen=True, eq=False)
class WithinTransform:
    """Maps a batch to its within-transformed rows, with the singleton rows inactive. It pickles."""

    encode_rows: RowEncoder
    effects: ColumnEffects  # of [X y]
    is_removed: Sequence[BoolArray] | None  # the levels of singleton rows only, if there are any
    backend: Backend
    threads: int | None

    def apply(self, batch: Dataset) -> Dataset:
        codes, missing_mask = self.encode_rows(batch), batch.missing_mask
        count, width = (sum(b.shape[1] for b in blocks) for blocks in (batch.x, batch.x + batch.y))
        spans = slice(count), slice(count, None)
        subtract_effects = partial(
            WithinColumns, batch, codes=codes, backend=self.backend, threads=self.threads
        )
        x: ColumnBlock
        y: ColumnBlock
        if batch.n_rows * width <= _MAX_STORED_VALUES:
            values = subtract_effects(batch.x + batch.y, self.effects).read(slice(None))[0]
            x, y = (ArrayColumns(values[:, span], None, 0.0) for span in spans)
        else:
            # Subtracting from y as well spares a copy of the tables without its columns.
            x = subtract_effects(batch.x + batch.y, self.effects, column_count=count)
            y = subtract_effects(batch.y, self.effects.select_columns(spans[1]))
        if self.is_removed is not None:
            mask = find_singleton_rows(self.is_removed, codes)
            missing_mask = mask if missing_mask is None else mask | missing_mask
        return replace(batch, x=(x,), y=(y,), missing_mask=missing_mask)


class WithinSource:
    """A DataSource of the batches of `source` under `get_transform()`, called on first use."""

    def __init__(self, source: DataSource, get_transform: Callable[[], WithinTransform]) -> None:
        self._source, self._get_transform = source, cache(get_transform)
        self.is_replayable, self.label_names = source.is_replayable, source.label_names
        self.threads = source.threads

    def reduce_batches[T](
        self, map_batch: Map[T], combine: Combine[T], update: Update[T] | None = None
    ) -> T:
        return self._source.reduce_batches(
            partial(_map_within, self._get_transform(), map_batch), combine
        )


def encode_batch(levels: Sequence[EffectLevels], batch: Dataset) -> list[Int32Array]:
    """Return the codes of `batch` in the `levels` that an earlier pass found."""
    codes = [find_levels(effect, select_labels(batch.labels, effect.columns)) for effect in levels]
    active = slice(None) if batch.active_mask is None else batch.active_mask
    for effect, column in zip(levels, codes, strict=True):
        if column[active].min(initial=0) < 0:
            raise ReplayError(
                f"A later pass over the source read a level of {effect.name!r} that the first did "
                "not. The source must give the same rows each time it is read."
            )
    return codes


def _map_within[T](transform: WithinTransform, map_batch: Map[T], batch: Dataset) -> T:
    return map_batch(transform.apply(batch))
