"""The shapes of X at which one solver gives way to another."""

from gramfit.core.polynomial_terms import MAX_TERMS

MAX_NARROW_COLUMNS = 100  # up to here, the moments cost too little to consider another solver
# Sparse X is solved directly while its Gram matrix, of the columns or the rows, has at most this
# order. One-hot columns need a double-double factor, which takes about a second at this size.
MAX_SPARSE_DIRECT_ORDER = 2500


def is_tall_or_narrow(row_count: int, variable_count: int) -> bool:
    """Return whether a dense array of this shape is solved from its moments."""
    return variable_count <= MAX_NARROW_COLUMNS or variable_count <= min(row_count, MAX_TERMS)
