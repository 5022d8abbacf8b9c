"""The rank rule for within-transformed columns, judged by the rounding of the original ones."""

from dataclasses import replace
from functools import partial

import numpy as np

from gramfit.core.double_double import to_double_double, to_float64
from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.types import BoolArray, Float64Array, RealArray
from gramfit.inputs.dataset import Dataset
from gramfit.kernels import Backend
from gramfit.solvers import rank
from gramfit.solvers.absorption.projection import Projection
from gramfit.solvers.absorption.protocol import EffectData
from gramfit.solvers.absorption.within import WithinTransform
from gramfit.sources.protocol import Combine

_NEGLIGIBLE_SHARE = 16.0  # of a column in a relation, in squares, relative to the relation's error


def enforce_relations(
    projection: Projection,
    data: EffectData,
    within: WithinTransform,
    backend: Backend,
    threads: int | None,
) -> tuple[MomentMatrix, BoolArray]:
    """Make the relations that hold up to rounding exact in the double-double within moments.

    Solvers then need no knowledge of the original columns to find the rank.

    Returns:
        The moments, and which columns of [X y] the effects absorb on their own.
    """
    moments, count = projection.moments, data.schema.n_variables
    resolution = data.compute_resolution(projection.centered_norms, projection.norms) ** 2
    resolution_x, rounding = np.append(0.0, resolution[:count]), projection.rounding_errors**2
    rounding, tolerance = np.append(0.0, rounding), np.append(np.inf, np.zeros(count))
    while True:
        margin = resolution_x + rounding
        upper = rank.factorize_rank_revealing(
            moments.gram, np.diag(margin), tolerance, backend.kernels, threads
        )
        dropped = rank.get_dropped_columns(upper)
        combinations = backend.kernels.solve_triangular(upper, upper[:, dropped], False)
        relations = np.eye(1 + count)[:, dropped] - to_float64(combinations)
        residuals = rank.compute_column_residuals(moments.gram, upper, dropped)
        is_inexact = (residuals > resolution_x @ relations**2) & (rounding[dropped] > 0)
        if not is_inexact.any() or not data.source.is_replayable:
            break
        refuted = _find_violated_relations(relations[1:, is_inexact], moments, data, within)
        if not refuted.any():
            break
        # The last columns of these relations vary beyond their rounding.
        is_involved = _find_involved(relations[:, is_inexact][:, refuted], moments, margin)
        rounding[is_involved.any(axis=1)] = rounding[dropped[is_inexact][refuted]] = 0.0
    combinations[~_find_involved(relations, moments, margin)] = 0.0
    is_absorbed = np.append(
        np.zeros(count, bool), moments.diagonal[1 + count :] <= resolution[count:]
    )
    is_absorbed[dropped - 1] = ~to_float64(combinations).any(axis=0)
    products, squares = moments.products.copy(), moments.squares.copy()
    products[dropped] = _multiply(combinations.T, products)
    products[:, dropped] = _multiply(combinations.T, products[:, : 1 + count].T).T
    products[:, 1 + np.flatnonzero(is_absorbed)] = squares[is_absorbed[count:]] = 0.0
    return replace(moments, products=products, squares=squares), is_absorbed


def _multiply(left: RealArray, right: RealArray) -> RealArray:
    return to_double_double(left) @ right


def _find_involved(
    relations: Float64Array, moments: MomentMatrix, margin: Float64Array
) -> BoolArray:
    """Return which entries of `relations` contribute more than the relation's rounding error."""
    shares = relations**2 * moments.diagonal[: len(relations), None]
    return np.asarray(shares > _NEGLIGIBLE_SHARE * (margin @ relations**2))


def _find_violated_relations(
    relations: Float64Array, moments: MomentMatrix, data: EffectData, within: WithinTransform
) -> BoolArray:
    """Return which `relations` some row violates by more than the largest value's rounding."""
    relations = np.ldexp(relations, -moments.transform.exponent[: len(relations), None])
    combine: Combine[Float64Array] = np.maximum
    maxima = data.source.reduce_batches(partial(_compute_maxima, within, relations), combine)
    errors = rank.ROUNDING_ERROR_FACTOR * moments.storage_epsilon * maxima[: len(relations)]
    return np.asarray(maxima[len(relations) :] > errors @ abs(relations))


def _compute_maxima(
    within: WithinTransform, relations: Float64Array, batch: Dataset
) -> Float64Array:
    """Return the largest magnitude of each column of X, then of each relation's residual."""
    transformed, maxima = within.apply(batch), np.zeros(sum(relations.shape))
    for rows in transformed.split_rows():
        active = slice(None) if transformed.active_mask is None else transformed.active_mask[rows]
        parts = [part[active] for part in batch.read_block(rows).x]
        parts.append(transformed.x[0].read(rows)[0][active] @ relations)
        maxima = np.maximum(maxima, abs(np.hstack(parts, dtype=np.float64)).max(axis=0, initial=0))
    return maxima
