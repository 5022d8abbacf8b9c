"""Batches from pyarrow datasets, scanners and readers, in bounded memory."""

from collections.abc import Collection, Generator
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

lazy import pyarrow as pa
lazy import pyarrow.dataset as ds
lazy import pyarrow.parquet as pq
lazy from pyarrow.fs import LocalFileSystem

from gramfit.core.threads import ThreadPool
from gramfit.inputs.dataset import Dataset
from gramfit.inputs.libraries import is_instance
from gramfit.inputs.schema import Level
from gramfit.sources.errors import NOT_REPLAYABLE_MESSAGE, ReplayError

_BATCH_VALUES = 1 << 21  # 16 MB, which amortizes the fixed cost of a batch
_PARQUET_BUFFER_BYTES = 1 << 16  # per column; without a buffer, a whole row group is read at once
_READAHEAD = 2  # files, and batches per file
_MAX_COALESCED_BATCHES = 256  # bounds the memory overhead of tiny batches

type Batches = Generator[pa.RecordBatch | pa.Table]


def is_batch_reader(source: object) -> bool:
    return is_instance(source, "pyarrow", "RecordBatchReader")


def get_arrow_schema(source: Any) -> pa.Schema:
    """Return the schema of the batches of `source`."""
    if is_batch_reader(source) or isinstance(source, ds.Dataset):
        return source.schema
    return (source if isinstance(source, ds.Scanner) else source.scanner()).projected_schema


def read_arrow_batches(source: Any, columns: Collection[str] | None = None) -> Batches:
    """Yield the rows of `source` in order. Closing the generator stops the reading.

    A dataset or a fragment reads only `columns`, if they are given.
    """
    if is_batch_reader(source):
        yield from source  # it may run the caller's code, which must stay on the caller's thread
        return
    schema = get_arrow_schema(source)
    names = None if columns is None else [name for name in schema.names if name in columns]
    if isinstance(source, ds.Dataset):
        yield from _prefetch_batches(_coalesce_batches(_read_dataset(source, names)))
    else:  # a scanner has its own threads
        scanner = source if isinstance(source, ds.Scanner) else source.scanner(columns=names)
        yield from _coalesce_batches(_read_scanner(scanner))


def extend_dictionaries(dataset: Dataset, dictionaries: dict[str, dict[Level, None]]) -> Dataset:
    """Order levels by first appearance in any batch's dictionary, as Arrow's unification does."""
    if dataset.schema.columns is None or not any(c.declared for c in dataset.schema.factors):
        return dataset
    columns = []
    for column in dataset.schema.factors:
        if column.declared:
            levels = dictionaries.setdefault(column.name, {})
            levels.update(dict.fromkeys(column.declared))
            column = column._replace(declared=tuple(levels))
        columns.append(column)
    return replace(dataset, schema=dataset.schema.with_factors(columns))


def _compute_batch_size(schema: pa.Schema) -> int:
    return max(1, _BATCH_VALUES // max(1, len(schema)))


def _widen_dictionaries(schema: pa.Schema) -> pa.Schema:
    """Use int32 indices: the type in one file may be too narrow for the levels of others."""
    for index, field in enumerate(schema):
        if pa.types.is_dictionary(field.type):
            int32_dictionary = pa.dictionary(pa.int32(), field.type.value_type, field.type.ordered)
            schema = schema.set(index, field.with_type(int32_dictionary))
    return schema


def _coalesce_batches(batches: Batches) -> Batches:
    """Concatenate short batches, such as the blocks of a CSV file. Long ones are not copied."""

    def concatenate() -> pa.Table:
        table = pa.Table.from_batches(pending)
        schema = _widen_dictionaries(table.schema)
        return (table if schema == table.schema else table.cast(schema)).combine_chunks()

    pending, row_count = [], 0
    with closing(batches):
        for batch in batches:
            pending.append(batch)
            row_count += len(batch)
            is_full = row_count >= _compute_batch_size(batch.schema) // 2
            if is_full or len(pending) == _MAX_COALESCED_BATCHES:
                yield concatenate()
                pending, row_count = [], 0
    if pending:
        yield concatenate()


def _prefetch_batches(batches: Batches) -> Batches:
    """Read the next batch on a worker thread while the caller processes the current one."""
    with closing(batches), ThreadPool(1) as pool:
        future = pool.submit(next, batches, None)
        while (batch := future.result()) is not None:
            future = pool.submit(next, batches, None)
            yield batch


def _read_scanner(scanner: ds.Scanner) -> Batches:
    try:
        # Releasing this iterator stops the scan, whereas closing `to_reader()` reads to the end.
        yield from scanner.to_batches()
    except ValueError as error:
        if "OneShotFragment" not in str(error):  # the only sign that a scanner wraps a stream
            raise
        raise ReplayError(f"The scanner has been read already. {NOT_REPLAYABLE_MESSAGE}") from None


def _read_dataset(dataset: ds.Dataset, names: list[str] | None) -> Batches:
    schema = dataset.schema if names is None else pa.schema(map(dataset.schema.field, names))
    scan_options, file_readahead = None, _READAHEAD
    if _has_default_parquet_options(dataset):
        schema, fragments = _widen_dictionaries(schema), None
        if isinstance(dataset.filesystem, LocalFileSystem):
            with suppress(ValueError):  # the dataset has a filter
                fragments = dataset.get_fragments()
        if fragments is not None:
            for fragment in fragments:
                yield from _read_parquet_file(fragment, schema)
            return
        scan_options = ds.ParquetFragmentScanOptions(pre_buffer=False)  # or it caches whole files
        file_readahead = 1  # each file buffers several row groups
    scanner = dataset.scanner(
        columns=names,
        batch_size=_compute_batch_size(schema),
        batch_readahead=_READAHEAD,
        fragment_readahead=file_readahead,
        fragment_scan_options=scan_options,
    )
    yield from _read_scanner(scanner)


def _has_default_parquet_options(dataset: ds.Dataset) -> bool:
    if not isinstance(getattr(dataset, "format", None), ds.ParquetFileFormat):
        return False
    options = dataset.format.default_fragment_scan_options
    # `equals` ignores decryption, and builds without encryption raise on these attributes.
    with suppress(NotImplementedError):
        if options.parquet_decryption_config or options.decryption_properties:
            return False
    return bool(options.equals(ds.ParquetFragmentScanOptions()))


def _read_parquet_file(fragment: ds.ParquetFileFragment, schema: pa.Schema) -> Batches:
    """Read the columns of `schema` page by page. A scanner would buffer several row groups."""
    keys = ds.get_partition_keys(fragment.partition_expression)
    stored = set(fragment.physical_schema.names) - set(keys)
    names = [name for name in schema.names if name in stored]
    row_groups = [group.id for group in fragment.row_groups]
    with fragment.open() as handle:
        file = pq.ParquetFile(
            handle, metadata=fragment.metadata, pre_buffer=False, buffer_size=_PARQUET_BUFFER_BYTES
        )
        for batch in file.iter_batches(_compute_batch_size(schema), row_groups, names):
            columns = [
                batch.column(field.name)
                if field.name in stored
                else pa.repeat(pa.scalar(keys.get(field.name), field.type), len(batch))
                for field in schema
            ]
            yield pa.record_batch(columns, names=schema.names).cast(schema)
