"""The interface between the absorption of effects and the storage of the rows."""

from collections.abc import Sequence
from typing import Protocol

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.effects import EffectLevels
from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.types import Float64Array, Int64Array, Precision, RealArray
from gramfit.inputs.schema import Schema
from gramfit.solvers.absorption.cells import Cells
from gramfit.solvers.absorption.within import RowEncoder
from gramfit.sources.protocol import DataSource

OVERFLOW_MESSAGE = "The sums of X or y are too large for float64. Rescale X, y or the weights."


class EffectData(Protocol):
    """Rows with effects, singleton rows included. Columns are [X y], under `transform`.

    `values` hold a table of shape (levels, columns) for each effect.
    """

    schema: Schema
    source: DataSource
    encode_rows: RowEncoder  # for the batches of `source`
    dropped_row_count: int
    levels: list[EffectLevels]
    cells: Cells
    row_counts: list[Int64Array]  # of each level
    level_weights: list[Float64Array]
    level_sums: list[Float64Array]
    transform: ColumnTransform
    norms: Float64Array  # a rough estimate of sqrt(Σ w u²) for each column u

    def compute_moments(self) -> MomentMatrix:
        """Return the float64 moments of the columns under `transform`."""

    def compute_within_sums(self, values: Sequence[RealArray]) -> list[Float64Array]:
        """Return the sums by level of the columns minus the double-double `values`."""

    def compute_within_moments(
        self, values: Sequence[RealArray], precision: Precision
    ) -> MomentMatrix:
        """Return the moments of the columns minus `values`, under `transform.unshifted`."""

    def compute_resolution(self, centered_norms: Float64Array, norms: Float64Array) -> Float64Array:
        """Return the norm below which double-double within moments cannot resolve each column."""
