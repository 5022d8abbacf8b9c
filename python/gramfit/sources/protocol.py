"""The interface between the pipeline and the storage of the rows."""

from collections.abc import Callable
from typing import Protocol

from gramfit.inputs.dataset import Dataset
from gramfit.inputs.schema import Schema

type Map[T] = Callable[[Dataset], T]
type Combine[T] = Callable[[T, T], T]
type Update[T] = Callable[[T, Dataset], T]


class DataSource(Protocol):
    """Rows that are read as a sequence of validated batches."""

    is_replayable: bool  # whether reduce_batches may be called more than once
    label_names: tuple[str, ...]  # the keys of each batch's Dataset.labels
    threads: int | None  # the thread limit for the work on one batch

    def reduce_batches[T](
        self, map_batch: Map[T], combine: Combine[T], update: Update[T] | None = None
    ) -> T:
        """Apply `map_batch` to each batch, and fold the results with `combine` in a fixed order.

        The functions must pickle, and `combine` must be associative. `update(total, batch)` is an
        optional faster equivalent of `combine(total, map_batch(batch))`, for sequential sources.

        Raises:
            EmptySourceError: If there is no batch.
        """


class BatchSource(DataSource, Protocol):
    """A DataSource whose levels are known only after a pass. Until then, each has a dummy."""

    def with_schema(self, schema: Schema) -> DataSource:
        """Return the same rows, read with the columns and levels of `schema`."""
