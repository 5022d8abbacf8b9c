"""Sums by level over several blocks of converted rows equal those of one pass."""

import numpy as np

import gramfit


def test_clustered_errors_agree_between_blocks_and_one_pass(backend, monkeypatch):
    rng, row_count = np.random.default_rng(0), 9000
    X = rng.integers(100, size=(row_count, 4), dtype=np.int16)
    y, clusters = X[:, 0] + rng.standard_normal(row_count), np.arange(row_count) // 30
    expected = gramfit.fit(X * 1.0, y, clusters=clusters, backend=backend).summary().std_error
    monkeypatch.setattr("gramfit.design.level_sums.BLOCK_VALUES", 1)
    monkeypatch.setattr("gramfit.design.level_sums._ADDITION_VALUES", 64)
    actual = gramfit.fit(X, y, clusters=clusters, backend=backend).summary().std_error
    np.testing.assert_allclose(actual, expected, rtol=1e-10)
