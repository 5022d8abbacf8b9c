"""Public moments: they add, pickle and solve."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import exact
import gramfit
from gramfit import Moments
from in_memory import (
    assert_same_errors,
    assert_same_fit,
    iterate_batches,
    make_drifting_data,
    make_house_frame,
)


def test_a_sum_gives_the_full_fit(backend):
    X, y, w = make_drifting_data()
    total = sum(Moments.of(*batch, backend=backend) for batch in iterate_batches(70, X, y, w))
    fit, expected = total.solve(), gramfit.fit(X, y, weights=w, backend=backend)
    assert_same_errors(fit, expected)
    assert_allclose(fit.summary().aic, expected.summary().aic)
    assert_allclose(fit.interval(X[:3], weights=1), expected.interval(X[:3], weights=1))
    assert (fit.backend, total.n_rows) == (backend, np.count_nonzero(w))
    assert repr(total) == f"<Moments of {total.n_rows} rows and 3 columns, degree=1>"


@settings(max_examples=20)
@given(
    seed=st.integers(0, 999),
    parts=st.lists(
        st.tuples(st.integers(0, 6), st.sampled_from([0, 1, -1e3, 1e6]), st.integers(-6, 6)),
        max_size=4,
    ),
    unit=st.sampled_from([1e-170, 1.0, 1e170]),
    intercept=st.booleans(),
)
def test_any_offsets_scales_and_order_meet_the_error_bound(backend, seed, parts, unit, intercept):
    rng = np.random.default_rng(seed)
    batches = []
    for n_rows, offset, power in [(6, 0, 0), *parts]:
        X = rng.normal(size=(n_rows, 2)) * 10.0**power + [offset, 0]
        w = rng.uniform(1, 2, n_rows) * 10.0 ** rng.integers(-3, 4)
        batches.append((X * unit, X @ [1, -2] + rng.normal(size=n_rows), w))
    moments = [Moments.of(*batches[i], backend=backend) for i in rng.permutation(len(batches))]
    fit = (sum(moments[::2]) + sum(moments[1::2], Moments.of(X[:0], []))).solve(intercept=intercept)
    expected = exact.solve_least_squares(
        *map(np.concatenate, zip(*batches, strict=True)), intercept
    )
    exact.assert_within_error_bound(fit.intercept, fit.coef, expected)
    assert_allclose(fit.cost, expected.cost, rtol=1e-8)


def test_hard_inputs_one_row_at_a_time(backend):
    k = np.arange(12)
    a, b, t = k % 5, k * k % 7, 1980 + k

    def fit_rows(X, y, **options):
        rows = iterate_batches(1, X, y)
        return sum(Moments.of(*row, backend=backend, **options) for row in rows).solve().theta

    assert_allclose(
        fit_rows(t, (t - 1985) ** 3, degree=3), [-7821346625, 11820675, -5955, 1], 1e-10
    )
    near = np.column_stack([a, a + b / 2**24])
    assert_allclose(fit_rows(near, 1 + near @ [3, -2]), [1, 3, -2], 1e-10)
    nanoseconds = np.column_stack([1_750_000_000_000_000_001 + k * 7, b])
    assert_allclose(fit_rows(nanoseconds, 5 + k + 2 * b)[1:], [1 / 7, 2], 1e-10)
    with pytest.warns(gramfit.RankWarning, match="'x1' is redundant"):
        theta = fit_rows(np.column_stack([1.7 * k, 1.7 * k + 273.15]), 4 + 3.4 * k)
    assert_allclose(theta, [-269.15, 1, 1])
    with pytest.warns(gramfit.RankWarning, match="'x1' is redundant"):
        theta = fit_rows(np.column_stack([a, np.full(12, 0.1)]), 1 + 2 * a)
    assert_allclose(theta, [1, 2, 0], atol=1e-12)


def test_adding_changes_neither_side_and_survives_pickling(backend):
    X, y, _ = make_drifting_data()
    first, second = (Moments.of(*batch, backend=backend) for batch in iterate_batches(120, X, y))
    before = first.solve().theta
    total = pickle.loads(pickle.dumps(first + second))
    assert (total.solve().theta == (first + second).solve().theta).all()
    assert (first.solve().theta == before).all()
    sizes = [len(pickle.dumps(Moments.of(*make_drifting_data(n)))) for n in (1000, 20_000)]
    assert max(sizes) < 10_000  # the witness rows included


@pytest.mark.parametrize(
    "options",
    [{"ridge": 3.0}, {"positive": True}, {"intercept": False}, {"interactions": False}, {}],
    ids=str,
)
@pytest.mark.parametrize("degree", [1, 2])
def test_solving_a_smaller_model(backend, options, degree):
    X, y, _ = make_drifting_data()
    total = sum(
        Moments.of(*batch, degree=2, backend=backend) for batch in iterate_batches(100, X, y)
    )
    fit = total.solve(columns=[2, "x0"], degree=degree, **options)
    expected = gramfit.fit(X[:, [2, 0]], y, degree=degree, backend=backend, **options)
    assert fit.names[:2] == ("x2", "x0")
    assert_allclose(fit.theta, expected.theta, rtol=1e-8)
    assert_allclose(fit.predict(X[:, [2, 0]]), expected.predict(X[:, [2, 0]]))


def test_frames_add_by_name_and_by_level(backend):
    frame = make_house_frame().assign(rent=lambda f: np.sqrt(f.price))
    total = Moments.of(frame[:50], ["price", "rent"], backend=backend)
    total += Moments.of(frame[50:].iloc[:, ::-1], ["rent", "price"], backend=backend)
    assert total.columns == ("area", "city", "rooms")
    assert_same_fit(total.solve(), gramfit.fit(frame, ["price", "rent"]))
    subset = gramfit.fit(frame[["city", "area"]], frame[["price", "rent"]])
    assert_same_fit(total.solve(columns=["city", "area"]), subset)
    assert_allclose(total.solve(columns=["city", "area"]).predict(frame), subset.predict(frame))


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("ridge", [0.0, 0.5])
@pytest.mark.parametrize("redundant", ["share", "drop"])
def test_polynomials_of_dummies(backend, intercept, ridge, redundant):
    frame, options = (
        make_house_frame(),
        {"intercept": intercept, "ridge": ridge, "redundant": redundant},
    )
    total = sum(
        Moments.of(part, "price", degree=2, backend=backend) for part in iterate_batches(37, frame)
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", gramfit.RankWarning)
        assert_same_fit(total.solve(**options), gramfit.fit(frame, "price", degree=2, **options))


def test_a_fit_of_some_columns_can_be_saved(tmp_path):
    X, y, w = make_drifting_data()
    fit = Moments.of(X, y, w).solve(columns=[2, 0])
    fit.save(tmp_path / "fit.json")
    assert_same_errors(gramfit.load(tmp_path / "fit.json"), fit)


def test_different_columns_do_not_add():
    frame = make_house_frame()
    named, unnamed = Moments.of(frame, "price"), Moments.of(*make_drifting_data()[:2])
    for first, second, message in [
        (unnamed, Moments.of(frame.area.to_numpy(), frame.price), "X has 1 columns, but it had 3"),
        (
            unnamed,
            Moments.of(make_drifting_data()[0], make_drifting_data()[0]),
            "y has 3 columns, but it had 1",
        ),
        (unnamed, Moments.of(*make_drifting_data()[:2], degree=2), "degree=1 and of degree=2"),
        (unnamed, named, "only data frames, or only arrays"),
        (named, Moments.of(frame, "area"), "X lacks 'area' and gains 'price'"),
        (named, Moments.of(frame.drop(columns="price"), frame.price.rename("p")), "y lacks"),
        (named, Moments.of(frame.assign(city=1.5), "price"), "'city' holds numbers in some rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            first + second
    with pytest.raises(TypeError):
        unnamed + 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"degree": 2}, "pass degree and interactions to Moments.of"),
        ({"cov": "HC1"}, "second pass"),
        ({"solver": "gd"}, "needs the rows in memory"),
        ({"ridge": -1}, "ridge must be"),
        ({"columns": ["size"]}, "columns has 'size', but the moments have 'area'"),
        ({"columns": [3]}, "columns has 3"),
        ({"columns": []}, "at least one"),
        ({"columns": [0, "area"]}, "none twice"),
        ({"columns": [True, False, True]}, "names or positions"),
    ],
    ids=str,
)
def test_what_moments_cannot_solve(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Moments.of(make_house_frame(), "price").solve(**options)


def test_no_rows_and_no_variation():
    with pytest.raises(ValueError, match="no rows"):
        Moments.of(np.empty((0, 2)), []).solve()
    with pytest.raises(ValueError, match="weight of zero"):
        Moments.of([1, 2], [1, 2], [0, 0]).solve()
    with pytest.raises(ValueError, match="only one level in 'city'"):
        Moments.of(pd.DataFrame({"city": ["Nice"] * 3}), [1, 2, 3]).solve()
