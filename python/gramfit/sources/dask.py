"""A source over Dask collections: one task per partition, then a tree reduction."""

import uuid
from collections.abc import Callable, Sequence
from copy import copy
from functools import partial, reduce
from typing import Any, Self

from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph

from gramfit.core.options import FitOptions
from gramfit.inputs.read import read_dataset
from gramfit.inputs.roles import ColumnRoles
from gramfit.inputs.schema import Schema
from gramfit.sources.dask_partitions import MisalignmentError, Partitions, get_task_threads
from gramfit.sources.errors import EmptySourceError, add_context, add_row_offset
from gramfit.sources.protocol import Combine, Map, Update

_FAN_IN = 8  # results that one task combines


class DaskSource:
    """A BatchSource whose batches are the partitions of X."""

    is_replayable = True

    def __init__(self, X: Any, roles: ColumnRoles, options: FitOptions) -> None:
        if (names := roles.required_columns) is not None:
            X = X[[key for key in X.columns if str(key) in names]]
        self._partitions = Partitions({"X": X, **roles.arguments})
        # Tasks get their rows as arguments, and must not capture whole columns.
        self._roles = roles.replace_arguments(dict.fromkeys(self._partitions.inputs))
        self._missing = options.missing
        self._schema: Schema | None = None
        self.label_names = roles.label_names
        self.threads = get_task_threads(options.threads, X)

    def with_schema(self, schema: Schema) -> Self:
        source = copy(self)
        source._schema = schema
        return source

    def reduce_batches[T](
        self, map_batch: Map[T], combine: Combine[T], update: Update[T] | None = None
    ) -> T:
        partitions = self._partitions
        task = partial(_map_partition, map_batch, self._roles, self._missing, self._schema)

        def compute_total() -> T | None:
            root = _build_tree(partitions.map_blocks(task), partitions.get_row_offsets(), combine)
            partitions.check_row_order(root)
            total: T | None = root.compute()
            return total

        try:
            total = compute_total()
        except MisalignmentError:
            partitions.count_rows()
            total = compute_total()
        if total is None:
            raise EmptySourceError
        return total


def _map_partition[T](
    map_batch: Map[T],
    roles: ColumnRoles,
    missing: str,
    schema: Schema | None,
    blocks: dict[str, Any],
) -> T | Exception | None:
    """Return None for no rows. An input error is returned too: the next task knows its position."""
    try:
        X, roles = blocks["X"], roles.replace_arguments(blocks)
        dataset = read_dataset(X, roles, missing=missing, all_levels=schema is None, schema=schema)
        return map_batch(dataset) if dataset.n_rows else None
    except (ValueError, TypeError) as error:
        return add_context(error)


def _build_tree[T](
    leaves: Sequence[Delayed], offsets: list[int] | None, combine: Combine[T]
) -> Delayed:
    """Return the reduction of `leaves`, in an order that is independent of scheduling."""
    name = f"gramfit-reduce-{uuid.uuid4().hex}"
    keys, tasks = [leaf.key for leaf in leaves], dict[Any, tuple[Callable[..., Any], ...]]()
    while not tasks or len(keys) > 1:
        parents = []
        for start in range(0, len(keys), _FAN_IN):
            children = slice(start, start + _FAN_IN)
            task = partial(_combine_results, combine, start, offsets and offsets[children])
            parents.append((name, len(tasks)))
            tasks[parents[-1]] = (task, *keys[children])
        keys = list(parents)
    return Delayed(keys[0], HighLevelGraph.from_collections(name, tasks, leaves), layer=name)


def _combine_results[T](
    combine: Combine[T], first_index: int, offsets: list[int] | None, *results: T | None
) -> T | None:
    """Combine `results`. Only leaves can be errors, and `first_index` and `offsets` locate them."""
    for index, result in enumerate(results):
        if isinstance(result, Exception):
            if offsets:
                raise add_row_offset(result, offsets[index])
            raise add_context(result, f"In partition {first_index + index}: ")
    nonempty = [result for result in results if result is not None]
    return reduce(combine, nonempty) if nonempty else None
