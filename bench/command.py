"""From parsed arguments to a written report."""

import shlex
import sys
import time
from argparse import Namespace
from functools import cache
from pathlib import Path

from bench.harness import machine
from bench.harness.benchmark import Benchmark
from bench.harness.environment import ROOT
from bench.harness.measurement import get_unavailable_reason
from bench.harness.results import ImplementationResult, Report, Result
from bench.harness.timing import run_interleaved
from bench.reporting import tables
from bench.selection import UsageError, select_benchmarks


def execute(arguments: Namespace) -> int:
    """Return the exit status: 1 if gramfit raised or gave a wrong answer, and otherwise 0."""
    if arguments.merge:
        report = Report.merge(_load_report(path) for path in arguments.merge)
    else:
        benchmarks = select_benchmarks(arguments)
        if arguments.list:
            for benchmark in benchmarks:
                print(benchmark.name, *benchmark.targets, sep="\n    ")
            return 0
        report = _run_all(benchmarks, arguments)
    print(tables.format_text(tables.make_summary_tables(report)))
    _write_report(
        report, arguments.output or ROOT / "bench" / "results" / time.strftime("%Y%m%d-%H%M%S")
    )
    return int(any(row.is_gramfit for _, row in report.failures))


def _load_report(path: Path) -> Report:
    try:
        return Report.load(path)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"cannot read {path} as the JSON file of a run: {error}") from error


_get_limits = cache(machine.measure_limits)


def _run_all(benchmarks: list[Benchmark], arguments: Namespace) -> Report:
    run = {
        "command": shlex.join(["python", "-m", "bench", *sys.argv[1:]]),
        **machine.describe_machine(),
    }
    if arguments.random:
        run["seed"] = str(arguments.seed)
    if not arguments.smoke and any(benchmark.flops for benchmark in benchmarks):
        run["measured limits"] = str(_get_limits())
    print(tables.format_text([tables.make_run_table(run)]))
    results, start = [], time.perf_counter()
    try:
        for number, benchmark in enumerate(benchmarks, 1):
            print(
                f"[{number}/{len(benchmarks)}, {time.perf_counter() - start:.0f} s]",
                end=" ",
                flush=True,
            )
            results.append(_run_benchmark(benchmark, arguments))
            print(tables.format_text(tables.make_benchmark_tables(results[-1])), flush=True)
    except KeyboardInterrupt:
        print("\nInterrupted. The report holds the benchmarks that finished.\n")
    run["BLAS"] = machine.describe_blas()  # the peers have loaded theirs by now
    return Report([run], results)


def _run_benchmark(benchmark: Benchmark, arguments: Namespace) -> Result:
    is_shrunk = arguments.smoke and benchmark.is_timed
    name = benchmark.name + " (AVX2)" * arguments.avx2 + " (shrunk)" * is_shrunk
    result = Result(name, is_timed=benchmark.is_timed and not is_shrunk)
    try:
        result.rows = run_interleaved(benchmark, arguments.rounds, arguments.smoke)
    except Exception as error:
        result.skipped = get_unavailable_reason(error)
        if not result.skipped:
            result.rows = [
                ImplementationResult(
                    "set-up", True, failed=True, note=f"{type(error).__name__}: {error}"
                )
            ]
    if is_shrunk:
        return result
    if benchmark.flops:
        result.read_seconds = benchmark.shape.read_bytes / _get_limits().bytes_per_second
        result.fma_seconds = benchmark.flops(benchmark.shape) / _get_limits().flops
    result.verdicts = [target.evaluate(result) for target in benchmark.targets]
    return result


def _write_report(report: Report, stem: Path) -> None:
    stem.parent.mkdir(parents=True, exist_ok=True)
    json_path, markdown_path, image_path = (
        stem.with_name(f"{stem.name}.{kind}") for kind in ("json", "md", "png")
    )
    report.save(json_path)
    markdown_path.write_text(tables.format_markdown(report), encoding="utf-8")
    print(f"Wrote {json_path}\nWrote {markdown_path}")
    try:
        from bench.reporting.chart import draw_chart
    except ModuleNotFoundError as error:
        print(f"No chart: {get_unavailable_reason(error)}.")
        return
    print(
        f"Wrote {image_path}"
        if draw_chart(report, image_path)
        else "No chart: no benchmark in it ran."
    )
