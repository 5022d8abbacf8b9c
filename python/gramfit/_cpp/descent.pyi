from collections.abc import Callable

from gramfit.core.options import FitOptions, SolverSettings
from gramfit.core.solution import Solution
from gramfit.core.types import Float64Array, Int64Array

# Returns stop, converged, learning rate, stable rate, theta, transformed coefficients, metrics, and
# the cost, path and steps of the history.
def run_gradient_descent(
    exact: Solution,
    column_range: tuple[Float64Array, Float64Array] | None,
    options: FitOptions,
    settings: SolverSettings,
    start: Float64Array,
    max_history_values: int,
    progress: Callable[[int], None] | None,
    /,
) -> tuple[
    int,
    bool,
    float,
    float,
    Float64Array,
    Float64Array,
    Float64Array,
    Float64Array,
    Float64Array,
    Int64Array,
]: ...
