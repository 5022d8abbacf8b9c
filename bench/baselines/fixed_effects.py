"""Regression with absorbed effects: fixest, pyfixest, and a reference solution in SciPy."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import LinearOperator, cg

from bench.baselines.categorical import make_indicators
from bench.harness.benchmark import Implementation
from bench.harness.data import TARGET, Array, count_correct_digits
from bench.harness.measurement import Call
from bench.harness.workers import PYTHON_314, R

FIXEST, PYFIXEST = "fixest", "pyfixest"
ERROR_DIGITS_MARGIN = 2  # standard errors need 8 digits, where coefficients need 10

_MAX_DENSE_LEVELS = 6000
_FIXEST_SOURCE = """function(data) {
  library(fixest)
  setFixest_nthreads(0)
  formula <- as.formula(data$formula)
  vcov <- if (data$clusters == "") "iid" else as.formula(paste("~", data$clusters))
  frame <- as.data.frame(data[-(1:2)])
  function() {
    fit <- feols(formula, frame, vcov = vcov, fixef.rm = "singletons", notes = FALSE)
    c(coef(fit), se(fit))
  }
}"""


class _Reference(NamedTuple):
    coef: Array
    natural_scale: Array
    std_errors: Array  # one row for each admissible count of parameters


@dataclass(frozen=True)
class Panel:
    """The target, regressors and effects. Clusters are the levels of the first effect."""

    columns: dict[str, Array]
    effects: Sequence[str]  # the first has the most levels
    is_clustered: bool

    @property
    def regressors(self) -> list[str]:
        return [name for name in self.columns if name != TARGET and name not in self.effects]

    @property
    def formula(self) -> str:
        return f"{TARGET} ~ {' + '.join(self.regressors)} | {' + '.join(self.effects)}"

    @property
    def clusters(self) -> str | None:
        return self.effects[0] if self.is_clustered else None

    def count_digits(self, answer: Any) -> float:
        """Return min(digits of the coefficients, digits of their standard errors + 2)."""
        (coef, std_error), reference = np.reshape(answer, (2, -1)), self._reference
        error_digits = max(count_correct_digits(std_error, row) for row in reference.std_errors)
        coef_digits = count_correct_digits(coef, reference.coef, reference.natural_scale)
        return min(coef_digits, error_digits + ERROR_DIGITS_MARGIN)

    @cached_property
    def _reference(self) -> _Reference:
        rows, codes = _drop_singletons([self.columns[name] for name in self.effects])
        values = np.column_stack([self.columns[name][rows] for name in [*self.regressors, TARGET]])
        values = values.astype(float, copy=False)
        std = values.std(axis=0)
        first, *others = (make_indicators(each, each.max() + 1) for each in codes)
        ranks = _demean(values, first, others)
        X, y = values[:, :-1], values[:, -1]
        inverse = np.linalg.inv(X.T @ X)
        coef = inverse @ (y @ X)
        residuals = y - X @ coef
        if self.is_clustered:  # the first effect is nested in the clusters, and counts as 1
            influence, count = first.T @ (X * residuals[:, None]) @ inverse, first.shape[1]
            variance = (influence**2).sum(axis=0) * count / (count - 1) * (len(y) - 1)
            residual_df = len(y) - len(coef) - 1 - ranks
        else:
            variance = inverse.diagonal() * (residuals @ residuals)
            residual_df = len(y) - len(coef) - first.shape[1] - ranks
        return _Reference(coef, std[-1] / std[:-1], np.sqrt(variance / residual_df[:, None]))


def _drop_singletons(labels: list[Array]) -> tuple[Array, list[Array]]:
    """Return the rows left once no level has a single row, and each effect's codes in them."""
    rows = np.arange(len(labels[0]))
    while True:
        labels = [np.unique_inverse(each).inverse_indices for each in labels]
        keep = np.all([np.bincount(codes)[codes] > 1 for codes in labels], axis=0)
        if keep.all():
            return rows, labels
        rows, labels = rows[keep], [codes[keep] for codes in labels]


def _demean(values: Array, first: Any, others: list[Any]) -> Array:
    """Project the effects out of `values` in place, and return the admissible ranks of `others`.

    These range from the exact rank to the sum of (levels - 1), which libraries use for three or
    more effects. Above _MAX_DENSE_LEVELS, the two are assumed equal.
    """
    counts = first.sum(axis=0)[:, None]
    values -= first @ (first.T @ values / counts)
    if not others:
        return np.array([0])
    D = sparse.hstack(others, "csr")
    cross, gram = (first.T @ D).tocsr(), D.T @ D
    means = sparse.diags_array(1 / counts[:, 0]) @ cross
    size = D.shape[1]
    rank = max_rank = size - len(others)
    if size <= _MAX_DENSE_LEVELS:
        schur = (gram - cross.T @ means).toarray()
        factor, pivots, rank, _ = linalg.lapack.dpstrf(schur, tol=1e-9 * gram.max())
        kept = pivots[:rank] - 1
        D, means = D[:, kept], means[:, kept]
        solve = partial(linalg.cho_solve, (np.triu(factor[:rank, :rank]), False))
    else:
        schur = LinearOperator(
            (size, size), lambda v: gram @ v - cross.T @ (means @ v), dtype=float
        )
        jacobi, tolerance = sparse.diags_array(1 / gram.diagonal()), 1e-9 * len(values) ** 0.5

        def solve(right_hand_side: Array) -> Array:
            solution, status = cg(schur, right_hand_side, rtol=0, atol=tolerance, M=jacobi)
            if status:
                raise RuntimeError("conjugate gradient did not converge for the reference")
            return solution

    for column in [*values.T] * 2:  # the second pass is iterative refinement
        effects = solve(D.T @ column)
        column -= D @ effects - first @ (means @ effects)
    return np.arange(rank, max_rank + 1)


def _prepare_fixest(panel: Panel) -> Call:
    data = {"formula": panel.formula, "clusters": panel.clusters or "", **panel.columns}
    return R.prepare_call(_FIXEST_SOURCE, data, count_digits=panel.count_digits)


def _prepare_pyfixest_in_worker(
    demeaner_name: str, columns: dict[str, Array], formula: str, clusters: str | None
) -> Any:
    import pandas
    import pyfixest

    frame, demeaner = pandas.DataFrame(columns), getattr(pyfixest, demeaner_name)()
    vcov = {"CRV1": clusters} if clusters else "iid"
    options = {"demeaner": demeaner, "copy_data": False, "store_data": False, "lean": True}
    return (
        lambda: pyfixest.feols(formula, frame, vcov, **options),
        lambda fit: np.append(fit.coef(), fit.se()),
    )


def _prepare_pyfixest(demeaner_name: str, panel: Panel) -> Call:
    arguments = demeaner_name, panel.columns, panel.formula, panel.clusters
    return PYTHON_314.prepare_call(
        _prepare_pyfixest_in_worker, *arguments, count_digits=panel.count_digits
    )


PEERS = [
    Implementation(FIXEST, _prepare_fixest),
    Implementation(PYFIXEST, partial(_prepare_pyfixest, "MapDemeaner")),
    Implementation(PYFIXEST, partial(_prepare_pyfixest, "LsmrDemeaner")),
]
