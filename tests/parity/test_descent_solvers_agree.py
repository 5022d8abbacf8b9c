"""The C++ descent and the Python descent are one behavior."""

import warnings
from dataclasses import replace

import numpy as np
import pytest

import gramfit
from descent_cases import HARD, REDUNDANT, X_BOOK, Y_BOOK, A, B, K
from gramfit import GradientDescent
from gramfit.core.options import FitOptions
from gramfit.inputs.read import read_dataset
from gramfit.inputs.roles import ColumnRoles
from gramfit.kernels import select_backend
from gramfit.pipeline import fit_problem
from gramfit.solvers.problem import MemoryProblem

pytestmark = pytest.mark.skipif("cpp" not in gramfit.backends(), reason="no cpp backend")

WIDE = np.random.default_rng(0).normal(size=(300, 71))
CASES = {
    **HARD,
    **{f"redundant: {name}": case for name, case in REDUNDANT.items()},
    "textbook": (X_BOOK, Y_BOOK, {}),
    "two targets": (np.c_[A, B], np.c_[K, 1e-9 * K**2], {}),
    "more columns than Lanczos steps": (WIDE[:, 1:], WIDE[:, 0], {}),
    "NaN": (X_BOOK, Y_BOOK * np.nan, {}),
}
SETTINGS = {
    "default": GradientDescent(route="moments"),
    "range": GradientDescent(scaling="range", tol=1e-7),
    "unscaled": GradientDescent(scaling=None, max_iter=30),
    "fixed": GradientDescent(0.05, max_iter=40, tol=None),
    "cost_tol": GradientDescent(0.1, cost_tol=1e-3, max_iter=300),
    "too fast": GradientDescent(2.5, max_iter=300),
    "start": GradientDescent(0.1, max_iter=3, tol=None, start=[1, -1e-3]),
}


def run_solver(backend, case, settings):
    X, y, keywords = case
    keywords = dict(keywords)
    data = read_dataset(X, ColumnRoles(y, keywords.pop("weights", None)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            fit = fit_problem(MemoryProblem(data, FitOptions(solver=settings, **keywords), backend))
        except (ValueError, gramfit.DivergenceError) as error:
            return None, [repr(error)]
    return fit, [str(warning.message) for warning in caught]


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("case", CASES)
def test_both_solvers_agree(case, settings):
    compiled = select_backend("cpp")
    cpp_fit, messages = run_solver(compiled, CASES[case], SETTINGS[settings])
    python_fit, python_messages = run_solver(
        replace(compiled, solvers=None), CASES[case], SETTINGS[settings]
    )
    assert messages == python_messages
    if cpp_fit is not None:
        assert (cpp_fit.iterations, cpp_fit.converged) == (
            python_fit.iterations,
            python_fit.converged,
        )
        assert (cpp_fit.rank, cpp_fit.redundant) == (python_fit.rank, python_fit.redundant)
        sizes = np.abs(python_fit.history.theta).max(axis=0)
        assert (
            np.abs(cpp_fit.history.theta - python_fit.history.theta) <= 1e-9 * sizes + 1e-14
        ).all()
        costs = python_fit.history.cost
        np.testing.assert_allclose(cpp_fit.history.cost, costs, 1e-7, 1e-20 * costs.max())
