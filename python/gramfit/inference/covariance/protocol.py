"""The interface of robust covariance estimators."""

from dataclasses import dataclass
from typing import Protocol, Self

from gramfit.inference.protocol import RobustCovariance
from gramfit.inference.scores import ScoreContext
from gramfit.inputs.dataset import Dataset


class ScoreSums(Protocol):
    """The sums over some batches. They pickle, and addition is associative."""

    @property
    def needs_double_double(self) -> bool:
        """Whether a factor of float64 moments was too inaccurate for these rows."""

    def __add__(self, other: Self) -> Self: ...


@dataclass(frozen=True, eq=False)
class FinalSums:
    """The result from a batch that has every active row. The sums of the others are empty."""

    covariance: RobustCovariance
    needs_double_double = False

    def __add__(self, other: object) -> Self:
        return self

    __radd__ = __add__


class CovarianceEstimator[Sums: ScoreSums](Protocol):
    """A sandwich estimator that needs one pass over the rows. It must pickle."""

    def accumulate_scores(self, batch: Dataset, context: ScoreContext) -> Sums | FinalSums:
        """Return the sums over the active rows of `batch`, which may be none."""

    def compute_covariance(self, sums: Sums, context: ScoreContext) -> RobustCovariance:
        """Apply the small-sample correction to the `sums` over all batches, and factorize."""
