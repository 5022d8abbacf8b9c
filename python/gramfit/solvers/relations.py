"""Verifying the linear relations that the moments propose, on the witness rows."""

import numpy as np

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.double_double import to_double_double, to_float64
from gramfit.core.polynomial_terms import get_polynomial_terms
from gramfit.core.row_block import RowBlock
from gramfit.core.types import BoolArray, Float64Array, Int64Array, Precision, RealArray
from gramfit.core.witness import RESOLUTION, RowPanel, WitnessRows
from gramfit.kernels.protocol import Kernels

_MAX_REWEIGHTINGS = 12
_MIN_RATIO = 1e-3  # keeps every constraint in the weighted problem


class RelationVerifier:
    """Decides whether some combination k of design columns is zero to within rounding.

    Each witness row is a constraint |f·k| ≤ tolerance, and the moments add kᵀ·gram·k ≤ kᵀ·margin·k.
    Lawson's algorithm reweights them until k meets all, or until the weighted least-squares
    residual exceeds the weighted tolerance, which proves that no k does.
    """

    def __init__(
        self,
        witness: WitnessRows,
        transform: ColumnTransform,
        gram: RealArray,
        margin: Float64Array,
        kernels: Kernels,
    ) -> None:
        self._panel = RowPanel(witness.values, witness.storage_epsilon, transform)
        self._gram, self._margin, self._kernels = gram, margin, kernels
        self._is_rounded = witness.storage_epsilon > 0

    def verify_relation(
        self, column: int, relation: Float64Array, is_kept: BoolArray, is_exact: bool
    ) -> bool:
        """Return whether `column` is a combination of the earlier kept columns in every row.

        `relation` is the least-squares combination, with 1 at `column`, and `is_exact` says that
        its residual is below the resolution of the moments.
        """
        kept = np.flatnonzero(is_kept[:column])
        shares = relation[kept] ** 2 * to_float64(self._gram).diagonal()[kept]
        support = kept[(shares > relation @ self._margin @ relation) | (kept == 0)]
        # A sum of m rounded columns accumulates m rounding errors.
        involved = np.append(support[support > 0], column) - 1
        count = self._is_rounded[np.unique(self._panel.terms.recurrence[1][involved])].sum()
        if not self._panel.columns.size:
            return is_exact and not count  # a witness without rows is conclusive
        scale = max(count / 2, 1.0) ** 0.5
        # Most relations hold on their support, which is far cheaper to solve.
        subsets = [support] if len(support) == len(kept) else [support, kept]
        return any(self._is_feasible(np.append(s, column), relation, scale) for s in subsets)

    def _is_feasible(self, columns: Int64Array, relation: Float64Array, scale: float) -> bool:
        gram, margin = (matrix[np.ix_(columns, columns)] for matrix in (self._gram, self._margin))
        values = self._panel.columns[columns].T
        combination, weights = to_double_double(relation[columns, None]), None
        multipliers = np.ones(1 + len(values))
        for _ in range(_MAX_REWEIGHTINGS):
            relation = np.zeros_like(relation)
            k = relation[columns] = combination.hi[:, 0]
            residual = to_float64((combination * (to_double_double(gram) @ combination)).sum(0))
            squares = np.append(np.maximum(residual, 0.0), (values @ k) ** 2)
            tolerances = scale * self._panel.compute_tolerances(relation[:, None])[0]
            bounds = np.append(max(k @ margin @ k, 1e-300), tolerances**2)
            if (squares <= bounds).all():
                return True
            if weights is not None:
                if weights @ squares > weights @ bounds:
                    return False
                multipliers *= np.maximum(np.sqrt(squares / bounds), _MIN_RATIO)
            weights = multipliers / bounds
            weights /= weights.max()
            combination = self._solve_weighted(gram * weights[0], values, weights[1:])
        return True

    def _solve_weighted(
        self, gram: RealArray, values: Float64Array, weights: Float64Array
    ) -> RealArray:
        """Return the k with last entry 1 that minimizes kᵀ·gram·k + Σ weights·(values·k)²."""
        identity = ColumnTransform.make_identity(get_polynomial_terms(len(gram)), 0)
        block = RowBlock((values,), (), weights)
        sums = self._kernels.compute_moments(block, identity, Precision.DOUBLE_DOUBLE, 1)
        gram = gram + sums.products[1:, 1:]
        pivot_tolerance = RESOLUTION**2 * to_float64(gram).diagonal()
        pivot_tolerance[-1] = np.inf
        upper = self._kernels.factorize_cholesky(gram, pivot_tolerance, 1)
        combination = -self._kernels.solve_triangular(upper, upper[:, -1:], False)
        combination[-1] = 1.0
        return combination
