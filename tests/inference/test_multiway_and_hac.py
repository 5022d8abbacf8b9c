import datetime
import gc
import weakref

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow.dataset
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats

import gramfit
from exact_sandwich import ExactModel, clip_eigenvalues, compute_errors
from gramfit import DriscollKraay, NeweyWest
from gramfit.inference.covariance import hac

STEPS = np.array([0, 1, 2, 5, 6, 7])
SERIES = np.array([1.0, 2, 3, 5, 6, 7])


def fit_mean(y, **options):
    return gramfit.fit(np.ones(len(y)), y, intercept=False, **options).summary()


def make_panel(rng, unit_count, time_count, fraction=0.8):
    unit, time = np.divmod(np.arange(unit_count * time_count), time_count)
    frame = pd.DataFrame({"unit": unit, "time": time})[rng.random(len(unit)) < fraction]
    a, b, noise = rng.normal(size=(3, len(frame))) + np.sin(frame.time.values + frame.unit.values)
    return frame.assign(a=a, b=b, y=a - b + noise, w=rng.uniform(1, 3, len(a)))


def make_exact_model(frame, weights=None):
    return ExactModel(np.column_stack([np.ones(len(frame)), frame.a, frame.b]), frame.y, weights)


def test_indefinite_two_way_covariance_is_repaired(backend):
    k = np.arange(9)
    fit = gramfit.fit(k**2 % 7, k**3 % 11, clusters=[k // 3, k % 3], backend=backend)
    model = ExactModel(np.column_stack([k**0, k**2 % 7]), k**3 % 11)
    exact, summary = model.compute_clustered(k // 3, k % 3), fit.summary()
    eigenvalues = np.linalg.eigvalsh(exact.astype(float)) / (3 / 2 * 8 / 7)
    assert eigenvalues[0] == pytest.approx(-0.0722, abs=5e-5)
    assert_allclose(fit.covariance, clip_eigenvalues(exact).astype(float), rtol=1e-10)
    assert summary.f_statistic == pytest.approx(summary.t[1] ** 2)
    assert any("negative eigenvalues" in note for note in summary.notes)
    assert summary.cluster_counts == (3, 3)
    assert "robust to 3 and 3 clusters" in repr(summary)


@pytest.mark.parametrize("seed", range(16))
def test_multiway_errors_are_exact_in_any_units(seed, backend):
    rng, n = np.random.default_rng(seed), 24
    X = rng.normal(size=(n, 3))
    y = X.sum(axis=1) + rng.normal(size=n)
    X = (X + 10.0 ** rng.integers(7, size=3)) * 10.0 ** rng.integers(-9, 9, 3)
    labels = [rng.integers(count, size=n) for count in (4, 6, 9)[: 2 + seed % 2]]
    if seed % 4 == 0:
        labels = list(np.divmod(rng.permutation(30)[:n], 5))
    weights, intercept = rng.uniform(1, 2, n), seed % 3 > 0
    design = np.column_stack([np.ones(n), X]) if intercept else X
    model = ExactModel(design, y, weights)
    expected = compute_errors(clip_eigenvalues(model.compute_clustered(*labels)))
    fit = gramfit.fit(X, y, weights=weights, clusters=labels, intercept=intercept, backend=backend)
    # The repair can remove nearly all of a variance. Below 1e-10 of the classical error it is NaN.
    classical = compute_errors(model.compute_classical())
    expected[expected < 1e-10 * classical] = np.nan
    assert_allclose(fit.summary().std_error / classical, expected / classical, 1e-8, 1e-14)


def test_nested_dimensions_equal_the_coarser_one():
    rng = np.random.default_rng(0)
    X, y, firm = rng.normal(size=(120, 5)), rng.normal(size=120), np.arange(120) // 4
    both = gramfit.fit(X, y, clusters=[firm, firm // 10]).summary()
    coarser = gramfit.fit(X, y, clusters=firm // 10).summary()
    assert_allclose(both.std_error, coarser.std_error, rtol=1e-10)
    assert both.notes == coarser.notes


def test_every_spelling_of_several_clusters():
    frame = make_panel(np.random.default_rng(0), 12, 9)
    exact = make_exact_model(frame).compute_clustered(*frame.values.T[:2])
    expected = compute_errors(clip_eigenvalues(exact))
    labels, numeric = frame[["unit", "time"]], frame[["a", "b", "y"]]
    for clusters in (labels, labels.values, labels.values.T.tolist(), (frame.unit, frame.time)):
        assert_allclose(gramfit.fit(numeric, "y", clusters=clusters).summary().std_error, expected)
    for clusters in (["unit", "time"], ("unit", "time")):
        summary = gramfit.fit(frame.drop(columns="w"), "y", clusters=clusters).summary()
        assert_allclose(summary.std_error, expected)
    assert gramfit.fit(frame, "y ~ a", clusters=["unit", frame.time]).summary().n_clusters == 9
    assert gramfit.fit(frame, "y ~ a", clusters=["unit"]).summary().cluster_counts == (12,)
    assert gramfit.fit(numeric[:4], "y ~ a", clusters=list("abab")).summary().n_clusters == 2


@pytest.mark.parametrize(
    ("time", "step"),
    [
        (STEPS, "1"),
        ((STEPS + 8).astype(str), "1"),
        (1990 + 5 * STEPS, "5"),
        (STEPS.astype(np.uint64) + 2**63, "1"),
        ((STEPS - 3) * 2**61 - 2**60, f"{2**61:,}"),
        (2000 + STEPS / 4, "0.25"),
        ([20203, 20204, 20211, 20214, 20221, 20222], "3 months"),
        ([202011, 202012, 202101, 202104, 202105, 202106], "1 month"),
        ([202011.0, 202012.0, 202101.0, 202104.0, 202105.0, 202106.0], "1 month"),
        ([20201130, 20201231, 20210129, 20210430, 20210528, 20210630], "1 month"),
        (["20200227", "20200228", "20200229", "20200303", "20200304", "20200305"], "1 day"),
        (202011 + STEPS, "1"),
        (20210227 + STEPS, "1"),
        (np.round(2000 + STEPS / 12, 2), "0.0825"),
        (np.datetime64("2020-01-01") + STEPS.astype("m8[D]"), "1 day"),
        (np.datetime64("2020-01") + STEPS.astype("m8[M]"), "1 month"),
        ([datetime.date(2020 + step, 1, 1) for step in STEPS], "12 months"),
        ([f"2020-0{1 + step}" for step in STEPS], "1 month"),
        (pd.date_range("2020-01-01", periods=8, freq="BME")[STEPS], "1 month"),
        (pd.date_range("2020-01-01", periods=8, freq="QE")[STEPS], "3 months"),
        (pd.date_range("2020-01-01", periods=8, freq="W")[STEPS], "7 days"),
        (pd.date_range("2020-03-28", periods=8, tz="Europe/London")[STEPS], "1 day"),
        (pd.date_range("2020-01-01", periods=8, freq="MS", tz="Europe/London")[STEPS], "1 month"),
        (pd.date_range("2020-01-01", periods=8, freq="15min")[STEPS], "15 minutes"),
        (pd.Series(pd.period_range("2020Q1", periods=8, freq="Q")[STEPS]), "1"),
        (pd.to_timedelta(STEPS, "h"), "1 hour"),
        (pl.Series([datetime.date(2020, 1 + step, 15) for step in STEPS]), "1 month"),
    ],
)
def test_lags_count_time_steps(time, step):
    summary = fit_mean(SERIES, cov=NeweyWest(1, time))
    assert summary.std_error[0] ** 2 == pytest.approx(11 / 9 * 6 / 5, rel=1e-13)
    assert summary.p_value[0] == pytest.approx(2 * stats.t.sf(summary.t[0], 5))
    assert f"1 lag, in steps of {step}. The times have 1 gap " in summary.notes[-1]


def test_rows_are_times_by_default_and_dropped_rows_are_gaps():
    assert fit_mean(SERIES, cov=NeweyWest(1)).std_error[0] ** 2 == pytest.approx(43 / 36 * 6 / 5)
    summary = fit_mean(np.insert(SERIES, 3, [np.nan] * 2), cov=NeweyWest(), missing="drop")
    assert summary.std_error[0] ** 2 == pytest.approx(11 / 9 * 6 / 5)
    assert (summary.cov, summary.lags) == ("Newey-West", 1)


@pytest.mark.parametrize("seed", range(8))
def test_hac_errors_are_exact(seed, backend):
    rng, lags = np.random.default_rng(seed), (0, 1, 2, 3, 5, 8, 40, 10**6)[seed]
    frame = make_panel(rng, 4, 9).query("time != 4")
    frame = frame.assign(a=frame.a + 10.0**seed, b=frame.a + frame.b / 10.0**seed)
    frame = frame.sample(frac=1, random_state=seed) if seed % 2 else frame
    model, time = make_exact_model(frame, frame.w), frame.time.values
    for cov, unit in (
        (NeweyWest(lags, "time", "unit"), frame.unit.values),
        (DriscollKraay("time", lags), None),
    ):
        fit = gramfit.fit(frame, "y ~ a + b", weights="w", cov=cov, backend=backend)
        expected = compute_errors(model.compute_bartlett(lags, time, unit))
        assert_allclose(fit.summary().std_error, expected, rtol=1e-8)


@pytest.mark.parametrize(("lags", "fraction"), [(0, 1), (3, 1), (6, 0.9), (12, 0.2)])
def test_windows_span_blocks_and_batches(lags, fraction):
    rng, n = np.random.default_rng(0), 30_000
    X, y = rng.normal(size=(n, 39)), rng.normal(size=(n, 2)).cumsum(axis=0)
    weights = (rng.random(n) < fraction) * 1.0
    design = np.column_stack([np.ones(n), X]) * weights[:, None]
    influence = design @ np.linalg.inv(design.T @ design)
    scores = influence * (y[:, 1] - design @ (y[:, 1] @ influence))[:, None]
    variance = (scores**2).sum(axis=0)
    for lag in range(1, lags + 1):
        variance += 2 * (1 - lag / (lags + 1)) * (scores[lag:] * scores[:-lag]).sum(axis=0)
    expected = np.sqrt(variance * weights.sum() / (weights.sum() - 40))
    cuts = [1, 3, 4, 300, 20_000, 20_002, 25_000]
    batches = list(zip(*(np.split(values, cuts) for values in (X, y, weights)), strict=True))
    backward = NeweyWest(lags, np.arange(n)[::-1])
    fits = [
        gramfit.fit_batches(batches, cov=NeweyWest(lags)),
        gramfit.fit(X, y, weights=weights, cov=NeweyWest(lags, np.arange(n))),
        *(gramfit.fit(X, y, weights=weights, cov=backward, threads=count) for count in (1, 2)),
    ]
    for fit in fits:
        assert_allclose(fit.summary().std_error[1], expected, rtol=1e-9)
    assert_array_equal(fits[-1].robust_covariance.root, fits[-2].robust_covariance.root)


@pytest.mark.parametrize(
    "options",
    [
        {"clusters": ["name", "date"]},
        {"cov": NeweyWest(2, "date", "name")},
        {"cov": NeweyWest(2)},
        {"cov": DriscollKraay("date")},
    ],
)
def test_every_source_gives_the_same_errors(options, tmp_path):
    frame = make_panel(np.random.default_rng(1), 40, 30).sample(frac=1, random_state=0)
    frame = frame.reset_index(drop=True).assign(
        name=lambda f: "u" + f.unit.astype(str),
        date=lambda f: pd.to_datetime({"year": 2000 + f.time, "month": 6, "day": 30}),
        group=lambda f: np.array(list("pqr"))[f.index % 3],
    )
    frame.loc[5:300:50, "a"] = frame.loc[400:410, "w"] = np.nan
    frame.to_parquet(path := tmp_path / "panel.parquet", row_group_size=300)
    formula, options = "y + b ~ a + group", options | {"weights": "w", "missing": "drop"}
    expected = gramfit.fit(frame, formula, **options)
    batches = [frame[start : start + 11] for start in range(0, len(frame), 11)]
    sources = pl.scan_parquet(path), pyarrow.dataset.dataset(path), dd.from_pandas(frame, 3)
    fits = [gramfit.fit(source, formula, **options) for source in sources]
    for fit in (*fits, gramfit.fit_batches(batches, target=formula, **options)):
        assert_allclose(fit.summary().std_error, expected.summary().std_error, rtol=1e-9)
    single = gramfit.fit(frame, "b ~ a + group", **options).summary()
    assert_allclose(single.std_error, expected.summary().std_error[1], rtol=1e-9)


def test_sparse_columns_and_intervals():
    frame = make_panel(np.random.default_rng(2), 6, 8)
    X, cov = frame[["a", "b"]].values, NeweyWest(2, frame.time.values, frame.unit.values)
    exact = make_exact_model(frame).compute_bartlett(2, cov.time, cov.unit).astype(float)
    lower, upper = gramfit.fit(sparse.csr_array(X), frame.y.values, cov=cov).interval(
        [[1, 2]], kind="confidence"
    )
    assert_allclose(
        (upper - lower) / 2, stats.t.isf(0.025, 7) * ([1, 1, 2] @ exact @ [1, 1, 2]) ** 0.5
    )


def test_fit_keeps_no_reference_to_the_times():
    time = STEPS.copy()
    reference, fit = weakref.ref(time), gramfit.fit(STEPS**2, SERIES, cov=NeweyWest(1, time))
    del time
    gc.collect()
    assert reference() is None and fit.summary().lags == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cov": NeweyWest(1, [0, 1, 1, 2, 3, 4])}, "2 rows at time '1'.* unit="),
        ({"cov": NeweyWest(1, [0, 1, 2, 0, 2, 2], list("aaabbb"))}, "unit 'b' has 2 rows at time"),
        ({"cov": NeweyWest(1, list("abcdef"))}, "numbers, dates or ISO 8601 text"),
        ({"cov": NeweyWest(1, [0, 1, 2, 3, 4, np.nan])}, "time has NaN .* row 5"),
        ({"cov": NeweyWest(1, [0, 1, 2, 3, 4, np.inf])}, "infinite"),
        ({"cov": NeweyWest(1, [0, 1, 2, 3, 4, 6.5])}, "not evenly spaced"),
        ({"cov": NeweyWest(2, [0, 101, 205, 299, 400, 503])}, "No two times are within lags=2"),
        ({"cov": NeweyWest(1, [0, 1])}, "6 rows, but time has 2"),
        ({"cov": DriscollKraay([3] * 6)}, "same time"),
        ({"cov": DriscollKraay(None)}, "needs time="),
        ({"cov": NeweyWest(), "clusters": STEPS}, "cannot be combined with clusters"),
        ({"cov": NeweyWest}, r"gramfit.NeweyWest\(...\)"),
        ({"clusters": [STEPS, STEPS * 0]}, r"single cluster of clusters\[1\]"),
        ({"clusters": [STEPS] * 7}, "the limit is 6"),
    ],
)
def test_invalid_labels_are_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit_mean(SERIES, **options)


def test_invalid_settings_are_refused():
    with pytest.raises(ValueError, match="lags must be"):
        NeweyWest(-1)
    with pytest.raises(TypeError, match="lags must be an integer"):
        DriscollKraay("year", 1.5)
    with pytest.raises(ValueError, match="needs time="):
        NeweyWest(unit="firm")
    with pytest.raises(ValueError, match="second pass"):
        gramfit.Moments.of(STEPS, SERIES).solve(cov=NeweyWest())


def test_batches_are_checked_together(monkeypatch):
    frame = make_panel(np.random.default_rng(0), 200, 100)
    options = {"target": "y ~ a + b", "cov": NeweyWest(1, "time", "unit")}
    with pytest.raises(ValueError, match="has 2 rows at time"):
        gramfit.fit_batches([frame, frame.assign(unit=frame.unit + 199)], **options)
    monkeypatch.setattr(hac, "MAX_STREAMED_SCORES", 1000)
    with pytest.raises(ValueError, match="limit for batches is 1,000"):
        gramfit.fit_batches([frame, frame.assign(unit=frame.unit + 200)] * 2, **options)
