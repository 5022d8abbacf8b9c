"""Two-stage least squares, multiway clusters and HAC in rational arithmetic, by definition."""

from decimal import Decimal, localcontext
from fractions import Fraction
from itertools import combinations

import numpy as np

from exact import compute_sqrt, solve_linear_system, to_rational

_GRID = 2**400


def _round_to_grid(values):
    """Keep 120 decimal places, so that sums of products need no huge common denominator."""
    return np.frompyfunc(lambda value: Fraction(round(value * _GRID), _GRID), 1, 1)(values)


class ExactModel:
    """The regression of y on the design X, with the design Z as instruments if it is given."""

    def __init__(self, X, y, weights=None, Z=None):
        self.X, self.y = to_rational(X), to_rational(y)
        self.w = to_rational(np.ones(len(y)) if weights is None else weights)
        self.Z = None if Z is None else to_rational(Z)
        self.fitted = self.X if Z is None else self.project(self.Z, self.X)
        self.n, self.k = self.X.shape
        gram = self.fitted.T @ (self.w[:, None] * self.fitted)
        self.bread = solve_linear_system(gram, to_rational(np.eye(self.k)))
        self.influence = self.fitted @ self.bread * self.w[:, None]
        self.theta = self.y @ self.influence
        self.residuals = self.y - self.X @ self.theta
        self.scores = _round_to_grid(self.influence * self.residuals[:, None])

    def project(self, design, values):
        weighted = design.T * self.w
        return design @ solve_linear_system(weighted @ design, weighted @ values)

    def sum_squared_residuals(self, design, values):
        return self.w @ (values - self.project(design, values)) ** 2

    def compute_classical(self):
        return self.bread * (self.w @ self.residuals**2) / (self.n - self.k)

    def compute_heteroscedastic(self, kind):
        complements = 1 - (self.influence * self.fitted).sum(axis=1, keepdims=True)
        hc1 = Fraction(self.n - self.k, self.n)
        divisor = {"HC0": 1, "HC1": hc1, "HC2": complements, "HC3": complements**2}[kind]
        return self.scores.T @ _round_to_grid(self.scores / divisor)

    def compute_clustered(self, *dimensions):
        """Before any repair: two rows are correlated if they share any label."""
        kernel = np.any([np.equal.outer(labels, labels) for labels in dimensions], axis=0)
        return self._apply_kernel(kernel * 1, min(len(set(labels)) for labels in dimensions))

    def compute_bartlett(self, lags, steps, unit=None):
        kernel = np.maximum(lags + 1 - abs(np.subtract.outer(steps, steps)), 0)
        kernel = kernel if unit is None else kernel * np.equal.outer(unit, unit)
        return self._apply_kernel(kernel, len(set(steps))) / (lags + 1)

    def _apply_kernel(self, kernel, count):
        correction = Fraction(count * (self.n - 1), (count - 1) * (self.n - self.k))
        scores = np.frompyfunc(int, 1, 1)(self.scores * _GRID)
        return scores.T @ (kernel.astype(object) @ scores) * (correction / _GRID**2)

    def compute_instrument_tests(self, exogenous_count):
        """Return the first-stage Fs, Sargan's statistic and the Wu-Hausman F."""
        W, P, Z = self.X[:, :exogenous_count], self.X[:, exogenous_count:], self.Z

        def compute_f(restricted, full, values):
            before, after = (self.sum_squared_residuals(d, values) for d in (restricted, full))
            count = full.shape[1] - restricted.shape[1]
            return (before - after) / count / (after / (self.n - full.shape[1]))

        total = self.w @ self.residuals**2
        sargan = self.n * (1 - self.sum_squared_residuals(Z, self.residuals) / total)
        augmented = np.column_stack([self.X, self.fitted[:, exogenous_count:]])
        wu_hausman = compute_f(self.X, augmented, self.y)
        return compute_f(W, Z, P).astype(float), float(sargan), float(wu_hausman)


def compute_errors(covariance):
    return np.array([compute_sqrt(Fraction(value)) for value in covariance.diagonal()])


def clip_eigenvalues(covariance):
    """Set the negative eigenvalues to 0, by Jacobi rotations with 120 digits."""
    with localcontext(prec=120):
        convert = np.vectorize(lambda value: Decimal(value.numerator) / value.denominator)
        matrix, vectors = convert(covariance), convert(to_rational(np.eye(len(covariance))))
        for p, q in list(combinations(range(len(matrix)), 2)) * 10:
            if matrix[p, q] ** 2 > abs(matrix[p, p] * matrix[q, q]) * Decimal("1e-200"):
                ratio = (matrix[q, q] - matrix[p, p]) / (2 * matrix[p, q])
                tangent = Decimal(1).copy_sign(ratio) / (abs(ratio) + (1 + ratio**2).sqrt())
                rotation = np.array([[1, tangent], [-tangent, 1]]) / (1 + tangent**2).sqrt()
                matrix[:, [p, q]] = matrix[:, [p, q]] @ rotation
                matrix[[p, q]] = rotation.T @ matrix[[p, q]]
                vectors[:, [p, q]] = vectors[:, [p, q]] @ rotation
        return vectors * np.maximum(matrix.diagonal(), 0) @ vectors.T
