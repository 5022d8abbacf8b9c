"""A later pass must read the same rows as the first, in any order and any batches."""

import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pytest

import gramfit
from in_memory import assert_same_errors, iterate_batches, make_drifting_data, make_house_frame


class Passes:
    """An iterable that yields other batches in each pass."""

    def __init__(self, *passes):
        self.passes = iter(passes)

    def __iter__(self):
        return iter(next(self.passes))


def add_to_cell(values, index, change):
    values = values.copy()
    values[index] += change
    return values


@pytest.mark.parametrize(
    "change",
    [
        lambda X, y, w: (X, 2 * y, w),
        lambda X, y, w: (-X, -y, w),
        lambda X, y, w: (X, y[::-1], w),
        lambda X, y, w: (X, y, np.where(w > 0, 1.0, 0.0)),
        lambda X, y, w: (add_to_cell(X, (7, 1), 1e-8), y, w),
        lambda X, y, w: (X, add_to_cell(y, 7, 1e-4), w),
        lambda X, y, w: (X[:-9], y[:-9], w[:-9]),
    ],
)
def test_changed_rows_are_refused(backend, change):
    data = make_drifting_data()
    with pytest.raises(ValueError, match="must give the same rows each time"):
        gramfit.fit_batches(Passes([data], [change(*data)]), cov="HC1", backend=backend)


def test_classical_errors_need_only_one_pass():
    x = np.sin(np.arange(100.0))
    y = 2 * x + 1e-12 * np.cos(np.arange(100.0) ** 2)  # the solver rereads rows for this residual
    for second_pass in ([], [(x, -y)]):
        source = Passes([(x, y)], second_pass)
        np.testing.assert_allclose(gramfit.fit_batches(source).coef, 2)
        assert next(source.passes, None) is None
    scanner = ds.Scanner.from_batches(pa.table({"x": x, "y": y}).to_reader())
    np.testing.assert_allclose(gramfit.fit(scanner, "y").coef, 2)


def test_changed_levels_and_dask_blocks_are_refused():
    frame = make_house_frame()
    shifted = frame.assign(city=np.roll(frame.city, 1))
    with pytest.raises(ValueError, match="other values than the first"):
        gramfit.fit_batches(Passes([frame], [shifted]), target="price", clusters="rooms")
    rng = np.random.default_rng(0)
    X = da.ones((40, 2), chunks=(10, 2)).map_blocks(lambda block: rng.normal(size=block.shape))
    with pytest.raises(ValueError, match="other values than the first"):
        gramfit.fit(X, np.arange(40.0) % 7, cov="HC1")


@pytest.mark.filterwarnings("ignore::gramfit.RankWarning")
@pytest.mark.parametrize("degree", [1, 2])
@pytest.mark.parametrize("unit", [1e-60, 1.0, 1e60])
def test_order_and_batch_boundaries_may_change(backend, degree, unit):
    frame = make_house_frame().assign(constant=0.1, w=10.0 ** (np.arange(120) % 7))
    frame["area"] *= unit
    frame["time"] = 1_750_000_000_000_000_001 + np.arange(120) ** 3 % 101
    frame["single"] = np.sin(np.arange(120), dtype=np.float32)
    shuffled = frame.sample(frac=1, random_state=0).iloc[:, ::-1]
    source = Passes(iterate_batches(50, frame), iterate_batches(17, shuffled))
    options = {"weights": "w", "degree": degree, "cov": "HC1", "redundant": "drop"}
    fit = gramfit.fit_batches(source, target="price", backend=backend, **options)
    expected = gramfit.fit(frame, "price", **options)
    np.testing.assert_allclose(fit.summary().std_error[1:], expected.summary().std_error[1:], 1e-6)


@pytest.mark.parametrize("size", [12, 12_000])
def test_cluster_keys_match_across_dtypes(size):
    k = np.arange(2 * size)
    frame = pd.DataFrame({f"x{power}": np.sin(k * power) for power in range(1, 6)})
    frame = frame.assign(y=k**3 % 11, g=k % 6)
    expected = gramfit.fit(frame, "y", clusters="g")
    days = frame.assign(g=pd.Timestamp("2024-01-01") + pd.to_timedelta(frame.g, "D"))
    for data, dtypes in [(frame, ("int8", "float64")), (days, ("M8[ns]", "M8[s]"))]:
        batches = [data[:size].astype({"g": dtypes[0]}), data[size:].astype({"g": dtypes[1]})]
        assert_same_errors(gramfit.fit_batches(batches, target="y", clusters="g"), expected)
    with pytest.raises(ValueError, match=r"In batch 1: Column 'g' holds numbers .* and text"):
        gramfit.fit_batches([frame, frame.astype({"g": str})], target="y", clusters="g")
