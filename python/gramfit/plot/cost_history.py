"""The cost against the step count."""

import numpy as np

from gramfit.core.errors import import_extra
from gramfit.core.types import Float64Array
from gramfit.plot.common import PLAIN_TEXT, Axes, ensure_axes, get_target_names, set_labels
from gramfit.results.fit import Fit
from gramfit.results.learning_rate_sweep import LearningRateSweep
from gramfit.solvers.gradient_descent.solver import format_rate_limit

_LINE_STYLES = {"converged": "-", "too slow": "--", "diverged": ":"}
_MIN_LOG_SCALE_RATIO = 20.0  # of the maximum cost to the minimum
_MAX_COST_RATIO = 1e3  # of the largest cost shown beside stable curves, to the initial cost
_COST_MARGIN = 2.0
_MAX_DRAWN_COST = 1e250  # the ticks of a logarithmic axis overflow near the limit of float64
_MAX_LINEAR_STEP_COUNT = 20


def cost(result: Fit | LearningRateSweep, *, ax: Axes | None = None) -> Axes:
    """Plot J after each step, for each target of a fit or each learning rate of a sweep.

    Returns `ax`, or new Axes if it is None. Raises ValueError if the fit has no history.
    """
    if isinstance(result, LearningRateSweep):
        return _plot_sweep(result, ensure_axes(ax))
    if not isinstance(result, Fit):
        raise TypeError(f"cost takes a Fit or a LearningRateSweep, not a {type(result).__name__}.")
    if result.history is None:
        raise ValueError(f'A fit by solver="{result.solver}" has no history. Use solver="gd".')
    costs, steps, ax = result.history.cost, result.history.steps, ensure_axes(ax)
    lines = ax.plot(steps, costs, marker="o" if len(steps) <= 30 else "", markersize=4)
    if len(lines) > 1:
        for text in ax.legend(lines, get_target_names(result)).get_texts():
            text.set(**PLAIN_TEXT)
    _configure_axes(ax, costs)
    return ax


def _plot_sweep(sweep: LearningRateSweep, ax: Axes) -> Axes:
    best, max_cost = sweep.best, _choose_max_cost(sweep)
    for trial in sweep.trials:
        name = f"{trial.rate:g}: {trial.status}" + (", best" if trial.rate == best else "")
        ax.plot(
            trial.steps,
            np.fmin(trial.cost, _MAX_DRAWN_COST),  # matplotlib would omit inf and NaN
            _LINE_STYLES[trial.status],
            linewidth=3.0 if trial.rate == best else 1.5,
            marker="^" if trial.status == "diverged" else "",
            markevery=[-1],
            label=name,
        )
    costs = np.fmin(np.concatenate([trial.cost for trial in sweep.trials]), max_cost)
    ax.set_autoscaley_on(False)
    if (costs > 0).any():
        ax.set_ylim(costs[costs > 0].min() / 1.5, max_cost)
    _configure_axes(ax, costs)
    if max(trial.steps[-1] for trial in sweep.trials) > _MAX_LINEAR_STEP_COUNT:
        ax.set_xscale("symlog", linthresh=1, linscale=0.6)
    ax.set_xlim(left=0)
    title = "learning rate"
    if sweep.max_stable_rate is not None:
        title += f"\nstable below {format_rate_limit(sweep.max_stable_rate)}"
    legend = ax.legend(title=title, fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5))
    legend.get_title().set_multialignment("center")
    return ax


def _choose_max_cost(sweep: LearningRateSweep) -> float:
    """Return a limit above the diverging curves, unless that would flatten the stable ones."""
    peak = max(float(np.fmin(trial.cost, _MAX_DRAWN_COST).max()) for trial in sweep.trials)
    if sweep.best is None:
        return _COST_MARGIN**2 * peak
    return _COST_MARGIN * min(peak, _MAX_COST_RATIO * float(sweep.trials[0].cost[0]))


def _configure_axes(ax: Axes, costs: Float64Array) -> None:
    set_labels(ax, "steps", "cost J")
    ticker = import_extra("matplotlib.ticker", "plot")
    ax.xaxis.set_major_locator(ticker.MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    positive = costs[costs > 0]
    if positive.size and positive.max() > _MIN_LOG_SCALE_RATIO * positive.min():
        ax.set_yscale("log")
