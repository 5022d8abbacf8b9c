"""The dense moments of a model with categorical columns, from passes over the codes."""

from dataclasses import replace
from itertools import groupby

import numpy as np

from gramfit.core.column_transform import ColumnTransform, compute_scale_exponent
from gramfit.core.double_double import to_float64
from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.types import Float64Array, Int64Array, Precision, RealArray
from gramfit.design.coded_rows import CodedRows, compute_base_column
from gramfit.design.coded_terms import CodedTerms
from gramfit.design.level_expansion import TableKey, assemble_moments, list_required_tables
from gramfit.design.level_sums import accumulate_level_sums, compute_numeric_moments
from gramfit.inputs.arrays import ArrayColumns
from gramfit.kernels import Backend
from gramfit.kernels.levels_protocol import Grouping

# The levels of a multiplier share one scale, so their squares must stay within float64's range.
_MAX_MULTIPLIER_RATIO = 2.0**200
_MIN_RELATIVE_VARIANCE = 1e-6  # of a mean square; below this a column needs a shift
_FACTOR_BLOCK_VALUES = 1 << 18  # keeps temporaries in cache
# Approximate nanoseconds, per row unless the name says otherwise.
_DUMMY_COST = 3.0
_DENSE_PRODUCT_COST = 0.025
_TABLE_COST = 1.0
_TABLE_VALUE_COST = 0.2
_GROUP_PAIR_FIXED_COST = 7_000.0
_MULTIPLIER_FIXED_COST = 600_000.0  # for scaling and weighting, if any column has a multiplier
_MIN_SAVING = 200_000.0  # in all rows; below this the cost of the two routes does not matter


def is_expansion_cheaper(coded_terms: CodedTerms, row_count: int) -> bool:
    """Whether dense dummies are faster than codes, as for dozens of columns with two levels."""
    group_count, layout = len(coded_terms.groups), coded_terms.layout
    pair_count = group_count * (group_count + 1) // 2
    coded = (
        pair_count * _TABLE_COST + group_count * coded_terms.base_terms.count * _TABLE_VALUE_COST
    )
    dummy_count = layout.variable_count - len(coded_terms.numeric_indices)
    product_count = coded_terms.terms.count**2 - coded_terms.numeric_terms.count**2
    dense = dummy_count * _DUMMY_COST + product_count * _DENSE_PRODUCT_COST
    has_multipliers = coded_terms.base_terms.count > coded_terms.numeric_terms.count
    fixed = pair_count * _GROUP_PAIR_FIXED_COST + has_multipliers * _MULTIPLIER_FIXED_COST
    return row_count * (coded - dense) + fixed > _MIN_SAVING


def compute_coded_moments(
    rows: CodedRows,
    precision: Precision,
    backend: Backend,
    threads: int | None,
    earlier: MomentMatrix | None,
) -> MomentMatrix | None:
    """Return the moments of all terms without a witness, if possible under `earlier.transform`.

    The result is None if no row is active, or if the accuracy of a coded column depends on a shift
    or scale of its own.
    """
    terms, count = rows.coded_terms, len(rows.multipliers)
    start = earlier and earlier.select_terms(terms.numeric_terms, terms.numeric_indices.tolist())
    with rows.name_invalid_values():
        arguments = rows.numeric, terms.numeric_terms, precision, backend, threads
        numeric = compute_numeric_moments(*arguments, start, keeps_witness=False)
    if numeric is None:
        return None
    base = numeric.transform
    if count:
        if (exponents := _compute_multiplier_exponents(rows)) is None:
            return None
        shift, exponent = (
            np.append(np.zeros(count), base.shift),
            np.append(exponents, base.exponent),
        )
        base = ColumnTransform(terms.base_terms, shift, exponent, base.weight_exponent)
    precision = Precision.DOUBLE_DOUBLE if numeric.is_double_double else Precision.FLOAT64
    tables: dict[TableKey, RealArray] = {}
    widths = list_required_tables(terms, base.n_targets)
    for factor, keys in groupby(sorted(widths), lambda key: key[0]):
        groupings = [Grouping(key[1], widths[key]) for key in keys]
        sums = _sum_tables(rows, base, factor, groupings, precision, backend, threads)
        tables.update(zip(((factor, g.columns) for g in groupings), sums, strict=True))
    moments = assemble_moments(numeric, terms, tables)
    for index, dummies in zip(terms.multiplier_indices, rows.layout.ranges, strict=True):
        if index >= 0:
            span = slice(dummies.start, dummies.stop)
            moments.transform.exponent[span] = base.exponent[index]
            moments.storage_epsilon[span] = rows.multipliers[index].storage_epsilon
    if count or rows.dataset.weights is not None:
        mean, square = np.delete(
            np.array(moments.compute_mean_and_square())[:, : rows.layout.variable_count],
            terms.numeric_indices,
            axis=1,
        )
        if (square - mean**2 < _MIN_RELATIVE_VARIANCE * square).any():
            return None
    if earlier is not None and _is_same_transform(earlier.transform, moments.transform):
        return replace(moments, transform=earlier.transform)
    return moments


def _is_same_transform(first: ColumnTransform, second: ColumnTransform) -> bool:
    return (
        first.weight_exponent == second.weight_exponent
        and np.array_equal(first.shift, second.shift)
        and np.array_equal(first.exponent, second.exponent)
    )


def _compute_multiplier_exponents(rows: CodedRows) -> Int64Array | None:
    """Return the scale of each multiplier, or None if the range of one is too wide."""
    active_mask, maxima = rows.dataset.active_mask, []
    for multiplier in rows.multipliers:
        block = replace(rows.base, x=(multiplier,), y=()).read_block(slice(None))
        magnitudes = np.abs(block.x[0][:, 0], dtype=np.float64)
        magnitudes = magnitudes if active_mask is None else magnitudes[active_mask]
        maximum = magnitudes.max()
        if not np.isfinite(maximum):
            rows.dataset.validate()
        if (
            not magnitudes.min(where=magnitudes > 0, initial=np.inf)
            > maximum / _MAX_MULTIPLIER_RATIO
        ):
            return None
        maxima.append(maximum)
    return compute_scale_exponent(np.array(maxima), 1)


def _sum_tables(
    rows: CodedRows,
    base: ColumnTransform,
    factor: int,
    groupings: list[Grouping],
    precision: Precision,
    backend: Backend,
    threads: int | None,
) -> list[RealArray]:
    """Return the sums of each grouping, with w times base column `factor` as the weight."""
    datasets = [rows.base]
    if factor:
        # The sums are linear in the weights, so each word of a double-double takes one pass.
        words = _compute_factor_weights(rows, base, factor, precision)
        datasets = [replace(rows.base, weights=ArrayColumns(word[:, None])) for word in words]
        base = replace(base, weight_exponent=0)
    first, *others = (
        accumulate_level_sums(dataset, base, rows.codes, groupings, precision, backend, threads)
        for dataset in datasets
    )
    return [sum((other[j].sums for other in others), part.sums) for j, part in enumerate(first)]


@np.errstate(all="ignore")  # rows of weight 0 may hold any value
def _compute_factor_weights(
    rows: CodedRows, base: ColumnTransform, factor: int, precision: Precision
) -> list[Float64Array]:
    """Return one or two arrays whose sum is w times base column `factor`."""
    words = np.zeros((precision.value, rows.dataset.n_rows))
    for span in rows.base.split_rows(_FACTOR_BLOCK_VALUES):
        block = rows.base.read_block(span)
        values = compute_base_column(block, base, factor, precision)
        if block.weights is not None or base.weight_exponent:
            weights = 1.0 if block.weights is None else block.weights.astype(np.float64)
            values = values * np.ldexp(weights, -base.weight_exponent)
        if block.weights is not None:
            values[block.weights == 0] = 0.0
        words[0, span] = to_float64(values)
        if precision is Precision.DOUBLE_DOUBLE:
            words[1, span] = values.lo
    return [words[0], *(word for word in words[1:] if word.any())]
