"""The lasso's optimality conditions in rational arithmetic."""

from fractions import Fraction

import numpy as np

from exact import (
    ExactFit,
    assert_within_error_bound,
    compute_sqrt,
    expand_terms,
    solve_linear_system,
    to_rational,
)


class ExactLasso:
    def __init__(
        self,
        X,
        y,
        lasso=0.0,
        ridge=0.0,
        weights=None,
        intercept=True,
        standardize=False,
        positive=False,
        degree=1,
    ):
        terms, y = expand_terms(X, degree), to_rational(y)
        self.weights = w = to_rational(np.ones(len(y)) if weights is None else weights)
        means, y_mean = w @ terms / w.sum(), w @ y / w.sum()
        self.x_std = np.array([compute_sqrt(v) for v in w @ (terms - means) ** 2 / w.sum()])
        self.y_std = compute_sqrt(w @ (y - y_mean) ** 2 / w.sum())
        self.means, self.y_mean = means * int(intercept), y_mean * int(intercept)
        self.terms, self.y, self.positive = terms - self.means, y - self.y_mean, positive
        scale = to_rational(self.x_std if standardize else np.ones(len(means)))
        self.thresholds = to_rational(np.broadcast_to(lasso, len(means))) * scale * w.sum()
        self.ridge = to_rational(np.broadcast_to(ridge, len(means))) * scale**2

    def compute_gradient(self, coef):
        support = np.flatnonzero(coef)
        residuals = self.y - self.terms[:, support] @ coef[support]
        return (self.weights * residuals) @ self.terms - self.ridge * coef

    def assert_is_minimum(self, intercept, coef):
        """Solve exactly with the signs of `coef`, prove that optimal, and compare with it."""
        support, signs = np.flatnonzero(coef), np.sign(coef).astype(int)
        columns, exact = self.terms[:, support], to_rational(np.zeros(len(coef)))
        if len(support):
            gram = columns.T @ (self.weights[:, None] * columns) + np.diag(self.ridge[support])
            cross = (self.weights * self.y) @ columns - (self.thresholds * signs)[support]
            exact[support] = solve_linear_system(gram, cross)
        is_signed = (self.thresholds > 0) | self.positive
        assert (exact * signs >= 0)[is_signed].all()
        assert not self.positive or (signs >= 0).all()
        gradient = self.compute_gradient(exact)
        assert ((gradient if self.positive else abs(gradient)) <= self.thresholds).all()
        squares = self.weights @ (self.y - columns @ exact[support]) ** 2
        cost = float((squares + self.ridge @ exact**2) / (2 * self.weights.sum()))
        constant = float(self.y_mean - self.means @ exact)
        expected = ExactFit(constant, exact.astype(float), cost, 0, 0, self.x_std, self.y_std)
        assert_within_error_bound(intercept, coef, expected)
        return expected

    def assert_is_stationary(self, coef):
        """Check the conditions at `coef` itself, for a minimum that need not be unique."""
        gradient, signs = self.compute_gradient(to_rational(coef)), np.sign(coef).astype(int)
        excess = (gradient if self.positive else abs(gradient)) - self.thresholds
        violations = np.where(signs != 0, abs(gradient - self.thresholds * signs), excess)
        bound = Fraction(1e-10) * self.weights.sum() * to_rational(self.x_std * self.y_std)
        assert (violations <= bound).all()
        assert not self.positive or (signs >= 0).all()
