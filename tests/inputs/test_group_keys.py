"""Keys that a dtype conversion could merge or change."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import gramfit


@pytest.mark.parametrize(
    "keys",
    [
        [2**63 + 1, 2**63 + 2, 5] * 4,
        [2**53 + 1, 2**53, 0.5] * 4,
        pl.Series([2**100, 2**100 + 1, 3] * 4, dtype=pl.Int128),
        pl.Series("^a.*$", ["a", "b", "c"] * 4),
    ],
)
def test_nearly_equal_keys_stay_distinct(keys):
    x = np.arange(12.0)
    fits = gramfit.fit_groups(x, x**2, keys)
    assert fits.keys.tolist() == sorted(set(keys))
    assert gramfit.fit(x, x**2, clusters=keys).summary().n_clusters == 3


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_keys_keep_their_time_zone_in_frames(library):
    days = pd.date_range("2020-01-01", periods=2, tz="Europe/Paris")
    frame = pd.DataFrame({"day": days.repeat(5), "x": np.arange(10.0), "y": np.arange(10.0) ** 2})
    for table in (frame, pl.from_pandas(frame)):
        fits = gramfit.fit_groups(table, "y", "day")
        result = fits.to_frame(library)
        result = result if library == "pandas" else result.to_pandas()
        assert list(map(str, result["day"])) == list(map(str, days))
        assert "day (UTC)" in repr(fits)
