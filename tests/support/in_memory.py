"""Data for out-of-core fits, and the comparison with the fit of the same rows in memory."""

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose


def make_drifting_data(n_rows=240, seed=0):
    """X, y and weights, with column means that drift with the row index."""
    rng = np.random.default_rng(seed)
    time = np.arange(n_rows) / n_rows
    X = rng.normal(size=(n_rows, 3)) * [1, 1e-3, 1] + np.outer(time, [50, 0, 1e4]) + [0, 0, 1e6]
    y = X @ [2, 300, -0.01] + rng.normal(size=n_rows)
    return X, y, rng.uniform(0.1, 3, n_rows) * (rng.random(n_rows) > 0.1)


def make_house_frame(n_rows=120, seed=1):
    """A frame whose baseline city, Agen, comes only in the last third."""
    rng = np.random.default_rng(seed)
    city = rng.choice(["Paris", "Lyon", "Nice"], n_rows)
    city[2 * n_rows // 3 :: 3] = "Agen"
    area, rooms = rng.uniform(20, 200, n_rows), rng.integers(1, 7, n_rows)
    price = 3 * area + 9 * rooms + 80 * (city == "Paris") + area * rng.normal(size=n_rows) / 9
    return pd.DataFrame({"area": area, "city": city, "price": price, "rooms": rooms})


def iterate_batches(size, *inputs):
    """Split the inputs into batches: tuples, or plain slices of a single input."""
    for start in range(0, len(inputs[0]), size):
        batch = tuple(values[start : start + size] for values in inputs)
        yield batch if len(batch) > 1 else batch[0]


def assert_same_fit(actual, expected):
    assert actual.names == expected.names
    assert (actual.n_rows, actual.redundant) == (expected.n_rows, expected.redundant)
    assert_allclose(actual.theta, expected.theta, rtol=1e-8, atol=1e-11)
    assert_allclose([actual.cost, actual.r2], [expected.cost, expected.r2], rtol=1e-8)


def assert_same_errors(actual, expected):
    assert_same_fit(actual, expected)
    assert_allclose(actual.summary().std_error, expected.summary().std_error, rtol=1e-7)
