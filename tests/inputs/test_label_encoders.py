import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gramfit.inputs.encoder import Encoder
from gramfit.inputs.frames import wrap_series
from gramfit.inputs.labels import encode_series, read_labels
from gramfit.kernels import select_backend

TEXT_CONTAINERS = {
    "string": lambda values: pa.array(values, pa.string()),
    "sliced": lambda values: pa.array(["first", None, *values, "last"], pa.large_string())[2:-1],
    "chunks": lambda values: pa.chunked_array([values[:2], [], values[2:]], pa.string()),
    "polars": lambda values: pl.Series(["first", *values], dtype=pl.String)[1:],
    "pandas": lambda values: pd.Series(values, dtype="str"),
    "objects": lambda values: pd.Series(values, dtype=object),
    "python storage": lambda values: pd.Series(values, dtype="string[python]"),
}
# Keys that share their first and last 8 bytes, at every length around the inline limits.
TEXTS = st.builds(
    lambda size, middle: "x" * size + middle + "x" * size,
    st.integers(0, 12),
    st.text("ax\0é€😀", max_size=3),
)


@pytest.fixture(scope="module")
def encoder(backend):
    return Encoder.create(select_backend(backend), 3)


def assert_encodes(labels, values):
    expected_keys = sorted({value for value in values if value is not None})
    code_by_key = {None: -1} | {key: code for code, key in enumerate(expected_keys)}
    assert labels.keys.tolist() == expected_keys
    assert labels.codes.tolist() == [code_by_key[value] for value in values]


@pytest.mark.parametrize("container", TEXT_CONTAINERS)
@settings(max_examples=25)
@given(values=st.lists(st.none() | TEXTS, max_size=60))
def test_text_is_encoded_exactly(container, encoder, values):
    values = [*values, "x"]
    series = wrap_series(TEXT_CONTAINERS[container](values))
    assert_encodes(encode_series(series, "g", normalizes=False, encoder=encoder), values)


@pytest.mark.parametrize("container", ["chunks", "polars", "objects"])
@pytest.mark.parametrize("pattern", ["{}", "a long prefix {} and a long suffix", "é{}"])
def test_tables_of_several_threads_merge(container, pattern, encoder):
    numbers = np.random.default_rng(0).integers(9000, size=50_000).tolist()
    values = [pattern.format(number) if number % 97 else None for number in numbers]
    assert_encodes(read_labels(TEXT_CONTAINERS[container](values), "g", encoder), values)


@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "u4", "i8", "u8", "f8", "M8[s]", "U7", "S7"])
@pytest.mark.parametrize("scale", [1, 3, 10**15])
def test_large_strided_arrays(dtype, scale, encoder):
    numbers = np.random.default_rng(1).integers(-5000, 5000, 140_000) * scale
    values = numbers[: 40_000 if dtype[0] in "US" else None].astype(dtype)[::-1]
    keys, codes, _ = read_labels(values, "g", encoder)
    assert np.array_equal(keys, np.unique(values))
    assert np.array_equal(keys[codes], values)


def test_extreme_integers_signed_zeros_and_surrogates(encoder):
    for values, expected in [
        (np.array([2**63 - 1, -(2**63), 0]), [2, 0, 1]),
        (np.array([2**63 - 1, 2**63 - 2, 2**63 - 1]), [1, 0, 1]),
        (np.array([0.0, -1.0, -0.0, np.nan]), [1, 0, 1, -1]),
        (["\ud800", "a", "\ud800"], [1, 0, 1]),
        (np.array([" a", "", "a", "b"]), [0, -1, 0, 1]),
        (np.array([], np.int64), []),
        (pl.Series([], dtype=pl.String), []),
    ]:
        assert read_labels(values, "g", encoder).codes.tolist() == expected


def test_polars_categoricals_that_share_their_numbering(encoder):
    other = pl.Series(["q", "r", "b"], dtype=pl.Categorical)
    values = ["z", None, "b", "z"]
    assert_encodes(read_labels(pl.Series(values, dtype=other.dtype), "g", encoder), values)


def test_pandas_still_has_the_private_column_accessor():
    """The adapter calls it for every column, since a public accessor takes 15 times as long."""
    frame = pd.DataFrame({"a": [1.0, 2.0], "b": pd.Categorical(["u", "v"])})
    assert np.shares_memory(frame._get_column_array(0), frame["a"].to_numpy())
    assert type(frame._get_column_array(0)) is np.ndarray
    assert frame._get_column_array(1) is frame["b"].array
