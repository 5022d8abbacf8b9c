"""The splits of a scikit-learn `cv` argument."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from sklearn.model_selection import KFold, check_cv

from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.types import Float64Array
from gramfit.design.folds import make_equal_folds
from gramfit.design.splits import FoldMomentFunction, FoldSplits, IndexSplits, MomentPairs, Splits
from gramfit.inputs.dataset import Dataset

_MAX_CACHED_VALUES = 1 << 25  # 256 MB


class CachedSplits:
    """Splits of one dataset whose moments serve several grid searches."""

    def __init__(self, splits: Splits) -> None:
        self._splits, self.split_count = splits, splits.split_count
        self._cache: dict[Any, tuple[MomentMatrix, list[tuple[MomentMatrix, MomentMatrix]]]] = {}

    def is_leave_one_out(self, dataset: Dataset) -> bool:
        return self._splits.is_leave_one_out(dataset)

    def iterate_counts(self, row_count: int) -> Iterator[tuple[Float64Array, Float64Array]]:
        return self._splits.iterate_counts(row_count)

    def compute_moments(
        self, dataset: Dataset, compute_folds: FoldMomentFunction
    ) -> tuple[MomentMatrix, MomentPairs]:
        assert isinstance(compute_folds, partial)
        if (precision := compute_folds.keywords["precision"]) not in self._cache:
            total, pairs = self._splits.compute_moments(dataset, compute_folds)
            if 2 * self.split_count * len(total.products) ** 2 > _MAX_CACHED_VALUES:
                return total, pairs
            self._cache[precision] = total, list(pairs)
        total, cached_pairs = self._cache[precision]
        return total, iter(cached_pairs)


def read_splits(cv: Any, dataset: Dataset, X: Any, y: Any, metadata: Mapping[str, Any]) -> Splits:
    """Return the splits of `dataset`, which holds X and y. `metadata` goes to `cv.split`."""
    if not dataset.active_row_count:
        raise ValueError(dataset.describe_empty())
    splitter = check_cv(cv)
    is_contiguous = type(splitter) is KFold and not splitter.shuffle
    # KFold counts rows of weight 0, and reports too few rows in its own words.
    if is_contiguous and dataset.active_mask is None and splitter.n_splits <= dataset.n_rows:
        return FoldSplits(make_equal_folds(dataset, splitter.n_splits, None))
    return IndexSplits.from_pairs(splitter.split(X, y, **metadata), dataset)
