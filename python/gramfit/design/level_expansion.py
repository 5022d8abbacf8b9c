"""The dense MomentMatrix of a model with dummies, assembled from sums by level."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from gramfit.core.coded_layout import CodedLayout, CodedMoments
from gramfit.core.column_transform import ColumnTransform
from gramfit.core.double_double import DoubleDouble
from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.polynomial_terms import PolynomialTerms, get_polynomial_terms
from gramfit.core.types import Float64Array, Int64Array, RealArray
from gramfit.design.coded_terms import CodedTerms, TermGroup, get_coded_terms

# (factor, columns) names the table Σ w · (base column `factor`) · [base design columns, targets],
# with one row for each cell of the categorical `columns`. It may omit trailing columns.
type TableKey = tuple[int, tuple[int, ...]]


def expand_level_moments(moments: CodedMoments) -> MomentMatrix:
    """Return the moments of the variables of `moments.layout`, with unshifted dummies.

    Raises:
        ValueError: If there are more than MAX_TERMS variables.
    """
    levels, layout = moments
    terms = get_polynomial_terms(layout.variable_count)
    terms.check_size()
    tables: dict[TableKey, RealArray] = {(0, (j,)): sums for j, sums in enumerate(levels.sums)}
    for pair, table in levels.cross_tabulations.items():
        tables[0, pair] = table.to_dense().reshape((-1, 1))
    return assemble_moments(levels.numeric, get_coded_terms(terms, layout), tables)


def expand_transform(numeric: ColumnTransform, layout: CodedLayout) -> ColumnTransform:
    """Extend `numeric` to the variables of `layout`, with no shift and no scale for dummies."""
    terms = get_polynomial_terms(layout.variable_count)
    return _expand_transform(numeric, terms, layout.numeric_indices)


def list_required_tables(coded_terms: CodedTerms, target_count: int) -> dict[TableKey, int]:
    """Return the width of each table that `assemble_moments` reads."""
    widths: dict[TableKey, int] = {}
    for _, second, key in _iterate_pairs(coded_terms):
        widths[key] = max(widths.get(key, 0), 1 + second.factor)
    for group in coded_terms.groups:
        widths[group.factor, group.columns] = 1 + coded_terms.base_terms.count + target_count
    return widths


def assemble_moments(
    numeric: MomentMatrix, coded_terms: CodedTerms, tables: Mapping[TableKey, RealArray]
) -> MomentMatrix:
    """Return the moments of `coded_terms.terms`, from those of the numeric variables and `tables`.

    Variables that are not numeric get no shift, no scale and a storage epsilon of 0.
    """
    terms = coded_terms.terms
    if numeric.is_double_double:
        high = _assemble(numeric.products.hi, coded_terms, {k: t.hi for k, t in tables.items()})
        low = _assemble(numeric.products.lo, coded_terms, {k: t.lo for k, t in tables.items()})
        products: RealArray = DoubleDouble(high, low)
    else:
        products = _assemble(numeric.products, coded_terms, tables)
    epsilon = np.zeros(terms.n_variables)
    epsilon[coded_terms.numeric_indices] = numeric.storage_epsilon
    transform = _expand_transform(numeric.transform, terms, coded_terms.numeric_indices)
    return replace(
        numeric, transform=transform, products=products, storage_epsilon=epsilon, witness=None
    )


def _expand_transform(
    numeric: ColumnTransform, terms: PolynomialTerms, numeric_indices: Int64Array
) -> ColumnTransform:
    columns = _append_targets(numeric_indices, terms.n_variables, numeric.n_targets)
    shift = np.zeros(terms.n_variables + numeric.n_targets)
    exponent = np.zeros(len(shift), np.int64)
    shift[columns], exponent[columns] = numeric.shift, numeric.exponent
    return ColumnTransform(terms, shift, exponent, numeric.weight_exponent)


def _iterate_pairs(coded_terms: CodedTerms) -> Iterator[tuple[TermGroup, TermGroup, TableKey]]:
    """Yield each pair of groups, and the table whose column `second.factor` has their products."""
    for first, second in combinations_with_replacement(coded_terms.groups, 2):
        yield first, second, (first.factor, tuple(sorted({*first.columns, *second.columns})))


def _append_targets(indices: Int64Array, first_target: int, target_count: int) -> Int64Array:
    return np.concatenate([indices, np.arange(first_target, first_target + target_count)])


def _assemble(
    numeric: Float64Array, coded_terms: CodedTerms, tables: Mapping[TableKey, Float64Array]
) -> Float64Array:
    size, (numeric_size, width) = 1 + coded_terms.terms.count, numeric.shape
    rows, target_count = coded_terms.numeric_columns, width - numeric_size
    # The products of every design column with the numeric design columns and the targets.
    border = np.zeros((size, 1 + coded_terms.base_terms.count + target_count))
    products = np.zeros((size, size + target_count))
    fill = _fill_linear if coded_terms.terms.degree == 1 else _fill_polynomial
    fill(products, border, coded_terms, tables)
    if coded_terms.multiplier_count:
        border = np.delete(border, np.s_[1 : 1 + coded_terms.multiplier_count], axis=1)
    border[rows] = numeric
    products[:, size:] = border[:, numeric_size:]
    products[:, rows] = border[:, :numeric_size]
    products[rows, :size] = border[:, :numeric_size].T
    return products


def _fill_linear(
    products: Float64Array,
    border: Float64Array,
    coded_terms: CodedTerms,
    tables: Mapping[TableKey, Float64Array],
) -> None:
    """Do the work of `_fill_polynomial` with slices: each group is one range of dummies."""
    ranges, counts = coded_terms.layout.ranges, coded_terms.level_counts
    spans = [slice(1 + dummies.start, 1 + dummies.stop) for dummies in ranges]
    levels = [slice(int(dummies.has_baseline), None) for dummies in ranges]
    for _, second, key in _iterate_pairs(coded_terms):
        i, j = key[1][0], key[1][-1]
        if i == j:
            border[spans[i]] = sums = tables[key][levels[i]]
            np.fill_diagonal(products[spans[i], spans[i]], sums[:, second.factor])
        else:
            sums = tables[key][:, second.factor].reshape(counts[i], counts[j])[levels[i], levels[j]]
            products[spans[i], spans[j]], products[spans[j], spans[i]] = sums, sums.T


def _fill_polynomial(
    products: Float64Array,
    border: Float64Array,
    coded_terms: CodedTerms,
    tables: Mapping[TableKey, Float64Array],
) -> None:
    """Write the products of the design columns with a dummy, and their rows of `border`."""

    def get_table(key: TableKey) -> Float64Array:
        return tables[key].reshape(*(coded_terms.level_counts[j] for j in key[1]), -1)

    for group in coded_terms.groups:
        border[group.indices] = get_table((group.factor, group.columns))[group.levels]
    for first, second, key in _iterate_pairs(coded_terms):
        left, right = _match_members(first, second)
        levels = {j: values[left] for j, values in zip(first.columns, first.levels, strict=True)}
        levels |= {
            j: values[right] for j, values in zip(second.columns, second.levels, strict=True)
        }
        sums = get_table(key)[..., second.factor][tuple(levels[j] for j in key[1])]
        left_columns, right_columns = first.indices[left], second.indices[right]
        products[left_columns, right_columns] = products[right_columns, left_columns] = sums


def _match_members(first: TermGroup, second: TermGroup) -> tuple[Any, Any]:
    """Return indices of the pairs of members that agree in the levels of their shared columns."""
    matches = [
        levels[:, None] == second.levels[second.columns.index(column)]
        for column, levels in zip(first.columns, first.levels, strict=True)
        if column in second.columns
    ]
    if not matches:
        return np.s_[:, None], np.s_[:]
    is_match = matches[0] if len(matches) == 1 else np.logical_and.reduce(matches)
    return np.divmod(np.flatnonzero(is_match), len(second.indices))
