"""The result of `gramfit.scaling`."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gramfit.core.types import Float64Array
from gramfit.inputs.read import read_prediction_dataset
from gramfit.inputs.schema import Schema


@dataclass(frozen=True, eq=False)
class Scaling:
    """The standardization of the columns of X.

    Attributes:
        center: The weighted mean of each column in `names`.
        scale: The standard deviation or range of each column, or 1 if it is constant.
    """

    center: Float64Array
    scale: Float64Array
    schema: Schema = field(repr=False)
    missing: str = field(repr=False)

    @property
    def names(self) -> tuple[str, ...]:
        """The name of each column."""
        return self.schema.variables

    def apply(self, X: Any) -> Float64Array:
        """Return (X - center) / scale as a new float64 array, with NaN in dropped rows.

        Raises:
            ValueError: If the columns of `X` differ from `names`, or a value is not finite.
        """
        dataset = read_prediction_dataset(X, self.schema, self.missing)
        dataset.validate()
        scaled = np.empty((dataset.n_rows, self.schema.n_variables))
        for rows in dataset.split_rows():
            block = dataset.read_block(rows)
            scaled[rows] = (np.hstack(block.x) - self.center) / self.scale
            if block.weights is not None:
                scaled[rows][block.weights == 0] = np.nan
        return scaled[:, 0] if self.schema.n_variables == 1 and np.ndim(X) == 1 else scaled
