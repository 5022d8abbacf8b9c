import numpy as np
import pytest

import gramfit
from exact import assert_within_error_bound, solve_least_squares

k = np.arange(12)
HEAVY = np.where(k < 2, 1e16, 1.0)


@pytest.mark.parametrize(("offset", "dtype"), [(1.75e9, np.float64), (100, np.float32)])
def test_the_rounding_of_heavy_rows_hides_no_column(backend, offset, dtype):
    X = (np.column_stack([k % 5, k * k % 7]) + offset).astype(dtype)
    fit = gramfit.fit(X, np.sin(k), weights=HEAVY, backend=backend)
    assert fit.rank == 2
    assert_within_error_bound(fit.intercept, fit.coef, solve_least_squares(X, np.sin(k), HEAVY))


def test_a_redundant_column_stays_so_under_heavy_rows(backend):
    X = np.column_stack([1.7 * k, 1.7 * k + 273.15, 1.75e9 + k * k % 7])
    with pytest.warns(gramfit.RankWarning):
        fit = gramfit.fit(X, np.sin(k), weights=HEAVY, redundant="drop", backend=backend)
    assert fit.redundant == ("x1",)
    assert_within_error_bound(
        fit.intercept, fit.coef[[0, 2]], solve_least_squares(X[:, [0, 2]], np.sin(k), HEAVY)
    )
