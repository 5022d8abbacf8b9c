"""Generated problems whose exact solution is known without solving them.

X and θ lie on binary grids, so that Xθ has no rounding error. Each row comes twice, with y = Xθ + e
and with y = Xθ - e. Those residuals are orthogonal to every column, whatever the weights, so θ is
the exact least-squares solution of the numbers as stored.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from bench.harness.shapes import Shape

type Array = np.ndarray[Any, Any]

MAX_DIGITS = 15.0
TARGET = "y"
WEIGHT = "w"

_THETA_STEP = 0.25
_MAX_THETA = 2.0
_NOISE = 0.5
_ROWS_PER_TERM = 4  # with fewer, paired rows would leave too few distinct ones
_SCALE_ROWS = 10_000  # enough to estimate the standard deviation of a column


def count_correct_digits(actual: Any, exact: Any, min_scale: Any = 0.0) -> float:
    """Return -log10 of the largest error, relative to the larger of |exact| and `min_scale`."""
    actual = np.asarray(actual, float).reshape(np.shape(exact))
    error = float(np.max(np.abs(actual - exact) / np.maximum(np.abs(exact), min_scale)))
    return -math.log10(max(error, 10**-MAX_DIGITS)) if error < 1 else 0.0


def join_theta(intercept: Any, coef: Any) -> Array:
    """(1 + terms, targets), from scikit-learn's layout of coef."""
    return np.vstack([np.reshape(intercept, (1, -1)), np.atleast_2d(coef).T])


def prepend_ones(X: Array) -> Array:
    return np.column_stack([np.ones(len(X)), X])


def compute_augmented_gram(X: Array) -> Array:
    gram = np.empty((X.shape[1] + 1, X.shape[1] + 1))
    gram[0, 0], gram[1:, 1:] = len(X), X.T @ X
    gram[0, 1:] = gram[1:, 0] = np.ones(len(X)) @ X
    return gram


def expand_polynomial(X: Array, degree: int) -> Array:
    if degree == 1:
        return X
    powers = range(1, degree + 1)
    factors = (itertools.combinations_with_replacement(range(X.shape[1]), k) for k in powers)
    return np.column_stack([X[:, term].prod(axis=1) for term in itertools.chain(*factors)])


def solve_by_svd(X: Array, y: Array) -> Array:
    """The minimum-norm θ, as (1 + terms, targets): a reference for well-conditioned data only."""
    X, y = np.asarray(X, float), np.asarray(y, float).reshape(len(y), -1)
    x_mean, y_mean = X.mean(axis=0), y.mean(axis=0)
    coef = np.linalg.lstsq(X - x_mean, y - y_mean, rcond=1e-10)[0]
    return np.vstack([y_mean - x_mean @ coef, coef])


@dataclass(frozen=True)
class Problem:
    shape: Shape
    X: Array
    y: Array
    weights: Array | None
    theta: Array  # (1 + terms, targets)

    def count_digits(self, theta: Any, exact: Array | None = None) -> float:
        """Correct digits in the measure of gramfit's accuracy guarantee."""
        exact = self.theta if exact is None else exact.reshape(self.theta.shape)
        return count_correct_digits(theta, exact, self._natural_scale)

    def count_fit_digits(self, fit: Any) -> float:
        return self.count_digits(join_theta(fit.intercept, fit.coef))

    def count_estimator_digits(self, model: Any) -> float:
        return self.count_digits(join_theta(model.intercept_, model.coef_))

    def get_cached(self, key: str, compute: Callable[[], Any]) -> Any:
        """Return `compute()`, cached under `key`, for references that implementations share."""
        if key not in self._references:
            self._references[key] = compute()
        return self._references[key]

    @cached_property
    def _references(self) -> dict[str, Any]:
        return {}

    @cached_property
    def _natural_scale(self) -> Array:
        terms = expand_polynomial(self.X[:_SCALE_ROWS].astype(float), self.shape.degree)
        y_std = self.y[:_SCALE_ROWS].std(axis=0, dtype=float)
        return np.outer(1 / np.append(1, terms.std(axis=0)), y_std)

    @cached_property
    def gram(self) -> Array:
        """AᵀA for A = [1 X]. The references that use it are for well-conditioned data only."""
        return compute_augmented_gram(self.X)

    @cached_property
    def names(self) -> list[str]:
        return [f"x{j}" for j in range(self.shape.columns)]

    @cached_property
    def target_names(self) -> list[str]:
        return [TARGET] if self.y.ndim == 1 else [f"{TARGET}{k}" for k in range(self.y.shape[1])]

    @cached_property
    def fortran(self) -> Array:
        return np.asfortranarray(self.X)

    @cached_property
    def columns(self) -> dict[str, Array]:
        targets = np.asfortranarray(self.y.reshape(len(self.y), -1))
        named = zip(self.names + self.target_names, [*self.fortran.T, *targets.T], strict=True)
        return dict(named) | ({} if self.weights is None else {WEIGHT: self.weights})

    @cached_property
    def polars(self) -> Any:
        import polars

        return polars.DataFrame(self.columns)

    @cached_property
    def pandas(self) -> Any:
        import pandas

        return pandas.DataFrame(self.columns)

    @cached_property
    def pyarrow(self) -> Any:
        import pyarrow

        return pyarrow.table(self.columns)


def generate_problem(shape: Shape) -> Problem:
    problem = _generate_in_c_order(replace(shape, layout="C"))
    X = problem.X
    if shape.layout == "F":
        X = problem.fortran
    elif shape.layout == "strided":
        X = np.repeat(X, 2, axis=1)[:, ::2]
    return replace(problem, shape=shape, X=X)


@lru_cache(maxsize=2)  # the full and the warm-up data, which the next benchmark may reuse
def _generate_in_c_order(shape: Shape) -> Problem:
    rng = np.random.default_rng([shape.rows, shape.columns])
    is_paired = shape.rows >= _ROWS_PER_TERM * (shape.terms + 1)
    pairs = shape.rows // 2 if is_paired else 0
    X = _draw_rows(rng, shape.rows - pairs, shape)
    size = (shape.terms + 1, shape.targets)
    theta = rng.choice([-1, 1], size) * rng.uniform(_THETA_STEP, _MAX_THETA, size)
    _round_to_grid(theta, _THETA_STEP)
    noise = _NOISE * rng.standard_normal((len(X), shape.targets))

    # The finest grid on which any partial sum of Xθ + e still fits the type.
    largest_term = max(X.max(), -X.min(), 1) ** shape.degree
    bound = _MAX_THETA * (shape.terms * largest_term + 1) + np.abs(noise).max()
    bits = np.finfo(shape.dtype).nmant - math.ceil(math.log2(bound / _THETA_STEP))
    _round_to_grid(X, 2.0 ** -(bits // shape.degree))
    _round_to_grid(noise, 2.0**-bits)
    if is_paired:
        noise[pairs:] = 0  # an unpaired row has no residual
    fitted = expand_polynomial(X, shape.degree) @ theta[1:] + theta[0]

    X = np.concatenate([X, X[:pairs]], dtype=shape.dtype)
    y = np.concatenate([fitted + noise, (fitted - noise)[:pairs]], dtype=shape.dtype)
    weights = None
    if shape.weighted:
        weights = np.resize(rng.uniform(0.5, 2, len(fitted)), shape.rows).astype(shape.dtype)
    if not is_paired:
        theta = solve_by_svd(expand_polynomial(X, shape.degree), y)
    return Problem(shape, X, y[:, 0] if shape.targets == 1 else y, weights, theta)


def _draw_rows(rng: np.random.Generator, rows: int, shape: Shape) -> Array:
    if shape.degree > 1:
        return rng.uniform(-1, 1, (rows, shape.columns))
    X = rng.standard_normal((rows, shape.columns))
    if shape.condition > 1:
        rotation = np.linalg.qr(rng.standard_normal((shape.columns, shape.columns)))[0]
        X = X @ (np.geomspace(1, 1 / shape.condition, shape.columns)[:, None] * rotation)
    X += rng.uniform(-1, 1, shape.columns)
    return X


def _round_to_grid(values: Array, step: float) -> None:
    values /= step
    np.rint(values, out=values)
    values *= step
