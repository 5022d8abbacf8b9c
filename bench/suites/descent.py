"""Gradient descent, the gradient itself, the choice of solver, and wide and sparse data."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np

import gramfit
from bench.baselines import least_squares
from bench.harness.benchmark import (
    CPP,
    NUMBA,
    Benchmark,
    Implementation,
    make_backend_implementations,
)
from bench.harness.data import (
    Array,
    Problem,
    compute_augmented_gram,
    count_correct_digits,
    join_theta,
    prepend_ones,
)
from bench.harness.input_formats import Feature, get_fit_arguments, make_fit_call
from bench.harness.measurement import Call, Unavailable
from bench.harness.shapes import LAYOUTS, Shape, count_product_flops
from bench.harness.targets import Digits, Either, Faster, NearLimit, Target
from bench.suites.fit import prepare_fit

LOOP, GRAM_LOOP, LSQR = "NumPy loop", "NumPy Gram matrix and loop", "SciPy LSQR"
CONVERGED_DIGITS = 6

LEARNING_RATE = (
    0.01  # stable on the generated data, and slow enough that every step shows in the answer
)
_SPARSE_DIGITS = 8
_SPARSE_FACTORS = 4
_MAX_LSQR_STEPS = 1 << 13


def run_gram_descent(
    gram: Array, right_hand_side: Array, mean_square: float, rate: float, steps: int
) -> Any:
    """θ and the cost history. The moments are means over the rows."""
    theta, costs = np.zeros(len(gram)), np.empty(steps)
    for step in range(steps):
        gradient = gram @ theta - right_hand_side
        costs[step] = theta @ (gradient - right_hand_side)
        theta -= rate * gradient
    return theta, (costs + mean_square) / 2


def compute_mean_moments(X: Array, y: Array) -> tuple[Array, Array, float]:
    return compute_augmented_gram(X) / len(y), np.append(y.sum(), y @ X) / len(y), y @ y / len(y)


def count_digits_after_steps(steps: int, problem: Problem, theta: Array) -> float:
    """Each step from zero multiplies the distance to the solution by one matrix."""
    contraction = np.linalg.matrix_power(
        np.eye(len(problem.gram)) - LEARNING_RATE / len(problem.y) * problem.gram, steps
    )
    return problem.count_digits(theta, problem.theta - contraction @ problem.theta)


def make_fixed_steps_feature(steps: int) -> Feature:
    count_digits = partial(count_digits_after_steps, steps)

    def prepare_gramfit(problem: Problem, backend: str, input_format: str) -> Call:
        solver = gramfit.GradientDescent(LEARNING_RATE, scaling=None, max_iter=steps, tol=None)
        run = make_fit_call(problem, backend, input_format, solver=solver)
        return Call(run, lambda fit: count_digits(problem, join_theta(fit.intercept, fit.coef)))

    def prepare_loop(problem: Problem) -> Call:
        A, y, step_size = prepend_ones(problem.X), problem.y, LEARNING_RATE / len(problem.y)

        def run() -> tuple[Array, Array]:
            theta, costs = np.zeros(A.shape[1]), np.empty(steps)
            for step in range(steps):
                residuals = A @ theta - y
                costs[step] = residuals @ residuals
                theta -= step_size * (residuals @ A)
            return theta, costs / (2 * len(y))

        return Call(run, lambda answer: count_digits(problem, answer[0]))

    def prepare_gram_loop(problem: Problem) -> Call:
        return Call(
            lambda: run_gram_descent(
                *compute_mean_moments(problem.X, problem.y), LEARNING_RATE, steps
            ),
            lambda answer: count_digits(problem, answer[0]),
        )

    return Feature(
        prepare_gramfit,
        [Implementation(LOOP, prepare_loop), Implementation(GRAM_LOOP, prepare_gram_loop)],
    )


def compute_reference_gradient(problem: Problem) -> Array:
    """At a θ of ones, θ* + δ: the gradient is AᵀAδ/n, and J rises by half its product with δ."""
    theta, optimum = np.ones(len(problem.theta)), problem.theta[:, 0]
    gradient = problem.gram @ (theta - optimum) / len(problem.y)
    cost = (
        np.mean((problem.X @ optimum[1:] + optimum[0] - problem.y) ** 2)
        + gradient @ (theta - optimum)
    ) / 2
    return np.append(cost, gradient)


def _make_gradient_call(problem: Problem, run: Callable[[Array], tuple[float, Array]]) -> Call:
    theta, exact = (
        np.ones(len(problem.theta)),
        problem.get_cached("gradient", lambda: compute_reference_gradient(problem)),
    )
    return Call(
        partial(run, theta), lambda answer: count_correct_digits(np.append(*answer), exact, 1)
    )


def _prepare_gramfit_gradient(problem: Problem, backend: str, input_format: str) -> Call:
    X, y, _ = get_fit_arguments(problem, input_format)
    return _make_gradient_call(problem, partial(gramfit.cost_and_gradient, X, y, backend=backend))


def _prepare_numpy_gradient(problem: Problem) -> Call:
    def run(theta: Array) -> tuple[float, Array]:
        residuals = np.dot(problem.X, theta[1:])  # faster than @ on one column
        residuals += theta[0]
        residuals -= problem.y
        gradient = np.append(residuals.sum(), residuals @ problem.X)
        return residuals @ residuals / (2 * len(problem.y)), gradient / len(problem.y)

    return _make_gradient_call(problem, run)


GRADIENT = Feature(_prepare_gramfit_gradient, [Implementation("NumPy", _prepare_numpy_gradient)])


def make_solver_feature(solver: str) -> Feature:
    def prepare_gramfit(problem: Problem, backend: str, input_format: str) -> Call:
        return Call(
            make_fit_call(problem, backend, input_format, solver=solver), problem.count_fit_digits
        )

    return Feature(prepare_gramfit, [least_squares.by_hand], min_digits=CONVERGED_DIGITS)


def _make_solvers_benchmark(shape: Shape) -> Benchmark:
    implementations = [
        Implementation(
            f"gramfit {name}",
            partial(make_solver_feature(name).prepare, backend="auto", input_format="arrays"),
        )
        for name in ("normal", "gd", "cg", "auto")
    ]
    return Benchmark("descent/solvers", shape, implementations, min_digits=CONVERGED_DIGITS)


class _SparseProblem(NamedTuple):
    X: Any
    y: Array
    fitted: Array

    def count_digits(self, intercept: float, coef: Array) -> float:
        return count_correct_digits(self.X @ coef + intercept, self.fitted, self.y.std())


def _generate_one_hot(shape: Shape) -> _SparseProblem:
    """Generate one-hot factors and one numeric column, with paired rows as in `harness.data`."""
    from scipy.sparse import csr_array

    rng, pairs = np.random.default_rng(0), shape.rows // 2
    edges = np.linspace(0, shape.columns - 1, _SPARSE_FACTORS + 1).astype(np.int32)
    levels = rng.integers(edges[:-1], edges[1:], (pairs, _SPARSE_FACTORS))
    indices = np.tile(np.column_stack([levels, np.full(pairs, edges[-1])]), (2, 1))
    values = np.ones(indices.shape)
    values[:, -1] = np.tile(rng.uniform(500, 4000, pairs), 2)
    starts = np.arange(0, values.size + 1, _SPARSE_FACTORS + 1, dtype=np.int32)
    X = csr_array((values.ravel(), indices.ravel().astype(np.int32), starts))
    fitted = X @ np.append(rng.standard_normal(shape.columns - 1), 1e-3) + 3
    noise = rng.standard_normal(pairs)
    return _SparseProblem(X, fitted + np.append(noise, -noise), fitted)


def _prepare_gramfit_sparse(problem: _SparseProblem, backend: str) -> Call:
    return Call(
        lambda: gramfit.fit(problem.X, problem.y, backend=backend),
        lambda f: problem.count_digits(f.intercept, f.coef),
    )


def _prepare_lsqr(problem: _SparseProblem, is_scaled: bool = False) -> Call:
    """Prepare LSQR with the fewest steps that reach _SPARSE_DIGITS, found before timing."""
    from scipy import sparse
    from scipy.sparse import linalg

    A = sparse.hstack([np.ones((len(problem.y), 1)), problem.X], format="csr")

    def solve(steps: int) -> Array:
        scale = 1 / np.maximum(linalg.norm(A, axis=0), 1) if is_scaled else 1
        matrix = A @ sparse.diags_array(scale) if is_scaled else A
        return scale * linalg.lsqr(matrix, problem.y, atol=0, btol=0, conlim=0, iter_lim=steps)[0]

    def count_digits(theta: Array) -> float:
        return problem.count_digits(theta[0], theta[1:])

    def is_accurate(steps: int) -> bool:
        return count_digits(solve(steps)) >= _SPARSE_DIGITS

    max_steps = 16
    while not is_accurate(max_steps):
        max_steps *= 2
        if max_steps > _MAX_LSQR_STEPS:
            raise Unavailable(f"has no {_SPARSE_DIGITS} digits after {_MAX_LSQR_STEPS} steps")
    counts = range(max_steps // 2, max_steps + 1, max(max_steps // 64, 1))
    return Call(partial(solve, counts[bisect_left(counts, True, key=is_accurate)]), count_digits)


def make_benchmarks() -> Iterator[Benchmark]:
    targets: list[Target] = [Faster(CPP, 300, (LOOP,)), Faster(CPP, 3, (GRAM_LOOP,))]
    yield make_fixed_steps_feature(1000).make_benchmark(
        "descent/1000-steps", Shape(1_000_000, 32), targets
    )
    targets = [Faster(CPP, 20, (LOOP,))]
    yield make_fixed_steps_feature(1500).make_benchmark(
        "descent/1500-steps", Shape(47, 2), targets, is_default=True
    )

    numpy = (GRADIENT.peers[0].name,)
    for columns, layout in product([1, 8, 32, 64, 128, 1000], LAYOUTS):
        wide = Either(CPP, (Faster(CPP, 1.5, numpy), NearLimit(CPP, 0.8)))
        targets = [Faster(CPP, 2, numpy) if columns <= 64 else wide, Faster(NUMBA, 1.3, numpy)]
        shape = Shape.make_large(columns, layout)
        yield GRADIENT.make_benchmark("descent/gradient", shape, targets, flops=count_product_flops)

    targets = [Faster(CPP, 5, (least_squares.SKLEARN,))]
    yield Feature(prepare_fit, [least_squares.sklearn_linear]).make_benchmark(
        "descent/wide", Shape(300, 60_000), targets
    )
    baselines = [
        Implementation(LSQR, _prepare_lsqr),
        Implementation(f"{LSQR} on scaled columns", partial(_prepare_lsqr, is_scaled=True)),
    ]
    targets = [Digits(CPP, _SPARSE_DIGITS), Faster(CPP, 2, (LSQR,))]
    implementations, shape = (
        [*make_backend_implementations(_prepare_gramfit_sparse), *baselines],
        Shape(200_000, 20_000, "csr"),
    )
    yield Benchmark(
        "descent/sparse", shape, implementations, targets, _generate_one_hot, _SPARSE_DIGITS
    )

    for columns, powers in ((8, (3, 5, 6, 7)), (128, (4, 5, 6)), (1000, (4, 5))):
        yield from (_make_solvers_benchmark(Shape(10**power, columns)) for power in powers)
    yield _make_solvers_benchmark(Shape(30_000, 2000))
    yield _make_solvers_benchmark(Shape(20_000, 4000))
    yield _make_solvers_benchmark(Shape(10**6, 32, condition=10))
    yield _make_solvers_benchmark(Shape(10**4, 1000, condition=10))
