"""The kinds of target, and their evaluation."""

from dataclasses import dataclass, replace

from bench.harness.results import ImplementationResult, Result, Verdict
from bench.harness.shapes import MB


@dataclass(frozen=True)
class Target:
    subject: str  # the implementation that must meet it

    @property
    def required_names(self) -> tuple[str, ...]:
        return (self.subject,)

    def describe(self) -> str:
        raise NotImplementedError

    def measure(self, row: ImplementationResult, result: Result) -> tuple[str, float] | None:
        """Return the figure as text and its ratio to the target, or None if it is unmeasured."""
        raise NotImplementedError

    def evaluate(self, result: Result) -> Verdict:
        if any(
            row.failed and row.is_gramfit and row.name in self.required_names for row in result.rows
        ):
            return Verdict(str(self), "failed", 0.0)
        row = result.timed_rows.get(self.subject)
        measurements = self.measure(row, result) if row else None
        return Verdict(str(self), *(measurements or ("", None)))

    def __str__(self) -> str:
        return f"{self.subject.removeprefix('gramfit ')}: {self.describe()}"


@dataclass(frozen=True)
class Faster(Target):
    """At least `factor` times the speed of the fastest of `peers`."""

    factor: float
    peers: tuple[str, ...]

    @property
    def required_names(self) -> tuple[str, ...]:
        return (self.subject, *self.peers)

    def describe(self) -> str:
        return f"{self.factor:g}x {self.peers[0] if len(self.peers) == 1 else 'the fastest peer'}"

    def measure(self, row: ImplementationResult, result: Result) -> tuple[str, float] | None:
        times = {
            name: result.timed_rows[name].seconds or 0
            for name in self.peers & result.timed_rows.keys()
        }
        if not times or not row.seconds:
            return None
        fastest = min(times, key=times.__getitem__)
        ratio = times[fastest] / row.seconds
        text = f"{ratio:.2f}x" + (f" {fastest}" if len(self.peers) > 1 else "")
        if len(times) < len(self.peers):
            text += f" ({len(times)} of {len(self.peers)} peers ran)"
        return text, ratio / self.factor


@dataclass(frozen=True)
class MeanFaster(Faster):
    """Like `Faster`, for the geometric mean over the suite's benchmarks that have this target."""

    def describe(self) -> str:
        return f"{super().describe()} in the geometric mean"

    def evaluate(self, result: Result) -> Verdict:
        return replace(super().evaluate(result), mean_factor=self.factor)


@dataclass(frozen=True)
class Within(Target):
    """At most `factor` times the time of `other`."""

    factor: float
    other: str

    @property
    def required_names(self) -> tuple[str, ...]:
        return (self.subject, self.other)

    def describe(self) -> str:
        return f"at most {self.factor:g}x the time of {self.other}"

    def measure(self, row: ImplementationResult, result: Result) -> tuple[str, float] | None:
        other = result.timed_rows.get(self.other)
        if not (other and other.seconds and row.seconds):
            return None
        ratio = row.seconds / other.seconds
        return f"{ratio:.2f}x", self.factor / ratio


@dataclass(frozen=True)
class NearLimit(Target):
    fraction: float

    def describe(self) -> str:
        return f"{self.fraction:.0%} of the machine's limit"

    def measure(self, row: ImplementationResult, result: Result) -> tuple[str, float] | None:
        if not (result.limit_seconds and row.seconds):
            return None
        fraction = result.limit_seconds / row.seconds
        return f"{fraction:.0%}", fraction / self.fraction


@dataclass(frozen=True)
class Memory(Target):
    max_bytes: int
    kind: str = "extra memory"

    def describe(self) -> str:
        return f"under {self.max_bytes // MB:,} MB of {self.kind}"

    def measure(self, row: ImplementationResult, result: Result) -> tuple[str, float] | None:
        if row.peak_bytes is None:
            return None
        return f"{row.peak_bytes / MB:.0f} MB", self.max_bytes / max(row.peak_bytes, MB)


@dataclass(frozen=True)
class Digits(Target):
    min_digits: float

    def describe(self) -> str:
        return f"{self.min_digits:g} correct digits"

    def measure(self, row: ImplementationResult, result: Result) -> tuple[str, float] | None:
        return None if row.digits is None else (f"{row.digits:.1f}", row.digits / self.min_digits)


@dataclass(frozen=True)
class Either(Target):
    choices: tuple[Target, ...]

    @property
    def required_names(self) -> tuple[str, ...]:
        return tuple(name for choice in self.choices for name in choice.required_names)

    def describe(self) -> str:
        return ", or ".join(choice.describe() for choice in self.choices)

    def measure(self, row: ImplementationResult, result: Result) -> tuple[str, float] | None:
        measurements = [
            figure for choice in self.choices if (figure := choice.measure(row, result))
        ]
        if not measurements:
            return None
        return ", ".join(text for text, _ in measurements), max(score for _, score in measurements)
