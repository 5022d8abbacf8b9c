"""Ten digits in every coefficient and eight in the cost, against exact arithmetic."""

import numpy as np
import pytest

import exact
import gramfit
import problems


def check_accuracy(problem, backend):
    fit = gramfit.fit(problem.X, problem.y, backend=backend, **problem.options)
    exact.assert_within_error_bound(fit.intercept, fit.coef, problem.answer)
    assert fit.cost == pytest.approx(problem.answer.cost, rel=1e-8, abs=0)
    assert fit.r2 == pytest.approx(problem.answer.r2, abs=1e-9)
    return fit


@pytest.mark.parametrize("first", range(0, 160, 20))
def test_any_condition_offset_scale_weights_and_order(backend, first):
    for seed in range(first, first + 20):
        check_accuracy(problems.make_random_problem(seed), backend)


def test_long_runs_of_equal_rows(backend):
    fits = [check_accuracy(problems.make_replicated_problem(seed), backend) for seed in range(150)]
    assert {fit.solution.moments.is_double_double for fit in fits} == {False, True}


@pytest.mark.parametrize("condition", [1, 30, 300, 1e3, 1e4, 1e6, 1e9])
def test_tall_data_of_any_condition(backend, condition):
    fit = check_accuracy(problems.make_tall_problem(condition), backend)
    X = problems.make_tall_problem(condition).X
    assert fit.condition == pytest.approx(np.linalg.cond((X - X.mean(0)) / X.std(0)), rel=0.01)


@pytest.mark.parametrize("noise", [1e-2, 1e-3, 1e-4, 1e-6, 1e-9, 1e-12])
def test_the_cost_keeps_its_digits_as_r2_nears_one(backend, noise):
    check_accuracy(problems.make_tall_problem(noise=noise), backend)


@pytest.mark.parametrize("anomaly", problems.ANOMALIES)
def test_rows_unlike_the_rest(backend, anomaly):
    problem = problems.make_tall_problem(anomaly=anomaly)
    for rows in (slice(None), slice(None, None, -1)):
        check_accuracy(problem._replace(X=problem.X[rows], y=problem.y[rows]), backend)


def test_each_target_meets_the_guarantee(backend):
    loose, tight = problems.make_tall_problem(), problems.make_tall_problem(noise=1e-6)
    fit = gramfit.fit(loose.X, np.c_[loose.y, tight.y], backend=backend)
    for target, problem in enumerate((loose, tight)):
        exact.assert_within_error_bound(fit.intercept[target], fit.coef[target], problem.answer)
        assert fit.cost[target] == pytest.approx(problem.answer.cost, rel=1e-8, abs=0)


@pytest.mark.parametrize("condition", [10, 1e3, 1e8])
def test_many_columns(backend, condition):
    """Integer residuals that cancel in pairs of equal rows leave the exact answer known."""
    rng = np.random.default_rng(5)
    X = np.rint(problems.make_conditioned_matrix(rng, 1500, 70, condition) * 2.0**38)
    coef, noise = rng.integers(1, 9, 70) * 1.0, rng.integers(0, 2**38, 1500)
    X, y = np.vstack([X, X]), np.r_[X @ coef + noise, X @ coef - noise] + 2.0**40
    fit = gramfit.fit(X, y, backend=backend)
    answer = exact.ExactFit(2.0**40, coef, 0, 0, 0, X.std(axis=0), y.std())
    exact.assert_within_error_bound(fit.intercept, fit.coef, answer)
    assert fit.cost == pytest.approx(np.mean(noise**2.0) / 2, rel=1e-8)
