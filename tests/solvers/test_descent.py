"""Gradient descent takes the textbook's steps, and `converged` means 6 digits."""

import pickle
import warnings

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import exact
import gramfit
from descent_cases import HARD, REDUNDANT, X_BOOK, Y_BOOK, A, B, K
from gramfit import GradientDescent
from gramfit.solvers import iteration


@pytest.fixture(params=["moments", "samples"])
def descend(request, backend):
    def fit_by_descent(X, y, options=None, **settings):
        solver = GradientDescent(route=request.param, **settings)
        return gramfit.fit(X, y, solver=solver, backend=backend, **(options or {}))

    return fit_by_descent


def make_house_data(rows=40, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal([2000, 3, 0.02], [600, 1, 0.01], (rows, 3))
    return X, X @ [0.1, 20, -900] + rng.normal(50, 10, rows)


def run_reference_descent(
    X, y, rate, steps, scaling, weights=None, intercept=True, ridge=0.0, degree=1
):
    """The costs and the path in the data's units, from a scaled copy of the terms."""
    terms = exact.expand_terms(X, degree).astype(float)
    w = np.ones(len(y)) if weights is None else weights
    center = w @ terms / w.sum() * (intercept and scaling is not None)
    counted = np.vstack([terms[w > 0], center])
    scale = {
        "std": np.sqrt(w @ (terms - center) ** 2 / w.sum()),
        "range": np.ptp(counted, axis=0),
        None: 1.0,
    }[scaling]
    Z = np.column_stack([np.full(len(y), float(intercept)), (terms - center) / scale])
    point, costs, path = np.zeros(Z.shape[1]), [], []
    for _ in range(steps + 1):
        residual, coef = Z @ point - y, point[1:] / scale
        costs.append((w @ residual**2 + ridge * coef @ coef) / (2 * w.sum()))
        path.append(np.r_[point[0] - center @ coef, coef][not intercept :])
        point = point - rate * (Z.T @ (w * residual) + np.r_[0, ridge * coef / scale]) / w.sum()
    return np.array(costs), np.array(path)


def assert_six_digits(fit, X, y, **options):
    assert fit.converged
    exact_fit = exact.solve_least_squares(X, y, **options)
    exact.assert_within_error_bound(fit.intercept, fit.coef, exact_fit, 1e-6)
    return exact_fit


def test_the_textbook_example_step_for_step(descend):
    fit = descend(X_BOOK, Y_BOOK, learning_rate=0.001, scaling=None, max_iter=201, tol=None)
    assert (fit.solver, fit.iterations, fit.converged) == ("gd", 201, False)
    assert fit.theta == pytest.approx([1.4176282153086, 4.8655662795761], rel=1e-12)
    assert fit.cost == pytest.approx(5.839509869568, rel=1e-12)
    costs, path = run_reference_descent(X_BOOK, Y_BOOK, 0.001, 201, None)
    np.testing.assert_allclose(fit.history.cost, costs, rtol=1e-12)
    np.testing.assert_allclose(fit.history.theta, path, rtol=1e-12)
    np.testing.assert_array_equal(fit.history.steps, np.arange(202))


@pytest.mark.parametrize("scaling", ["std", "range", None])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(("degree", "ridge", "weighted"), [(1, 0, 0), (1, 3, 1), (3, 0.5, 1)])
def test_steps_are_the_textbooks(descend, scaling, intercept, degree, ridge, weighted):
    rng = np.random.default_rng(1)
    X, y = rng.normal([1.5, -0.7], [0.3, 0.6], (30, 2)), rng.normal(4, 1, 30)
    weights = rng.integers(0, 4, 30) * 1.0 if weighted else None
    options = {"weights": weights, "intercept": intercept, "ridge": ridge, "degree": degree}
    fit = descend(X, y, options, learning_rate=0.01, scaling=scaling, max_iter=25, tol=None)
    costs, path = run_reference_descent(X, y, 0.01, 25, scaling, **options)
    np.testing.assert_allclose(fit.history.cost, costs, rtol=1e-10)
    np.testing.assert_allclose(fit.history.theta, path, rtol=1e-9, atol=1e-13)
    residual = fit.predict(X) - y
    squares = (1 if weights is None else weights) * residual**2
    assert fit.cost == pytest.approx(gramfit.cost(X, y, fit.theta, **options))
    assert fit.solution.metrics.residual_norm[0] ** 2 == pytest.approx(squares.sum())


def test_costs_keep_their_digits_with_a_huge_offset(descend):
    x, y = 1e12 + K, 20 + K / 4
    fit = descend(x, y, learning_rate=1e-25, scaling=None, max_iter=10, tol=None)
    np.testing.assert_allclose(
        fit.history.cost, run_reference_descent(x, y, 1e-25, 10, None)[0], rtol=1e-12
    )


@pytest.mark.parametrize("case", HARD)
@pytest.mark.parametrize("scaling", ["std", "range"])
def test_converged_means_six_digits(descend, case, scaling):
    X, y, options = HARD[case]
    fit = descend(X, y, options, scaling=scaling)
    exact_fit = assert_six_digits(fit, X, y, **options)
    assert fit.cost == pytest.approx(exact_fit.cost, rel=1e-6, abs=1e-9 * exact_fit.y_std**2)
    assert fit.r2 == pytest.approx(gramfit.fit(X, y, **options).r2, abs=1e-9)
    np.testing.assert_array_equal(fit.history.theta[-1], fit.theta)
    expected = gramfit.fit(X, y, **options).predict(X)
    assert np.abs(fit.predict(X) - expected).max() <= 1e-6 * exact_fit.y_std + 1e-14 * np.max(y)


@settings(max_examples=15)
@given(st.integers(0, 2**32), st.integers(1, 4), st.booleans())
def test_random_problems_converge(backend, seed, columns, weighted):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(25, columns)) @ (np.eye(columns) + 0.5)
    X = (X + rng.normal(0, 100, columns)) * 10.0 ** rng.integers(-8, 8, columns)
    y, weights = rng.normal(size=25), rng.random(25) if weighted else None
    fit = gramfit.fit(X, y, weights=weights, solver="gd", backend=backend)
    assert_six_digits(fit, X, y, weights=weights)
    assert (np.diff(fit.history.cost) <= 1e-14 * fit.cost).all()


def test_a_small_gradient_is_not_mistaken_for_the_solution(descend):
    X = np.c_[A, A + B / 2**24]
    with pytest.warns(gramfit.ConvergenceWarning, match="did not converge"):
        fit = descend(X, 1 + X @ [3, -2], max_iter=400)
    assert not fit.converged


def test_steps_too_small_for_float64_end_the_run(backend):
    solver = GradientDescent(scaling=None)
    with pytest.warns(gramfit.ConvergenceWarning, match='too small.*scaling="std"'):
        fit = gramfit.fit(1_750_000_000.0 + K, 20 + K / 4, solver=solver, backend=backend)
    assert not fit.converged
    assert fit.iterations < solver.max_iter


def test_the_number_of_steps_does_not_depend_on_units(descend):
    X, y = make_house_data()
    assert descend(X, y).iterations == descend(X * [1e-9, 3e7, 11], y * 1e-12).iterations


def test_default_limits_suit_strongly_correlated_columns(backend):
    rng = np.random.default_rng(2)
    X = rng.normal(size=(60, 1)) + 0.03 * rng.normal(size=(60, 4))
    y = X @ [1, -2, 3, 4] + rng.normal(size=60)
    assert_six_digits(gramfit.fit(X, y, solver="gd", backend=backend), X, y)


@pytest.mark.parametrize("case", REDUNDANT)
@pytest.mark.parametrize("redundant", ["share", "drop"])
def test_redundant_columns_give_what_the_normal_equation_gives(descend, case, redundant):
    X, y, options = REDUNDANT[case]
    options = {**options, "redundant": redundant}
    with pytest.warns(gramfit.RankWarning):
        normal = gramfit.fit(X, y, **options)
    with pytest.warns(gramfit.RankWarning):
        fit = descend(X, y, options)
    assert fit.converged
    assert (fit.rank, fit.redundant) == (normal.rank, normal.redundant)
    np.testing.assert_allclose(fit.theta, normal.theta, rtol=1e-6, atol=1e-6)


def test_a_constant_target_converges(descend):
    assert descend(np.c_[A, B], np.full(12, 7.0)).theta == pytest.approx([7, 0, 0], abs=1e-6)
    assert descend(np.c_[A, B], np.zeros(12)).iterations == 0


def test_several_targets_take_the_steps_of_each(descend):
    X, y = make_house_data()
    Y = np.c_[y, 1e-9 * y[::-1]]
    fixed = {"learning_rate": 0.1, "max_iter": 9, "tol": None}
    both = descend(X, Y, **fixed).history
    assert (both.cost.shape, both.theta.shape) == ((10, 2), (10, 2, 4))
    together = descend(X, Y)
    for target in range(2):
        alone = descend(X, Y[:, target], **fixed).history
        np.testing.assert_allclose(both.cost[:, target], alone.cost, rtol=1e-11)
        np.testing.assert_allclose(both.theta[:, target], alone.theta, rtol=1e-10)
        exact_fit = exact.solve_least_squares(X, Y[:, target])
        exact.assert_within_error_bound(
            together.intercept[target], together.coef[target], exact_fit, 1e-6
        )


@pytest.mark.parametrize("scaling", ["std", "range"])
@pytest.mark.parametrize("degree", [1, 2])
def test_dropped_rows_are_ignored(descend, scaling, degree):
    X, y = make_house_data()
    X[3, 1], y[5], X[5, 0] = np.nan, np.nan, 1e9
    kept = ~np.isin(np.arange(40), [3, 5])
    fixed = {"scaling": scaling, "max_iter": 5, "tol": None}
    fit = descend(X, y, {"missing": "drop", "degree": degree}, **fixed)
    clean = descend(X[kept], y[kept], {"degree": degree}, **fixed)
    assert fit.n_rows == 38
    np.testing.assert_allclose(fit.history.theta, clean.history.theta, rtol=1e-8)
    with pytest.raises(ValueError, match="X has NaN or a missing value in row 3, column 1"):
        descend(X, y)


@pytest.mark.parametrize("scaling", ["std", "range"])
def test_sparse_input_takes_the_dense_steps(descend, scaling):
    X, y = make_house_data()
    X[np.random.default_rng(0).random(X.shape) < 0.6] = 0
    options = {"weights": 1.0 * (np.arange(40) % 4)}
    sparse = descend(scipy.sparse.csr_array(X), y, options, scaling=scaling)
    dense = descend(X, y, options, scaling=scaling)
    np.testing.assert_allclose(sparse.history.theta[:9], dense.history.theta[:9], rtol=1e-9)
    assert_six_digits(sparse, X, y, **options)


def test_many_one_hot_columns_are_never_made_dense(backend, monkeypatch):
    levels = np.random.default_rng(4).permutation(np.arange(33_000) % 11_000)
    X = scipy.sparse.csr_array((np.ones(33_000), (np.arange(33_000), levels)))
    monkeypatch.delattr("gramfit.inputs.sparse.SparseColumns.read")
    solver = GradientDescent(scaling="range")
    fit = gramfit.fit(X, levels % 7, intercept=False, solver=solver, backend=backend)
    assert fit.converged
    np.testing.assert_allclose(fit.coef, np.arange(11_000) % 7, atol=1e-8)


def test_frames_keep_their_names(descend):
    pd = pytest.importorskip("pandas")
    X, y = make_house_data()
    frame = pd.DataFrame({"size": X[:, 0], "kind": list("abcd") * 10, "price": y})
    fit, normal = descend(frame, "price"), gramfit.fit(frame, "price")
    assert fit.names == normal.names
    np.testing.assert_allclose(fit.theta, normal.theta, rtol=1e-6)


def test_summary_after_convergence(descend):
    errors = descend(X_BOOK, Y_BOOK).summary().std_error
    assert errors == pytest.approx([1.2489995997, 0.3207134903], rel=1e-8)


def test_very_wide_data_takes_samples_and_ends_at_the_minimum_norm_solution(backend):
    rng = np.random.default_rng(3)
    X, y = rng.normal(size=(6, 10_050)) * rng.uniform(1, 9, 10_050), rng.normal(size=6)
    solver = GradientDescent(start=np.r_[y.mean(), np.zeros(10_050)])
    with pytest.warns(gramfit.RankWarning):
        fit = gramfit.fit(X - X.mean(0), y, solver=solver, backend=backend)
    minimum_norm_coef = np.linalg.lstsq(X - X.mean(0), y - y.mean(), rcond=1e-10)[0]
    assert fit.converged
    np.testing.assert_allclose(fit.coef, minimum_norm_coef, atol=1e-12)


def test_divergence_names_the_stable_rate(descend):
    book = {"scaling": None, "max_iter": 300, "tol": None}
    with pytest.raises(gramfit.DivergenceError, match=r"step 1 .*=1\.0\. Rates below 0\.12512 "):
        descend(X_BOOK, Y_BOOK, learning_rate=1.0, **book)
    for rate in (0.1252, 1e300):
        with pytest.raises(gramfit.DivergenceError):
            descend(X_BOOK, Y_BOOK, learning_rate=rate, **book)
    costs = descend(X_BOOK, Y_BOOK, learning_rate=0.12512, **book).history.cost
    assert (np.diff(costs) < 0).all()


def test_rounding_is_not_mistaken_for_divergence(descend):
    fit = descend(np.c_[A, B], 0.1 + A / 3 + B / 7, max_iter=400, tol=None)
    assert (fit.iterations, fit.converged) == (400, True)
    assert 0 <= fit.cost < 1e-28


def test_cost_tol_is_the_textbooks_rule(descend):
    fit = descend(X_BOOK, Y_BOOK, learning_rate=0.01, scaling=None, cost_tol=1e-2)
    drops = -np.diff(fit.history.cost)
    assert drops[-1] < 1e-2 <= drops[:-1].min()
    assert not fit.converged


def test_running_out_of_steps_warns_and_start_resumes(descend):
    X, y = make_house_data()
    with pytest.warns(gramfit.ConvergenceWarning, match="max_iter=5 .*raise max_iter") as caught:
        first = descend(X, y, learning_rate=0.1, max_iter=5)
    assert caught[0].filename == __file__
    assert (first.converged, first.iterations) == (False, 5)
    second = descend(X, y, learning_rate=0.1, max_iter=7, tol=None, start=first.theta)
    whole = descend(X, y, learning_rate=0.1, max_iter=12, tol=None)
    np.testing.assert_array_equal(second.history.theta[0], first.theta)
    np.testing.assert_allclose(second.history.theta, whole.history.theta[5:], rtol=1e-11)
    assert descend(X, y, start=gramfit.fit(X, y).theta).iterations == 0


def test_a_long_history_is_thinned(backend, monkeypatch):
    fixed = GradientDescent(learning_rate=0.001, max_iter=1001, tol=None)
    whole = gramfit.fit(X_BOOK, Y_BOOK, solver=fixed, backend=backend).history
    monkeypatch.setattr(iteration, "MAX_HISTORY_VALUES", 400)
    thin = gramfit.fit(X_BOOK, Y_BOOK, solver=fixed, backend=backend).history
    assert sum(values.size for values in thin) <= 400
    np.testing.assert_array_equal(thin.steps, np.r_[0:1001:16, 1001])
    np.testing.assert_array_equal(thin.theta, whole.theta[thin.steps])
    np.testing.assert_array_equal(thin.cost, whole.cost[thin.steps])


def test_the_progress_bar_counts_the_steps(descend, capsys):
    pytest.importorskip("tqdm")
    descend(X_BOOK, Y_BOOK, max_iter=70, tol=None, progress=True)
    assert "70/70" in capsys.readouterr().err


def test_ctrl_c_stops_a_long_run(descend):
    import _thread
    import threading

    descend(X_BOOK, Y_BOOK)
    timer = threading.Timer(0.1, _thread.interrupt_main)
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        descend(X_BOOK, Y_BOOK, max_iter=10**15, tol=None)
    timer.join()


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("learning_rate", v) for v in (0, -1.0, np.nan, np.inf, "fast", None, True)],
        ("scaling", "minmax"),
        *[("max_iter", v) for v in (0, 1.5, 2**70)],
        *[(field, v) for field in ("tol", "cost_tol") for v in (0, -1, np.nan, "1e-3")],
        *[("start", v) for v in ([0, np.nan], "zero", 0.0, np.zeros((1, 1, 2)))],
        ("progress", 1),
        ("route", "gram"),
    ],
)
def test_bad_settings_name_the_field(field, value):
    with pytest.raises((ValueError, TypeError), match=f"^{field} "):
        GradientDescent(**{field: value})


def test_refusals(descend):
    with pytest.raises(ValueError, match=r"start has shape \(3,\), but it must have shape \(2,\)"):
        descend(X_BOOK, Y_BOOK, start=[0, 0, 0])
    with pytest.raises(ValueError, match="start is too large"):
        descend(X_BOOK, Y_BOOK, start=[0, 1e300])
    with pytest.raises(ValueError, match="too large for descent without scaling"):
        descend(X_BOOK * 1e170, Y_BOOK, scaling=None)
    with pytest.raises(ValueError, match="weights are zero"):
        descend(X_BOOK, Y_BOOK, {"weights": np.zeros(6)})


def test_settings_are_values():
    start = np.array([1.0, 2.0])
    solver = GradientDescent(start=start)
    start[0] = 9
    assert {solver, pickle.loads(pickle.dumps(solver))} == {GradientDescent(start=[1, 2])}


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("seed", range(6))
def test_automatic_rate_is_stable_with_terms_that_are_exactly_zero(descend, intercept, seed):
    rng = np.random.default_rng(seed)
    X = np.column_stack([2 + rng.normal(size=90), np.eye(3)[rng.integers(0, 3, 90)]])
    options = {"degree": 2, "intercept": intercept}  # the products of two indicators are zero
    y = 20 + X[:, 0] + rng.normal(size=90)
    with warnings.catch_warnings(action="ignore", category=gramfit.RankWarning):
        fit, expected = descend(X, y, options, max_iter=200, tol=None), gramfit.fit(X, y, **options)
    assert (np.diff(fit.history.cost) <= 1e-12).all()
    assert fit.cost >= expected.cost * (1 - 1e-9)
