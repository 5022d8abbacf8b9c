"""Benchmark results and their JSON serialization."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

_JSON_KEYS = {"benchmark": "job", "is_gramfit": "is_ours"}  # where they differ from the fields
_FIELD_NAMES = {key: name for name, key in _JSON_KEYS.items()}


def _rename_keys(names: dict[str, str], items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    return {names.get(key, key): value for key, value in items}


@dataclass
class ImplementationResult:
    """One implementation in one benchmark. Without `seconds`, `note` says why."""

    name: str
    is_gramfit: bool
    seconds: float | None = None
    digits: float | None = None
    peak_bytes: int | None = None
    failed: bool = False  # it raised, or it is gramfit and its answer was wrong
    note: str = ""


@dataclass
class Verdict:
    target: str
    measured: str
    score: float | None  # the ratio to the target: 1 and above is met. None: not measured
    mean_factor: float | None = None  # of a MeanFaster target, whose verdicts the report combines

    @property
    def status(self) -> str:
        return "not measured" if self.score is None else "met" if self.score >= 1 else "MISSED"


@dataclass
class Result:
    benchmark: str
    rows: list[ImplementationResult] = field(default_factory=list)
    verdicts: list[Verdict] = field(default_factory=list)
    read_seconds: float | None = None  # for one read of the data, at the measured bandwidth
    fma_seconds: float | None = None  # for the benchmark's arithmetic, at the measured peak
    skipped: str = ""
    is_timed: bool = True  # False: only its digits mean anything

    @property
    def timed_rows(self) -> dict[str, ImplementationResult]:
        return {row.name: row for row in self.rows if row.seconds is not None}

    @property
    def limit_seconds(self) -> float | None:
        return max(self.read_seconds or 0, self.fma_seconds or 0) or None


@dataclass
class Report:
    runs: list[dict[str, Any]]  # the command, hardware and libraries of each
    results: list[Result]

    @property
    def failures(self) -> list[tuple[Result, ImplementationResult]]:
        return [(result, row) for result in self.results for row in result.rows if row.failed]

    def collect_verdicts(self) -> list[tuple[str, Verdict]]:
        """Return (benchmark or suite name, verdict) pairs, with geometric means computed."""
        verdicts, scores_by_target = [], defaultdict(list)
        for result in self.results:
            for verdict in result.verdicts:
                if verdict.mean_factor is None:
                    verdicts.append((result.benchmark, verdict))
                elif verdict.score is not None:
                    key = result.benchmark.partition("/")[0], verdict.target, verdict.mean_factor
                    scores_by_target[key].append(verdict.score)
        for (suite, target, factor), scores in scores_by_target.items():
            score = math.prod(scores) ** (1 / len(scores))
            measured = f"{score * factor:.2f}x over {len(scores)} benchmarks"
            verdicts.append((suite, Verdict(target, measured, score)))
        return verdicts

    def save(self, path: Path) -> None:
        fields = asdict(self, dict_factory=partial(_rename_keys, _JSON_KEYS))
        path.write_text(json.dumps(fields, indent=1), encoding="utf-8")

    @classmethod
    def load(cls, path: Path) -> Report:
        saved = json.loads(
            path.read_text(encoding="utf-8"), object_pairs_hook=partial(_rename_keys, _FIELD_NAMES)
        )
        for result in saved["results"]:
            result["rows"] = [ImplementationResult(**row) for row in result["rows"]]
            result["verdicts"] = [Verdict(**verdict) for verdict in result["verdicts"]]
        return cls(saved["runs"], [Result(**result) for result in saved["results"]])

    @classmethod
    def merge(cls, reports: Iterable[Report]) -> Report:
        """Combine `reports`, keeping the last result of a benchmark that ran more than once."""
        runs = []
        results: dict[str, Result] = {}
        for report in reports:
            runs += report.runs
            results |= {result.benchmark: result for result in report.results}
        return cls(runs, list(results.values()))
