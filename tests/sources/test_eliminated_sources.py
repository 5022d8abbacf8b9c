import json
from functools import partial

import numpy as np
import pandas as pd
import pytest

import gramfit

LEVEL_COUNT = 12_000


@pytest.fixture(scope="module")
def frame():
    rng, row_count = np.random.default_rng(0), 3 * LEVEL_COUNT
    levels = rng.permutation(row_count) % LEVEL_COUNT
    x = rng.normal(size=row_count)
    return pd.DataFrame(
        {
            "x": x,
            "shop": np.char.add("shop ", levels.astype(str)),
            "day": np.array(["mon", "tue", "wed"])[rng.integers(0, 3, row_count)],
            "y": 2 * x + levels % 7 + rng.normal(size=row_count),
            "w": rng.uniform(1, 2, row_count),
        }
    )


def split_frame(frame):
    return [frame[start : start + 10_000] for start in range(0, len(frame), 10_000)]


def assert_same_fit(fit, expected):
    assert fit.solution.elimination is not None
    assert fit.names == expected.names
    np.testing.assert_allclose(fit.theta, expected.theta, atol=1e-9)
    np.testing.assert_allclose(fit.summary().std_error, expected.summary().std_error, 1e-9)


@pytest.mark.parametrize("source", ["batches", "parquet", "dask"])
@pytest.mark.parametrize("options", [{}, {"cov": "HC3"}, {"clusters": "region"}, {"ridge": 1.0}])
def test_sources_give_the_fit_in_memory(source, options, frame, tmp_path):
    if "clusters" in options:
        frame = frame.assign(region=np.arange(len(frame)) % 501)
    fit, rows = partial(gramfit.fit, y="y"), split_frame(frame)
    if source == "batches":
        fit = partial(gramfit.fit_batches, target="y")
    elif source == "parquet":
        frame.to_parquet(tmp_path / "rows.parquet", row_group_size=10_000)
        rows = pytest.importorskip("pyarrow.dataset").dataset(tmp_path / "rows.parquet")
    else:
        rows = pytest.importorskip("dask.dataframe").from_pandas(frame, npartitions=3)
    expected = gramfit.fit(frame, "y", weights="w", **options)
    assert_same_fit(fit(rows, weights="w", **options), expected)


@pytest.mark.parametrize("kind", ["moments", "fit"])
def test_saved_sums_by_level_continue(kind, frame, tmp_path):
    first, path = gramfit.Moments.of(frame[:30_000], "y"), tmp_path / "saved.json"
    (first if kind == "moments" else first.solve()).save(path)
    assert path.stat().st_size < 400 * LEVEL_COUNT
    assert kind == "fit" or json.loads(path.read_bytes())["moments"]["layout"] == "levels"
    total = gramfit.Moments.load(path) + gramfit.Moments.of(frame[30_000:], "y")
    fit, expected = total.solve(), gramfit.fit(frame, "y")
    np.testing.assert_allclose(fit.predict(frame), expected.predict(frame), atol=1e-9)
    assert (fit.n_rows, fit.cost) == (len(frame), pytest.approx(expected.cost, rel=1e-10))
