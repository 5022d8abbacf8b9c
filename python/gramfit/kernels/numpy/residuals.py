"""Cost, gradient and predictions."""

from dataclasses import replace

import numpy as np

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.panel import pack_panel
from gramfit.core.row_block import RowBlock
from gramfit.core.threads import map_ordered, split_range
from gramfit.core.types import Float64Array
from gramfit.kernels.numpy.blocks import get_block_rows, sum_blocks
from gramfit.kernels.protocol import ResidualSums


def _compute_residual_sums(
    block: RowBlock,
    transform: ColumnTransform,
    coefficients: Float64Array,
    threads: int | None,
    gradient_rows: int,
) -> ResidualSums:
    size, targets = coefficients.shape

    def compute_block_sums(part: RowBlock) -> Float64Array:
        panel = pack_panel(part, transform)
        residuals = coefficients.T @ panel[:size] - panel[size:]
        gradient = panel[:gradient_rows] @ residuals.T
        squares = np.einsum("ij,ij->i", residuals, residuals)
        return np.concatenate([[panel[0] @ panel[0]], squares, gradient.ravel()])

    length = 1 + targets * (1 + gradient_rows)
    total = sum_blocks(block, get_block_rows(transform), threads, length, compute_block_sums).hi
    gradient = total[1 + targets :].reshape(gradient_rows, targets)
    return ResidualSums(total[1 : 1 + targets], gradient, float(total[0]))


def compute_cost(
    block: RowBlock, transform: ColumnTransform, coefficients: Float64Array, threads: int | None
) -> tuple[Float64Array, float]:
    sums = _compute_residual_sums(block, transform, coefficients, threads, 0)
    return sums.squares, sums.weight


def compute_cost_and_gradient(
    block: RowBlock, transform: ColumnTransform, coefficients: Float64Array, threads: int | None
) -> ResidualSums:
    return _compute_residual_sums(
        block, transform, coefficients, threads, transform.design_column_count
    )


def compute_predictions(
    block: RowBlock, transform: ColumnTransform, coefficients: Float64Array, threads: int | None
) -> tuple[Float64Array, bool]:
    variables, transform = RowBlock(block.x), replace(transform, weight_exponent=0)
    out = np.empty((block.n_rows, transform.n_targets))
    shift = transform.shift[transform.terms.n_variables :]

    def predict_rows(rows: slice) -> bool:
        with np.errstate(all="ignore"):
            panel = pack_panel(variables.select_rows(rows), transform)
            out[rows] = np.ldexp(panel.T @ coefficients, transform.target_exponent) + shift
        return bool(np.isfinite(out[rows]).all())

    finite = list(
        map_ordered(predict_rows, split_range(block.n_rows, get_block_rows(transform)), threads)
    )
    return out, all(finite)
