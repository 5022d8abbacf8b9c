"""`gramfit.cross_validate`."""

from dataclasses import replace
from typing import Any

import numpy as np

from gramfit.core.blas_threads import limit_blas_threads
from gramfit.core.options import FitOptions, validate_flag, validate_integer, validate_number
from gramfit.core.term_values import list_values
from gramfit.design.folds import make_equal_folds, make_labeled_folds
from gramfit.design.splits import FoldSplits, IndexSplits, Splits
from gramfit.inputs.dataset import Dataset
from gramfit.inputs.fold_argument import FoldKind, classify_folds
from gramfit.inputs.read import read_model_dataset
from gramfit.inputs.roles import ColumnRoles
from gramfit.kernels import Backend, select_backend
from gramfit.pipeline import fit_problem, solve_problem
from gramfit.results.cross_validation import CrossValidation
from gramfit.solvers.grid_search import GridScores, GridSearch
from gramfit.sources.formula import resolve_formula
lazy from gramfit.inference.leave_one_out import score_leave_one_out
lazy from gramfit.solvers.lasso.path import LassoGrid

_MAX_SEED = 2**32 - 1


def cross_validate(
    X: Any,
    y: Any,
    *,
    ridges: Any = 0.0,
    lassos: Any = None,
    degrees: Any = 1,
    folds: Any = 5,
    shuffle: bool = False,
    seed: int | None = None,
    weights: Any = None,
    intercept: bool = True,
    standardize: bool = False,
    interactions: bool = True,
    positive: bool = False,
    missing: str = "raise",
    redundant: str = "share",
    backend: str = "auto",
    threads: int | None = None,
) -> CrossValidation:
    """Score each combination of a degree, a ridge and a lasso on held-out rows, and refit the best.

    Args:
        X, y: As in `gramfit.fit`. X must be in memory.
        ridges: One value of `fit`'s ridge, or several.
        lassos: Values of `fit`'s lasso, or their count, as in `gramfit.fit_path`.
        degrees: One degree, or several.
        folds: The fold count, for the folds of scikit-learn's KFold on the active rows. Or a label
            for each row, the name of a column of labels, "leave_one_out", a scikit-learn splitter,
            or pairs of training and test indices.
        shuffle: Assign rows to folds at random, as KFold does with random_state=seed.
        seed: The seed for `shuffle`. The default is 0, so that results are reproducible.
        weights, intercept, standardize, interactions, positive, missing, redundant, backend,
            threads: As in `gramfit.fit`. Weights apply to the training fits and to the scores.

    Returns:
        The scores, and the best candidate's `Fit` of all the rows as `best`.

    Raises:
        ValueError, TypeError: For bad input or options, or more folds than active rows.
    """
    options = FitOptions(
        intercept=intercept,
        standardize=standardize,
        interactions=interactions,
        positive=positive,
        missing=missing,
        redundant=redundant,
        threads=threads,
    )
    kind, selected = classify_folds(folds), select_backend(backend)
    roles = ColumnRoles(y, weights, {"folds": folds if kind is FoldKind.LABELS else None})
    roles, options = resolve_formula(X, roles, options)
    ridges = [validate_number("ridge", r, allow_zero=True) for r in list_values("ridges", ridges)]
    plain_grid = [[replace(options, degree=d)] for d in list_values("degrees", degrees)]
    path = None if lassos is None else LassoGrid.from_argument(lassos)
    seed = _validate_seed(seed, validate_flag("shuffle", shuffle), kind)

    penalized = replace(options, ridge=max(ridges), lasso=float(path is not None))
    dataset = read_model_dataset(X, roles, penalized)
    if not dataset.active_row_count:
        raise ValueError(dataset.describe_empty())
    splits = make_splits(dataset, folds, kind, seed)
    # Candidates without a penalty are scored, and refitted, with baseline levels.
    has_levels = penalized.is_penalized and any(c.levels for c in dataset.schema.columns or ())
    placeholder = max(ridges) if has_levels and path is None else 0.0
    grid = [
        [replace(row[0], ridge=ridge or placeholder, lasso=penalized.lasso) for ridge in ridges]
        for row in plain_grid
    ]
    with limit_blas_threads(options.threads):
        result = score_grid(dataset, splits, grid, selected, path)
        order = np.zeros(1, np.int64) if path is None else path.compute_order(result.lassos)
        scores, values = result.scaled[:, :, order], result.lassos[order]
        is_plain = np.outer(np.equal(ridges, 0), values == 0)
        plain_dataset, plain_result = dataset, result
        if has_levels and is_plain.any():
            plain_dataset = read_model_dataset(X, roles, options)
            plain_result = score_grid(plain_dataset, splits, plain_grid, selected)
            change = 2 * (plain_result.exponent - result.exponent)
            scores[:, is_plain] = np.ldexp(plain_result.scaled[:, 0], change)
    degree, ridge, lasso = np.unravel_index(scores.mean(axis=3).argmin(), scores.shape[:3])
    if is_plain[ridge, lasso]:
        dataset, source = plain_dataset, plain_result
    else:
        source = result
    options = replace(plain_grid[degree][0], ridge=ridges[ridge], lasso=values[lasso])
    best = fit_problem(source.make_problem(dataset, options, selected))
    with np.errstate(over="ignore"):
        scores = np.ldexp(scores[:, :, 0] if path is None else scores, 2 * result.exponent)
    candidates = tuple(row[0].degree for row in grid), tuple(ridges)
    lassos = None if path is None else tuple(values.tolist())
    return CrossValidation(scores.mean(axis=-1), scores, *candidates, lassos, best)


def make_splits(dataset: Dataset, folds: Any, kind: FoldKind, seed: int | None = None) -> Splits:
    """Return the splits that the argument `folds`, of this `kind`, gives the rows of `dataset`."""
    match kind:
        case FoldKind.LABELS:
            return FoldSplits(make_labeled_folds(dataset))
        case FoldKind.PAIRS:
            return IndexSplits.from_pairs(folds, dataset)
        case FoldKind.SPLITTER:
            y = np.hstack(replace(dataset, x=()).read_block(slice(None)).y)
            return IndexSplits.from_pairs(folds.split(y, y[:, 0]), dataset)
    count = max(dataset.active_row_count, 2) if kind is FoldKind.LEAVE_ONE_OUT else folds
    return FoldSplits(make_equal_folds(dataset, validate_integer("folds", count, 2), seed))


def score_grid(
    dataset: Dataset,
    splits: Splits,
    grid: list[list[FitOptions]],
    backend: Backend,
    lassos: LassoGrid | None = None,
) -> GridScores:
    """Run a GridSearch, or use the closed form of leave-one-out where there is one."""
    if (
        splits.is_leave_one_out(dataset)
        and lassos is None
        and all(each.has_uniform_ridge and not each.positive for each in grid[0])
    ):
        return score_leave_one_out(dataset, grid, backend, solve_problem)
    return GridSearch(dataset, splits, grid, backend, solve_problem, lassos).run()


def _validate_seed(seed: Any, shuffle: bool, kind: FoldKind) -> int | None:
    if not shuffle:
        if seed is not None:
            raise ValueError("seed has no effect on unshuffled folds. Pass shuffle=True too.")
        return None
    if kind is not FoldKind.COUNT:
        raise ValueError(
            "shuffle=True needs a number of folds. Labels and splitters already assign each row."
        )
    return validate_integer("seed", 0 if seed is None else seed, 0, _MAX_SEED)
