"""The suites: each public module here defines `make_benchmarks()`, and is found by its file name.

The group of each benchmark starts with the name of its module.
"""

import importlib
import pkgutil
from functools import cache

from bench.harness.benchmark import Benchmark


def list_suites() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__) if module.name[0] != "_"]


@cache
def load_suite(name: str) -> list[Benchmark]:
    return list(importlib.import_module(f"{__name__}.{name}").make_benchmarks())


def load_benchmarks() -> list[Benchmark]:
    return [benchmark for name in list_suites() for benchmark in load_suite(name)]
