"""Bad arrays and options get an error that names the cause."""

import numpy as np
import pytest

import gramfit


def make_arguments(rows=20):
    rng = np.random.default_rng(0)
    return {"X": rng.normal(size=(rows, 3)), "y": rng.normal(size=rows), "weights": np.ones(rows)}


@pytest.mark.parametrize("rows", [20, 20_000])
@pytest.mark.parametrize(
    ("value", "word"), [(np.nan, "NaN"), (np.inf, "infinity"), (-np.inf, "infinity")]
)
@pytest.mark.parametrize("argument", ["X", "y", "weights"])
def test_values_that_are_not_finite(backend, rows, value, word, argument):
    for row in (0, rows - 1):
        arguments = make_arguments(rows)
        arguments[argument][(row, 2) if argument == "X" else row] = value
        column = ", column 2" if argument == "X" else ""
        with pytest.raises(ValueError, match=f"^{argument} has {word}.* row {row}{column}\\."):
            gramfit.fit(**arguments, backend=backend)


def test_the_first_bad_row_is_named(backend):
    arguments = make_arguments(20_000)
    arguments["X"][[77, 79], 0] = np.nan
    arguments["X"][100:, 1] = np.nan
    with pytest.raises(ValueError, match=r'row 77, column 0.*missing="drop"'):
        gramfit.fit(arguments["X"], arguments["y"], backend=backend)


def test_infinity_is_not_a_missing_value(backend):
    arguments = make_arguments()
    arguments["X"][3, 1] = np.inf
    with pytest.raises(ValueError, match="infinity in row 3, column 1"):
        gramfit.fit(**arguments, missing="drop", backend=backend)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"y": np.ones(19)}, ValueError, "20 rows, but y has 19"),
        ({"weights": np.ones(21)}, ValueError, "20 rows, but weights has 21"),
        ({"weights": np.ones((20, 2))}, ValueError, "one value per row"),
        ({"weights": np.zeros(20)}, ValueError, "All weights are zero"),
        ({"weights": np.r_[np.ones(19), -1e-300]}, ValueError, "negative.*row 19"),
        ({"weights": np.r_[np.full(19, 1e300), -1e-300]}, ValueError, "negative.*row 19"),
        ({"weights": -np.ones(20, int)}, ValueError, "negative.*row 0"),
        ({"X": np.ones((0, 3)), "y": np.ones(0), "weights": None}, ValueError, "no rows"),
        ({"X": np.ones((20, 0))}, ValueError, "X has no columns"),
        ({"y": np.ones((20, 0))}, ValueError, "y has no columns"),
        ({"X": np.ones((20, 3, 1))}, ValueError, "X must have 1 or 2 dimensions"),
        ({"X": [[1, 2], [3]]}, ValueError, "X is not a rectangular"),
        ({"X": np.ones((20, 3), complex)}, TypeError, "X holds complex"),
        ({"y": np.ones(20, complex)}, TypeError, "y holds complex"),
        ({"X": np.full((20, 3), "1.5")}, TypeError, "X holds text"),
        ({"X": np.array([[1.0, "2"]] * 20, object)}, TypeError, "text in row 0, column 1"),
        ({"X": np.arange(20).astype("datetime64[D]")}, TypeError, "X holds dates"),
        ({"y": np.full(20, np.nan), "missing": "drop"}, ValueError, "No rows are left"),
        ({"X": np.arange(20) * 1e-300, "y": np.arange(20) * 1e300}, ValueError, "too large"),
    ],
)
def test_bad_arrays(backend, change, error, message):
    with pytest.raises(error, match=message):
        gramfit.fit(**make_arguments() | change, backend=backend)


@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("intercept", ["no", 1, None]),
        ("interactions", ["no"]),
        ("ridge", [-1, np.nan, np.inf, "1", True, [1.0]]),
        ("degree", [0, -1, 2.0, True, 1000]),
        ("missing", ["skip", None]),
        ("redundant", ["ignore", ["drop"]]),
        ("cov", ["HC9"]),
        ("solver", ["qr", 3]),
        ("backend", ["cuda", None, ["cpp"]]),
        ("threads", [0, -1, 1.5, True]),
        ("alpha", [1.0]),
    ],
)
def test_bad_options_name_the_field(field, values):
    for value in values:
        with pytest.raises((TypeError, ValueError), match=field):
            gramfit.fit(**make_arguments(), **{field: value})


def test_numpy_scalars_are_valid_options(backend):
    options = {"degree": np.int32(2), "ridge": np.float32(1), "intercept": np.False_}
    fit = gramfit.fit(**make_arguments(), **options, threads=np.int64(10**12), backend=backend)
    expected = gramfit.fit(**make_arguments(), degree=2, ridge=1, intercept=False, backend=backend)
    assert (fit.theta == expected.theta).all()


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (np.ones((5, 2)), "2 columns, but the fit has 3"),
        (np.ones(3), r"pass \[row\]"),
        ([[1, 2, 3], [4, np.nan, 6]], "NaN.*row 1, column 1"),
        ([[1, 2, 1e200]], "too large"),
    ],
)
def test_bad_rows_to_predict(backend, X, message):
    with pytest.raises(ValueError, match=message):
        gramfit.fit(**make_arguments(), degree=2, backend=backend).predict(X)
