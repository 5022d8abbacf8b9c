"""The variables along which the fit of a formula is drawn, as one of its inputs varies."""

from typing import Any

import numpy as np

from gramfit.core.types import Float64Array, Int64Array
from gramfit.inputs.dataset import Dataset
from gramfit.inputs.formula.cells import encode_cells
from gramfit.inputs.formula.evaluation import read_values
from gramfit.inputs.formula.regressors import wrap_formula_input
from gramfit.inputs.frames import wrap_frame
from gramfit.inputs.frames.protocol import ColumnKind, Series
from gramfit.inputs.labels import encode_series
from gramfit.inputs.numeric import read_numeric_columns
from gramfit.inputs.read import read_prediction_dataset


class FormulaInputs:
    """The columns of the frame X that the formula of `dataset` reads, in its active rows.

    Attributes:
        numeric_names: Those that hold numbers and are in no categorical factor.
    """

    def __init__(self, X: Any, dataset: Dataset) -> None:
        formula = dataset.schema.formula
        assert formula is not None
        self._dataset, self._formula = dataset, formula
        frame = wrap_formula_input(X, wrap_frame(X), formula)
        self._series = {name: frame.get_series(name) for name in formula.input_names}
        mask = dataset.active_mask
        self._rows = np.arange(dataset.n_rows) if mask is None else np.flatnonzero(mask)
        categorical = {
            name
            for factor, column in zip(formula.factors, dataset.schema.factors, strict=False)
            for name in factor.expression.column_names
            if column.levels is not None
        }
        self.numeric_names = [
            name
            for name, series in self._series.items()
            if series.kind is ColumnKind.NUMBER and name not in categorical
        ]

    def read_column(self, name: str) -> Float64Array:
        """Return the values of one of `numeric_names`."""
        [block] = read_numeric_columns([(name, self._series[name])], "X")
        return read_values(block, 0, slice(None))[self._rows].astype(np.float64)

    def fill_grid(self, grid: Float64Array, name: str, values: Float64Array) -> None:
        """Set the variables of the terms with the input `name`, or with one that interacts with it.

        `grid` has a row for each of the `values` of that input, and a column for each variable.
        """
        schema, formula = self._dataset.schema, self._formula
        inputs = [
            {n for index in term.factors for n in formula.factors[index].expression.column_names}
            for term in formula.terms
        ]
        related = set[str]().union(*(names for names in inputs if name in names))
        variables = np.hstack(self._make_rows(name, values).read_block(slice(None)).x)
        for term, names in zip(schema.model_terms, inputs, strict=True):
            if names & related:
                grid[:, term.variables] = variables[:, term.variables]

    def _make_rows(self, name: str, values: Float64Array) -> Dataset:
        """Return rows with `values` in the column `name`.

        Other numbers are at their means, and the rest have their most frequent combination.
        """
        weights = self._dataset.weights
        row_weights = None if weights is None else read_values(weights, 0, slice(None))[self._rows]
        columns: dict[str, Any] = {
            other: np.full(len(values), np.average(self.read_column(other), None, row_weights))
            for other in self.numeric_names
        }
        if labeled := {n: series for n, series in self._series.items() if n not in columns}:
            labels = [encode_series(series, name) for name, series in labeled.items()]
            cells = encode_cells(labels, self._dataset.active_mask)
            counts = np.bincount(cells.codes[self._rows])[cells.used_codes]
            rows = np.full(len(values), cells.first_rows[counts.argmax()])
            columns |= {other: _take_rows(series, rows) for other, series in labeled.items()}
        return read_prediction_dataset(columns | {name: values}, self._dataset.schema)


def _take_rows(series: Series, rows: Int64Array) -> Any:
    """Return the values of `rows`, which are not null."""
    return series.to_numpy()[np.cumsum(~series.compute_null_mask())[rows] - 1]
