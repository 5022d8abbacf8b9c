"""The settings of gradient descent."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gramfit.core.options import (
    SolverSettings,
    check_choice,
    validate_flag,
    validate_integer,
    validate_number,
)
from gramfit.inputs.arrays import read_array

SCALINGS = ("std", "range", None)
_MAX_STEPS = 2**62  # the compiled loop counts in 64 bits


@dataclass(frozen=True)
class GradientDescent(SolverSettings):
    """Settings for batch gradient descent, to pass as `solver` to `gramfit.fit`.

    Whichever criterion stops a run, `fit.converged` says whether it has 6 correct digits.

    Args:
        learning_rate: α, used as given, or "auto" for a fast, stable one from the curvature.
        scaling: Steps are taken on centered terms divided by their "std" or "range". None takes
            them on the terms as they are. Results are always in the data's own units.
        max_iter: The maximum number of steps.
        tol: Stop when the relative error of every coefficient is below this. None, with no
            `cost_tol`, takes exactly `max_iter` steps.
        cost_tol: Stop when a step changes J by less than this. It overrides `tol`.
        start: The first θ, in the form of `fit.theta`. The default is zero.
        progress: Show a progress bar. It needs the extra gramfit[progress].
        route: "moments", "samples" for one pass over the rows per step, or "auto" for the faster.

    Raises:
        TypeError, ValueError: If a setting has the wrong type or is out of range.
    """

    solver_name = "gd"

    learning_rate: float | str = "auto"
    scaling: str | None = "std"
    max_iter: int = 3_000_000
    tol: float | None = 1e-10
    cost_tol: float | None = None
    start: Any = None
    progress: bool = False
    route: str = "auto"

    def __post_init__(self) -> None:
        check_choice("scaling", self.scaling, SCALINGS)
        check_choice("route", self.route, ("auto", "moments", "samples"))
        cleaned: dict[str, Any] = {
            "max_iter": validate_integer("max_iter", self.max_iter, 1, _MAX_STEPS),
            "progress": validate_flag("progress", self.progress),
        }
        rate = self.learning_rate
        if not isinstance(rate, str):
            cleaned["learning_rate"] = validate_number("learning_rate", rate, allow_zero=False)
        elif rate != "auto":
            raise ValueError(f'learning_rate must be a number or "auto", not {rate!r}.')
        for field in ("tol", "cost_tol"):
            if getattr(self, field) is not None:
                cleaned[field] = validate_number(field, getattr(self, field), allow_zero=False)
        if self.start is not None:
            cleaned["start"] = _freeze_start(self.start)
        self.__dict__.update(cleaned)

    @property
    def has_tolerance(self) -> bool:
        """Whether `tol` or `cost_tol` can stop a run before `max_iter`."""
        return self.tol is not None or self.cost_tol is not None

    @property
    def fixed_rate(self) -> float | None:
        """`learning_rate`, or None for "auto"."""
        return None if isinstance(self.learning_rate, str) else self.learning_rate


def _freeze_start(start: Any) -> tuple[Any, ...]:
    """Return `start` as tuples, so that settings are immutable, comparable and hashable."""
    columns, is_vector = read_array(start, "start")
    values = columns.values.astype(np.float64)
    if columns.mask is not None or not np.isfinite(values).all():
        raise ValueError("start has NaN, infinity or a missing value.")
    return tuple(values[:, 0].tolist()) if is_vector else tuple(map(tuple, values.tolist()))
