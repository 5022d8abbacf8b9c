"""One Dask task per partition of X, which receives the same rows of every input."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import dask
import numpy as np
from dask.delayed import Delayed
from dask.utils import ensure_dict
lazy import pandas
lazy from dask.array import blockwise
lazy from dask.dataframe import map_partitions

from gramfit.inputs.lazy import is_lazy_collection
from gramfit.inputs.libraries import is_instance
from gramfit.inputs.roles import is_column_reference


class MisalignmentError(ValueError):
    """Blocks that were paired without counting their rows differ in length or index."""


class Partitions:
    """The `arguments`, by name, in the row blocks of arguments["X"].

    Each is a Dask collection, an in-memory sequence, or column names, which `inputs` leaves out.
    """

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.inputs = {
            name: merge_column_chunks(value, name) if is_lazy_collection(value) else value
            for name, value in arguments.items()
            # Only y can name several columns: any other list of strings holds labels.
            if not (is_column_reference(value) and (name == "y" or np.isscalar(value)))
        }
        self._lengths = {name: _get_lengths(value, name) for name, value in self.inputs.items()}
        self._is_aligned = len(set(self._lengths.values()) - {None}) <= 1 and all(
            is_lazy_collection(value) and value.npartitions == self.inputs["X"].npartitions
            for value in self.inputs.values()
        )
        if not self._is_aligned:
            self.count_rows()

    def get_row_offsets(self) -> list[int] | None:
        """Return the first row of each block and then the row count, or None if unknown."""
        lengths = self._lengths["X"]
        return None if lengths is None else [0, *accumulate(lengths)]

    def count_rows(self) -> None:
        """Compute the unknown block lengths, and pair rows by position from now on."""
        unknown = [name for name, lengths in self._lengths.items() if lengths is None]
        with self._preserve_partitions():
            counts = [_map_aligned(len, [self.inputs[name]]) for name in unknown]
        self._lengths.update(zip(unknown, map(tuple, dask.compute(*counts)), strict=True))
        self._is_aligned = False
        totals = {name: sum(lengths or ()) for name, lengths in self._lengths.items()}
        for name, total in totals.items():
            if total != totals["X"]:
                raise ValueError(f"X has {totals['X']} rows, but {name} has {total}.")

    def map_blocks(self, function: Callable[[dict[str, Any]], object]) -> list[Delayed]:
        """Return the delayed results of `function`, which receives one block of each input."""
        task = partial(_run_task, function, tuple(self.inputs), self._is_aligned)
        with self._preserve_partitions():
            if self._is_aligned and len(set(map(is_frame, self.inputs.values()))) == 1:
                return _map_aligned(task, list(self.inputs.values()))
            offsets = self.get_row_offsets() or []
            blocks = [
                _get_blocks(value)
                if self._is_aligned
                else _repartition_rows(value, self._lengths[name] or (), offsets)
                for name, value in self.inputs.items()
            ]
        delayed_task = dask.delayed(task, name="gramfit-block")
        return [delayed_task(*row) for row in zip(*blocks, strict=True)]

    def check_row_order(self, result: Delayed) -> None:
        """Raise ValueError unless every input of `result` passes through all of its shuffles.

        A shuffle orders rows differently each time it runs, and its output index may not show it.
        """
        if len(self.inputs) == 1 or not (shuffle_count := _count_shuffles(result)):
            return
        with self._preserve_partitions():
            if all(
                is_lazy_collection(value)
                and _count_shuffles(_get_blocks(value)[0]) >= shuffle_count
                for value in self.inputs.values()
            ):
                return
        raise ValueError(
            f"The rows of {', '.join(self.inputs)} cannot be paired: a Dask shuffle (merge, "
            "set_index, sort_values, groupby) leaves the row order undefined, and not all of them "
            "come from the same one. Make them columns of one frame before the shuffle and pass "
            "their names, or persist() the shuffled frame."
        )

    def _preserve_partitions(self) -> dask.config.set:
        """Stop the optimizer from fusing Parquet partitions differently for each input."""
        return dask.config.set({"optimization.tune.active": False} if len(self.inputs) > 1 else {})


def is_frame(collection: object) -> bool:
    return is_instance(collection, "dask.dataframe", "DataFrame", "Series")


def get_task_threads(threads: int | None, X: Any) -> int | None:
    """Default to one thread per task, because Dask already runs a task on each processor."""
    return threads if merge_column_chunks(X, "X").npartitions == 1 else threads or 1


def merge_column_chunks(collection: Any, name: str) -> Any:
    """Return `collection` as a Dask frame, or as a Dask array in which no row spans two blocks."""
    if is_frame(collection):
        return collection
    if is_instance(collection, "xarray", "DataArray"):
        collection = collection.data
    if not is_instance(collection, "dask.array", "Array"):
        raise TypeError(
            f"{name} must be a Dask array, DataFrame or Series, not a {type(collection).__name__}."
        )
    if collection.ndim not in (1, 2):
        raise ValueError(f"{name} must have 1 or 2 dimensions, but it has {collection.ndim}.")
    is_split = collection.numblocks[1:] > (1,)
    return collection.rechunk({1: -1}, method="tasks") if is_split else collection


def _count_shuffles(result: Delayed) -> int:
    """Count the barrier tasks of disk and peer-to-peer shuffles. Rechunking keeps the row order."""
    return sum(
        str(key[0] if isinstance(key, tuple) else key).startswith(("barrier-", "shuffle-barrier-"))
        and not is_instance(
            getattr(task, "spec", None), "distributed.shuffle._rechunk", "ArrayRechunkSpec"
        )
        for key, task in ensure_dict(result.dask).items()
    )


def _get_lengths(value: Any, name: str) -> tuple[int, ...] | None:
    if is_lazy_collection(value):
        return None if is_frame(value) or np.isnan(value.shape[0]) else tuple(value.chunks[0])
    if not hasattr(value, "__len__"):
        raise TypeError(f"{name} must have a value for each row, not be a {type(value).__name__}.")
    return (len(value),)


def _map_aligned(task: Callable[..., object], collections: list[Any]) -> list[Delayed]:
    """Map blockwise, so that Dask can fuse `task` with its producers and transfer no rows."""
    if is_frame(collections[0]):
        mapped = map_partitions(task, *collections, meta=(None, object), enforce_metadata=False)
        return list(mapped.to_delayed())
    operands = [
        operand
        for axis, array in enumerate(collections, start=1)
        for operand in (array, (0, axis)[: array.ndim])
    ]
    meta = np.empty(0, object)
    mapped = blockwise(task, (0,), *operands, concatenate=True, align_arrays=False, meta=meta)
    return list(mapped.to_delayed())


def _run_task(
    function: Callable[..., object], names: Sequence[str], checks_alignment: bool, *blocks: Any
) -> object:
    if checks_alignment:
        indexes = [block.index for block in blocks if hasattr(block, "iloc")]
        lengths = {block.shape[0] for block in blocks}
        if len(lengths) > 1 or not all(index.equals(indexes[0]) for index in indexes[1:]):
            raise MisalignmentError("The partitions differ, so their rows will be counted.")
    return function(dict(zip(names, blocks, strict=True)))


def _get_blocks(collection: Any) -> list[Delayed]:
    if is_frame(collection):
        return list(collection.to_delayed())
    # Arrays that are optimized separately would each recompute a common ancestor.
    return list(collection.to_delayed(optimize_graph=False).ravel())


def _repartition_rows(value: Any, lengths: Sequence[int], offsets: list[int]) -> list[Delayed]:
    """Return the rows of `value`, whose blocks have `lengths`, as blocks between `offsets`."""
    if not is_lazy_collection(value):
        return [
            dask.delayed(_slice_rows(value, *rows), traverse=False) for rows in pairwise(offsets)
        ]
    blocks, starts = _get_blocks(value), [0, *accumulate(lengths)]
    if starts == offsets:
        return blocks
    result = []
    for start, stop in pairwise(offsets):
        first = min(bisect_right(starts, start), len(blocks)) - 1
        parts = [
            dask.delayed(_slice_rows)(blocks[i], max(start - starts[i], 0), stop - starts[i])
            for i in range(first, max(bisect_left(starts, stop), first + 1))
        ]
        result.append(parts[0] if len(parts) == 1 else dask.delayed(_concatenate_rows)(*parts))
    return result


def _slice_rows(values: Any, start: int, stop: int) -> Any:
    return getattr(values, "iloc", values)[start:stop]


def _concatenate_rows(*parts: Any) -> Any:
    if hasattr(parts[0], "iloc"):
        return pandas.concat(parts)
    return (np.ma if any(map(np.ma.is_masked, parts)) else np).concatenate(parts)
