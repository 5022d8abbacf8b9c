"""Pairs of a training set and a test set, and their moments."""

import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from itertools import accumulate, chain
from typing import Any, NamedTuple, Protocol

import numpy as np

from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.types import Float64Array, Int64Array
from gramfit.design.folds import ContiguousFolds, Folds, LabeledFolds
from gramfit.inputs.arrays import ArrayColumns
from gramfit.inputs.dataset import Dataset

_MAX_EXTRA_CELLS = 32  # beyond two cells per split and these, each split is summed separately

type FoldMomentFunction = Callable[[Dataset, Folds], list[MomentMatrix]]
type MomentPairs = Iterator[tuple[MomentMatrix, MomentMatrix]]


class Splits(Protocol):
    @property
    def split_count(self) -> int: ...

    def is_leave_one_out(self, dataset: Dataset) -> bool:
        """Return whether split i is known to leave out just the active row i."""

    def iterate_counts(self, row_count: int) -> Iterator[tuple[Float64Array, Float64Array]]:
        """For each split, yield how often each row is in the training set and in the test set."""

    def compute_moments(
        self, dataset: Dataset, compute_folds: FoldMomentFunction
    ) -> tuple[MomentMatrix, MomentPairs]:
        """Return the moments of all active rows, and the training and test moments by split."""


class FoldSplits(NamedTuple):
    """Each fold is a test set, and the other folds are its training set."""

    folds: Folds

    @property
    def split_count(self) -> int:
        return self.folds.fold_count

    def is_leave_one_out(self, dataset: Dataset) -> bool:
        is_ordered = isinstance(self.folds, ContiguousFolds)
        return is_ordered and self.split_count == dataset.active_row_count

    def iterate_counts(self, row_count: int) -> Iterator[tuple[Float64Array, Float64Array]]:
        if isinstance(self.folds, LabeledFolds):
            labels = self.folds.labels
        else:
            labels = np.searchsorted(self.folds.edges, np.arange(row_count), "right") - 1
        for fold in range(self.split_count):
            yield (labels != fold) * 1.0, (labels == fold) * 1.0

    def compute_moments(
        self, dataset: Dataset, compute_folds: FoldMomentFunction
    ) -> tuple[MomentMatrix, MomentPairs]:
        parts = compute_folds(dataset, self.folds)
        complements = _sum_complements(parts)
        first = next(complements)
        return first + parts[0], zip(chain([first], complements), parts, strict=True)


@dataclass(frozen=True, eq=False)
class IndexSplits:
    """The row indices of each training set and test set. They may overlap and repeat."""

    pairs: list[tuple[Int64Array, Int64Array]]

    @classmethod
    def from_pairs(cls, pairs: Iterable[Any], dataset: Dataset) -> IndexSplits:
        """Validate `pairs`, as the `split` method of a scikit-learn splitter yields them."""
        splits = []
        for index, (train, test) in enumerate(pairs):
            splits.append(
                (
                    _read_indices(train, f"training set of split {index}", dataset),
                    _read_indices(test, f"test set of split {index}", dataset),
                )
            )
        if not splits:
            raise ValueError("folds gives no split. It must give at least one.")
        return cls(splits)

    @property
    def split_count(self) -> int:
        return len(self.pairs)

    def is_leave_one_out(self, dataset: Dataset) -> bool:
        return False

    def iterate_counts(self, row_count: int) -> Iterator[tuple[Float64Array, Float64Array]]:
        for pair in self.pairs:
            train, test = (np.bincount(rows, None, row_count).astype(np.float64) for rows in pair)
            yield train, test

    def compute_moments(
        self, dataset: Dataset, compute_folds: FoldMomentFunction
    ) -> tuple[MomentMatrix, MomentPairs]:
        def sum_rows(counts: Float64Array) -> MomentMatrix:
            every_row = ContiguousFolds(np.array([0, dataset.n_rows]))
            return compute_folds(repeat_rows(dataset, counts), every_row)[0]

        if (cells := self._find_cells(dataset)) is None:
            counts = self.iterate_counts(dataset.n_rows)
            total = sum_rows(np.ones(dataset.n_rows))
            return total, ((sum_rows(train), sum_rows(test)) for train, test in counts)
        folds, memberships = cells
        parts = compute_folds(dataset, folds)
        sums = (
            reduce(operator.add, (parts[cell] for cell in np.flatnonzero(is_member)))
            for is_member in memberships
        )
        return reduce(operator.add, parts), zip(sums, sums, strict=True)

    def _find_cells(self, dataset: Dataset) -> tuple[Folds, Int64Array] | None:
        """Group the rows that are in the same sets, so that one pass serves every split.

        Returns:
            The groups as folds, and their membership as (sets, groups). None if they are too many.
        """
        labels, memberships = np.zeros(dataset.n_rows, np.int32), np.zeros((0, 1), np.int64)
        active = slice(None) if dataset.active_mask is None else dataset.active_mask
        for indices in (indices for pair in self.pairs for indices in pair):
            counts = np.bincount(indices, None, dataset.n_rows)
            if counts.max() > 1:
                return None
            keys = 2 * labels + counts
            used = np.flatnonzero(np.bincount(keys[active]))
            if len(used) > 2 * self.split_count + _MAX_EXTRA_CELLS:
                return None
            codes = np.zeros(2 * memberships.shape[1], np.int32)
            codes[used] = np.arange(len(used))
            labels, memberships = codes[keys], np.vstack([memberships[:, used // 2], used % 2])
        starts = np.append(0, 1 + np.flatnonzero(labels[1:] != labels[:-1]))
        if dataset.active_mask is not None:
            labels[~dataset.active_mask] = -1
        elif len(starts) == memberships.shape[1]:
            return ContiguousFolds(np.append(starts, len(labels))), memberships[:, labels[starts]]
        count = memberships.shape[1]
        return LabeledFolds(labels.astype(np.min_scalar_type(-count)), count), memberships


def repeat_rows(dataset: Dataset, counts: Float64Array) -> Dataset:
    """Return `dataset` with its weights multiplied by `counts`. X is not copied."""
    weights = dataset.read_weights(slice(None))
    weights = counts if weights is None else counts * weights
    return replace(dataset, weights=ArrayColumns(weights[:, None]))


def read_targets(dataset: Dataset) -> tuple[Float64Array, Float64Array]:
    """Return the targets and the weights of the active rows."""
    block = replace(dataset, x=()).read_block(slice(None))
    if dataset.active_mask is not None:
        block = block.select_rows(dataset.active_mask)
    targets = np.hstack(block.y, dtype=np.float64)
    return targets, np.ones(len(targets)) if block.weights is None else block.weights * 1.0


def _read_indices(values: Any, description: str, dataset: Dataset) -> Int64Array:
    indices, row_count = np.asarray(values), dataset.n_rows
    if indices.dtype == bool and indices.shape == (row_count,):
        indices = np.flatnonzero(indices)
    if indices.size and not (
        indices.ndim == 1
        and indices.dtype.kind in "iu"
        and indices.min() >= 0
        and indices.max() < row_count
    ):
        raise ValueError(f"The {description} must hold row indices from 0 to {row_count - 1}.")
    indices = indices.astype(np.int64, copy=False)
    if not (len(indices) if dataset.active_mask is None else dataset.active_mask[indices].any()):
        raise ValueError(f"The {description} has no usable row. Use fewer splits.")
    return indices


def _sum_complements(parts: list[MomentMatrix]) -> Iterator[MomentMatrix]:
    """For each of `parts`, yield the sum of the others. Subtracting from the total could cancel."""
    suffix_sums = list(accumulate(reversed(parts[1:])))
    yield suffix_sums.pop()
    for prefix_sum in accumulate(parts[:-1]):
        yield prefix_sum + suffix_sums.pop() if suffix_sums else prefix_sum
