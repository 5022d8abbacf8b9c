"""A fitted model."""

import math
import os
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from gramfit.core.options import FitOptions, check_choice
from gramfit.core.solution import History, Solution
from gramfit.core.types import Float64Array
from gramfit.inputs.lazy import is_lazy_collection
from gramfit.inputs.schema import Schema
from gramfit.kernels import Backend, select_backend
from gramfit.results.analysis import AnalysisMixin, require_inference
from gramfit.results.etable import ETableMixin
from gramfit.results.huber import HuberMixin
lazy from gramfit.core.blas_threads import limit_blas_threads
lazy from gramfit.design.selection import make_design
lazy from gramfit.inference.intervals import (
    check_interval_kind,
    compute_half_widths,
    read_new_weights,
    validate_level,
)
lazy from gramfit.inference.protocol import Inference, InferenceError, RobustCovariance
lazy from gramfit.inference.selection import compute_condition, finalize_r2, select_inference
lazy from gramfit.inputs.categorical import UNSEEN_CHOICES
lazy from gramfit.inputs.dataset import Dataset
lazy from gramfit.inputs.encoder import Encoder
lazy from gramfit.inputs.read import read_prediction_dataset
lazy from gramfit.results.effects import predict_effects, tabulate_effects
lazy from gramfit.results.formatting import (
    escape_text,
    format_r2_label,
    format_row_count,
    format_table,
)
lazy from gramfit.results.lazy_prediction import predict_lazily
lazy from gramfit.results.row_prediction import RowPredictor
lazy from gramfit.results.serialization import save_fit
lazy from gramfit.results.serialization.section import FitParts
lazy from gramfit.results.statistics import make_summary
lazy from gramfit.results.summary import Summary

_MAX_PRINTED_TERMS = 20
_MAX_PRINTED_TARGETS = 5


class Fit(AnalysisMixin, HuberMixin, ETableMixin):
    """The result of `gramfit.fit`. It holds no training rows.

    With a 2-D y, `coef` is (targets, terms), and `intercept`, `cost`, `r2` and `residual_sd` have
    one entry for each target.

    Attributes:
        backend: The name of the backend that computed the fit.
    """

    def __init__(
        self,
        theta: Float64Array,
        unpack_solution: Callable[[], Solution],
        options: FitOptions,
        schema: Schema,
        backend: str,
        robust_covariance: RobustCovariance | None = None,
    ) -> None:
        # Unpacking a compiled solution takes longer than a small fit, so it is deferred.
        self._theta = theta
        self._unpack_solution = unpack_solution
        self.options = options
        self.schema = schema
        self.backend = backend
        self.robust_covariance = robust_covariance

    @classmethod
    def from_solution(
        cls,
        solution: Solution,
        options: FitOptions,
        schema: Schema,
        backend: str,
        robust_covariance: RobustCovariance | None = None,
    ) -> Fit:
        return cls(solution.theta, lambda: solution, options, schema, backend, robust_covariance)

    def __reduce__(self) -> tuple[Any, ...]:
        parts = self.solution, self.options, self.schema, self.backend, self.robust_covariance
        return Fit.from_solution, parts

    @cached_property
    def solution(self) -> Solution:
        return self._unpack_solution().finalize(self.options)

    @cached_property
    def reported_solution(self) -> Solution:
        """`solution` with its final R². Without an intercept that takes a factorization."""
        if self.solution.has_constant:
            return self.solution
        return finalize_r2(self.solution, self.options, self.loaded_backend)

    @property
    def coef(self) -> Float64Array:
        """One coefficient for each of `names`, in the data's own units."""
        return (self._theta[1:, 0] if self.schema.single_target else self._theta[1:].T).copy()

    @property
    def intercept(self) -> Any:
        """The constant term, or 0 with intercept=False."""
        return self._select_targets(self._theta[0])

    @property
    def theta(self) -> Float64Array:
        """The intercept, if there is one, and then `coef`: what `gramfit.cost` takes."""
        theta = self._theta if self.options.intercept else self._theta[1:]
        return (theta[:, 0] if self.schema.single_target else theta.T).copy()

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The names of the terms, without the intercept."""
        return self.solution.transform.terms.get_names(self.schema.variables)

    @property
    def n_rows(self) -> int:
        """The rows that were used: those with a positive weight and no missing value."""
        return self.solution.n_rows

    @property
    def n_dropped(self) -> int:
        """The number of rows that were left out for missing values."""
        return self.solution.dropped_row_count

    @property
    def cost(self) -> Any:
        """J = (Σ w r² + ridge·‖coef‖²) / (2 Σ w), or the mean Huber loss."""
        return self._select_targets(self.solution.metrics.cost)

    @property
    def r2(self) -> Any:
        """1 - Σ w r² / Σ w (y - c)², or 1 if that total is 0. See `is_r2_centered` for c."""
        return self._select_targets(self.reported_solution.r2)

    @property
    def within_r2(self) -> Any:
        """The R² of the terms once the absorbed effects are subtracted. NaN if there are none."""
        r2 = self.solution.metrics.r2
        return self._select_targets(r2 if self.solution.effects else np.full(len(r2), np.nan))

    @cached_property
    def fixed_effects(self) -> dict[str, dict[Any, Any]]:
        """{effect: {level: value}} for the absorbed effects. The first effect carries the level."""
        effects = self.solution.effects
        return {} if effects is None else tabulate_effects(effects, self.schema.single_target)

    @property
    def is_r2_centered(self) -> bool:
        """Whether the columns span a constant, so that R² compares with the mean of y, not 0."""
        return self.reported_solution.has_constant

    @property
    def residual_sd(self) -> Any:
        """sqrt(Σ w r² / degrees of freedom). NaN if no degree of freedom is left."""
        residual_df = self.solution.residual_df
        divisor = math.sqrt(residual_df) if residual_df > 0 else math.nan
        return self._select_targets(self.solution.metrics.residual_norm / divisor)

    @property
    def rank(self) -> int | None:
        """The number of independent terms, intercept aside. None if the solver could not tell."""
        return self.solution.rank

    @property
    def redundant(self) -> tuple[str, ...]:
        """The names of the terms that are combinations of earlier ones."""
        return tuple(self.names[term] for term in self.solution.redundant)

    @cached_property
    def condition(self) -> float:
        """The condition number of the centered, scaled terms. NaN after a matrix-free solve."""
        return compute_condition(self.solution, self.options, self.loaded_backend)

    @property
    def solver(self) -> str:
        """The solver that ran: "normal", "gd" or "cg"."""
        return self.solution.solver

    @property
    def converged(self) -> bool:
        """Whether an iterative solver reached the minimum. True for a direct solver."""
        return self.solution.converged

    @property
    def iterations(self) -> int:
        """The number of steps of an iterative solver, or 0."""
        return self.solution.iterations

    @property
    def learning_rate(self) -> float | None:
        """The α with which gradient descent ran, also if it was "auto". None for other solvers."""
        return self.solution.learning_rate

    @property
    def history(self) -> History | None:
        """The cost and theta along the steps of an iterative solver, or None."""
        return self.solution.history

    @cached_property
    def loaded_backend(self) -> Backend:
        """The backend of the fit, or the default where a loaded fit names one that is missing."""
        try:
            return select_backend(self.backend)
        except ImportError:
            return select_backend()

    @cached_property
    def _predictor(self) -> Any:
        """None where an array does not hold the terms: with a formula, or absorbed effects."""
        solvers = (
            None if self.schema.formula or self.solution.effects else self.loaded_backend.solvers
        )
        return solvers and solvers.Predictor(
            self.solution.transform, self.solution.transformed_coefficients
        )

    @cached_property
    def _row_predictor(self) -> RowPredictor:
        return RowPredictor(self.solution, self.schema, self.loaded_backend)

    def predict(
        self, X: Any, *, absorb: Any = None, missing: str | None = None, unseen: str = "raise"
    ) -> Any:
        """Return the prediction for each row of X.

        Args:
            X: The columns of the fit: by name in a data frame, a dict of columns, a dict of single
                values or a list of such dicts, and by position otherwise. For a fit of one column
                it may be a scalar.
            absorb: The labels of the absorbed effects, where X has no such columns: an array for
                each effect in the order of the fit, or {name: labels}.
            unseen: For a level that the fit does not know: "raise", "nan" for NaN in its rows, or
                "baseline" for the column's first level. An absorbed effect has no baseline.
            missing: "raise", or "drop" for NaN in rows with a missing value. The default is the
                setting of the fit.

        Returns:
            An array of shape (rows,), or (rows, targets) after a 2-D y. It is lazy for Dask input.

        Raises:
            ValueError: If a column is absent, a level is unknown or a value is not finite.
        """
        if type(unseen) is not str or unseen != "raise":
            check_choice("unseen", unseen, UNSEEN_CHOICES)
        options = self.options.with_missing(missing)
        if absorb is None and (values := self._predict_plain_rows(X)) is not None:
            return values
        effects = self.solution.effects
        if absorb is not None and (effects is None or is_lazy_collection(X)):
            raise ValueError(
                "absorb= does not apply: the fit has no absorbed effects, or X is a Dask "
                "collection, which must be a DataFrame with their columns."
            )
        if type(X) is not np.ndarray and is_lazy_collection(X):
            make_predictor = partial(self._make_task_predictor, unseen)
            return predict_lazily(X, self.schema, options, make_predictor)
        dataset = self._read_new_rows(X, options.missing, unseen)
        values = self._predict_terms(dataset)
        if effects is not None:
            values += predict_effects(effects, X, absorb, len(values), options.missing, unseen)
        return values[:, 0] if self.schema.single_target else values

    def _predict_plain_rows(self, X: Any) -> Float64Array | None:
        """Predict a few rows in microseconds. None if X needs conversion or has a special value."""
        if type(X) is not np.ndarray:
            return self._row_predictor.predict(X)
        if self._predictor is None:
            return None
        values = self._predictor.predict_array(X, self.schema.single_target, self.options.threads)
        return None if values is None else values.T

    def _read_new_rows(self, X: Any, missing: str, unseen: str) -> Dataset:
        encoder = Encoder.create(self.loaded_backend, self.options.threads)
        return read_prediction_dataset(X, self.schema, missing, unseen, encoder)

    def _make_task_predictor(
        self, unseen: str, options: FitOptions
    ) -> Callable[[Any], Float64Array]:
        """Return `predict` of a copy without the square matrices, which is cheap to pickle."""
        solution = replace(
            self.solution,
            moments=None,
            factor=None,
            elimination=None,
            null_vectors=None,
            history=None,
        )
        fit = Fit.from_solution(solution, options, self.schema, self.backend)
        return partial(fit.predict, unseen=unseen)

    def predict_dataset(self, dataset: Dataset) -> Float64Array:
        if self.solution.effects is not None:
            raise ValueError("This does not apply to a fit with absorbed effects. Use fit.predict.")
        return self._predict_terms(dataset)

    def _predict_terms(self, dataset: Dataset) -> Float64Array:
        terms = self.solution.transform.terms
        design = make_design(dataset, terms, self.loaded_backend, self.options.threads)
        return design.compute_predictions(self.solution)

    def interval(
        self,
        X: Any,
        level: float = 0.95,
        kind: str = "prediction",
        *,
        weights: Any = None,
        unseen: str = "raise",
    ) -> tuple[Float64Array, Float64Array]:
        """Return the limits of an interval for each row of X, under the fit's covariance.

        Args:
            X: New rows, as for `predict`.
            level: The coverage, between 0 and 1.
            kind: "prediction" for a new observation, or "confidence" for its mean.
            weights: For a prediction interval: one number, one for each row, or a column name.
                The default is the weight column of the fit, or 1 if the fit is unweighted.
            unseen: As for `predict`.

        Returns:
            The lower and the upper limits, in the shape of `predict(X)`. They are NaN for a row
            whose mean the training rows do not identify.

        Raises:
            ValueError: If the fit has no standard errors, or if it is weighted and a prediction
                interval has no weights.
        """
        level = validate_level(level)
        check_interval_kind(self.options, kind)
        if self.solution.effects is not None:
            raise InferenceError(
                "This fit has no intervals: they need the covariance of the absorbed effects. "
                "Make the effects categorical columns of X."
            )
        with limit_blas_threads(self.options.threads):
            inference = require_inference(self, "intervals")
            dataset = self._read_new_rows(X, self.options.missing, unseen)
            if kind == "prediction":
                weights = read_new_weights(inference, X, dataset, weights)
            center = self.predict_dataset(dataset)
            half_widths = compute_half_widths(
                inference,
                dataset,
                level,
                self.residual_sd,
                weights if kind == "prediction" else None,
            )
        target = 0 if self.schema.single_target else slice(None)
        return (center - half_widths)[:, target], (center + half_widths)[:, target]

    def summary(self, level: float = 0.95) -> Summary:
        """Return the coefficient table and the statistics of the fit, without reading any rows.

        Args:
            level: The coverage of the confidence limits.

        Raises:
            ValueError: If `level` is not between 0 and 1.
        """
        with limit_blas_threads(self.options.threads):
            parts = self.reported_solution, self.options, self.schema, self.robust_covariance
            return make_summary(*parts, self.make_inference, self.condition, level)

    def make_inference(self) -> Inference:
        """Return the sampling distribution of the coefficients, or raise InferenceError."""
        solution, backend = self.reported_solution, self.loaded_backend
        return select_inference(solution, self.options, backend, self.robust_covariance)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fit as JSON, atomically. `gramfit.load` reads it.

        Args:
            path: The file to create or replace.

        Raises:
            OSError: If the file cannot be written. An existing file is then unchanged.
        """
        parts = self.options, self.schema, self.backend, self.robust_covariance
        save_fit(FitParts(self.reported_solution, *parts), path)

    def _select_targets(self, values: Float64Array) -> Any:
        return float(values[0]) if self.schema.single_target else values.copy()

    def __repr__(self) -> str:
        rows = [
            *[("intercept", self._theta[0])] * self.options.intercept,
            *zip(self.names[:_MAX_PRINTED_TERMS], self._theta[1:], strict=False),
            (format_r2_label(self.is_r2_centered), np.atleast_1d(self.r2)),
            ("residual sd", np.atleast_1d(self.residual_sd)),
        ]
        table = [
            [name, *(f"{value:13.7g}" for value in values[:_MAX_PRINTED_TARGETS])]
            for name, values in rows
        ]
        lines = format_table(table, indent="  ")
        if len(self.names) > _MAX_PRINTED_TERMS:
            lines.insert(-2, f"  … and {len(self.names) - _MAX_PRINTED_TERMS:,} more terms")
        if self.schema.n_targets > _MAX_PRINTED_TARGETS:
            lines.append(
                f"  (the first {_MAX_PRINTED_TARGETS} of {self.schema.n_targets:,} targets)"
            )
        row_count = format_row_count(self.n_rows, self.n_dropped)
        state = "" if self.converged else ", not converged"
        title = f"Fit of {row_count} (solver {self.solver}, backend {self.backend}{state})"
        return "\n".join([escape_text(title), *lines])
