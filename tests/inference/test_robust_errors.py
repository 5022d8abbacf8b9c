from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats

import gramfit
from exact_inference import compute_standard_errors


def make_sample(n=40):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(n, 2))
    return X, X @ [1, 2] + rng.normal(size=n)


@pytest.mark.parametrize("cov", ["HC2", "HC3"])
@pytest.mark.parametrize("n", [40, 9000])
def test_unit_leverage_row_affects_only_its_coefficient(backend, cov, n):
    X, y = make_sample(n)
    with_indicator = np.column_stack([X, np.arange(n) == 0])
    summary = gramfit.fit(with_indicator, y, cov=cov, backend=backend).summary()
    without = gramfit.fit(X[1:], y[1:], cov=cov, backend=backend).summary()
    assert_allclose(summary.std_error, [*without.std_error, np.nan], rtol=1e-8)
    assert np.isnan(summary.f_statistic)
    assert "'x2'" in summary.notes[0]


@pytest.mark.parametrize("outlier", [1e4, 1e7, 1e10])
def test_hc3_is_accurate_with_an_extreme_outlier(backend, outlier):
    rng = np.random.default_rng(0)
    x, y = rng.integers(-3, 4, (2, 2000)) * 1.0
    x[5] = outlier
    summary = gramfit.fit(x, y, cov="HC3", backend=backend).summary()
    assert_allclose(summary.std_error, compute_standard_errors(x, y, cov="HC3"), rtol=1e-8)


def test_a_mean_of_one_cluster_has_no_robust_error(backend):
    _, y = make_sample()
    clusters = np.arange(40) % 4
    summary = gramfit.fit(np.eye(4)[clusters, 1:], y, clusters=clusters, backend=backend).summary()
    assert np.isnan([*summary.std_error, summary.f_statistic]).all()


def test_too_few_clusters_give_errors_but_no_f_test(backend):
    X, y = make_sample()
    clusters = np.arange(40) % 2
    summary = gramfit.fit(X, y, clusters=clusters, backend=backend).summary()
    assert_allclose(summary.std_error, compute_standard_errors(X, y, clusters=clusters), rtol=1e-8)
    assert np.isnan(summary.f_statistic)
    assert "only 2 clusters" in str(summary)


def test_one_cluster_for_each_row_is_hc1(backend):
    X, y = make_sample(100_000)
    single = gramfit.fit(X, y, clusters=np.arange(len(y))[::-1], backend=backend).summary()
    hc1 = gramfit.fit(X, y, cov="HC1", backend=backend).summary()
    assert_allclose(single.std_error, hc1.std_error, rtol=1e-9)


def test_clusters_may_name_a_text_column(backend):
    X, y = make_sample()
    firms = np.array(list("abcdefgh"))[np.arange(40) % 8]
    frame = pd.DataFrame({"a": X[:, 0], "firm": firms, "b": X[:, 1], "y": y})
    summary = gramfit.fit(frame, "y", clusters="firm", backend=backend).summary()
    assert_allclose(summary.std_error, compute_standard_errors(X, y, clusters=firms), rtol=1e-8)


def test_unusable_clusters_are_refused(backend):
    X, y = make_sample()
    half = np.arange(40) < 20
    with pytest.raises(ValueError, match="single cluster"):
        gramfit.fit(X, y, clusters=half, weights=half, backend=backend)
    with pytest.raises(ValueError, match="cannot be combined with clusters"):
        gramfit.fit(X, y, clusters=half, cov="HC3", backend=backend)


@pytest.mark.parametrize("clustered", [False, True])
def test_sums_of_batches_add(backend, clustered):
    X, y = make_sample()
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "y": y})
    options = {"clusters": "firm"} if clustered else {"cov": "HC3"}
    if clustered:
        frame["firm"] = np.arange(40) * 7 % 9
    batches = [frame[start:stop] for start, stop in pairwise([0, 13, 14, 14, 17, 40])]
    summary = gramfit.fit_batches(batches, target="y", backend=backend, **options).summary()
    expected = gramfit.fit(frame, "y", backend=backend, **options).summary()
    assert summary.n_clusters == expected.n_clusters
    assert_allclose(summary.std_error, expected.std_error, rtol=1e-10)


def assert_exact_errors(X, y, backend, **options):
    """Compare with rational arithmetic, in several column orders. An exact 0 is reported as NaN."""
    expected = compute_standard_errors(X, y, **options)
    expected[expected == 0] = np.nan
    rng = np.random.default_rng(0)
    for order in (np.arange(X.shape[1]), *(rng.permutation(X.shape[1]) for _ in range(11))):
        summary = gramfit.fit(X[:, order], y, backend=backend, **options).summary()
        assert_allclose(summary.std_error, expected[[0, *(1 + order)]], rtol=1e-9)


@pytest.mark.parametrize("seed", range(3))
def test_two_way_panel_with_singular_cluster_scores(backend, seed):
    rng = np.random.default_rng(seed)
    firm, year = np.divmod(np.arange(96), 8)
    is_treated = (firm % 2 == 0) & (year > 3)
    X = np.column_stack([is_treated, np.eye(12)[firm, 1:], np.eye(8)[year, 1:]])
    y = rng.normal(size=96) + firm / 3 + is_treated
    assert_exact_errors(X, y, backend, clusters=firm)


@pytest.mark.parametrize("cluster_count", [2, 3, 6])
def test_fewer_clusters_than_terms(backend, cluster_count):
    rng = np.random.default_rng(cluster_count)
    X, y = rng.integers(-9, 10, (48, 9)) * 1.0, rng.normal(size=48)
    clusters, weights = np.arange(48) % cluster_count, 1 + np.arange(48) % 5
    assert_exact_errors(X, y, backend, clusters=clusters, weights=weights)


@pytest.mark.parametrize("cov", ["HC0", "HC1"])
def test_singular_scores_from_rows_with_zero_residual(backend, cov):
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.integers(-9, 10, (20, 2)), np.eye(20, 8) + np.eye(20, 8, -1)])
    assert_exact_errors(np.column_stack([X, np.eye(20, 1)]), rng.normal(size=20), backend, cov=cov)


def test_grunfeld_two_way_errors_are_independent_of_column_order(backend):
    data = sm.datasets.grunfeld.load_pandas().data
    dummies = pd.get_dummies(data[["firm", "year"]].astype(str), drop_first=True, dtype=float)
    X, firms = np.column_stack([data.value, data.capital, dummies]), data.firm.factorize()[0]
    model = sm.OLS(data.invest.to_numpy(), sm.add_constant(X))
    expected = model.fit(cov_type="cluster", cov_kwds={"groups": firms}).bse[1:]
    for seed in range(8):
        order = np.random.default_rng(seed).permutation(X.shape[1])
        summary = gramfit.fit(X[:, order], data.invest, clusters=firms, backend=backend).summary()
        assert_allclose(summary.std_error[1:], expected[order], rtol=1e-7)


@pytest.mark.parametrize(
    ("options", "df"),
    [({"clusters": np.arange(40) % 7}, 6), *[({"cov": f"HC{i}"}, 38) for i in range(4)]],
)
def test_p_values_and_limits_use_student_t(options, df, tmp_path):
    X, y = make_sample()
    original = gramfit.fit(X[:, 0], y, **options)
    original.save(tmp_path / "fit.json")
    for fit in (original, gramfit.load(tmp_path / "fit.json")):
        summary = fit.summary(0.9)
        assert_allclose(summary.p_value, 2 * stats.t.sf(np.abs(summary.t), df))
        assert_allclose(summary.f_p_value, summary.p_value[1])
        assert_allclose(summary.upper - summary.estimate, stats.t.ppf(0.95, df) * summary.std_error)
        limits = np.ravel(fit.interval([0.0], 0.9, "confidence"))
        assert_allclose(limits, [summary.lower[0], summary.upper[0]])


def test_result_is_bitwise_independent_of_thread_count(backend):
    X, y = make_sample(200_000)
    one, two = (gramfit.fit(X, y, cov="HC3", threads=n, backend=backend) for n in (1, 2))
    assert (one.summary().std_error == two.summary().std_error).all()
