"""The benchmarks run, check their answers and write reports. No test here depends on a time."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from bench.baselines import fixed_effects
from bench.harness import workers
from bench.harness.benchmark import Benchmark, Implementation
from bench.harness.data import count_correct_digits, generate_problem
from bench.harness.environment import ROOT
from bench.harness.measurement import Call, Unavailable
from bench.harness.results import ImplementationResult, Report, Result
from bench.harness.shapes import MB, Shape
from bench.harness.targets import Digits, Either, Faster, MeanFaster, Memory, NearLimit, Within
from bench.harness.timing import run_interleaved
from bench.suites import load_benchmarks, load_suite, tables
from bench.suites.cliffs import draw_random_benchmarks
from exact import solve_least_squares
from exact_inference import compute_standard_errors


def run_bench(*arguments):
    command = [sys.executable, "-m", "bench", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=240)


@pytest.mark.parametrize(
    "shape",
    [
        Shape(41, 3),
        Shape(40, 3, "F", "float32"),
        Shape(41, 3, "strided", weighted=True),
        Shape(40, 4, condition=1e8),
        Shape(60, 1, degree=5),
        Shape(60, 2, degree=2),
    ],
    ids=str,
)
def test_generated_data_has_exactly_the_stated_solution(shape):
    problem = generate_problem(shape)
    exact = solve_least_squares(problem.X, problem.y, problem.weights, degree=shape.degree)
    assert [exact.intercept, *exact.coef] == problem.theta[:, 0].tolist()
    assert exact.cost > 0.01
    assert (problem.X.shape, problem.X.dtype) == ((shape.rows, shape.columns), shape.dtype)


@pytest.mark.parametrize(("actual", "digits"), [(2, 15), (2.002, 3), (-5, 0), (np.nan, 0)])
def test_correct_digits_are_those_of_the_worst_value(actual, digits):
    assert count_correct_digits([1, actual], np.array([1.0, 2.0])) == pytest.approx(digits)


@pytest.mark.parametrize(
    ("target", "score"),
    [
        (Faster("gramfit", 4, ("slow", "fast", "absent")), 0.5),
        (Faster("gramfit", 4, ("absent",)), None),
        (Faster("absent", 4, ("slow",)), None),
        (Within("gramfit", 1.5, "fast"), 3),
        (NearLimit("gramfit", 0.5), 0.8),
        (Memory("gramfit", 100 * MB), 0.5),
        (Digits("gramfit", 10), 1.2),
        (Either("gramfit", (NearLimit("gramfit", 0.5), Faster("gramfit", 2, ("slow",)))), 4),
    ],
)
def test_targets_are_scored_by_their_ratio(target, score):
    rows = [
        ImplementationResult("gramfit", True, 1, 12, 200 * MB),
        ImplementationResult("fast", False, 2),
        ImplementationResult("slow", False, 8),
    ]
    verdict = target.evaluate(Result("benchmark", rows, read_seconds=0.4, fma_seconds=0.1))
    assert verdict.score == pytest.approx(score)
    assert verdict.status == ("not measured" if score is None else "met" if score > 1 else "MISSED")


def test_a_wrong_answer_misses_its_target_and_a_missing_peer_is_skipped():
    implementations = [
        Implementation(
            "gramfit", lambda problem: Call(lambda: problem.theta + 1e-6, problem.count_digits)
        ),
        Implementation(
            "peer", lambda problem: Call(lambda: problem.theta + 1e-6, problem.count_digits)
        ),
        Implementation("absent", lambda problem: __import__("no_such_library")),
    ]
    gramfit_row, peer, missing = rows = run_interleaved(
        Benchmark("benchmark", Shape(50, 2), implementations), 1, smoke=False
    )
    assert (gramfit_row.failed, peer.failed, missing.failed) == (True, False, False)
    assert missing.note == "no_such_library is not installed"
    assert Faster("gramfit", 1e-9, ("peer",)).evaluate(Result("benchmark", rows)).status == "MISSED"


@pytest.mark.skipif(sys.platform != "linux", reason="memory is measured on Linux only")
def test_memory_counts_what_a_call_has_freed_again():
    implementation = Implementation("peer", lambda _: Call(lambda: np.ones(10 * MB).sum(), None))
    (row,) = run_interleaved(Benchmark("benchmark", Shape(50, 2), [implementation]), 1, smoke=True)
    assert 70 * MB < row.peak_bytes < 100 * MB


def test_benchmarks_have_distinct_names_and_the_implementations_that_their_targets_need():
    benchmarks = load_benchmarks()
    assert len({benchmark.name for benchmark in benchmarks}) == len(benchmarks)
    for benchmark in benchmarks:
        needed = {name for target in benchmark.targets for name in target.required_names}
        assert needed <= {implementation.name for implementation in benchmark.implementations}, (
            benchmark.name
        )


def test_a_seed_repeats_the_random_shapes():
    first, again, other = (
        [benchmark.name for benchmark in draw_random_benchmarks(5, seed)] for seed in (1, 1, 2)
    )
    assert first == again != other


# One benchmark per group, except those that compile code or start processes.
_IN_PROCESS = {
    benchmark.group: benchmark
    for benchmark in load_benchmarks()
    if benchmark.warm_up
    and benchmark.group.startswith(("fit/", "descent/", "effects/", "many/", "features/tiny/"))
}


@pytest.mark.parametrize("group", _IN_PROCESS)
def test_each_kind_of_benchmark_gives_right_answers(group):
    benchmark = _IN_PROCESS[group]
    excluded = ("numba", "C++", "fixest")
    ready = [c for c in benchmark.implementations if not any(name in c.name for name in excluded)]
    benchmark = replace(benchmark, implementations=ready)
    rows = run_interleaved(benchmark, 1, smoke=True)
    assert [row for row in rows if row.is_gramfit and row.failed] == []
    if benchmark.shape.condition == 1:
        assert [row for row in rows if row.digits is not None and row.digits < 4] == []


def test_the_command_writes_and_merges_reports(tmp_path):
    pytest.importorskip("threadpoolctl")
    pytest.importorskip("matplotlib")
    only = ["--only", "gramfit numpy", "by hand", "--smoke"]
    first = run_bench("--shape", "500x3", "--layout", "C", "F", *only, "--output", tmp_path / "a")
    assert first.returncode == 0, first.stdout + first.stderr
    assert "NumPy by hand" in first.stdout
    assert run_bench("nist", "--random", 1, *only, "--output", tmp_path / "b").returncode == 0

    merge = run_bench("--merge", *sorted(tmp_path.glob("*.json")), "--output", tmp_path / "all")
    assert merge.returncode == 0, merge.stderr
    report = json.loads((tmp_path / "all.json").read_text())
    assert {result["job"].split("/")[0] for result in report["results"]} == {
        "shape",
        "nist",
        "random",
    }
    assert "shape/500x3-F" in (tmp_path / "all.md").read_text(encoding="utf-8")
    assert (tmp_path / "all.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fits"], "The suites are cliffs, cpp"),
        (["--shape", "12"], "is not ROWSxCOLUMNS"),
        (["--merge", "README.md"], "cannot read README.md"),
        (["--baseline", "docs"], "does not contain a gramfit package"),
    ],
)
def test_bad_arguments_are_explained(arguments, message):
    pytest.importorskip("threadpoolctl")
    refused = run_bench(*arguments)
    assert refused.returncode == 2
    assert message in refused.stderr


def test_a_mean_target_is_the_geometric_mean_and_survives_saving(tmp_path):
    results = []
    for peer_seconds in (1, 9):
        rows = [
            ImplementationResult("gramfit", True, 1),
            ImplementationResult("peer", False, peer_seconds),
        ]
        result = Result(f"suite/{peer_seconds}", rows)
        result.verdicts = [MeanFaster("gramfit", 4, ("peer",)).evaluate(result)]
        results.append(result)
    Report([], results).save(tmp_path / "report.json")
    ((suite, verdict),) = Report.load(tmp_path / "report.json").collect_verdicts()
    assert (suite, verdict.measured, verdict.score) == ("suite", "3.00x over 2 benchmarks", 0.75)


def test_a_python_worker_returns_answers_and_errors():
    def prepare_sum(values, module_name):
        print("output that is not a reply", __import__(module_name))
        return lambda: np.sum(values), float

    worker = workers.PythonWorker(Path(sys.executable))
    with pytest.raises(Unavailable, match="no_such_library is not installed"):
        worker.prepare_calls(prepare_sum, [], "no_such_library")
    (run,) = worker.prepare_calls(prepare_sum, np.arange(5), "math")
    assert run().answer == 10
    with pytest.raises(Unavailable, match="is not installed"):
        workers.PythonWorker(ROOT / "no-such-python").prepare_calls(prepare_sum)


def test_the_baseline_is_the_package_in_the_given_directory(tmp_path):
    pytest.importorskip("threadpoolctl")
    (tmp_path / "gramfit").mkdir()
    (tmp_path / "gramfit" / "__init__.py").write_text(
        "from types import SimpleNamespace\n"
        "backends = lambda: ['numpy']\n"
        "fit = lambda X, y, **options: SimpleNamespace(intercept=1e9, coef=X[0])\n"
    )
    arguments = ["--shape", "50x2", "--only", "gramfit numpy", "--smoke", "--baseline", tmp_path]
    completed = run_bench(*arguments, "--output", tmp_path / "report")
    assert completed.returncode == 0, completed.stdout + completed.stderr
    current, baseline = Report.load(tmp_path / "report.json").results[0].rows
    assert (baseline.name, baseline.digits) == ("baseline numpy", 0)
    assert current.digits > 10


def test_the_tables_suite_checks_gramfit_and_scipy():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"y": rng.random(40), "a": [*"dcba"] * 10, "x": rng.random(40)})
    benchmark = next(iter(load_suite("tables")))
    benchmark = replace(
        benchmark,
        setup=lambda _: tables.read_table(frame.to_csv(index=False).encode()),
        implementations=[each for each in benchmark.implementations if "numba" not in each.name],
    )
    rows = [row for row in run_interleaved(benchmark, 1, smoke=True) if row.failed or row.seconds]
    assert len(rows) >= 3
    assert [row for row in rows if row.failed or row.digits < 10] == []


@pytest.mark.parametrize("max_dense_levels", [0, 100])
@pytest.mark.parametrize("is_clustered", [False, True])
def test_the_effects_reference_equals_the_exact_dummy_variable_fit(
    is_clustered, max_dense_levels, monkeypatch
):
    monkeypatch.setattr(fixed_effects, "_MAX_DENSE_LEVELS", max_dense_levels)
    rng = np.random.default_rng(0)
    worker, firm = np.arange(31) // 6, rng.integers(3, size=31)  # the last row is a singleton
    x, y = rng.normal(size=(2, 31))
    columns = {"y": y, "x": x, "worker": worker, "firm": firm}
    panel = fixed_effects.Panel(columns, ["worker", "firm"], is_clustered)
    X = np.c_[x, worker[:, None] == np.arange(1, 5), firm[:, None] == np.arange(1, 3)][:30]
    error = compute_standard_errors(X, y[:30], clusters=worker[:30] if is_clustered else None)[1]
    if is_clustered:  # the nested effect counts as 1 parameter, not 5
        error *= np.sqrt((30 - 8) / (30 - 4))
    coef = solve_least_squares(X, y[:30]).coef[0]
    assert panel.count_digits([coef, error]) > 12
    assert panel.count_digits([coef, error * (1 + 1e-7)]) < 10
