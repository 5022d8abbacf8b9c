"""RidgeCV."""

import numbers
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from sklearn import linear_model
from sklearn.linear_model._ridge import _IdentityRegressor
from sklearn.model_selection import GridSearchCV, check_cv
from sklearn.utils import check_scalar
from sklearn.utils.metadata_routing import _raise_for_params, _routing_enabled, process_routing

from gramfit.api.cross_validate import score_grid
from gramfit.core.options import validate_number
from gramfit.core.threads import split_range
from gramfit.core.types import Float64Array
from gramfit.design.splits import read_targets
from gramfit.inference.leave_one_out import compute_leave_one_out_residuals
from gramfit.kernels import select_backend
from gramfit.pipeline import solve_problem
from gramfit.sklearn.adapter import GRAMFIT_PARAMETERS, EstimatorAdapter
from gramfit.sklearn.array_api import move_to_numpy
from gramfit.sklearn.least_squares import Ridge
from gramfit.sklearn.splits import read_splits
from gramfit.solvers.grid_search import get_target_exponent
from gramfit.solvers.problem import MemoryProblem

_MAX_RESIDUALS_PER_PASS = 1 << 25  # 256 MB
_MOMENT_SCORINGS = (None, "r2", "neg_mean_squared_error")


class RidgeCV(EstimatorAdapter, linear_model.RidgeCV):
    """Cross-validated ridge regression, with the parameters of scikit-learn's RidgeCV.

    The default is exact leave-one-out, from two passes over X. `degree` and `backend` are those of
    `gramfit.fit`, and `gcv_mode` has no effect. After a fit that chose one alpha, `result_` is the
    `gramfit.Fit`.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **linear_model.RidgeCV._parameter_constraints,
        **GRAMFIT_PARAMETERS,
    }
    positive = False
    alpha_: Any

    def __init__(
        self,
        alphas: Any = (0.1, 1.0, 10.0),
        *,
        fit_intercept: bool = True,
        scoring: Any = None,
        cv: Any = None,
        gcv_mode: str | None = None,
        store_cv_results: bool = False,
        alpha_per_target: bool = False,
        degree: int = 1,
        backend: str = "auto",
    ) -> None:
        self._store_parameters(locals())

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> Self:
        """Choose the alpha with the best held-out score, and refit with it.

        Args:
            X: A dense or sparse matrix, or a frame of numbers, of shape (samples, features).
            y: The targets, of shape (samples,) or (samples, targets).
            sample_weight: One weight of at least 0 for each row, or one number.
            **params: Metadata for the splitter and the scorer, if scikit-learn's metadata routing
                is enabled.

        Returns:
            This estimator.

        Raises:
            ValueError: For NaN, infinity or shapes that differ. The estimator is then unchanged.
        """
        _raise_for_params(params, self, "fit")
        options, backend = self._make_options(), select_backend(self.backend)
        alphas = self._list_alphas()
        for name in ("store_cv_results", "alpha_per_target"):
            if self.cv is not None and getattr(self, name):
                raise ValueError(f"cv!=None and {name}=True are incompatible. Leave cv out.")
        with self._read_training_rows(X, y, sample_weight, reset=True) as dataset:
            problem, target_count = (
                MemoryProblem(dataset, options, backend),
                dataset.schema.n_targets,
            )
            if not dataset.active_row_count:
                raise ValueError(dataset.describe_empty())
            if sample_weight is not None:
                params["sample_weight"] = dataset.read_weights(slice(None))
            if self.cv is None:
                scores, exponent = self._score_leave_one_out(problem, alphas, params)
            else:
                scores, exponent = self._score_splits(problem, alphas, X, y, params)
            best = np.where(np.isnan(scores), -np.inf, scores).argmax(axis=0)
            with np.errstate(over="ignore"):
                best_scores = np.ldexp(scores[best, np.arange(len(best))], exponent)
            ridges = np.take(alphas, best)
            self.alpha_, self.best_score_ = float(ridges[0]), best_scores[0]
            if len(best) > 1:
                self.alpha_, self.best_score_ = ridges, best_scores
            return self._fit_problem(problem, np.broadcast_to(ridges, target_count))

    def _list_alphas(self) -> list[float]:
        alphas = move_to_numpy(self.alphas)
        alphas = list(alphas) if isinstance(alphas, list | tuple) else np.ravel(alphas).tolist()
        if not alphas:
            raise ValueError("alphas is empty. Pass at least one value.")
        boundaries = "neither" if self.cv is None else "left"
        for index, alpha in enumerate(alphas):
            name = f"alphas[{index}]" if len(alphas) > 1 else "alphas"
            check_scalar(alpha, name, numbers.Real, min_val=0.0, include_boundaries=boundaries)
        return [validate_number("alphas", alpha, allow_zero=True) for alpha in alphas]

    def _score_leave_one_out(
        self, problem: MemoryProblem, alphas: list[float], params: dict[str, Any]
    ) -> tuple[Float64Array, int]:
        """Return scores / 2**exponent, as (alphas, 1 or targets), and that exponent."""
        dataset, scores, results = problem.dataset, [], []
        scorer, weights = self._get_scorer(), dataset.read_weights(slice(None))
        metadata = (
            process_routing(self, "fit", **params).scorer.score if _routing_enabled() else params
        )
        targets = dataset.y[0].read(slice(None))[0]
        columns: list[Any] = [0] if dataset.schema.single_target else [slice(None)]
        if self.alpha_per_target:
            columns = list(range(targets.shape[1]))
        exponent = get_target_exponent(dataset) if self.scoring is None else 0
        for residuals in _iterate_residuals(problem, alphas):
            if self.scoring is None:
                residuals *= 2.0**-exponent
                values = np.square(residuals, out=residuals)
                if weights is not None:
                    values *= weights[:, None]
                scores.append([-values[:, column].mean() for column in columns])
            else:
                values, identity = targets - residuals, _IdentityRegressor()
                scores.append(
                    [scorer(identity, values[:, c], targets[:, c], **metadata) for c in columns]
                )
            if self.store_cv_results:
                results.append(np.ldexp(values, 2 * exponent))
        if results:
            stacked = np.stack(results, axis=2)
            self.cv_results_ = stacked[:, 0] if dataset.schema.single_target else stacked
        return np.array(scores, np.float64), 2 * exponent

    def _score_splits(
        self, problem: MemoryProblem, alphas: list[float], X: Any, y: Any, params: dict[str, Any]
    ) -> tuple[Float64Array, int]:
        """Return the same for the splits of `cv`."""
        X, y, cv = move_to_numpy(X), move_to_numpy(y), check_cv(self.cv)
        is_supported = self.scoring in _MOMENT_SCORINGS and problem.schema.n_targets == 1
        if is_supported and not _routing_enabled():
            is_r2 = self.scoring != "neg_mean_squared_error"
            if (result := _score_moments(problem, alphas, cv, X, y, is_r2)) is not None:
                return result
        ridge = Ridge(fit_intercept=self.fit_intercept, degree=self.degree, backend=self.backend)
        if _routing_enabled():
            ridge.set_fit_request(sample_weight=True)
        search = GridSearchCV(
            ridge, {"alpha": alphas}, cv=cv, scoring=self._get_scorer(), refit=False
        )
        return search.fit(X, y, **params).cv_results_["mean_test_score"][:, None], 0


def _iterate_residuals(problem: MemoryProblem, alphas: list[float]) -> Iterator[Float64Array]:
    """Yield the leave-one-out residuals of each of `alphas`, as (rows, targets)."""
    dataset = problem.dataset
    shape, mask = (dataset.n_rows, dataset.schema.n_targets), dataset.active_mask
    if dataset.active_row_count == 1:
        yield from (np.full(shape, np.nan) for _ in alphas)
        return
    for span in split_range(len(alphas), max(1, _MAX_RESIDUALS_PER_PASS // (shape[0] * shape[1]))):
        active_residuals = compute_leave_one_out_residuals(problem, alphas[span], solve_problem)
        if mask is None:
            yield from active_residuals
            continue
        # The fit of all the rows already leaves out those of weight 0.
        unweighted = MemoryProblem(replace(dataset, weights=None), problem.options, problem.backend)
        for alpha, values in zip(alphas[span], active_residuals, strict=True):
            solution = solve_problem(problem.with_options(replace(problem.options, ridge=alpha)))
            predictions = unweighted.design.compute_predictions(solution)
            residuals = read_targets(unweighted.dataset)[0] - predictions
            residuals[mask] = values
            yield residuals


def _score_moments(
    problem: MemoryProblem, alphas: list[float], cv: Any, X: Any, y: Any, is_r2: bool
) -> tuple[Float64Array, int] | None:
    """Score one target from the moments of each fold. None if the R² of a fold is undefined."""
    dataset = problem.dataset
    splits = read_splits(cv, dataset, X, y, {})
    grid = [[replace(problem.options, ridge=alpha) for alpha in alphas]]
    result = score_grid(dataset, splits, grid, problem.backend)
    if result.total:
        problem.set_moments(result.total)
    errors = result.scaled[0, :, 0]
    if not is_r2:
        return -errors.mean(axis=1, keepdims=True), 2 * result.exponent
    targets, weights = read_targets(dataset)
    target, variances = np.ldexp(targets[:, 0], -result.exponent), []
    for _, counts in splits.iterate_counts(dataset.n_rows):
        counts = counts if dataset.active_mask is None else counts[dataset.active_mask]
        rows = np.flatnonzero(counts)
        if not np.ptp(target[rows]):
            return None
        variances.append(np.cov(target[rows], aweights=(counts * weights)[rows], ddof=0))
    return (1 - errors / variances).mean(axis=1, keepdims=True), 0
