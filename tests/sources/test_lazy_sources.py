"""`fit` on pyarrow datasets, scanners and readers, and on polars LazyFrames."""

import threading

import fsspec
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from pyarrow.fs import FSSpecHandler, PyFileSystem

import gramfit
from gramfit.sources import arrow, buffer, polars
from in_memory import assert_same_errors, assert_same_fit, iterate_batches, make_house_frame


@pytest.fixture(autouse=True)
def use_short_batches(monkeypatch):
    monkeypatch.setattr(arrow, "_BATCH_VALUES", 100)
    monkeypatch.setattr(polars, "_MIN_WINDOW_VALUES", 1600)


def write_files(frame, directory):
    for number, part in enumerate(iterate_batches(50, frame)):
        part.to_parquet(directory / f"{number}.parquet", row_group_size=30, index=False)
    frame.to_csv(directory / "all.csv", index=False)
    return sorted(map(str, directory.glob("*.parquet")))


SOURCES = {
    "parquet": lambda files, csv: ds.dataset(files),
    "csv": lambda files, csv: ds.dataset(csv, format="csv"),
    "in memory": lambda files, csv: ds.dataset(pq.read_table(files)),
    "scanner": lambda files, csv: ds.dataset(files).scanner(batch_size=17),
    "polars parquet": lambda files, csv: pl.scan_parquet(files),
    "polars csv": lambda files, csv: pl.scan_csv(csv),
}


@pytest.mark.parametrize("kind", SOURCES)
@pytest.mark.parametrize("options", [{}, {"cov": "HC2"}, {"clusters": "rooms"}], ids=str)
def test_the_in_memory_answer(tmp_path, kind, options):
    frame = make_house_frame().assign(w=np.arange(120) % 5 / 2)
    frame.loc[[3, 77], "area"] = np.nan
    source = SOURCES[kind](write_files(frame, tmp_path), tmp_path / "all.csv")
    options = {"weights": "w", "missing": "drop", **options}
    fit = gramfit.fit(source, "price", **options)
    assert_same_errors(fit, gramfit.fit(frame, "price", **options))


@pytest.mark.parametrize("kind", SOURCES)
def test_an_error_names_the_row_of_the_source(tmp_path, kind):
    frame = make_house_frame()
    frame.loc[107, "area"] = np.nan
    source = SOURCES[kind](write_files(frame, tmp_path), tmp_path / "all.csv")
    with pytest.raises(ValueError, match="in row 107, column 'area'"):
        gramfit.fit(source, "price")


def test_datasets_are_read_as_pyarrow_reads_them(tmp_path):
    frame = make_house_frame()
    table = pa.Table.from_pandas(frame.set_axis(np.arange(120) ** 2))
    pq.write_to_dataset(table, tmp_path / "hive", partition_cols=["city", "rooms"])
    hive = ds.dataset(tmp_path / "hive", partitioning="hive")
    encoded = ds.HivePartitioning.discover(infer_dictionary=True)
    files = write_files(frame, tmp_path)
    complete = ds.dataset(files)
    some_groups = [part.subset(row_group_ids=[0]) for part in complete.get_fragments()]
    frame[:9].drop(columns="area").to_parquet(tmp_path / "incomplete")
    frame[:9].iloc[:, ::-1].astype({"rooms": "int8"}).to_parquet(tmp_path / "reversed")
    frame.astype({"city": "category"}).to_parquet(tmp_path / "category", row_group_size=40)
    for dataset in [
        hive,
        hive.filter(ds.field("area") > 50),
        ds.dataset(tmp_path / "hive", partitioning=encoded),
        ds.dataset([complete, complete]),
        ds.dataset(files, schema=complete.schema.remove(0)),
        ds.dataset([*files, str(tmp_path / "incomplete"), str(tmp_path / "reversed")]),
        ds.dataset(tmp_path / "category"),
        ds.FileSystemDataset(some_groups, complete.schema, complete.format, complete.filesystem),
        next(complete.get_fragments()),
    ]:
        expected = gramfit.fit(dataset.to_table(), "price", missing="drop")
        assert_same_fit(gramfit.fit(dataset, "price", missing="drop"), expected)


@pytest.mark.parametrize("values", [1, 7, 100])
def test_parquet_queries_give_the_same_fit_in_windows(tmp_path, monkeypatch, values):
    monkeypatch.setattr(polars, "_MIN_WINDOW_VALUES", 100 * values)
    monkeypatch.setattr(polars, "_WINDOW_GROWTH_DIVISOR", 2)
    scan = pl.scan_parquet(write_files(make_house_frame(), tmp_path))
    cities = pl.LazyFrame({"city": ["Paris"], "tax": [1.0]})
    for query, in_windows in [
        (scan, True),
        (scan.with_columns(JOIN_YEAR=pl.col("area").sqrt()), True),
        (scan.slice(3, 100), False),
        (scan.filter(pl.col("area") > 50), False),
        (scan.with_columns(total=pl.col("area").cum_sum()), False),
        (scan.join(cities, "city", "left").drop("city").fill_null(0), False),
        (pl.concat([scan, scan]), False),
    ]:
        assert polars.supports_slice_pushdown(query) == in_windows
        assert_same_fit(gramfit.fit(query, "price"), gramfit.fit(query.collect(), "price"))


def test_moments_and_several_targets(backend, tmp_path):
    frame = make_house_frame()
    files, targets = write_files(frame, tmp_path), ["price", "area"]
    total = gramfit.Moments.of(ds.dataset(files[:1]), targets, backend=backend)
    total += gramfit.Moments.of(pl.scan_parquet(files[1:]), targets, backend=backend)
    assert_same_fit(total.solve(), gramfit.fit(frame, targets))
    assert_same_fit(gramfit.fit(ds.dataset(files), frame.columns[[2, 0]]), total.solve())


def test_a_source_as_batches_with_a_progress_bar(tmp_path, capsys):
    dataset = ds.dataset(write_files(make_house_frame(), tmp_path))
    fit = gramfit.fit_batches(dataset, target="price", progress=True)
    assert_same_fit(fit, gramfit.fit(make_house_frame(), "price"))
    assert " batches" in capsys.readouterr().err


def test_a_large_row_group_is_read_incrementally(tmp_path, monkeypatch):
    table = pa.table(dict(zip("abcd", np.random.default_rng(0).random((4, 500_000)), strict=True)))
    pq.write_table(table, tmp_path / "one.parquet", use_dictionary=False, data_page_size=1 << 16)
    monkeypatch.setattr(arrow, "_BATCH_VALUES", 40_000)
    before = pa.total_allocated_bytes()
    allocated = [pa.total_allocated_bytes() for _ in arrow.read_arrow_batches(ds.dataset(tmp_path))]
    assert max(allocated) - before < table.nbytes / 4


def test_the_scan_options_of_a_dataset_apply(tmp_path):
    path, table = tmp_path / "one.parquet", pa.Table.from_pandas(make_house_frame())
    pq.write_table(table, path, compression="none", write_page_checksum=True)
    stored = table["area"][5].as_py()
    path.write_bytes(path.read_bytes().replace(np.float64(stored).tobytes(), bytes(8)))
    checked = ds.dataset(path, format=ds.ParquetFileFormat(page_checksum_verification=True))
    with pytest.raises(OSError, match="checksum"):
        gramfit.fit(checked, "price")


def test_sources_that_are_read_once(tmp_path):
    frame = make_house_frame()
    table = pa.Table.from_pandas(frame)
    write_files(frame, tmp_path)
    for make in [
        lambda: table.to_reader(13),
        lambda: pyarrow.csv.open_csv(tmp_path / "all.csv"),
        lambda: ds.Scanner.from_batches(table.to_reader(13)),
    ]:
        assert_same_fit(gramfit.fit(make(), "price"), gramfit.fit(frame, "price"))
        with pytest.raises(ValueError, match="can be read only once"):
            gramfit.fit(make(), "price", cov="HC1")


def test_invalid_arguments():
    lazy = pl.from_pandas(make_house_frame()).lazy()
    with pytest.raises(TypeError, match="y must be the name of a column"):
        gramfit.fit(lazy, np.ones(120))
    with pytest.raises(ValueError, match="missing the column 'cost'"):
        gramfit.fit(lazy, "cost")
    with pytest.raises(ValueError, match="no rows"):
        gramfit.fit(lazy.filter(pl.col("area") < 0), "price")
    with pytest.raises(ValueError, match="needs the rows in memory"):
        gramfit.fit(lazy, "price", solver="gd")


def get_reader_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("gramfit")]


@pytest.mark.parametrize("interruption", [KeyboardInterrupt, ValueError])
def test_the_reader_thread_ends_with_the_fit(tmp_path, monkeypatch, interruption):
    dataset, threads = ds.dataset(write_files(make_house_frame(), tmp_path)), []

    def interrupt(self, data):
        threads.extend(get_reader_threads())
        raise interruption

    monkeypatch.setattr(buffer.BatchBuffer, "add_batch", interrupt)
    with pytest.raises(interruption) as kept_alive:
        gramfit.fit(dataset, "price")
    assert len(threads) == 1
    assert not get_reader_threads(), kept_alive


def test_an_error_stops_the_scan(tmp_path):
    frame, opened = make_house_frame(), []
    frame.loc[0, "area"] = np.inf
    write_files(frame, tmp_path)

    class CountingHandler(FSSpecHandler):
        def open_input_file(self, path):
            opened.append(path)
            return pa.OSFile(path)

    files = [str(tmp_path / "all.csv")] * 500
    counting = PyFileSystem(CountingHandler(fsspec.filesystem("file")))
    with pytest.raises(ValueError, match="infinity in row 0"):
        gramfit.fit(ds.dataset(files, format="csv", filesystem=counting), "price")
    assert 0 < len(opened) < len(files)


def test_a_damaged_file_is_reported_by_pyarrow(tmp_path):
    dataset = ds.dataset(write_files(make_house_frame(), tmp_path))
    (tmp_path / "1.parquet").write_bytes(b"cut short")
    with pytest.raises(pa.ArrowInvalid, match=r"1\.parquet"):
        gramfit.fit(dataset, "price")
    assert not get_reader_threads()


def test_every_csv_reader_gives_an_empty_text_cell_as_missing(tmp_path):
    path = tmp_path / "gaps.csv"
    path.write_text("x,city,y\n1,A,1\n2,B,5\n3,,90\n4,A,4.5\n5,B,8\n6,A,6\n7,B,11\n8,,-40\n")
    expected = gramfit.fit(pl.read_csv(path).drop_nulls(), "y")
    for source in (ds.dataset(path, format="csv"), pyarrow.csv.read_csv(path), pl.scan_csv(path)):
        assert_same_fit(gramfit.fit(source, "y", missing="drop"), expected)
        with pytest.raises(ValueError, match="missing value in row 2, column 'city'"):
            gramfit.fit(source, "y")
