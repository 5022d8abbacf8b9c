"""The arguments that `fit_groups` and `fit_rolling` have in common."""

from typing import Any

import numpy as np

from gramfit.core.errors import InvalidValueError
from gramfit.core.options import FitOptions, check_choice, validate_flag, validate_integer
from gramfit.core.row_block import RowBlock
from gramfit.core.types import Int64Array
from gramfit.inputs.dataset import Dataset, make_nonfinite_error
from gramfit.inputs.libraries import is_sparse
from gramfit.inputs.read import read_model_dataset
from gramfit.inputs.roles import ColumnRoles
from gramfit.kernels import select_backend
from gramfit.solvers.batched.absent_levels import find_level_terms
from gramfit.solvers.batched.solver import BatchedProblem
from gramfit.sources.formula import resolve_formula

MAX_COLUMNS = 100  # the suffix moments of one segment then take up to 0.2 GB per thread


def read_batched_problem(
    function_name: str,
    X: Any,
    roles: ColumnRoles,
    options: FitOptions,
    min_rows: int | None,
    missing: str,
    standard_errors: bool,
    backend: str,
) -> tuple[BatchedProblem, Dataset]:
    """Validate the arguments of the public function `function_name`, and read its data."""
    min_rows = 1 if min_rows is None else validate_integer("min_rows", min_rows, 1)
    check_choice("missing", missing, ("flag", "drop", "raise"))
    standard_errors = validate_flag("standard_errors", standard_errors)
    if options.get_uniform_ridge(function_name) and standard_errors:
        raise ValueError(
            "Standard errors need ridge=0, because ridge coefficients are biased. "
            "Leave out ridge or standard_errors."
        )
    loaded_backend = select_backend(backend)
    if (is_sparse(X) or isinstance(X, np.ndarray)) and X.ndim == 2:
        _check_width(function_name, X.shape[1])  # before any pass over the values
    roles, options = resolve_formula(X, roles, options)
    # Kernels detect NaN. Nulls and masks need the scan that missing="drop" makes.
    are_arrays = all(v is None or type(v) is np.ndarray for v in (X, roles.target, roles.weights))
    needs_scan = missing == "drop" or (missing == "flag" and not are_arrays)
    dataset = read_model_dataset(X, roles, options.with_missing("drop" if needs_scan else "raise"))
    if not dataset.n_rows:
        raise ValueError(dataset.describe_empty())
    if dataset.schema.n_targets != 1:
        raise ValueError(
            f"{function_name} takes one target, but y has {dataset.schema.n_targets} columns. "
            "Call it once for each."
        )
    _check_width(function_name, dataset.schema.n_variables)
    if missing == "raise":
        dataset.validate()
    block = _read_block(dataset, missing)
    level_terms = () if options.ridge else find_level_terms(dataset, block, options.intercept)
    problem = BatchedProblem(
        block,
        dataset.storage_epsilon,
        options,
        min_rows,
        standard_errors,
        loaded_backend,
        level_terms,
    )
    return problem, dataset


def check_missing_rows(
    argument: str, rows: Int64Array, problem: BatchedProblem, missing: str
) -> None:
    """Raise a ValueError if `argument` is missing in all rows, or in one that is not dropped."""
    weights, n_rows = problem.block.weights, problem.block.n_rows
    active_rows = rows if weights is None else rows[weights[rows] != 0]
    if len(active_rows) and missing != "drop":
        raise make_nonfinite_error(argument, np.nan, int(active_rows[0]))
    if len(rows) == n_rows:
        noun = "key" if argument == "groups" else argument
        raise ValueError(f"No rows are left: the {noun} is missing in all {n_rows:,} of them.")


def _check_width(function_name: str, n_variables: int) -> None:
    if n_variables > MAX_COLUMNS:
        raise ValueError(
            f"X has {n_variables:,} columns, dummies included, and the limit of {function_name} is "
            f"{MAX_COLUMNS}. Use fewer, or call gramfit.fit on each set of rows."
        )


def _read_block(dataset: Dataset, missing: str) -> RowBlock:
    """Return all rows. A row with a missing value has weight 0 if it is dropped, or else NaN."""
    columns = [block.read(slice(None)) for block in dataset.column_blocks]
    parts = tuple(values for values, _ in columns)
    weights = None
    if dataset.weights is not None:
        values, mask = columns[-1]
        weights = (values if mask is None else np.where(mask, np.nan, values))[:, 0]
        if np.fmin.reduce(weights) < 0:
            row = int((weights < 0).argmax())
            raise InvalidValueError(
                "weights has a negative value", f"It is {weights[row]}.", "weights", row
            )
    if dataset.missing_mask is not None and dataset.missing_mask.any():
        weights = np.ones(dataset.n_rows) if weights is None else weights
        is_missing = dataset.missing_mask & (weights != 0)
        weights = np.where(is_missing, 0 if missing == "drop" else np.nan, weights)
        if dataset.empty_mask is not None:
            weights[dataset.empty_mask] = 0
    x_count = len(dataset.x)
    return RowBlock(parts[:x_count], parts[x_count : x_count + len(dataset.y)], weights)
