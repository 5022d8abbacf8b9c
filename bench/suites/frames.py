"""Data frames, the coefficient table, constraints and model selection."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import gramfit
from bench.baselines import least_squares
from bench.baselines.least_squares import BY_HAND, POLARS_DS, SKLEARN, STATSMODELS
from bench.harness.benchmark import CPP, Benchmark, Implementation, define_implementation
from bench.harness.data import (
    TARGET,
    Array,
    Problem,
    compute_augmented_gram,
    count_correct_digits,
    join_theta,
    prepend_ones,
)
from bench.harness.input_formats import (
    ALL_FORMATS,
    STREAM_FORMATS,
    TABLE_FORMATS,
    Feature,
    get_fit_arguments,
    make_fit_call,
)
from bench.harness.measurement import Call
from bench.harness.shapes import Shape
from bench.harness.targets import Faster
from bench.suites import _agreement
from bench.suites.fit import prepare_fit

STATISTIC_DIGITS = 8

_RIDGES = np.logspace(-3, 5, 30)
_FOLDS = 5
_CLUSTERS = 20


def _make_cluster_ids(problem: Problem) -> Array:
    return np.random.default_rng(0).integers(_CLUSTERS, size=len(problem.y))


def compute_reference_errors(problem: Problem, cov: str) -> Array:
    A, inverse = prepend_ones(problem.X), np.linalg.inv(problem.gram)
    residuals, (rows, size) = problem.y - A @ problem.theta[:, 0], A.shape
    if cov == "classical":
        return np.sqrt(np.diag(inverse) * (residuals @ residuals) / (rows - size))
    influence = A @ inverse
    if cov == "HC3":
        leverage = np.einsum("ij,ij->i", influence, A)
        return np.sqrt((residuals / (1 - leverage)) ** 2 @ influence**2)
    ids = _make_cluster_ids(problem)
    sums = np.array([np.bincount(ids, column * residuals) for column in influence.T])
    count = len(np.unique(ids))
    return np.sqrt((sums**2).sum(axis=1) * count / (count - 1) * (rows - 1) / (rows - size))


def make_summary_feature(cov: str) -> Feature:
    """A fit and its coefficient table. `cov` is "classical", "HC3" or "cluster"."""

    def count_digits(problem: Problem, estimates: Any, errors: Any) -> float:
        exact = problem.get_cached(cov, lambda: compute_reference_errors(problem, cov))
        return min(problem.count_digits(estimates), count_correct_digits(errors, exact))

    def prepare_gramfit(problem: Problem, backend: str, input_format: str) -> Call:
        options = {"clusters": _make_cluster_ids(problem)} if cov == "cluster" else {"cov": cov}
        fit = make_fit_call(problem, backend, input_format, **options)

        def run() -> tuple[Array, ...]:
            summary = fit().summary()
            return summary.estimate, summary.std_error, summary.p_value, summary.lower

        return Call(run, lambda answer: count_digits(problem, *answer[:2]))

    def prepare_polars_ds(problem: Problem) -> Call:
        kind = "se" if cov == "classical" else cov.lower()
        report = least_squares.import_polars_ds().lin_reg_report
        query = report(
            *problem.names, target=TARGET, add_bias=True, null_policy="ignore", std_err=kind
        )
        frame = problem.polars

        def count_report_digits(answer: Any) -> float:
            columns = answer.to_series().struct.unnest()[:, 1:3]
            return count_digits(problem, *least_squares.move_intercept_first(columns.to_numpy().T))

        return Call(lambda: frame.select(query), count_report_digits)

    def prepare_statsmodels(problem: Problem) -> Call:
        A = prepend_ones(problem.X)
        options: dict[str, Any] = {"cov_type": "nonrobust" if cov == "classical" else cov}
        if cov == "cluster":
            options["cov_kwds"] = {"groups": _make_cluster_ids(problem)}

        def run() -> tuple[Array, ...]:
            result = least_squares.make_statsmodels_model(A, problem).fit(
                "qr", use_t=True, **options
            )
            return result.params, result.bse, result.pvalues, result.conf_int()

        return Call(run, lambda answer: count_digits(problem, *answer[:2]))

    baselines = [Implementation(STATSMODELS, prepare_statsmodels)]
    if cov != "cluster":
        baselines.append(Implementation(POLARS_DS, prepare_polars_ds))
    return Feature(
        prepare_gramfit,
        baselines,
        STREAM_FORMATS if cov == "classical" else TABLE_FORMATS,
        STATISTIC_DIGITS,
    )


def _compute_reference_positive(problem: Problem) -> Array:
    from scipy.optimize import nnls

    mean = problem.gram[0, 1:] / len(problem.y)
    factor = np.linalg.cholesky(problem.gram[1:, 1:] - np.outer(problem.gram[0, 1:], mean)).T
    coef = nnls(factor, factor @ problem.theta[1:, 0])[0]
    return np.append(problem.theta[0] + mean @ (problem.theta[1:, 0] - coef), coef)


def _prepare_gramfit_positive(problem: Problem, backend: str, input_format: str) -> Call:
    exact = replace(problem, theta=_compute_reference_positive(problem)[:, None])
    return Call(
        make_fit_call(problem, backend, input_format, positive=True), exact.count_fit_digits
    )


@define_implementation(SKLEARN)
def _sklearn_positive(problem: Problem) -> Call:
    from sklearn.linear_model import LinearRegression

    exact = replace(problem, theta=_compute_reference_positive(problem)[:, None])
    return least_squares.prepare_estimator(LinearRegression(positive=True), exact)


POSITIVE = Feature(_prepare_gramfit_positive, [_sklearn_positive], ALL_FORMATS)


def solve_ridge(gram: Array, right_hand_side: Array, ridge: float) -> Array:
    return np.linalg.solve(gram + np.diag([0] + [ridge] * (len(gram) - 1)), right_hand_side)


def compute_reference_ridge(problem: Problem, ridge: float) -> Array:
    return solve_ridge(problem.gram, problem.gram @ problem.theta, ridge)


def _compute_reference_scores(problem: Problem) -> Array:
    scores = []
    for X, y in zip(
        np.array_split(problem.X, _FOLDS), np.array_split(problem.y, _FOLDS), strict=True
    ):
        gram = problem.gram - compute_augmented_gram(X)
        right_hand_side = problem.gram @ problem.theta[:, 0] - np.append(y.sum(), y @ X)
        thetas = np.array([solve_ridge(gram, right_hand_side, ridge) for ridge in _RIDGES])
        scores.append(((thetas[:, 1:] @ X.T + thetas[:, :1] - y) ** 2).mean(axis=1))
    return np.mean(scores, axis=0)


def _prepare_gramfit_cross_validation(problem: Problem, backend: str, input_format: str) -> Call:
    X, y, _ = get_fit_arguments(problem, input_format)

    def run() -> tuple[Array, Any]:
        result = gramfit.cross_validate(X, y, ridges=_RIDGES, folds=_FOLDS, backend=backend)
        return result.scores, result.best

    def count_digits(answer: tuple[Array, Any]) -> float:
        scores, best = answer
        exact = compute_reference_ridge(problem, _RIDGES[scores.argmin()])
        return min(
            count_correct_digits(
                scores, problem.get_cached("scores", lambda: _compute_reference_scores(problem))
            ),
            problem.count_digits(join_theta(best.intercept, best.coef), exact),
        )

    return Call(run, count_digits)


@define_implementation("scikit-learn RidgeCV")
def _ridge_cv(problem: Problem) -> Call:
    """Its default is leave-one-out in closed form, which is far faster than its five folds."""
    from sklearn.linear_model import RidgeCV

    return Call(
        partial(RidgeCV(alphas=_RIDGES).fit, problem.X, problem.y),
        lambda m: problem.count_digits(
            join_theta(m.intercept_, m.coef_), compute_reference_ridge(problem, m.alpha_)
        ),
    )


CROSS_VALIDATION = Feature(
    _prepare_gramfit_cross_validation, [_ridge_cv], min_digits=STATISTIC_DIGITS
)


def make_benchmarks() -> Iterator[Benchmark]:
    shape = Shape(1_000_000, 20)
    in_fortran_order = Implementation(
        BY_HAND, lambda problem: least_squares.by_hand.prepare(replace(problem, X=problem.fortran))
    )
    fit = partial(Feature, prepare_fit)
    for name, feature, input_format, factor, peer in (
        ("summary", make_summary_feature("classical"), "polars", 8, POLARS_DS),
        ("hc3", make_summary_feature("HC3"), "polars", 4, POLARS_DS),
        ("polars", fit([least_squares.polars_ds_frame]), "polars", 4, POLARS_DS),
        ("pandas", fit([least_squares.by_hand, in_fortran_order]), "pandas", 3, BY_HAND),
        ("positive", POSITIVE, "arrays", 15, SKLEARN),
        ("30-ridges", CROSS_VALIDATION, "arrays", 50, _ridge_cv.name),
        ("estimator", fit([least_squares.sklearn_linear]), "estimator", 20, SKLEARN),
    ):
        targets = [Faster(CPP, factor, (peer,))]
        yield feature.make_benchmark(
            f"frames/{name}", shape, targets, [input_format], is_default=name == "polars"
        )
    yield from _agreement.make_agreement_benchmarks(STATISTIC_DIGITS)
