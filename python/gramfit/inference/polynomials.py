"""Evaluating many polynomials on blocks of rows, beyond float64 where their terms cancel."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.double_double import (
    DoubleDouble,
    multiply_split,
    to_double_double,
)
from gramfit.core.panel import pack_panel
from gramfit.core.row_block import RowBlock
from gramfit.core.threads import map_ordered
from gramfit.core.types import Int64Array, Precision, RealArray
from gramfit.design.selection import is_coded
from gramfit.inputs.dataset import Dataset
from gramfit.kernels import Backend
lazy from gramfit.design.coded_rows import CodedPolynomials, CodedRows

MAX_FLOAT64_CANCELLATION = 1e6  # float64 keeps 10 digits of a sum whose terms are this much larger
_BLOCK_VALUES = 1 << 19  # fits the last-level cache, and amortizes the Python overhead of a block
_MIN_ROWS_PER_COLUMN = 2  # amortizes the square matrices that each block produces


class CodedBlock:
    """The members of a RowBlock that inference reads, for rows that keep their codes."""

    def __init__(self, rows: CodedRows) -> None:
        self.rows, self.base = rows, rows.base.read_block(slice(None))
        self.y, self.weights, self.n_rows = self.base.y, self.base.weights, self.base.n_rows

    def select_rows(self, index: Int64Array) -> RowBlock:
        """Return the rows at `index`, with their dummies."""
        return self.rows.dataset.select_rows(index).read_block(slice(None))


type ActiveRows = RowBlock | CodedBlock


def pack_unweighted(block: RowBlock, transform: ColumnTransform, precision: Precision) -> RealArray:
    """Return the design columns and then the targets of `block`, as (columns, rows)."""
    return pack_panel(RowBlock(block.x, block.y), replace(transform, weight_exponent=0), precision)


class Polynomials:
    """The columns of `groups`, which each have shape (design columns, polynomials), side by side.

    With `use_double_double`, values keep about 21 digits of their terms instead of 16.
    """

    def __init__(
        self, transform: ColumnTransform, groups: Sequence[RealArray], *, use_double_double: bool
    ) -> None:
        high, low = zip(*((g.hi, g.lo) for g in map(to_double_double, groups)), strict=True)
        self.transform, self.use_double_double = transform, use_double_double
        self._coefficients = DoubleDouble(np.hstack(high), np.hstack(low))
        # For the prediction kernel, each polynomial is a target with no shift and no scale.
        count, zeros = transform.terms.n_variables, np.zeros(self._coefficients.shape[1], np.int64)
        shift = np.append(transform.shift[:count], zeros * 0.0)
        exponent = np.append(transform.exponent[:count], zeros)
        self._output_transform = ColumnTransform(transform.terms, shift, exponent)

    def reads_codes(self, dataset: Dataset) -> bool:
        """Whether `map_blocks` looks up the levels of `dataset` instead of expanding dummies."""
        terms = self.transform.terms
        if self.use_double_double or not is_coded(dataset, terms):
            return False
        return not CodedRows(dataset, terms).requires_expansion(self.transform)

    def map_blocks[Result](
        self,
        map_block: Callable[[slice | Int64Array, ActiveRows, RealArray, int | None], Result],
        dataset: Dataset,
        backend: Backend,
        threads: int | None,
    ) -> Iterator[Result]:
        """Yield map_block(row indices, active rows, values, threads) for each block, in order.

        `values` has the shape (rows, polynomials). Blocks without an active row are skipped.
        """
        width, reads_codes = self.transform.design_column_count, self.reads_codes(dataset)
        if reads_codes:
            stored = CodedRows(dataset, self.transform.terms).base
            width = self._coefficients.shape[1] + sum(part.shape[1] for part in stored.x)
        row_count = max(_MIN_ROWS_PER_COLUMN * width, _BLOCK_VALUES // width)
        ranges = dataset.split_rows(row_count * sum(b.shape[1] for b in dataset.column_blocks))
        block_threads = threads if len(ranges) == 1 else 1
        evaluate = self._evaluate_codes if reads_codes else self._evaluate_columns

        def run_block(rows: slice) -> list[Result]:
            weights = dataset.read_weights(rows)
            active = None if weights is None or weights.all() else np.flatnonzero(weights)
            if active is not None and not len(active):
                return []
            with np.errstate(all="ignore"):
                block, values = evaluate(dataset, rows, active, backend, block_threads)
                indices = rows if active is None else rows.start + active
                return [map_block(indices, block, values, block_threads)]

        return (result for results in map_ordered(run_block, ranges, threads) for result in results)

    def _evaluate_columns(
        self,
        dataset: Dataset,
        rows: slice,
        active: Int64Array | None,
        backend: Backend,
        threads: int | None,
    ) -> tuple[ActiveRows, RealArray]:
        block = dataset.read_block(rows)
        block = block if active is None else block.select_rows(active)
        variables = RowBlock(block.x)
        if self.use_double_double:
            columns = pack_unweighted(variables, self.transform, Precision.DOUBLE_DOUBLE)
            return block, multiply_split(columns.T, self._coefficients)
        arguments = self._output_transform, self._coefficients.hi, threads
        return block, backend.kernels.compute_predictions(variables, *arguments)[0]

    def _evaluate_codes(
        self,
        dataset: Dataset,
        rows: slice,
        active: Int64Array | None,
        backend: Backend,
        threads: int | None,
    ) -> tuple[ActiveRows, RealArray]:
        part = dataset.select_rows(rows)
        part = part if active is None else part.select_rows(active)
        block = CodedBlock(CodedRows(part, self.transform.terms))
        polynomials = CodedPolynomials(block.rows, self._output_transform, self._coefficients.hi)
        return block, polynomials.evaluate(slice(None), block.base, backend, threads)
