"""Each feature with each input format and backend, at tiny, cache-sized and large sizes."""

import pickle
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

import gramfit
from bench.baselines import least_squares
from bench.harness.benchmark import Benchmark, Implementation, define_implementation
from bench.harness.data import Array, Problem, count_correct_digits, join_theta, prepend_ones
from bench.harness.input_formats import (
    ALL_FORMATS,
    STREAM_FORMATS,
    Feature,
    get_fit_arguments,
    make_fit_call,
)
from bench.harness.measurement import Call
from bench.harness.shapes import Shape
from bench.suites import cpp, descent, frames, many
from bench.suites.fit import make_prediction_feature, prepare_fit

_SIZES = {"tiny": Shape(200, 4), "cache": Shape(20_000, 8), "large": Shape(1_000_000, 16)}
_RIDGE = 10.0
_STEPS = 100
_RATES = (0.001, 0.003, 0.01, 0.03, 0.1)
_LEVEL = 0.95


def _with_ridge_solution(problem: Problem) -> Problem:
    return replace(problem, theta=frames.compute_reference_ridge(problem, _RIDGE))


def _prepare_gramfit_ridge(problem: Problem, backend: str, input_format: str) -> Call:
    return Call(
        make_fit_call(problem, backend, input_format, ridge=_RIDGE),
        _with_ridge_solution(problem).count_fit_digits,
    )


@define_implementation(least_squares.RIDGE)
def _sklearn_ridge(problem: Problem) -> Call:
    from sklearn.linear_model import Ridge

    return least_squares.prepare_estimator(
        Ridge(_RIDGE, solver="cholesky"), _with_ridge_solution(problem)
    )


@define_implementation(least_squares.BY_HAND)
def _ridge_by_hand(problem: Problem) -> Call:
    return Call(
        lambda: frames.solve_ridge(
            *descent.compute_mean_moments(problem.X, problem.y)[:2], _RIDGE / len(problem.y)
        ),
        _with_ridge_solution(problem).count_digits,
    )


def _with_missing_values(problem: Problem) -> Problem:
    """Put NaN in both rows of some pairs, which leaves the solution unchanged."""
    X = problem.X.copy()
    X.reshape(2, -1, problem.shape.columns)[:, ::20, 0] = np.nan
    return replace(problem, X=X)


def _prepare_gramfit_missing(problem: Problem, backend: str, input_format: str) -> Call:
    incomplete = problem.get_cached("missing", partial(_with_missing_values, problem))
    return Call(
        make_fit_call(incomplete, backend, input_format, missing="drop"), problem.count_fit_digits
    )


@define_implementation(least_squares.BY_HAND)
def _missing_by_hand(problem: Problem) -> Call:
    X, ones = _with_missing_values(problem).X, np.ones(problem.shape.columns)

    def run() -> Any:
        is_complete = ~np.isnan(X @ ones + problem.y)
        return least_squares.solve_by_hand(X[is_complete], problem.y[is_complete])

    return Call(run, lambda fit: problem.count_digits(join_theta(*fit)))


def _compute_half_widths(problem: Problem) -> Array:
    from scipy.stats import t

    A, residual_df = prepend_ones(problem.X), len(problem.y) - len(problem.theta)
    variance = np.sum((problem.y - A @ problem.theta[:, 0]) ** 2) / residual_df
    leverage = np.einsum("ij,ij->i", A @ np.linalg.inv(problem.gram), A)
    return t.ppf((1 + _LEVEL) / 2, residual_df) * np.sqrt(variance * (1 + leverage))


def _make_interval_call(problem: Problem, run: Callable[[], Any]) -> Call:
    fitted, half = (
        problem.X @ problem.theta[1:, 0] + problem.theta[0],
        problem.get_cached("half", partial(_compute_half_widths, problem)),
    )
    return Call(run, lambda limits: count_correct_digits(limits, [fitted - half, fitted + half], 1))


def _prepare_gramfit_interval(problem: Problem, backend: str, input_format: str) -> Call:
    fit, X = (
        make_fit_call(problem, backend, input_format)(),
        get_fit_arguments(problem, input_format)[0],
    )
    return _make_interval_call(problem, partial(fit.interval, X, _LEVEL))


@define_implementation(least_squares.STATSMODELS)
def _statsmodels_interval(problem: Problem) -> Call:
    A = prepend_ones(problem.X)
    result = least_squares.make_statsmodels_model(A, problem).fit()
    return _make_interval_call(
        problem, lambda: result.get_prediction(A).conf_int(True, 1 - _LEVEL).T
    )


def _make_scaling_call(problem: Problem, run: Callable[[], Any]) -> Call:
    return Call(
        run,
        partial(
            count_correct_digits, exact=[problem.X.mean(axis=0), problem.X.std(axis=0)], min_scale=1
        ),
    )


def _prepare_gramfit_scaling(problem: Problem, backend: str, input_format: str) -> Call:
    X = get_fit_arguments(problem, input_format)[0]
    X = (
        X
        if input_format == "arrays"
        else X.select(problem.names)
        if input_format == "pyarrow"
        else X[problem.names]
    )

    def run() -> tuple[Array, Array]:
        scaling = gramfit.scaling(X, backend=backend)
        return scaling.center, scaling.scale

    return _make_scaling_call(problem, run)


@define_implementation("NumPy")
def _numpy_scaling(problem: Problem) -> Call:
    def run() -> tuple[Array, Array]:
        mean = np.ones(len(problem.X)) @ problem.X / len(problem.X)
        return mean, np.sqrt(np.einsum("ij,ij->j", problem.X, problem.X) / len(problem.X) - mean**2)

    return _make_scaling_call(problem, run)


def _run_sweep_by_hand(problem: Problem) -> list[Array]:
    moments = descent.compute_mean_moments(problem.X, problem.y)
    return [descent.run_gram_descent(*moments, rate, _STEPS)[1] for rate in _RATES]


def _prepare_gramfit_sweep(problem: Problem, backend: str, input_format: str) -> Call:
    X, y, _ = get_fit_arguments(problem, input_format)
    options: dict[str, Any] = {"scaling": None, "max_iter": _STEPS, "tol": None, "backend": backend}
    exact = [costs[:_STEPS] for costs in _run_sweep_by_hand(problem)]
    return Call(
        partial(gramfit.try_learning_rates, X, y, _RATES, **options),
        lambda sweep: count_correct_digits([trial.cost[:_STEPS] for trial in sweep.trials], exact),
    )


def _prepare_gramfit_moments(problem: Problem, backend: str, input_format: str) -> Call:
    X, y, _ = get_fit_arguments(problem, input_format)
    of = partial(gramfit.Moments.of, X, y, backend=backend)
    other = of()
    return Call(lambda: (of() + other).solve(), problem.count_fit_digits)


def _save_and_load(save: Callable[[Path], Any], load: Callable[[Path], Any]) -> Any:
    with tempfile.TemporaryDirectory() as directory:
        save(Path(directory, "model"))
        return load(Path(directory, "model"))


def _prepare_gramfit_save(problem: Problem, backend: str, input_format: str) -> Call:
    fit = make_fit_call(problem, backend, input_format)()
    return Call(partial(_save_and_load, fit.save, gramfit.load), problem.count_fit_digits)


@define_implementation("pickle of scikit-learn's model")
def _pickled_model(problem: Problem) -> Call:
    model = least_squares.sklearn_ridge.prepare(problem).run()
    return Call(
        lambda: _save_and_load(
            lambda path: path.write_bytes(pickle.dumps(model)),
            lambda path: pickle.loads(path.read_bytes()),
        ),
        problem.count_estimator_digits,
    )


def _make_features() -> dict[str, Feature]:
    fit = partial(Feature, prepare_fit, input_formats=ALL_FORMATS)
    narrow = {"columns": 4}
    return {
        "fit": fit(least_squares.FAST_PEERS),
        "weights": fit(least_squares.FAST_PEERS, shape_overrides={"weighted": True}),
        "targets": fit(least_squares.FAST_PEERS, shape_overrides={"targets": 3}),
        "polynomial": fit(
            [least_squares.polynomial_features], shape_overrides={"columns": 3, "degree": 3}
        ),
        "ridge": Feature(_prepare_gramfit_ridge, [_ridge_by_hand, _sklearn_ridge], ALL_FORMATS),
        "positive": frames.POSITIVE,
        "missing": Feature(_prepare_gramfit_missing, [_missing_by_hand], STREAM_FORMATS),
        "predict": make_prediction_feature(),
        "summary": frames.make_summary_feature("classical"),
        "hc3": frames.make_summary_feature("HC3"),
        "clusters": frames.make_summary_feature("cluster"),
        "interval": Feature(_prepare_gramfit_interval, [_statsmodels_interval]),
        "cross-validate": frames.CROSS_VALIDATION,
        "gradient": descent.GRADIENT,
        "descent": descent.make_fixed_steps_feature(_STEPS),
        "learning-rates": Feature(
            _prepare_gramfit_sweep,
            [
                Implementation(
                    descent.GRAM_LOOP,
                    lambda problem: Call(partial(_run_sweep_by_hand, problem), None),
                )
            ],
        ),
        "scaling": Feature(_prepare_gramfit_scaling, [_numpy_scaling]),
        "cg": descent.make_solver_feature("cg"),
        "moments": Feature(_prepare_gramfit_moments, [least_squares.by_hand]),
        "groups": replace(many.make_groups_feature(is_sorted=False), shape_overrides=narrow),
        "rolling": replace(many.make_rolling_feature(), shape_overrides=narrow),
        "save-and-load": Feature(_prepare_gramfit_save, [_pickled_model], ["arrays"]),
    }


def _make_cpp_implementations() -> dict[str, Implementation]:
    def prepare_checked_call(
        symbol: str, problem: Problem, exact: Array, min_scale: float = 0.0
    ) -> Call:
        count_digits = partial(count_correct_digits, exact=exact, min_scale=min_scale)
        return cpp.prepare_compiled_call(symbol, problem, len(exact), count_digits)

    def prepare_predict(problem: Problem) -> Call:
        cpp.prepare_compiled_call("gramfit_fit_for_predict", problem, 0, float).run()
        return prepare_checked_call(
            "gramfit_predict", problem, prepend_ones(problem.X[[0, -1]]) @ problem.theta[:, 0], 1
        )

    def prepare_descent(problem: Problem) -> Call:
        count_digits = partial(descent.count_digits_after_steps, _STEPS, problem)
        settings = {"learning_rate": descent.LEARNING_RATE, "steps": _STEPS}
        return cpp.prepare_compiled_call(
            "gramfit_descent", problem, len(problem.theta), count_digits, **settings
        )

    calls: dict[str, Callable[[Problem], Call]] = {
        "ridge": lambda problem: cpp.prepare_compiled_call(
            "gramfit_fit",
            problem,
            len(problem.theta),
            _with_ridge_solution(problem).count_digits,
            ridge=_RIDGE,
        ),
        "predict": prepare_predict,
        "descent": prepare_descent,
        "summary": lambda problem: prepare_checked_call(
            "gramfit_standard_errors",
            problem,
            frames.compute_reference_errors(problem, "classical"),
        ),
        "gradient": lambda problem: prepare_checked_call(
            "gramfit_gradient", problem, descent.compute_reference_gradient(problem), 1
        ),
    }
    return {
        **dict.fromkeys(["fit", "weights", "polynomial"], cpp.make_compiled_fit("gramfit_fit")),
        "moments": cpp.make_compiled_fit("gramfit_moments"),
        **{name: Implementation(cpp.FROM_CPP, call) for name, call in calls.items()},
    }


def make_benchmarks() -> Iterator[Benchmark]:
    from_cpp = _make_cpp_implementations()
    for (size, shape), (name, feature) in product(_SIZES.items(), _make_features().items()):
        benchmark = feature.make_benchmark(
            f"features/{size}/{name}", shape, input_formats=feature.input_formats
        )
        if name in from_cpp:
            implementations = sorted(
                [*benchmark.implementations, from_cpp[name]], key=lambda c: not c.is_gramfit
            )
            benchmark = replace(benchmark, implementations=implementations)
        yield benchmark
