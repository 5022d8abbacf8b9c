"""Fits whose rows lack a level of a categorical column.

The dummy of an absent level is zero. If the baseline is absent, the remaining dummies sum to a
column that the model already spans, such as the constant. Excluding the zero dummies, and one more
for each absent baseline, removes these relations. A coefficient is identified if it is in none.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gramfit.core.level_codes import LevelCodes
from gramfit.core.row_block import RowBlock
from gramfit.core.types import BoolArray, Int64Array
from gramfit.inputs.coded_columns import CodedColumns
from gramfit.inputs.dataset import Dataset

_INTERCEPT = -1  # the last column of `AbsentLevels.unidentified`


class LevelTerm(NamedTuple):
    """The dummies of one categorical column, or their products with one numeric column."""

    block_index: int  # in `Dataset.x`
    codes: LevelCodes
    variables: range  # of the levels after the baseline, if there is one
    # Other variables, or the intercept, whose sum is that of all levels, the baseline included.
    parents: Sequence[int] = ()


class AbsentLevels(NamedTuple):
    """The fits at `fit_indices` lack a level. The masks have one row for every fit."""

    fit_indices: Int64Array
    excluded: BoolArray  # by variable
    unidentified: BoolArray  # by variable, and then for the intercept
    absent: dict[int, BoolArray]  # by `LevelTerm.block_index`, and then by level


def find_level_terms(dataset: Dataset, block: RowBlock, intercept: bool) -> tuple[LevelTerm, ...]:
    """Return the categorical terms of `dataset`. `block` holds its expanded columns."""
    if not any(isinstance(columns, CodedColumns) for columns in dataset.x):
        return ()
    # Each entry has variables and their sum, which is None for the constant.
    sums: list[tuple[Sequence[int], NDArray[np.generic] | None]] = [
        ([_INTERCEPT], None)
    ] * intercept
    terms, multipliers, stop = [], [], 0
    for index, (columns, values) in enumerate(zip(dataset.x, block.x, strict=True)):
        variables = range(stop, stop := stop + columns.shape[1])
        if not isinstance(columns, CodedColumns):
            sums += [([j], column) for j, column in zip(variables, values.T, strict=True)]
        elif variables:
            multiplier = (
                None
                if columns.multiplier is None
                else columns.multiplier.read(slice(None))[0][:, 0]
            )
            terms.append(LevelTerm(index, columns.level_codes, variables))
            multipliers.append(multiplier)
            if not columns.has_baseline:
                sums.append((variables, multiplier))

    def find_parents(term: LevelTerm, multiplier: NDArray[np.generic] | None) -> Sequence[int]:
        for variables, total in sums if len(term.variables) < term.codes.level_count else ():
            if total is None or multiplier is None:
                if total is multiplier:
                    return variables
            elif np.array_equal(total, multiplier, equal_nan=True):
                return variables
        return ()

    return tuple(
        term._replace(parents=find_parents(term, multiplier))
        for term, multiplier in zip(terms, multipliers, strict=True)
    )


def find_absent_levels(
    terms: Sequence[LevelTerm],
    weights: NDArray[np.generic] | None,
    indices: Int64Array,
    segments: tuple[Int64Array | None, Int64Array, Int64Array],
    shape: tuple[int, ...],
    sort_rows: Callable[[NDArray[np.int32], int], tuple[Int64Array, Int64Array]],
) -> AbsentLevels | None:
    """Examine the fits at `indices`, whose rows are `segments`. `shape` is (fits, variables)."""
    (order, first, count), (fit_count, variable_count) = segments, shape
    excluded, absent = np.zeros(shape, bool), {}
    unidentified = np.zeros((fit_count, variable_count + 1), bool)
    for term in terms:
        level_count, stop = term.codes.level_count, first + count
        levels = term.codes.decode().astype(np.int32)
        if weights is not None:
            levels[weights == 0] = level_count
        positions, counts = sort_rows(levels if order is None else levels[order], level_count + 1)
        is_absent = absent[term.block_index] = np.zeros((fit_count, level_count), bool)
        for level, occurrences in enumerate(np.split(positions, np.cumsum(counts[:-1]))[:-1]):
            following = np.append(occurrences, stop.max())[np.searchsorted(occurrences, first)]
            is_absent[indices, level] = following >= stop
        has_baseline = level_count - len(term.variables)
        columns = slice(term.variables.start, term.variables.stop)
        excluded[:, columns] = is_absent[:, has_baseline:]
        if term.parents:
            fits = np.flatnonzero(is_absent[:, 0])
            excluded[fits, columns.start + is_absent[fits, 1:].argmin(axis=1)] = True
            unidentified[np.ix_(fits, [*term.variables, *term.parents])] = True
        elif has_baseline:
            is_absent[:, 0] = False  # a row of that level is 0 in every variable of the term
    unidentified[:, :-1] |= excluded
    fit_indices = indices[excluded[indices].any(axis=1)]
    return AbsentLevels(fit_indices, excluded, unidentified, absent) if len(fit_indices) else None
