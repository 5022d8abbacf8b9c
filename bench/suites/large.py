"""Data that is never in memory at once: a stream, Parquet files, and a Dask cluster."""

import importlib
import os
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import gramfit
from bench.harness.benchmark import AUTO, Benchmark, Implementation
from bench.harness.data import TARGET, Array, Problem, generate_problem, join_theta, prepend_ones
from bench.harness.measurement import Call, Measurement
from bench.harness.memory import read_peak_bytes
from bench.harness.shapes import GB, Shape
from bench.harness.targets import Faster, Memory, Target, Within
from bench.harness.timing import run_in_new_process

DASK_ML, DASK_LSTSQ = "dask-ml LinearRegression", "dask.array.linalg.lstsq"

_STREAM_BATCHES = 1000
_FILES = 12
_PARTITIONS = 8
_WORKERS = 2


def _generate_partition(shape: Shape, count: int) -> Problem:
    """Copies of a problem, stacked, have the solution of the problem itself."""
    return generate_problem(replace(shape, rows=max(shape.rows // count, 5 * shape.columns)))


def _measure_process(run: Callable[[Any], Any], warm_up_source: Any, source: Any) -> Measurement:
    """Time `run(source)` in a new process, with the peak memory of that whole process."""
    run(warm_up_source)
    start = time.perf_counter()
    answer = run(source)
    return Measurement(answer, time.perf_counter() - start, read_peak_bytes())


def _fit_stream(shape: Shape, batches: int) -> Array:
    problem = _generate_partition(shape, _STREAM_BATCHES)
    fit = gramfit.fit_batches((problem.X.copy(), problem.y.copy()) for _ in range(batches))
    if fit.n_rows != batches * len(problem.y):
        raise RuntimeError(f"{fit.n_rows:,} rows were fitted, of {batches * len(problem.y):,}")
    return join_theta(fit.intercept, fit.coef)


def _make_stream_benchmark() -> Benchmark:
    def prepare(batches: int, shape: Shape) -> Call:
        run = partial(run_in_new_process, _measure_process, partial(_fit_stream, shape), 2, batches)
        return Call(run, _generate_partition(shape, _STREAM_BATCHES).count_digits)

    tenth = Implementation(f"{AUTO}, a tenth of the rows", partial(prepare, _STREAM_BATCHES // 10))
    implementations = [Implementation(AUTO, partial(prepare, _STREAM_BATCHES)), tenth]
    targets = [Memory(AUTO, GB, "total memory"), Within(AUTO, 11, tenth.name)]
    shape = Shape(118_000_000, 32)
    return Benchmark(
        "large/30-GB-stream", shape, implementations, targets, lambda s: s, warm_up=False, rounds=1
    )


class _Files(NamedTuple):
    partition: Problem
    paths: list[str]
    small: list[str]


@contextmanager
def _write_parquet_files(shape: Shape) -> Iterator[_Files]:
    """Links to one file, written with pyarrow's defaults, so all readers find it in memory."""
    from pyarrow import parquet

    problem = _generate_partition(shape, _FILES)
    with tempfile.TemporaryDirectory() as directory:
        small, *paths = (str(Path(directory, f"{k}.parquet")) for k in range(_FILES + 1))
        parquet.write_table(problem.pyarrow[:1000], small)
        parquet.write_table(problem.pyarrow, paths[0])
        for path in paths[1:]:
            os.link(paths[0], path)
        yield _Files(problem, paths, [small])


def _open_parquet(library: str, paths: list[str]) -> Any:
    if library == "polars":
        import polars

        return polars.scan_parquet(paths)
    from pyarrow import dataset

    return dataset.dataset(paths)


def _fit_files(library: str, paths: list[str]) -> Array:
    fit = gramfit.fit(_open_parquet(library, paths), TARGET)
    return join_theta(fit.intercept, fit.coef)


def _read_files(library: str, options: dict[str, Any], paths: list[str]) -> None:
    source = _open_parquet(library, paths)
    deque((source.collect_batches if library == "polars" else source.to_batches)(**options), 0)


def _make_parquet_benchmark(library: str, *read_options: dict[str, Any]) -> Benchmark:
    def prepare(run: Callable[[list[str]], Any], files: _Files) -> Call:
        importlib.import_module(library)  # here, where its absence is a reason to skip
        return Call(
            partial(run_in_new_process, _measure_process, run, files.small, files.paths), None
        )

    def prepare_gramfit(files: _Files) -> Call:
        return prepare(partial(_fit_files, library), files)._replace(
            count_digits=files.partition.count_digits
        )

    reading = f"{library} reading alone"
    readers = (partial(prepare, partial(_read_files, library, options)) for options in read_options)
    implementations = [
        Implementation(AUTO, prepare_gramfit),
        *(Implementation(reading, reader) for reader in readers),
    ]
    targets = [Memory(AUTO, GB, "total memory"), Within(AUTO, 1.3, reading)]
    group, shape = f"large/3-GB-parquet-{library}", Shape(24_000_000, 16)
    return Benchmark(
        group, shape, implementations, targets, _write_parquet_files, warm_up=False, rounds=2
    )


class _Cluster(NamedTuple):
    partition: Problem
    X: Any
    A: Any  # X with a column of ones
    y: Any


def _copy_partition(shape: Shape, field: str) -> Array:
    return getattr(_generate_partition(shape, _PARTITIONS), field).copy()


@contextmanager
def _start_cluster(shape: Shape) -> Iterator[_Cluster]:
    """Worker processes on loopback, which already hold the data when the clock starts."""
    import dask
    import dask.array as da
    from distributed import Client, LocalCluster, wait

    problem = _generate_partition(shape, _PARTITIONS)

    def distribute(field: str) -> Any:
        parts = (dask.delayed(_copy_partition)(shape, field) for _ in range(_PARTITIONS))
        size = getattr(problem, field).shape
        return da.concatenate([da.from_delayed(part, size, float) for part in parts]).persist()

    with (
        patch.dict(os.environ),  # the cluster sets OMP_NUM_THREADS=1 here, and would leave it so
        LocalCluster(n_workers=_WORKERS, host="127.0.0.1", dashboard_address=None) as cluster,
        Client(cluster),
    ):
        X, y = distribute("X"), distribute("y")
        A = X.map_blocks(
            prepend_ones, chunks=(X.chunks[0], (len(problem.theta),)), dtype=float
        ).persist()
        wait([X, A, y])
        yield _Cluster(problem, X, A, y)


def _import_dask_ml() -> None:
    """Import dask-ml on a worker before timing, because it gets only one sample."""
    importlib.import_module("dask_ml.linear_model")


def _make_dask_benchmark() -> Benchmark:
    def prepare_gramfit(cluster_data: _Cluster) -> Call:
        return Call(
            lambda: gramfit.fit(cluster_data.X, cluster_data.y),
            cluster_data.partition.count_fit_digits,
        )

    def prepare_dask_ml(solver: str, cluster_data: _Cluster) -> Call:
        from dask_ml.linear_model import LinearRegression
        from distributed import get_client

        get_client().run(_import_dask_ml)
        model = LinearRegression(C=1e30, solver=solver)  # a large C disables the penalty
        return Call(
            lambda: model.fit(cluster_data.X, cluster_data.y),
            cluster_data.partition.count_estimator_digits,
        )

    def prepare_lstsq(cluster_data: _Cluster) -> Call:
        from dask.array import linalg

        return Call(
            lambda: linalg.lstsq(cluster_data.A, cluster_data.y)[0].compute(),
            cluster_data.partition.count_digits,
        )

    implementations = [
        Implementation(AUTO, prepare_gramfit),
        *(
            Implementation(DASK_ML, partial(prepare_dask_ml, solver))
            for solver in ("newton", "lbfgs")
        ),
        Implementation(DASK_LSTSQ, prepare_lstsq),
    ]
    targets: list[Target] = [Faster(AUTO, 5, (DASK_ML,)), Faster(AUTO, 2, (DASK_LSTSQ,))]
    return Benchmark(
        "large/dask", Shape(2_000_000, 32), implementations, targets, _start_cluster, warm_up=False
    )


def make_benchmarks() -> Iterator[Benchmark]:
    yield _make_stream_benchmark()
    yield _make_parquet_benchmark("pyarrow", {}, {"batch_readahead": 2, "fragment_readahead": 1})
    yield _make_parquet_benchmark("polars", {})
    yield _make_dask_benchmark()
