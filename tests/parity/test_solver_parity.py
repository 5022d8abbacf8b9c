"""The solvers exist twice, in C++ and in Python. Over the same kernels they must agree."""

import dataclasses
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gramfit
import problems
from gramfit.core.options import FitOptions
from gramfit.inputs.read import read_dataset
from gramfit.inputs.roles import ColumnRoles
from gramfit.kernels import select_backend
from gramfit.pipeline import fit_problem
from gramfit.solvers.problem import MemoryProblem

pytestmark = pytest.mark.skipif("cpp" not in gramfit.backends(), reason="no cpp backend")


def make_fit_functions(X, y, weights=None, **options):
    """The Python solvers, the C++ solvers on a table, and the public call's short cut."""

    def fit_with_backend(backend):
        return fit_problem(
            MemoryProblem(read_dataset(X, ColumnRoles(y, weights)), FitOptions(**options), backend)
        )

    return (
        lambda: fit_with_backend(dataclasses.replace(select_backend("cpp"), solvers=None)),
        lambda: fit_with_backend(select_backend("cpp")),
        lambda: gramfit.fit(X, y, weights=weights, backend="cpp", **options),
    )


def assert_same(X, y, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", gramfit.RankWarning)
        python, *compiled = (fit_function() for fit_function in make_fit_functions(X, y, **options))
    assert len(caught) == (3 if python.redundant else 0)
    assert len({str(warning.message) for warning in caught}) <= 1
    for fit in compiled:
        assert (fit.rank, fit.redundant, fit.n_rows) == (
            python.rank,
            python.redundant,
            python.n_rows,
        )
        assert_allclose(fit.predict(X), python.predict(X), rtol=0, atol=1e-6 * np.abs(y).max())
        assert_allclose(fit.cost, python.cost, rtol=2e-8, atol=1e-20 * np.abs(y).max() ** 2)
        assert_allclose([fit.r2, fit.condition], [python.r2, python.condition], 1e-6, 1e-9)
    return python, compiled


def test_full_rank():
    cases = [problems.make_random_problem(seed) for seed in range(80)]
    for X, y, options, answer in cases + [
        problems.make_tall_problem(anomaly=s) for s in problems.ANOMALIES
    ]:
        python, compiled = assert_same(X, y, **options)
        size = np.maximum(np.abs(answer.coef), answer.y_std / answer.x_std)
        for fit in compiled:
            assert (np.abs(fit.coef - python.coef) <= 2e-10 * size).all()


@pytest.mark.parametrize("redundant", ["share", "drop"])
@pytest.mark.parametrize("degree", [1, 2])
def test_singular(redundant, degree):
    for seed in range(30):
        X, y, options, _ = problems.make_singular_problem(seed)
        python, compiled = assert_same(X, y, redundant=redundant, degree=degree, **options)
        for fit in compiled:
            assert np.linalg.norm(fit.theta - python.theta) <= 1e-8 * np.linalg.norm(python.theta)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_the_rank_changes_at_the_same_noise(dtype):
    x, noise, y = np.random.default_rng(0).normal(5, 1, (3, 300))
    levels = np.finfo(dtype).eps * 2.0 ** np.arange(-2, 14)
    cases = [make_fit_functions(np.c_[x, x + level * noise].astype(dtype), y) for level in levels]
    with pytest.warns(gramfit.RankWarning):
        ranks = [{fit_function().rank for fit_function in case} for case in cases]
    assert ranks == [{1}] * ranks.count({1}) + [{2}] * ranks.count({2})
    assert ranks[0] != ranks[-1]


x = np.arange(6.0)


@pytest.mark.parametrize(
    ("X", "y", "options"),
    [
        (np.where(x == 3, np.nan, x), x, {}),
        (x, np.where(x == 5, np.inf, x), {}),
        (x, x, {"weights": 4 - x}),
        (x, x, {"weights": 0 * x}),
        (x[:0], x[:0], {}),
        (x * 1e-300, x * 1e300, {}),
        (np.c_[x, 2 * x], x, {"redundant": "raise"}),
        (np.ones((6, 100)), x, {"degree": 10}),
    ],
)
def test_refusals(X, y, options):
    messages = set()
    for fit_function in make_fit_functions(X, y, **options):
        with pytest.raises(ValueError) as caught:
            fit_function()
        messages.add(str(caught.value))
    assert len(messages) == 1
