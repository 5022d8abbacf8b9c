"""Frames without nulls, which the cpp backend reads and fits in two compiled calls."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import exact
import gramfit

k = np.arange(40)
NUMBERS = {
    "single": (k * k % 13 / 4).astype(np.float32),
    "flag": k % 3 == 0,
    "byte": (k * k * k % 11 - 5).astype(np.int8),
    "unsigned": (k % 7).astype(np.uint32),
    "large": 2**60 + k * k % 19,
}
CITY, KIND = np.array(["Rome", "Lyon", "Nîmes", "Bonn"])[k // 2 % 4], np.array(["b", "a"])[k // 25]
Y = 3.5 + k * k * k % 29
LIBRARIES = {
    "pandas": pd.DataFrame,
    "pandas categories": lambda columns: pd.DataFrame(columns).astype({"city": "category"}),
    "pandas objects": lambda columns: pd.DataFrame(columns).astype({"city": object}),
    "polars": pl.DataFrame,
    "polars categories": lambda columns: pl.DataFrame(columns).cast({"city": pl.Categorical}),
    "polars chunks": lambda c: pl.concat([pl.DataFrame(c)[:9], pl.DataFrame(c)[9:]], rechunk=False),
    "arrow slice": lambda c: pa.table({n: np.concat([v[:3], v]) for n, v in c.items()})[3:],
    "arrow batch": pa.record_batch,
    "dict": dict,
}


def assert_exact(fit, X, y, **options):
    expected = exact.solve_least_squares(X, y, **options)
    exact.assert_within_error_bound(fit.intercept, fit.coef, expected)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(
    ("options", "first_levels"),
    [({}, (1, 1)), ({"intercept": False}, (0, 1)), ({"ridge": 2}, (0, 0))],
)
def test_every_storage_type_is_read_exactly(library, options, first_levels, backend):
    numbers = NUMBERS if not options else {"byte": NUMBERS["byte"]}
    frame = LIBRARIES[library]({"city": CITY, "y": Y, **numbers, "kind": KIND})
    cities, kinds = np.unique(CITY)[first_levels[0] :], np.unique(KIND)[first_levels[1] :]
    X = np.column_stack(
        [
            CITY[:, None] == cities,
            *(v.astype(object) * 1 for v in numbers.values()),
            KIND[:, None] == kinds,
        ]
    )
    fit = gramfit.fit(frame, "y", backend=backend, **options)
    assert fit.names == (*(f"city[{c}]" for c in cities), *numbers, *(f"kind[{c}]" for c in kinds))
    assert_exact(fit, X * 1, Y, **options)


def test_a_row_major_frame_with_the_target_in_the_middle(backend):
    values = np.random.default_rng(0).integers(-9, 9, (300, 12)).astype(float)
    frame = pd.DataFrame(values, columns=list("abcdeyghijkl"), copy=False)
    assert_exact(gramfit.fit(frame, "y", backend=backend), np.delete(values, 5, 1), values[:, 5])


def test_the_chunks_of_a_polars_frame_stay_as_they_are():
    frame = LIBRARIES["polars chunks"]({"city": CITY, "y": Y})
    gramfit.fit(frame, "y")
    assert frame.n_chunks("all") == [2, 2]


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_no_check_is_skipped(library):
    def fit(**columns):
        return gramfit.fit(LIBRARIES[library]({"y": Y, **columns}), "y")

    for columns, message in [
        ({"x": np.where(k == 7, np.inf, k), "city": CITY}, "infinity in row 7, column 'x'"),
        ({"city": np.where(k == 3, "", CITY)}, "missing value in row 3, column 'city'"),
        ({"city": np.where(k == 3, "ROME", CITY)}, "differ only in case"),
        ({"city": np.array([f"-$ {v % 9}" for v in k])}, "numbers stored as text"),
        ({"city": np.array([f"id{v}" for v in k])}, "looks like an identifier"),
        ({"city": CITY, "city[Rome]": k}, "duplicate column names"),
        ({"city": np.full(40, "Rome")}, "only one level"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit(**columns)
    assert fit(city=np.where(k == 0, " Rome", CITY)).names == fit(city=CITY).names
    with pytest.warns(gramfit.RankWarning, match="'x' is redundant"):
        fit(kind=KIND, x=KIND == "b")


@pytest.mark.parametrize("library", ["pandas", "polars"])
@pytest.mark.parametrize("has_text", [False, True])
@pytest.mark.parametrize("first_weight", [0, 2])
def test_weights_and_targets_by_name_or_by_value(library, has_text, first_weight):
    weights = np.append(first_weight, 1.0 + k[1:] % 3)
    columns = {"byte": NUMBERS["byte"]} | ({"kind": KIND} if has_text else {})
    X = np.column_stack([NUMBERS["byte"], KIND == "b"])[:, : len(columns)]
    frame = LIBRARIES[library]({"w": weights, "y": Y, **columns})
    by_name = gramfit.fit(frame, "y", weights="w")
    by_value = gramfit.fit(frame[list(columns)], frame["y"], weights=weights, missing="drop")
    for fit in (by_name, by_value):
        assert_exact(fit, X, Y, weights=weights)
        assert (fit.schema.targets, fit.n_rows) == (("y",), np.count_nonzero(weights))
    assert (by_name.schema.weight_column, by_value.schema.weight_column) == ("w", None)


def test_levels_are_those_of_the_rows_that_are_not_dropped():
    frame = pd.DataFrame({"kind": np.where(k == 0, "A", KIND), "y": np.where(k == 0, np.nan, Y)})
    fit = gramfit.fit(frame, "y", missing="drop")
    assert (fit.names, fit.n_dropped) == (("kind[b]",), 1)


@pytest.mark.parametrize(("offset", "noise"), [(0, 1), (1e7, 1), (0, 2.0**-36)])
@pytest.mark.parametrize("seed", range(3))
def test_several_text_columns_between_numbers(seed, offset, noise):
    """The offset makes two columns nearly dependent, and the small noise makes residuals cancel."""
    rng = np.random.default_rng(seed)
    codes, numbers = rng.integers([[3], [5], [2]], size=(3, 700)), rng.integers(-9, 9, (2, 700))
    numbers = numbers + offset * (codes[1] == 2)
    dummies = [c[:, None] == np.arange(1, c.max() + 1) for c in codes]
    X = np.column_stack([dummies[0], numbers[0], dummies[1], dummies[2], numbers[1]])
    y = X @ rng.integers(1, 9, X.shape[1]) + noise * rng.integers(-9, 9, 700)
    a, b, c = np.array(list("pqrst"))[codes]
    frame = pl.DataFrame({"a": a, "u": numbers[0], "b": b, "y": y, "c": c, "v": numbers[1]})
    fit = gramfit.fit(frame, "y")
    assert_exact(fit, X, y)
    expected = gramfit.fit(X, y).summary().std_error
    np.testing.assert_allclose(fit.summary().std_error, expected, rtol=1e-9)
