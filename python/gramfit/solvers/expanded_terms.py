"""The terms of wide data as an array, which is then smaller than their moments."""

from dataclasses import dataclass, replace

import numpy as np

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.double_double import ldexp, to_double_double, to_float64
from gramfit.core.options import FitOptions
from gramfit.core.panel import pack_panel
from gramfit.core.row_block import RowBlock
from gramfit.core.types import Float64Array
from gramfit.design.dense import evaluate_monomials
from gramfit.inputs.arrays import ArrayColumns
from gramfit.inputs.schema import Schema
from gramfit.solvers.problem import MemoryProblem
from gramfit.solvers.quadratic import select_transform_targets

_MAX_VALUES = 1 << 27  # 1 GB
# Powers of a variable whose mean is k standard deviations differ from lower ones by 1 / k each.
_MAX_CANCELLATION = 1e3
_MAX_EXPONENT = 200  # of a term's unit, so that products stay in range


@dataclass(frozen=True, eq=False)
class ExpandedTerms:
    """Each term minus its value at the shift of `transform`, rounded to float64.

    Attributes:
        values: Shape (rows, terms), in the data's units. Inactive rows are 0.
        origin: The value of each term at the shift, which is 0 without an intercept.
    """

    problem: MemoryProblem
    transform: ColumnTransform
    values: Float64Array
    origin: Float64Array

    @classmethod
    def from_problem(cls, problem: MemoryProblem) -> ExpandedTerms | None:
        """Return None if the array is too large, or if its rounding would cost too many digits."""
        dataset, terms = problem.dataset, problem.terms
        if dataset.n_rows * terms.count > _MAX_VALUES:
            return None
        linear = MemoryProblem(dataset, replace(problem.options, degree=1), problem.backend)
        statistics = linear.design.compute_column_statistics()
        transform = replace(statistics.transform, terms=terms)
        deviation = np.ldexp(np.sqrt(statistics.variance), statistics.transform.design_exponent)[1:]
        offset = np.abs(statistics.compute_data_mean()[deviation > 0]) / deviation[deviation > 0]
        if (
            offset.max(initial=0) ** (terms.degree - 1) > _MAX_CANCELLATION
            or np.abs(transform.design_exponent).max() > _MAX_EXPONENT
        ):
            return None
        transform = transform if problem.options.intercept else transform.unshifted
        shift = transform.compute_offset(transform.unshifted).hi
        block = RowBlock(dataset.read_block(slice(None)).x)
        with np.errstate(all="ignore"):  # inactive rows may hold any value
            panel = pack_panel(block, replace(transform, weight_exponent=0))
            panel[0] = 0.0
            if terms.degree > 1:
                panel = transform.translate_monomials(panel, shift)
            if transform.design_exponent.any():
                panel = np.ldexp(panel, transform.design_exponent[:, None])
        values = panel[1:].T
        if dataset.active_mask is not None:
            values[~dataset.active_mask] = 0.0
        origin = np.ldexp(evaluate_monomials(transform, shift), transform.design_exponent)[1:]
        return cls(problem, transform, values, origin)

    def make_problem(self, options: FitOptions, scale: Float64Array | None = None) -> MemoryProblem:
        """Return the linear problem whose columns are `values`, times `scale` if it is given."""
        dataset = self.problem.dataset
        columns = ArrayColumns(self.values if scale is None else self.values * scale)
        schema = Schema(columns.shape[1], dataset.schema.n_targets, dataset.schema.single_target)
        dataset = replace(dataset, x=(columns,), schema=schema)
        return MemoryProblem(dataset, replace(options, degree=1), self.problem.backend)

    def compute_row_gram(self, scale: Float64Array | float = 1.0) -> Float64Array:
        """Return the products of the active rows, centered if there is an intercept."""
        mask = self.problem.dataset.active_mask
        values = self.values if mask is None else self.values[mask]
        values = (values - values.mean(axis=0) * self.problem.options.intercept) * scale
        return np.asarray(values @ values.T)

    def restore_coefficients(self, linear_theta: Float64Array) -> tuple[Float64Array, Float64Array]:
        """Convert coefficients of `values` to theta, and to coefficients under `transform`."""
        targets = np.arange(linear_theta.shape[1]) % self.transform.n_targets
        transform, theta = select_transform_targets(self.transform, targets), linear_theta.copy()
        theta[0] -= self.origin @ theta[1:]
        scaled = ldexp(theta, -transform.theta_exponent)
        shifted = to_float64(
            transform.unshifted.translate_coefficients(to_double_double(scaled), transform)
        )
        at_shift = linear_theta[0] - transform.shift[transform.terms.n_variables :]
        shifted[0] = np.ldexp(at_shift, -transform.target_exponent)
        return theta, shifted

    def restore_null_vectors(self, vectors: Float64Array | None) -> Float64Array | None:
        if vectors is None:
            return None
        return np.vstack([vectors[0] - self.origin @ vectors[1:], vectors[1:]])
