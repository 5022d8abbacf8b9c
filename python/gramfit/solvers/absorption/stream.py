"""Effects of rows that are read once: refinement runs on double-double sums by level."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.double_double import DoubleDouble, ldexp, to_double_double
from gramfit.core.level_codes import LevelCodes
from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.options import FitOptions
from gramfit.core.polynomial_terms import get_polynomial_terms
from gramfit.core.row_block import RowBlock
from gramfit.core.types import Float64Array, Precision, RealArray
from gramfit.core.witness import RESOLUTION
from gramfit.design.replay import VerifiedSource
from gramfit.kernels import Backend
from gramfit.solvers.absorption.cells import Cells, iterate_fitted_values
from gramfit.solvers.absorption.protocol import OVERFLOW_MESSAGE
from gramfit.solvers.absorption.row_moments import WithinReader
from gramfit.solvers.absorption.totals import sum_batches, sum_exactly
from gramfit.solvers.absorption.within import RowEncoder, encode_batch
from gramfit.sources.protocol import BatchSource, DataSource

_MAX_RELATIVE_ERROR = 1e-11  # of the within moments; beyond it the rows are read again


class StreamEffectData:
    """The EffectData of a BatchSource. Each distinct combination of levels and clusters is a cell.

    With G the moments of the columns, S their sums by level and N the Gram matrix of the effects,
    the columns minus the values A have the sums R = S - NA and the moments G - Aᵀ(S + R).
    """

    def __init__(self, source: BatchSource, options: FitOptions, backend: Backend) -> None:
        self._backend, self._threads = backend, options.threads
        self.schema, self._moments, totals, self.dropped_row_count = sum_batches(
            source, options, backend
        )
        self.transform = transform = self._moments.transform
        count = len(totals.sums)
        self.levels, self.row_counts = totals.levels[:count], totals.compute_row_counts()
        self.source: DataSource = VerifiedSource(
            source.with_schema(self.schema), self._moments, backend
        )
        self.encode_rows: RowEncoder = partial(encode_batch, self.levels)
        weights = ldexp(totals.cell_weights, -transform.weight_exponent)
        is_unweighted = (weights.hi == 1).all() and not weights.lo.any()
        self._weight_errors = weights.lo / weights.hi
        self.cells = Cells(
            totals.codes[:count], None if is_unweighted else weights.hi, totals.codes[count:]
        )
        tables = [ldexp(table, -transform.weight_exponent) for table in totals.sums]
        shift = np.ldexp(transform.shift, -transform.exponent)
        self._sums = [ldexp(t[:, 1:], -transform.exponent) - t[:, :1] * shift for t in tables]
        if not all(np.isfinite(table.hi).all() for table in self._sums):
            raise ValueError(OVERFLOW_MESSAGE)
        self.level_weights = [table.hi[:, 0].copy() for table in tables]
        self.level_sums = [np.array(table.hi, order="C") for table in self._sums]
        self.norms = np.sqrt(abs(self._moments.diagonal[1:]))

    def compute_moments(self) -> MomentMatrix:
        return replace(self._moments, witness=None).to_precision(Precision.FLOAT64)

    def compute_within_sums(self, values: Sequence[RealArray]) -> list[Float64Array]:
        return [np.ascontiguousarray(table.hi) for table in self._compute_residuals(values)]

    def compute_within_moments(
        self, values: Sequence[RealArray], precision: Precision
    ) -> MomentMatrix:
        values = list(map(to_double_double, values))
        width, count = len(self.norms), self.schema.n_variables
        identity = ColumnTransform.make_identity(get_polynomial_terms(2 * width), 2 * width)
        explained = to_double_double(np.zeros((width, width)))
        residuals = self._compute_residuals(values)
        for table, sums, residual in zip(values, self._sums, residuals, strict=True):
            total = sums + residual
            block = RowBlock((table.hi, table.lo), (total.hi, total.lo))
            words = self._backend.kernels.compute_moments(
                block, identity, Precision.DOUBLE_DOUBLE, self._threads
            ).products[1:, 1 + 2 * width :]
            explained += words[:width, :width] + words[:width, width:] + words[width:, :width]
        explained = (explained + explained.T) * 0.5
        moments, targets = self._moments, np.arange(count, width)
        products = moments.products.copy()
        products[1:, 1:] = products[1:, 1:] - explained[:count]
        squares = moments.squares - explained[targets, targets]
        is_final = precision is Precision.DOUBLE_DOUBLE and self.source.is_replayable
        if is_final and self._has_cancellation(products, squares):
            threads = self.source.threads
            reader = WithinReader(values, self.transform, self.encode_rows, self._backend, threads)
            products, squares = reader.sum_moments(self.source, Precision.DOUBLE_DOUBLE)
        return replace(
            moments,
            transform=self.transform.unshifted,
            products=products,
            squares=squares,
            witness=None,
        ).to_precision(precision)

    def compute_resolution(self, centered_norms: Float64Array, norms: Float64Array) -> Float64Array:
        # The moments are shifted, but the sums by level are not.
        return np.asarray(RESOLUTION * np.sqrt(self.norms * (self.norms + norms)))

    def _has_cancellation(self, products: DoubleDouble, squares: DoubleDouble) -> bool:
        """Whether a combination of the columns of X and one target is near their resolution."""
        shift = np.ldexp(self.transform.shift, -self.transform.exponent)
        norms = np.hypot(self.norms, shift * np.sqrt(self._moments.total_weight))
        margin = self.compute_resolution(self.norms, norms) ** 2 / _MAX_RELATIVE_ERROR
        count, kernels = self.schema.n_variables, self._backend.kernels
        gram = products[:, : 1 + count] - np.diag(np.append(0.0, margin[:count]))
        upper = kernels.factorize_cholesky(gram, np.append(np.inf, np.zeros(count)), self._threads)
        whitened = kernels.solve_triangular(upper, products[:, 1 + count :], True)
        residuals = (squares - (whitened * whitened).sum(0)).hi
        return not (upper.hi.diagonal()[1:].all() and (residuals > margin[count:]).all())

    def _compute_residuals(self, values: Sequence[RealArray]) -> list[DoubleDouble]:
        """Return S - NA, from one pass over the cells."""
        residuals, backend = list(self._sums), self._backend
        for span, fitted in iterate_fitted_values(self.cells, values, backend, self._threads):
            codes, weights, _ = self.cells.select_cells(span)
            fitted.lo += fitted.hi * self._weight_errors[span, None]
            for effect, column in enumerate(codes):
                level_codes = LevelCodes(column, len(values[effect]))
                residuals[effect] -= sum_exactly(
                    fitted, weights, level_codes, backend, self._threads
                )
        return residuals
