"""The C++ solvers. They match gramfit.solvers.normal_equation, without Python's overhead."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

from gramfit._cpp import kernels as compiled_kernels
from gramfit._cpp import solvers as compiled
from gramfit.core.column_transform import ColumnTransform
from gramfit.core.double_double import DoubleDouble
from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.options import FitOptions
from gramfit.core.polynomial_terms import PolynomialTerms, get_polynomial_terms
from gramfit.core.row_block import RowBlock
from gramfit.core.solution import CholeskyFactor, FitMetrics, Solution
from gramfit.core.types import Float64Array, Precision, RealArray

Predictor = compiled_kernels.Predictor


def to_real_array(parts: Float64Array | tuple[Float64Array, Float64Array]) -> RealArray:
    return DoubleDouble(*parts) if isinstance(parts, tuple) else parts


def _pack_settings(options: FitOptions) -> tuple[bool, float, bool, int, bool, int | None]:
    return (
        options.intercept,
        cast("float", options.ridge),
        options.redundant == "share",
        options.degree,
        options.interactions,
        options.threads,
    )


def fit_arrays(
    X: Any, y: Any, weights: Any, options: FitOptions
) -> tuple[Float64Array, bool, Callable[[], Solution]] | None:
    """Return theta, whether a term is redundant, and a function that builds the Solution.

    None for anything but valid arrays that can be read in place.
    """
    result = compiled.fit_arrays(X, y, weights, _pack_settings(options))
    return None if result is None else (result[0], result[1], partial(unpack, result[2]))


def fit_columns(
    columns: list[Any], y: Any, weights: Any, options: FitOptions
) -> tuple[Float64Array, bool, Callable[[], Solution]] | None:
    """Return what `fit_arrays` does, for 1-D arrays and DummyColumns."""
    result = compiled.fit_columns(columns, y, weights, _pack_settings(options))
    return None if result is None else (result[0], result[1], partial(unpack, result[2]))


def compute_array_objective(
    X: Any, y: Any, weights: Any, theta: Float64Array, with_gradient: bool, options: FitOptions
) -> tuple[float, Float64Array] | None:
    """J and its gradient for one target, or None as in `fit_arrays`."""
    return compiled.compute_array_objective(
        X, y, weights, theta, with_gradient, _pack_settings(options)
    )


def accumulate_moments(
    block: RowBlock,
    storage_epsilon: Float64Array,
    terms: PolynomialTerms,
    precision: Precision,
    threads: int | None,
) -> MomentMatrix | None:
    """Return the moments under a transform that centers `block`. None if no row is active."""
    result = compiled.accumulate_moments(
        block, terms, precision is Precision.DOUBLE_DOUBLE, threads
    )
    if result is None:
        return None
    transform, products, squares, n_rows, max_weight, log_weights = result
    sums = to_real_array(products), to_real_array(squares)[0], n_rows, max_weight
    return MomentMatrix(ColumnTransform(terms, *transform), *sums, storage_epsilon, log_weights)


def fit_normal_equation(
    block: RowBlock, storage_epsilon: Float64Array, options: FitOptions
) -> Solution:
    return unpack(compiled.fit_normal_equation(block, storage_epsilon, _pack_settings(options)))


def solve_moments(moments: MomentMatrix, options: FitOptions) -> Solution | None:
    handle = compiled.solve_moments(moments, _pack_settings(options))
    return None if handle is None else unpack(handle)


def unpack(handle: object) -> Solution:
    """Return the Solution whose arrays are views of the compiled one in `handle`."""
    fields = compiled.get_fields(handle)
    terms, n_rows = get_polynomial_terms(*fields["terms"]), fields["n_rows"]
    transform = ColumnTransform(terms, *fields["transform"])
    redundant = tuple(fields["redundant"].tolist())
    moments = factor = None
    if fields["factorization"] is not None:
        products, squares, max_weight, storage_epsilon, log_weights, upper, is_shifted = fields[
            "factorization"
        ]
        moments = MomentMatrix(
            transform,
            to_real_array(products),
            to_real_array(squares)[0],
            n_rows,
            max_weight,
            storage_epsilon,
            log_weights,
        )
        factor = CholeskyFactor(
            transform if is_shifted else transform.unshifted, to_real_array(upper)
        )
    return Solution(
        theta=fields["theta"],
        transform=transform,
        transformed_coefficients=fields["transformed_coefficients"],
        metrics=FitMetrics(*fields["metrics"]),
        n_rows=n_rows,
        rank=None if factor is None else terms.count - len(redundant),
        redundant=redundant,
        null_vectors=fields["null_vectors"] if redundant else None,
        moments=moments,
        factor=factor,
    )
