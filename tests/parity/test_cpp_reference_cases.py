"""The reference values of tests/cpp/test_statistics.cpp are exact, and Python agrees with them.

To rewrite the data file, run this module with tests/support on PYTHONPATH.
"""

from pathlib import Path

import numpy as np
import pytest

import gramfit
from exact import solve_least_squares, to_rational
from exact_inference import compute_covariance

DATA_PATH = Path(__file__).parents[1] / "data" / "inference-reference.txt"


def make_cases():
    """Return {name: (X, y, weights, intercept, degree, spans_constant)}."""
    k = np.arange(14.0)
    a, b, y, ones = k % 5, k * k % 7, (k**3 % 11 + k) / 4, np.ones(14)
    weights = 2.0 ** (k % 4) / 8
    dummies = [k % 2, 1 - k % 2]
    cases = {
        "unweighted": ([a, b], y, ones, True, 1, True),
        "weighted": ([a, b], y, weights * 2.0**100, True, 1, True),
        "no_intercept": ([a, b], y, weights, False, 1, False),
        "offset_and_units": ([1.75e9 + a, b * 2.0**-70], y, ones, True, 1, True),
        "nearly_collinear": ([a, a + b * 2.0**-24], y, ones, True, 1, True),
        "cubic_in_years": ([1980 + k], y, weights, True, 3, True),
        "interactions": ([a, b], y, ones, True, 2, True),
        "constant_column": ([a, 3 * ones], 100 + y, ones, False, 1, True),
        "one_hot": ([a, *dummies], 100 + y, weights, False, 1, True),
        "nearly_constant": ([a, 1 + b * 2.0**-20], 100 + y, ones, False, 1, False),
    }
    return {name: (np.column_stack(X), *rest) for name, (X, *rest) in cases.items()}


def compute_reference(X, y, weights, intercept, degree, spans_constant):
    """Return R² and the classical covariance matrix, from rational arithmetic."""
    cost = solve_least_squares(X, y, weights, intercept, degree=degree).cost
    w, target = to_rational(weights), to_rational(y)
    center = w @ target / w.sum() if spans_constant else 0
    r2 = 1 - 2 * cost / float(w @ (target - center) ** 2 / w.sum())
    return r2, compute_covariance(X, y, weights, intercept, degree).astype(float)


def format_cases():
    """Each case is a header, then X (row-major), y, the weights, R² and the covariance."""
    lines = []
    for name, case in make_cases().items():
        X, y, weights, intercept, degree, _ = case
        r2, covariance = compute_reference(*case)
        lines.append(f"{name} {len(X)} {X.shape[1]} {int(intercept)} {degree} {len(covariance)}")
        for values in (X, y, weights, r2, covariance):
            lines.append(" ".join(map(repr, np.ravel(values).tolist())))
    return "\n".join(lines) + "\n"


def test_the_data_file_holds_the_exact_values():
    assert DATA_PATH.read_text() == format_cases()


@pytest.mark.filterwarnings("ignore:.*(condition|collinear)")
@pytest.mark.parametrize("name", make_cases())
def test_python_matches_the_reference(name, backend):
    X, y, weights, intercept, degree, _ = case = make_cases()[name]
    r2, covariance = compute_reference(*case)
    fit = gramfit.fit(X, y, weights=weights, intercept=intercept, degree=degree, backend=backend)
    assert fit.r2 == pytest.approx(r2, rel=1e-10)
    np.testing.assert_allclose(fit.summary().std_error, np.sqrt(covariance.diagonal()), rtol=1e-9)


if __name__ == "__main__":
    DATA_PATH.write_text(format_cases())
