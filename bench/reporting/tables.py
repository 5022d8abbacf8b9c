"""Results as tables, for the terminal and for Markdown."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from bench.harness.results import ImplementationResult, Report, Result
from bench.harness.shapes import MB


class Table(NamedTuple):
    title: str
    header: list[str]  # a name that starts with ">" marks a column of numbers
    rows: list[list[str]]


def format_seconds(seconds: float) -> str:
    unit, name = (1, "s") if seconds >= 1 else (1e-3, "ms") if seconds >= 1e-3 else (1e-6, "µs")
    value = seconds / unit
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {name}"


def make_run_table(run: dict[str, Any]) -> Table:
    return Table("Run", ["", ""], [[key, value] for key, value in run.items()])


def make_benchmark_tables(result: Result) -> list[Table]:
    if result.skipped:
        return [Table(f"{result.benchmark}: skipped, {result.skipped}", [], [])]
    first = next((row.seconds for row in result.rows if row.seconds), math.nan)
    limit = result.limit_seconds
    bound = "read" if limit == result.read_seconds else "FMA"

    def format_cells(row: ImplementationResult) -> list[str]:
        if row.seconds is None:
            return [row.name, "", "", "", "", "", row.note]
        return [
            row.name,
            format_seconds(row.seconds) if result.is_timed else "",
            f"{row.seconds / first:.2f}x" if result.is_timed else "",
            "" if row.digits is None else f"{row.digits:.1f}",
            ""
            if row.peak_bytes is None or not result.is_timed
            else f"{row.peak_bytes / MB:.0f} MB",
            f"{limit / row.seconds:.0%}" if limit else "",
            row.note,
        ]

    header = [
        "implementation",
        ">time",
        ">ratio",
        ">digits",
        ">memory",
        f">of {bound} limit",
        "note",
    ]
    verdicts = [[v.target, v.measured, v.status] for v in result.verdicts if not v.mean_factor]
    tables = [Table(result.benchmark, header, [format_cells(row) for row in result.rows])]
    return [*tables, Table("", ["target", "measured", "verdict"], verdicts)] if verdicts else tables


def make_summary_tables(report: Report) -> list[Table]:
    failures = [[result.benchmark, row.name, row.note] for result, row in report.failures]
    tables = [
        *_make_nist_tables(report),
        _make_solvers_table(report),
        _make_untargeted_table(report),
        Table("Failures", ["benchmark", "implementation", "error"], failures),
        _make_targets_table(report),
    ]
    return [table for table in tables if table.rows]


def collect_nist_digits(report: Report, kind: str) -> dict[str, dict[str, float]]:
    """Correct digits by implementation and data set. A failure counts as 0."""
    digits: dict[str, dict[str, float]] = {}
    for result in report.results:
        if result.benchmark.startswith(f"nist/{kind}/"):
            for row in result.rows:
                if row.failed or row.digits is not None:
                    digits.setdefault(row.name, {})[result.benchmark.split("/")[2]] = (
                        row.digits or 0.0
                    )
    return digits


def _make_nist_tables(report: Report) -> Iterable[Table]:
    for kind in ("coefficients", "standard-errors"):
        digits = collect_nist_digits(report, kind)
        sets = list(dict.fromkeys(name for entries in digits.values() for name in entries))
        rows = [
            [
                name,
                *(f"{entries[s]:.1f}" if s in entries else "" for s in sets),
                f"{min(entries.values()):.1f}",
            ]
            for name, entries in digits.items()
        ]
        title = f"NIST StRD: correct digits in the worst of the {kind.replace('-', ' ')}"
        yield Table(title, ["", *(f">{name}" for name in [*sets, "worst"])], rows)


def _make_solvers_table(report: Report) -> Table:
    """Tabulate the time of each solver by shape."""
    results = [r for r in report.results if r.benchmark.startswith("descent/solvers/")]
    results = [result for result in results if result.is_timed and result.timed_rows]
    names = list(dict.fromkeys(name for result in results for name in result.timed_rows))
    rows = []
    for result in results:
        times = {name: row.seconds for name, row in result.timed_rows.items() if row.seconds}
        cells = (format_seconds(times[name]) if name in times else "" for name in names)
        rows.append([result.benchmark.split("/")[2], *cells, min(times, key=times.__getitem__)])
    return Table("Solvers by shape", ["shape", *(f">{name}" for name in names), "fastest"], rows)


def _make_untargeted_table(report: Report) -> Table:
    """Compare gramfit's first backend, in each input format, with the fastest peer."""
    entries = []
    for result in report.results:
        times = {name: row.seconds for name, row in result.timed_rows.items() if row.seconds}
        gramfit_names = [name for name in times if result.timed_rows[name].is_gramfit]
        peers = [name for name in times if name not in gramfit_names]
        if gramfit_names and peers and result.is_timed and not result.verdicts:
            peer = min(peers, key=times.__getitem__)
            for name in (name for name in gramfit_names if name.startswith(gramfit_names[0])):
                speed = times[peer] / times[name]
                cells = [
                    result.benchmark,
                    name,
                    format_seconds(times[name]),
                    f"{speed:.2f}x",
                    peer,
                ]
                entries.append((speed, cells))
    header = ["benchmark", "implementation", ">time", ">speed", "fastest peer"]
    return Table("Jobs with no target, worst first", header, [row for _, row in sorted(entries)])


def _make_targets_table(report: Report) -> Table:
    entries = report.collect_verdicts()
    entries.sort(key=lambda pair: math.inf if pair[1].score is None else pair[1].score)
    rows = [
        ["" if v.score is None else f"{v.score:.2f}", v.status, name, v.target, v.measured]
        for name, v in entries
    ]
    counts = Counter(verdict.status.lower() for _, verdict in entries)
    totals = ", ".join(f"{count} {status}" for status, count in counts.items())
    header = [">ratio to target", "verdict", "benchmark", "target", "measured"]
    return Table(f"Targets, worst first: {totals}", header, rows)


def _align_cells(table: Table) -> list[list[str]]:
    """The header and the rows, padded, without the columns that are empty."""
    columns = []
    for name, *cells in zip(table.header, *table.rows, strict=True):
        if any(cells):
            width = max(map(len, [name.lstrip(">"), *cells]))
            pad = str.rjust if name.startswith(">") else str.ljust
            columns.append([pad(cell, width) for cell in [name.lstrip(">"), *cells]])
    return [list(line) for line in zip(*columns, strict=True)]


def format_text(tables: Iterable[Table]) -> str:
    lines = []
    for table in tables:
        body = ["  " + "  ".join(cells).rstrip() for cells in _align_cells(table)]
        lines += [*filter(str.strip, [table.title, *body]), ""]
    return "\n".join(lines)


def format_markdown(report: Report) -> str:
    tables = [*map(make_run_table, report.runs), *reversed(make_summary_tables(report))]
    tables += [table for result in report.results for table in make_benchmark_tables(result)]
    lines = ["# Benchmark results", ""]
    for table in tables:
        if table.title:
            lines += [f"## {table.title}", ""]
        if table.rows:
            header, *rows = _align_cells(table)
            rule = ["--:" if f">{name.strip()}" in table.header else "---" for name in header]
            escaped = ([cell.replace("|", r"\|") for cell in row] for row in [header, rule, *rows])
            lines += [*(f"| {' | '.join(cells)} |" for cells in escaped), ""]
    return "\n".join(lines)
