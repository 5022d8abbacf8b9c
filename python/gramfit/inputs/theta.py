"""Parameters that the user supplies."""

from typing import Any

import numpy as np

from gramfit.core.polynomial_terms import PolynomialTerms
from gramfit.core.types import Float64Array
from gramfit.inputs.arrays import read_array
from gramfit.inputs.schema import Schema


def read_theta(
    theta: Any, argument: str, terms: PolynomialTerms, schema: Schema, intercept: bool
) -> Float64Array:
    """Return `theta` with shape (1 + terms, targets), and a zero intercept if there is none."""
    block, is_vector = read_array(theta, argument)
    length = terms.count + intercept
    expected = (length,) if schema.single_target else (schema.n_targets, length)
    actual = block.shape[:1] if is_vector else block.shape
    if actual != expected and not (schema.n_targets == 1 and actual == (length,)):
        order = "the intercept, then " if intercept else ""
        raise ValueError(
            f"{argument} has shape {actual}, but it must have shape {expected}: "
            f"{order}one value for each of the {terms.count} terms."
        )
    coefficients = np.zeros((1 + terms.count, schema.n_targets))
    coefficients[not intercept :] = block.values if is_vector else block.values.T
    if block.mask is not None or not np.isfinite(coefficients).all():
        raise ValueError(f"{argument} has NaN, infinity or a missing value.")
    return coefficients
