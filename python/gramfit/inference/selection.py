"""The choice between dense inference and inference for eliminated dummies."""

import math

from gramfit.core.options import FitOptions
from gramfit.core.solution import Solution
from gramfit.kernels import Backend
lazy from gramfit.inference.dense import DenseInference
lazy from gramfit.inference.elimination.inference import EliminationInference
lazy from gramfit.inference.elimination.statistics import (
    center_eliminated_r2,
    compute_eliminated_condition,
)
lazy from gramfit.inference.protocol import Inference, RobustCovariance
lazy from gramfit.inference.r_squared import center_r2
lazy from gramfit.solvers.condition import compute_condition_number


def select_inference(
    solution: Solution, options: FitOptions, backend: Backend, covariance: RobustCovariance | None
) -> Inference:
    """Return the sampling distribution of the coefficients, or raise InferenceError."""
    implementation = EliminationInference if solution.elimination else DenseInference
    return implementation(solution, options, backend, covariance)


def finalize_r2(solution: Solution, options: FitOptions, backend: Backend) -> Solution:
    """Center the R² of a `solution` without an intercept, if its terms span a constant."""
    if solution.elimination:
        return center_eliminated_r2(solution, options, backend)
    return center_r2(solution, backend, options.threads)


def compute_condition(solution: Solution, options: FitOptions, backend: Backend) -> float:
    """Return the condition number of the retained terms, or NaN if `solution` has no factor."""
    if solution.elimination:
        return compute_eliminated_condition(solution, options, backend)
    return math.nan if solution.factor is None else compute_condition_number(solution.factor)
