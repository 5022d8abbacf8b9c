"""Minimize ½ xᵀ(G + diag(ridge))x - cᵀx + Σ thresholds·|x|, with x ≥ 0 if `positive`.

With the signs of the active terms fixed, the minimum solves one linear system. Each round adds the
terms whose gradient most exceeds its threshold, and then removes every term whose sign is wrong.
If that stops lowering the objective, steps end at the first sign change, as in Lawson and Hanson's
method. Those always lower it, so the search is finite.
"""

import numpy as np

from gramfit.core.double_double import DoubleDouble, to_float64
from gramfit.core.types import BoolArray, Float64Array, Int64Array, RealArray
from gramfit.solvers.lasso.factor import ActiveFactor

_MIN_ENTERING_COUNT = 16  # per round; beyond it, the active set may double
_MAX_STALLED_ROUNDS = 3
_SCREENING_ERROR = 1e-12  # of a float64 violation, relative to the magnitude


class ActiveSet:
    """The state of the search for one target. Each call of `minimize` starts from the last.

    Attributes:
        values: The coefficients of the terms `factor.indices`.
        gradient: c - Gx.
        violations: (|gradient| - thresholds) / norms for each inactive term, or -inf.
        magnitude: The norm of the target and the model's terms, to which errors are relative.
        is_resolved: False if rounding errors kept a term with a violation from entering.
    """

    def __init__(
        self,
        factor: ActiveFactor,
        cross: RealArray,
        norms: Float64Array,
        target_norm: float,
        is_allowed: BoolArray,
        positive: bool,
    ) -> None:
        self.factor, self.cross, self.norms, self.positive = factor, cross, norms, positive
        self.target_norm, self.is_allowed = target_norm, is_allowed
        self._inverse_norms = 1 / np.where(is_allowed, norms, np.inf)
        self._offsets = np.where(is_allowed, 0.0, -np.inf)
        self.point, self.signs = np.zeros(len(norms)), np.ones(len(norms))

    @property
    def tolerance(self) -> float:
        """The rounding error of `violations`."""
        return self.factor.error * self.magnitude

    def start(self, point: Float64Array, ridge: Float64Array) -> None:
        """Set the `ridge`, and make the nonzero terms of `point` the active ones."""
        self.factor.reset(ridge)
        self._curvatures = self.norms + ridge * self._inverse_norms
        support = np.flatnonzero((point > 0 if self.positive else point != 0) & self.is_allowed)
        if len(support):
            support = support[self.factor.append(support)]
        self.point = np.zeros(len(point))
        self.point[support], self.signs[support] = point[support], np.sign(point[support])

    def append_predicted_terms(self, gradient: Float64Array, thresholds: Float64Array) -> None:
        """Add the terms whose predicted `gradient` exceeds `thresholds`, which saves a round."""
        is_entering = (gradient if self.positive else np.abs(gradient)) > thresholds
        is_entering[self.factor.indices] = False
        entering = np.flatnonzero(is_entering & self.is_allowed & (thresholds > 0))
        if 0 < len(entering) <= max(_MIN_ENTERING_COUNT, len(self.factor.indices)):
            self.signs[entering] = np.sign(gradient[entering])
            self.factor.append(entering)

    def minimize(self, thresholds: Float64Array) -> None:
        self.thresholds, self.is_resolved = thresholds, True
        self.is_signed = (thresholds > 0) | self.positive
        best_decrease, stalled_rounds = -np.inf, 0
        visited: set[bytes] = set()
        rejected: list[int] = []
        while True:
            is_monotone = stalled_rounds >= _MAX_STALLED_ROUNDS
            decrease = self._solve_with_signs(is_monotone)
            self._update_violations()
            entering = (self.violations > self.tolerance).nonzero()[0]
            if rejected:
                entering = np.setdiff1d(entering, rejected)
                self.is_resolved = False
            if not len(entering):
                return
            stalled_rounds += not decrease > best_decrease
            best_decrease = max(best_decrease, decrease)
            count = max(_MIN_ENTERING_COUNT, len(self.factor.indices))
            if is_monotone:
                # Exact arithmetic never returns to a set of signs.
                if (key := np.sign(self.point).tobytes()) in visited:
                    rejected.append(entering[self.violations[entering].argmax()])
                    visited.clear()
                    continue
                visited.add(key)
                count = 1
            if len(entering) > count:
                order = np.argsort(-self.violations[entering].astype(np.float32), kind="stable")
                entering = np.sort(entering[order[:count]])
            self.signs[entering] = np.sign(self.gradient[entering])
            if not self.factor.append(entering).any():
                self._exchange_term(int(entering[self.violations[entering].argmax()]))

    def get_tied_terms(self) -> Int64Array:
        """Return the inactive terms whose gradient equals its threshold, to within rounding."""
        return (self.violations >= -self.tolerance).nonzero()[0]

    def _solve_with_signs(self, is_monotone: bool) -> float:
        """Remove terms until the minimum has their signs. Return twice the objective's decrease."""
        while True:
            indices = self.factor.indices
            signs = self.signs[indices]
            right_hand_side = self.cross[indices] - self.thresholds[indices] * signs
            self.values = self.factor.solve(right_hand_side)
            values = to_float64(self.values)
            self.magnitude = self.target_norm + float(np.abs(values) @ self.norms[indices])
            # A coefficient that is only rounding error counts as zero.
            is_wrong = values * signs * self._curvatures[indices] <= self.tolerance / 2
            is_wrong &= self.is_signed[indices]
            if not is_wrong.any():
                self.point[indices] = values
                return float(values @ to_float64(right_hand_side))
            if is_monotone:
                is_wrong = self._step_to_zero(values - self.point[indices], is_wrong, 1.0)[1]
            self._remove_terms(is_wrong)

    def _update_violations(self) -> None:
        self.gradient = to_float64(self.cross) - self.factor.multiply(to_float64(self.values))
        excess = (self.gradient if self.positive else np.abs(self.gradient)) - self.thresholds
        self.violations: Float64Array = excess * self._inverse_norms + self._offsets
        self.violations[self.factor.indices] = -np.inf
        if isinstance(self.values, DoubleDouble):
            # Only the terms that float64 cannot decide take the slow product.
            terms = np.flatnonzero(np.abs(self.violations) <= _SCREENING_ERROR * self.magnitude)
            gradient = self.cross[terms]
            if len(terms) and len(self.values):
                gradient = (
                    gradient - (self.values.reshape((1, -1)) @ self.factor.get_columns(terms))[0]
                )
            self.gradient[terms] = to_float64(gradient)
            magnitudes = gradient if self.positive else gradient * np.sign(self.gradient[terms])
            excess = to_float64(magnitudes - self.thresholds[terms])
            self.violations[terms] = excess * self._inverse_norms[terms]

    def _exchange_term(self, term: int) -> None:
        """Swap `term`, a combination of the active terms, for one of them at equal residuals."""
        indices, terms = self.factor.indices, np.array([term])
        relation = to_float64(self.factor.solve(self.factor.get_columns(terms)))[:, 0]
        direction = -self.signs[term] * relation
        sizes = direction * self.signs[indices] * self.norms[indices]
        min_size = self.factor.pivot_tolerance**0.5 * self.norms[term]
        is_shrinking = (sizes < -min_size) & self.is_signed[indices]
        if is_shrinking.any():
            step, is_zero = self._step_to_zero(direction, is_shrinking, np.inf)
            self._remove_terms(is_zero)
            if self.factor.append(terms).all():
                self.point[term] = step * self.signs[term]

    def _step_to_zero(
        self, direction: Float64Array, is_shrinking: BoolArray, max_step: float
    ) -> tuple[float, BoolArray]:
        """Move along `direction` until a term is 0. Return the step, and the mask of such terms."""
        point = self.point[self.factor.indices]
        steps = np.where(point == 0, 0.0, np.minimum(np.abs(point / direction), max_step))
        step = float(steps[is_shrinking].min())
        self.point[self.factor.indices] = point + step * direction
        return step, is_shrinking & (steps == step)

    def _remove_terms(self, mask: BoolArray) -> None:
        self.point[self.factor.indices[mask]] = 0.0
        self.factor.remove(mask)
