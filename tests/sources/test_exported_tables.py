"""The rules for exported tables give the same result on every source."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pytest

import gramfit
from in_memory import assert_same_errors, assert_same_fit, iterate_batches, make_house_frame


def write_parquet(frame, directory):
    for index, part in enumerate(iterate_batches(50, frame)):
        part.to_parquet(directory / f"{index}.parquet", index=False)
    return directory


def fit_moments(frame, directory, **options):
    parts = (gramfit.Moments.of(part, "price", **options) for part in iterate_batches(50, frame))
    return sum(parts).solve()


FITTERS = {
    "batches": lambda f, _, **o: gramfit.fit_batches(iterate_batches(7, f), target="price", **o),
    "moments": fit_moments,
    "pyarrow": lambda f, d, **o: gramfit.fit(ds.dataset(write_parquet(f, d)), "price", **o),
    "polars": lambda f, d, **o: gramfit.fit(pl.scan_parquet(write_parquet(f, d)), "price", **o),
    "dask": lambda f, _, **o: gramfit.fit(dd.from_pandas(f, chunksize=40), "price", **o),
}


@pytest.fixture(params=FITTERS)
def fit_table(request, tmp_path):
    return lambda frame, **options: FITTERS[request.param](frame, tmp_path, **options)


def test_index_empty_cells_and_spellings(fit_table):
    clean = make_house_frame().replace("Lyon", "Orl\u00e9ans")
    frame = clean.assign(**{"Unnamed: 5": np.nan})
    frame.loc[:50, "city"] = " " + frame.city[:51].replace("Orl\u00e9ans", "Orle\u0301ans")
    indexed = frame.reset_index(names="Unnamed: 0")
    assert_same_errors(fit_table(indexed), gramfit.fit(clean, "price"))
    fit = fit_table(frame.reindex(range(165)))
    assert_same_errors(fit, gramfit.fit(clean, "price"))
    assert fit.n_dropped == 45


def test_dropped_rows_are_counted(fit_table):
    frame = make_house_frame()
    frame.loc[:59, "area"], frame.loc[100, "city"] = np.nan, " "
    fit = fit_table(frame, missing="drop")
    assert (fit.n_rows, fit.n_dropped) == (59, 61)


def test_errors_quote_the_cells(fit_table):
    frame = make_house_frame().astype({"rooms": str})
    frame.loc[113, "rooms"] = "#DIV/0!"
    with pytest.raises(ValueError, match="#DIV/0!"):
        fit_table(frame)
    frame = make_house_frame()
    frame.loc[100:, "city"] = frame.city.replace("Nice", "NICE")
    with pytest.raises(ValueError, match=r"NICE.*Nice|Nice.*NICE"):
        fit_table(frame)


def test_a_bad_cell_in_a_later_batch_is_quoted():
    frame = make_house_frame()
    for batch in (
        frame[:1].assign(rooms="#REF!"),
        frame.astype({"rooms": str}).replace("3", "#REF!"),
    ):
        with pytest.raises(ValueError, match=r"In batch 1: .*#REF!"):
            gramfit.fit_batches([frame, batch], target="price")


def test_parquet_files_with_narrow_dictionary_indices(tmp_path):
    k = np.arange(1500)
    frame = pd.DataFrame({"shop": [f"s{level:03}" for level in k // 3], "y": k**2 % 13})
    for index, part in enumerate([frame[:300], frame[300:600], frame[600:]]):
        part.astype({"shop": "category"}).to_parquet(tmp_path / f"{index}.parquet")
    dataset, first_two = ds.dataset(tmp_path), ds.dataset(sorted(tmp_path.iterdir())[:2])
    assert dataset.schema.field("shop").type.index_type == pa.int8()
    assert_same_fit(gramfit.fit(dataset, "y"), gramfit.fit(frame, "y"))
    for source in (first_two.filter(ds.field("y") >= 0), first_two.scanner()):
        assert_same_fit(gramfit.fit(source, "y"), gramfit.fit(frame[:600], "y"))
