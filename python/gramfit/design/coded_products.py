"""Products with the moments of a model with dummies, in time proportional to the levels."""

from functools import cached_property

import numpy as np

from gramfit.core.coded_layout import CodedMoments
from gramfit.core.types import Float64Array, Precision
from gramfit.design.level_expansion import expand_transform


class CodedProducts:
    """The members of a MomentMatrix that VerifiedSource reads, in float64."""

    def __init__(self, moments: CodedMoments) -> None:
        self._levels, self._layout = moments.levels.to_precision(Precision.FLOAT64), moments.layout
        numeric = self._levels.numeric
        self.n_rows, self.total_weight = numeric.n_rows, numeric.total_weight
        self.transform = expand_transform(numeric.transform, moments.layout)
        self._numeric_columns = np.append(0, 1 + moments.layout.numeric_indices)

    @cached_property
    def diagonal(self) -> Float64Array:
        numeric, size = self._levels.numeric.diagonal, len(self._numeric_columns)
        columns = self._merge_rows(numeric[:size], [sums[:, 0] for sums in self._levels.sums])
        return np.append(columns, numeric[size:])

    def compute_residual_products(
        self, coefficients: Float64Array
    ) -> tuple[Float64Array, Float64Array]:
        """Return Σ w f r for each design column f, and Σ w r², for r = y - f·`coefficients`."""
        levels, size = self._levels, len(self._numeric_columns)
        slopes = coefficients[self._numeric_columns]
        effects = [
            np.pad(coefficients[1 + r.start : 1 + r.stop], ((int(r.has_baseline), 0), (0, 0)))
            for r in self._layout.ranges
        ]
        numeric, by_level = levels.numeric.cross - levels.numeric.gram @ slopes, []
        for sums, values in zip(levels.sums, effects, strict=True):
            numeric -= sums[:, :size].T @ values
            by_level.append(sums[:, size:] - sums[:, :size] @ slopes - sums[:, :1] * values)
        for (i, j), table in levels.cross_tabulations.items():
            first, second, weights = table.get_entries()
            np.subtract.at(by_level[i], first, weights[:, None] * effects[j][second])
            np.subtract.at(by_level[j], second, weights[:, None] * effects[i][first])
        products = self._merge_rows(numeric, by_level)
        cross = self._merge_rows(levels.numeric.cross, [sums[:, size:] for sums in levels.sums])
        return products, levels.numeric.squares - (coefficients * (cross + products)).sum(axis=0)

    def _merge_rows(self, numeric: Float64Array, by_level: list[Float64Array]) -> Float64Array:
        """Return one row for each design column."""
        rows = np.empty((1 + self._layout.variable_count, *numeric.shape[1:]))
        rows[self._numeric_columns] = numeric
        for dummies, values in zip(self._layout.ranges, by_level, strict=True):
            rows[1 + dummies.start : 1 + dummies.stop] = values[int(dummies.has_baseline) :]
        return rows
