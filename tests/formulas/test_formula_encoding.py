"""The columns of a formula, against formulaic's model matrix."""

import re

import formulaic
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gramfit.core.options import FitOptions
from gramfit.inputs.formula import evaluation, statistics
from gramfit.inputs.read import read_model_dataset, read_prediction_dataset
from gramfit.inputs.roles import ColumnRoles
from gramfit.sources.formula import resolve_formula

FACTORS = [
    "a",
    "b",
    "`c d`",
    "g",
    "h",
    "C(k)",
    "C(m, contr.treatment('q'))",
    "np.log(b)",
    "exp(a)",
    "I(a * b - 1)",
    "I(a > 0.25)",
    "center(b)",
    "scale(a)",
    "poly(b, 2)",
    "bs(a, df=4)",
]


def make_frame(row_count=90, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "y": rng.normal(size=row_count),
            "a": rng.normal(size=row_count),
            "b": rng.uniform(1, 2, row_count),
            "c d": rng.integers(-5, 6, row_count),
            "g": rng.choice(["u", "v", "w"], row_count),
            "h": pd.Categorical(rng.choice(["low", "high"], row_count), ["low", "high"]),
            "k": rng.choice([30, 4, 100], row_count),
            "m": rng.choice(["p", "q", "r"], row_count),
        }
    )


FRAME = make_frame()


def read_formula(frame, text, **keywords):
    roles, options = resolve_formula(frame, ColumnRoles(text), FitOptions(**keywords))
    return read_model_dataset(frame, roles, options), options


def get_columns(dataset):
    matrix = np.hstack(dataset.read_block(slice(None)).x)
    return dict(zip(dataset.schema.variables, matrix.T, strict=True))


def convert_matrix(matrix):
    """Return formulaic's columns under gramfit's names, without those of empty cells."""
    columns = {}
    for name, values in matrix.items():
        if name != "Intercept" and values.any():
            name = re.sub(r"C\((\w)[^\[]*\)\[", r"\1[", name.replace("[T.", "["))
            columns[name] = values.to_numpy(float)
    return columns


def assert_same_columns(actual, expected):
    actual = {name: values for name, values in actual.items() if values.any()}
    assert sorted(actual) == sorted(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, rtol=1e-11, atol=1e-13, err_msg=name)


@st.composite
def draw_formula(draw):
    factors = draw(st.lists(st.sampled_from(FACTORS), min_size=2, max_size=4, unique=True))

    def extend(operands):
        return st.builds(
            "({} {} {})".format, operands, st.sampled_from("++*:/"), operands
        ) | st.builds("(({} + {}) ** 2)".format, operands, operands)

    terms = draw(
        st.lists(
            st.recursive(st.sampled_from(factors), extend, max_leaves=4), min_size=1, max_size=3
        )
    )
    removed = draw(st.sampled_from(["", "", f" - {factors[0]}:{factors[1]}"]))
    prefix, suffix = draw(st.sampled_from([("", ""), ("", ""), ("0 + ", ""), ("", " - 1")]))
    return f"y ~ {prefix}{factors[0]} : {factors[-1]} + {' + '.join(terms)}{removed} + b{suffix}"


@settings(max_examples=60)
@given(draw_formula())
def test_random_formulas_match_the_model_matrix(text):
    dataset, options = read_formula(FRAME, text)
    _, expected = formulaic.model_matrix(text, FRAME)
    assert options.intercept == ("Intercept" in expected)
    assert_same_columns(get_columns(dataset), convert_matrix(expected))
    expected_terms = [term for term in expected.model_spec.terms if term.degree]
    assert [len(term.factors) for term in dataset.schema.model_terms] == [
        term.degree for term in expected_terms
    ]
    new_rows = FRAME[5:12]
    assert_same_columns(
        get_columns(read_prediction_dataset(new_rows, dataset.schema)),
        convert_matrix(expected[5:12]),
    )


@pytest.mark.parametrize(
    "text",
    [
        "y ~ .",
        "y ~ . - g - `c d`",
        "y ~ 0 + g:h",
        "y ~ g:h",
        "y ~ g:h:m",
        "y ~ g*h*a",
        "y ~ a:g:h + a",
        "y ~ h %in% g",
        "y ~ (a + b + g)^3",
        "y ~ poly(a, 5) + bs(b, knots=[1.2, 1.5], degree=2)",
        "y ~ bs(a, df=5, lower_bound=-1, upper_bound=1, extrapolation='clip')",
        "y ~ poly(center(b), 2) + I(scale(a) ** 2)",
    ],
)
def test_names_order_and_values(text):
    expected = convert_matrix(formulaic.model_matrix(text, FRAME).rhs)
    actual = get_columns(read_formula(FRAME, text)[0])
    assert list(actual) == list(expected)
    assert_same_columns(actual, expected)


@pytest.mark.parametrize(
    ("factor", "compute_expected"),
    [
        ("I(2 ** -a // 0.5 % 3)", lambda f: 2**-f.a // 0.5 % 3),
        ("{a / b}", lambda f: f.a / f.b),
        ("I(0 < a <= b)", lambda f: (f.a > 0) & (f.a <= f.b)),
        ("I((a > 0) & ~(b > 1.5) | (k == 4))", lambda f: (f.a > 0) & ~(f.b > 1.5) | (f.k == 4)),
        ("I(a > 0 and not b > 1.5 and k != 4)", lambda f: (f.a > 0) & (f.b <= 1.5) & (f.k != 4)),
        ("I(-1 >= `c d`)", lambda f: f["c d"] <= -1),
        ("I(g == 'u')", lambda f: f.g == "u"),
        ("I(h != 'low')", lambda f: f.h != "low"),
        ("I(g in ['u', 'w'])", lambda f: f.g != "v"),
        ("I(k not in (4, 30))", lambda f: f.k == 100),
        ("np.where(a > 0, log(a), b)", lambda f: np.where(f.a > 0, np.log(abs(f.a)), f.b)),
        ("clip(a, -1, 0.5)", lambda f: f.a.clip(-1, 0.5)),
        ("sin(2 * np.pi * a)", lambda f: np.sin(2 * np.pi * f.a)),
        ("maximum(Q('c d'), 0)", lambda f: f["c d"].clip(0)),
        ("scale(a, ddof=0)", lambda f: (f.a - f.a.mean()) / f.a.std(ddof=0)),
    ],
)
def test_expressions(factor, compute_expected):
    [values] = get_columns(read_formula(FRAME, f"y ~ {factor}")[0]).values()
    np.testing.assert_allclose(values, np.asarray(compute_expected(FRAME), float), rtol=1e-13)


def test_names_of_categorical_factors():
    text = "y ~ C(k, baseline=30) + C(a > 0) + C(`c d` // 4, Treatment(reference=0)) + k:a"
    assert read_formula(FRAME, text)[0].schema.variables == (
        "C(k, baseline=30)[4]",
        "C(k, baseline=30)[100]",
        "a > 0[True]",
        "`c d` // 4[-2]",
        "`c d` // 4[-1]",
        "`c d` // 4[1]",
        "k:a",
    )


def test_levels_with_brackets_and_quotes():
    frame = FRAME.assign(bin=pd.cut(FRAME.k, [0, 5, 50, 500]), g=FRAME.g + "')`")
    text = """y ~ C(bin, baseline="(5, 50]") + I(g == "u')`")"""
    columns = get_columns(read_formula(frame, text)[0])
    assert list(columns)[:2] == ["bin[(0, 5]]", "bin[(50, 500]]"]
    np.testing.assert_array_equal(list(columns.values())[2], FRAME.g == "u")


def test_model_terms_list_their_variables_and_factors():
    schema = read_formula(FRAME, "y ~ a*g + poly(b, 2)")[0].schema
    assert [(t.name, set(t.factors), list(t.variables)) for t in schema.model_terms] == [
        ("a", {"a"}, [0]),
        ("g", {"g"}, [1, 2]),
        ("poly(b, 2)", {"poly(b, 2)"}, [3, 4]),
        ("a:g", {"a", "g"}, [5, 6]),
    ]


def test_a_penalty_gives_every_level_a_dummy():
    text = "y ~ a*g + g:h"
    expected = formulaic.model_matrix(text, FRAME, ensure_full_rank=False).rhs
    assert_same_columns(
        get_columns(read_formula(FRAME, text, ridge=1.0)[0]), convert_matrix(expected)
    )


def test_columns_that_are_computed_block_by_block(monkeypatch):
    text = "y ~ log(b)*g + poly(a, 2):b + bs(a, df=6) + I(g == 'u'):a"
    expected = get_columns(read_formula(FRAME, text)[0])
    monkeypatch.setattr(evaluation, "BLOCK_VALUES", 16)
    monkeypatch.setattr(evaluation, "_EVALUATED_ROW_COUNT", 7)
    monkeypatch.setattr(statistics, "MAX_COLLECTED_COUNT", 10)
    assert_same_columns(get_columns(read_formula(FRAME, text)[0]), expected)


def test_interactions_of_many_levels_have_only_the_cells_that_occur():
    index = np.arange(600)
    frame = {"y": index * 1.0, "state": index % 200, "county": index % 200 * 7}
    schema = read_formula(pd.DataFrame(frame), "y ~ 0 + C(state):C(county)")[0].schema
    assert schema.variables == tuple(f"state[{i}]:county[{7 * i}]" for i in range(200))


@pytest.mark.skipif(np.finfo(np.longdouble).nmant < 63, reason="long double is float64")
def test_timestamps_keep_every_digit():
    start = 1_700_000_000_000_000_001
    frame = pd.DataFrame({"y": [1.0, 2, 4], "t": start + np.array([0, 1, 3])})
    [values] = get_columns(read_formula(frame, f"y ~ I(t - {start})")[0]).values()
    assert values.tolist() == [0, 1, 3]


def test_a_constant_is_compared_in_the_type_of_the_column():
    frame = pd.DataFrame({"y": [1.0, 2, 4], "x": np.float32([0, 0.1, 0.2])})
    columns = get_columns(read_formula(frame, "y ~ I(x == 0.1) + I(x > 0.1)")[0])
    assert [values.tolist() for values in columns.values()] == [[0, 1, 0], [0, 0, 1]]


def test_column_names_that_are_not_identifiers():
    names = ["Sepal.Length", "class", "µ", "a`b", "it's (new)", "log"]
    frame = pd.DataFrame({"y": FRAME.y} | {n: FRAME.b + i for i, n in enumerate(names)})
    text = "y ~ I(Sepal.Length + `class` + µ + `it's (new)` + log(log))"
    [values] = get_columns(read_formula(frame, text)[0]).values()
    np.testing.assert_allclose(values, 4 * FRAME.b + 7 + np.log(FRAME.b + 5))
    assert read_formula(frame, "y ~ .")[0].schema.variables == tuple(names)


def test_comparisons_with_dates():
    frame = FRAME.assign(day=pd.date_range("2020-01-01", periods=len(FRAME)))
    [values] = get_columns(read_formula(frame, "y ~ I(day >= '2020-02-01')")[0]).values()
    assert values.tolist() == [0] * 31 + [1] * 59
