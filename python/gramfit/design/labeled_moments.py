"""Double-double moments with a schema, which add by column name and by level."""

import operator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from gramfit.core.blas_threads import limit_blas_threads
from gramfit.core.coded_layout import CodedMoments
from gramfit.core.column_transform import ColumnTransform
from gramfit.core.double_double import to_double_double
from gramfit.core.level_moments import LevelMoments
from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.options import FitOptions
from gramfit.core.types import Float64Array, Precision
from gramfit.core.witness import WitnessRows
from gramfit.design.accumulation import add_witness
from gramfit.design.coded import CodedDesign
from gramfit.design.coded_moments import is_expansion_cheaper
from gramfit.design.level_alignment import align_level_moments, expand_all_levels, make_layout
from gramfit.design.selection import make_design
from gramfit.inputs import schema_merging
from gramfit.inputs.baselines import Baselines
from gramfit.inputs.categorical_split import remove_categorical_columns
from gramfit.inputs.dataset import Dataset
from gramfit.inputs.schema import Schema
from gramfit.kernels import Backend
from gramfit.sources.errors import EmptySourceError
from gramfit.sources.protocol import DataSource

_MAX_WITNESS_VARIABLES = 1500  # the witness rows of more variables take too much time and memory
_MAX_PAIRED_COLUMNS = 12  # more categorical columns with few levels are faster as dense moments


@dataclass(frozen=True, eq=False)
class LabeledMoments:
    """Moments whose `schema` has a dummy for every level, since no baseline is chosen.

    Categorical columns of a linear model stay as LevelMoments, until dense moments are added.
    """

    schema: Schema | None = None  # None before the first batch
    sums: MomentMatrix | LevelMoments | None = None  # None while no row is active
    read_row_count: int = 0  # inactive rows included
    dropped_row_count: int = 0
    witness: WitnessRows | None = None  # of all the variables, beside LevelMoments

    @classmethod
    def from_source(
        cls, source: DataSource, options: FitOptions, backend: Backend
    ) -> LabeledMoments:
        """Read `source` once. Its batches must have a dummy for every level."""
        update = partial(
            cls.add_batch, options=replace(options, threads=source.threads), backend=backend
        )
        try:
            with limit_blas_threads(options.threads):
                return source.reduce_batches(partial(update, cls()), operator.add, update)
        except EmptySourceError:
            return cls()

    @property
    def n_rows(self) -> int:
        sums = self.sums.numeric if isinstance(self.sums, LevelMoments) else self.sums
        return 0 if sums is None else sums.n_rows

    @property
    def matrix(self) -> MomentMatrix | None:
        """The dense moments. Their size is the square of the number of levels."""
        if not isinstance(self.sums, LevelMoments):
            return self.sums
        assert self.schema is not None
        return replace(expand_all_levels(self.sums, self.schema), witness=self.witness)

    def add_batch(self, dataset: Dataset, options: FitOptions, backend: Backend) -> LabeledMoments:
        """Return the sum of these moments and those of `dataset`."""
        batch = LabeledMoments(dataset.schema, None, dataset.n_rows, dataset.dropped_row_count)
        if not (active_rows := dataset.active_row_count):
            return self + batch
        check_growth = partial(
            schema_merging.check_level_growth, dataset.schema, self.n_rows + active_rows
        )
        check_growth(is_dense=options.degree > 1)
        terms = options.get_terms(dataset.schema.n_variables)
        design = make_design(dataset, terms, backend, options.threads)
        if isinstance(design, CodedDesign) and _supports_level_moments(design):
            earlier = None
            if isinstance(self.sums, LevelMoments) and self.schema is not None:
                first, second = map(remove_categorical_columns, (self.schema, dataset.schema))
                earlier = self.sums.numeric if first == second else None
            levels = design.compute_level_moments(Precision.DOUBLE_DOUBLE, earlier).levels
            batch = replace(batch, sums=levels)
            is_decided = self._is_conclusive(dataset.schema, dataset.storage_epsilon)
            if levels.numeric.needs_witness and not is_decided and batch._can_expand:
                expanded = expand_all_levels(levels, dataset.schema)
                batch = replace(batch, witness=add_witness(expanded, dataset, None).witness)
            return self + batch
        check_growth(is_dense=True)
        # Accumulating onto the current matrix reuses its transform, and so avoids a conversion.
        total, matrix = self, None
        if dataset.schema == self.schema:
            total, matrix = replace(self, sums=None, witness=None), self.matrix
        matrix = design.accumulate_moments(Precision.DOUBLE_DOUBLE, matrix)
        return total + replace(batch, sums=matrix)

    def __add__(self, other: LabeledMoments) -> LabeledMoments:
        # Inactive rows determine neither the levels nor the type of an all-null column.
        if self.schema is None or other.schema is None:
            total = other if self.schema is None else self
        elif other.sums is None:
            schema_merging.check_same_columns(self.schema, other.schema)
            total = self
        elif self.sums is None:
            total = other._align(schema_merging.reorder_columns(other.schema, self.schema))
        else:
            schema = schema_merging.merge_schemas(self.schema, other.schema)
            is_dense = any(isinstance(part.sums, MomentMatrix) for part in (self, other))
            schema_merging.check_level_growth(schema, self.n_rows + other.n_rows, is_dense=is_dense)
            total = self._align(schema)._add_aligned(other._align(schema))
        return replace(
            total,
            read_row_count=self.read_row_count + other.read_row_count,
            dropped_row_count=self.dropped_row_count + other.dropped_row_count,
        )

    def select_schema(self, options: FitOptions, columns: object = None) -> Schema:
        """Return the schema of a model of `columns`, or of all, with baselines."""
        if self.sums is None or self.schema is None:
            if not self.read_row_count:
                raise ValueError("There are no rows to fit.")
            raise ValueError("No rows are left: each one has a missing value or a weight of zero.")
        return schema_merging.make_model_schema(
            self.schema, self.n_rows, Baselines.from_options(options), columns
        )

    def select_matrix(self, schema: Schema, options: FitOptions) -> MomentMatrix:
        """Return the dense moments of a result of `select_schema`."""
        assert self.schema is not None
        terms = options.get_terms(schema.n_variables)
        terms.check_size()
        variables = schema_merging.get_column_indices(schema, self.schema)[: schema.n_variables]
        if not isinstance(self.sums, LevelMoments):
            assert self.sums is not None
            return self.sums.select_terms(terms, variables)
        matrix = expand_all_levels(align_level_moments(self.sums, self.schema, schema), schema)
        is_kept = [
            index >= (column.levels is not None and column.baseline)
            for column in schema.columns or ()
            for index in range(len(column.levels or [None]))
        ]
        witness = self.witness and self.witness.select_variables(terms, variables)
        return replace(
            matrix.select_terms(terms, np.flatnonzero(is_kept).tolist()), witness=witness
        )

    def select_coded_moments(self, schema: Schema) -> CodedMoments | None:
        """Return the sums by level of a result of `select_schema`, if it has any."""
        if not isinstance(self.sums, LevelMoments) or self.schema is None:
            return None
        # As in memory, a column whose only level is its baseline is left out.
        columns = (
            c for c in schema.columns or () if c.levels is None or len(c.levels) > c.baseline
        )
        schema = replace(schema, columns=tuple(columns))
        if not (layout := make_layout(schema)).ranges:
            return None
        return CodedMoments(align_level_moments(self.sums, self.schema, schema), layout)

    def select_model(
        self, options: FitOptions, columns: object = None
    ) -> tuple[Schema, MomentMatrix]:
        """Return the results of `select_schema` and `select_matrix`."""
        schema = self.select_schema(options, columns)
        return schema, self.select_matrix(schema, options)

    @property
    def _can_expand(self) -> bool:
        return self.schema is not None and self.schema.n_variables <= _MAX_WITNESS_VARIABLES

    def _is_conclusive(self, schema: Schema, storage_epsilon: Float64Array) -> bool:
        """Whether the witness needs no rows of `schema` with this `storage_epsilon`."""
        if self.schema is None or self.witness is None or not self.witness.is_conclusive:
            return False
        local = _map_numeric_columns(self.schema, self.witness.storage_epsilon)
        return local == _map_numeric_columns(schema, storage_epsilon)

    def _align(self, schema: Schema) -> LabeledMoments:
        """Return the moments with the columns of `schema`, which has at least these levels."""
        assert self.schema is not None
        if isinstance(self.sums, MomentMatrix):
            return LabeledMoments(schema, expand_moments(self.sums, self.schema, schema))
        assert self.sums is not None
        aligned = LabeledMoments(schema, align_level_moments(self.sums, self.schema, schema))
        if (witness := self.witness) is None or schema == self.schema:
            return replace(aligned, witness=witness)
        if not aligned._can_expand:
            if not witness.is_conclusive:
                return aligned
            witness = replace(witness, values=witness.values[:0])
        variables = schema_merging.get_column_indices(self.schema, schema)[
            : self.schema.n_variables
        ]
        terms = replace(witness.terms, n_variables=schema.n_variables)
        return replace(aligned, witness=witness.expand_variables(terms, variables))

    def _add_aligned(self, other: LabeledMoments) -> LabeledMoments:
        assert self.schema is not None
        if not isinstance(self.sums, LevelMoments) or not isinstance(other.sums, LevelMoments):
            left, right = self.matrix, other.matrix
            assert left is not None
            assert right is not None
            return LabeledMoments(self.schema, left + right)
        total = LabeledMoments(self.schema, self.sums + other.sums)
        if not (self.witness or other.witness):
            return total
        epsilon = np.zeros(self.schema.n_variables)
        epsilon[make_layout(self.schema).numeric_indices] = np.maximum(
            self.sums.numeric.storage_epsilon, other.sums.numeric.storage_epsilon
        )
        for part in (self, other):
            if part._is_conclusive(self.schema, epsilon):
                return replace(total, witness=part.witness)
        if not self._can_expand:
            return total
        first, second = (
            None if m is None else m.get_witness(epsilon) for m in (self.matrix, other.matrix)
        )
        return replace(total, witness=first + second if first and second else first or second)


def _supports_level_moments(design: CodedDesign) -> bool:
    """Whether every coded block is a column of the schema, and LevelMoments suit the model."""
    rows, row_count = design.rows, design.dataset.n_rows
    if design.terms.degree > 1 or design.dataset.schema.has_categorical_interactions:
        return False
    if len(rows.codes) > _MAX_PAIRED_COLUMNS and is_expansion_cheaper(rows.coded_terms, row_count):
        return False
    return rows.layout == make_layout(design.dataset.schema)


def _map_numeric_columns(schema: Schema, values: Float64Array) -> dict[str, float]:
    """Return the entry of `values`, one per variable, for each numeric column by name."""
    names = [column.name for column in schema.columns or () if column.levels is None]
    return dict(zip(names, values[make_layout(schema).numeric_indices].tolist(), strict=True))


def expand_moments(matrix: MomentMatrix, subset: Schema, schema: Schema) -> MomentMatrix:
    """Return `matrix` with the columns of `schema`. Variables that `subset` lacks are zero."""
    if subset is schema:
        return matrix
    indices = schema_merging.get_column_indices(subset, schema)
    if indices == list(range(schema.n_variables + schema.n_targets)):
        return matrix
    variables = indices[: subset.n_variables]
    targets = np.subtract(indices[subset.n_variables :], schema.n_variables)
    old = matrix.transform
    terms = replace(old.terms, n_variables=schema.n_variables)
    terms.check_size()
    transform = ColumnTransform.make_identity(terms, schema.n_targets)
    transform.shift[indices], transform.exponent[indices] = old.shift, old.exponent
    size, rows = transform.design_column_count, terms.get_indices(old.terms, variables)
    products = to_double_double(np.zeros((size, size + schema.n_targets)))
    products[np.ix_(rows, np.append(rows, size + targets))] = matrix.products
    storage_epsilon = np.zeros(schema.n_variables)
    storage_epsilon[variables] = matrix.storage_epsilon
    return replace(
        matrix,
        transform=replace(transform, weight_exponent=old.weight_exponent),
        products=products,
        squares=matrix.squares[np.argsort(targets)],
        storage_epsilon=storage_epsilon,
        witness=matrix.witness and matrix.witness.expand_variables(terms, variables),
    )
