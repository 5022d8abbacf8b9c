from typing import Any

from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.polynomial_terms import PolynomialTerms
from gramfit.core.row_block import RowBlock
from gramfit.core.types import Float64Array

# intercept, ridge, share, degree, interactions, threads
type Settings = tuple[bool, float, bool, int, bool, int | None]

def fit_arrays(
    X: Any, y: Any, weights: Any, settings: Settings, /
) -> tuple[Float64Array, bool, object] | None: ...
def fit_columns(
    columns: list[Any], y: Any, weights: Any, settings: Settings, /
) -> tuple[Float64Array, bool, object] | None: ...
def compute_array_objective(
    X: Any, y: Any, weights: Any, theta: Float64Array, with_gradient: bool, settings: Settings, /
) -> tuple[float, Float64Array] | None: ...
def accumulate_moments(
    block: RowBlock, terms: PolynomialTerms, is_double_double: bool, threads: int | None, /
) -> tuple[Any, ...] | None: ...
def fit_normal_equation(
    block: RowBlock, storage_epsilon: Float64Array, settings: Settings, /
) -> object: ...
def solve_moments(moments: MomentMatrix, settings: Settings, /) -> object | None: ...
def get_fields(handle: object, /) -> dict[str, Any]: ...
