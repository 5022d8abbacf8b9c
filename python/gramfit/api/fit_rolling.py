"""`gramfit.fit_rolling`: one fit for each row, from the window that ends there."""

import datetime
from typing import Any

import numpy as np

from gramfit.api.batched_arguments import check_missing_rows, read_batched_problem
from gramfit.core.options import get_options, validate_integer, validate_number
from gramfit.inputs.dataset import Dataset
from gramfit.inputs.group_keys import find_groups, get_key_arguments, get_key_columns
from gramfit.inputs.libraries import is_instance
from gramfit.inputs.roles import ColumnRoles
from gramfit.inputs.timeline import Timeline
from gramfit.inputs.times import Times, read_times
from gramfit.results.batched import RollingFits
from gramfit.solvers.batched.rolling import solve_rolling
from gramfit.solvers.batched.solver import BatchedProblem
from gramfit.solvers.batched.windows import Windows


def fit_rolling(
    X: Any,
    y: Any,
    window: Any = None,
    *,
    groups: Any = None,
    time: Any = None,
    halflife: Any = None,
    min_rows: int | None = None,
    weights: Any = None,
    intercept: bool = True,
    ridge: float = 0.0,
    missing: str = "flag",
    standard_errors: bool = False,
    backend: str = "auto",
    threads: int | None = None,
) -> RollingFits:
    """Fit y on the columns of X once for each row, from the window that ends with it.

    A window that cannot be fitted gets a status and NaN, and changes no other window.

    Args:
        X: An array (1-D for one column) or a data frame.
        y: One target, or its name in a data frame X.
        window: The number of rows, or None for an expanding window from the first row. With `time`
            it is a duration: the fit at time t has all rows with a time in (t - window, t].
        groups: A key for each row, as for `fit_groups`. A window holds only rows of its own key.
        time: A number or a date for each row, in any order, or a column name. For dates, a duration
            is a timedelta, or text such as "30D" or "90min".
        halflife: The age at which the weight of a row is halved: rows, or with `time` a duration.
        min_rows: Fit each window that has this many rows of positive weight. By default, a fit
            needs as many such rows as coefficients, and without `time` also a full window.
        weights: One for each row, at least 0, or a column name. Rows of weight 0 are ignored.
        intercept: Whether the model has a constant.
        ridge: Adds ridge·‖coef‖² to each window's Σ w r².
        missing: For a row with NaN, null or a masked entry: "flag" its windows with a status,
            "drop" the row, or "raise". A missing key or time is an error unless its row is dropped.
        standard_errors: Whether to compute `std_error` and `residual_sd`.
        backend: "auto", "cpp", "numba" or "numpy".
        threads: The maximum thread count.

    Returns:
        Arrays with one entry for each row, in the order of X.

    Raises:
        ValueError: For invalid options or shapes, a negative weight, or more than 100 columns.
        TypeError: For an argument or a column of an unsupported type.
    """
    options = get_options(intercept=intercept, ridge=ridge, threads=threads)
    if time is None:
        window, halflife = _validate_row_counts(window, halflife)
    columns = {} if groups is None else get_key_columns(groups, X)
    arguments = get_key_arguments(columns)
    extra = {arguments[name]: values for name, values in columns.items()} | {"time": time}
    roles = ColumnRoles(y, weights, extra=extra)
    problem, dataset = read_batched_problem(
        "fit_rolling", X, roles, options, min_rows, missing, standard_errors, backend
    )
    times, spans, skipped_count = None, [window, halflife], 0
    if time is not None:
        times = read_times(dataset.extra["time"])
    timeline = _make_timeline(problem, dataset, arguments, times, missing)
    if times is not None:
        named_spans = zip(("window", "halflife"), spans, strict=True)
        spans = [
            None if span is None else times.convert_duration(name, span)
            for name, span in named_spans
        ]
    elif window is not None:
        _check_window_length(window, problem)
        skipped_count = min(window - 1, dataset.n_rows) if min_rows is None else 0
    windows = Windows.create(timeline, spans[0], spans[1], problem)
    solution = solve_rolling(problem, windows, skipped_count)
    index = X.index if is_instance(X, "pandas", "DataFrame", "Series") else None
    return RollingFits(
        solution, dataset.schema, problem, missing, window, halflife, timeline, index
    )


def _validate_row_counts(window: Any, halflife: Any) -> tuple[int | None, float | None]:
    for name, value in (("window", window), ("halflife", halflife)):
        if isinstance(value, str | datetime.timedelta | np.timedelta64):
            raise TypeError(
                f"{name}={value!r} is not a number of rows. For a duration, also pass time=, such "
                "as a column name or frame.index."
            )
    return (
        None if window is None else validate_integer("window", window, 1),
        None if halflife is None else validate_number("halflife", halflife, allow_zero=False),
    )


def _check_window_length(window: int, problem: BatchedProblem) -> None:
    if problem.min_rows > window:
        raise ValueError(f"min_rows={problem.min_rows} must be at most window={window}.")
    # A window may lack all but one level of each categorical column.
    count = problem.required_row_count - sum(
        term.codes.level_count - 1 for term in problem.level_terms
    )
    if window < count:
        raise ValueError(
            f"window={window} is too short for {count} coefficients. "
            "Use a longer window, fewer columns or a ridge."
        )


def _make_timeline(
    problem: BatchedProblem,
    dataset: Dataset,
    arguments: dict[str, str],
    times: Times | None,
    missing: str,
) -> Timeline:
    """Sort the rows. `arguments` has the key in `dataset.extra` of each key column."""
    groups = None
    if arguments:
        columns = {name: dataset.extra[argument] for name, argument in arguments.items()}
        groups = find_groups(columns, problem.backend.batched.sort_rows)
        check_missing_rows("groups", groups.unlabeled_rows, problem, missing)
    if times is None:
        return Timeline.create(dataset.n_rows, groups, None, None)
    if times.missing_mask is not None:
        check_missing_rows("time", np.flatnonzero(times.missing_mask), problem, missing)
    timeline = Timeline.create(dataset.n_rows, groups, times.values, times.missing_mask)
    if not timeline.position_count:
        raise ValueError("No rows are left: each one has a missing key or a missing time.")
    return timeline
