"""solver="cg", and the choice that solver="auto" makes."""

import _thread
import threading

import numpy as np
import pytest
from scipy import sparse

import gramfit
from exact import assert_within_error_bound, solve_least_squares
from exact_minimum_norm import fit_recording_warnings, solve_minimum_norm
from gramfit.sklearn import LinearRegression
from gramfit.solvers import conjugate_gradient
from gramfit.solvers.conjugate_gradient import system


def make_problem(rows=40):
    rng = np.random.default_rng(0)
    X = rng.integers(-99, 99, (rows, 3)) * [2.0**20, 2.0**-10, 1.0]
    return X, rng.integers(0, 99, (rows, 2)) / 4, rng.integers(0, 4, rows)


@pytest.mark.parametrize("degree", [1, 2])
@pytest.mark.parametrize("ridge", [0.0, 3.0])
@pytest.mark.parametrize("intercept", [True, False])
def test_matches_exact_arithmetic(backend, intercept, ridge, degree):
    X, Y, weights = make_problem()
    X[:, 2] += 150
    options = {"weights": weights, "intercept": intercept, "ridge": ridge, "degree": degree}
    fit = gramfit.fit(X, Y, solver="cg", backend=backend, **options)
    assert (fit.solver, fit.converged, fit.n_rows) == ("cg", True, np.count_nonzero(weights))
    for target in range(2):
        exact = solve_least_squares(X, Y[:, target], **options)
        assert_within_error_bound(fit.intercept[target], fit.coef[target], exact)
        actual = fit.cost[target], fit.r2[target], fit.residual_sd[target]
        assert actual == pytest.approx((exact.cost, exact.r2, exact.residual_sd), rel=1e-8)


@pytest.mark.parametrize("redundant", ["share", "drop"])
def test_redundant_polynomial_terms(backend, redundant):
    k = np.arange(30)
    X, y = np.column_stack([3 + k % 2, k % 7]), k * k % 11
    options = {"degree": 2, "redundant": redundant, "backend": backend}
    (direct, messages), (fit, cg_messages) = (
        fit_recording_warnings(X, y, solver=s, **options) for s in ("normal", "cg")
    )
    assert (fit.redundant, cg_messages) == (("x0^2",), messages)
    np.testing.assert_allclose(fit.theta, direct.theta, atol=1e-10)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-9), (np.float32, 1e-4)])
def test_redundant_up_to_rounding(backend, dtype, tolerance):
    rng = np.random.default_rng(0)
    celsius, other, noise = rng.normal(size=(3, 200)) * [[10], [1], [1]]
    X = np.column_stack([celsius, other, celsius + 273.15]).astype(dtype)
    y = 2 * celsius + other + noise
    direct, fit = (
        fit_recording_warnings(X, y, solver=s, backend=backend)[0] for s in ("normal", "cg")
    )
    assert fit.redundant == ("x2",)
    np.testing.assert_allclose(fit.theta, direct.theta, rtol=tolerance)


@pytest.mark.parametrize("ridge", [0.0, 2.0**-60])
def test_minimum_norm_solution_in_mixed_units(backend, ridge):
    rng = np.random.default_rng(0)
    X = rng.integers(-9, 9, (6, 20)) * 2.0 ** rng.integers(-15, 15, 20)
    y = rng.integers(0, 99, 6)
    fit, _ = fit_recording_warnings(X, y, ridge=ridge, solver="cg", backend=backend)
    assert_within_error_bound(
        fit.intercept, fit.coef, solve_minimum_norm(X, y, ridge=ridge)[0], tolerance=1e-9
    )


@pytest.mark.parametrize("options", [{}, {"ridge": 50.0}, {"intercept": False}])
def test_a_float32_preconditioner_meets_the_guarantee_in_few_steps(backend, options):
    rng = np.random.default_rng(0)
    X = (rng.normal(size=(35_000, 40)) + 5 * rng.normal(size=(35_000, 1))) * np.logspace(-6, 6, 40)
    Y = X[:, [0, 39]] * [1e6, 1e-6] + rng.normal(size=(35_000, 2))
    X += 1e3 * X[0] * options.get("intercept", True)
    X[5, 3], weights = np.nan, rng.integers(0, 3, 35_000)
    options = {"weights": weights, "missing": "drop", "backend": backend, **options}
    direct, fit = (gramfit.fit(X, Y, solver=solver, **options) for solver in ("normal", "cg"))
    assert (fit.iterations <= 5, fit.rank) == (True, 40)
    units = np.concatenate([[1.0], 1 / np.nanstd(X, axis=0)])[-direct.theta.shape[1] :]
    assert (abs(fit.theta - direct.theta) <= 1e-10 * np.maximum(abs(direct.theta), units)).all()


def test_float32_rounding_does_not_hide_a_dummy_trap(backend):
    rng = np.random.default_rng(0)
    X, y = 0.1 * np.eye(40)[rng.integers(0, 40, 30_000)], rng.normal(size=30_000)
    direct, fit = (
        fit_recording_warnings(X, y, solver=s, backend=backend)[0] for s in ("normal", "cg")
    )
    assert fit.redundant == ("x39",)
    np.testing.assert_allclose(fit.theta, direct.theta, atol=1e-10)


def test_ctrl_c_stops_a_long_run_and_its_threads():
    chain = sparse.eye_array(400_000) - sparse.eye_array(400_000, k=1)
    before, timer = threading.active_count(), threading.Timer(0.3, _thread.interrupt_main)
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        gramfit.fit(chain, np.arange(400_000), solver="cg", threads=2)
    timer.join()
    assert threading.active_count() <= before


def test_history_follows_the_steps(backend):
    X, Y, _ = make_problem()
    fit = gramfit.fit(X, Y[:, 0], ridge=1.0, solver="cg", backend=backend)
    cost, theta, steps = fit.history
    assert steps.tolist() == list(range(fit.iterations + 1))
    assert 0 < fit.iterations <= 6
    assert theta[-1].tolist() == fit.theta.tolist()
    recomputed = [gramfit.cost(X, Y[:, 0], each, ridge=1.0, backend=backend) for each in theta]
    np.testing.assert_allclose(cost, recomputed, rtol=1e-10)


def test_missing_values(backend):
    X, Y, _ = make_problem()
    X[7, 2] = Y[9, 0] = np.nan
    with pytest.raises(ValueError, match="X has NaN or a missing value in row 7, column 2"):
        gramfit.fit(X, Y[:, 0], solver="cg", backend=backend)
    fit = gramfit.fit(X, Y[:, 0], missing="drop", solver="cg", backend=backend)
    exact = solve_least_squares(np.delete(X, [7, 9], 0), np.delete(Y[:, 0], [7, 9]))
    assert_within_error_bound(fit.intercept, fit.coef, exact)


def make_nearly_collinear_problem():
    k = np.arange(12)
    X = np.column_stack([k % 5, k % 5 + (k * k % 7) / 2**24])
    return X, 1 + X @ [3, -2]


@pytest.fixture
def without_direct_solver(monkeypatch):
    monkeypatch.setattr(conjugate_gradient, "MAX_TERMS", 1)


def test_warns_when_it_does_not_converge(backend, monkeypatch):
    monkeypatch.setattr(system, "MAX_STEPS", 1)
    with pytest.warns(gramfit.ConvergenceWarning, match='Use solver="normal"'):
        fit = gramfit.fit(*make_nearly_collinear_problem(), solver="cg", backend=backend)
    assert not fit.converged


def test_auto_never_returns_an_unverified_result(backend, monkeypatch):
    X, y = make_nearly_collinear_problem()
    monkeypatch.setattr(system, "MAX_STEPS", 1)
    monkeypatch.setattr(conjugate_gradient, "MAX_SPARSE_DIRECT_ORDER", 0)
    fit = gramfit.fit(sparse.csr_array(X), y, backend=backend)
    assert fit.solver == "normal"
    np.testing.assert_allclose(fit.theta, [1, 3, -2], rtol=1e-10)
    monkeypatch.setattr(conjugate_gradient, "MAX_TERMS", 1)
    with pytest.raises(ValueError, match=r"did not reach 10 digits.*Add a ridge"):
        gramfit.fit(sparse.csr_array(X), y, backend=backend)


@pytest.mark.usefixtures("without_direct_solver")
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("options", [{}, {"ridge": 2.0}, {"intercept": False}])
@pytest.mark.parametrize("bits", [10, 17, 20, 21, 23, 30, 40])
def test_nearly_dependent_columns_meet_the_guarantee(container, options, bits):
    rng = np.random.default_rng(bits)
    start, duration = rng.integers(2**bits, 2 ** (bits + 1), 60), rng.integers(0, 4, 60)
    X = np.column_stack([np.eye(6)[np.arange(60) % 6][:, 1:], start, start + duration])
    y, weights = 2 * duration + rng.integers(-8, 9, 60) / 8, rng.integers(1, 4, 60)
    fit = gramfit.fit(container(X), y, weights=weights, backend="numpy", **options)
    exact = solve_least_squares(X, y, weights=weights, **options)
    assert (fit.solver, fit.rank) == ("cg", 7)
    assert_within_error_bound(fit.intercept, fit.coef, exact)
    assert fit.cost == pytest.approx(exact.cost, rel=1e-8)


@pytest.mark.usefixtures("without_direct_solver")
def test_weak_direction_with_exact_relations_gives_the_minimum_norm_solution():
    rng = np.random.default_rng(0)
    start, duration, other = rng.integers(0, [[2**32], [4], [9]], (3, 40))
    X = np.column_stack([np.eye(4)[np.arange(40) % 4], other, start, start + duration, 2 * other])
    y = duration + rng.integers(0, 9, 40)
    fit, _ = fit_recording_warnings(sparse.csr_array(X), y)
    exact, redundant = solve_minimum_norm(X, y)
    assert (fit.solver, fit.redundant) == ("cg", redundant)
    assert_within_error_bound(fit.intercept, fit.coef, exact)


def test_weak_direction_in_a_large_null_space_is_not_reported_as_converged():
    rng = np.random.default_rng(0)
    X = rng.integers(-5, 6, (30, 5)) @ rng.integers(-9, 10, (5, 2100)) * 1.0
    X[:, 0] += rng.integers(0, 4, 30) / 2**27
    with pytest.warns(gramfit.ConvergenceWarning, match="too nearly dependent"):
        fit = gramfit.fit(X, rng.normal(size=30), solver="cg")
    assert not fit.converged


@pytest.mark.parametrize("case", ["timestamp", "year and its square", "one large row"])
@pytest.mark.parametrize("solver", ["cg", "dual"])
def test_float32_variation_above_rounding_is_kept(case, solver):
    k = np.arange(80.0)
    net = np.append(2.0**30, k[1:])
    columns, y = {
        "timestamp": ([1.7e9 + 128 * (k % 8)], k % 8),
        "year and its square": ([2020 + k % 5, (2020 + k % 5) ** 2], (k % 5 - 2) ** 2),
        "one large row": ([net, net + k % 4], k % 4),
    }[case]
    X = np.column_stack(columns).astype(np.float32)
    exact = solve_least_squares(X.astype(np.float64), y)
    if solver == "dual":
        fit, _ = fit_recording_warnings(np.pad(X, [(0, 0), (0, 120)]), y)
    else:
        fit = gramfit.fit(X, y, solver="cg")
    assert fit.rank == len(columns)
    np.testing.assert_allclose(fit.coef[: len(columns)], exact.coef, rtol=1e-6)


def test_auto_keeps_the_normal_equation_for_a_million_rows(backend):
    x = np.arange(1_000_000) % 1000
    fit = gramfit.fit(x, 3 + 2 * x, backend=backend)
    assert (fit.solver, fit.theta.tolist()) == ("normal", pytest.approx([3, 2], rel=1e-12))


def test_the_normal_equation_refuses_what_is_too_large_both_ways():
    with pytest.raises(ValueError, match=r'limit is 10,000. Use solver="cg"'):
        gramfit.fit(
            sparse.eye_array(20_000) + sparse.eye_array(20_000, k=1),
            np.zeros(20_000),
            solver="normal",
        )


@pytest.mark.parametrize(("rows", "columns", "rank"), [(10, 150, 10), (20, 200, 20), (300, 100, 5)])
def test_the_probe_stops_at_rounding_on_exactly_redundant_columns(rows, columns, rank):
    for seed in range(12):
        rng = np.random.default_rng(seed)
        X = rng.integers(-5, 6, (rows, rank)) @ rng.integers(-9, 10, (rank, columns)) * 1.0
        y, weights = rng.normal(size=rows), 10 ** rng.uniform(-3, 3, rows) if seed % 2 else None
        direct, fit = (
            fit_recording_warnings(X, y, weights=weights, solver=s)[0] for s in ("normal", "cg")
        )
        assert fit.converged and fit.rank == direct.rank
        np.testing.assert_allclose(fit.coef, direct.coef, atol=1e-7 * np.abs(direct.coef).max())


@pytest.mark.parametrize("seed", range(3))
def test_steps_stay_out_of_a_null_space_too_large_to_name(seed):
    rng = np.random.default_rng(seed)
    X = rng.integers(-5, 6, (49, 37)) @ rng.integers(-9, 10, (37, 2300))
    X = X * 2.0 ** rng.integers(-6, 6, 2300)
    y, weights = rng.normal(size=49), 10 ** rng.uniform(-3, 3, 49)
    direct, fit = (
        fit_recording_warnings(X, y, weights=weights, solver=s)[0] for s in ("normal", "cg")
    )
    assert fit.converged
    np.testing.assert_allclose(fit.coef, direct.coef, atol=1e-8 * np.abs(direct.coef).max())


def test_many_exactly_redundant_columns_with_sparse_ones():
    rng, rows = np.random.default_rng(0), np.arange(21_000)
    dense = rng.integers(-5, 6, (len(rows), 2)) @ rng.integers(1, 6, (2, 30)) * 1.0
    X = sparse.hstack([sparse.csr_array((np.ones(len(rows)), (rows, rows % 10_500))), dense], "csr")
    y = rng.normal(size=len(rows))
    direct, fit = (fit_recording_warnings(X, y, solver=name)[0] for name in ("auto", "cg"))
    assert (direct.solver, direct.rank) == ("normal", 10_501)
    assert (fit.solver, fit.converged, fit.rank) == ("cg", True, 10_501)
    np.testing.assert_allclose(fit.coef, direct.coef, atol=1e-6)


@pytest.mark.parametrize("offset", [1.0, 2.0**20, 2.0**31, 2.0**40])
def test_an_offset_in_y_hides_no_error_without_an_intercept(backend, monkeypatch, offset):
    monkeypatch.setattr(conjugate_gradient, "MAX_SPARSE_DIRECT_ORDER", 0)
    monkeypatch.setattr(conjugate_gradient, "_MIN_FLOAT32_COLUMNS", 32)
    rng = np.random.default_rng(0)
    X, coef = rng.integers(-8, 9, (300, 40)) * 1.0, rng.integers(-4, 5, 40) / 256
    X[:, 0], coef[0] = 1, offset
    y, options = X @ coef, {"intercept": False, "backend": backend}  # with no rounding
    sizes = np.maximum(np.abs(coef), y.std() / X[:, 1:].std())

    estimator = LinearRegression(fit_intercept=False, backend=backend).fit(X, y)
    for actual in (estimator.coef_, gramfit.fit(sparse.csr_array(X), y, **options).coef):
        assert (np.abs(actual - coef) <= 1e-10 * sizes).all()
    fit = gramfit.fit(X, y, solver="cg", **options)
    assert fit.converged and (np.abs(fit.coef - coef) <= 1e-6 * sizes).all()


def test_constant_columns_and_targets_without_an_intercept():
    y = np.arange(12.0)
    assert gramfit.fit(np.full(12, 2.0), y, intercept=False, solver="cg").coef == pytest.approx(
        2.75
    )
    fit = gramfit.fit(y, np.full(12, 23.0), intercept=False, solver="cg")
    assert fit.converged and fit.coef == pytest.approx(3.0)


@pytest.mark.parametrize("noise", [1e-6, 1e-7, 1e-9, 1e-11])
def test_the_cost_of_a_nearly_exact_fit_has_8_digits(backend, monkeypatch, noise):
    monkeypatch.setattr(conjugate_gradient, "MAX_SPARSE_DIRECT_ORDER", 0)
    monkeypatch.setattr(conjugate_gradient, "_MIN_FLOAT32_COLUMNS", 32)
    rng = np.random.default_rng(0)
    X = np.tile(rng.integers(-8, 9, (150, 40)) * 1.0, (2, 1))
    # Duplicate rows with opposite errors, on a binary grid: these are the exact residuals.
    errors = np.rint(32 * noise * rng.normal(size=150) * 2**44) / 2**44
    y = X @ rng.integers(-2, 3, 40) + np.append(errors, -errors)
    estimator = LinearRegression(backend=backend).fit(X, y)
    for fit in (estimator.result_, gramfit.fit(sparse.csr_array(X), y, backend=backend)):
        assert fit.cost == pytest.approx((errors**2).mean() / 2, rel=1e-8, abs=0)
