import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import gramfit

pytestmark = pytest.mark.filterwarnings("ignore::gramfit.RankWarning")

k = np.arange(600)
x, z = np.sin(k), np.cos(k * k)
y, weights = 30 + x + z / 2 + np.sin(k**3.0), 1.0 + k % 4
# The columns, and whether they span a constant.
DESIGNS = {
    "ones": (np.column_stack([x, np.ones(600)]), True),
    "constant": (np.column_stack([np.full(600, 0.1), x]), True),
    "dummies": (np.column_stack([np.eye(3)[k % 3], x]), True),
    "shares": (np.column_stack([(2 + x) / 7, 1 - (2 + x) / 7, z]), True),
    "generic": (np.column_stack([x, z]), False),
    "incomplete dummies": (np.column_stack([np.eye(3)[k % 3, 1:], x]), False),
    "offset": (np.column_stack([1e7 + x]), False),
    "duplicate": (np.column_stack([5 + x, (5 + x) / 3, z]), False),
    "float32 timestamp": (np.column_stack([1.7e9 + 2 * k, x]).astype(np.float32), False),
    "float32 shares": (np.column_stack([(2 + x) / 7, 1 - (2 + x) / 7]).astype(np.float32), True),
    "zeros": (np.column_stack([x, np.zeros(600)]), False),
}
OPTIONS = [
    {},
    {"solver": "cg"},
    {"solver": "gd"},
    {"ridge": 2.0},
    {"ridge": 2.0, "solver": "cg"},
    {"positive": True},
]


def assert_r2(fit, X, y, is_centered, weights=None):
    weights = np.ones(len(y)) if weights is None else weights
    total = weights @ (y - is_centered * np.average(y, weights=weights)) ** 2
    expected = 1 - weights @ (y - fit.predict(X)) ** 2 / total
    assert fit.is_r2_centered == is_centered
    assert_allclose(fit.r2, expected, atol=1e-7)
    assert fit.summary().r2 == fit.r2
    for text in (repr(fit), repr(fit.summary())):
        assert ("uncentered R²" in text) != is_centered


@pytest.mark.filterwarnings("ignore::gramfit.ConvergenceWarning")
@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_r2_is_centered_if_columns_span_a_constant(backend, design, options):
    X, is_centered = DESIGNS[design]
    fit = gramfit.fit(X, y, weights=weights, intercept=False, backend=backend, **options)
    assert_r2(fit, X, y, is_centered, weights)


@pytest.mark.parametrize("design", ["dummies", "generic"])
def test_every_entry_point_has_the_same_r2(design, tmp_path):
    X, is_centered = DESIGNS[design]
    gramfit.fit(X, y, intercept=False, solver="cg").save(tmp_path / "fit.json")
    for fit in (
        gramfit.load(tmp_path / "fit.json"),
        gramfit.fit(sparse.csr_array(X), y, intercept=False),
        gramfit.fit(sparse.csr_array(X), y, intercept=False, solver="cg"),
        gramfit.fit_batches([(X[:99], y[:99]), (X[99:], y[99:])], intercept=False),
        gramfit.Moments.of(X, y).solve(intercept=False),
        gramfit.cross_validate(X, y, ridges=[0.0, 1.0], intercept=False).best,
    ):
        assert_r2(fit, X, y, is_centered)


def test_float64_moments_of_a_ridge_fit_reveal_dummies_beside_an_offset(backend):
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(1e4, 1e-3, 9000), np.eye(7)[np.arange(9000) % 7]])
    target = rng.normal(3, 1, 9000)
    assert_r2(gramfit.fit(X, target, intercept=False, ridge=1e3, backend=backend), X, target, True)


@pytest.mark.parametrize("ridge", [0.0, 300.0])
@pytest.mark.parametrize("has_zero_row", [False, True])
def test_wide_columns_span_a_constant_unless_a_row_is_zero(ridge, has_zero_row):
    X = np.random.default_rng(0).normal(size=(30, 400))
    X[0] *= not has_zero_row
    assert_r2(gramfit.fit(X, y[:30], intercept=False, ridge=ridge), X, y[:30], not has_zero_row)


@pytest.mark.parametrize("value", [0.0, 0.1, 1e9 / 7])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("intercept", [True, False])
def test_r2_of_constant_target_is_one(backend, value, options, intercept):
    X = x if intercept else DESIGNS["ones"][0]
    target = np.full(600, value)
    fit = gramfit.fit(X, target, weights=weights, intercept=intercept, backend=backend, **options)
    assert fit.r2 == 1
