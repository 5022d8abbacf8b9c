"""The compiled solvers that a backend may provide, to avoid Python's overhead in small fits.

They give the same results as their counterparts in gramfit.solvers.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.options import FitOptions, SolverSettings
from gramfit.core.polynomial_terms import PolynomialTerms
from gramfit.core.row_block import RowBlock
from gramfit.core.solution import Solution
from gramfit.core.types import Float64Array, Precision

type EncodedText = tuple[NDArray[np.object_], NDArray[np.int32], int]  # keys, codes, null count


class DummyColumns(NamedTuple):
    """One dummy for each level from `first_level` on. `codes` has the level of each row."""

    codes: NDArray[np.int32]
    first_level: int
    level_count: int


class CompiledColumns(Protocol):
    """Readers of a column's storage: a 1-D array, or an object with `__arrow_c_stream__`.

    Keys are distinct, sorted and all used. Codes are their indices, and -1 for a null.
    """

    def encode_text(self, column: Any, threads: int | None, /) -> EncodedText | None:
        """Return None unless `column` is Arrow text, or objects that are str, None or NaN."""

    def encode_array(
        self, values: NDArray[Any], threads: int | None, /
    ) -> tuple[NDArray[Any], NDArray[np.int32]]:
        """Return the keys and codes of numbers, dates or fixed-width text, compared as bytes."""

    def read_columns(
        self, columns: list[Any], allows_copy: bool, encodes_text: bool, threads: int | None, /
    ) -> list[NDArray[Any] | EncodedText | None]:
        """Return numbers without nulls as arrays that kernels read in place, and text encoded.

        Any other column, and any entry of `columns` that is None, gives None.
        """


class CompiledPredictor(Protocol):
    def predict_array(self, X: Any, flatten: bool, threads: int | None, /) -> Float64Array | None:
        """Return None unless X is a valid array that can be read in place."""


class CompiledSolvers(Protocol):
    """Functions that take raw user input return None unless it is valid and readable in place."""

    Predictor: Callable[[ColumnTransform, Float64Array], CompiledPredictor]

    def fit_arrays(
        self, X: Any, y: Any, weights: Any, options: FitOptions
    ) -> tuple[Float64Array, bool, Callable[[], Solution]] | None:
        """Return theta, whether a term is redundant, and a function that builds the Solution."""

    def fit_columns(
        self,
        columns: list[NDArray[Any] | DummyColumns],
        y: NDArray[Any],
        weights: NDArray[Any] | None,
        options: FitOptions,
    ) -> tuple[Float64Array, bool, Callable[[], Solution]] | None:
        """Return what `fit_arrays` does, for 1-D `columns` and `y`.

        With DummyColumns, the result is also None for weights, polynomials, terms that may be
        redundant and residuals that cancel.
        """

    def compute_array_objective(
        self, X: Any, y: Any, weights: Any, theta: Any, with_gradient: bool, options: FitOptions
    ) -> tuple[float, Float64Array] | None:
        """Return the cost and its gradient, for one target."""

    def accumulate_moments(
        self,
        block: RowBlock,
        storage_epsilon: Float64Array,
        terms: PolynomialTerms,
        precision: Precision,
        threads: int | None,
    ) -> MomentMatrix | None:
        """Return the moments under a transform that centers `block`. None if no row is active."""

    def fit_normal_equation(
        self, block: RowBlock, storage_epsilon: Float64Array, options: FitOptions
    ) -> Solution:
        """Accumulate and solve the moments of `block`, in the precision that they need."""

    def solve_moments(self, moments: MomentMatrix, options: FitOptions) -> Solution | None:
        """Return None if `moments` are float64 and too inaccurate."""


class CompiledDescent(Protocol):
    def descend(
        self,
        exact: Solution,
        column_range: tuple[Float64Array, Float64Array] | None,
        options: FitOptions,
        settings: SolverSettings,
        start: Float64Array,
        max_history_values: int,
        progress: Callable[[int], None] | None,
        /,
    ) -> tuple[int, Solution, float, float | None]:
        """Run gradient descent on the moments of `exact`. Return the fields of a DescentResult."""
