"""Rows in memory, as a source of one batch."""

from gramfit.inputs.dataset import Dataset
from gramfit.sources.protocol import Combine, Map, Update


class MemorySource:
    """A DataSource whose only batch is `dataset`."""

    is_replayable = True

    def __init__(self, dataset: Dataset, threads: int | None = None) -> None:
        self.dataset, self.threads = dataset, threads
        self.label_names = tuple(dataset.labels)

    def reduce_batches[T](
        self, map_batch: Map[T], combine: Combine[T], update: Update[T] | None = None
    ) -> T:
        return map_batch(self.dataset)
