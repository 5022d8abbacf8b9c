"""`gramfit.fit` for a plain frame and one target, with the least fixed cost."""

from typing import Any

from gramfit.core.options import FitOptions
from gramfit.inputs.encoder import Encoder
from gramfit.inputs.plain_table import read_plain_table
from gramfit.kernels import Backend
from gramfit.results.fit import Fit
from gramfit.solvers.shapes import is_tall_or_narrow
lazy from gramfit.pipeline import fit_source
lazy from gramfit.results.redundancy import report_redundancy
lazy from gramfit.sources.memory import MemorySource

# Beyond these, the solvers in Python choose between elimination, sums by level and dense dummies.
_MAX_CODED_VARIABLE_COUNT = 256
_MAX_CATEGORICAL_COUNT = 16


def fit_table(X: Any, y: Any, weights: Any, options: FitOptions, backend: Backend) -> Fit | None:
    """Return the fit under `options` that allow the table shortcut, or None if X needs more."""
    table = read_plain_table(X, y, weights, options, Encoder(backend.columns, options.threads))
    if table is None or backend.solvers is None:
        return None
    schema, result = table.schema, None
    if is_tall_or_narrow(len(table.y), options.get_terms(schema.n_variables).count) and (
        not table.categorical_count
        or (
            table.categorical_count <= _MAX_CATEGORICAL_COUNT
            and schema.n_variables <= _MAX_CODED_VARIABLE_COUNT
        )
    ):
        result = backend.solvers.fit_columns(table.x, table.y, table.weights, options)
    if result is None:
        if not table.categorical_count:  # reading it again costs little, and finds its empty rows
            return None
        return fit_source(MemorySource(table.to_dataset(), options.threads), options, backend)
    theta, has_redundant, unpack_solution = result
    fit = Fit(theta, unpack_solution, options, schema, backend.name)
    if has_redundant:
        report_redundancy(fit.solution, options, schema)
    return fit
