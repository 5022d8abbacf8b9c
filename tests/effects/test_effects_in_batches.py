"""Absorbed effects on batches, Parquet and Dask."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import gramfit
from exact_effects import assert_matches_exact, solve_with_dummies
from gramfit.sources import buffer
from peak_memory import measure_peak_memory

EFFECTS = ["worker", "firm"]


@pytest.fixture(scope="module")
def frame():
    """Levels first occur in late batches, and some rows are singletons."""
    rng, k = np.random.default_rng(0), np.arange(80)
    worker, firm = np.sort(rng.integers(30, size=80)), rng.integers(8, size=80)
    x = rng.integers(-20, 20, 80) / 8 + firm
    return pd.DataFrame(
        {
            "x": x,
            "kind": np.where(k < 30, "b", np.array(list("abc"))[k % 3]),
            "y": x + worker + rng.integers(-20, 20, 80) / 8,
            "w": rng.integers(1, 9, 80) / 3,
            "worker": worker,
            "firm": [f"f{code}" for code in firm],
        }
    )


def solve_frame(frame, clusters=None):
    columns = np.c_[frame.x, frame.kind == "b", frame.kind == "c"]
    effects = [frame.worker.to_numpy(), pd.factorize(frame.firm)[0]]
    labels = clusters and frame[clusters].to_numpy()
    return solve_with_dummies(columns, frame.y.to_numpy(), effects, frame.w.to_numpy(), labels)


def split_frame(frame, size=17):
    return [frame[start : start + size] for start in range(0, len(frame), size)]


@pytest.fixture(params=[True, False], ids=["buffered", "unbuffered"])
def buffering(request, monkeypatch):
    if not request.param:
        monkeypatch.setattr(buffer, "_MIN_BATCH_ROWS", 0)
        monkeypatch.setattr(buffer, "_MIN_BATCH_VALUES", 0)


@pytest.mark.usefixtures("buffering")
@pytest.mark.parametrize("scale", [0, 1e7])
def test_one_pass_is_enough_for_classical_errors(frame, backend, scale):
    frame = frame.assign(x=frame.x + scale * (10 + np.sin(frame.worker)))
    options = {"absorb": EFFECTS, "weights": "w", "backend": backend}
    fit = gramfit.fit_batches(iter(split_frame(frame)), target="y", **options)
    assert_matches_exact(fit, solve_frame(frame))
    summary, in_memory = fit.summary(), gramfit.fit(frame, "y", **options)
    assert summary.n_singletons == in_memory.summary().n_singletons > 0
    assert_allclose(summary.log_likelihood, in_memory.summary().log_likelihood, rtol=1e-10)
    for name, values in in_memory.fixed_effects.items():
        assert fit.fixed_effects[name] == pytest.approx(values, rel=1e-8)


@pytest.mark.usefixtures("buffering")
@pytest.mark.parametrize("cov", ["HC1", "cluster"])
def test_robust_errors_take_a_second_pass(frame, backend, cov):
    options = {"target": "y", "absorb": EFFECTS, "weights": "w", "backend": backend}
    options |= {"clusters": "worker"} if cov == "cluster" else {"cov": cov}
    fit = gramfit.fit_batches(split_frame(frame), **options)
    assert_matches_exact(fit, solve_frame(frame, "worker"), cov)
    with pytest.raises(ValueError, match=r"(?i)second pass|twice|again"):
        gramfit.fit_batches(iter(split_frame(frame)), **options)


@pytest.mark.usefixtures("buffering")
def test_inactive_rows_add_no_level(frame):
    frame = frame.assign(w=frame.w * (frame.index >= 20), firm=frame.firm.where(frame.index != 79))
    options = {"target": "y", "absorb": EFFECTS, "weights": "w", "missing": "drop", "cov": "HC1"}
    fit = gramfit.fit_batches(split_frame(frame), **options)
    assert_matches_exact(fit, solve_frame(frame[20:79]), "HC1")
    assert set(fit.fixed_effects["worker"]) == set(frame.worker[20:79])
    assert fit.n_dropped == 1


def test_a_second_pass_resolves_residuals_that_the_moments_lose(frame):
    frame = frame.assign(y=frame.x + 1e6 * np.sin(frame.worker) + 1e-7 * frame.y)
    fit = gramfit.fit_batches(split_frame(frame), target="y", absorb=EFFECTS, weights="w")
    assert_matches_exact(fit, solve_frame(frame))


def test_one_pass_finds_an_absorbed_regressor(frame):
    batches = iter(split_frame(frame.assign(birth=1950 + frame.worker / 7)))
    with pytest.warns(gramfit.RankWarning, match="'birth' is redundant: the effects absorb it"):
        fit = gramfit.fit_batches(batches, target="y", absorb=EFFECTS, weights="w")
    assert_allclose(fit.coef, [*solve_frame(frame).coef, 0], rtol=1e-10)


@pytest.mark.usefixtures("buffering")
def test_combined_effects_without_a_regressor(frame):
    frame, absorb = frame[["y", "kind", "firm"]], [("kind", "firm")]
    fit = gramfit.fit_batches(iter(split_frame(frame)), target="y", absorb=absorb)
    means = frame.groupby(["kind", "firm"]).y.mean().to_dict()
    assert fit.fixed_effects == {"kind:firm": pytest.approx(means)}


def test_parquet_and_dask(frame, tmp_path):
    frame.to_parquet(tmp_path / "panel.parquet")
    expected, partitions = solve_frame(frame, "worker"), dd.from_pandas(frame, npartitions=4)
    for source in (pl.scan_parquet(tmp_path / "panel.parquet"), partitions):
        fit = gramfit.fit(source, "y", absorb=EFFECTS, weights="w", clusters="worker")
        assert_matches_exact(fit, expected, "cluster")
    assert_allclose(fit.predict(partitions).compute(), expected.fitted, atol=1e-9)


def test_dask_arrays_of_labels(frame):
    x, y, worker = (frame[name].to_numpy() for name in ("x", "y", "worker"))
    fit = gramfit.fit(da.from_array(x[:, None], 30), y, absorb=[da.from_array(worker, 30)])
    assert_matches_exact(fit, solve_with_dummies(x, y, [worker]))


def test_memory_grows_with_the_levels_and_not_with_the_rows():
    def generate_batches():
        rng = np.random.default_rng(0)
        for _ in range(60):
            columns = {name: rng.normal(size=10_000) for name in "yabcdefg"}
            yield pl.DataFrame(columns | {name: rng.integers(40, size=10_000) for name in EFFECTS})

    def fit_stream():
        return gramfit.fit_batches(generate_batches(), target="y", absorb=EFFECTS)

    assert fit_stream().n_rows == 600_000
    with measure_peak_memory() as memory:
        fit_stream()
    assert memory.peak_bytes < 600_000 * 8 * 8 / 4
