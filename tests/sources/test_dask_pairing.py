"""Separate Dask inputs keep their rows paired, or the call is refused."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray
from numpy.testing import assert_allclose

import gramfit

ROW_COUNT = 2000


def make_frame():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(ROW_COUNT, 6)), columns=list("abcdew"))
    return frame.assign(y=1 + 2 * frame.a, w=frame.w.abs(), key=rng.integers(0, 99, ROW_COUNT))


def merge_lazily(key_count=99):
    keys = dd.from_pandas(pd.DataFrame({"key": range(key_count)}), npartitions=4)
    return dd.from_pandas(make_frame(), npartitions=4).merge(keys, on="key")


@pytest.mark.parametrize(
    "select_inputs",
    [
        lambda merged: (merged[["a", "y", "w"]], "y", "w"),
        lambda merged: (merged[["a"]], merged.y, merged.w),
        lambda merged: (lambda array: (array[:, :1], array[:, 1], None))(merged[["a", "y"]].values),
        lambda merged: (lambda fixed: (fixed[["a"]], fixed.y.compute().values, None))(
            merged.persist()
        ),
    ],
)
def test_inputs_from_one_shuffle_are_paired(select_inputs):
    X, y, weights = select_inputs(merge_lazily())
    assert_allclose(gramfit.fit(X, y, weights=weights).theta, [1, 2])


@pytest.mark.parametrize(
    "select_inputs",
    [
        lambda merged: (merged[["a"]], merged.y.compute().values),
        lambda merged: (merged[["a"]].values, merged.y.values),
        lambda merged: (merged[["a"]], merged.y.values),
        lambda merged: (merged[["a"]], merge_lazily(100).y),
    ],
)
def test_inputs_from_different_runs_of_a_shuffle_are_refused(select_inputs):
    with pytest.raises(ValueError, match="row order undefined"):
        gramfit.fit(*select_inputs(merge_lazily()))


def test_parquet_partitions_that_dask_would_fuse(tmp_path):
    frame = make_frame()
    dd.from_pandas(frame, npartitions=8).to_parquet(tmp_path)
    X, target = dd.read_parquet(tmp_path, columns=["a", "b", "c"]), dd.read_parquet(tmp_path).y
    for y in (frame.y.to_numpy(), frame.y, target, target.values, dd.from_pandas(frame.y, 8)):
        assert_allclose(gramfit.fit(X, y).theta, [1, 2, 0, 0], atol=1e-12)
    assert dask.config.get("optimization.tune.active", True)


def test_xarray_in_memory_and_chunked():
    frame = make_frame()
    X, y = xarray.DataArray(frame[["a"]].to_numpy()), xarray.DataArray(frame.y.to_numpy())
    for inputs in [(X, y), (X.chunk(500), y), (X.chunk(500), y.chunk(300))]:
        fit = gramfit.fit(*inputs)
        assert_allclose(fit.theta, [1, 2])
        assert_allclose(fit.predict(inputs[0]), frame.y)
