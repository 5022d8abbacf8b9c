"""Row blocks for the kernel tests, and their design columns in exact arithmetic."""

import contextlib
import os

import numpy as np
import pytest

import gramfit
from gramfit.core.column_transform import ColumnTransform
from gramfit.core.double_double import to_double_double
from gramfit.core.polynomial_terms import get_polynomial_terms
from gramfit.core.row_block import RowBlock
from gramfit.kernels import select_backend

_BITS = 220  # references are integers in units of 2**-_BITS: far finer than double-double

LAYOUTS = {
    "C": np.ascontiguousarray,
    "F": np.asfortranarray,
    "reversed": lambda a: a[::-1, ::-1].copy()[::-1, ::-1],
    "rows reversed": lambda a: a[::-1].copy()[::-1],
    "every other row": lambda a: np.repeat(a, 2, axis=0)[::2],
    "every other column": lambda a: np.repeat(a, 2, axis=1)[:, ::2],
    "inside C": lambda a: np.pad(a, 1, constant_values=_get_padding_value(a))[1:-1, 1:-1],
    "inside F": lambda a: np.asfortranarray(np.pad(a, 1, constant_values=_get_padding_value(a)))[
        1:-1, 1:-1
    ],
}


def _get_padding_value(a):
    return np.nan if a.dtype.kind == "f" else 2**62


def _list_variants():
    names = ["numba", "numpy"]
    if "cpp" not in gramfit.backends():
        return ["cpp", *names]
    return [f"cpp-{name}" for name in select_backend("cpp").kernels.list_instruction_sets()] + names


@contextlib.contextmanager
def _use_instruction_set(kernels, name):
    before = kernels.get_instruction_set()
    kernels.set_instruction_set(name)
    try:
        yield
    finally:
        kernels.set_instruction_set(before)


@pytest.fixture(params=_list_variants())
def kernel_sets(request):
    """Each backend's kernels, and the C++ ones on each instruction set that this machine has."""
    name, _, instructions = request.param.partition("-")
    if name not in gramfit.backends():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no {name} backend")
    kernels = select_backend(name).kernels
    with _use_instruction_set(kernels, instructions) if instructions else contextlib.nullcontext():
        yield kernels


def make_random_case(
    rows,
    columns,
    targets=1,
    *,
    degree=1,
    interactions=True,
    weighted=False,
    shifted=True,
    **storage,
):
    """A RowBlock and a ColumnTransform. `storage` may give the dtype and the layout of X and y."""
    rng = np.random.default_rng([rows, columns, targets])
    values = rng.normal(1, 30, (rows, columns + targets)).astype(storage.get("dtype", np.float64))
    arrange = LAYOUTS[storage.get("layout", "C")]
    weights = None
    if weighted:
        weights = rng.lognormal(size=rows) * (np.arange(rows) % 5 != 1)
    x = (arrange(values[:, :columns]),) if columns else ()
    block = RowBlock(x, (arrange(values[:, columns:]),), weights)
    terms = get_polynomial_terms(columns, degree, interactions)
    if not shifted:
        return block, ColumnTransform.make_identity(terms, targets)
    exponent = rng.integers(-2, 6, columns + targets) * (rows % 2)
    return block, ColumnTransform(terms, rng.normal(size=columns + targets), exponent, 2 * weighted)


def to_fixed_point(values):
    """Floats, integers or double-double numbers as integers in units of 2**-_BITS."""
    if hasattr(values, "hi"):
        return to_fixed_point(values.hi) + to_fixed_point(values.lo)
    ratios = (value.as_integer_ratio() for value in np.ravel(values).tolist())
    integers = [(numerator << _BITS) // denominator for numerator, denominator in ratios]
    return np.array(integers, object).reshape(np.shape(values))


def multiply_fixed_point(a, b):
    return (a * b) >> _BITS


def matmul_fixed_point(a, b):
    return (a @ b) >> _BITS


def from_fixed_point(integers):
    return np.asarray(np.asarray(integers, object) / (1 << _BITS), np.float64)


def compute_exact_columns(block, transform):
    """The design columns, the targets and the weights of the active rows."""
    weights = np.ones(block.n_rows) if block.weights is None else block.weights
    block, weights = block.select_rows(weights > 0), weights[weights > 0]
    u = np.hstack([to_fixed_point(part) for part in block.parts]) - to_fixed_point(transform.shift)
    u = multiply_fixed_point(u, to_fixed_point(np.ldexp(1.0, -transform.exponent)))
    design = np.empty((len(u), transform.design_column_count), object)
    for index, monomial in enumerate(transform.terms.monomials):
        design[:, index] = 1 << _BITS
        for variable in monomial:
            design[:, index] = multiply_fixed_point(design[:, index], u[:, variable])
    weights = multiply_fixed_point(
        to_fixed_point(weights), to_fixed_point(2.0**-transform.weight_exponent)
    )
    return design, u[:, transform.terms.n_variables :], weights[:, None]


def assert_within(actual, exact, allowed):
    assert np.shape(to_double_double(actual).hi) == np.shape(exact)
    error = np.abs(from_fixed_point(to_fixed_point(actual) - exact))
    assert (error <= allowed).all(), f"{np.max(error / allowed):.3g} times the allowed error"
