"""Within-transformed rows are the same whether they are stored or computed for each block."""

import numpy as np
import pytest

import gramfit
from gramfit.solvers.absorption import within


@pytest.mark.parametrize("offset", [0.0, 1e9])
def test_errors_do_not_depend_on_the_storage_limit(backend, offset, monkeypatch):
    rng, row_count = np.random.default_rng(0), 6000
    first, second = rng.integers(1500, size=row_count), rng.integers(20, size=row_count)
    X = rng.standard_normal((row_count, 4)) + offset * second[:, None]
    y = X[:, 0] + rng.standard_normal(row_count)
    options = {"absorb": [first, second], "clusters": first, "backend": backend}
    expected = gramfit.fit(X, y, **options).summary().std_error
    monkeypatch.setattr(within, "_MAX_STORED_VALUES", 0)
    actual = gramfit.fit(X, y, **options).summary().std_error
    np.testing.assert_allclose(actual, expected, rtol=1e-10)
