"""Serving: the prediction for one row of numeric and text columns."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import gramfit
from bench.harness.benchmark import (
    CPP,
    Benchmark,
    define_implementation,
    make_backend_implementations,
)
from bench.harness.data import TARGET, Array, count_correct_digits
from bench.harness.measurement import Call
from bench.harness.shapes import Shape
from bench.harness.targets import Faster

_PIPELINE = "scikit-learn pipeline"
_TEXT_FRACTION = 0.5  # of the columns
_MAX_LEVEL_COUNT = 8
_MIN_ROWS_PER_COLUMN = 30


class _Table(NamedTuple):
    """A pandas frame whose target is an exact linear function of its columns."""

    frame: Any
    text_names: list[str]

    @property
    def first_row(self) -> Any:
        return self.frame.drop(columns=TARGET).iloc[:1].copy()

    def count_digits(self, prediction: Array) -> float:
        y = self.frame[TARGET].to_numpy()
        return count_correct_digits(prediction, y[:1], y.std())


def _generate_table(shape: Shape) -> _Table:
    import pandas

    rng, columns, text_names = np.random.default_rng(0), {}, []
    row_count = max(shape.rows, _MIN_ROWS_PER_COLUMN * shape.columns)
    y = np.zeros(row_count)
    for index, name in enumerate(f"column{index}" for index in range(shape.columns)):
        if rng.random() < _TEXT_FRACTION:
            count = rng.integers(2, _MAX_LEVEL_COUNT + 1)
            codes = rng.integers(count, size=row_count)
            columns[name] = np.array([f"level {code}" for code in range(count)])[codes]
            y += rng.integers(-8, 9, count)[codes]
            text_names.append(name)
        else:
            columns[name] = rng.integers(100, size=row_count) * (1 if index % 2 else 0.25)
            y += rng.integers(-8, 9) * columns[name]
    return _Table(pandas.DataFrame(columns | {TARGET: y}), text_names)


def _prepare_gramfit(container: str, table: _Table, backend: str) -> Call:
    import polars

    row, record = table.first_row, table.first_row.to_dict("records")[0]
    X = {"dict": record, "pandas": row, "polars": polars.DataFrame([record])}[container]
    fit = gramfit.fit(table.frame, TARGET, backend=backend)
    return Call(partial(fit.predict, X), table.count_digits)


@define_implementation(_PIPELINE)
def _prepare_pipeline(table: _Table) -> Call:
    from sklearn.compose import make_column_transformer
    from sklearn.linear_model import LinearRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    encoder = OneHotEncoder(drop="first", sparse_output=False), table.text_names
    pipeline = make_pipeline(
        make_column_transformer(encoder, remainder="passthrough"), LinearRegression()
    )
    pipeline.fit(table.frame.drop(columns=TARGET), table.frame[TARGET])
    return Call(partial(pipeline.predict, table.first_row), table.count_digits)


def make_benchmarks() -> Iterator[Benchmark]:
    implementations, targets = [_prepare_pipeline], []
    for container, ratio in {"dict": 200, "pandas": 10, "polars": 10}.items():
        prepare, suffix = partial(_prepare_gramfit, container), f", {container}"
        implementations += make_backend_implementations(prepare, suffix=suffix)
        targets.append(Faster(CPP + suffix, ratio, (_PIPELINE,)))
    yield Benchmark("serving/row", Shape(3000, 73, "F"), implementations, targets, _generate_table)
