"""The values of `cov` for errors that are correlated over time."""

from dataclasses import dataclass
from typing import Any

from gramfit.core.options import CovarianceSettings


@dataclass(frozen=True, eq=False)
class NeweyWest(CovarianceSettings):
    """Standard errors robust to unequal variances and to autocorrelation, for `cov=`.

    Args:
        lags: The number of time steps over which errors may be correlated, with Bartlett weights.
            The default is ⌊T^0.25⌋ for T distinct times.
        time: A number or a date for each row, or a column name. Times may be unsorted and have
            gaps. By default each row is one step after the previous one.
        unit: For a panel: a label for each row, or a column name. Units are independent.

    Raises:
        ValueError: If `lags` is negative, or if there is a `unit` but no `time`.
        TypeError: If `lags` is not an integer.
    """

    kind = "Newey-West"
    lags: int | None = None
    time: Any = None
    unit: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.unit is not None and self.time is None:
            raise ValueError("NeweyWest needs time= to order the rows of each unit.")


@dataclass(frozen=True, eq=False)
class DriscollKraay(CovarianceSettings):
    """Standard errors robust to autocorrelation and to correlation across units, for `cov=`.

    Args:
        time: A number or a date for each row, or a column name. Rows may share a time.
        lags: As for `NeweyWest`.

    Raises:
        ValueError: If `lags` is negative.
        TypeError: If `lags` is not an integer.
    """

    kind = "Driscoll-Kraay"
    time: Any
    lags: int | None = None


def get_time_labels(cov: object) -> dict[str, Any]:
    """Return the entries that the argument `cov` adds to `ColumnRoles.labels`."""
    if not isinstance(cov, CovarianceSettings):
        return {}
    return {name: value for name, value in vars(cov).items() if name != "lags"}
