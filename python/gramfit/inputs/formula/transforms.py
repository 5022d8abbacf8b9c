"""`center`, `scale`, `poly` and `bs`. Their state is a tuple of floats from the training rows."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np
lazy from scipy.interpolate import BSpline

from gramfit.core.options import check_choice, validate_flag, validate_integer
from gramfit.core.polynomial_terms import MAX_DEGREE
from gramfit.core.types import Float64Array
from gramfit.inputs.formula.operations import Values
from gramfit.inputs.formula.statistics import Passes, Reduction, compute_quantiles, compute_summary

type State = tuple[float, ...]

MAX_SPLINE_COLUMNS = 200
_MIN_POLYNOMIAL_NORM = 1e-7  # of the next polynomial, relative to the previous one


class Transform(Protocol):
    """A function of one column and a State. The fields of an implementation are its parameters."""

    @property
    def basis_size(self) -> int | None:
        """The number of columns of a basis, or None if the result is a vector."""
        return None

    def get_fixed_state(self) -> State | None:
        """Return the state if the parameters determine it, or None if it needs training."""
        return None

    def get_domain(self, state: State) -> tuple[float, float] | None:
        """Return the bounds outside which an argument is an error, if there are any."""
        return None

    def compute_state(self) -> Passes[State]:
        """Return the state for the training rows, or raise a ValueError if there is none."""

    def is_valid_state(self, state: State) -> bool:
        """Return whether `compute_state` could have returned these finite numbers."""

    def apply(self, values: Values, state: State) -> Values:
        """Return a vector, or for a basis an array of shape (basis_size, rows)."""


@dataclass(frozen=True)
class Center(Transform):
    """x - mean. The state is (mean,)."""

    def compute_state(self) -> Passes[State]:
        return ((yield from compute_summary()).mean,)

    def is_valid_state(self, state: State) -> bool:
        return len(state) == 1

    def apply(self, values: Values, state: State) -> Values:
        return values - state[0]


@dataclass(frozen=True, kw_only=True)
class Scale(Transform):
    """(x - mean) / standard deviation. The state is those two."""

    ddof: int = 1

    def __post_init__(self) -> None:
        validate_integer("ddof", self.ddof, 0, 1)

    def compute_state(self) -> Passes[State]:
        summary = yield from compute_summary()
        if not summary.norm:
            raise ValueError("Its argument is constant, so the standard deviation is 0.")
        return summary.mean, summary.norm / math.sqrt(summary.row_count - self.ddof)

    def is_valid_state(self, state: State) -> bool:
        return len(state) == 2 and state[1] > 0

    def apply(self, values: Values, state: State) -> Values:
        return (values - state[0]) / state[1]


@dataclass(frozen=True)
class Polynomial(Transform):
    """Polynomials that are orthonormal on the training rows, or with `raw` the powers of x.

    With u = (x - mean) / scale, q₀ = 1 and a₀ = 0, bₖ·qₖ = (u - aₖ₋₁)·qₖ₋₁ - bₖ₋₁·qₖ₋₂. Column k
    is qₖ / √n. The state is (mean, scale, √n, a₁, b₁, a₂, b₂, ..).
    """

    degree: int = 1
    raw: bool = False

    def __post_init__(self) -> None:
        validate_integer("degree", self.degree, 1, MAX_DEGREE)
        validate_flag("raw", self.raw)

    @property
    def basis_size(self) -> int:
        return self.degree

    def get_fixed_state(self) -> State | None:
        return () if self.raw else None

    def compute_state(self) -> Passes[State]:
        summary = yield from compute_summary()
        root = math.sqrt(summary.row_count)
        state: State = (summary.mean, summary.norm / root or 1.0, root)
        for degree in range(1, self.degree + 1):
            squares, moment = yield Reduction(partial(_sum_next_polynomial, state), np.add)
            if not (norm := math.sqrt(squares) / root) > _MIN_POLYNOMIAL_NORM:
                raise ValueError(
                    f"Its argument has only {degree} distinct value{'s' * (degree > 1)}, and the "
                    "degree must be less than that."
                )
            state += (float(moment / squares), norm)
        return state

    def is_valid_state(self, state: State) -> bool:
        return len(state) == 3 + 2 * self.degree and min(state[1], *state[2::2]) > 0

    def apply(self, values: Values, state: State) -> Values:
        if self.raw:
            return np.array([values**power for power in range(1, self.degree + 1)])
        return np.array(_evaluate_polynomials(values, state)[1]) / state[2]


def _evaluate_polynomials(values: Values, state: State) -> tuple[Values, list[Values]]:
    """Return u, and q₁, q₂, .. for as many (a, b) as `state` has."""
    u = (values - state[0]) / state[1]
    polynomials, previous_a, previous_b = [np.zeros_like(u), np.ones_like(u)], 0.0, 0.0
    for a, b in zip(state[3::2], state[4::2], strict=True):
        polynomials.append(((u - previous_a) * polynomials[-1] - previous_b * polynomials[-2]) / b)
        previous_a, previous_b = a, b
    return u, polynomials[2:]


def _sum_next_polynomial(state: State, values: Values) -> Float64Array:
    """Return Σ p² and Σ u·p² for the next polynomial p, before it is normalized."""
    u, polynomials = _evaluate_polynomials(values, (*state, 0.0, 1.0))
    squares = np.square(polynomials[-1])
    return np.array([squares.sum(), (u * squares).sum()], np.float64)


@dataclass(frozen=True)
class Spline(Transform):
    """B-splines without the first. The state is (lower bound, interior knots.., upper bound)."""

    df: int | None = None
    knots: tuple[float, ...] | None = None
    degree: int = 3
    lower_bound: float | None = None
    upper_bound: float | None = None
    extrapolation: str = "raise"

    def __post_init__(self) -> None:
        validate_integer("degree", self.degree, 0, MAX_DEGREE)
        check_choice("extrapolation", self.extrapolation, ("raise", "extend", "clip"))
        if self.df is not None and self.knots is not None:
            raise ValueError("Pass df or knots, not both.")
        if not isinstance(self.knots, tuple | None):
            raise ValueError(f"knots must be a list of numbers, not {self.knots!r}.")
        bounds = [bound for bound in (self.lower_bound, self.upper_bound) if bound is not None]
        for value in (*bounds, *(self.knots or ())):
            if type(value) not in (int, float):
                raise ValueError(f"Knots and bounds must be numbers, not {value!r}.")
        validate_integer("df", self.basis_size, max(1, self.degree), MAX_SPLINE_COLUMNS)
        self.get_fixed_state()

    @property
    def basis_size(self) -> int:
        return self.degree + len(self.knots or ()) if self.df is None else self.df

    def get_fixed_state(self) -> State | None:
        if self.lower_bound is None or self.upper_bound is None or self._quantile_count:
            return None
        return self._make_state(self.lower_bound, self.knots or (), self.upper_bound)

    def get_domain(self, state: State) -> tuple[float, float] | None:
        return (state[0], state[-1]) if self.extrapolation == "raise" else None

    def compute_state(self) -> Passes[State]:
        summary = yield from compute_summary()
        lower = summary.minimum if self.lower_bound is None else self.lower_bound
        upper = summary.maximum if self.upper_bound is None else self.upper_bound
        knots = self.knots or ()
        if self._quantile_count:
            probabilities = np.linspace(0, 1, self._quantile_count + 2)[1:-1]
            knots = tuple((yield from compute_quantiles(probabilities, lower, upper)))
        return self._make_state(lower, knots, upper)

    def is_valid_state(self, state: State) -> bool:
        has_length = len(state) == self.basis_size - self.degree + 2
        is_sorted = list(state) == sorted(state)
        return has_length and is_sorted and state[0] < state[1] and state[-2] < state[-1]

    def apply(self, values: Values, state: State) -> Values:
        values = values.astype(np.float64, copy=False)
        if self.extrapolation == "clip":
            values = np.clip(values, state[0], state[-1])
        knots, size = np.pad(state, self.degree, "edge"), self.basis_size + 1
        basis: Values = BSpline.construct_fast(knots, np.eye(size), self.degree)(values).T
        return basis[1:]

    @property
    def _quantile_count(self) -> int:
        return 0 if self.df is None else self.df - self.degree

    def _make_state(self, lower: float, knots: State, upper: float) -> State:
        state = tuple(map(float, (lower, *sorted(knots), upper)))
        if not self.is_valid_state(state):
            raise ValueError(
                f"The knots {list(state[1:-1])} must lie strictly between the bounds {state[0]} "
                f"and {state[-1]}. Pass a smaller df, or other knots or bounds."
            )
        return state


TRANSFORMS: dict[str, type[Center | Scale | Polynomial | Spline]] = {
    "center": Center,
    "scale": Scale,
    "poly": Polynomial,
    "bs": Spline,
}
