import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import exact
import gramfit
from gramfit.inputs.read import read_dataset
from gramfit.inputs.roles import ColumnRoles
from peak_memory import measure_peak_memory

LIBRARIES = {
    "pandas": pd.DataFrame,
    "pandas nullable": lambda columns: pd.DataFrame(columns).convert_dtypes(),
    "pandas objects": lambda columns: pd.DataFrame(columns, dtype=object),
    "pandas arrow": lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.DataFrame,
    "arrow": pa.table,
    "arrow batch": pa.record_batch,
    "arrow chunks": lambda columns: pa.Table.from_batches(pa.table(columns).to_batches(5)),
}
k = np.arange(24)
CITIES = np.array(["Rome", "Lyon", "Paris"])[k % 3]
DUMMIES = np.column_stack([CITIES == "Paris", CITIES == "Rome"]) * 1
AREA, ROOMS, PRICE = 30 + 1.5 * (k * k % 17), k % 5, 100.25 + k * k * k % 29
X = np.column_stack([AREA, DUMMIES, ROOMS])


@pytest.fixture(params=LIBRARIES)
def make_frame(request):
    return LIBRARIES[request.param]


def make_houses(**changes):
    columns = {"area": AREA, "city": CITIES, "price": PRICE, "rooms": ROOMS} | changes
    return {name: np.asarray(v, object).tolist() for name, v in columns.items() if v is not None}


def insert_null(values, row):
    return [None if index == row else value for index, value in enumerate(values.tolist())]


def assert_exact(fit, *arrays, **options):
    exact.assert_within_error_bound(
        fit.intercept, fit.coef, exact.solve_least_squares(*arrays, **options)
    )


def test_text_becomes_dummies(make_frame, backend):
    fit = gramfit.fit(make_frame(make_houses(w=1 + k % 4)), "price", weights="w", backend=backend)
    assert fit.names == ("area", "city[Paris]", "city[Rome]", "rooms")
    assert_exact(fit, X, PRICE, 1 + k % 4)


def test_a_row_is_dropped_from_every_input(make_frame, backend):
    columns = make_houses(
        area=insert_null(AREA, 0),
        city=insert_null(CITIES, 1),
        price=insert_null(PRICE, 2),
        rooms=insert_null(ROOMS, 3),
        w=insert_null(1 + k % 4, 4),
    )
    fit = gramfit.fit(make_frame(columns), "price", weights="w", missing="drop", backend=backend)
    assert fit.n_rows == 19
    assert_exact(fit, X[5:], PRICE[5:], (1 + k % 4)[5:])
    assert np.flatnonzero(np.isnan(fit.predict(make_frame(columns)))).tolist() == [0, 1, 3]


@pytest.mark.parametrize(
    ("name", "values"), {"area": AREA, "city": CITIES, "rooms": ROOMS, "price": PRICE}.items()
)
def test_missing_value_error_names_row_and_column(make_frame, name, values):
    with pytest.raises(ValueError, match=f"row 7, column '{name}'.*missing=\"drop\""):
        gramfit.fit(
            make_frame(make_houses(**{name: insert_null(values, 7)})), "price", backend="numpy"
        )


def test_clusters_are_coded_and_dropped_with_their_rows(make_frame):
    frame = make_frame(make_houses(firm=insert_null(np.array(["b", "a"])[k % 2], 2)))
    dataset = read_dataset(frame, ColumnRoles("price", labels={"clusters": "firm"}), missing="drop")
    assert dataset.schema.n_variables == 4
    assert dataset.labels["clusters"].keys.tolist() == ["a", "b"]
    assert dataset.labels["clusters"].codes[:4].tolist() == [1, 0, -1, 0]
    assert np.flatnonzero(dataset.read_block(slice(None)).weights == 0).tolist() == [2]
    with pytest.raises(ValueError, match=r"clusters has .* row 2"):
        read_dataset(frame, ColumnRoles("price", labels={"clusters": "firm"}))


def test_predict_matches_by_name(make_frame, backend):
    fit = gramfit.fit(pd.DataFrame(make_houses()), "price", backend=backend)
    new = {"rooms": [2], "when": [datetime.date.today()], "city": ["Rome"], "area": [50.0]}
    expected = fit.intercept + fit.coef @ [50, 0, 1, 2]
    assert fit.predict(make_frame(new)) == pytest.approx([expected], rel=1e-13)
    assert fit.predict(make_frame(make_houses())[:0]).shape == (0,)
    with pytest.raises(ValueError, match="missing the column 'area'"):
        fit.predict(make_frame(make_houses(area=None)))
    with pytest.raises(ValueError, match=r"unseen level 'Oslo' in row 0, column 'city'.*'Lyon'"):
        fit.predict(make_frame(new | {"city": ["Oslo"]}))
    with pytest.raises(TypeError, match="holds text, such as '50' in row 0, column 'area'"):
        fit.predict(make_frame(new | {"area": ["50"]}))


def test_a_pandas_row_can_be_predicted():
    frame = pd.DataFrame(make_houses())
    fit = gramfit.fit(frame, "price")
    assert fit.predict(frame.iloc[3]) == pytest.approx(fit.predict(frame)[3:4])


ORDER = ["Oslo", "Rome", "Bern", "Paris", "Lyon"]


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame(make_houses()).astype({"city": pd.CategoricalDtype(ORDER)}),
        pl.DataFrame(make_houses()).cast({"city": pl.Enum(ORDER)}),
        pa.table(pd.DataFrame(make_houses()).astype({"city": pd.CategoricalDtype(ORDER)})),
    ],
    ids=["pandas", "polars", "arrow"],
)
def test_declared_order_holds_and_unused_levels_get_no_dummy(frame):
    fit = gramfit.fit(frame, "price")
    assert fit.names == ("area", "city[Paris]", "city[Lyon]", "rooms")
    assert fit.predict(pl.DataFrame(make_houses())) == pytest.approx(
        gramfit.fit(X, PRICE).predict(X)
    )


def test_polars_categoricals_are_sorted():
    fit = gramfit.fit(pl.DataFrame(make_houses()).cast({"city": pl.Categorical}), "price")
    assert fit.names[1:3] == ("city[Paris]", "city[Rome]")


def test_arrow_chunks_may_have_their_own_dictionaries():
    city = [pa.array(CITIES[rows]).dictionary_encode() for rows in (slice(1), slice(1, None))]
    table = pa.table(make_houses() | {"city": pa.chunked_array(city)})
    expected = gramfit.fit(X, PRICE).predict(X)
    assert gramfit.fit(table, "price").predict(table) == pytest.approx(expected)


def test_categories_of_numbers_intervals_and_dates():
    frame = pd.DataFrame(
        {
            "rooms": pd.Categorical(ROOMS),
            "size": pd.cut(AREA, [0, 40, np.inf]),
            "day": pd.Categorical(pd.to_datetime(k % 2, unit="D")),
        }
    )
    fit = gramfit.fit(frame, PRICE)
    assert fit.names[3:] == ("rooms[4]", "size[(40.0, inf]]", "day[1970-01-02]")
    uncategorized = frame.assign(rooms=ROOMS * 1.0, day=pd.to_datetime(k % 2, unit="D"))
    assert np.array_equal(fit.predict(uncategorized), fit.predict(frame))


@pytest.mark.parametrize("exclusion", ["weight", "null"])
def test_levels_of_inactive_rows_are_unknown(make_frame, exclusion):
    columns = make_houses(city=["Aachen", "Zug", *CITIES[2:]], w=(k > 1) * 1.0)
    if exclusion == "null":
        columns["w"][:2] = None, None
    missing = "drop" if exclusion == "null" else "raise"
    fit = gramfit.fit(make_frame(columns), "price", weights="w", missing=missing)
    assert fit.names == ("area", "city[Paris]", "city[Rome]", "rooms")
    assert_exact(fit, X[2:], PRICE[2:])


def test_one_level_gives_no_dummy_but_its_nulls_are_dropped():
    frame = pd.DataFrame(make_houses(city=[None] + ["Rome"] * 23))
    fit = gramfit.fit(frame, "price", missing="drop")
    assert (fit.names, fit.n_rows) == (("area", "rooms"), 23)
    with pytest.raises(ValueError, match="only one level in 'city'"):
        gramfit.fit(frame[["city", "price"]], "price", missing="drop")


def test_batches_keep_all_levels_and_can_follow_a_schema(make_frame):
    frame = make_frame(make_houses(g=k % 2))
    dataset = read_dataset(frame[:2], ColumnRoles("price", extra={"groups": "g"}), all_levels=True)
    assert dataset.schema.variables == ("area", "city[Lyon]", "city[Rome]", "rooms")
    assert len(dataset.extra["groups"]) == 2
    for empty in (frame[:0], make_frame(make_houses(city=[None] * 24))):
        empty_dataset = read_dataset(empty, ColumnRoles("price"), missing="drop", all_levels=True)
        assert empty_dataset.missing_mask.all()
    schema = read_dataset(make_frame(make_houses()), ColumnRoles("price")).schema
    table = read_dataset(frame[:1], ColumnRoles("price"), schema=schema).read_block(slice(None))
    assert np.hstack(table.x).tolist() == X[:1].tolist()


def test_series_as_x_and_y(backend):
    for series in (pd.Series, lambda v, name: pl.Series(name, v)):
        fit = gramfit.fit(series(AREA, name="a"), series(PRICE, name="p"), backend=backend)
        assert fit.names == ("a",)
        assert_exact(fit, AREA, PRICE)
        assert np.array_equal(fit.predict(series(AREA, name="a")), fit.predict(AREA))
        fit = gramfit.fit(series(CITIES, name="city"), PRICE, backend=backend)
        assert_exact(fit, DUMMIES, PRICE)
    assert_exact(gramfit.fit(pa.array(AREA), pa.array(PRICE), backend=backend), AREA, PRICE)


def test_arrays_and_frames_mix_by_position(make_frame):
    frame, array = make_frame(make_houses(city=None, price=None)), X[:, [0, 3]]
    expected = gramfit.fit(array, PRICE).predict(array)
    assert gramfit.fit(frame, PRICE).predict(array) == pytest.approx(expected)
    assert gramfit.fit(array, PRICE).predict(frame) == pytest.approx(expected)
    with pytest.raises(ValueError, match=r"3 columns, but the fit has 4.*'city'"):
        gramfit.fit(make_frame(make_houses()), "price").predict(X[:, :3])


def test_several_targets(make_frame, backend):
    fit = gramfit.fit(make_frame(make_houses()), ["rooms", "price"], backend=backend)
    assert fit.schema.targets == ("rooms", "price")
    assert fit.coef == pytest.approx(gramfit.fit(X[:, :3], np.c_[ROOMS, PRICE]).coef)
    assert gramfit.fit(make_frame(make_houses()), ["price"]).coef.shape == (1, 4)


def test_names_that_are_not_text():
    frame = pd.DataFrame(np.c_[X, PRICE])
    fit = gramfit.fit(frame, 4)
    assert fit.names == ("0", "1", "2", "3")
    assert np.array_equal(fit.predict(frame[[3, 2, 1, 0]]), fit.predict(frame))
    assert gramfit.fit(frame, [3, 4]).coef.shape == (2, 3)
    frame.columns = pd.MultiIndex.from_product([["m"], list("abcde")])
    assert_exact(gramfit.fit(frame, ("m", "e")), X, PRICE)


def test_a_stored_pandas_index_is_no_variable():
    table = pa.table(pd.DataFrame(make_houses(), index=k * k))
    assert gramfit.fit(table, "price").names[-1] == "rooms"


def test_booleans_decimals_and_nanoseconds(make_frame, backend):
    money = [Decimal(int(n)) / 4 for n in k * k % 11]
    time = 1_750_000_000_000_000_001 + k * k % 13
    columns = {"b": insert_null(k % 2 == 0, 0), "m": [None, *money[1:]], "t": insert_null(time, 0)}
    frame = make_frame(columns)
    if isinstance(frame, pd.DataFrame) and frame["t"].dtype != object:
        frame["t"] = pd.array(columns["t"], "Int64")
    fit = gramfit.fit(frame, PRICE, missing="drop", backend=backend)
    assert_exact(
        fit, np.array([(1 - k % 2).tolist(), money, time.tolist()], object).T[1:], PRICE[1:]
    )


@pytest.mark.parametrize("library", ["pandas", "pandas arrow", "polars", "arrow chunks"])
def test_each_column_has_its_own_storage_epsilon(library, backend):
    near = AREA + (k % 7) * 1e-9
    columns = {"a": AREA, "near": near, "c": 1.7 * k, "f": (1.7 * k + 273.15).astype(np.float32)}
    with pytest.warns(gramfit.RankWarning):
        fit = gramfit.fit(LIBRARIES[library](columns), PRICE, backend=backend)
    assert fit.redundant == ("f",)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([datetime.date(2024, 1, 1 + day) for day in range(24)], "'z' holds dates"),
        ([datetime.timedelta(day) for day in range(24)], "'z' holds dates"),
        ([f"2024-01-0{1 + day % 2}" for day in k], "'z' holds dates stored as text"),
        ([f"{n % 3}.5" for n in k], "numbers stored as text.*column 'z'.*to_numeric"),
        (["1,200", "$5", "n/a"] * 8, "numbers stored as text.*column 'z'"),
        ([f"id{min(n, 22)}" for n in k], "'z' has 23 levels in 24 rows.*Leave it out"),
        ([[1, 2]] * 24, "'z' has type|holds a list value in row 0, column 'z'"),
    ],
)
def test_columns_of_ambiguous_type_are_refused(make_frame, values, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gramfit.fit(make_frame(make_houses() | {"z": values}), "price")


def test_other_errors_name_their_cause():
    frame = pd.DataFrame(make_houses())
    for arguments, message in [
        ((frame, "prize"), "missing the column 'prize'.*'price'"),
        ((frame, "city"), "y holds text.* column 'city'"),
        ((X, "price"), "X is not a data frame"),
        ((frame[["area", "area", "price"]], "price"), "duplicate column names: 'area'"),
        ((pa.table([AREA, AREA], names=["a", "a"]), PRICE), "duplicate column names: 'a'"),
        ((frame.assign(**{"city[Rome]": k}), "price"), r"duplicate .*city\[Rome\]"),
        ((frame[["area"]], frame["price"][::-1]), "indexes of X and y disagree"),
        ((frame[["area"]], frame["price"][1:]), "24 rows, but y has 23"),
        ((frame.assign(area=[*AREA[1:], "?"]), "price"), "text in row 23, column 'area'"),
        ((frame.assign(area=AREA * 1j), "price"), "'area' has type complex"),
        ((frame[["price"]], "price"), "X has no columns"),
        ((frame[:0], "price"), "no rows"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            gramfit.fit(*arguments)


def test_numbers_are_read_in_place():
    values = np.random.default_rng(0).normal(size=(600_000, 5))
    names = list("abcdy")
    for stored in (values, np.asfortranarray(values)):
        dataset = read_dataset(pd.DataFrame(stored, columns=names, copy=False), ColumnRoles("y"))
        (part,) = dataset.read_block(slice(None)).x
        assert np.shares_memory(part, stored)
        assert np.array_equal(part, values[:, :4])
    table = pa.table(dict(zip(names, stored.T, strict=True)))
    chunked = pa.Table.from_batches(table.to_batches(70_001)).slice(3)
    for frame in (table, pl.from_arrow(table), chunked, pl.from_arrow(chunked, rechunk=False)):
        for _, rows in read_dataset(frame, ColumnRoles("y")).iterate_blocks():
            assert all(np.may_share_memory(part, stored) for part in rows.parts)


@pytest.mark.parametrize("library", ["pandas", "polars", "arrow"])
def test_large_frames_equal_their_arrays_in_bounded_memory(library, backend):
    rng = np.random.default_rng(1)
    n, levels = 120_000, np.array([f"l{index:02}" for index in range(40)])
    codes, a, b = rng.integers(40, size=n), rng.normal(size=n), rng.integers(9, size=n)
    y, null_mask = a + b + codes + rng.normal(0, 30, n), rng.random(n) < 0.01
    columns = [
        a,
        pa.array(b, mask=null_mask),
        levels[codes],
        pa.array(b % 2 == 0, mask=null_mask),
        y,
    ]
    table = pa.Table.from_batches(pa.table(columns, names=list("abcdy")).to_batches(50_000))
    frame = {
        "pandas": lambda: table.to_pandas().convert_dtypes(),
        "polars": lambda: pl.from_arrow(table, rechunk=False),
        "arrow": lambda: table,
    }[library]()
    dense = np.column_stack([a, b, codes[:, None] == np.arange(1, 40), b % 2 == 0])
    expected = gramfit.fit(dense, y, weights=~null_mask, backend=backend)
    fit = gramfit.fit(frame, "y", missing="drop", backend=backend)
    assert fit.coef == pytest.approx(expected.coef, abs=1e-9)
    np.testing.assert_allclose(
        fit.predict(frame)[~null_mask], expected.predict(dense)[~null_mask], atol=1e-9
    )
    with measure_peak_memory() as usage:
        for _ in read_dataset(frame, ColumnRoles("y"), missing="drop").iterate_blocks():
            pass
    assert usage.peak_bytes < 0.6 * dense.nbytes


@settings(max_examples=25)
@given(st.permutations(range(6)), st.integers(1, 5), st.sampled_from("CF"), st.integers(1, 2))
def test_any_selection_of_a_pandas_block_keeps_its_values(order, count, layout, step):
    values = np.arange(6 * 20_000.0).reshape(-1, 6, order=layout)
    frame = pd.DataFrame(values, copy=False).iloc[::step, order]
    table = read_dataset(frame, ColumnRoles(order[count])).read_block(slice(None))
    others = [column for column in order if column != order[count]]
    assert np.array_equal(np.hstack(table.parts), values[::step, [*others, order[count]]])


def test_an_array_out_of_a_nullable_frame_keeps_its_nulls_and_digits():
    time = 2**60 + k * k % 13
    rows = pd.DataFrame({"t": pd.array(insert_null(time, 0), "Int64"), "rooms": ROOMS}).astype(
        object
    )
    fit = gramfit.fit(rows.to_numpy(), PRICE, missing="drop")
    assert_exact(fit, np.c_[time, ROOMS][1:], PRICE[1:])


def test_without_an_intercept_the_first_categorical_keeps_all_levels(backend):
    frame = pd.DataFrame(make_houses(floor=np.array(["low", "high"])[k % 2], rooms=None))
    fit = gramfit.fit(frame, "price", intercept=False, backend=backend)
    assert fit.names == ("area", "city[Lyon]", "city[Paris]", "city[Rome]", "floor[low]")
    assert fit.predict(frame) == pytest.approx(gramfit.fit(frame, "price").predict(frame))
    assert gramfit.cost(frame, "price", fit.theta, intercept=False) == pytest.approx(fit.cost)


def test_a_dummy_keeps_its_whole_coefficient_in_a_polynomial(backend):
    frame = pd.DataFrame(make_houses(rooms=None))
    fit = gramfit.fit(frame, "price", degree=2, backend=backend)
    assert fit.redundant == ("city[Paris]^2", "city[Paris]*city[Rome]", "city[Rome]^2")
    assert fit.coef[6:].tolist() == [0, 0, 0]
    design = np.column_stack([AREA, DUMMIES, AREA**2, AREA[:, None] * DUMMIES])
    exact.assert_within_error_bound(
        fit.intercept, fit.coef[:6], exact.solve_least_squares(design, PRICE)
    )
    assert fit.summary().std_error[:7] == pytest.approx(
        gramfit.fit(design, PRICE).summary().std_error
    )


def test_names_are_never_patterns(make_frame):
    columns = {"^a.*$": insert_null(AREA, 0), "*": CITIES.tolist(), "?": insert_null(ROOMS, 0)}
    fit = gramfit.fit(make_frame(columns), PRICE, missing="drop")
    assert fit.names == ("^a.*$", "*[Paris]", "*[Rome]", "?")
    assert_exact(fit, X[1:], PRICE[1:])


@pytest.mark.parametrize("kind", [pa.decimal128(9, 2), pa.decimal256(40, 2)])
def test_arrow_decimals_of_any_width(kind):
    x = pa.array([1.25, 2.5, None, 4.0]).cast(kind)
    fit = gramfit.fit(pa.table({"x": x, "y": [3.5, 6.0, 0.0, 9.0]}), "y", missing="drop")
    np.testing.assert_allclose(fit.theta, [1, 2])


def test_empty_text_is_a_level_only_where_it_is_declared():
    frame = pd.DataFrame({"tag": ["", "a"] * 4, "y": [1.0, 3.0] * 4})
    fit = gramfit.fit(frame.astype({"tag": "category"}), "y")
    np.testing.assert_allclose(fit.predict(frame), frame.y)
    with pytest.raises(ValueError, match="missing value in row 0, column 'tag'"):
        gramfit.fit(frame, "y")
