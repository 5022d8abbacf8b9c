"""Least squares on a frame with text columns, written by hand with pandas and SciPy."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from bench.harness.data import Array, compute_augmented_gram

SCIPY_BY_HAND = "SciPy by hand"


class Design(NamedTuple):
    """The design matrix [1, numeric, indicators]. The first level of each column is left out."""

    numeric_names: list[str]
    numeric: Array
    levels: dict[str, Any]
    indicators: Any  # sparse; None without text columns


def make_indicators(codes: Array, level_count: int) -> Any:
    """Return the sparse matrix with a 1 at (row, codes[row]) for each row."""
    parts = np.ones(len(codes)), codes, np.arange(len(codes) + 1)
    return sparse.csr_array(parts, shape=(len(codes), level_count))


def build_design(frame: Any, target: str, sort: bool = False) -> Design:
    """Encode a pandas frame. Levels are in order of appearance unless `sort` is true."""
    numeric, levels, blocks = {}, {}, []
    for name, column in frame.items():
        if column.dtype.kind not in "biuf":
            codes, levels[name] = column.factorize(sort=sort)
            blocks.append(make_indicators(codes, len(levels[name]))[:, 1:])
        elif name != target:
            numeric[name] = column.to_numpy()
    matrix = np.array(list(numeric.values()), float).reshape(len(numeric), len(frame)).T
    return Design(list(numeric), matrix, levels, sparse.hstack(blocks, "csr") if blocks else None)


def solve_by_hand(frame: Any, target: str) -> Array:
    """Return the coefficients of `build_design`'s columns by the normal equation, unchecked."""
    design, y = build_design(frame, target), frame[target].to_numpy(float)
    X, D = design.numeric, design.indicators
    gram, right_hand_side = compute_augmented_gram(X), np.append(y.sum(), y @ X)
    if D is not None:
        counts = (D.T @ D).toarray()
        cross = np.column_stack([counts.diagonal(), D.T @ X])
        gram = np.block([[gram, cross.T], [cross, counts]])
        right_hand_side = np.append(right_hand_side, D.T @ y)
    return np.linalg.solve(gram, right_hand_side)
