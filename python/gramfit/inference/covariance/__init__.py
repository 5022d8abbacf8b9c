"""Robust covariances: one estimator per file, their selection, and the pass that runs one."""

import operator
from dataclasses import replace
from functools import partial
from typing import Any

from gramfit.core.options import HAC_COVARIANCES
from gramfit.core.solution import Solution
from gramfit.core.types import Precision
from gramfit.inference.context import make_context
from gramfit.inference.covariance.cluster import ClusterEstimator
from gramfit.inference.covariance.hac import RowOrderEstimator, TimeEstimator
from gramfit.inference.covariance.heteroscedastic import HeteroscedasticEstimator
from gramfit.inference.covariance.protocol import CovarianceEstimator, FinalSums
from gramfit.inference.protocol import InferenceError, RobustCovariance
from gramfit.inference.scores import ScoreContext
from gramfit.inputs.label_lists import select_label_names
from gramfit.solvers.normal_equation import solve_double_double
from gramfit.solvers.problem import Problem, SourceProblem
lazy from gramfit.inference.elimination.robust import estimate_level_covariance
lazy from gramfit.solvers.two_stage.solver import TwoStageSolver


def select_estimator(problem: Problem) -> CovarianceEstimator[Any]:
    """Return the estimator for a `problem` with clusters, or with a `cov` other than "classical".

    Raises:
        ValueError: If the options conflict, or if `problem` has no rows to read.
    """
    cov = problem.options.cov
    if not isinstance(problem, SourceProblem):
        raise ValueError(
            f"cov={cov!r} needs a second pass over the rows, which moments do not hold. "
            "Use gramfit.fit or gramfit.fit_batches on a source that can be read again."
        )
    label_names = problem.source.label_names
    if cluster_names := select_label_names(label_names, "clusters"):
        if cov not in ("classical", "HC1"):
            raise ValueError(
                f"cov={cov!r} cannot be combined with clusters, which have their own "
                "small-sample correction, like that of HC1. Leave out one of the two."
            )
        return ClusterEstimator(cluster_names)
    if cov not in HAC_COVARIANCES:
        return HeteroscedasticEstimator(cov)
    if "time" in label_names:
        names = ("unit", "time") if "unit" in label_names else ("time",)
        return TimeEstimator(cov, names, problem.options.lags)
    if cov == "Driscoll-Kraay":
        raise ValueError("DriscollKraay needs time=: a value for each row, or a column name.")
    return RowOrderEstimator(problem.options.lags)


def estimate_covariance(
    estimator: CovarianceEstimator[Any], problem: Problem, solution: Solution
) -> RobustCovariance | None:
    """Run `estimator` over the rows. Return None, without a pass, if inference does not apply.

    If float64 moments prove too inaccurate for the estimator, it takes two more passes.
    """
    assert isinstance(problem, SourceProblem)
    if solution.elimination:
        return None if solution.inference_error else estimate_level_covariance(problem, solution)
    options, backend = problem.options, problem.backend
    try:
        inference_context = make_context(solution, options, backend)
    except InferenceError:
        return None
    if not len(inference_context.whitening.independent):  # the effects absorb every term
        return None
    context = ScoreContext(
        inference_context,
        backend,
        problem.source.threads,
        solution.first_stage,
        solution.nested_rank,
    )
    accumulate = partial(estimator.accumulate_scores, context=context)
    sums = problem.source.reduce_batches(accumulate, operator.add)
    if isinstance(sums, FinalSums):
        return sums.covariance
    moments = inference_context.moments
    if sums.needs_double_double and not moments.is_double_double:
        precise = problem.get_moments(Precision.DOUBLE_DOUBLE)
        if solution.first_stage:
            refined = TwoStageSolver().solve(problem)  # it finds `precise` in the cache
        else:
            precise = precise.apply_transform(moments.transform)
            refined = solve_double_double(precise, replace(options, solver="normal"), backend)
        return estimate_covariance(estimator, problem, refined.finalize(options))
    return estimator.compute_covariance(sums, context)
