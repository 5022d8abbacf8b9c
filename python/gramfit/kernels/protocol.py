"""The kernels that every backend provides. They hold no policy and write no messages.

A kernel reads a RowBlock through a ColumnTransform, whose design columns are f and g below. It
ignores rows of weight 0 whatever they hold. NaN, infinity and negative weights give non-finite
results. `threads=None` means the default count.
"""

from typing import NamedTuple, Protocol

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.row_block import RowBlock
from gramfit.core.types import Float64Array, Precision, RealArray


class MomentSums(NamedTuple):
    products: RealArray  # Σ w f g: (design columns, design columns + targets)
    squares: RealArray  # Σ w y²: (targets,)
    n_rows: int  # rows of positive weight
    max_weight: float


class ResidualSums(NamedTuple):
    squares: Float64Array  # Σ w r² for r = model - target: (targets,)
    gradient: Float64Array  # Σ w f r: (design columns, targets)
    weight: float  # Σ w


class Kernels(Protocol):
    def describe(self) -> str:
        """Return the version or instruction set, for `show_config`."""

    def compute_moments(
        self, block: RowBlock, transform: ColumnTransform, precision: Precision, threads: int | None
    ) -> MomentSums:
        """Each error is about 8e-15, or 1e-29 in double-double, of sqrt(Σ w f² · Σ w g²)."""

    def compute_cost(
        self,
        block: RowBlock,
        transform: ColumnTransform,
        coefficients: Float64Array,
        threads: int | None,
    ) -> tuple[Float64Array, float]:
        """Return Σ w r² per target, and Σ w. `coefficients` is (design columns, targets)."""

    def compute_cost_and_gradient(
        self,
        block: RowBlock,
        transform: ColumnTransform,
        coefficients: Float64Array,
        threads: int | None,
    ) -> ResidualSums:
        """Return the sums of `compute_cost` and the gradient, from one pass over `block`."""

    def compute_predictions(
        self,
        block: RowBlock,
        transform: ColumnTransform,
        coefficients: Float64Array,
        threads: int | None,
    ) -> tuple[Float64Array, bool]:
        """Return the (rows, targets) predictions in the data's units, and whether all are finite.

        Only `block.x` is read.
        """

    def compute_column_range(
        self, block: RowBlock, threads: int | None
    ) -> tuple[Float64Array, Float64Array]:
        """Return the minimum and the maximum of each column, for finite data."""

    def factorize_cholesky(
        self, gram: RealArray, pivot_tolerance: Float64Array, threads: int | None
    ) -> RealArray:
        """Return the upper triangular U with UᵀU = gram, in the precision of `gram`.

        If pivot j is at most pivot_tolerance[j], column j is dropped: row j of U is zero, and
        column j of U holds only its projections on the earlier columns.
        """

    def solve_triangular(
        self, cholesky_factor: RealArray, right_hand_side: RealArray, transposed: bool
    ) -> RealArray:
        """Solve U x = b, or Uᵀ x = b, for each column b. Dropped columns of U get x = 0."""
