"""The results of `fit_groups` and `fit_rolling`."""

import datetime
import numbers
from collections.abc import Sized
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import narwhals.stable.v2 as nw

from gramfit.core.errors import InvalidValueError
from gramfit.core.options import check_choice, validate_integer
from gramfit.core.types import BoolArray, Float64Array
from gramfit.inputs.dataset import Dataset, make_nonfinite_error
from gramfit.inputs.frames import wrap_frame
from gramfit.inputs.frames.pandas import check_indexes
from gramfit.inputs.group_keys import find_key_indices, get_key_columns
from gramfit.inputs.libraries import is_instance
from gramfit.inputs.read import read_prediction_dataset
from gramfit.inputs.schema import Schema
from gramfit.inputs.timeline import Timeline
from gramfit.kernels import batched_protocol as codes
from gramfit.results.batched_prediction import predict_rows
from gramfit.results.formatting import format_table
from gramfit.solvers.batched.solver import BatchedProblem, BatchedSolution

_STATUS_TEXT = {
    codes.OK: "ok",
    codes.ABSENT_LEVEL: "absent level",
    codes.TOO_FEW_ROWS: "too few rows",
    codes.NOT_FINITE: "missing or non-finite value",
    codes.REDUNDANT: "redundant column",
    codes.OVERFLOW: "coefficient overflow",
}
_STATUSES = np.array([_STATUS_TEXT.get(code) for code in range(max(_STATUS_TEXT) + 1)], object)
# Other keys, such as tuples and periods, become text outside pandas.
_ARROW_TYPES = (str, bytes, numbers.Number, datetime.date, datetime.time, datetime.timedelta)
_END_ROWS = 5  # printed from each end
_MAX_PRINTED_COLUMNS = 6


class BatchedFits:
    """Arrays with one entry for each fit.

    With the status "absent level", only the unidentified coefficients are NaN. With any other
    status but "ok", all estimates are.

    Attributes:
        coef: (fits, len(names)), in the data's own units.
        intercept: Zero for a model without one.
        r2: About the mean of y if there is an intercept, and about zero otherwise.
        n_rows: The rows of each fit that were neither dropped nor of weight 0.
    """

    def __init__(
        self, solution: BatchedSolution, schema: Schema, problem: BatchedProblem, missing: str
    ) -> None:
        results, absent_levels = solution
        self.coef, self.intercept = results.coef, results.intercept
        self.r2, self.n_rows = results.r2, results.n_rows
        self.names, self.backend = schema.variables, problem.backend.name
        self._codes, self._has_intercept = results.status, problem.options.intercept
        self._errors = results.errors if problem.standard_errors else None
        self._solution, self._schema, self._missing = solution, schema, missing
        if absent_levels is not None:
            is_unidentified = absent_levels.unidentified
            self.coef = np.where(is_unidentified[:, :-1], np.nan, self.coef)
            self.intercept = np.where(is_unidentified[:, -1], np.nan, self.intercept)
            if self._errors is not None:
                self._errors[:, 1:][np.roll(is_unidentified, 1, axis=1)] = np.nan

    def __len__(self) -> int:
        return len(self._codes)

    @cached_property
    def status(self) -> NDArray[np.object_]:
        """For each fit "ok", or the reason why there is none."""
        return _STATUSES[self._codes]

    @property
    def ok(self) -> BoolArray:
        return np.asarray(self._codes == codes.OK)

    @property
    def std_error(self) -> Float64Array:
        """Classical standard errors: of the intercept, if there is one, and then of `coef`."""
        return self._get_errors("std_error")[:, 1 if self._has_intercept else 2 :]

    @property
    def t(self) -> Float64Array:
        """Each estimate divided by its standard error, in the order of `std_error`."""
        self._get_errors("t")
        estimates = np.column_stack([self.intercept] * self._has_intercept + [self.coef])
        with np.errstate(all="ignore"):
            return estimates / self.std_error

    @property
    def residual_sd(self) -> Float64Array:
        """sqrt(Σ w r² / degrees of freedom). NaN if no degree of freedom is left."""
        return self._get_errors("residual_sd")[:, 0]

    def _get_errors(self, name: str) -> Float64Array:
        if self._errors is None:
            raise AttributeError(f"{name} was not computed. Fit with standard_errors=True.")
        return self._errors

    def _read_new_rows(self, X: Any, unseen: str) -> Dataset:
        missing = "raise" if self._missing == "raise" else "drop"
        dataset = read_prediction_dataset(X, self._schema, missing, unseen)
        if missing == "raise":
            dataset.validate()
        return dataset

    def to_frame(self, library: Any = "pandas") -> Any:
        """Return a "pandas", "polars" or "pyarrow" table with one row for each fit.

        Where two columns have the same name, the later one gets a trailing "_".
        """
        check_choice("library", library, ("pandas", "polars", "pyarrow"))
        terms = ["intercept"] * self._has_intercept + list(self.names)
        keys = self._get_key_columns()
        named_columns = [*keys, *zip(self.names, self.coef.T, strict=True)]
        named_columns += [("intercept", self.intercept)] * self._has_intercept
        named_columns += [("r2", self.r2), ("n_rows", self.n_rows), ("status", self.status)]
        if self._errors is not None:
            named_columns.append(("residual_sd", self.residual_sd))
            named_columns += zip(
                (f"{term}_std_error" for term in terms), self.std_error.T, strict=True
            )
        columns: dict[str, Any] = {}
        for name, values in named_columns:
            while name in columns:
                name += "_"
            columns[name] = _to_frame_values(values, library)
        order = list(columns)
        if self._has_intercept:
            order.insert(len(keys), order.pop(len(keys) + len(self.names)))
        return nw.from_dict({name: columns[name] for name in order}, backend=library).to_native()

    def _get_key_columns(self) -> list[tuple[str, NDArray[Any]]]:
        return []

    def _format_fits(self, title: str, labels: list[tuple[str, Any]]) -> str:
        """Format the counts by status, then the first and the last fits."""
        counts = np.bincount(self._codes, minlength=len(_STATUSES))
        status_counts = ", ".join(
            f"{counts[c]:,} {text}" for c, text in _STATUS_TEXT.items() if counts[c]
        )
        rows = list(range(min(len(self), 2 * _END_ROWS)))
        if len(self) > len(rows):
            rows[_END_ROWS:] = range(len(self) - _END_ROWS, len(self))
        estimates = [
            *[("intercept", self.intercept)] * self._has_intercept,
            *zip(self.names[:_MAX_PRINTED_COLUMNS], self.coef.T, strict=False),
            ("R²", self.r2),
        ]
        columns = [[name, *(str(values[row]) for row in rows)] for name, values in labels]
        columns += [
            [name, *(f"{value:.6g}" for value in values[rows])] for name, values in estimates
        ]
        if len(self.names) > _MAX_PRINTED_COLUMNS:
            columns.insert(-1, ["…"] * (1 + len(rows)))
        columns.append(["rows", *(f"{count:,}" for count in self.n_rows[rows])])
        columns.append(["status", *_STATUSES[self._codes[rows]]])
        table = list(zip(*columns, strict=True))
        lines = format_table(table, left_columns=[len(columns) - 1], indent="  ")
        if len(self) > len(rows):
            lines.insert(1 + _END_ROWS, "  …")
        return "\n".join([f"{title} (backend {self.backend}): {status_counts}", *lines])


class GroupFits(BatchedFits):
    """The result of `gramfit.fit_groups`. Fit i is that of `keys[i]`, and the keys are sorted."""

    def __init__(
        self,
        solution: BatchedSolution,
        schema: Schema,
        problem: BatchedProblem,
        missing: str,
        keys: NDArray[Any],
        time_zones: dict[str, str | None],
    ) -> None:
        super().__init__(solution, schema, problem, missing)
        self.keys, self._key_names, self._time_zones = keys, tuple(time_zones), time_zones

    def predict(self, X: Any, groups: Any = None, *, unseen: str = "raise") -> Float64Array:
        """Return the prediction for each row of X, from the fit of its key.

        It is NaN if that fit failed or lacks a level of the row, or if a value is not finite.

        Args:
            X: The columns of the fits, as for `Fit.predict`.
            groups: The key of each row, as for `fit_groups`. The default is the key columns of
                the fits, by their names in the frame X.
            unseen: For a key without a fit, or a level that no fit knows: "raise" or "nan".

        Raises:
            ValueError: If a column is absent, or a key or a level is unknown. After a fit with
                missing="raise", also if a value is not finite.
        """
        check_choice("unseen", unseen, ("raise", "nan"))
        dataset = self._read_new_rows(X, unseen)
        columns = self._read_key_columns(X, groups, dataset.n_rows)
        indices, is_missing = find_key_indices(self.keys, columns)
        if len(indices) != dataset.n_rows:
            raise ValueError(f"X has {dataset.n_rows} rows, but groups has {len(indices)}.")
        if self._missing == "raise" and is_missing.any():
            raise make_nonfinite_error("groups", np.nan, int(is_missing.argmax()))
        if unseen == "raise" and (is_unseen := (indices < 0) & ~is_missing).any():
            remedy = 'Pass unseen="nan" to get NaN for such rows.'
            row = int(is_unseen.argmax())
            raise InvalidValueError("groups has a key without a fit", remedy, "groups", row)
        return predict_rows(self._solution, dataset, indices)

    def _read_key_columns(self, X: Any, groups: Any, n_rows: int) -> dict[str, Any]:
        """Return the values of each key column, in the order of the fields of `keys`."""
        frame, names = wrap_frame(X), self._key_names
        if groups is None and frame is None:
            raise TypeError("groups is missing. Pass the key of each row.")
        columns = {name: name for name in names} if groups is None else get_key_columns(groups, X)
        if len(columns) != len(names):
            raise ValueError(
                f"groups has {len(columns)} key columns, but the fits have {len(names)}."
            )
        if set(columns) == set(names):
            columns = {name: columns[name] for name in names}
        check_indexes({"X": X} | {f"groups[{name!r}]": values for name, values in columns.items()})
        for name, values in columns.items():
            if frame is not None and isinstance(values, str | numbers.Integral):
                frame.require([str(values)], "for groups")
                columns[name] = values = frame.get_native(str(values))
            if isinstance(values, Sized) and not isinstance(values, str) and len(values) != n_rows:
                raise ValueError(f"X has {n_rows} rows, but groups has {len(values)}.")
        return columns

    def to_frame(self, library: str = "pandas") -> Any:
        """One row for each group, with its key first, in the time zone that the key had."""
        frame = super().to_frame(library)
        if not any(self._time_zones.values()):
            return frame
        frame = nw.from_native(frame)
        for name, zone in self._time_zones.items():
            if zone:
                times = frame.get_column(name).dt.replace_time_zone("UTC")
                frame = frame.with_columns(times.dt.convert_time_zone(zone))
        return frame.to_native()

    def _get_key_columns(self) -> list[tuple[str, NDArray[Any]]]:
        if len(self._key_names) == 1:
            return [(self._key_names[0], self.keys)]
        return [(name, self.keys[name]) for name in self._key_names]

    def __repr__(self) -> str:
        title = f"Fits of {len(self):,} group{'s' * (len(self) != 1)}"
        keys = [
            (name + " (UTC)" * bool(self._time_zones[name]), v)
            for name, v in self._get_key_columns()
        ]
        return self._format_fits(title, keys)


class RollingFits(BatchedFits):
    """The result of `gramfit.fit_rolling`. Fit i is that of the window that ends with row i."""

    def __init__(
        self,
        solution: BatchedSolution,
        schema: Schema,
        problem: BatchedProblem,
        missing: str,
        window: Any,
        halflife: Any,
        timeline: Timeline,
        index: Any,
    ) -> None:
        super().__init__(solution, schema, problem, missing)
        self.window, self.halflife = window, halflife
        self._timeline, self._index = timeline, index

    def predict(self, X: Any, lag: int = 1) -> Float64Array:
        """Return the prediction for each row of X, from an earlier fit of its own group.

        It is NaN if there is no such fit, if that fit failed or lacks a level of the row, or if a
        value is not finite.

        Args:
            X: The rows of the fits in the same order, or other values for these rows.
            lag: How many rows earlier the window ends, or with `time` how many distinct times.
                From 1, the window holds no row of the same time. 0 gives the fitted values.

        Raises:
            ValueError: If a column is absent, or X has another row count or pandas index.
        """
        lag = validate_integer("lag", lag, 0)
        dataset = self._read_new_rows(X, "nan")
        if dataset.n_rows != len(self):
            raise ValueError(
                f"X has {dataset.n_rows:,} rows, but there are {len(self):,} fits. Pass one row "
                "for each. To forecast new rows, append them with NaN for y before the fit."
            )
        is_indexed = self._index is not None and is_instance(X, "pandas", "DataFrame", "Series")
        if is_indexed and not X.index.equals(self._index):
            raise ValueError(
                "X has another index than the rows of the fits, so its rows may be in another "
                "order. Reindex it like those rows."
            )
        return predict_rows(self._solution, dataset, self._timeline.find_lagged_rows(lag))

    def to_frame(self, library: str = "pandas") -> Any:
        """As for groups. A pandas frame gets the index of a pandas X."""
        frame = super().to_frame(library)
        if library == "pandas" and self._index is not None:
            frame.index = self._index
        return frame

    def __repr__(self) -> str:
        unit = " rows" * (self._timeline.times is None)
        title = f"Fits of {len(self):,} expanding windows"
        if self.window is not None:
            title = f"Fits of {len(self):,} windows of {_format_span(self.window)}{unit}"
        if (group_count := len(self._timeline.group_count)) > 1:
            title += f" in {group_count:,} groups"
        if self.halflife is not None:
            title += f", half-life {_format_span(self.halflife)}{unit}"
        return self._format_fits(title, [("row", range(len(self)))])


def _format_span(span: Any) -> str:
    if isinstance(span, int | float):
        return f"{span:,}".removesuffix(".0")
    return str(span)


def _to_frame_values(values: NDArray[Any], library: str) -> Any:
    """Return a copy of `values` in a type that `library` supports."""
    if values.dtype.kind in "OT":
        items = values.tolist()
        is_known = all(issubclass(kind, _ARROW_TYPES) for kind in set(map(type, items)))
        return items if is_known or library == "pandas" else list(map(str, items))
    if values.dtype.kind in "mM":
        # Frames support days, and polars supports no other unit coarser than milliseconds.
        unit = np.datetime_data(values.dtype)[0]
        if unit not in ("ms", "us", "ns"):
            is_date = values.dtype.kind == "M" and unit in ("Y", "M", "W", "D")
            return values.astype(f"{values.dtype.kind}8[{'D' if is_date else 'ms'}]")
    return values.copy()
