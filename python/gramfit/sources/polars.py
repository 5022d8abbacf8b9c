"""Batches from a polars LazyFrame, in bounded memory."""

import re
from collections.abc import Collection, Iterator

lazy import polars as pl

_MIN_WINDOW_VALUES = 1 << 25
_WINDOW_GROWTH_DIVISOR = 16


def read_polars_batches(
    frame: pl.LazyFrame, columns: Collection[str] | None = None
) -> Iterator[pl.DataFrame]:
    """Yield the rows in order. Parquet is sliced into windows, or polars prefetches gigabytes."""
    if columns is not None:  # by index, since polars takes some names for patterns
        names = enumerate(frame.collect_schema().names())
        frame = frame.select(pl.nth([index for index, name in names if name in columns]))
    if not supports_slice_pushdown(frame):
        yield from frame.collect_batches()
        return
    start, min_rows = 0, max(1, _MIN_WINDOW_VALUES // max(1, len(frame.collect_schema())))
    while True:
        # Each slice counts the rows of all earlier files. Geometric growth keeps that cost linear.
        stop = start + max(min_rows, start // _WINDOW_GROWTH_DIVISOR)
        for batch in frame.slice(start, stop - start).collect_batches():
            start += len(batch)
            yield batch
        if start < stop:
            return


def supports_slice_pushdown(frame: pl.LazyFrame) -> bool:
    """Return whether the query is one Parquet scan that slices without reading earlier rows."""
    plan = frame.slice(7, 13).explain()
    scans = re.findall(r"^ *(\w+) SCAN ", plan, re.MULTILINE)
    is_pushed_down = "SLICE: Positive { offset: 7, len: 13 }" in plan
    has_join = re.search(r"^ *END [A-Z ]*JOIN", plan, re.MULTILINE)
    return scans == ["Parquet"] and is_pushed_down and not has_join
