"""LassoCV and ElasticNetCV."""

import numbers
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from sklearn import linear_model
from sklearn.utils import check_scalar, column_or_1d
from sklearn.utils.metadata_routing import _raise_for_params, _routing_enabled, process_routing

from gramfit.api.cross_validate import score_grid
from gramfit.core.blas_threads import limit_blas_threads
from gramfit.core.options import FitOptions, validate_number
from gramfit.design.splits import Splits
from gramfit.inputs.dataset import Dataset
from gramfit.kernels import Backend, select_backend
from gramfit.pipeline import solve_problem
from gramfit.sklearn.adapter import GRAMFIT_PARAMETERS, get_thread_limit
from gramfit.sklearn.array_api import move_to_numpy
from gramfit.sklearn.elastic_net import ElasticNetAdapter
from gramfit.sklearn.splits import CachedSplits, read_splits
from gramfit.solvers.grid_search import GridScores
from gramfit.solvers.lasso.path import LassoGrid
from gramfit.solvers.problem import MemoryProblem

_EMPTY_PATH_ALPHA = 1e-15  # scikit-learn's, where every coefficient is 0 at any alpha


class _PathSearchAdapter(ElasticNetAdapter):
    alphas: Any
    eps: float
    cv: Any
    n_jobs: int | None

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> Self:
        """Choose the penalty with the least mean squared error on the folds, and refit with it.

        Args:
            X: A dense or sparse matrix, or a frame of numbers, of shape (samples, features).
            y: The target, of shape (samples,).
            sample_weight: One weight of at least 0 for each row, for the fits and the errors.
            **params: Metadata for the splitter, if scikit-learn's metadata routing is enabled.

        Returns:
            This estimator.

        Raises:
            ValueError: For NaN, infinity or shapes that differ. The estimator is then unchanged.
        """
        _raise_for_params(params, self, "fit")
        options, backend = self._make_options(), select_backend(self.backend)
        l1_ratios, metadata = self._list_l1_ratios(), {}
        grids = list(map(self._make_grid, l1_ratios))
        if _routing_enabled():
            routed = process_routing(self, "fit", sample_weight=sample_weight, **params)
            metadata = routed.splitter.split
        with self._read_training_rows(X, y, sample_weight, reset=True) as dataset:
            dataset, target = self._select_single_target(dataset)
            splits = read_splits(self.cv, dataset, move_to_numpy(X), target, metadata)
            splits = CachedSplits(splits) if len(grids) > 1 else splits
            with limit_blas_threads(options.threads):
                results = [
                    _score_path(dataset, splits, replace(options, lasso=ratio), backend, grid)
                    for ratio, grid in zip(l1_ratios, grids, strict=True)
                ]
            exponent = results[0].exponent
            errors = np.array(
                [np.ldexp(each.scaled[0, 0], 2 * (each.exponent - exponent)) for each in results]
            )
            alphas = np.array([each.lassos for each in results])
            best, step = np.unravel_index(errors.mean(axis=2).argmin(), alphas.shape)
            with np.errstate(over="ignore"):
                self.mse_path_ = np.squeeze(np.ldexp(errors, 2 * exponent))
            has_several_grids = len(grids) > 1 and isinstance(self.alphas, numbers.Integral)
            self.alphas_ = alphas if has_several_grids else alphas[0]
            self.alpha_ = alphas[best, step]
            if "l1_ratio" in self.__dict__:
                self.l1_ratio_ = l1_ratios[best]
            problem = MemoryProblem(dataset, options, backend)
            if total := results[best].total:
                problem.set_moments(total)
            return self._fit_penalized(problem, self.alpha_, l1_ratios[best])

    def _get_threads(self) -> int | None:
        return get_thread_limit(self.n_jobs)

    def _list_l1_ratios(self) -> list[float]:
        ratios = np.ravel(self.__dict__.get("l1_ratio", 1.0)).tolist()
        if not ratios or not all(
            isinstance(r, numbers.Real) and 0 <= float(r) <= 1 for r in ratios
        ):
            raise ValueError(f"l1_ratio must be one or more numbers from 0 to 1, not {ratios}.")
        return list(map(float, ratios))

    def _make_grid(self, l1_ratio: float) -> LassoGrid:
        """Return the alphas, as multipliers of the lasso `l1_ratio`."""
        if not isinstance(self.alphas, numbers.Integral):
            for index, alpha in enumerate(self.alphas):
                check_scalar(alpha, f"alphas[{index}]", numbers.Real, min_val=0.0)
                validate_number(f"alphas[{index}]", alpha, allow_zero=True)
        elif l1_ratio == 0:
            raise ValueError(
                "Automatic alpha grid generation is not supported for l1_ratio=0, since no alpha "
                "makes every coefficient 0. Pass the values as alphas."
            )
        grid = LassoGrid.from_argument(self.alphas)
        return grid._replace(min_ratio=float(self.eps), ridge_per_lasso=1 - l1_ratio)

    def _select_single_target(self, dataset: Dataset) -> tuple[Dataset, Any]:
        """Return `dataset` with a 1-D target, and that target."""
        if dataset.schema.n_targets > 1:
            raise ValueError(f"For multi-task outputs, use MultiTask{type(self).__name__}.")
        target = dataset.y[0].read(slice(None))[0]
        if dataset.schema.single_target:
            return dataset, target[:, 0]
        schema = replace(dataset.schema, single_target=True)
        return replace(dataset, schema=schema), column_or_1d(target, warn=True)


def _score_path(
    dataset: Dataset, splits: Splits, options: FitOptions, backend: Backend, grid: LassoGrid
) -> GridScores:
    result = score_grid(dataset, splits, [[options]], backend, grid)
    if isinstance(grid.values, int) and result.lassos[0] == 1:  # also where no term ever enters
        assert isinstance(options.lasso, float)
        problem = result.make_problem(dataset, replace(options, lasso=options.lasso / 2), backend)
        if not solve_problem(problem).theta[1:].any():
            grid = grid._replace(values=np.full(grid.values, _EMPTY_PATH_ALPHA))
            return score_grid(dataset, splits, [[options]], backend, grid)
    return result


class ElasticNetCV(_PathSearchAdapter, linear_model.ElasticNetCV):
    """The cross-validated elastic net, with the parameters of scikit-learn's ElasticNetCV.

    One pass over X serves every fold, alpha and l1_ratio. A positive `n_jobs` limits the threads,
    and `verbose` has no effect. The other parameters are as for `ElasticNet`.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **linear_model.ElasticNetCV._parameter_constraints,
        **GRAMFIT_PARAMETERS,
    }

    def __init__(
        self,
        *,
        l1_ratio: Any = 0.5,
        eps: float = 1e-3,
        alphas: Any = 100,
        fit_intercept: bool = True,
        precompute: Any = "auto",
        max_iter: int = 1000,
        tol: float = 1e-4,
        cv: Any = None,
        copy_X: bool = True,
        verbose: int = 0,
        n_jobs: int | None = None,
        positive: bool = False,
        random_state: Any = None,
        selection: str = "cyclic",
        degree: int = 1,
        backend: str = "auto",
    ) -> None:
        self._store_parameters(locals())


class LassoCV(_PathSearchAdapter, linear_model.LassoCV):
    """The cross-validated lasso, with the parameters of scikit-learn's LassoCV.

    It is `ElasticNetCV(l1_ratio=1)`.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **linear_model.LassoCV._parameter_constraints,
        **GRAMFIT_PARAMETERS,
    }

    def __init__(
        self,
        *,
        eps: float = 1e-3,
        alphas: Any = 100,
        fit_intercept: bool = True,
        precompute: Any = "auto",
        max_iter: int = 1000,
        tol: float = 1e-4,
        copy_X: bool = True,
        cv: Any = None,
        verbose: bool | int = False,
        n_jobs: int | None = None,
        positive: bool = False,
        random_state: Any = None,
        selection: str = "cyclic",
        degree: int = 1,
        backend: str = "auto",
    ) -> None:
        self._store_parameters(locals())
