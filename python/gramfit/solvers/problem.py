"""What a solver is given: moments alone, moments and a source of rows, or rows in memory."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from typing import Self

from gramfit.core.coded_layout import CodedLayout, CodedMoments
from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.options import FitOptions
from gramfit.core.penalty import Penalty
from gramfit.core.polynomial_terms import PolynomialTerms
from gramfit.core.solution import Solution
from gramfit.core.types import Precision
from gramfit.design.coded_source import CodedSource
from gramfit.design.selection import make_design
from gramfit.inputs.dataset import Dataset
from gramfit.inputs.label_lists import select_label_names
from gramfit.inputs.schema import Schema
from gramfit.kernels import Backend
from gramfit.sources.memory import MemorySource
from gramfit.sources.protocol import DataSource

type MomentFunction = Callable[[Precision], MomentMatrix]


class Problem:
    """A least-squares problem that is known through its moments.

    `compute_moments(precision)` returns them in at least that precision.
    """

    def __init__(
        self, schema: Schema, options: FitOptions, backend: Backend, compute_moments: MomentFunction
    ) -> None:
        self.schema, self.options, self.backend = schema, options, backend
        self.dropped_row_count = 0  # rows that were left out for missing values
        # Set where sums by level exist, so that a solver can do without the dense moments.
        self.coded_moments: CodedMoments | None = None
        self._compute_moments = compute_moments
        self._moments: dict[Precision, MomentMatrix] = {}

    @property
    def terms(self) -> PolynomialTerms:
        return self.options.get_terms(self.schema.n_variables)

    @property
    def penalty(self) -> Penalty:
        return Penalty.from_options(self.options, self.terms.count)

    @property
    def has_cached_moments(self) -> bool:
        return bool(self._moments)

    @property
    def cluster_names(self) -> tuple[str, ...]:
        """The names of the labels that are dimensions of the clusters."""
        return ()

    @property
    def has_robust_covariance(self) -> bool:
        """Whether the standard errors need a second pass over the rows."""
        return self.options.cov != "classical" or bool(self.cluster_names)

    @property
    def coded_layout(self) -> CodedLayout | None:
        """The categorical columns of `get_coded_moments`, or None if that is unavailable."""
        return self.coded_moments and self.coded_moments.layout

    def get_coded_moments(self, precision: Precision) -> CodedMoments:
        """Return the moments by level at degree 1, in at least `precision` if rows are at hand."""
        assert self.coded_moments is not None
        return self.coded_moments

    def get_moments(self, precision: Precision) -> MomentMatrix:
        """Return the moments in at least `precision`. Each precision is computed once."""
        if precision not in self._moments:
            self.set_moments(self._compute_moments(precision))
        return self._moments[precision]

    def set_moments(self, moments: MomentMatrix) -> None:
        """Cache `moments` of this problem's rows that were computed elsewhere."""
        self._moments[Precision.FLOAT64] = moments
        if moments.is_double_double:
            self._moments[Precision.DOUBLE_DOUBLE] = moments

    def complete_solution(self, solution: Solution) -> Solution:
        """Return a solver's `solution` with what only the problem knows."""
        count = self.dropped_row_count
        return replace(solution, dropped_row_count=count) if count else solution

    def with_options(self, options: FitOptions) -> Self:
        """Return the problem under `options` with the same terms. Both share the cached moments."""
        problem = copy(self)
        problem.options = options
        return problem


class SourceProblem(Problem):
    """A Problem whose rows `source` provides, as batches with the columns of `schema`."""

    def __init__(
        self,
        schema: Schema,
        options: FitOptions,
        backend: Backend,
        compute_moments: MomentFunction,
        source: DataSource,
    ) -> None:
        super().__init__(schema, options, backend, compute_moments)
        self.source = source

    @property
    def cluster_names(self) -> tuple[str, ...]:
        return select_label_names(self.source.label_names, "clusters")


class MemoryProblem(SourceProblem):
    """A Problem whose rows are in memory, so that a solver may read `design` many times.

    With `needs_moments=False`, the caller does without moments and standard errors.
    """

    def __init__(
        self, dataset: Dataset, options: FitOptions, backend: Backend, *, needs_moments: bool = True
    ) -> None:
        if not dataset.n_rows:
            raise ValueError(dataset.describe_empty())
        terms = options.get_terms(dataset.schema.n_variables)
        self.dataset, self.needs_moments = dataset, needs_moments
        self.design = make_design(dataset, terms, backend, options.threads)
        source = MemorySource(dataset, options.threads)
        super().__init__(dataset.schema, options, backend, self.design.compute_moments, source)
        self.dropped_row_count = dataset.dropped_row_count
        self._coded_source = CodedSource(self.design, backend, options.threads)

    @property
    def coded_layout(self) -> CodedLayout | None:
        return self._coded_source.layout

    def get_coded_moments(self, precision: Precision) -> CodedMoments:
        return self._coded_source.get_moments(precision)
