"""Moments in two blocks: the dummies of one categorical column, and the other design columns.

The Gram matrix of the dummies is diagonal, so nothing here grows with the square of the levels.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gramfit.core.coded_layout import CodedLayout, CodedMoments, DummyRange
from gramfit.core.column_transform import ColumnTransform
from gramfit.core.double_double import match_precision, to_float64
from gramfit.core.level_moments import LevelMoments
from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.types import Float64Array, Int64Array, RealArray
from gramfit.design.level_expansion import expand_level_moments, expand_transform
from gramfit.design.level_matrix import Entries, LevelMatrix, make_level_matrix


@dataclass(frozen=True, eq=False)
class BlockMoments:
    """The moments `coded`, split at the categorical column with the most dummies.

    Attributes:
        dummies: The variables of that column.
        others: The moments of the constant, the other variables and the targets.
        sums: Σ w [1, other variables, targets] for each level, the baseline included.
        weights: Σ w for each level.
    """

    coded: CodedMoments
    dummies: DummyRange
    others: MomentMatrix
    sums: LevelMatrix
    weights: RealArray

    @classmethod
    def from_coded(cls, coded: CodedMoments) -> BlockMoments:
        (levels, layout), column = coded, coded.layout.largest_column
        remainder = _remove_column(coded, column)
        others = expand_level_moments(remainder) if remainder.layout.ranges else levels.numeric
        size = others.transform.design_column_count
        width = size + others.transform.n_targets
        entries: list[Entries] = []
        for index, dummies in enumerate(remainder.layout.ranges):
            if index < column:
                other, own, weights = levels.cross_tabulations[index, column].get_entries()
            else:
                own, other, weights = levels.cross_tabulations[column, index + 1].get_entries()
            kept = np.flatnonzero(other >= dummies.has_baseline)
            offset = 1 + dummies.start - dummies.has_baseline
            entries.append((own[kept], offset + other[kept], weights[kept]))
        columns = np.r_[0, 1 + remainder.layout.numeric_indices, size:width]
        sums = make_level_matrix(levels.sums[column], columns, entries, width)
        return cls(coded, layout.ranges[column], others, sums, levels.sums[column][:, 0].copy())

    @cached_property
    def transform(self) -> ColumnTransform:
        """The transform of all the variables."""
        return expand_transform(self.coded.levels.numeric.transform, self.coded.layout)

    @property
    def size(self) -> int:
        """The number of design columns in `others`."""
        return self.others.transform.design_column_count

    @property
    def dummy_levels(self) -> slice:
        """The levels that have a dummy."""
        return slice(int(self.dummies.has_baseline), None)

    @property
    def dummy_columns(self) -> slice:
        """The design columns of the dummies."""
        return slice(1 + self.dummies.start, 1 + self.dummies.stop)

    @cached_property
    def other_columns(self) -> Int64Array:
        """The design column of the whole model for each one of `others`."""
        columns = np.arange(self.size)
        columns[self.dummy_columns.start :] += self.dummies.dummy_count
        return columns

    @cached_property
    def diagonal(self) -> Float64Array:
        """The sum of squares of each design column of the whole model, then of each target."""
        weights = to_float64(self.weights)[self.dummy_levels]
        return np.insert(self.others.diagonal, self.dummy_columns.start, weights)

    @property
    def has_baseline_rows(self) -> bool:
        """Whether some row has no dummy. Otherwise the dummies sum to the constant."""
        return self.dummies.has_baseline and bool(to_float64(self.weights)[0])

    def join_rows(self, other_rows: RealArray, level_rows: RealArray) -> RealArray:
        """Return rows for all the design columns, from those for `others` and for the levels."""
        shape = self.size + self.dummies.dummy_count, *other_rows.shape[1:]
        rows = match_precision(other_rows, np.empty(shape, to_float64(other_rows).dtype))
        rows[self.other_columns] = other_rows
        rows[self.dummy_columns] = level_rows[self.dummy_levels]
        return rows

    def get_level_rows(self, rows: RealArray, baseline_value: float = 0.0) -> RealArray:
        """Return a row for each level, from the `rows` for all the design columns."""
        shape = len(self.weights), *rows.shape[1:]
        level_rows = match_precision(rows, np.full(shape, baseline_value))
        level_rows[self.dummy_levels] = rows[self.dummy_columns]
        return level_rows


def _remove_column(coded: CodedMoments, column: int) -> CodedMoments:
    levels, layout = coded
    removed_count = layout.ranges[column].dummy_count
    later_ranges = (
        DummyRange(start - removed_count, stop - removed_count, has_baseline)
        for start, stop, has_baseline in layout.ranges[column + 1 :]
    )
    remainder = LevelMoments(
        levels.numeric,
        levels.sums[:column] + levels.sums[column + 1 :],
        levels.row_counts[:column] + levels.row_counts[column + 1 :],
        {
            (i - (i > column), j - (j > column)): table
            for (i, j), table in levels.cross_tabulations.items()
            if column not in (i, j)
        },
    )
    ranges = (*layout.ranges[:column], *later_ranges)
    return CodedMoments(remainder, CodedLayout(layout.variable_count - removed_count, ranges))
