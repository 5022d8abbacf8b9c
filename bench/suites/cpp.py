"""The C++ library beside Eigen and Armadillo. bench/cpp/ is built and loaded into this process."""

import ctypes
import os
import shutil
import subprocess
import sysconfig
from collections.abc import Callable, Iterator
from functools import cache
from itertools import product

import numpy as np

from bench.harness.benchmark import Benchmark, Implementation
from bench.harness.data import Array, Problem, generate_problem
from bench.harness.environment import ROOT, is_limited_to_avx2
from bench.harness.measurement import SAMPLE_SECONDS, Call, Measurement, Unavailable
from bench.harness.shapes import LAYOUTS, Shape, count_gram_flops
from bench.harness.targets import Faster

FROM_CPP = "gramfit cpp, from C++"

_PEERS = {
    "eigen_llt_product": "Eigen LLT",
    "eigen_llt_triangle": "Eigen LLT",
    "eigen_qr": "Eigen HouseholderQR",
    "armadillo_normal": "Armadillo normal equation",
    "armadillo_qr": "Armadillo QR",
}


class _Problem(ctypes.Structure):
    """As in bench/cpp/problem.hpp."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("x", "y", "weights")),
        *((name, ctypes.c_int64) for name in ("rows", "columns")),
        ("row_major", ctypes.c_bool),
        ("degree", ctypes.c_int),
        ("ridge", ctypes.c_double),
        ("learning_rate", ctypes.c_double),
        ("steps", ctypes.c_int64),
    )


@cache
def _build_module() -> ctypes.CDLL | Exception:
    """Build and load bench/cpp/. An error is returned, not raised, so that it is cached."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    cmake = shutil.which("cmake", path=path)
    if cmake is None:
        return Unavailable("CMake is not installed")
    arch = "haswell" if is_limited_to_avx2() else "native"
    build = ROOT / "build" / f"bench-{arch}"
    settings = ["-DCMAKE_BUILD_TYPE=Release", f"-DBENCH_ARCH={arch}"]
    build.mkdir(parents=True, exist_ok=True)
    print("(building bench/cpp)", end=" ", flush=True)
    with (build / "build.log").open("w") as log:
        for step in (
            ["-S", str(ROOT / "bench" / "cpp"), "-B", str(build), *settings],
            ["--build", str(build), "--target", "implementations", "-j", str(os.cpu_count())],
        ):
            if subprocess.run([cmake, *step], stdout=log, stderr=log).returncode:
                return RuntimeError(f"bench/cpp did not build. See {log.name}")
    return ctypes.CDLL(str(build / "implementations.so"))


def _get_module() -> ctypes.CDLL:
    module = _build_module()
    if isinstance(module, Exception):
        raise module
    return module


def prepare_compiled_call(
    symbol: str,
    problem: Problem,
    size: int,
    count_digits: Callable[[Array], float],
    **settings: float,
) -> Call:
    """Prepare the function `symbol` of bench/cpp/, which writes `size` values."""
    module = _get_module()
    if not hasattr(module, symbol):
        raise Unavailable("CMake found no such library, or no OpenMP")
    weights = None if problem.weights is None else problem.weights.ctypes.data
    arrays = problem.X.ctypes.data, problem.y.ctypes.data, weights
    c_problem = _Problem(
        *arrays, *problem.X.shape, problem.shape.layout == "C", problem.shape.degree, **settings
    )
    module.measure_call.restype = ctypes.c_char_p

    def run() -> Measurement:
        answer, seconds = np.full(size, np.nan), ctypes.c_double()
        error = module.measure_call(
            getattr(module, symbol),
            ctypes.byref(c_problem),
            ctypes.c_void_p(answer.ctypes.data),
            ctypes.c_double(SAMPLE_SECONDS),
            ctypes.byref(seconds),
        )
        if error:
            raise RuntimeError(error.decode())
        return Measurement(answer, seconds.value)

    return Call(run, count_digits)


def make_compiled_fit(symbol: str, name: str = FROM_CPP) -> Implementation:
    return Implementation(
        name,
        lambda problem: prepare_compiled_call(
            symbol, problem, len(problem.theta), problem.count_digits
        ),
    )


def _build_and_generate(shape: Shape) -> Problem:
    _get_module()
    return generate_problem(shape)


def make_benchmarks() -> Iterator[Benchmark]:
    implementations = [
        make_compiled_fit("gramfit_fit"),
        *(make_compiled_fit(*peer) for peer in _PEERS.items()),
    ]
    names = tuple(dict.fromkeys(_PEERS.values()))
    shapes = {
        **{Shape.make_large(p, layout): 3 for p, layout in product([8, 32, 128], LAYOUTS)},
        **{Shape(100, 3, layout): 1 for layout in LAYOUTS},
        **{Shape.make_large(500, layout): 1 for layout in LAYOUTS},
    }
    for shape, factor in shapes.items():
        targets = [Faster(FROM_CPP, factor, names)]
        yield Benchmark(
            "cpp", shape, implementations, targets, _build_and_generate, flops=count_gram_flops
        )
