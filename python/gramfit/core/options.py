"""The options of a fit, validated once."""

import math
import numbers
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache
from typing import Any, ClassVar

import numpy as np

from gramfit.core.huber import Huber, validate_loss
from gramfit.core.polynomial_terms import MAX_DEGREE, PolynomialTerms, get_polynomial_terms
from gramfit.core.term_values import PenaltyOption, TermValues

SOLVER_NAMES = ("auto", "normal", "gd", "cg")
COVARIANCES = ("classical", "HC0", "HC1", "HC2", "HC3")
HAC_COVARIANCES = ("Newey-West", "Driscoll-Kraay")
MAX_LAGS = 10**9
# The options that the compiled shortcut reads. Every other one must have its default.
_COMPILED_OPTIONS = ("intercept", "ridge", "degree", "interactions", "redundant", "threads")


class SolverSettings:
    """The base of objects that name a solver and hold its settings, such as GradientDescent."""

    solver_name: ClassVar[str]


class CovarianceSettings:
    """The base of objects that name a covariance and hold its settings, such as NeweyWest."""

    kind: ClassVar[str]
    lags: int | None
    __hash__ = None  # type: ignore[assignment]  # keeps the labels out of the cache of options

    def __post_init__(self) -> None:
        if self.lags is not None:
            object.__setattr__(self, "lags", validate_integer("lags", self.lags, 0, MAX_LAGS))


def check_choice(field: str, value: Any, choices: tuple[Any, ...]) -> None:
    if not (isinstance(value, str | None) and value in choices):
        raise ValueError(f"{field} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def validate_flag(field: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{field} must be True or False, not {value!r}.")
    return bool(value)


def validate_integer(field: str, value: Any, minimum: int, maximum: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{field} must be an integer, not {value!r}.")
    number = int(value)
    if number < minimum or (maximum is not None and number > maximum):
        limits = (
            f"at least {minimum}"
            if maximum is None
            else f"from {minimum} to the limit of {maximum}"
        )
        raise ValueError(f"{field} must be {limits}, not {number}.")
    return number


def validate_number(field: str, value: Any, *, allow_zero: bool) -> float:
    """A finite number above zero, or at least zero."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{field} must be a number, not {value!r}.")
    number = float(value)
    if not math.isfinite(number) or number < 0 or (number == 0 and not allow_zero):
        bound = "at least 0" if allow_zero else "above 0"
        raise ValueError(f"{field} must be finite and {bound}, not {number!r}.")
    return number


def validate_penalty(field: str, value: Any) -> PenaltyOption:
    """Return a number of at least zero, or such numbers by term."""
    if isinstance(value, numbers.Number | str | np.bool_ | None):
        return validate_number(field, value, allow_zero=True)
    return TermValues.from_argument(field, value)


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """The keywords of `gramfit.fit` that describe the model and how to solve it."""

    intercept: bool = True
    ridge: PenaltyOption = 0.0
    lasso: PenaltyOption = 0.0
    standardize: bool = False
    loss: str | Huber = "squared"  # "huber" is replaced by Huber()
    degree: int = 1
    interactions: bool = True
    positive: bool = False
    missing: str = "raise"
    redundant: str = "share"
    cov: str = "classical"  # CovarianceSettings are replaced by their `kind` and `lags`
    lags: int | None = None
    solver: str | SolverSettings = "auto"
    threads: int | None = None

    def __post_init__(self) -> None:
        cleaned = {
            "intercept": validate_flag("intercept", self.intercept),
            "interactions": validate_flag("interactions", self.interactions),
            "positive": validate_flag("positive", self.positive),
            "ridge": validate_penalty("ridge", self.ridge),
            "lasso": validate_penalty("lasso", self.lasso),
            "standardize": validate_flag("standardize", self.standardize),
            "loss": validate_loss(self.loss),
            "degree": validate_integer("degree", self.degree, 1, MAX_DEGREE),
        }
        if self.threads is not None:
            cleaned["threads"] = validate_integer("threads", self.threads, 1)
        if isinstance(settings := vars(self)["cov"], CovarianceSettings):
            self.__dict__.update(cov=settings.kind, lags=settings.lags)
        self.__dict__.update(cleaned)
        check_choice("missing", self.missing, ("raise", "drop"))
        check_choice("redundant", self.redundant, ("share", "drop", "raise"))
        if not (isinstance(self.cov, str) and self.cov in COVARIANCES + HAC_COVARIANCES):
            raise ValueError(
                f"cov must be one of {', '.join(map(repr, COVARIANCES))}, gramfit.NeweyWest(...) "
                f"or gramfit.DriscollKraay(...), not {self.cov!r}."
            )
        if not isinstance(self.solver, SolverSettings):
            check_choice("solver", self.solver, SOLVER_NAMES)

    @cached_property
    def allows_compiled_shortcut(self) -> bool:
        """Whether the C++ normal equation implements every option that is not at its default."""
        return self.has_uniform_ridge and all(
            getattr(self, field.name) == field.default
            for field in fields(self)
            if field.name not in _COMPILED_OPTIONS
            and (field.name, self.solver) != ("solver", "normal")
        )

    @cached_property
    def allows_table_shortcut(self) -> bool:
        """`allows_compiled_shortcut` for a frame, whose reader applies `missing` itself."""
        return self.with_missing("raise").allows_compiled_shortcut

    @property
    def is_penalized(self) -> bool:
        """Whether any term has a penalty. Every level of a categorical column then has a dummy."""
        return bool(self.ridge or self.lasso)

    @property
    def has_uniform_ridge(self) -> bool:
        """Whether `ridge` is one number, which applies to every term as it is."""
        return isinstance(self.ridge, float) and not (self.standardize and self.ridge)

    def get_uniform_ridge(self, user: str) -> float:
        """Return `ridge`, or raise ValueError if `user`, such as a function, cannot apply it."""
        if not self.has_uniform_ridge or isinstance(self.ridge, TermValues):
            raise ValueError(f"{user} takes one ridge for all terms, and no standardize=True.")
        return self.ridge

    def check_squared_loss(self, feature: str, remedy: str = "Leave loss out.") -> None:
        """Raise ValueError unless the loss is that of least squares, which `feature` assumes."""
        if self.loss != "squared":
            raise ValueError(f"The Huber loss cannot be combined with {feature}. {remedy}")

    @property
    def solver_name(self) -> str:
        return self.solver if isinstance(self.solver, str) else self.solver.solver_name

    def get_terms(self, n_variables: int) -> PolynomialTerms:
        return get_polynomial_terms(n_variables, self.degree, self.interactions)

    def with_missing(self, missing: str | None) -> FitOptions:
        return self if missing in (None, self.missing) else replace(self, missing=missing)


_make_cached_options = lru_cache(maxsize=64, typed=True)(FitOptions)


def get_options(**keywords: Any) -> FitOptions:
    """Return FitOptions(**keywords) from a cache, since validation takes as long as a small fit."""
    try:
        return _make_cached_options(**keywords)
    except TypeError:  # a value is unhashable or invalid: FitOptions reports which
        pass
    return FitOptions(**keywords)
