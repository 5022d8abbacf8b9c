"""The C++ kernels. See kernels.protocol."""

from gramfit._cpp import kernels as compiled
from gramfit.core.column_transform import ColumnTransform
from gramfit.core.row_block import RowBlock
from gramfit.core.types import Float64Array, Precision, RealArray
from gramfit.kernels.cpp import solvers as solvers
from gramfit.kernels.cpp.solvers import to_real_array
from gramfit.kernels.protocol import MomentSums, ResidualSums

compute_column_range = compiled.compute_column_range
get_instruction_set = compiled.get_instruction_set
list_instruction_sets = compiled.list_instruction_sets
set_instruction_set = compiled.set_instruction_set

get_instruction_set()  # raises at import if GRAMFIT_ISA is unsupported


def describe() -> str:
    return f"instruction set {get_instruction_set()}, of {', '.join(list_instruction_sets())}"


def compute_moments(
    block: RowBlock, transform: ColumnTransform, precision: Precision, threads: int | None
) -> MomentSums:
    products, squares, n_rows, max_weight = compiled.compute_moments(
        block, transform, precision is Precision.DOUBLE_DOUBLE, threads
    )
    return MomentSums(to_real_array(products), to_real_array(squares)[0], n_rows, max_weight)


def compute_cost(
    block: RowBlock, transform: ColumnTransform, coefficients: Float64Array, threads: int | None
) -> tuple[Float64Array, float]:
    squares, _, weight = compiled.compute_residual_sums(
        block, transform, coefficients, False, threads
    )
    return squares, weight


def compute_cost_and_gradient(
    block: RowBlock, transform: ColumnTransform, coefficients: Float64Array, threads: int | None
) -> ResidualSums:
    return ResidualSums(
        *compiled.compute_residual_sums(block, transform, coefficients, True, threads)
    )


def compute_predictions(
    block: RowBlock, transform: ColumnTransform, coefficients: Float64Array, threads: int | None
) -> tuple[Float64Array, bool]:
    values, is_finite = compiled.Predictor(transform, coefficients).predict_block(block, threads)
    return values.T, is_finite


def factorize_cholesky(
    gram: RealArray, pivot_tolerance: Float64Array, threads: int | None
) -> RealArray:
    return to_real_array(compiled.factorize_cholesky(gram, pivot_tolerance, threads))


def solve_triangular(
    cholesky_factor: RealArray, right_hand_side: RealArray, transposed: bool
) -> RealArray:
    return to_real_array(compiled.solve_triangular(cholesky_factor, right_hand_side, transposed))
