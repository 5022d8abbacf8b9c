"""What all the estimators share: validation, fitting through the pipeline, and prediction."""

import numbers
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils import validation

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.double_double import to_double_double, to_float64
from gramfit.core.options import FitOptions
from gramfit.core.solution import FitMetrics, Solution
from gramfit.core.types import BoolArray, Float64Array, Precision
from gramfit.design.accumulation import select_witness_rows
from gramfit.inputs.dataset import Dataset
from gramfit.inputs.frames import wrap_frame
from gramfit.inputs.read import read_dataset
from gramfit.inputs.roles import ColumnRoles
from gramfit.inputs.schema import FrameColumn, Schema
from gramfit.kernels import Backend, select_backend
from gramfit.pipeline import fit_problem
from gramfit.results.fit import Fit
from gramfit.sklearn.array_api import (
    check_same_namespace,
    is_foreign_array,
    move_to_namespace,
    move_to_numpy,
)
from gramfit.solvers.problem import MemoryProblem, Problem
from gramfit.solvers.shapes import is_tall_or_narrow

GRAMFIT_PARAMETERS = dict.fromkeys(("degree", "backend"), "no_validation")


class EstimatorAdapter:
    """A mixin that precedes the scikit-learn class of the same name, which supplies the rest."""

    fit_intercept: bool
    positive: bool
    degree: int
    backend: str
    _validate_params: Any
    coef_: Any
    _flattens_one_target: ClassVar[bool] = True  # whether y of one column gives a 1-D `coef_`

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model, discarding any earlier rows.

        Args:
            X: A dense or sparse matrix, or a frame of numbers, of shape (samples, features).
            y: The targets, of shape (samples,) or (samples, targets).
            sample_weight: One weight of at least 0 for each row, or one number.

        Returns:
            This estimator.

        Raises:
            ValueError: For NaN, infinity or shapes that differ. The estimator is then unchanged.
        """
        options, backend = self._make_options(), select_backend(self.backend)
        with self._read_training_rows(X, y, sample_weight, reset=True) as dataset:
            ridges = self._get_ridges(dataset.schema.n_targets)
            problem = MemoryProblem(dataset, options, backend, needs_moments=False)
            if np.ptp(ridges) and options.solver in ("auto", "normal") and (
                options.degree > 1 or is_tall_or_narrow(dataset.n_rows, problem.terms.count)
            ):  # fmt: skip
                problem.get_moments(Precision.DOUBLE_DOUBLE)  # one pass serves every ridge
            return self._fit_problem(problem, ridges)

    def predict(self, X: Any) -> Any:
        """Return one value for each row of X, or one row of values with several targets."""
        if "coef_" not in self.__dict__:
            validation.check_is_fitted(self, "coef_")
        values = self._validate_variables(move_to_numpy(X), reset=False)
        try:
            predictions: Float64Array = self._get_predictor().predict(values)
        except ValueError:
            self._raise_if_nonfinite(values)
            raise
        predictions = predictions[:, 0] if np.ndim(move_to_numpy(self.coef_)) == 1 else predictions
        if not (self._keeps_namespace(X) or is_foreign_array(self.coef_)):
            return predictions
        check_same_namespace(X, self, attribute="coef_", method="predict")
        return move_to_namespace(predictions, X)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()  # type: ignore[misc]
        tags.input_tags.sparse = True
        return tags

    def _store_parameters(self, arguments: dict[str, Any]) -> None:
        """Set an attribute for each of `arguments`, the `locals()` of a constructor."""
        self.__dict__.update({name: value for name, value in arguments.items() if name != "self"})

    def _keeps_namespace(self, X: Any) -> bool:
        """Whether results belong in the foreign array namespace of X, as in scikit-learn."""
        return is_foreign_array(X) and self.__sklearn_tags__().array_api_support

    def _make_options(self) -> FitOptions:
        self._validate_params()
        return FitOptions(
            intercept=self.fit_intercept,
            degree=self.degree,
            positive=self.positive,
            solver=self._get_solver(),
            threads=self._get_threads(),
        )

    def _get_solver(self) -> Any:
        return "auto"

    def _get_threads(self) -> int | None:
        return None

    def _get_ridges(self, n_targets: int) -> Float64Array:
        return np.zeros(n_targets)

    @contextmanager
    def _read_training_rows(self, X: Any, y: Any, weights: Any, reset: bool) -> Iterator[Dataset]:
        """Yield the validated rows. On any error, restore the estimator's attributes.

        After the fit, the fitted arrays move to the array namespace of X.
        """
        attributes, values, original = self.__dict__.copy(), None, X
        try:
            X, y, weights = map(move_to_numpy, (X, y, weights))
            if y is None:
                validation.validate_data(self, X, y)  # raises scikit-learn's message
            values = self._validate_variables(X, reset)
            if not (_is_float_array(y, 1) and np.isfinite(y).all()):
                y = validation.check_array(
                    _fill_masked(y), ensure_2d=False, input_name="y", estimator=self
                )
            if len(y) != values.shape[0]:
                validation.check_consistent_length(values, y)  # raises scikit-learn's message
            if isinstance(weights, numbers.Real):
                weights = np.full(len(y), float(weights))
            elif weights is not None:
                weights = np.asarray(_fill_masked(weights), np.float64)
                validation.assert_all_finite(weights, input_name="sample_weight")
            schema = Schema(values.shape[1], 1 if y.ndim == 1 else y.shape[1], y.ndim == 1)
            yield read_dataset(values, ColumnRoles(y, weights), schema=schema)
            if self._keeps_namespace(original):
                for name, value in self.__dict__.items():
                    is_array = isinstance(value, np.ndarray | np.generic)
                    if name.endswith("_") and is_array and value.dtype.kind in "fi":
                        self.__dict__[name] = move_to_namespace(np.asarray(value), original)
        except BaseException as error:
            self.__dict__.clear()
            self.__dict__.update(attributes)
            if isinstance(error, ValueError) and values is not None:
                self._raise_if_nonfinite(values)
            raise

    def _validate_variables(self, X: Any, reset: bool) -> Any:
        """Apply scikit-learn's validation, without its copy of frames and its scan for NaN."""
        if _is_float_array(X, 2) and "feature_names_in_" not in self.__dict__:
            if reset:
                self.n_features_in_ = X.shape[1]
            if X.shape[1] == self.__dict__.get("n_features_in_"):
                return X
        if _is_numeric_frame(X):
            return validation.validate_data(self, X, reset=reset, skip_check_array=True)
        return validation.validate_data(
            self,
            _fill_masked(X),
            reset=reset,
            accept_sparse=["csr", "csc"],
            dtype=[np.float64, np.float32, np.int64] if hasattr(X, "columns") else "numeric",
            ensure_all_finite=False,
        )

    def _raise_if_nonfinite(self, X: Any) -> None:
        """Raise scikit-learn's error if X has NaN or infinity. Only a failed call scans X."""
        validation.check_array(X, ["csr", "csc"], input_name="X", estimator=self)

    def _fit_problem(self, problem: Problem, ridges: Float64Array) -> Self:
        """Fit `problem` with one of `ridges` for each target, and set the fitted attributes."""
        if (names := self.__dict__.get("feature_names_in_")) is not None:
            problem.schema = replace(problem.schema, columns=tuple(map(FrameColumn, names)))
        candidates = (replace(problem.options, ridge=ridge) for ridge in np.unique(ridges).tolist())
        fits = (fit_problem(problem.with_options(c), reports_redundancy=False) for c in candidates)
        first = next(fits)
        solution = first.solution
        for fit in fits:
            solution = _replace_targets(solution, fit.solution, ridges == fit.options.ridge)
        self.result_ = first if solution is first.solution else None
        if moments := solution.moments:  # partial_fit verifies relations on the earlier rows too
            witness = None
            if not isinstance(problem, MemoryProblem):
                witness = problem.get_moments(Precision.DOUBLE_DOUBLE).witness
            elif solution.redundant and moments.needs_witness:
                witness = select_witness_rows(problem.dataset, problem.terms)
            if witness:
                solution = replace(solution, moments=replace(moments, witness=witness))
        self._predictor: Fit = _make_predictor(solution, problem.options, problem.backend)
        self._schema: Schema = problem.schema
        theta = solution.theta[:, 0] if problem.schema.single_target else solution.theta
        self.coef_ = theta[1:].T.copy()
        self.intercept_ = theta[0].copy() if problem.options.intercept else 0.0
        self.rank_ = solution.rank
        if self._flattens_one_target and len(ridges) == 1:
            self.coef_ = self.coef_.ravel()
        return self

    def _get_predictor(self) -> Fit:
        """Return the fitted model, or a new one if `coef_` or `intercept_` has been assigned."""
        coef = np.atleast_2d(move_to_numpy(self.coef_))
        theta = np.empty((1 + coef.shape[1], len(coef)))
        theta[0], theta[1:] = move_to_numpy(self.intercept_), coef.T
        if (
            "_predictor" in self.__dict__
            and theta.tobytes() == self._predictor.solution.theta.tobytes()
        ):
            return self._predictor
        n_variables: Any = getattr(self, "n_features_in_", coef.shape[1])
        options = self._make_options()
        terms = options.get_terms(n_variables)
        if terms.count != coef.shape[1]:
            raise ValueError(f"coef_ has {coef.shape[1]} terms, but the model has {terms.count}.")
        unknown = FitMetrics(*np.full((3, len(coef)), np.nan))
        solution = Solution(
            theta, ColumnTransform.make_identity(terms, len(coef)), theta, unknown, 0
        )
        return _make_predictor(solution, options, select_backend(self.backend))


def get_thread_limit(n_jobs: int | None) -> int | None:
    return n_jobs if n_jobs is not None and n_jobs > 0 else None


def _make_predictor(solution: Solution, options: FitOptions, backend: Backend) -> Fit:
    """Wrap `solution` to read columns by position, and to predict one column per target."""
    schema = Schema(solution.transform.terms.n_variables, solution.transform.n_targets, False)
    return Fit.from_solution(solution, options, schema, backend.name)


def _is_float_array(values: Any, ndim: int) -> bool:
    is_array = type(values) is np.ndarray and values.ndim == ndim
    return is_array and values.dtype.kind == "f" and values.size > 0


def _is_numeric_frame(X: Any) -> bool:
    """Other frames go through scikit-learn, which reads categories of numbers as numbers."""
    try:
        frame = wrap_frame(X)
        return frame is not None and min(X.shape) > 0 and frame.is_numeric()
    except ValueError, TypeError:
        return False


def _fill_masked(values: Any) -> Any:
    """Replace masked entries with NaN: scikit-learn would ignore the mask."""
    masked = isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values)
    return values.astype(np.float64).filled(np.nan) if masked else values


def _replace_targets(solution: Solution, other: Solution, target_mask: BoolArray) -> Solution:
    """Return `solution` with the coefficients of `other` for the targets in `target_mask`."""
    transform, coefficients = solution.transform, other.transformed_coefficients
    if (transform.shift != other.transform.shift).any() or (
        transform.exponent != other.transform.exponent
    ).any():
        coefficients = to_float64(transform.from_theta(to_double_double(other.theta)))
    return replace(
        solution,
        theta=np.where(target_mask, other.theta, solution.theta),
        transformed_coefficients=np.where(
            target_mask, coefficients, solution.transformed_coefficients
        ),
    )
