"""A Dataset as its numeric columns and its codes, and linear combinations of its terms."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from itertools import groupby
from operator import mul

import numpy as np

from gramfit.core.coded_layout import CodedLayout
from gramfit.core.column_transform import ColumnTransform
from gramfit.core.level_codes import LevelCodes
from gramfit.core.panel import pack_panel
from gramfit.core.polynomial_terms import PolynomialTerms, get_polynomial_terms
from gramfit.core.row_block import RowBlock
from gramfit.core.types import Float64Array, Int64Array, Precision, RealArray
from gramfit.design.coded_terms import TermGroup, get_coded_terms
from gramfit.inputs.arrays import ArrayColumns
from gramfit.inputs.coded_columns import CodedColumns
from gramfit.inputs.dataset import Dataset
from gramfit.inputs.schema import Schema
from gramfit.kernels import Backend

# A dummy that is 1 in a larger share of the weight is nearly constant, and needs a shift.
MAX_UNSHIFTED_SHARE = 1 - 1e-4


class CodedRows:
    """The rows of `dataset`, whose `x` has CodedColumns. See CodedTerms for the base variables.

    Attributes:
        numeric: The dataset of the numeric variables.
        base: The dataset of the base variables.
    """

    def __init__(self, dataset: Dataset, terms: PolynomialTerms) -> None:
        self.dataset = dataset
        self.blocks = [block for block in dataset.x if isinstance(block, CodedColumns)]
        self.codes = [block.level_codes for block in self.blocks]
        self.layout = CodedLayout.from_widths(
            (block.shape[1], block.has_baseline if isinstance(block, CodedColumns) else None)
            for block in dataset.x
        )
        multipliers = [block.multiplier for block in self.blocks]
        self.multipliers = tuple(dict.fromkeys(m for m in multipliers if m is not None))
        indices = tuple(-1 if m is None else self.multipliers.index(m) for m in multipliers)
        self.coded_terms = get_coded_terms(terms, self.layout, indices)
        x = tuple(block for block in dataset.x if not isinstance(block, CodedColumns))
        schema = Schema(len(self.coded_terms.numeric_indices), dataset.schema.n_targets)
        x = x or (ArrayColumns(np.empty((dataset.n_rows, 0))),)
        self.numeric = self.base = replace(dataset, x=x, schema=schema)
        if self.multipliers:
            self.base = replace(self.numeric, x=self.multipliers + x)

    @contextmanager
    def name_invalid_values(self) -> Iterator[None]:
        """Replace an error about `numeric` or `base` by one with the user's column names."""
        try:
            yield
        except ValueError:
            self.dataset.validate()
            raise

    def requires_expansion(self, transform: ColumnTransform) -> bool:
        """Whether a coded column has a shift that would cancel if it were applied to the sums."""
        return any(
            np.abs(transform.shift[dummies.start : dummies.stop]).max(initial=0.0)
            > (MAX_UNSHIFTED_SHARE if block.multiplier is None else 0.0)
            for block, dummies in zip(self.blocks, self.layout.ranges, strict=True)
        )

    def remove_dummy_shifts(self, transform: ColumnTransform) -> ColumnTransform:
        """Return `transform` with shifts for the numeric variables and targets alone."""
        spans = [slice(dummies.start, dummies.stop) for dummies in self.layout.ranges]
        if not any(transform.shift[span].any() for span in spans):
            return transform
        shift = transform.shift.copy()
        for span in spans:
            shift[span] = 0.0
        return replace(transform, shift=shift)

    def make_base_transform(self, transform: ColumnTransform) -> ColumnTransform:
        """Return the part of `transform`, of all variables, for the base variables and targets."""
        terms, count = self.coded_terms, len(self.multipliers)
        targets = np.arange(transform.terms.n_variables, len(transform.shift))
        columns = np.concatenate([np.zeros(count, np.int64), terms.numeric_indices, targets])
        shift, exponent = transform.shift[columns], transform.exponent[columns]
        for index, dummies in zip(terms.multiplier_indices, self.layout.ranges, strict=True):
            if index >= 0:
                shift[index] = 0.0
                exponent[index] = transform.exponent[dummies.start : dummies.stop].max()
        return ColumnTransform(terms.base_terms, shift, exponent, transform.weight_exponent)

    def combine_codes(self, columns: Sequence[int], rows: slice) -> LevelCodes:
        """Return the cells of the categorical `columns` in `rows`, in row-major order."""
        codes = [self.codes[column].select_rows(rows) for column in columns]
        if len(codes) == 1:
            return codes[0]
        counts = [column.level_count for column in codes]
        levels = tuple(column.decode() for column in codes)
        # Only inactive rows lack a level, so `clip` changes no result.
        return LevelCodes(np.ravel_multi_index(levels, counts, "clip"), int(np.prod(counts)))


def compute_base_column(
    block: RowBlock, transform: ColumnTransform, factor: int, precision: Precision
) -> RealArray:
    """Return design column `factor` of `block` under `transform`, unweighted. It is not 0."""
    variables = list(transform.terms.monomials[factor])
    columns = [part[:, j : j + 1] for part in block.x for j in range(part.shape[1])]
    selected = ColumnTransform(
        get_polynomial_terms(len(variables)),
        transform.shift[variables],
        transform.exponent[variables],
    )
    panel = pack_panel(RowBlock(tuple(columns[v] for v in variables)), selected, precision)
    return reduce(mul, (panel[1 + index] for index in range(len(variables))))


class CodedPolynomials:
    """The columns of `coefficients`, (design columns, outputs), as polynomials in coded rows.

    `transform` has one target for each output. `rows.requires_expansion` must be false for it.
    """

    @np.errstate(all="ignore")
    def __init__(
        self, rows: CodedRows, transform: ColumnTransform, coefficients: Float64Array
    ) -> None:
        self._rows, terms = rows, rows.coded_terms
        unshifted = rows.remove_dummy_shifts(transform)
        if unshifted is not transform:
            coefficients = transform.translate_coefficients(coefficients, unshifted)
        self.transform = base = rows.make_base_transform(transform)
        self._coefficients = np.zeros((base.design_column_count, coefficients.shape[1]))
        self._coefficients[terms.base_columns] = coefficients[terms.numeric_columns]
        self._tables = []
        for group in terms.groups:
            values = coefficients[group.indices]
            if transform.exponent.any():
                exponent = compute_group_exponent(group, transform, base)
                values = np.ldexp(values, transform.target_exponent + exponent)
            table = np.zeros((*(terms.level_counts[j] for j in group.columns), values.shape[1]))
            if transform.terms.degree == 1:
                table[group.levels] = values
            else:  # a dummy and its powers share a cell
                np.add.at(table, group.levels, values)
            self._tables.append(table.reshape(-1, values.shape[1]))

    @np.errstate(all="ignore")
    def evaluate(
        self, span: slice, block: RowBlock, backend: Backend, threads: int | None
    ) -> Float64Array:
        """Return the (rows, outputs) values in the data's units. `block` is `base` in `span`."""
        values, _ = backend.kernels.compute_predictions(
            block, self.transform, self._coefficients, threads
        )
        members = zip(self._rows.coded_terms.groups, self._tables, strict=True)
        for factor, run in groupby(members, lambda member: member[0].factor):
            groups, tables = zip(*run, strict=True)
            codes = [self._rows.combine_codes(group.columns, span) for group in groups]
            out = np.zeros_like(values) if factor else values
            backend.levels.add_level_values(out, codes, tables, threads)
            if factor:
                column = compute_base_column(block, self.transform, factor, Precision.FLOAT64)
                values += out * column[:, None]
        return values


def compute_group_exponent(
    group: TermGroup, transform: ColumnTransform, base: ColumnTransform
) -> Int64Array:
    """Return, as a column, the power of two by which each member exceeds its base column."""
    return base.design_exponent[group.factor] - transform.design_exponent[group.indices, None]
