"""A source of batches that arrive in sequence."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Self

from gramfit.core.options import FitOptions
from gramfit.inputs.dataset import Dataset
from gramfit.inputs.libraries import is_instance
from gramfit.inputs.read import read_dataset
from gramfit.inputs.roles import ColumnRoles, is_column_reference
from gramfit.inputs.schema import Level, Schema
from gramfit.sources.arrow import extend_dictionaries
from gramfit.sources.buffer import BatchBuffer
from gramfit.sources.errors import EmptySourceError, add_row_offset
from gramfit.sources.protocol import Combine, Map, Update


@dataclass
class StreamSource:
    """A BatchSource over `read_batches()`, whose items are frames or tuples (X, y[, weights])."""

    read_batches: Callable[[], Generator[Any]]
    is_replayable: bool
    roles: ColumnRoles
    options: FitOptions
    # Given an error, the batch index and the result of the earlier batches or None, returns the
    # error to raise. By default, the error counts its row from the start of the stream.
    annotate_error: Callable[[Exception, int, Any], Exception] | None = None
    schema: Schema | None = None

    def __post_init__(self) -> None:
        self.label_names, self.threads = self.roles.label_names, self.options.threads
        for name, value in self.roles.arguments.items():
            if value is not None and not is_column_reference(value):
                raise TypeError(
                    f"{name} must be the name of a column when the rows are streamed, but it is a "
                    f"{type(value).__name__}. Make it a column of the source."
                )

    def with_schema(self, schema: Schema) -> Self:
        return replace(self, schema=schema)

    def reduce_batches[T](
        self, map_batch: Map[T], combine: Combine[T], update: Update[T] | None = None
    ) -> T:
        total: T | None = None

        def consume_batch(dataset: Dataset) -> None:
            nonlocal total
            if total is None:
                total = map_batch(dataset)
            else:
                total = update(total, dataset) if update else combine(total, map_batch(dataset))

        buffer, first_row = BatchBuffer(consume_batch, self.roles, self.options, self.schema), 0
        dictionaries: dict[str, dict[Level, None]] = {}
        with closing(self.read_batches()) as batches:
            for index, batch in enumerate(batches):
                try:
                    if (dataset := self._read_batch(batch, dictionaries)) is not None:
                        buffer.add_batch(dataset)
                        first_row += dataset.n_rows
                        del dataset  # free converted columns before the next batch is read
                except (ValueError, TypeError) as error:
                    if self.annotate_error is None:
                        raise add_row_offset(error, first_row) from None
                    buffer.flush()
                    raise self.annotate_error(error, index, total) from None
        buffer.flush()
        if total is None:
            raise EmptySourceError
        return total

    def _read_batch(self, batch: Any, dictionaries: dict[str, dict[Level, None]]) -> Dataset | None:
        """Return None if `batch` is empty, since it then often has the wrong shape or dtype."""
        X, roles = _unpack_batch(batch, self.roles)
        if _is_empty(X) and (roles is self.roles or _is_empty(roles.target)):
            return None
        schema, missing = self.schema, self.options.missing
        dataset = read_dataset(X, roles, missing=missing, all_levels=schema is None, schema=schema)
        if schema is None and is_instance(X, "pyarrow", "RecordBatch", "Table"):
            return extend_dictionaries(dataset, dictionaries)
        return dataset


def _unpack_batch(batch: Any, roles: ColumnRoles) -> tuple[Any, ColumnRoles]:
    is_tuple = isinstance(batch, tuple | list)
    if roles.target is not None and not isinstance(batch, Sequence):
        return batch, roles
    if roles.target is not None or not is_tuple or len(batch) not in (2, 3):
        description = type(batch).__name__ + (f" of length {len(batch)}" if is_tuple else "")
        raise TypeError(
            "A batch must be (X, y) or (X, y, weights), or else a data frame whose y is named "
            f"by target=. This one is a {description}, and target is {roles.target!r}."
        )
    if len(batch) == 3 and roles.weights is not None:
        raise TypeError("The batch has weights, and weights= names a column. Give only one.")
    return batch[0], roles.replace_arguments(dict(zip(("y", "weights"), batch[1:], strict=False)))


def _is_empty(values: Any) -> bool:
    if isinstance(values, list | tuple):
        return not values
    return tuple(getattr(values, "shape", ()))[:1] == (0,)
