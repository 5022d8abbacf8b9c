"""`gramfit.fit` on arrays. The targets are a function of the shape."""

import compileall
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

import gramfit
from bench.baselines import least_squares
from bench.baselines.least_squares import BY_HAND, FASTEST, SKLEARN
from bench.harness.benchmark import (
    AUTO,
    BACKENDS,
    CPP,
    NUMBA,
    NUMPY,
    Benchmark,
    Implementation,
    make_backend_implementations,
)
from bench.harness.data import Problem, count_correct_digits, generate_problem
from bench.harness.input_formats import Feature, get_fit_arguments, make_fit_call
from bench.harness.measurement import Call, Measurement
from bench.harness.memory import PeakMemoryMonitor
from bench.harness.shapes import (
    GB,
    LARGE_BYTES,
    LAYOUTS,
    MB,
    Shape,
    count_gram_flops,
    count_product_flops,
)
from bench.harness.targets import Faster, Memory, NearLimit, Target, Within
from bench.harness.timing import run_in_new_process

_MAX_COLUMNS_FOR_ALL_PEERS = 500  # beyond it, QR and SVD take minutes
_BY_FORMULA = "X @ coef + intercept"
_SMALL_FIT = """
import gramfit
fit = gramfit.fit([1.0, 2, 3, 4, 5, 6], [13.0, 14, 20, 21, 25, 30])
print([fit.intercept, float(fit.coef[0])])
"""
_SMALL_FIT_THETA = np.array([8.6, 3.4])


def prepare_fit(problem: Problem, backend: str, input_format: str = "arrays") -> Call:
    return Call(make_fit_call(problem, backend, input_format), problem.count_fit_digits)


def make_targets(shape: Shape) -> Iterator[Target]:
    columns, is_large = shape.columns, shape.x_bytes >= LARGE_BYTES
    if shape.layout not in LAYOUTS:
        return
    if shape.degree > 1:
        peer = least_squares.polynomial_fit if columns == 1 else least_squares.polynomial_features
        yield Faster(CPP, 4, (peer.name,))
    elif shape.weighted or shape.targets > 1:
        if is_large and shape.targets in (1, 3):
            yield Faster(CPP, 4 if shape.weighted else 3, (BY_HAND,))
    elif shape.condition > 1:
        yield Faster(CPP, 1.5, (BY_HAND,))
    elif shape.dtype == "float32":
        if is_large and columns <= 128:
            yield Faster(CPP, 2, FASTEST)
    else:
        yield from _make_float64_targets(shape.rows, columns, is_large)


def _make_float64_targets(rows: int, columns: int, is_large: bool) -> Iterator[Target]:
    if is_large and columns <= 500:
        yield Faster(CPP, 2 if columns < 8 else 4 if columns <= 128 else 1.5, FASTEST)
    if is_large and columns <= 128:
        yield NearLimit(CPP, 0.6)
    if is_large and 8 <= columns <= 128:
        yield Faster(CPP, 25, (SKLEARN,))
    if is_large and 8 <= columns <= 64:
        yield Faster(NUMBA, 1.5, (BY_HAND,))
        yield Faster(NUMPY, 0.6, (BY_HAND,))
    if 100 <= rows <= 200 and 3 <= columns <= 4:
        yield Faster(CPP, 2, (BY_HAND,))
    if 1000 <= rows <= 100_000 and 8 <= columns <= 128:
        yield Faster(CPP, 3, (BY_HAND,))
    if 500 <= columns <= 4000 and rows > columns:
        yield Faster(AUTO, 1, (BY_HAND,))


def make_fit_benchmark(
    group: str,
    shape: Shape,
    baselines: Sequence[Implementation] | None = None,
    is_default: bool = False,
) -> Benchmark:
    if baselines is None:
        baselines = (
            least_squares.ALL_PEERS
            if shape.columns <= _MAX_COLUMNS_FOR_ALL_PEERS
            else least_squares.FAST_PEERS
        )
    backends = (*BACKENDS, "auto") if shape.columns >= 500 else BACKENDS
    implementations = [*make_backend_implementations(prepare_fit, backends), *baselines]
    names = {implementation.name for implementation in implementations}
    targets = [target for target in make_targets(shape) if names.issuperset(target.required_names)]
    return Benchmark(
        group, shape, implementations, targets, flops=count_gram_flops, is_default=is_default
    )


def _make_fit_shapes() -> dict[str, list[Shape]]:
    def make_large_shapes(columns: Sequence[int], dtype: str = "float64") -> list[Shape]:
        return [Shape.make_large(p, layout, dtype) for p, layout in product(columns, LAYOUTS)]

    def make_shapes(rows: Sequence[int], columns: Sequence[int]) -> list[Shape]:
        return [Shape(*size) for size in product(rows, columns, LAYOUTS)]

    return {
        "tall": make_large_shapes([8, 16, 32, 64, 100, 128]),
        "narrow": make_large_shapes([1, 2, 4, 7]),
        "float32": make_large_shapes([1, 8, 32, 128], "float32"),
        "wide": make_large_shapes([129, 256, 500]),
        "widest": [Shape(30_000, 1000), Shape(30_000, 2000, "F"), Shape(20_000, 4000)],
        "tiny": make_shapes([100, 200], [3, 4]),
        "mid": make_shapes([1000, 10_000, 100_000], [8, 32, 128]),
        "ill-conditioned": [
            Shape.make_large(p, layout, condition=condition)
            for p, condition, layout in product([8, 32, 100], [1e3, 1e8], LAYOUTS)
        ],
        "weights": [Shape.make_large(p, "CF"[p > 32], weighted=True) for p in (8, 32, 100)],
        "targets": [Shape.make_large(p, "CF"[p > 32], targets=3) for p in (8, 32, 100)],
    }


_DEFAULT_SHAPES = {
    Shape.make_large(1),
    Shape.make_large(8),
    Shape.make_large(32),
    Shape.make_large(100, "F"),
    Shape.make_large(32, dtype="float32"),
    Shape.make_large(32, condition=1e8),
    Shape(100, 3),
    Shape(10_000, 32),
}


def _measure_fit_memory(shape: Shape, backend: str) -> Measurement:
    prepare_fit(generate_problem(shape.shrink()), backend).run()
    call = prepare_fit(generate_problem(shape), backend)
    monitor, start = PeakMemoryMonitor(), time.perf_counter()
    fit = call.run()
    seconds, extra = time.perf_counter() - start, monitor.get_extra_bytes()
    return Measurement(call.count_digits and call.count_digits(fit), seconds, extra)


def _make_memory_benchmark(shape: Shape) -> Benchmark:
    def prepare(shape: Shape, backend: str) -> Call:
        return Call(lambda: run_in_new_process(_measure_fit_memory, shape, backend), float)

    implementations = make_backend_implementations(prepare)
    targets = [Memory(implementation.name, 100 * MB) for implementation in implementations]
    return Benchmark(
        "fit/memory", shape, implementations, targets, lambda s: s, warm_up=False, rounds=1
    )


def make_prediction_feature(rows: slice = slice(None)) -> Feature:
    def make_call(problem: Problem, run: Callable[[], Any]) -> Call:
        exact = problem.X[rows] @ problem.theta[1:, 0] + problem.theta[0, 0]
        return Call(run, lambda values: count_correct_digits(values, exact, 1))

    def prepare_gramfit(problem: Problem, backend: str, input_format: str) -> Call:
        fit, X = (
            make_fit_call(problem, backend, input_format)(),
            get_fit_arguments(problem, input_format)[0][rows],
        )
        return make_call(problem, lambda: fit.predict(X))

    def prepare_formula(problem: Problem) -> Call:
        X, coef, intercept = (
            problem.X[rows],
            problem.theta[1:, 0].copy(),
            float(problem.theta[0, 0]),
        )
        return make_call(problem, lambda: X @ coef + intercept)

    def prepare_sklearn(problem: Problem) -> Call:
        from sklearn.linear_model import LinearRegression

        model, X = LinearRegression(), problem.X[rows]
        model.n_features_in_ = problem.shape.columns
        model.coef_, model.intercept_ = problem.theta[1:, 0].copy(), problem.theta[0, 0]
        return make_call(problem, lambda: model.predict(X))

    return Feature(
        prepare_gramfit,
        [Implementation(_BY_FORMULA, prepare_formula), Implementation(SKLEARN, prepare_sklearn)],
    )


def _make_start_up_benchmark() -> Benchmark:
    def run_python(source: str) -> str:
        return subprocess.check_output([sys.executable, "-c", source], text=True)

    def count_digits(printed: str) -> float:
        return count_correct_digits(json.loads(printed), _SMALL_FIT_THETA)

    def prepare_first_fit(_: Problem) -> Call:
        # pip has done this for NumPy. An editable install may have no bytecode.
        compileall.compile_dir(Path(gramfit.__file__).parent, quiet=2)
        return Call(lambda: run_python(_SMALL_FIT), count_digits)

    implementations = [
        Implementation(AUTO, prepare_first_fit),
        Implementation("import numpy", lambda _: Call(lambda: run_python("import numpy"), None)),
    ]
    targets = [Within(AUTO, 1.6, "import numpy")]
    return Benchmark(
        "fit/start-up", Shape(6, 1), implementations, targets, is_default=True, rounds=10
    )


def make_benchmarks() -> Iterator[Benchmark]:
    for group, shapes in _make_fit_shapes().items():
        for shape in shapes:
            yield make_fit_benchmark(f"fit/{group}", shape, is_default=shape in _DEFAULT_SHAPES)
    both = [least_squares.polynomial_fit, least_squares.polynomial_features]
    yield make_fit_benchmark("fit/polynomial", Shape(2_000_000, 1, degree=5), both)
    yield make_fit_benchmark("fit/polynomial", Shape(1_000_000, 6, degree=2), both[1:])
    yield _make_memory_benchmark(Shape(GB // (8 * 32), 32))
    for columns, layout in product([1, 8, 32, 128], LAYOUTS):
        shape, targets = Shape.make_large(columns, layout), [Faster(CPP, 1, (_BY_FORMULA,))]
        yield make_prediction_feature().make_benchmark(
            "fit/predict", shape, targets, flops=count_product_flops
        )
    targets = [Faster(CPP, 10, (SKLEARN,))]
    yield make_prediction_feature(slice(1)).make_benchmark(
        "fit/predict-one-row", Shape(1000, 8), targets
    )
    yield _make_start_up_benchmark()
