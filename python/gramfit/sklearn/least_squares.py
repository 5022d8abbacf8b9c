"""LinearRegression and Ridge."""

from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from sklearn import linear_model

from gramfit.core.double_double import ldexp, to_float64
from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.options import FitOptions, validate_number
from gramfit.core.types import Float64Array, Precision
from gramfit.design.accumulation import accumulate_moments
from gramfit.kernels import select_backend
from gramfit.sklearn.adapter import GRAMFIT_PARAMETERS, EstimatorAdapter, get_thread_limit
from gramfit.sklearn.array_api import move_to_numpy
from gramfit.solvers.problem import Problem
lazy from gramfit.solvers.gradient_descent.settings import GradientDescent

# These all approximate the one solution that "auto" finds.
_RIDGE_SOLVERS = ("svd", "cholesky", "lsqr", "sparse_cg", "sag", "saga", "lbfgs")


class _LeastSquaresAdapter(EstimatorAdapter):
    """Adds a choice of solver, `partial_fit` and `singular_`."""

    solver: Any

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Add rows, so that the model is the exact fit of all rows from the last `fit` on.

        The arguments, result and errors are those of `fit`.
        """
        options = replace(self._make_options(), solver="normal")
        backend, previous = select_backend(self.backend), self._get_previous_moments(options)
        with self._read_training_rows(X, y, sample_weight, reset=previous is None) as dataset:
            schema = dataset.schema if previous is None else self._schema
            if dataset.schema.n_targets != schema.n_targets:
                raise ValueError(
                    f"y has {dataset.schema.n_targets} targets, but earlier calls had "
                    f"{schema.n_targets}."
                )
            terms = options.get_terms(schema.n_variables)
            moments = accumulate_moments(
                dataset, terms, Precision.DOUBLE_DOUBLE, backend, options.threads, previous
            )
            if moments is None:
                raise ValueError(dataset.describe_empty())
            problem = Problem(schema, options, backend, lambda _: moments)
            return self._fit_problem(problem, self._get_ridges(schema.n_targets))

    @property
    def singular_(self) -> Float64Array:
        """The singular values of the centered, weighted terms, computed on request."""
        fit = getattr(self, "result_", None)
        if fit is None or fit.solution.factor is None or fit.options.ridge or fit.options.positive:
            raise AttributeError('singular_ needs solver="normal", and no penalty or constraint.')
        transform, upper = fit.solution.factor
        columns = to_float64(
            transform.translate_monomials(upper.T, transform.compute_offset(transform.unshifted))
        )
        root = ldexp(columns.T, transform.design_exponent + transform.weight_exponent // 2)[1:, 1:]
        return np.linalg.svd(root, compute_uv=False)[: fit.n_rows]

    def _get_solver(self) -> Any:
        return self.solver

    def _get_previous_moments(self, options: FitOptions) -> MomentMatrix | None:
        if "_predictor" not in self.__dict__:
            return None
        moments = self._predictor.solution.moments
        if moments is None:
            raise ValueError(
                "partial_fit cannot continue this fit, whose solver kept no moments. Pass the "
                'first rows to partial_fit too, or use solver="normal".'
            )
        if moments.transform.terms.degree != options.degree:
            raise ValueError("degree has changed since the earlier rows. Call fit to start again.")
        # Moments stay float64 only where that was enough, and more rows cannot undo that.
        return moments.to_precision(Precision.DOUBLE_DOUBLE)


class LinearRegression(_LeastSquaresAdapter, linear_model.LinearRegression):
    """Least squares, with the parameters of scikit-learn's LinearRegression.

    `degree`, `solver` and `backend` are those of `gramfit.fit`. A positive `n_jobs` limits the
    threads. `copy_X` and `tol` have no effect: X is never changed, and rank has no tolerance.
    After a fit, `result_` is the `gramfit.Fit`, with its summary and intervals.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **linear_model.LinearRegression._parameter_constraints,
        **GRAMFIT_PARAMETERS,
        "solver": "no_validation",
    }
    _flattens_one_target = False

    def __init__(
        self,
        *,
        fit_intercept: bool = True,
        copy_X: bool = True,
        tol: float = 1e-6,
        n_jobs: int | None = None,
        positive: bool = False,
        degree: int = 1,
        solver: Any = "auto",
        backend: str = "auto",
    ) -> None:
        self._store_parameters(locals())

    def _get_threads(self) -> int | None:
        return get_thread_limit(self.n_jobs)


class Ridge(_LeastSquaresAdapter, linear_model.Ridge):
    """Ridge regression, with the parameters of scikit-learn's Ridge.

    `alpha` is a number, or one for each target. `degree`, `solver` and `backend` are those of
    `gramfit.fit`, and scikit-learn's solver names mean "auto". `max_iter` limits solver="gd".
    `copy_X`, `tol` and `random_state` have no effect. After a fit with one alpha, `result_` is the
    `gramfit.Fit`.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **linear_model.Ridge._parameter_constraints,
        **GRAMFIT_PARAMETERS,
        "solver": "no_validation",
    }

    def __init__(
        self,
        alpha: Any = 1.0,
        *,
        fit_intercept: bool = True,
        copy_X: bool = True,
        max_iter: int | None = None,
        tol: float = 1e-4,
        solver: Any = "auto",
        positive: bool = False,
        random_state: Any = None,
        degree: int = 1,
        backend: str = "auto",
    ) -> None:
        self._store_parameters(locals())

    def _get_solver(self) -> Any:
        if self.solver == "gd" and self.max_iter is not None:
            return GradientDescent(max_iter=self.max_iter)
        return "auto" if self.solver in _RIDGE_SOLVERS else self.solver

    def _get_ridges(self, n_targets: int) -> Float64Array:
        alphas = [
            validate_number("alpha", a, allow_zero=True)
            for a in np.ravel(move_to_numpy(self.alpha)).tolist()
        ]
        if len(alphas) not in (1, n_targets):
            raise ValueError(
                f"Number of targets and number of penalties do not correspond: alpha has "
                f"{len(alphas)} values for {n_targets} targets."
            )
        return np.broadcast_to(alphas, n_targets)

    def _fit_problem(self, problem: Problem, ridges: Float64Array) -> Self:
        super()._fit_problem(problem, ridges)
        self.n_iter_ = np.full(len(ridges), max(1, self._predictor.iterations))
        self.solver_ = self._predictor.solver
        return self
