"""Predictions for dicts, lists of dicts, scalars and short frames, and for unseen levels."""

from collections import defaultdict
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import gramfit

k = np.arange(120)
CITY_VALUES, FIRM_VALUES = {"Lyon": 0, "Paris": 40, "Rome": -8}, {10: 1, 20: 6, 30: -3, 40: 9}
COLUMNS = {
    "area": 30 + 1.5 * (k * k % 17),
    "city": np.array(list(CITY_VALUES))[k % 3],
    "time": 2**40 + k * k * k % 11,
    "firm": np.array(list(FIRM_VALUES))[k // 30],
}
ROWS = [
    {"firm": 20, "time": 2**40 + 3, "city": "Paris", "area": 50.5, "note": ["ignored"]},
    {"firm": 40, "time": 2**40 - 9, "city": "Lyon", "area": 7, "note": ["ignored"]},
]
CONTAINERS = {
    "records": list,
    "many records": lambda rows: rows * 20,
    "dict of lists": lambda rows: {name: [row[name] for row in rows] for name in rows[0]},
    "dict of arrays": lambda rows: {name: np.array([r[name] for r in rows]) for name in COLUMNS},
    "pandas": pd.DataFrame,
    "pandas categories": lambda rows: pd.DataFrame(rows).astype({"city": "category"}),
    "polars": lambda rows: pl.DataFrame(rows, infer_schema_length=None),
    "arrow": pa.Table.from_pylist,
}
MODELS = {
    "categories": lambda frame, **options: gramfit.fit(
        frame.astype({"firm": "category"}), "y", **options
    ),
    "absorbed": lambda frame, **options: gramfit.fit(frame, "y", absorb="firm", **options),
    "formula": lambda frame, **options: gramfit.fit(
        frame, "y ~ I(area / 2) + time + city + C(firm)", **options
    ),
    "absorbed formula": lambda frame, **options: gramfit.fit(
        frame, "y ~ area + time + city | firm", **options
    ),
}


def compute_price(row):
    level_values = CITY_VALUES[row["city"]] + FIRM_VALUES[row["firm"]]
    return 5 + 2 * row["area"] + 3 * (row["time"] - 2**40) + level_values


FRAME = pd.DataFrame(COLUMNS)
FRAME["y"] = list(map(compute_price, FRAME.to_dict("records")))
EXPECTED = list(map(compute_price, ROWS))


@pytest.fixture(scope="module", params=MODELS)
def fit(request, backend):
    return MODELS[request.param](FRAME, backend=backend)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, np.array(expected, float), rtol=1e-11, strict=True)


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_container_gives_the_exact_prediction(fit, container):
    actual = fit.predict(CONTAINERS[container](ROWS))
    assert_close(actual, EXPECTED * (20 if container == "many records" else 1))


def test_a_dict_of_single_values_is_one_row(fit, tmp_path):
    fit.save(tmp_path / "fit.json")
    for model in (fit, gramfit.load(tmp_path / "fit.json")):
        for changes in (
            {},
            {"area": Decimal("50.5")},
            {"area": np.float32(50.5)},
            {"city": " Paris"},
        ):
            assert_close(model.predict(ROWS[0] | changes), EXPECTED[:1])


def test_invalid_rows_are_reported(fit):
    row = ROWS[0]
    incomplete = {name: value for name, value in row.items() if name != "area"}
    for X, error, message in [
        (incomplete, ValueError, "missing the column 'area'"),
        (defaultdict(float, incomplete), ValueError, "missing the column 'area'"),
        ([row, incomplete], ValueError, "missing value in row 1"),
        (row | {"area": np.inf}, ValueError, "row 0"),
        (row | {"city": None}, ValueError, "missing value in row 0"),
        (row | {"area": "50.5"}, TypeError, "text"),
        (row | {"area": [1, 2]}, ValueError, "'area' has 2 values, but 'firm' is a single value"),
        ([row, 3], TypeError, "row 1 is a"),
        (row | {"city": "Oslo"}, ValueError, "unseen level 'Oslo' in row 0"),
        (3.0, ValueError, "single value 3.0"),
    ]:
        with pytest.raises(error, match=message):
            fit.predict(X)
    assert_close(fit.predict([incomplete, row], missing="drop"), [np.nan, EXPECTED[0]])
    with pytest.raises(ValueError, match="unseen must be one of"):
        fit.predict(row, unseen="ignore")


@pytest.mark.parametrize("container", ["records", "pandas categories", "polars"])
def test_unseen_levels(fit, container):
    X = CONTAINERS[container]([ROWS[0] | {"city": "Oslo"}, ROWS[1]])
    assert_close(fit.predict(X, unseen="nan"), [np.nan, EXPECTED[1]])
    assert_close(fit.predict(X, unseen="baseline"), [EXPECTED[0] - 40, EXPECTED[1]])
    assert_close(fit.predict(X, unseen="nan", missing="drop"), [np.nan, EXPECTED[1]])
    assert_close(fit.predict(ROWS[0] | {"firm": 50}, unseen="nan"), [np.nan])


def test_an_unseen_combination_of_levels():
    frame = FRAME[(FRAME.city != "Paris") | (FRAME.firm != 20)]
    fit = gramfit.fit(frame, "y ~ area + time + city:C(firm)", redundant="drop")
    assert_close(fit.predict(ROWS, unseen="nan"), [np.nan, EXPECTED[1]])
    with pytest.raises(ValueError, match="unseen combination"):
        fit.predict(ROWS, unseen="baseline")


def test_intervals_take_the_same_input(backend):
    fit = gramfit.fit({"g": list("aaabb"), "y": [1, 2, 6, 4, 8]}, "y", backend=backend)
    # The residual variance is 22/3 on 3 degrees of freedom, and level a has 3 rows.
    half_width = 3.182446305284263 * np.sqrt(22 / 9)
    for X in ("a", {"g": "a"}, [{"g": "a"}]):
        assert_close(fit.interval(X, kind="confidence"), [[3 - half_width], [3 + half_width]])
    lower, _ = fit.interval({"g": ["z", "a"]}, kind="confidence", unseen="nan")
    assert_close(lower, [np.nan, 3 - half_width])
    assert_close(fit.interval("z", kind="confidence", unseen="baseline")[0], [3 - half_width])


def test_a_scalar_for_one_variable(backend):
    x = np.arange(1.0, 9)
    for fit, expected in [
        (gramfit.fit(x, 1 + 2 * x, backend=backend), [21]),
        (gramfit.fit(x, np.column_stack([x, -x]), backend=backend), [[10, -10]]),
        (gramfit.fit({"x": x, "y": x * x}, "y", degree=2, backend=backend), [100]),
        (gramfit.fit({"x": x, "y": 3 / x}, "y ~ I(1 / x)", backend=backend), [0.3]),
    ]:
        for value in (10, 10.0, np.float32(10), np.array(10.0)):
            assert_close(fit.predict(value), expected)


def test_a_dict_is_never_matched_by_position():
    X = np.column_stack([k, k * k % 7])
    fit = gramfit.fit(X, np.column_stack([X @ [1, 10], X @ [2, 0]]))
    assert_close(fit.predict({"x1": 3, "x0": 2}), [[32, 4]])
    assert_close(fit.predict({"x1": [3], "x0": [2]}), [[32, 4]])
    with pytest.raises(ValueError, match="missing the columns 'x0', 'x1'"):
        fit.predict({"a": 2, "b": 3})


def test_integers_beyond_float64_keep_their_digits():
    fit = gramfit.fit({"t": 2**60 + k, "y": 2.0 * k}, "y")
    assert_close(fit.predict({"t": 2**60 + 7}), [14])


def test_a_column_with_many_levels(backend):
    codes = np.arange(36_000) % 12_000
    x = np.arange(36_000) ** 2 % 7
    columns = {"x": x, "g": np.char.add("g", codes.astype(str)), "y": 2.0 * x + codes % 13}
    fit = gramfit.fit(columns, "y", backend=backend)
    assert_close(fit.predict({"x": 4, "g": "g11999"}), [8 + 11999 % 13])
    assert_close(fit.predict({"x": 4, "g": "new"}, unseen="baseline"), [8])


def test_dicts_of_columns_are_checked():
    y = pd.Series([1.0, 2, 4, 3])
    with pytest.raises(ValueError, match="indexes of X\\['x'\\] and X\\['y'\\] disagree"):
        gramfit.fit({"x": y[::-1], "y": y}, "y")
    with pytest.raises(ValueError, match="'y' has 4 values, but 'x' has 3"):
        gramfit.fit({"x": [1, 2, 3], "y": y}, "y")
    with pytest.raises(TypeError, match="holds dates"):
        gramfit.fit({"x": np.arange(4).astype("M8[D]"), "y": y}, "y")
    x = np.ma.masked_equal([0, 1, 3, 9], 9)
    fit = gramfit.fit({"x": x, "y": y}, "y", missing="drop")
    assert_close([fit.intercept, *fit.coef], [1, 1])


@pytest.mark.parametrize(
    ("y", "options"),
    [
        ("y", {"lasso": 0.1}),
        ("y", {"ridge": 3, "standardize": True}),
        ("y", {"intercept": False}),
        ("y", {"positive": True}),
        ("y", {"solver": "cg"}),
        (["y", "firm"], {}),
        ("y ~ center(area) + city", {}),
        ("y ~ C(area > 40) + city", {}),
        ("y ~ C(city, baseline='Rome') + area", {}),
        ("y ~ area*city", {}),
        ("y ~ city + [area ~ z]", {}),
        ("y ~ area | city:firm", {}),
        ("y ~ 1 | firm", {}),
    ],
)
def test_one_row_agrees_with_the_whole_frame(y, options):
    frame = FRAME.drop(columns="time").assign(z=k * k % 17 + k % 2)
    fit = gramfit.fit(frame, y, **options)
    expected = fit.predict(frame)
    for row in (0, 41, 119):
        assert_close(fit.predict(frame.to_dict("records")[row]), expected[[row]])
        assert_close(fit.predict(frame.iloc[[row]]), expected[[row]])
