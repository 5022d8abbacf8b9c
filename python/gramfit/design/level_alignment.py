"""LevelMoments whose columns and levels are named by a Schema."""

from dataclasses import replace

import numpy as np

from gramfit.core.coded_layout import CodedLayout, CodedMoments
from gramfit.core.column_transform import ColumnTransform
from gramfit.core.double_double import to_float64
from gramfit.core.level_moments import LevelMoments
from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.polynomial_terms import get_polynomial_terms
from gramfit.core.types import Int64Array
from gramfit.design.coded_rows import MAX_UNSHIFTED_SHARE
from gramfit.design.level_expansion import expand_level_moments
from gramfit.inputs.schema import FrameColumn, Schema


def make_layout(schema: Schema) -> CodedLayout:
    """Return the layout of the columns of `schema`, including those with no dummy."""
    return CodedLayout.from_widths(
        (1, None) if c.levels is None else (len(c.levels) - c.baseline, bool(c.baseline))
        for c in schema.columns or ()
    )


def align_level_moments(moments: LevelMoments, source: Schema, schema: Schema) -> LevelMoments:
    """Return the `moments` of `source` for the columns, levels and targets of `schema`.

    `schema` may lack columns, and may have more levels.
    """
    if source is schema or (source.columns, source.targets) == (schema.columns, schema.targets):
        return moments
    numeric_source, coded_source = _split_columns(source)
    numeric, coded = _split_columns(schema)
    numeric_indices = {column.name: index for index, column in enumerate(numeric_source)}
    coded_indices = {column.name: index for index, column in enumerate(coded_source)}
    variables = [numeric_indices[column.name] for column in numeric]
    targets = list(range(schema.n_targets))
    if source.targets is not None and schema.targets is not None:
        targets = [source.targets.index(name) for name in schema.targets]
    if variables != list(range(len(numeric_source))) or targets != sorted(targets):
        moments = _select_numeric_columns(moments, variables, np.array(targets))
    order = [coded_indices[column.name] for column in coded]
    moments = moments.select_categorical_columns(order)
    old_levels = [coded_source[index].levels or () for index in order]
    new_levels = [column.levels or () for column in coded]
    if old_levels == new_levels:
        return moments
    indices = []
    for old, new in zip(old_levels, new_levels, strict=True):
        index_by_level = dict(zip(new, range(len(new)), strict=True))
        indices.append(np.fromiter(map(index_by_level.__getitem__, old), np.int64, len(old)))
    return moments.remap_levels(indices, list(map(len, new_levels)))


def expand_all_levels(moments: LevelMoments, schema: Schema) -> MomentMatrix:
    """Return the dense moments with a dummy for every level of `schema`, baselines included."""
    layout = CodedLayout.from_widths(
        (1, None) if c.levels is None else (len(c.levels), False) for c in schema.columns or ()
    )
    matrix = expand_level_moments(CodedMoments(moments, layout))
    for dummies, sums in zip(layout.ranges, moments.sums, strict=True):
        weights = to_float64(sums)[:, 0]
        level = int(weights.argmax())
        if weights[level] > MAX_UNSHIFTED_SHARE * weights.sum():
            # d - 1 is minus the sum of the other dummies, which involves no cancellation.
            others = np.delete(np.arange(1 + dummies.start, 1 + dummies.stop), level)
            for products in (matrix.products, matrix.products.T):
                products[1 + dummies.start + level] = (
                    -products[others].sum(0) if len(others) else 0.0
                )
            matrix.transform.shift[dummies.start + level] = 1.0
    return matrix


def _split_columns(schema: Schema) -> tuple[list[FrameColumn], list[FrameColumn]]:
    columns = schema.columns or ()
    return [c for c in columns if c.levels is None], [c for c in columns if c.levels is not None]


def _select_numeric_columns(
    moments: LevelMoments, variables: list[int], targets: Int64Array
) -> LevelMoments:
    numeric = moments.numeric.select_terms(get_polynomial_terms(len(variables)), variables)
    old, count = numeric.transform, len(variables)
    columns = np.append(np.arange(count), count + targets)
    numeric = replace(
        numeric,
        transform=ColumnTransform(
            old.terms, old.shift[columns], old.exponent[columns], old.weight_exponent
        ),
        products=numeric.products[:, np.append(0, 1 + columns)],
        squares=numeric.squares[targets],
    )
    size = moments.numeric.transform.design_column_count
    kept = np.array([0, *(1 + variable for variable in variables), *(size + targets)])
    return replace(moments, numeric=numeric, sums=tuple(sums[:, kept] for sums in moments.sums))
