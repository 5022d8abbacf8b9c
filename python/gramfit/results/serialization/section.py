"""The interface through which a feature adds its state to a saved fit."""

from collections.abc import Callable
from typing import NamedTuple

from gramfit.core.options import FitOptions
from gramfit.core.solution import Solution
from gramfit.inference.protocol import RobustCovariance
from gramfit.inputs.schema import Schema
from gramfit.results.serialization.fields import Fields, Json


class FitParts(NamedTuple):
    """The arguments of `Fit.from_solution`."""

    solution: Solution
    options: FitOptions
    schema: Schema
    backend: str
    robust_covariance: RobustCovariance | None = None


class Section(NamedTuple):
    """One optional member of a file's "sections" object. `restore` is the inverse of `extract`.

    Attributes:
        name: The key of the section.
        extract: Returns None if the fit does not use the feature. Otherwise it returns the
            section's fields, and the parts with the feature's options and state at their defaults.
        restore: Returns the parts with the feature's options and state read from the fields.
    """

    name: str
    extract: Callable[[FitParts], tuple[Json, FitParts] | None]
    restore: Callable[[Fields, FitParts], FitParts]
