"""Absorbed effects: the pipeline stage from rows with effects to a Problem without them.

By the Frisch-Waugh-Lovell theorem, the coefficients and residuals are those of the columns from
which their own fitted effects are subtracted.
"""

from dataclasses import replace

import numpy as np

from gramfit.core.blas_threads import limit_blas_threads
from gramfit.core.double_double import to_double_double, to_float64
from gramfit.core.effects import AbsorbedEffects
from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.options import FitOptions
from gramfit.core.solution import Solution, compute_r2
from gramfit.core.types import Precision
from gramfit.kernels import Backend
from gramfit.solvers.absorption.memory import MemoryEffectData
from gramfit.solvers.absorption.projection import project_columns
from gramfit.solvers.absorption.protocol import EffectData
from gramfit.solvers.absorption.redundancy import enforce_relations
from gramfit.solvers.absorption.system import EffectSystem
from gramfit.solvers.absorption.within import (
    ColumnEffects,
    WithinSource,
    WithinTransform,
    convert_to_data_units,
)
from gramfit.solvers.problem import SourceProblem
from gramfit.sources.memory import MemorySource
from gramfit.sources.protocol import BatchSource
lazy from gramfit.solvers.absorption.stream import StreamEffectData


def absorb_effects(
    source: MemorySource | BatchSource, options: FitOptions, backend: Backend
) -> WithinProblem:
    """Return the problem of the within-transformed rows of `source`, whose labels include effects.

    Raises:
        ValueError: If `options` do not apply to absorbed effects, or if these do not converge.
    """
    _check_options(options)
    with limit_blas_threads(options.threads), np.errstate(all="ignore"):
        if isinstance(source, MemorySource):
            terms = options.get_terms(source.dataset.schema.n_variables)
            terms.check_size("Absorb the column with the most levels too")
            return WithinProblem(MemoryEffectData(source, backend), options, backend)
        return WithinProblem(StreamEffectData(source, options, backend), options, backend)


class WithinProblem(SourceProblem):
    """A Problem without an intercept, whose rows are the data minus their effects."""

    def __init__(self, data: EffectData, options: FitOptions, backend: Backend) -> None:
        self._absorption = absorption = _Absorption(data, backend, options.threads)
        source = WithinSource(data.source, absorption.make_within_transform)
        options = replace(options, intercept=False)
        super().__init__(data.schema, options, backend, absorption.compute_moments, source)
        self.dropped_row_count = data.dropped_row_count

    def complete_solution(self, solution: Solution) -> Solution:
        return self._absorption.recover_effects(super().complete_solution(solution))


class _Absorption:
    """It holds no reference to its Problem, so that no cycle keeps the rows alive."""

    def __init__(self, data: EffectData, backend: Backend, threads: int | None) -> None:
        self._data, self._backend = data, backend
        self._system = EffectSystem(
            data.cells, data.row_counts, data.level_weights, backend, threads
        )
        self._projection = projection = project_columns(data, self._system, backend, threads)
        self._moments, self._is_absorbed = projection.moments, np.zeros(len(data.norms), bool)
        if projection.moments.is_double_double:
            self._moments, self._is_absorbed = enforce_relations(
                projection, data, self.make_within_transform(), backend, threads
            )

    def recover_effects(self, solution: Solution) -> Solution:
        """Add the effects' values and rank to the `solution` of the within-transformed rows."""
        system, count = self._system, self._data.schema.n_variables
        target_count = self._data.schema.n_targets
        slopes = np.zeros((count, target_count))
        slopes[: len(solution.theta) - 1] = solution.theta[1:]
        combination, transform = np.vstack([-slopes, np.eye(target_count)]), self._data.transform
        scaled = np.ldexp(combination, transform.exponent[:, None])
        values = [np.einsum("ij,jk->ik", to_float64(v), scaled) for v in self._projection.values]
        values[0] += (to_double_double(transform.shift[None]) @ combination).hi
        system.normalize_values(values)
        masks = system.full_graph.used_masks
        residual_norm = solution.metrics.scale_residual_norm(self._data.transform)
        effects = AbsorbedEffects(
            tuple(e.select_levels(mask) for e, mask in zip(self._data.levels, masks, strict=True)),
            tuple(
                table.compress(mask, axis=0) + 0.0
                for table, mask in zip(values, masks, strict=True)
            ),
            system.list_components(),
            tuple(system.graph.level_counts),
            len(system.singletons.indices),
            compute_r2(residual_norm**2, self._projection.centered_norms[count:] ** 2),
        )
        return replace(
            solution,
            effects=effects,
            absorbed_rank=system.schur.rank,
            nested_rank=system.compute_nested_rank(),
        )

    def make_within_transform(self) -> WithinTransform:
        data, system = self._data, self._system
        values = convert_to_data_units(self._projection.values, data.transform)
        effects = ColumnEffects(values, self._is_absorbed)
        is_removed = (
            [~mask for mask in system.graph.used_masks] if system.singletons.steps else None
        )
        return WithinTransform(
            data.encode_rows, effects, is_removed, self._backend, data.source.threads
        )

    def compute_moments(self, precision: Precision) -> MomentMatrix:
        """Return the within moments of the rows that are not singletons."""
        moments = self._moments
        if precision is Precision.DOUBLE_DOUBLE and not moments.is_double_double:
            moments = self._data.compute_within_moments(self._projection.values, precision)
        # Singleton rows are 0, so only their count and weights remain to be removed.
        system, log_weights = self._system, moments.log_weights
        products, indices = moments.products.copy(), system.singletons.indices
        products[0] = products[:, 0] = 0.0
        products[0, 0] = system.total_weight
        if (weights := self._data.cells.weights) is not None and len(indices):
            exponent = moments.transform.weight_exponent
            log_weights -= float((np.log(weights[indices]) + exponent * np.log(2)).sum())
        return replace(
            moments,
            products=products,
            n_rows=system.row_count,
            log_weights=log_weights,
            storage_epsilon=np.zeros(len(moments.storage_epsilon)),
        )


def _check_options(options: FitOptions) -> None:
    options.check_squared_loss("absorbed effects", "Make the effects categorical columns of X.")
    if options.degree > 1:
        raise ValueError(
            f"degree={options.degree} cannot be combined with absorbed effects. Add the powers and "
            "products as columns of X, or write them in a formula."
        )
    if options.cov in ("HC2", "HC3"):
        raise ValueError(
            f"cov={options.cov!r} needs each row's leverage, which absorbed effects do not give. "
            'Pass cov="HC1" or clusters, or make the effects categorical columns of X.'
        )
    if options.solver_name not in ("auto", "normal"):
        raise ValueError(
            f"solver={options.solver!r} cannot be combined with absorbed effects. Leave solver out."
        )
