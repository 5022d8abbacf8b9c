"""Sums of scores by cell: a combination of labels, such as one firm in one year."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gramfit.core.level_codes import LevelCodes
from gramfit.core.types import Float64Array, Int64Array
from gramfit.design.level_sums import sum_by_level
from gramfit.inference.scores import ScoreBlock, ScoreContext
from gramfit.inputs.dataset import Dataset, Labels
from gramfit.inputs.key_alignment import align_keys
from gramfit.kernels import Backend


class CellScores(NamedTuple):
    """The cells that have an active row, sorted by their codes."""

    labels: tuple[Labels, ...]  # each has a code for every cell
    scores: Float64Array  # (cells, targets × coordinates)
    row_counts: Int64Array


@dataclass(frozen=True, eq=False)
class CellSums:
    """ScoreSums that hold the scores of every cell. `names` are the arguments of the labels."""

    names: tuple[str, ...]
    parts: tuple[CellScores, ...]  # a cell may occur in several
    backend: Backend
    threads: int | None
    needs_double_double = False

    def __add__(self, other: CellSums) -> CellSums:
        if not isinstance(other, CellSums):
            return NotImplemented
        total = replace(self, parts=self.parts + other.parts)
        # Merging only when the number of cells has doubled keeps the time of a stream linear.
        if sum(len(part.scores) for part in total.parts) >= 2 * len(total.parts[0].scores):
            return replace(self, parts=(total.merge_parts(),))
        return total

    def merge_parts(self) -> CellScores:
        if len(self.parts) == 1:
            return self.parts[0]
        labels = []
        for index, name in enumerate(self.names):
            columns = [part.labels[index] for part in self.parts]
            keys, tables = align_keys([column.keys for column in columns], name)
            codes = [table[column.codes] for table, column in zip(tables, columns, strict=True)]
            labels.append(Labels(keys, np.concatenate(codes)))
        cells, cell_labels = encode_cells(labels, self.backend)
        scores = np.concatenate([part.scores for part in self.parts])
        counts = np.concatenate([part.row_counts for part in self.parts])
        return _drop_empty_cells(
            cell_labels,
            sum_by_level(scores, cells, self.backend, self.threads),
            np.bincount(cells.codes, counts, cells.level_count).astype(np.int64),
        )


def select_active_labels(batch: Dataset, names: Sequence[str]) -> list[Labels]:
    rows = slice(None) if batch.active_mask is None else batch.active_mask
    return [Labels(batch.labels[name].keys, batch.labels[name].codes[rows]) for name in names]


def encode_cells(
    labels: Sequence[Labels], backend: Backend
) -> tuple[LevelCodes, tuple[Labels, ...]]:
    """Return the cell of each row, and the `labels` of each cell."""
    cells = LevelCodes(labels[0].codes, len(labels[0].keys))
    codes: list[NDArray[np.signedinteger]] = [np.arange(cells.level_count)]
    for column in labels[1:]:
        pairs = backend.levels.encode_pairs(cells, LevelCodes(column.codes, len(column.keys)))
        cells, codes = pairs.codes, [*(each.take(pairs.first) for each in codes), pairs.second]
    return cells, tuple(Labels(a.keys, b) for a, b in zip(labels, codes, strict=True))


def accumulate_cell_sums(batch: Dataset, names: Sequence[str], context: ScoreContext) -> CellSums:
    """Sum the scores of `batch` in each combination of the labels `names`."""
    cells, labels = encode_cells([batch.labels[name] for name in names], context.backend)
    active_codes = cells.codes if batch.active_mask is None else cells.codes[batch.active_mask]
    row_counts = np.bincount(active_codes, minlength=cells.level_count)

    def store_block(block: ScoreBlock) -> None:
        indices = cells.codes[block.indices].astype(np.intp)
        for column, values in zip(scores.T, block.compute_scores().T, strict=True):
            column[indices] = values

    if row_counts.max(initial=0) <= 1:
        scores = np.zeros((cells.level_count, context.score_width), order="F")
        list(context.map_blocks(store_block, batch))
    else:
        [scores] = context.sum_scores_by_level(batch, [cells])
    part = _drop_empty_cells(labels, scores, row_counts)
    return CellSums(tuple(names), (part,), context.backend, context.threads)


def _drop_empty_cells(
    labels: tuple[Labels, ...], scores: Float64Array, row_counts: Int64Array
) -> CellScores:
    if row_counts.all():
        return CellScores(labels, scores, row_counts)
    used = np.flatnonzero(row_counts)
    labels = tuple(Labels(column.keys, column.codes[used]) for column in labels)
    return CellScores(labels, scores[used], row_counts[used])
