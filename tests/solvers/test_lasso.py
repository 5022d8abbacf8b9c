import itertools
import math

import numpy as np
import pytest
from scipy import sparse

import gramfit
from exact_lasso import ExactLasso
from problems import make_conditioned_matrix

H1, H2, H3 = np.array(list(itertools.product([-1.0, 1.0], repeat=3))).T


def make_correlated(rng, rows, columns):
    X = rng.normal(size=(rows, columns)) + rng.normal(size=(rows, 1))
    return X, 3 + X[:, :4] @ rng.normal(size=min(4, columns)) + rng.normal(size=rows)


def make_random_lasso(seed):
    rng = np.random.default_rng(seed)
    degree = int(rng.choice([1, 1, 1, 2, 3]))
    rows, columns = rng.integers(3, 25), rng.integers(1, 9 if degree == 1 else 3)
    # A standardized penalty is itself rounded, which the square of the condition number amplifies.
    standardize = bool(rng.random() < 0.4)
    condition = 10 ** rng.uniform(0, 2 if standardize else 7)
    X = make_conditioned_matrix(rng, max(rows, columns + 1), columns, condition)[:rows]
    X = X / X.std(axis=0) + rng.choice([0, 0, 3, 1e3 if degree == 1 else 30], columns)
    y = X @ rng.normal(size=columns) + rng.normal(size=rows) * 10 ** rng.uniform(-6, 1)
    X = X * 10 ** rng.uniform(-4, 4, columns) if rng.random() < 0.5 else X
    count = math.comb(columns + degree, degree) - 1
    options = {
        "lasso": 10 ** rng.uniform(-9, 0.5),
        "intercept": bool(rng.random() < 0.8),
        "standardize": standardize,
        "positive": bool(rng.random() < 0.25),
        "degree": degree,
    }
    if rng.random() < 0.3:
        options["lasso"] *= rng.uniform(0.1, 2, count)
        options["lasso"][1:2] = 0
    if rng.random() < 0.3:
        options["ridge"] = 10 ** rng.uniform(-4, 2, count) * (rng.random(count) < 0.7)
    if rng.random() < 0.3:
        options["weights"] = 10 ** rng.uniform(-2, 2, rows)
    return X, y, options


def test_nearly_equal_columns_get_their_exact_coefficients(backend):
    X = np.column_stack([H1, H1 + H2 / 100])
    fit = gramfit.fit(X, X @ [1, 2], lasso=1e-3, backend=backend)
    np.testing.assert_allclose(fit.coef, [0.999, 2], rtol=1e-11)


def test_small_units_do_not_stop_the_search(backend):
    fit = gramfit.fit(H1 / 1000, H1 / 500, lasso=1e-6, backend=backend)
    np.testing.assert_allclose(fit.coef, [1], rtol=1e-13)


def test_penalties_have_the_scales_of_scikit_learn_and_spare_the_intercept():
    y = 100 + 2 * H1
    for options, slope in [({"ridge": 1}, 16 / 9), ({"ridge": 8}, 1), ({"lasso": 1}, 1)]:
        np.testing.assert_allclose(gramfit.fit(H1, y, **options).theta, [100, slope], rtol=1e-15)


def test_a_coefficient_at_its_threshold_is_exactly_zero(backend):
    X = np.column_stack([H1, H2, H3])
    fit = gramfit.fit(X, X @ [3, -0.1, 0.05], lasso=0.25, backend=backend)
    assert fit.coef[1:].tolist() == [0, 0]
    assert gramfit.fit(X, X @ [3, -1, 0.5], lasso=1, backend=backend).coef[1:].tolist() == [0, 0]


@pytest.mark.parametrize("first_seed", range(0, 40, 20))
def test_random_problems_have_the_exact_minimum(first_seed, backend):
    for seed in range(first_seed, first_seed + 20):
        X, y, options = make_random_lasso(seed)
        fit = gramfit.fit(X, y, backend=backend, **options)
        expected = ExactLasso(X, y, **options).assert_is_minimum(fit.intercept, fit.coef)
        assert fit.cost == pytest.approx(expected.cost, rel=1e-8, abs=1e-26 * y @ y), seed


@pytest.mark.parametrize("first_seed", range(0, 60, 30))
def test_random_dependent_columns_meet_the_optimality_conditions(first_seed, backend):
    for seed in range(first_seed, first_seed + 30):
        rng = np.random.default_rng(seed)
        base = rng.integers(-2, 3, (rng.integers(3, 12), rng.integers(1, 6)))
        X = np.hstack([base, base @ rng.integers(-1, 2, (base.shape[1], 6))])
        y = rng.integers(-5, 6, len(X))
        options = {"lasso": 10 ** rng.uniform(-4, 0), "positive": bool(rng.random() < 0.3)}
        fit = gramfit.fit(X, y, backend=backend, **options)
        ExactLasso(X, y, **options).assert_is_stationary(fit.coef)
        # The minimum-norm solution is unique, so the order of the columns cannot matter.
        reverse = gramfit.fit(X[:, ::-1], y, backend=backend, **options)
        np.testing.assert_allclose(reverse.coef[::-1], fit.coef, atol=1e-10, err_msg=str(seed))
        assert ((reverse.coef[::-1] == 0) == (fit.coef == 0)).all(), seed


def test_duplicate_columns_share_their_coefficient_unless_they_are_dropped():
    X, y = np.column_stack([H1, H2, H1]), 3 * H1
    assert gramfit.fit(X, y, lasso=1).coef.tolist() == pytest.approx([1, 0, 1], abs=1e-15)
    assert gramfit.fit(X, y, lasso=1, redundant="drop").coef.tolist() == pytest.approx(
        [2, 0, 0], abs=1e-15
    )


def test_terms_without_a_penalty_follow_the_rank_rule():
    rng = np.random.default_rng(0)
    celsius, other = rng.normal(15, 8, (2, 50)).astype(np.float32)
    X = np.column_stack([celsius, celsius + np.float32(273.15), other])
    y = 2 * celsius + other + rng.normal(size=50)
    with pytest.warns(gramfit.RankWarning, match="x1 = x0"):
        fit = gramfit.fit(X, y, lasso=[0, 0, 1])
    expected = gramfit.fit(X[:, [0, 2]], y, lasso=[0, 1]).coef
    np.testing.assert_allclose(fit.coef, expected[[0, 0, 1]] * [0.5, 0.5, 1], rtol=1e-5)


def test_a_polynomial_far_from_the_origin():
    year = 1980.0 + np.arange(30)
    y = (year - 1990) ** 3 / 100 + np.cos(year)
    for lasso in (1e-8, 1e-3, 10):
        fit = gramfit.fit(year, y, degree=3, lasso=lasso)
        ExactLasso(year, y, lasso, degree=3).assert_is_minimum(fit.intercept, fit.coef)


@pytest.mark.parametrize(("x_unit", "y_unit"), [(1e-120, 1e100), (1e140, 1e-100), (1e90, 1e150)])
def test_extreme_units_only_rescale_the_result(x_unit, y_unit):
    X, y = make_correlated(np.random.default_rng(1), 40, 6)
    for standardize, lasso in [(False, 0.1 * x_unit * y_unit), (True, 0.1 * y_unit)]:
        expected = gramfit.fit(X, y, lasso=0.1, standardize=standardize).coef
        fit = gramfit.fit(X * x_unit, y * y_unit, lasso=lasso, standardize=standardize)
        np.testing.assert_allclose(fit.coef * x_unit / y_unit, expected, rtol=1e-11)


def test_each_target_has_its_own_support(backend):
    rng = np.random.default_rng(2)
    for columns in (8, 150):
        X, y = make_correlated(rng, 30, columns)
        Y = np.column_stack([y, 1e3 * X[:, -1], np.full(30, 7.0)])
        fit = gramfit.fit(X, Y, lasso=0.2, backend=backend)
        for target, column in enumerate(Y.T):
            single = gramfit.fit(X, column, lasso=0.2)
            np.testing.assert_allclose(fit.theta[target], single.theta, rtol=1e-9, atol=1e-10)
            np.testing.assert_allclose(fit.predict(X)[:, target], single.predict(X), rtol=1e-9)


@pytest.mark.parametrize(
    "options",
    [
        {"lasso": 0.05},
        {"lasso": 1e-6},
        {"lasso": 0.3, "ridge": 0.5, "standardize": True},
        {"lasso": 0.05, "positive": True, "intercept": False},
        {"lasso": np.arange(400) % 200 * 1e-3, "weights": np.arange(12) % 5},
    ],
)
def test_more_columns_than_rows(options, backend):
    X, y = make_correlated(np.random.default_rng(3), 12, 400)
    X = (X * 64).round() / 64 + 100 * (np.arange(400) % 2)
    fit = gramfit.fit(X, y, backend=backend, **options)
    ExactLasso(X, y, **options).assert_is_minimum(fit.intercept, fit.coef)
    np.testing.assert_allclose(fit.predict(X), fit.intercept + X @ fit.coef, atol=1e-10)


@pytest.mark.parametrize("to_storage", [sparse.csr_array, sparse.csc_matrix, np.asarray])
def test_more_columns_than_the_moments_can_hold(to_storage):
    rng = np.random.default_rng(4)
    X = sparse.random_array((200, 12_000), density=0.02, rng=rng).toarray()
    y = 2 + X[:, :300] @ rng.normal(size=300) + rng.normal(size=200) / 10
    fit = gramfit.fit(to_storage(X), y, lasso=0.003)
    residuals = y - fit.intercept - X @ fit.coef
    gradient, is_active = residuals @ X / 200, fit.coef != 0
    assert is_active.sum() > 50
    np.testing.assert_allclose(
        gradient[is_active], 0.003 * np.sign(fit.coef[is_active]), rtol=1e-10
    )
    assert np.abs(gradient[~is_active]).max() < 0.003
    assert abs(residuals.mean()) < 1e-13


@pytest.mark.parametrize("offset", [0, 5, 1e5])
def test_a_wide_polynomial(offset):
    X, y = make_correlated(np.random.default_rng(5), 10, 14)
    X = (X * 16).round() / 16 + offset
    fit = gramfit.fit(X, y, degree=2, lasso=0.02)
    ExactLasso(X, y, 0.02, degree=2).assert_is_minimum(fit.intercept, fit.coef)
    np.testing.assert_allclose(((y - fit.predict(X)) ** 2).mean() / 2, fit.cost, rtol=1e-6)


def test_wide_data_reports_the_position_of_a_missing_value():
    X, y = make_correlated(np.random.default_rng(6), 20, 300)
    X[7, 250] = np.nan
    with pytest.raises(ValueError, match="row 7, column 250"):
        gramfit.fit(X, y, lasso=0.1)
    expected = gramfit.fit(np.delete(X, 7, 0), np.delete(y, 7), lasso=0.1)
    fit = gramfit.fit(X, y, lasso=0.1, missing="drop")
    np.testing.assert_allclose(fit.theta, expected.theta, atol=1e-12)


def test_the_thread_count_does_not_change_the_bits():
    X, y = make_correlated(np.random.default_rng(7), 600, 300)
    first, second = (gramfit.fit(X, y, lasso=1e-3, threads=count).theta for count in (1, 2))
    assert first.tobytes() == second.tobytes()


@pytest.mark.parametrize(
    "options", [{}, {"positive": True}, {"intercept": False}, {"ridge": 2.0, "standardize": True}]
)
def test_a_sparse_fit_from_an_estimate_equals_the_fit_from_all_moments(options):
    rng = np.random.default_rng(8)
    X = sparse.random_array((1500, 1200), density=0.01, format="csr", rng=rng)
    y = X[:, :150] @ rng.normal(size=150) + rng.normal(size=1500) / 10
    lasso = 0.04 if options.get("standardize") else 0.0018
    fit = gramfit.fit(X, y, lasso=lasso, **options)
    expected = gramfit.fit(X.toarray(), y, lasso=lasso, **options)
    np.testing.assert_allclose(fit.theta, expected.theta, rtol=1e-10, atol=1e-11)
    assert ((fit.coef == 0) == (expected.coef == 0)).all()


def test_sparse_columns_selected_on_several_threads_give_the_same_bits():
    rng = np.random.default_rng(9)
    X = sparse.random_array((5000, 4400), density=0.05, format="csr", rng=rng)
    y = X[:, :20] @ rng.normal(size=20) + rng.normal(size=5000) / 10
    first, second = (gramfit.fit(X, y, lasso=2e-3, threads=count).theta for count in (1, 2))
    assert first.tobytes() == second.tobytes()


def test_positive_refuses_more_levels_than_the_term_limit():
    levels = np.arange(60_000) % 30_000
    with pytest.raises(ValueError, match="without a lasso is limited to 10,000 terms"):
        gramfit.fit({"group": np.char.add("g", levels.astype(str))}, np.sin(levels), positive=True)
