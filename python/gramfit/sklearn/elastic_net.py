"""Lasso and ElasticNet."""

from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from sklearn import linear_model

from gramfit.core.options import validate_number
from gramfit.kernels import select_backend
from gramfit.sklearn.adapter import GRAMFIT_PARAMETERS, EstimatorAdapter
from gramfit.solvers.problem import MemoryProblem


class ElasticNetAdapter(EstimatorAdapter):
    """Fits scikit-learn's objective Σ w r² / (2 Σ w) + α ρ ‖θ‖₁ + α (1 - ρ) ‖θ‖² / 2."""

    def _fit_penalized(self, problem: MemoryProblem, alpha: float, l1_ratio: float) -> Self:
        dataset, alpha = problem.dataset, validate_number("alpha", alpha, allow_zero=True)
        ridge, target_count = alpha * (1 - float(l1_ratio)), dataset.schema.n_targets
        if ridge:
            weights = dataset.read_weights(slice(None))
            # The fit reports a negative weight.
            ridge *= dataset.n_rows if weights is None else float(np.abs(weights).sum())
        options = replace(problem.options, lasso=alpha * float(l1_ratio))
        self._fit_problem(problem.with_options(options), np.full(target_count, ridge))
        self.n_iter_ = 1 if target_count == 1 else [1] * target_count
        self.dual_gap_ = np.float64(0.0) if target_count == 1 else np.zeros(target_count)
        return self


class _SinglePenaltyAdapter(ElasticNetAdapter):
    alpha: float
    l1_ratio: float

    def fit(self, X: Any, y: Any, sample_weight: Any = None, check_input: bool = True) -> Self:
        """Fit the model exactly.

        Args:
            X: A dense or sparse matrix, or a frame of numbers, of shape (samples, features).
            y: The targets, of shape (samples,) or (samples, targets).
            sample_weight: One weight of at least 0 for each row, or one number.
            check_input: Has no effect, since validation takes no pass over X.

        Returns:
            This estimator.

        Raises:
            ValueError: For NaN, infinity or shapes that differ. The estimator is then unchanged.
        """
        options, backend = self._make_options(), select_backend(self.backend)
        with self._read_training_rows(X, y, sample_weight, reset=True) as dataset:
            problem = MemoryProblem(dataset, options, backend, needs_moments=False)
            return self._fit_penalized(problem, self.alpha, self.l1_ratio)


class ElasticNet(_SinglePenaltyAdapter, linear_model.ElasticNet):
    """The elastic net, with the parameters of scikit-learn's ElasticNet.

    `degree` and `backend` are those of `gramfit.fit`. The solution is exact, so `precompute`,
    `max_iter`, `copy_X`, `tol`, `warm_start`, `random_state` and `selection` have no effect,
    `n_iter_` is 1 and `dual_gap_` is 0. After a fit, `result_` is the `gramfit.Fit`.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **linear_model.ElasticNet._parameter_constraints,
        **GRAMFIT_PARAMETERS,
    }

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        l1_ratio: float = 0.5,
        fit_intercept: bool = True,
        precompute: Any = False,
        max_iter: int | None = 1000,
        copy_X: bool = True,
        tol: float = 1e-4,
        warm_start: bool = False,
        positive: bool = False,
        random_state: Any = None,
        selection: str = "cyclic",
        degree: int = 1,
        backend: str = "auto",
    ) -> None:
        self._store_parameters(locals())


class Lasso(_SinglePenaltyAdapter, linear_model.Lasso):
    """The lasso, with the parameters of scikit-learn's Lasso. It is `ElasticNet(l1_ratio=1)`."""

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **linear_model.Lasso._parameter_constraints,
        **GRAMFIT_PARAMETERS,
    }
    l1_ratio = 1.0

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        fit_intercept: bool = True,
        precompute: Any = False,
        copy_X: bool = True,
        max_iter: int | None = 1000,
        tol: float = 1e-4,
        warm_start: bool = False,
        positive: bool = False,
        random_state: Any = None,
        selection: str = "cyclic",
        degree: int = 1,
        backend: str = "auto",
    ) -> None:
        self._store_parameters(locals())
