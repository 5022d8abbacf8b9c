"""gramfit's input formats, and features that can be timed with several of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

import gramfit
from bench.harness.benchmark import (
    GUARANTEED_DIGITS,
    Benchmark,
    Implementation,
    make_backend_implementations,
)
from bench.harness.data import TARGET, WEIGHT, Problem
from bench.harness.measurement import Call
from bench.harness.shapes import Shape
from bench.harness.targets import Target

TABLE_FORMATS = ("arrays", "pandas", "polars", "pyarrow")
STREAM_FORMATS = (*TABLE_FORMATS, "batches")
ALL_FORMATS = (*STREAM_FORMATS, "estimator")

_BATCHES = 8


def get_fit_arguments(problem: Problem, input_format: str) -> tuple[Any, Any, Any]:
    """Return X, y and the weights in `input_format`, one of TABLE_FORMATS."""
    if input_format == "arrays":
        return problem.X, problem.y, problem.weights
    targets = TARGET if problem.y.ndim == 1 else problem.target_names
    return getattr(problem, input_format), targets, None if problem.weights is None else WEIGHT


def make_fit_call(
    problem: Problem, backend: str, input_format: str, **options: Any
) -> Callable[[], Any]:
    """Return a function that fits `problem`, and returns an object with `intercept` and `coef`."""
    options |= {"backend": backend, "degree": problem.shape.degree}
    if not problem.shape.intercept:
        options["intercept"] = False
    if input_format == "estimator":
        return _make_estimator_call(problem, options)
    if input_format == "batches":
        parts = (
            np.array_split(v, _BATCHES)
            for v in (problem.X, problem.y, problem.weights)
            if v is not None
        )
        return partial(gramfit.fit_batches, list(zip(*parts, strict=True)), **options)
    X, y, weights = get_fit_arguments(problem, input_format)
    return partial(gramfit.fit, X, y, weights=weights, **options)


def _make_estimator_call(problem: Problem, options: dict[str, Any]) -> Callable[[], Any]:
    from gramfit.sklearn import LinearRegression, Ridge

    ridge = options.pop("ridge", None)
    model = Ridge(ridge, **options) if ridge else LinearRegression(**options)

    def run() -> Any:
        model.fit(problem.X, problem.y, sample_weight=problem.weights)
        return SimpleNamespace(intercept=model.intercept_, coef=model.coef_)

    return run


@dataclass(frozen=True)
class Feature:
    prepare: Callable[..., Call]  # (problem, backend, input_format)
    peers: Sequence[Implementation]
    input_formats: Sequence[str] = TABLE_FORMATS
    min_digits: float = GUARANTEED_DIGITS
    shape_overrides: dict[str, Any] = field(default_factory=dict)

    def make_benchmark(
        self,
        group: str,
        shape: Shape,
        targets: Sequence[Target] = (),
        input_formats: Sequence[str] = ("arrays",),
        **overrides: Any,
    ) -> Benchmark:
        gramfit_implementations = [
            implementation
            for input_format in input_formats
            for implementation in make_backend_implementations(
                partial(self.prepare, input_format=input_format),
                suffix=f", {input_format}" * (input_format != input_formats[0]),
            )
        ]
        shape = replace(shape, **self.shape_overrides)
        implementations = [*gramfit_implementations, *self.peers]
        return Benchmark(
            group, shape, implementations, targets, min_digits=self.min_digits, **overrides
        )
