"""The members of Fit for the Huber loss."""

from typing import Any

import numpy as np

from gramfit.core.huber import Huber, HuberScale, compute_huber_weights
from gramfit.core.types import Float64Array
lazy from gramfit.design.splits import read_targets
lazy from gramfit.results.labeled_rows import read_fitted_rows
lazy from gramfit.results.protocol import FittedModel


class HuberMixin:
    @property
    def scale(self: FittedModel) -> Any:
        """The MAD scale of sqrt(w)·r in a Huber fit, for each target. None for other losses."""
        if (result := self.solution.huber_scale) is None:
            return None
        return float(result.scale[0]) if self.schema.single_target else result.scale.copy()

    def compute_row_weights(
        self: FittedModel, data: Any, y: Any = None, *, weights: Any = None
    ) -> Float64Array:
        """Return the factor, from 0 to 1, by which a Huber fit multiplies the weight of each row.

        Args:
            data: Rows of X in memory: the training rows, one batch of them, or new rows.
            y, weights: As for `gramfit.fit`. The defaults are the columns that it named.

        Returns:
            min(1, threshold·scale / (sqrt(w)·|r|)), in the shape of `predict(data)`. It is NaN for
            a row with a weight of 0 or a dropped missing value.

        Raises:
            ValueError: If the fit has another loss, or the rows are invalid.
            TypeError: If y is needed and missing, or if `data` is not in memory.
        """
        loss, result = self.options.loss, self.solution.huber_scale
        if not (isinstance(loss, Huber) and isinstance(result, HuberScale)):
            raise ValueError('A least-squares fit does not reweight its rows. Pass loss="huber".')
        dataset, fitted, _ = read_fitted_rows(self, data, y, weights, None)
        active = slice(None) if dataset.active_mask is None else dataset.active_mask
        targets, row_weights = read_targets(dataset)
        magnitudes = np.abs(targets - fitted[active]) * np.sqrt(row_weights)[:, None]
        magnitudes[(result.scale == 0) & (magnitudes <= result.resolution)] = 0.0
        factors = np.full(fitted.shape, np.nan)
        factors[active] = compute_huber_weights(magnitudes, loss.threshold * result.scale)
        return factors[:, 0] if self.schema.single_target else factors
