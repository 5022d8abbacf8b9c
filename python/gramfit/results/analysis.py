"""The methods of Fit for its covariance, tests and diagnostics."""

from typing import Any

import numpy as np

from gramfit.core.types import Float64Array
lazy from gramfit.core.blas_threads import limit_blas_threads
lazy from gramfit.inference.constraints import check_distinct_names
lazy from gramfit.inference.diagnostics import TrainingRows
lazy from gramfit.inference.hypotheses import Tester
lazy from gramfit.inference.protocol import Inference, InferenceError
lazy from gramfit.inference.wald import compute_covariance
lazy from gramfit.results.anova import Anova, make_anova
lazy from gramfit.results.diagnostics import Diagnostics, make_diagnostics
lazy from gramfit.results.hypothesis_test import HypothesisTest, make_hypothesis_test
lazy from gramfit.results.labeled_rows import read_fitted_rows
lazy from gramfit.results.protocol import FittedModel


class AnalysisMixin:
    def get_coefficients(self: FittedModel) -> dict[str, Any]:
        """Return `theta` by name: "intercept", if there is one, and then `names`.

        Returns:
            A float for each name, or an array with one entry for each target after a 2-D y.

        Raises:
            ValueError: If two coefficients have the same name.
        """
        names = list_coefficient_names(self)
        check_distinct_names(names)
        values = self.theta.tolist() if self.schema.single_target else self.theta.T
        return dict(zip(names, values, strict=True))

    @property
    def covariance(self: FittedModel) -> Float64Array:
        """The covariance matrix of `theta`, of the kind that `cov` and `clusters` chose.

        It has a first axis for the targets after a 2-D y. The row and column of a coefficient
        without a standard error are NaN. Raises ValueError if the fit has no standard errors.
        """
        columns = np.arange(not self.options.intercept, 1 + len(self.names))
        with limit_blas_threads(self.options.threads):
            matrices = compute_covariance(require_inference(self, "covariance matrix"), columns)
        return matrices[0] if self.schema.single_target else matrices

    def test_hypothesis(self: FittedModel, hypothesis: Any) -> HypothesisTest:
        """Return the Wald F test of linear constraints on `theta`, with the fit's covariance.

        Args:
            hypothesis: Equations in the names of `get_coefficients`, such as "educ = exper,
                2*city[Paris] = 1", or a list of them. Text needs the extra gramfit[formula].
                Or the tuple (R, q), for R @ theta = q. A matrix R alone has q = 0.

        Raises:
            ValueError: If the hypothesis is malformed or contradictory, if the data do not
                identify it, or if the fit has no standard errors.
        """
        with limit_blas_threads(self.options.threads):
            tester, names = _make_tester(self), list_coefficient_names(self)
            return make_hypothesis_test(
                tester, hypothesis, names, self.options.intercept, self.schema
            )

    def compute_anova(self: FittedModel) -> Anova:
        """Return the type II F test of each term, with the fit's covariance.

        A categorical column is one term, and so is each term of a formula.

        Raises:
            ValueError: If the fit has no standard errors.
        """
        self.options.check_squared_loss("an analysis of variance", "Use test_hypothesis.")
        with limit_blas_threads(self.options.threads):
            return make_anova(_make_tester(self), self.solution, self.schema)

    def compute_diagnostics(
        self: FittedModel, data: Any, y: Any = None, *, weights: Any = None, absorb: Any = None
    ) -> Diagnostics:
        """Return the residuals, leverage and influence of the training rows, and two tests.

        Args:
            data: The X of the fit, in memory.
            y, weights, absorb: As for `gramfit.fit`. The defaults are the columns that it named.

        Raises:
            TypeError: If y is needed and missing, or if `data` is not in memory.
            ValueError: If these are not the rows of the fit.
        """
        self.options.check_squared_loss("least-squares diagnostics", "Use compute_row_weights.")
        with limit_blas_threads(self.options.threads):
            dataset, fitted, _ = read_fitted_rows(self, data, y, weights, absorb, is_training=True)
            rows = TrainingRows(dataset, self.options, self.loaded_backend)
            return make_diagnostics(rows, self.solution, self.make_inference, fitted)


def list_coefficient_names(fit: FittedModel) -> tuple[str, ...]:
    """Return the name of each entry of `fit.theta`."""
    return ("intercept",) * fit.options.intercept + fit.names


def require_inference(fit: FittedModel, result_name: str) -> Inference:
    """Return `fit.make_inference()`, or raise an InferenceError that names the missing result."""
    try:
        return fit.make_inference()
    except InferenceError as error:
        raise InferenceError(f"This fit has no {result_name}. {error}") from None


def _make_tester(fit: FittedModel) -> Tester:
    inference = require_inference(fit, "tests")
    return Tester(inference, fit.robust_covariance, fit.loaded_backend.kernels)
