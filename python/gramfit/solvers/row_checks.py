"""The rank rule for solvers without moments: a relation must hold in every row, to its rounding."""

import numpy as np

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.types import BoolArray, Int64Array
from gramfit.design.column_reader import ColumnReader
from gramfit.solvers.normal_equation import find_redundant_columns
from gramfit.solvers.problem import MemoryProblem


def confirm_constant_terms(
    problem: MemoryProblem, transform: ColumnTransform, candidates: BoolArray
) -> BoolArray:
    """Return which `candidates`, a mask over the terms, vary only by their storage rounding."""
    if not candidates.any():
        return candidates
    minimum, maximum = (bound[1:] for bound in problem.design.compute_column_range(transform))
    terms = problem.terms
    epsilon = terms.degree * problem.dataset.storage_epsilon[terms.recurrence[1]]
    rounding_error = epsilon * np.maximum(np.abs(minimum), np.abs(maximum))
    return candidates & (maximum / 2 - minimum / 2 <= rounding_error)


def find_independent_columns(
    problem: MemoryProblem, reader: ColumnReader, indices: Int64Array
) -> Int64Array:
    """Return those of the ascending `indices` that are independent of the earlier ones."""
    epsilon = problem.dataset.storage_epsilon[indices]
    # Integers keep their shift: they have no rounding, and may exceed 2**53.
    values = reader.read_columns(indices) + reader.exact_shift.shift[indices] * (epsilon > 0)
    redundant = find_redundant_columns(values, epsilon, problem.options.intercept, problem.backend)
    return np.delete(indices, redundant)
