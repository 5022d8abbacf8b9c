"""The dual form for polynomials, and for a ridge that differs by term."""

from dataclasses import replace

import numpy as np

from gramfit.core.solution import Solution
from gramfit.design.splits import read_targets
from gramfit.solvers.dual.held_out import RowSystem
from gramfit.solvers.dual.solver import solve_dual
from gramfit.solvers.expanded_terms import ExpandedTerms
from gramfit.solvers.problem import MemoryProblem

_MAX_CONDITION = 1e9  # of the rows' Gram matrix; rounding the terms then leaves 11 digits


@np.errstate(all="ignore")
def solve_expanded_dual(problem: MemoryProblem) -> Solution | None:
    """Solve for the terms as columns, scaled to a common ridge. None if that would lose digits."""
    if (expanded := ExpandedTerms.from_problem(problem)) is None:
        return None
    l2, options = problem.penalty.l2, problem.options
    ridge = float(l2.max())
    scale = np.sqrt(ridge / l2) if ridge else np.ones(len(l2))
    if not np.isfinite(scale).all():
        return None
    if problem.terms.degree > 1:
        gram, weights = expanded.compute_row_gram(scale), read_targets(problem.dataset)[1]
        if not np.isfinite(gram).all():
            return None
        system = RowSystem.from_gram(gram, weights, options.intercept)
        if not (system.eigenvalues.min(initial=np.inf) + ridge) * _MAX_CONDITION > system.norm:
            return None
    solution = solve_dual(expanded.make_problem(replace(options, ridge=ridge), scale))
    theta, coefficients = expanded.restore_coefficients(
        solution.theta * np.append(1.0, scale)[:, None]
    )
    return replace(
        solution,
        theta=theta,
        transform=expanded.transform,
        transformed_coefficients=coefficients,
        null_vectors=expanded.restore_null_vectors(solution.null_vectors),
    )
