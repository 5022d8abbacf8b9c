import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gramfit.inputs.labels import read_labels

DAYS = [datetime.date(2024, 1, day) for day in (1, 2, 3)]
CONTAINERS = {
    "list": list,
    "objects": lambda values: np.array(values, object),
    "pandas": pd.Series,
    "pandas objects": lambda values: pd.Series(values, dtype=object),
    "pandas nullable": lambda values: pd.Series(pd.array(values)),
    "pandas arrow": lambda values: pa.array(values).to_pandas(types_mapper=pd.ArrowDtype),
    "pandas categorical": pd.Categorical,
    "pandas index": pd.Index,
    "polars": pl.Series,
    "arrow": pa.array,
    "arrow chunks": lambda values: pa.chunked_array([values[:3], values[3:]]),
    "arrow dictionary": lambda values: pa.array(values).dictionary_encode(null_encoding="encode"),
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize(
    "keys",
    [
        [-3, 0, 7],
        [-(10**12), 5, 10**12],
        [0.25, 0.5, 9.0],
        ["B", "a", "é"],
        DAYS,
        [datetime.datetime(2024, 1, 1, hour) for hour in (1, 2, 3)],
        [Decimal(n) / 4 for n in (1, 3, 5)],
    ],
    ids=lambda keys: type(keys[0]).__name__,
)
def test_keys_are_sorted_and_nulls_have_no_code(container, keys):
    codes = [2, 0, -1, 1, 0, 2]
    values = CONTAINERS[container]([None if code < 0 else keys[code] for code in codes])
    actual_keys, actual_codes, _ = read_labels(values, "groups")
    assert actual_codes.dtype == np.int32
    assert actual_codes.tolist() == codes
    assert np.array_equal(actual_keys, np.array(keys, actual_keys.dtype))


@given(
    st.lists(st.integers(-128, 127), max_size=80),
    st.sampled_from(["i1", "u1", "i8", "u8", ">i4", "f4", "?", "U4", "M8[D]"]),
    st.booleans(),
)
def test_arrays_agree_with_numpy(values, dtype, in_order):
    values = np.array(values, np.int64).astype(dtype)
    values = np.sort(values) if in_order else values
    keys, codes, _ = read_labels(values, "groups")
    assert np.array_equal(keys, np.unique(values))
    assert np.array_equal(keys[codes], values)


def test_large_integers_beside_nulls_stay_distinct():
    values = [2**60 + 1, None, 2**60]
    for series in (pl.Series(values), pa.array(values), pd.array(values, "Int64")):
        keys, codes, _ = read_labels(series, "groups")
        assert (keys.tolist(), codes.tolist()) == ([2**60, 2**60 + 1], [1, -1, 0])


def test_unused_categories_are_no_keys():
    for series in (
        pd.Categorical(["z", "a"], ["z", "m", "a"]),
        pl.Series(["z", "a"], dtype=pl.Enum(["z", "m", "a"])),
    ):
        keys, codes, _ = read_labels(series, "groups")
        assert (keys.tolist(), codes.tolist()) == (["a", "z"], [1, 0])


def test_masks_and_nan_among_text_are_nulls():
    assert read_labels(np.ma.masked_equal([4, -9, 2], -9), "g").codes.tolist() == [1, -1, 0]
    assert read_labels(["b", np.nan, "a", pd.NA], "g").codes.tolist() == [1, -1, 0, -1]


def test_bad_labels_are_refused():
    with pytest.raises(TypeError, match=r"groups .* int and str"):
        read_labels([1, "1"], "groups")
    with pytest.raises(ValueError, match=r"one label for each row.*\(3, 2\)"):
        read_labels(np.zeros((3, 2)), "groups")
