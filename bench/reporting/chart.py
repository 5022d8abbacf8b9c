"""One figure: the speed of a fit, and its accuracy on NIST's data, beside the peers."""

from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.baselines.least_squares import BY_HAND
from bench.harness.data import MAX_DIGITS
from bench.harness.results import Report, Result
from bench.reporting.tables import collect_nist_digits, format_seconds

_GRAMFIT_COLOR, _PEER_COLOR, _NOTE_COLOR = "#1565c0", "#a7b0b8", "#59636e"
_SPEED_GROUPS = ("fit/tall/", "shape/", "fit/", "random/")  # the first of these that ran


def draw_chart(report: Report, path: Path) -> bool:
    """False, and no file, if the report has neither a fit nor the NIST sets."""
    fits, digits = _select_fits(report), collect_nist_digits(report, "coefficients")
    if not (fits or digits):
        return False
    seconds = _compute_mean_seconds(fits)
    worst = {name: min(by_dataset.values()) for name, by_dataset in digits.items()}
    names = sorted(
        seconds | worst, key=lambda name: (not _is_gramfit(name), seconds.get(name, 1e9))
    )
    panels = bool(fits) + bool(digits)
    figure = Figure((2.4 + 4 * panels, 1.2 + 0.32 * len(names)), dpi=160, layout="constrained")
    axes = list(figure.subplots(1, panels, sharey=True, squeeze=False)[0])
    if fits:
        slowest = max(seconds.values())
        speeds = {name: slowest / value for name, value in seconds.items()}
        labels = {name: format_seconds(value) for name, value in seconds.items()}
        _draw_bars(
            axes[0],
            names,
            speeds,
            labels,
            "Speed of a fit (longer is faster)",
            _describe_sizes(fits),
        )
    if digits:
        labels = {name: f"{value:.1f}" for name, value in worst.items()}
        set_count = max(map(len, digits.values()))
        note = f"worst coefficient of {set_count} NIST sets, best peer settings"
        _draw_bars(axes[-1], names, worst, labels, "Correct digits", note)
        axes[-1].set_xlim(0, MAX_DIGITS)
    axes[0].set_yticks(range(len(names)), names)
    axes[0].set_ylim(len(names) - 0.5, -0.5)
    figure.supxlabel(report.runs[-1]["hardware"], fontsize=8, color=_NOTE_COLOR, x=0.99, ha="right")
    figure.savefig(path)
    return True


def _is_gramfit(name: str) -> bool:
    return name.startswith("gramfit")


def _select_fits(report: Report) -> list[Result]:
    """The fits of one group that had the most implementations."""
    for prefix in _SPEED_GROUPS:
        fits = [
            r for r in report.results if r.benchmark.startswith(prefix) and BY_HAND in r.timed_rows
        ]
        if fits:
            fullest = max(fits, key=lambda fit: len(fit.timed_rows))
            return [fit for fit in fits if fit.timed_rows.keys() == fullest.timed_rows.keys()]
    return []


def _describe_sizes(fits: list[Result]) -> str:
    sizes = [fit.benchmark.split("/")[-1].split("-")[0].split("x") for fit in fits]
    if len(sizes) == 1:
        return "{:,} rows × {:,} columns".format(*map(int, sizes[0]))
    columns = sorted({int(size[1]) for size in sizes})
    span = f"{columns[0]} to {columns[-1]}" if len(columns) > 1 else columns[0]
    return f"geometric mean of {len(sizes)} shapes, {span} columns"


def _compute_mean_seconds(fits: list[Result]) -> dict[str, float]:
    times = defaultdict(list)
    for fit in fits:
        for name, row in fit.timed_rows.items():
            times[name].append(row.seconds or 0)
    return {name: geometric_mean(values) for name, values in times.items()}


def _draw_bars(
    axes: Axes,
    names: list[str],
    values: dict[str, float],
    labels: dict[str, str],
    title: str,
    note: str,
) -> None:
    colors = [_GRAMFIT_COLOR if _is_gramfit(name) else _PEER_COLOR for name in names]
    lengths = [values.get(name, 0) for name in names]
    bars = axes.barh(range(len(names)), lengths, height=0.68, color=colors)
    axes.bar_label(bars, [labels.get(name, "") for name in names], padding=4, fontsize=9)
    axes.set_title(title, loc="left", fontweight="bold", fontsize=11, pad=18)
    axes.text(0, 1.02, note, transform=axes.transAxes, fontsize=9, color=_NOTE_COLOR)
    axes.set_xticks([])
    axes.margins(x=0.2)
    axes.tick_params(left=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.spines["left"].set_color(_PEER_COLOR)
