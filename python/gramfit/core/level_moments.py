"""The moments of numeric and categorical columns, in memory that grows with the levels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations

import numpy as np

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.cross_tabulation import CrossTabulation, scatter_rows
from gramfit.core.double_double import ldexp, match_precision
from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.types import Int64Array, Precision, RealArray


@dataclass(frozen=True, eq=False)
class LevelMoments:
    """The moments of [1, numeric terms, an indicator of every level, targets].

    All sums are in the units of `numeric.transform` and in the precision of `numeric`.

    Attributes:
        numeric: The moments without the categorical columns.
        sums: For each categorical column, Σ w [1, terms, targets] by level: one row per level.
        row_counts: For each categorical column, the rows of positive weight in each level.
        cross_tabulations: Σ w by the levels of columns i and j, for each key (i, j) with i < j.
    """

    numeric: MomentMatrix
    sums: tuple[RealArray, ...]
    row_counts: tuple[Int64Array, ...]
    cross_tabulations: Mapping[tuple[int, int], CrossTabulation]

    @property
    def level_counts(self) -> tuple[int, ...]:
        return tuple(map(len, self.row_counts))

    def to_precision(self, precision: Precision) -> LevelMoments:
        """Round the sums to float64, or pad them with zeros to double-double."""
        return self._replace_numeric(self.numeric.to_precision(precision))

    def apply_transform(self, transform: ColumnTransform) -> LevelMoments:
        """Return the moments of the same rows under another `transform` of the same terms."""
        old = self.numeric.transform
        if transform is old:
            return self
        size, weight_change = (
            old.design_column_count,
            old.weight_exponent - transform.weight_exponent,
        )
        change = np.concatenate(
            [
                old.design_exponent - transform.design_exponent,
                old.target_exponent - transform.target_exponent,
            ]
        )
        offset = replace(transform, shift=old.shift).compute_offset(transform)
        offset = match_precision(self.numeric.products, offset)

        def convert(sums: RealArray) -> RealArray:
            sums = ldexp(sums, change + weight_change)
            sums[:, size:] = sums[:, size:] + sums[:, :1] * offset[transform.terms.n_variables :]
            sums[:, :size] = transform.translate_monomials(sums[:, :size].T, offset).T
            return sums

        return LevelMoments(
            self.numeric.apply_transform(transform),
            tuple(map(convert, self.sums)),
            self.row_counts,
            {key: table.scale(weight_change) for key, table in self.cross_tabulations.items()},
        )

    def select_categorical_columns(self, columns: Sequence[int]) -> LevelMoments:
        """Return the moments with only these categorical `columns`, in this order."""
        tables = self.cross_tabulations
        return LevelMoments(
            self.numeric,
            tuple(self.sums[column] for column in columns),
            tuple(self.row_counts[column] for column in columns),
            {
                (i, j): tables[a, b] if a < b else tables[b, a].transpose()
                for (i, a), (j, b) in combinations(enumerate(columns), 2)
            },
        )

    def remap_levels(
        self, indices: Sequence[Int64Array], level_counts: Sequence[int]
    ) -> LevelMoments:
        """Move level k of column j to indices[j][k], of level_counts[j] levels.

        The indices of a column are distinct, except that -1 drops a level, which must be empty.
        """

        def remap(column: int, rows: RealArray) -> RealArray:
            count = level_counts[column]
            return scatter_rows(rows, indices[column], count + 1)[:count]

        return LevelMoments(
            self.numeric,
            tuple(remap(j, sums) for j, sums in enumerate(self.sums)),
            tuple(remap(j, counts).astype(np.int64) for j, counts in enumerate(self.row_counts)),
            {
                (i, j): table.remap_levels(
                    indices[i], indices[j], (level_counts[i], level_counts[j])
                )
                for (i, j), table in self.cross_tabulations.items()
            },
        )

    def __add__(self, other: LevelMoments) -> LevelMoments:
        """Return the moments of both sets of rows, which must have the same levels."""
        if not other.numeric.n_rows or not self.numeric.n_rows:
            return self if self.numeric.n_rows else other
        numeric = self.numeric + other.numeric
        left = self.apply_transform(numeric.transform)
        right = other.apply_transform(numeric.transform)
        tables = right.cross_tabulations
        return LevelMoments(
            numeric,
            tuple(a + b for a, b in zip(left.sums, right.sums, strict=True)),
            tuple(a + b for a, b in zip(left.row_counts, right.row_counts, strict=True)),
            {key: table + tables[key] for key, table in left.cross_tabulations.items()},
        )._replace_numeric(numeric)

    def _replace_numeric(self, numeric: MomentMatrix) -> LevelMoments:
        """Return `numeric` with the other sums converted to its precision."""
        convert: Callable[[RealArray], RealArray] = partial(match_precision, numeric.products)
        tables = {
            key: replace(table, weights=convert(table.weights))
            for key, table in self.cross_tabulations.items()
        }
        return LevelMoments(numeric, tuple(map(convert, self.sums)), self.row_counts, tables)
