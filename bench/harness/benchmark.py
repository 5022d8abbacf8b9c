"""The types from which suites are built."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import gramfit
from bench.harness.data import generate_problem
from bench.harness.measurement import Call, Unavailable
from bench.harness.shapes import Shape
from bench.harness.targets import Target

CPP, NUMBA, NUMPY, AUTO = "gramfit cpp", "gramfit numba", "gramfit numpy", "gramfit auto"
BACKENDS = ("cpp", "numba", "numpy")
GUARANTEED_DIGITS = 10.0


@dataclass(frozen=True)
class Implementation:
    """One timed variant. Of the implementations that share a name, the fastest is reported."""

    name: str
    prepare: Callable[[Any], Call]  # not timed: imports, and puts the data in its container

    @property
    def is_gramfit(self) -> bool:
        return self.name.startswith("gramfit")


def define_implementation(name: str) -> Callable[[Callable[[Any], Call]], Implementation]:
    return lambda prepare: Implementation(name, prepare)


def make_backend_implementations(
    prepare: Callable[[Any, str], Call], backends: Sequence[str] = BACKENDS, suffix: str = ""
) -> list[Implementation]:
    """Return one gramfit implementation per backend, prepared by `prepare(data, backend)`."""

    def make_implementation(backend: str) -> Implementation:
        def prepare_if_installed(data: Any) -> Call:
            if backend != "auto" and backend not in gramfit.backends():
                raise Unavailable("this backend is not installed")
            return prepare(data, backend)

        return Implementation(f"gramfit {backend}{suffix}", prepare_if_installed)

    return [make_implementation(backend) for backend in backends]


@dataclass(frozen=True)
class Benchmark:
    group: str  # starts with the name of the suite
    shape: Shape
    implementations: Sequence[Implementation]
    targets: Sequence[Target] = ()
    setup: Callable[[Shape], Any] = generate_problem  # returns the data or a context manager
    min_digits: float = GUARANTEED_DIGITS  # with fewer, an answer of gramfit is wrong
    flops: Callable[[Shape], int] | None = None  # given where the machine's limit is known
    is_default: bool = False  # part of the default run
    warm_up: bool = True  # False where a run on shrunk data would warm nothing up
    is_timed: bool = True  # False: only the digits count, so each implementation runs once
    rounds: int | None = None  # overrides the command line

    @property
    def name(self) -> str:
        return f"{self.group}/{self.shape}"
