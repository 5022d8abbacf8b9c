"""The accuracy claim on the reference problems of NIST's linear least squares collection."""

import json
import math
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from statsmodels.datasets import longley

import gramfit
from exact import solve_least_squares
from exact_inference import compute_standard_errors

SETS = Path(__file__).resolve().parents[3] / "shared" / "nist" / "strd.json"
NAMES = ["Norris", "Pontius", "NoInt1", "NoInt2", "Filip", "Longley"]


@pytest.mark.skipif(not SETS.exists(), reason="the NIST data sets are not in ../shared/nist")
@pytest.mark.parametrize("name", NAMES + [f"Wampler{number}" for number in range(1, 6)])
def test_thirteen_digits(backend, name):
    case = json.loads(SETS.read_text())[name]
    X, y, theta = (np.array(case[field], float) for field in ("x", "y", "coefficients"))
    for rows in (slice(None), slice(None, None, -1)):
        fit = gramfit.fit(
            X[rows], y[rows], degree=case["degree"], intercept=case["intercept"], backend=backend
        )
        assert_allclose(fit.theta, theta, rtol=1e-13)
        assert_allclose(fit.r2, float(case["r_squared"]), rtol=1e-10)
        noise = 1e-13 * np.abs(y).max()
        assert_allclose(fit.residual_sd, float(case["residual_sd"]), rtol=1e-8, atol=noise)


def test_longley(backend):
    data = longley.load_pandas()
    X, y = data.exog.to_numpy(), data.endog.to_numpy()
    exact, fit = solve_least_squares(X, y), gramfit.fit(X, y, backend=backend)
    assert_allclose(fit.theta, [exact.intercept, *exact.coef], rtol=1e-13)
    assert_allclose([fit.r2, fit.residual_sd], [exact.r2, exact.residual_sd], rtol=1e-11)
    assert_allclose(fit.summary().std_error, compute_standard_errors(X, y), rtol=1e-11)


def evaluate_wampler_polynomial(ratio):
    """Return x = 0, ..., 20 and y = Σ (ratio · x)^k for k = 0, ..., 5, correctly rounded."""
    y = [float(sum((ratio * x) ** power for power in range(6))) for x in range(21)]
    return np.arange(21.0), np.array(y)


@pytest.mark.parametrize("ratio", [Fraction(1), Fraction(1, 10)], ids=str)
def test_wampler_polynomials_without_noise(backend, ratio):
    fit = gramfit.fit(*evaluate_wampler_polynomial(ratio), degree=5, backend=backend)
    assert_allclose(fit.theta, [float(ratio**power) for power in range(6)], rtol=1e-13)


@pytest.mark.parametrize("noise_scale", [1, 100, 10_000])
def test_wampler_polynomials_with_noise(backend, noise_scale):
    """Sixth differences are orthogonal to every quintic, so the coefficients stay exactly 1."""
    x, y = evaluate_wampler_polynomial(1)
    sixth_difference = [(-1) ** k * math.comb(6, k) for k in range(7)]
    amplitudes = np.random.default_rng(0).integers(-150, 150, 15)
    y += noise_scale * np.convolve(amplitudes, sixth_difference)
    fit = gramfit.fit(x, y, degree=5, backend=backend)
    assert_allclose(fit.theta, np.ones(6), rtol=1e-13)
    assert_allclose(fit.summary().std_error, compute_standard_errors(x, y, degree=5), rtol=1e-11)
