"""`gramfit.fit_groups`: one fit for each key."""

from typing import Any

from gramfit.api.batched_arguments import check_missing_rows, read_batched_problem
from gramfit.core.options import get_options
from gramfit.inputs.group_keys import find_groups, get_key_arguments, get_key_columns
from gramfit.inputs.labels import get_time_zone
from gramfit.inputs.roles import ColumnRoles
from gramfit.results.batched import GroupFits
from gramfit.solvers.batched.groups import solve_groups


def fit_groups(
    X: Any,
    y: Any,
    groups: Any,
    *,
    min_rows: int | None = None,
    weights: Any = None,
    intercept: bool = True,
    ridge: float = 0.0,
    missing: str = "flag",
    standard_errors: bool = False,
    backend: str = "auto",
    threads: int | None = None,
) -> GroupFits:
    """Fit y on the columns of X once for each key, in the order of the sorted keys.

    A group that cannot be fitted gets a status and NaN, and changes no other group. One that
    lacks a level of a categorical column gets NaN only for the coefficients that are unidentified.

    Args:
        X: An array (1-D for one column) or a data frame.
        y: One target, or its name in a data frame X.
        groups: A key for each row, in any order, or a column name. For keys of several columns:
            a list of names or of columns, a data frame, a MultiIndex or a 2-D array.
        min_rows: Fit only groups with this many rows of positive weight. By default, a group needs
            as many as there are coefficients.
        weights: One for each row, at least 0, or a column name. Rows of weight 0 are ignored.
        intercept: Whether the model has a constant.
        ridge: Adds ridge·‖coef‖² to each group's Σ w r².
        missing: For a row with NaN, null or a masked entry: "flag" its group with a status,
            "drop" the row, or "raise". A missing key is an error unless its row is dropped.
        standard_errors: Whether to compute `std_error` and `residual_sd`.
        backend: "auto", "cpp", "numba" or "numpy".
        threads: The maximum thread count.

    Returns:
        Arrays with one entry for each key.

    Raises:
        ValueError: For invalid options or shapes, a negative weight, or more than 100 columns.
        TypeError: For an argument or a column of an unsupported type.
    """
    options = get_options(intercept=intercept, ridge=ridge, threads=threads)
    columns = get_key_columns(groups, X)
    arguments = get_key_arguments(columns)
    roles = ColumnRoles(y, weights, extra={arguments[name]: columns[name] for name in columns})
    problem, dataset = read_batched_problem(
        "fit_groups", X, roles, options, min_rows, missing, standard_errors, backend
    )
    columns = {name: dataset.extra[argument] for name, argument in arguments.items()}
    row_groups = find_groups(columns, problem.backend.batched.sort_rows)
    check_missing_rows("groups", row_groups.unlabeled_rows, problem, missing)
    solution = solve_groups(problem, row_groups)
    time_zones = {name: get_time_zone(values) for name, values in columns.items()}
    return GroupFits(solution, dataset.schema, problem, missing, row_groups.keys, time_zones)
