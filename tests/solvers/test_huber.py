import pickle
import warnings
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import statsmodels.api as sm
from statsmodels.robust.norms import HuberT

import gramfit
from gramfit.solvers.huber import iteration, median


def make_rows(row_count=200, column_count=3, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, column_count)) + rng.normal(size=(row_count, 1))
    y = 1 + X @ rng.normal(size=column_count) + rng.standard_t(3, row_count)
    return X, y + 20 * (rng.random(row_count) < 0.1), rng.uniform(0.2, 5, row_count)


X, y, WEIGHTS = make_rows()
FRAME = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "g": [*"pqrs"] * 50, "y": y, "w": WEIGHTS})


def fit_reference(X, y, weights=None, threshold=1.345, intercept=True):
    design = np.column_stack([np.ones(len(y)), X]) if intercept else X
    root = np.ones(len(y)) if weights is None else np.sqrt(weights)
    model = sm.RLM(y * root, design * root[:, None], M=HuberT(threshold))
    return model.fit(conv="weights", tol=1e-13, maxiter=1000)


def assert_matches(fit, expected):
    assert fit.converged
    np.testing.assert_allclose(fit.theta, expected.params, rtol=1e-9, atol=1e-10)
    np.testing.assert_allclose(fit.scale, expected.scale, rtol=1e-9)
    np.testing.assert_allclose(fit.summary().std_error, expected.bse, rtol=1e-8)


def test_stack_loss_matches_statsmodels(backend):
    data = sm.datasets.stackloss.load_pandas()
    fit = gramfit.fit(data.exog, data.endog, loss="huber", backend=backend)
    expected = fit_reference(data.exog.to_numpy(), data.endog.to_numpy())
    assert_matches(fit, expected)
    np.testing.assert_allclose(fit.compute_row_weights(data.exog, data.endog), expected.weights)
    np.testing.assert_allclose(fit.covariance, expected.cov_params(), rtol=1e-8)
    loss = HuberT()(expected.sresid).mean() * expected.scale**2
    assert fit.cost == pytest.approx(loss, rel=1e-9)
    summary = fit.summary()
    assert summary.cov == "H1"
    assert np.isnan(summary.aic)
    assert summary.f_statistic == pytest.approx(expected.f_test(np.eye(4)[1:]).fvalue, rel=1e-8)
    test = fit.test_hypothesis(([[0, 1, -1, 0]], [0]))
    assert test.statistic == pytest.approx(expected.f_test([0, 1, -1, 0]).fvalue, rel=1e-8)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("threshold", [0.5, 2.0])
def test_weights_are_inverse_variances(intercept, threshold, backend):
    loss = gramfit.Huber(threshold)
    fit = gramfit.fit(X, y, weights=WEIGHTS, loss=loss, intercept=intercept, backend=backend)
    expected = fit_reference(X, y, WEIGHTS, threshold, intercept)
    assert_matches(fit, expected)
    np.testing.assert_allclose(fit.compute_row_weights(X, y, weights=WEIGHTS), expected.weights)


@pytest.mark.parametrize("seed", range(12))
def test_small_samples_match_statsmodels(seed):
    X, y, _ = make_rows(12 + 3 * seed, 1 + seed % 4, seed)
    assert_matches(gramfit.fit(X, y, loss="huber"), fit_reference(X, y))


@pytest.mark.parametrize("case", ["plain", "no intercept", "leverage", "batches", "exact"])
def test_tall_data_takes_newton_steps(case, backend):
    X, y, weights = make_rows(20_000, 2)
    X += 3
    if case == "leverage":  # m·XᵀWX is then far from the Hessian
        X[::50, 1], y[::50] = 30, 100 * np.sin(np.arange(400.0))
    if case == "exact":
        y = np.where(np.arange(len(y)) % 10, X @ [2, 3], y)
    weights[::7], keywords = 0, {"loss": "huber", "intercept": case != "no intercept"}
    if case == "batches":
        batches = zip(*(np.array_split(values, 3) for values in (X, y, weights)), strict=True)
        fit = gramfit.fit_batches(list(batches), backend=backend, **keywords)
    else:
        fit = gramfit.fit(X, y, weights=weights, backend=backend, **keywords)
    if case == "exact":
        np.testing.assert_allclose([*fit.theta, fit.scale], [0, 2, 3, 0], atol=1e-12)
    else:
        rows = (values[weights > 0] for values in (X, y, weights))
        assert_matches(fit, fit_reference(*rows, intercept=keywords["intercept"]))


def test_a_large_threshold_gives_least_squares():
    fit, expected = gramfit.fit(X, y, loss=gramfit.Huber(1e9)), gramfit.fit(X, y)
    np.testing.assert_allclose(fit.theta, expected.theta, rtol=1e-12)
    np.testing.assert_allclose(fit.covariance, expected.covariance, rtol=1e-10)
    np.testing.assert_allclose([fit.r2, fit.cost], [expected.r2, expected.cost], rtol=1e-10)
    assert expected.scale is None


def test_the_location_of_five_values_is_exact():
    # The median magnitude is 4 - θ, and only the last row is clipped: 7 - 4 θ + q (4 - θ) = 0.
    fit = gramfit.fit(np.ones(5), [0, 1, 2, 4, 1000], loss="huber", intercept=False)
    q = Fraction(1.345) / Fraction(0.6744897501960817)
    expected = (7 + 4 * q) / (4 + q)
    assert fit.coef[0] == pytest.approx(float(expected), rel=1e-12)


def test_the_scale_tends_to_zero(backend):
    k = np.arange(9.0)
    target = 1 + 2 * k + 100 * (k == 4)
    fit = gramfit.fit(1e9 * k, target, loss="huber", backend=backend)
    np.testing.assert_allclose(fit.theta, [1, 2e-9], rtol=1e-13)
    assert (fit.converged, fit.scale) == (True, 0)
    assert fit.compute_row_weights(1e9 * k, target).tolist() == (k != 4).tolist()
    assert (np.nan_to_num(fit.summary().std_error) <= 1e-12 * fit.theta).all()


@pytest.mark.parametrize("level", [0.0, 0.1])
@pytest.mark.parametrize("outlier", [0.0, 50.0])
def test_a_mostly_constant_target(level, outlier):
    fit = gramfit.fit(X, level + outlier * (np.arange(200) % 20 == 0), loss="huber")
    np.testing.assert_allclose(fit.theta, [level, 0, 0, 0], atol=1e-15)
    assert (fit.converged, fit.scale) == (True, 0)


def test_a_level_of_outliers_tends_to_its_median():
    x = np.arange(40.0)
    target = np.append(2 * x[:37], 2 * x[37:] + [0, 10, 1000])
    fit = gramfit.fit(np.column_stack([x, x >= 37]), target, loss="huber")
    np.testing.assert_allclose(fit.theta, [0, 2, 10], atol=1e-9)


@pytest.mark.parametrize(
    ("x_unit", "y_unit", "weight_unit"), [(1e9, 1e-9, 1e-30), (1e-150, 1e150, 1), (1, 1e-200, 1e40)]
)
def test_units_do_not_matter(x_unit, y_unit, weight_unit):
    fit = gramfit.fit(X * x_unit, y * y_unit, weights=WEIGHTS * weight_unit, loss="huber")
    expected = gramfit.fit(X, y, weights=WEIGHTS, loss="huber")
    np.testing.assert_allclose(fit.coef * x_unit / y_unit, expected.coef, rtol=1e-10)
    assert fit.scale / y_unit / weight_unit**0.5 == pytest.approx(expected.scale, rel=1e-10)


@pytest.mark.parametrize("offset", [2.0**45, 2**62])
def test_origins_do_not_matter(offset):
    values, target = np.rint(100 * X), np.rint(100 * y).astype(np.int64)
    fit = gramfit.fit(values + 2.0**40, target + offset, loss="huber")
    expected = gramfit.fit(values, target, loss="huber")
    np.testing.assert_allclose(fit.coef, expected.coef, rtol=1e-10)
    np.testing.assert_allclose(fit.summary().std_error[1:], expected.summary().std_error[1:])


@pytest.mark.parametrize("outlier", [1e15, 1e38, 1e200])
def test_the_size_of_an_outlier_does_not_matter(outlier):
    fit = gramfit.fit(X, np.append(outlier, y[1:]), loss="huber")
    assert_matches(fit, fit_reference(X, np.append(1e3, y[1:])))


def test_inactive_rows_count_for_nothing():
    values, weights = X.copy(), WEIGHTS.copy()
    values[:10], weights[5:20] = np.nan, 0
    fit = gramfit.fit(values, y, weights=weights, loss="huber", missing="drop")
    assert_matches(fit, fit_reference(X[20:], y[20:], WEIGHTS[20:]))
    assert np.isnan(fit.compute_row_weights(values, y, weights=weights)).sum() == 20
    assert fit.n_dropped == gramfit.fit(values, y, weights=weights, missing="drop").n_dropped


def test_each_target_has_its_own_scale_and_weights():
    targets = np.column_stack([y, 1e3 * y[::-1]])
    fit = gramfit.fit(X, targets, loss="huber")
    for index, target in enumerate(targets.T):
        expected = fit_reference(X, target)
        np.testing.assert_allclose(fit.theta[index], expected.params, rtol=1e-9)
        np.testing.assert_allclose(fit.summary().std_error[index], expected.bse, rtol=1e-9)
        np.testing.assert_allclose(fit.compute_row_weights(X, targets)[:, index], expected.weights)


def test_polynomials_sparse_and_redundant_columns():
    expected = fit_reference(X[:, :1] ** [1, 2, 3], y)
    assert_matches(gramfit.fit(X[:, 0], y, degree=3, loss="huber"), expected)
    expected = fit_reference(X, y)
    assert_matches(gramfit.fit(scipy.sparse.csr_array(X), y, loss="huber"), expected)
    for redundant, shares in (("share", [0.5, 0.5]), ("drop", [1, 0])):
        with warnings.catch_warnings(record=True, action="always") as caught:
            fit = gramfit.fit(X[:, [0, 1, 2, 2]], y, loss="huber", redundant=redundant)
        assert len(caught) <= 1
        np.testing.assert_allclose(fit.coef[2:], expected.params[3] * np.array(shares), rtol=1e-9)


def test_a_column_of_many_levels():
    values, target, _ = make_rows(2700, 1)
    frame = pd.DataFrame({"x": values[:, 0], "g": pd.Categorical(np.arange(2700) % 300)})
    fit = gramfit.fit(frame, target, loss="huber")
    residuals = target - fit.predict(frame)
    scores = pd.Series(residuals * fit.compute_row_weights(frame, target))
    assert fit.solution.elimination is not None
    assert fit.scale == pytest.approx(np.median(np.abs(residuals)) / 0.6744897501960817)
    assert max(scores.groupby(frame.g).sum().abs().max(), abs(scores @ frame.x)) < 1e-7
    assert np.isfinite(fit.summary().std_error).all()


@pytest.mark.parametrize("kind", ["memory", "batches", "parquet", "dask"])
def test_formulas_on_each_source(kind, tmp_path):
    formula, keywords = "y ~ a*b + g", {"weights": "w", "loss": "huber"}
    frame = FRAME.sort_values("g")
    if kind == "batches":
        batches = [frame[:60], frame[:0], frame[:5].assign(w=0.0), frame[60:]]
        fit = gramfit.fit_batches(batches, target=formula, **keywords)
    elif kind == "parquet":
        frame.to_parquet(tmp_path / "rows.parquet", row_group_size=70, index=False)
        dataset = pytest.importorskip("pyarrow.dataset").dataset(tmp_path / "rows.parquet")
        fit = gramfit.fit(dataset, formula, **keywords)
    elif kind == "dask":
        collection = pytest.importorskip("dask.dataframe").from_pandas(frame, npartitions=2)
        fit = gramfit.fit(collection, formula, **keywords)
    else:
        fit = gramfit.fit(frame, formula, **keywords)
    dummies = pd.get_dummies(FRAME.g, drop_first=True, dtype=float)
    expected = fit_reference(np.column_stack([X[:, :2], dummies, X[:, 0] * X[:, 1]]), y, WEIGHTS)
    assert_matches(fit, expected)
    np.testing.assert_allclose(fit.compute_row_weights(FRAME), expected.weights)


class ListSource:
    def __init__(self, batches):
        self.batches = batches

    def reduce_batches(self, map_batch, combine):
        return combine(*map(map_batch, self.batches))


@pytest.mark.parametrize("guess", [None, 0.0, 0.67, 1e9])
@pytest.mark.parametrize("count", [1000, 1001])
def test_the_median_is_exact_in_bounded_memory(guess, count, monkeypatch):
    monkeypatch.setattr(median, "MAX_KEPT_KEYS", 8)
    normal = np.abs(np.random.default_rng(0).normal(size=count))
    for values in normal, np.rint(normal), 1 + 1e-14 * normal, 1e300 * (np.arange(count) % 2):
        source = ListSource([values[:300], values[300:]])
        actual = median.compute_source_median(source, np.copy, count, guess)
        assert actual == pytest.approx(np.median(values), rel=3e-16, abs=0)


def test_a_one_pass_source_is_refused():
    with pytest.raises(ValueError, match="Huber loss reads the rows many times"):
        gramfit.fit_batches(iter([(X, y)]), loss="huber")


def test_save_load_and_pickle(tmp_path):
    fit = gramfit.fit_batches([(X, y)], loss=gramfit.Huber(2))
    fit.save(path := tmp_path / "fit.json")
    for copy in gramfit.load(path), pickle.loads(pickle.dumps(fit)):
        assert (copy.options, copy.scale, copy.cost) == (fit.options, fit.scale, fit.cost)
        assert str(copy.summary()) == str(fit.summary())
        assert (copy.compute_row_weights(X, y) == fit.compute_row_weights(X, y)).all()
    with pytest.raises(ValueError, match="Huber"):
        gramfit.Moments.load(path)


@pytest.mark.parametrize(
    "keywords",
    [
        {"ridge": 1.0},
        {"lasso": 1.0},
        {"positive": True},
        {"cov": "HC1"},
        {"cov": gramfit.NeweyWest(2)},
        {"clusters": "g"},
        {"solver": "gd"},
        {"solver": "cg"},
        {"y": "y ~ a | g"},
        {"y": "y ~ [a ~ b]"},
    ],
    ids=str,
)
def test_unsupported_options_are_refused(keywords):
    with pytest.raises(ValueError, match="Huber loss cannot be combined"):
        gramfit.fit(FRAME, **{"y": "y ~ a", **keywords}, loss="huber")


def test_least_squares_results_are_refused():
    fit = gramfit.fit(X, y, loss="huber")
    for call in (
        fit.compute_anova,
        lambda: fit.compute_diagnostics(X, y),
        lambda: fit.interval(X),
        lambda: gramfit.plot.contour(fit),
        lambda: gramfit.plot.qq(fit, X, y),
        lambda: gramfit.plot.line(fit, X, y, kind="prediction"),
    ):
        with pytest.raises(ValueError, match="Huber loss cannot be combined"):
            call()
    lower, upper = fit.interval(np.zeros((1, 3)), kind="confidence")
    np.testing.assert_allclose(
        [lower[0], upper[0]], [fit.summary().lower[0], fit.summary().upper[0]]
    )
    with pytest.raises(ValueError, match="does not reweight"):
        gramfit.fit(X, y).compute_row_weights(X, y)


def test_invalid_losses_are_refused():
    with pytest.raises(ValueError, match="loss must be"):
        gramfit.fit(X, y, loss="absolute")
    for threshold in 0, -1, np.inf, np.nan, "1", True:
        with pytest.raises((ValueError, TypeError), match="threshold must be"):
            gramfit.Huber(threshold)


def test_the_iteration_limit_warns(monkeypatch):
    monkeypatch.setattr(iteration, "MAX_ITERATIONS", 2)
    with pytest.warns(gramfit.ConvergenceWarning, match="Huber"):
        fit = gramfit.fit(X, y, loss="huber")
    assert not fit.converged
    assert fit.summary().cov is None


@pytest.mark.parametrize("seed", [23, 27])
def test_scale_that_tends_to_zero_slowly(seed):
    # With one degree of freedom, plain reweighting shrinks these scales by 0.3% per step.
    rng = np.random.default_rng(seed)
    shape = rng.integers(5, 25), rng.integers(1, 4)
    X = rng.integers(0, 3, shape).astype(float)
    noise = rng.standard_t(1, len(X))
    y = X.sum(axis=1) + (noise.round() if seed == 27 else noise)
    fit = gramfit.fit(X, y, loss="huber")
    assert fit.converged
    assert fit.scale == 0
    assert np.count_nonzero(np.abs(y - fit.predict(X)) < 1e-10) == len(y) - 1
