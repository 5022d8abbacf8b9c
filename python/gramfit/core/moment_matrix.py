"""The moments of [1 X y]: all that least squares needs from the data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gramfit.core.column_transform import ColumnTransform, compute_scale_exponent
from gramfit.core.double_double import (
    DoubleDouble,
    ldexp,
    match_precision,
    to_double_double,
    to_float64,
)
from gramfit.core.polynomial_terms import PolynomialTerms
from gramfit.core.types import Float64Array, Precision, RealArray
from gramfit.core.witness import WitnessRows

# In machine epsilons, as a root mean square over rows: allows for a few operations per value.
ROUNDING_ERROR_FACTOR = 2.0
# Rounding below this part of a column's standard deviation is near the resolution of the moments.
_NEGLIGIBLE_ROUNDING = 1e-13
_EXTREME_WEIGHT_RATIO = 1e4  # of their arithmetic to their geometric mean


@dataclass(frozen=True, eq=False)
class MomentMatrix:
    """Weighted sums of products, in the units of `transform`, in either precision."""

    transform: ColumnTransform
    products: RealArray  # (design columns, design columns + targets)
    squares: RealArray  # (targets,); products of two different targets are never needed
    n_rows: int  # rows of positive weight
    max_weight: float  # the largest weight
    storage_epsilon: Float64Array  # the machine epsilon of each variable's dtype; 0 for integers
    log_weights: float = 0.0  # Σ ln w in the data's units, for the log-likelihood
    witness: WitnessRows | None = None  # kept beside double-double sums if `needs_witness`

    @property
    def is_double_double(self) -> bool:
        return isinstance(self.products, DoubleDouble)

    @property
    def gram(self) -> RealArray:
        return self.products[:, : len(self.products)]

    @property
    def cross(self) -> RealArray:
        return self.products[:, len(self.products) :]

    @property
    def total_weight(self) -> float:
        return float(to_float64(self.products)[0, 0])

    @property
    def diagonal(self) -> Float64Array:
        """The sum of squares of each design column, then of each target."""
        return np.concatenate([to_float64(self.products).diagonal(), to_float64(self.squares)])

    @property
    def has_extreme_weights(self) -> bool:
        log_mean = math.log(self.total_weight / self.n_rows)
        log_mean += self.transform.weight_exponent * math.log(2)
        return log_mean - self.log_weights / self.n_rows > math.log(_EXTREME_WEIGHT_RATIO)

    @property
    def needs_witness(self) -> bool:
        """Whether rounding or weights could make these moments propose a false relation."""
        variance, squared_mean = self.compute_variance_and_squared_mean()
        errors = self.storage_epsilon**2 * (variance + squared_mean)
        return bool((errors > _NEGLIGIBLE_ROUNDING**2 * variance).any()) or self.has_extreme_weights

    @np.errstate(all="ignore")
    def get_witness(self, storage_epsilon: Float64Array) -> WitnessRows | None:
        """Return `witness`, or else what the sums prove about columns of `storage_epsilon`."""
        if self.witness or not self.n_rows:
            return self.witness if self.n_rows else None
        variance, squared_mean = self.compute_variance_and_squared_mean()
        errors = ROUNDING_ERROR_FACTOR * self.storage_epsilon * np.sqrt(1 + squared_mean / variance)
        epsilon = np.maximum(self.storage_epsilon, storage_epsilon)
        return WitnessRows.from_moments(
            self.transform.terms, to_float64(self.gram), errors, epsilon
        )

    def to_precision(self, precision: Precision) -> MomentMatrix:
        """Round the sums to float64, or pad them with zeros to double-double."""
        convert = to_float64 if precision is Precision.FLOAT64 else to_double_double
        return replace(self, products=convert(self.products), squares=convert(self.squares))

    def compute_mean_and_square(self) -> tuple[Float64Array, Float64Array]:
        """Return the mean of u and of u², for each variable and then each target."""
        variables, size = slice(1, 1 + self.transform.terms.n_variables), len(self.products)
        sums, squares = to_float64(self.products)[0], self.diagonal
        return (
            np.concatenate([sums[variables], sums[size:]]) / sums[0],
            np.concatenate([squares[variables], squares[size:]]) / sums[0],
        )

    def compute_means(self) -> Float64Array:
        """Return the mean of each variable and then each target, in the data's units."""
        transform = self.transform
        return transform.shift + np.ldexp(self.compute_mean_and_square()[0], transform.exponent)

    def compute_variance_and_squared_mean(self) -> tuple[Float64Array, Float64Array]:
        """Return both for each variable, scaled by `transform` but not shifted."""
        transform, variables = self.transform, slice(self.transform.terms.n_variables)
        mean, square = self.compute_mean_and_square()
        unshifted_mean = mean + np.ldexp(transform.shift, -transform.exponent)
        return np.maximum(square - mean**2, 0.0)[variables], unshifted_mean[variables] ** 2

    def compute_residual_products(self, coefficients: RealArray) -> tuple[RealArray, RealArray]:
        """Return Σ w f r for each design column f, and Σ w r², for r = y - f·`coefficients`."""
        coefficients = match_precision(self.products, coefficients)
        with_columns = self.cross - self.gram @ coefficients
        return with_columns, self.squares - (coefficients * (self.cross + with_columns)).sum(0)

    def compute_total_squares(self, centered: bool) -> Float64Array:
        """Return Σ w y² about the mean of each target if `centered`, or else about zero."""
        sums, weight = self.cross[0], self.products[0, 0]
        about_mean = np.maximum(to_float64(self.squares - sums * (sums / weight)), 0.0)
        if centered:
            return np.asarray(about_mean)
        shift = self.transform.compute_offset(self.transform.unshifted)[
            self.transform.terms.n_variables :
        ]
        return np.asarray(about_mean + self.total_weight * (shift + sums / weight).hi ** 2)

    def apply_transform(self, transform: ColumnTransform) -> MomentMatrix:
        """Return the moments of the same rows under another `transform` of the same terms."""
        if transform is self.transform:
            return self
        old, size = self.transform, len(self.products)
        weight_change = old.weight_exponent - transform.weight_exponent
        design_columns = old.design_exponent - transform.design_exponent
        targets = old.target_exponent - transform.target_exponent
        change = design_columns[:, None] + np.concatenate([design_columns, targets]) + weight_change
        products = ldexp(self.products, change)
        squares = ldexp(self.squares, 2 * targets + weight_change)

        offset = match_precision(
            products, replace(transform, shift=old.shift).compute_offset(transform)
        )
        target_offset = offset[transform.terms.n_variables :]
        squares = squares + target_offset * (
            products[0, size:] * 2.0 + target_offset * products[0, 0]
        )
        products[:, size:] = products[:, size:] + products[:, :1] * target_offset
        products = transform.translate_monomials(products, offset)
        products[:, :size] = transform.translate_monomials(products[:, :size].T, offset)
        max_weight = float(np.ldexp(self.max_weight, weight_change))
        return replace(
            self, transform=transform, products=products, squares=squares, max_weight=max_weight
        )

    def select_terms(self, terms: PolynomialTerms, variables: Sequence[int]) -> MomentMatrix:
        """Return the moments of a subset of `terms`, whose variable i is variables[i] here."""
        old, size = self.transform, len(self.products)
        design_columns = old.terms.get_indices(terms, variables)
        targets = np.arange(old.n_targets)
        columns = np.concatenate([variables, old.terms.n_variables + targets]).astype(np.int64)
        return replace(
            self,
            transform=ColumnTransform(
                terms, old.shift[columns], old.exponent[columns], old.weight_exponent
            ),
            products=self.products[
                np.ix_(design_columns, np.concatenate([design_columns, size + targets]))
            ],
            storage_epsilon=self.storage_epsilon[columns[: terms.n_variables]],
            witness=self.witness and self.witness.select_variables(terms, variables),
        )

    def __add__(self, other: MomentMatrix) -> MomentMatrix:
        """Return the moments of both sets of rows, in the lower of the two precisions."""
        if not other.n_rows or not self.n_rows:
            return self if self.n_rows else other
        transform = (
            self.transform
            if self.transform is other.transform
            else _compute_joint_transform(self, other)
        )
        left, right = self.apply_transform(transform), other.apply_transform(transform)
        less_precise = right.products if left.is_double_double else left.products
        epsilon, witness = np.maximum(self.storage_epsilon, other.storage_epsilon), None
        if self.witness or other.witness:
            first, second = self.get_witness(epsilon), other.get_witness(epsilon)
            witness = first + second if first and second else first or second
        return MomentMatrix(
            transform,
            match_precision(less_precise, left.products + right.products),
            match_precision(less_precise, left.squares + right.squares),
            left.n_rows + right.n_rows,
            max(left.max_weight, right.max_weight),
            epsilon,
            left.log_weights + right.log_weights,
            witness,
        )


def _compute_joint_transform(*parts: MomentMatrix) -> ColumnTransform:
    """Return a transform that centers and scales the union of the rows of `parts`."""
    weight_exponent = max(part.transform.weight_exponent for part in parts)
    weights = np.array(
        [
            np.ldexp(part.total_weight, part.transform.weight_exponent - weight_exponent)
            for part in parts
        ]
    )
    means, magnitudes = [], []
    for part in parts:
        square = part.compute_mean_and_square()[1]
        means.append(part.compute_means())
        magnitudes.append(np.ldexp(np.sqrt(square), part.transform.exponent))
    # Measured from the part of larger weight, so that a constant column keeps its exact value.
    anchor = means[int(weights.argmax())]
    half_distances = np.array(means) / 2 - anchor / 2
    shift = anchor + 2 * (weights / weights.sum() @ half_distances)
    magnitude = np.max([*magnitudes, *np.abs(half_distances)], axis=0)
    terms = parts[0].transform.terms
    exponent = compute_scale_exponent(
        np.where(magnitude > 0, magnitude, np.abs(shift)), terms.degree
    )
    return ColumnTransform(terms, shift, exponent, weight_exponent)
