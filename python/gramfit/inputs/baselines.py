"""The choice of baseline levels."""

from enum import Enum, auto

from gramfit.core.options import FitOptions


class Baselines(Enum):
    """Which categorical columns have a baseline: a first level without a dummy."""

    ALL = auto()
    ALL_BUT_FIRST = auto()  # without an intercept, the dummies of the first column replace it
    NONE = auto()  # a penalty would otherwise make predictions depend on the order of the levels

    @classmethod
    def from_options(cls, options: FitOptions) -> Baselines:
        if options.is_penalized:
            return cls.NONE
        return cls.ALL if options.intercept else cls.ALL_BUT_FIRST

    def includes(self, index: int) -> bool:
        """Return whether the categorical column at `index` among them has a baseline."""
        return self is Baselines.ALL or (self is Baselines.ALL_BUT_FIRST and index > 0)
