"""Splitting rows into folds, and the moments of each fold."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.polynomial_terms import PolynomialTerms
from gramfit.core.types import Int64Array, Precision
from gramfit.design.selection import make_design
from gramfit.inputs.dataset import Dataset
from gramfit.inputs.labels import compute_used_mask, remap_codes
from gramfit.kernels import Backend

_MAX_FOLD_VALUES = 1 << 27  # in the moments of all folds: 4 GB in double-double, with their sums


class ContiguousFolds(NamedTuple):
    """Fold i is the rows from edges[i] up to edges[i + 1]. They are read in place."""

    edges: Int64Array

    @property
    def fold_count(self) -> int:
        return len(self.edges) - 1

    def iterate_parts(self, dataset: Dataset) -> Iterator[tuple[int, Dataset]]:
        numeric = dataset.remove_coded_columns()
        for rows in [slice(0, dataset.n_rows)] if numeric.in_place else numeric.split_rows():
            edges = np.clip(self.edges, rows.start, rows.stop)
            for fold in np.flatnonzero(np.diff(edges)).tolist():
                yield fold, dataset.select_rows(slice(edges[fold], edges[fold + 1]))


class LabeledFolds(NamedTuple):
    """Row i is in fold labels[i], or in none where that is -1. One block is copied at a time."""

    labels: NDArray[np.signedinteger[Any]]
    fold_count: int

    def iterate_parts(self, dataset: Dataset) -> Iterator[tuple[int, Dataset]]:
        for rows in dataset.remove_coded_columns().split_rows():
            block, order = dataset.select_rows(rows), np.argsort(self.labels[rows], kind="stable")
            edges = np.searchsorted(self.labels[rows][order], np.arange(self.fold_count + 1))
            for fold in np.flatnonzero(np.diff(edges)).tolist():
                yield fold, block.select_rows(order[edges[fold] : edges[fold + 1]])


type Folds = ContiguousFolds | LabeledFolds


def make_equal_folds(dataset: Dataset, fold_count: int, seed: int | None) -> Folds:
    """Return the folds of scikit-learn's KFold on the active rows, shuffled if `seed` is set."""
    active_mask, row_count = dataset.active_mask, dataset.active_row_count
    if fold_count > row_count:
        dataset.validate()
        raise ValueError(f"folds={fold_count} exceeds the number of usable rows, {row_count}.")
    sizes = row_count // fold_count + (np.arange(fold_count) < row_count % fold_count)
    if seed is None:
        starts = np.cumsum(sizes) - sizes
        if active_mask is not None:
            starts = np.flatnonzero(active_mask)[starts]
        return ContiguousFolds(np.append(starts, dataset.n_rows))
    order = np.random.RandomState(seed).permutation(row_count)
    labels = np.full(dataset.n_rows, -1, np.min_scalar_type(-fold_count))
    rows = order if active_mask is None else np.flatnonzero(active_mask)[order]
    labels[rows] = np.repeat(np.arange(fold_count, dtype=labels.dtype), sizes)
    return LabeledFolds(labels, fold_count)


def make_labeled_folds(dataset: Dataset) -> LabeledFolds:
    """Return a fold for each label that occurs in an active row, in sorted order."""
    keys, codes = dataset.labels["folds"][:2]
    active_mask = dataset.active_mask
    if active_mask is not None:
        codes = np.where(active_mask, codes, -1)
    used = np.flatnonzero(compute_used_mask(codes, len(keys)))
    if len(used) < 2:
        raise ValueError(f"folds must have at least 2 different labels, but it has {len(used)}.")
    labels = remap_codes(codes, used, len(keys)).astype(np.min_scalar_type(-len(used)))
    return LabeledFolds(labels, len(used))


def compute_fold_moments(
    dataset: Dataset,
    folds: Folds,
    terms: PolynomialTerms,
    precision: Precision,
    backend: Backend,
    threads: int | None,
) -> list[MomentMatrix]:
    """Return the moments of each fold, from one pass over the rows."""
    terms.check_size()
    size = 1 + terms.count
    max_fold_count = _MAX_FOLD_VALUES // (size * (size + dataset.schema.n_targets))
    if folds.fold_count > max_fold_count:
        raise ValueError(
            f"The moments of {folds.fold_count:,} folds of {terms.count:,} terms are too large to "
            f"hold: the limit is {max_fold_count:,} folds. Use fewer folds, columns or degrees."
        )
    totals: dict[int, MomentMatrix] = {}
    # Each fold tries the previous fold's transform, so that their moments add without conversion.
    start = None
    try:
        for fold, part in folds.iterate_parts(dataset):
            design = make_design(part, terms, backend, threads)
            moments = design.accumulate_moments(precision, totals.get(fold, start))
            if moments is not None and moments.n_rows:
                totals[fold], start = moments, replace(moments, n_rows=0)
    except ValueError:
        dataset.validate()  # raises the same error, with the row's index in the whole input
        raise
    return [totals[fold] for fold in range(folds.fold_count)]
