"""Small tables with categorical columns, and fits of them with and without elimination."""

from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest

from exact_minimum_norm import fit_recording_warnings
from gramfit.api import table_shortcut
from gramfit.design import level_matrix, one_hot
from gramfit.solvers import elimination, term_penalties

COLUMN_KINDS = ("number", "offset", "category", "nested", "by level", "sum", "constant", "flag")


@contextmanager
def force_elimination(sparse_sums=False):
    """Eliminate a column of any size, and keep its cross-tabulations sparse if `sparse_sums`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(elimination, "MIN_DUMMY_COUNT", 1)
        patch.setattr(elimination, "MAX_DENSE_CLUSTERED_TERMS", 0)
        patch.setattr(term_penalties, "MIN_DUMMY_COUNT", 1)
        patch.setattr(one_hot, "MIN_BLOCK_COLUMNS", 3)
        patch.setattr(table_shortcut, "_MAX_CODED_VARIABLE_COUNT", 0)
        if sparse_sums:
            patch.setattr(level_matrix, "_MAX_SMALL_VALUE_COUNT", 0)
            patch.setattr(level_matrix, "_MAX_DENSE_VALUES_PER_ENTRY", 0)
        yield


def fit_eliminated(*args, **options):
    with force_elimination():
        fit, messages = fit_recording_warnings(*args, **options)
    assert fit.solution.elimination is not None
    return fit, messages


def make_table(seed, kinds=("number",), position=0, row_count=40, level_count=7):
    """Return X, with the column "g" at `position` among columns of `kinds`, and a target."""
    rng = np.random.default_rng(seed)
    levels = rng.permutation(
        np.append(np.arange(level_count), rng.integers(0, level_count, row_count - level_count))
    )
    columns, total = [], rng.integers(-9, 9, level_count)[levels] * 1.0
    for index, kind in enumerate(kinds):
        match kind:
            case "number":
                values = rng.integers(-99, 99, row_count) / 8
                total = total + values
            case "offset":
                values = rng.normal(size=row_count) + 1e6
            case "category":
                values = pd.Categorical(rng.integers(0, 3, row_count))
            case "nested":
                values = pd.Categorical(rng.integers(0, 3, level_count)[levels])
            case "by level":
                values = rng.integers(0, 4, level_count)[levels] * 1024.0
            case "sum":
                values = total
            case "constant":
                values = np.full(row_count, 3.0)
            case "flag":
                values = (np.arange(row_count) == index) * 1.0
        columns.append((f"x{index}", values))
    columns.insert(position, ("g", pd.Categorical(levels)))
    return pd.DataFrame(dict(columns)), total + rng.normal(size=row_count) * (1 + levels) + 50


def expand_dummies(frame, names):
    """Return the terms `names` of `frame` as a matrix."""

    def get_term(name):
        column, _, level = name.removesuffix("]").partition("[")
        return frame[column].astype(str) == level if level else frame[column]

    return np.column_stack([get_term(name).to_numpy(float) for name in names])
