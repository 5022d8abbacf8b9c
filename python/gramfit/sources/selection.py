"""The selector that turns any X into a DataSource."""

from collections.abc import Collection, Generator, Iterator
from functools import partial
from typing import Any

from gramfit.core.options import FitOptions
from gramfit.inputs.lazy import is_arrow_source, is_lazy_collection, is_lazy_frame, is_lazy_source
from gramfit.inputs.read import read_model_dataset
from gramfit.inputs.roles import ColumnRoles
from gramfit.kernels import Backend
from gramfit.sources.memory import MemorySource
from gramfit.sources.protocol import BatchSource
lazy from gramfit.sources.arrow import is_batch_reader, read_arrow_batches
lazy from gramfit.sources.dask import DaskSource
lazy from gramfit.sources.polars import read_polars_batches
lazy from gramfit.sources.stream import StreamSource


def select_source(
    X: Any,
    roles: ColumnRoles,
    options: FitOptions,
    *,
    all_levels: bool = False,
    backend: Backend | None = None,
) -> MemorySource | BatchSource:
    """Return the source of the rows of X. `all_levels` gives rows in memory no baseline levels."""
    if is_lazy_collection(X):
        return DaskSource(X, roles, options)
    if is_lazy_source(X):
        read = partial(read_batches, X, roles.required_columns)
        return StreamSource(read, is_replayable(X), roles, options)
    dataset = read_model_dataset(X, roles, options, all_levels=all_levels, backend=backend)
    return MemorySource(dataset, options.threads)


def read_batches(batches: Any, columns: Collection[str] | None = None) -> Generator[Any]:
    """Yield the batches of a lazy source, with at least `columns`, or the items of an iterable."""
    if is_arrow_source(batches):
        yield from read_arrow_batches(batches, columns)
    elif is_lazy_frame(batches):
        yield from read_polars_batches(batches, columns)
    else:
        # `yield from` would close the caller's generator, which must be resumable after an error.
        for batch in batches:  # noqa: UP028
            yield batch


def is_replayable(batches: Any) -> bool:
    """Return whether `read_batches(batches)` can be expected to yield the same rows twice."""
    return not isinstance(batches, Iterator) and not is_batch_reader(batches)
