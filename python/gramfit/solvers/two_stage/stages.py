"""The first stages and the specification tests, as arithmetic on one Cholesky factor.

The columns are the exogenous terms W with the constant, the endogenous terms P and the excluded
instruments Z. In the factor of [W Z P], the block (Z, P) holds the first stages beyond W, and the
block (P, P) their residuals.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gramfit.core.double_double import match_precision, to_float64
from gramfit.core.instruments import FirstStage, InstrumentStatistics
from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.types import BoolArray, Float64Array, Int64Array, RealArray
from gramfit.inputs.schema import Schema
from gramfit.kernels.protocol import Kernels
from gramfit.solvers.rank import solve_cholesky


def get_column_order(schema: Schema) -> Int64Array:
    """Return the indices of [W Z P] among the design columns, which have the order [W P Z]."""
    size = 1 + schema.n_variables
    second = size - schema.instrument_count
    first = second - schema.endogenous_count
    return np.asarray(np.r_[:first, second:size, first:second])


@dataclass(frozen=True, eq=False)
class Stages:
    """The `moments` of [W P Z] and the factor `upper` of [W Z P], with the same shifts."""

    schema: Schema
    moments: MomentMatrix
    upper: RealArray
    kernels: Kernels

    @property
    def exogenous_count(self) -> int:
        """The number of design columns in W."""
        return len(self.upper) - self.schema.endogenous_count - self.schema.instrument_count

    @property
    def regressor_count(self) -> int:
        """The number of design columns in [W P]."""
        return len(self.upper) - self.schema.instrument_count

    @cached_property
    def effects(self) -> RealArray:
        """The targets in the whitened coordinates of [W Z P]."""
        cross = self.moments.cross[get_column_order(self.schema)]
        return self.kernels.solve_triangular(self.upper, cross, True)

    @cached_property
    def first_stage(self) -> FirstStage:
        endogenous = slice(-self.schema.endogenous_count, None)
        projections = self.upper[:, endogenous].copy()
        projections[endogenous] = 0.0
        slopes = self.kernels.solve_triangular(self.upper, projections, False)
        coefficients = match_precision(slopes, np.eye(len(slopes), self.regressor_count))
        coefficients[:, endogenous] = slopes[np.argsort(get_column_order(self.schema))]
        return FirstStage(self.moments, coefficients)

    def project_moments(self, moments: MomentMatrix) -> MomentMatrix:
        """Return the `moments` of [W P] with P replaced by its first stages."""
        first, size = self.exogenous_count, self.regressor_count
        count, products = self.schema.endogenous_count, moments.products.copy()
        # In whitened coordinates, collinear instruments cause no cancellation.
        fitted = self.upper[:-count, -count:]
        products[first:, first:size] = fitted.T @ fitted
        products[first:, size:] = fitted.T @ self.effects[:-count]
        if not to_float64(self.upper)[0, 0]:  # the constant is no instrument, so the means change
            sums = self.moments.gram[:1] @ self.first_stage.coefficients[:, first:]
            products[0, first:size] = products[first:, 0] = sums[0]
        return replace(moments, products=products, witness=None)

    def get_instrument_mask(self) -> BoolArray:
        """Return which instruments are independent of W and of the earlier instruments."""
        pivots = to_float64(self.upper).diagonal()[self.exogenous_count :]
        return np.asarray(pivots[: self.schema.instrument_count] != 0)

    def list_redundant_instruments(self) -> tuple[str, ...]:
        names = self.schema.variables[self.regressor_count - 1 :]
        return tuple(names[index] for index in np.flatnonzero(~self.get_instrument_mask()))

    def compute_residuals(self, coefficients: RealArray) -> RealArray:
        """Return y - [W P] `coefficients` in the coordinates of Z and P. Those of W are zero."""
        first = self.exogenous_count
        return self.effects[first:] - self._endogenous_block @ coefficients[first:]

    def compute_statistics(
        self, residuals: RealArray, unexplained: Float64Array, regressor_factor: RealArray
    ) -> InstrumentStatistics:
        """Return the statistics as norms in whitened coordinates, where nothing cancels.

        Args:
            residuals: The result of `compute_residuals` for the solution.
            unexplained: Σ w r² of the regression on all columns.
            regressor_factor: The factor of [W P].
        """
        block, count = self._endogenous_block, self.schema.instrument_count
        factor = regressor_factor[self.exogenous_count :, self.exogenous_count :]
        is_kept, sargan = to_float64(factor).diagonal() != 0, sum_squares(residuals[:count])
        # Wu-Hausman: what P explains of the residuals beside its first stages, but not alone.
        gain = residuals.copy()
        gain[:count] = 0.0
        gain = gain - block @ solve_cholesky(factor, block.T @ gain, self.kernels)
        return InstrumentStatistics(
            np.where(is_kept, sum_squares(block[:count]) / sum_squares(block[count:]), np.nan),
            sargan / (unexplained + sum_squares(residuals)),
            sum_squares(gain) / (unexplained + sargan),
            int(self.get_instrument_mask().sum()),
            int(is_kept.sum()),
            int(np.count_nonzero(to_float64(block[count:]).diagonal())),
            self.list_redundant_instruments(),
        )

    @property
    def _endogenous_block(self) -> RealArray:
        return self.upper[self.exogenous_count :, -self.schema.endogenous_count :]


def sum_squares(values: RealArray) -> Float64Array:
    """Return the sum of squares of each column."""
    return np.asarray((to_float64(values) ** 2).sum(axis=0))
