"""Inactive rows do not affect clustered errors, at a size where the residuals are float64."""

import numpy as np
import pytest
import scipy.sparse

import gramfit


@pytest.mark.parametrize("storage", ["dense", "sparse", "absorbed"])
@pytest.mark.parametrize("weight_scale", [None, 1.0, 1e100])
def test_inactive_rows_with_nonfinite_values_are_ignored(backend, storage, weight_scale):
    rng, row_count = np.random.default_rng(0), 8000
    X, clusters = rng.standard_normal((row_count, 4)), rng.integers(50, size=row_count)
    y = X[:, :2] + rng.standard_normal((row_count, 2))
    weights = None if weight_scale is None else weight_scale * rng.uniform(1, 2, row_count)
    X[:10, 0], X[:10, 1], y[10:20, 1] = np.nan, 1e308, np.nan
    if weights is not None:
        weights[:5], weights[10:15] = 0.0, 0.0

    def compute_errors(rows):
        fit = gramfit.fit(
            scipy.sparse.csr_array(X[rows]) if storage == "sparse" else X[rows],
            y[rows],
            weights=None if weights is None else weights[rows],
            clusters=clusters[rows],
            absorb=clusters[rows] if storage == "absorbed" else None,
            missing="drop",
            backend=backend,
        )
        return fit.summary().std_error

    np.testing.assert_allclose(compute_errors(np.s_[:]), compute_errors(np.s_[20:]), rtol=1e-10)
