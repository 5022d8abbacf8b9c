"""CSV files as users save them give one result through every reader, whole or in batches."""

import io
import re
from decimal import Decimal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pytest
from numpy.testing import assert_allclose

import exact
import gramfit
from gramfit.core.errors import CellError

READERS = {"pandas": pd.read_csv, "polars": pl.read_csv, "pyarrow": pyarrow.csv.read_csv}
ROW_COUNT = 30
k = np.arange(ROW_COUNT)
AREA, PRICE = 20.5 + k * k % 13, 7.25 + k**3 % 17
CITIES = np.array(["Bern", "Genève", "Zürich"], object)[k % 3]
DESIGN = np.column_stack([AREA, k % 3 == 1, k % 3 == 2])


@pytest.fixture(params=READERS)
def read_csv(request):
    def read(text, encoding="utf-8"):
        return READERS[request.param](io.BytesIO(text.encode(encoding)))

    return read


def fit_in_batches(frame, target, **options):
    batches = [frame[start : start + 8] for start in range(0, len(frame), 8)]
    return gramfit.fit_batches(batches, target=target, **options)


@pytest.fixture(params=[gramfit.fit, fit_in_batches])
def fit_table(request):
    return request.param


def make_csv(index=False, **changes):
    columns = {"area": AREA, "city": CITIES, "price": PRICE} | changes
    return pd.DataFrame(columns).to_csv(index=index, lineterminator="\n")


def replace_cells(values, cells):
    return [cells.get(row, value) for row, value in enumerate(values.tolist())]


def assert_exact_fit(fit, rows=slice(None)):
    assert fit.names == ("area", "city[Genève]", "city[Zürich]")
    expected = exact.solve_least_squares(DESIGN[rows], PRICE[rows])
    exact.assert_within_error_bound(fit.intercept, fit.coef, expected)


def test_saved_index_and_empty_unnamed_columns_are_ignored(read_csv, fit_table):
    frame = read_csv(make_csv(index=True).replace("\n", ",,\n"))
    fit = fit_table(frame, "price", cov="HC1")
    assert_exact_fit(fit)
    assert fit.predict(frame).shape == (ROW_COUNT,)


def test_dask_index_is_ignored():
    table = pa.table({"__null_dask_index__": k % 4, "area": AREA, "price": PRICE})
    assert gramfit.fit(table, "price").names == ("area",)


def test_index_of_a_spreadsheet_is_ignored(fit_table):
    frame = pl.DataFrame({"__UNNAMED__0": k, "area": AREA, "price": PRICE})
    assert fit_table(frame, "price").names == ("area",)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_nan_in_an_arrow_dictionary_is_missing(fit_table, dtype):
    rooms = pa.array(np.where(k == 4, np.nan, k % 3).astype(dtype)).dictionary_encode()
    table = pa.table({"area": AREA, "rooms": rooms, "price": PRICE})
    fit = fit_table(table, "price", missing="drop")
    assert (fit.names, fit.n_dropped) == (("area", "rooms[1.0]", "rooms[2.0]"), 1)
    with pytest.raises(ValueError, match="missing value in row 4"):
        fit_table(table, "price")


@pytest.mark.parametrize(
    "columns",
    [{"": k % 4, "a": AREA}, {"": k + 0.5, "a": AREA}, {"": CITIES, "a": AREA}, {"a": AREA, "": k}],
)
def test_other_unnamed_columns_are_refused(read_csv, fit_table, columns):
    frame = read_csv(pd.DataFrame(columns | {"price": PRICE}).to_csv(index=False))
    with pytest.raises(ValueError, match="has no header"):
        fit_table(frame, "price")


def test_empty_rows_are_dropped_and_counted(read_csv, fit_table):
    lines = make_csv(w=np.ones(ROW_COUNT, int), firm=k % 5).splitlines(keepends=True)
    frame = read_csv("".join([*lines[:4], ",,,,\n", *lines[4:], ",,,,\n" * 10]))
    fit = fit_table(frame, "price", weights="w", clusters="firm")
    assert_exact_fit(fit)
    assert (fit.n_rows, fit.n_dropped, fit.summary().n_clusters) == (ROW_COUNT, 11, 5)


@pytest.mark.parametrize("line", ["1.5,,\n", ",Bern,\n", ",,1.5\n"])
def test_partly_empty_row_is_an_error(read_csv, fit_table, line):
    with pytest.raises(ValueError, match=r"missing value in row 31|batch 3.* in row 7"):
        fit_table(read_csv(make_csv() + ",,\n" + line), "price")


def test_empty_row_costs_large_integers_no_digit():
    times = [*(2**60 + k).tolist(), None]
    fit = gramfit.fit(pl.DataFrame({"t": times, "y": [*(3.0 * k), None]}), "y")
    assert_allclose(fit.coef, 3)


@pytest.mark.parametrize("cell", ["#REF!", "12O", "unknown"])
@pytest.mark.parametrize("values", [AREA, k % 2, k * 0], ids=["many", "two", "one"])
@pytest.mark.parametrize("column", ["area", "price"])
def test_invalid_cell_among_numbers_is_quoted(read_csv, cell, values, column):
    text = make_csv(**{column: replace_cells(values, {21: cell})})
    with pytest.raises(CellError, match=re.escape(repr(cell))) as error:
        gramfit.fit(read_csv(text), "price")
    assert (error.value.row, error.value.column) == (21, column)
    with pytest.raises(CellError, match=f"batch 2.*{re.escape(repr(cell))} in row 5"):
        gramfit.fit_batches(pd.read_csv(io.StringIO(text), chunksize=8), target="price")


@pytest.mark.parametrize(
    ("template", "cause"),
    [("{},5", "decimal comma"), ("{} m²", "unit"), ("{}kg", "unit"), ("€{}", "currency")],
)
def test_number_format_is_named(read_csv, fit_table, template, cause):
    with pytest.raises(ValueError, match=f"row 0, column 'area'.*{cause}"):
        fit_table(read_csv(make_csv(area=[template.format(n % 4) for n in k])), "price")


@pytest.mark.parametrize(
    "levels", [["1st", "2nd", "3rd"], ["4th", "5th", "6th"], ["0", "1-4", "5+"], ["A1", "B2", "3"]]
)
def test_levels_with_digits_become_dummies(fit_table, levels):
    frame = pl.DataFrame({"grade": np.array(levels)[k % 3], "price": PRICE})
    assert len(fit_table(frame, "price").names) == 2


def test_undecoded_bytes_are_named():
    table = pyarrow.csv.read_csv(io.BytesIO(make_csv().encode("latin-1")))
    for frame in (table, table.to_pandas(), pl.from_arrow(table)):
        with pytest.raises(TypeError, match=r"'city' holds undecoded bytes.*Gen\\xe8ve.*encoding"):
            gramfit.fit(frame, "price")


SPELLINGS = {0: " Bern", 1: "Gene\u0300ve", 20: "Zürich\xa0", 26: "\tZu\u0308rich "}


def test_spellings_of_a_level_are_merged(read_csv, fit_table):
    frame = read_csv(make_csv(city=replace_cells(CITIES, SPELLINGS | {29: "  "})))
    fit = fit_table(frame, "price", missing="drop", cov="HC0")
    assert_exact_fit(fit, slice(29))
    assert_allclose(fit.predict(frame), [*fit.predict(DESIGN[:29]), np.nan])


@pytest.mark.parametrize("container", [list, np.array, pd.Series, pl.Series, pa.array])
def test_spellings_of_clusters_groups_and_folds_are_merged(container):
    labels = container(replace_cells(CITIES, SPELLINGS | {29: " "}))
    options = {"missing": "drop"}
    assert gramfit.fit(AREA, PRICE, clusters=labels, **options).summary().n_clusters == 3
    assert gramfit.fit_groups(AREA, PRICE, labels, **options).keys.tolist() == CITIES[:3].tolist()
    assert_allclose(
        gramfit.cross_validate(AREA, PRICE, folds=labels, **options).scores,
        gramfit.cross_validate(AREA[:29], PRICE[:29], folds=k[:29] % 3).scores,
    )
    with pytest.raises(ValueError, match=r"clusters has .* row 29"):
        gramfit.fit(AREA, PRICE, clusters=labels)


@pytest.mark.parametrize("cell", ["BERN", "\uff22ern", "Be\u200brn"])
def test_levels_that_differ_in_case_or_invisibly_are_refused(read_csv, fit_table, cell):
    with pytest.raises(ValueError, match="differ only in case") as error:
        fit_table(read_csv(make_csv(city=replace_cells(CITIES, {27: cell}))), "price")
    assert repr(cell) in str(error.value)
    assert "'Bern'" in str(error.value)


def test_misread_header_is_explained(read_csv):
    with pytest.raises(ValueError, match="with the separator ';'"):
        gramfit.fit(read_csv(make_csv().replace(",", ";")), "price")
    with pytest.raises(ValueError, match="skip the lines above the header"):
        gramfit.fit(read_csv("Sales,,\n" + make_csv()), "price")


def test_declared_and_saved_levels_are_not_normalized(tmp_path):
    tags = np.array(["a", "a ", "A"])[k % 3]
    gramfit.fit(pd.DataFrame({"tag": pd.Categorical(tags)}), k % 3).save(tmp_path / "fit.json")
    predictions = gramfit.load(tmp_path / "fit.json").predict(pl.DataFrame({"tag": tags}))
    assert_allclose(predictions, k % 3, atol=1e-12)


def test_missing_value_error_counts_each_column(read_csv):
    changes = {
        "area": replace_cells(AREA, dict.fromkeys([2, 3, 4])),
        "price": replace_cells(PRICE, {9: None}),
    }
    with pytest.raises(ValueError, match=r"row 2, column 'area'.*3 in 'area', 1 in 'price'\."):
        gramfit.fit(read_csv(make_csv(**changes)), "price")
    changes["city"] = replace_cells(CITIES, dict.fromkeys([1, 7]))
    with pytest.raises(ValueError, match=r"3 in 'area', 2 in 'city', 1 in 'price'\."):
        gramfit.fit(read_csv(make_csv(**changes)), "price")


def test_pandas_row_is_matched_by_name():
    fit = gramfit.fit(pd.DataFrame({"area": AREA, "price": 3 * AREA}), "price")
    assert_allclose(fit.predict(pd.Series({"floor": 2.0, "area": 5.0})), [15])
    assert_allclose(fit.predict(pd.Series({"Bern": 2.0, "Basel": 5.0})), [6, 15])
    frame = pd.DataFrame(DESIGN)
    fit = gramfit.fit(frame, PRICE)
    assert_allclose(fit.predict(frame.iloc[4][::-1]), fit.predict(frame)[4:5])


WIDE_TYPES = {
    "Int128": lambda values: pl.Series(values, dtype=pl.Int128),
    "polars decimal": lambda values: pl.Series(map(Decimal, values), dtype=pl.Decimal(38, 2)),
    "arrow decimal": lambda values: pa.array(map(Decimal, values), pa.decimal128(38, 2)),
    "Decimal objects": lambda values: pd.Series(map(Decimal, values)),
    "int objects": list,
}


@pytest.mark.parametrize("type_name", WIDE_TYPES)
def test_wide_integers_keep_every_digit_or_are_refused(type_name):
    convert, offsets = WIDE_TYPES[type_name], (k * k % 13).tolist()
    fit = gramfit.fit(convert([2**62 + offset for offset in offsets]), PRICE)
    assert_allclose(fit.coef, exact.solve_least_squares(AREA, PRICE).coef, rtol=1e-12)
    with pytest.raises(ValueError, match="Subtract an offset"):
        gramfit.fit(convert([2**80 + offset for offset in offsets]), PRICE)


ENTRY_POINTS = {
    "cg": lambda frame: gramfit.fit(frame, "price", solver="cg"),
    "gd": lambda frame: gramfit.fit(frame, "price", solver="gd"),
    "lazy": lambda frame: gramfit.fit(frame.lazy(), "price", cov="HC1"),
    "dask": lambda frame: gramfit.fit(dd.from_pandas(frame.to_pandas(), npartitions=4), "price"),
    "moments": lambda frame: gramfit.Moments.of(frame, "price").solve(),
    "cross_validate": lambda frame: gramfit.cross_validate(frame, "price").best,
}


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_every_entry_point_drops_empty_rows_and_the_index(entry_point):
    fit = ENTRY_POINTS[entry_point](pl.read_csv(io.StringIO(make_csv(index=True) + ",,,\n" * 12)))
    assert_allclose(fit.coef, exact.solve_least_squares(DESIGN, PRICE).coef, rtol=1e-5)
    assert (fit.n_rows, fit.n_dropped) == (ROW_COUNT, 12)
    assert "12 dropped" in repr(fit)


def test_groups_and_windows_drop_empty_rows(read_csv):
    complete, padded = read_csv(make_csv()), read_csv(make_csv() + ",,\n" * 2)
    expected = gramfit.fit_groups(complete, "price", "city")
    assert_allclose(gramfit.fit_groups(padded, "price", "city").coef, expected.coef)
    expected = gramfit.fit_rolling(complete, "price", 12)
    assert_allclose(gramfit.fit_rolling(padded, "price", 12).coef[:ROW_COUNT], expected.coef)


@pytest.mark.parametrize("offset", [2**63 - 5, 2**64 - 20])
def test_uint64_keeps_every_digit(backend, offset):
    steps = k * k % 13
    values = steps.astype(np.uint64) + np.uint64(offset)
    expected = gramfit.fit(steps, PRICE, cov="HC1")
    fit = gramfit.fit(values, PRICE, cov="HC1", backend=backend)
    assert_allclose(fit.summary().std_error[1], expected.summary().std_error[1], rtol=1e-10)
    assert_allclose(fit.predict(values), expected.predict(steps), rtol=1e-10)
    batches = [(values[start : start + 2], PRICE[start : start + 2]) for start in k[::2]]
    for result in (
        fit,
        gramfit.fit(pd.Series(values.tolist(), dtype=object), PRICE, backend=backend),
        gramfit.fit_batches(batches, backend=backend),
        gramfit.fit_groups(values, PRICE, k * 0, backend=backend),
    ):
        assert_allclose(np.ravel(result.coef), exact.solve_least_squares(steps, PRICE).coef)


@pytest.mark.parametrize("order", ["text", "ascending", "descending"])
def test_batches_with_few_of_many_levels_match_by_label(order):
    rows = np.arange(400)
    codes = rows * 37 % 100
    frame = pd.DataFrame({"shop": [f"s{code:02}" for code in codes], "y": codes + rows // 100.0})
    if order != "text":
        categories = sorted(set(frame["shop"]), reverse=order == "descending")
        frame["shop"] = pd.Categorical(frame["shop"], categories)
    fit = fit_in_batches(frame, "y", cov="HC0", intercept=False)
    assert_allclose(fit.coef, [int(name[6:8]) + 1.5 for name in fit.names])
    assert_allclose(fit.summary().std_error, np.full(100, 5**0.5 / 4))
    shops = ["s99", "s00", " s42 ", "s42x", "t", "a"]
    for shop, expected in zip(shops, [100.5, 1.5, 43.5, np.nan, np.nan, np.nan], strict=True):
        assert_allclose(fit.predict({"shop": [shop] * 20}, unseen="nan"), expected)


def test_too_many_dummies_beside_absorbed_effects_name_the_remedy():
    rows = np.arange(30_000)
    frame = pd.DataFrame({"shop": pd.Categorical(rows % 15_000), "year": rows % 7, "y": rows})
    with pytest.raises(ValueError, match="Absorb the column with the most levels"):
        gramfit.fit(frame, "y", absorb="year")
