"""The moments by level of rows in memory, whether their dummies are codes or sparse columns."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from gramfit.core.coded_layout import CodedLayout, CodedMoments
from gramfit.core.level_moments import LevelMoments
from gramfit.core.polynomial_terms import get_polynomial_terms
from gramfit.core.types import Precision
from gramfit.design.protocol import DesignMatrix
from gramfit.inputs.arrays import ArrayColumns
from gramfit.inputs.coded_columns import CodedColumns
from gramfit.inputs.column_block import ColumnBlock
from gramfit.inputs.schema import Schema
from gramfit.inputs.sparse import SparseColumns
from gramfit.kernels import Backend
lazy from gramfit.design.level_sums import compute_level_moments
lazy from gramfit.design.one_hot import encode_one_hot_blocks


class CodedSource:
    """The rows of `design` at degree 1. A dummy times a numeric column counts as numeric."""

    def __init__(self, design: DesignMatrix, backend: Backend, threads: int | None) -> None:
        self._design, self._backend, self._threads = design, backend, threads
        self._moments: CodedMoments | None = None

    @cached_property
    def layout(self) -> CodedLayout | None:
        """None if no column is categorical."""
        layout = CodedLayout.from_widths(
            (block.shape[1], dummies.has_baseline if (dummies := _get_dummies(block)) else None)
            for block in self._blocks
        )
        return layout if layout.ranges else None

    def get_moments(self, precision: Precision) -> CodedMoments:
        """Return the moments in at least `precision`, which are cached.

        Raises:
            ValueError: If a value is invalid, or no row is active.
        """
        moments = self._moments
        if not moments or not (
            precision is Precision.FLOAT64 or moments.levels.numeric.is_double_double
        ):
            moments = self._moments = self._compute_moments(precision)
        return moments

    def _compute_moments(self, precision: Precision) -> CodedMoments:
        dataset = self._design.dataset
        assert self.layout is not None
        codes = [dummies.level_codes for block in self._blocks if (dummies := _get_dummies(block))]
        blocks = tuple(block for block in self._blocks if not _get_dummies(block))
        terms = get_polynomial_terms(sum(block.shape[1] for block in blocks))
        numeric = replace(
            dataset,
            x=blocks or (ArrayColumns(np.empty((dataset.n_rows, 0))),),
            schema=Schema(terms.count, dataset.schema.n_targets),
        )
        try:
            levels = compute_level_moments(
                numeric, codes, terms, precision, self._backend, self._threads
            )
        except ValueError:
            self._validate()  # raises the same error with the user's column names
            raise
        if levels is None:
            raise ValueError(dataset.describe_empty())
        return CodedMoments(_remove_product_shifts(levels, blocks), self.layout)

    @cached_property
    def _blocks(self) -> tuple[ColumnBlock, ...]:
        blocks = self._design.dataset.x
        if isinstance(blocks[0], SparseColumns):
            return encode_one_hot_blocks(blocks[0]) or blocks
        return blocks

    def _validate(self) -> None:
        if self._design.is_sparse:
            self._design.compute_column_statistics()
        else:
            self._design.dataset.validate()


def _get_dummies(block: ColumnBlock) -> CodedColumns | None:
    return block if isinstance(block, CodedColumns) and block.multiplier is None else None


def _remove_product_shifts(levels: LevelMoments, blocks: tuple[ColumnBlock, ...]) -> LevelMoments:
    """A shift would fill in the zeros of a dummy's products, which predictions read as codes."""
    if not any(is_product := [isinstance(block, CodedColumns) for block in blocks]):
        return levels
    transform = levels.numeric.transform
    shift = transform.shift.copy()
    shift[np.flatnonzero(np.repeat(is_product, [block.shape[1] for block in blocks]))] = 0.0
    return levels.apply_transform(replace(transform, shift=shift))
