"""Recovery of the baseline dummies that the moments of a fit omit."""

from dataclasses import replace

from gramfit.core.coded_layout import CodedMoments
from gramfit.core.moment_matrix import MomentMatrix
from gramfit.design.labeled_moments import LabeledMoments, expand_moments
from gramfit.design.level_alignment import make_layout
from gramfit.design.level_expansion import expand_level_moments
from gramfit.inputs.schema import Schema


def restore_level_moments(coded: CodedMoments, schema: Schema) -> LabeledMoments:
    """Do what `restore_baselines` does for moments by level, which already have every level."""
    if schema.columns is None or coded.layout != make_layout(schema):
        return restore_baselines(expand_level_moments(coded), schema)
    return LabeledMoments(_remove_baselines(schema), coded.levels, coded.levels.numeric.n_rows)


def restore_baselines(matrix: MomentMatrix, schema: Schema) -> LabeledMoments:
    """Return the moments of a fit with a dummy for every level, so that they add to others.

    A baseline dummy b is 1 - Σ d over the other dummies d of its column. So for any monomial m and
    any power k, the products of bᵏ·m are those of m - Σ d·m.
    """
    if schema.columns is None:
        return LabeledMoments(schema, matrix, matrix.n_rows)
    full_schema = _remove_baselines(schema)
    ranges = zip(make_layout(schema).ranges, make_layout(full_schema).ranges, strict=True)
    siblings = {
        new.start: range(new.start + 1, new.stop) for old, new in ranges if old.has_baseline
    }
    matrix = expand_moments(matrix, schema, full_schema)

    transform, terms = matrix.transform, matrix.transform.terms
    dummies = [variable for b, others in siblings.items() for variable in (b, *others)]
    unscaled = replace(transform, shift=transform.shift.copy(), exponent=transform.exponent.copy())
    unscaled.shift[dummies] = unscaled.exponent[dummies] = 0
    matrix = matrix.apply_transform(unscaled)
    index_of = {monomial: index for index, monomial in enumerate(terms.monomials)}
    for products in (matrix.products, matrix.products.T):
        for monomial in sorted(index_of, key=lambda factors: len(siblings.keys() & factors)):
            if baselines := siblings.keys() & monomial:
                rest = tuple(variable for variable in monomial if variable != min(baselines))
                others = [index_of[tuple(sorted((*rest, d)))] for d in siblings[min(baselines)]]
                correction = products[others].sum(0) if others else 0.0
                products[index_of[monomial]] = products[index_of[rest]] - correction
    # With a nonzero shift, no product of dummies consists of rounding error alone.
    transform.shift[list(siblings)] = 0.5
    return LabeledMoments(full_schema, matrix.apply_transform(transform), matrix.n_rows)


def _remove_baselines(schema: Schema) -> Schema:
    columns = tuple(
        column if column.levels is None else column._replace(baseline=False, declared=column.levels)
        for column in schema.columns or ()
    )
    count = sum(1 if column.levels is None else len(column.levels) for column in columns)
    return replace(schema, n_variables=count, columns=columns)
