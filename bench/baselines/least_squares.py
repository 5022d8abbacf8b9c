"""Peers for dense least squares, each with its fastest settings."""

from functools import partial
from typing import Any

import numpy as np
lazy import polars

from bench.harness.benchmark import Implementation, define_implementation
from bench.harness.data import TARGET, WEIGHT, Array, Problem, join_theta, prepend_ones
from bench.harness.environment import is_limited_to_avx2
from bench.harness.measurement import Call, Unavailable
from bench.harness.workers import PYTHON_314

BY_HAND = "NumPy by hand"
SKLEARN = "scikit-learn LinearRegression"
RIDGE = "scikit-learn Ridge"
INTELEX = "scikit-learn-intelex"
POLARS_DS = "polars-ds"
STATSMODELS = "statsmodels"
FASTEST = (BY_HAND, RIDGE, INTELEX, POLARS_DS)

# Its fastest and most accurate solver. In polars-ds 0.13 the usual spelling selects QR.
_POLARS_DS_CHOLESKY: Any = "choleskey"


def solve_by_hand(X: Array, y: Array, weights: Array | None = None) -> tuple[Any, Array]:
    """The intercept and coefficients from the centered normal equation, with no checks."""
    if weights is None:
        weights, total, gram, right_hand_side = np.ones(len(X), X.dtype), len(X), X.T @ X, y.T @ X
    else:
        scaled = X * np.sqrt(weights)[:, None]  # lets BLAS compute one triangle only
        total, gram, right_hand_side = weights.sum(), scaled.T @ scaled, (weights * y.T) @ X
    x_sum, y_mean = weights @ X, weights @ y / total
    x_mean = x_sum / total
    gram -= x_sum[:, None] * x_mean
    coef = np.linalg.solve(gram, (right_hand_side - np.multiply.outer(y_mean, x_sum)).T)
    return y_mean - x_mean @ coef, coef.T


def require_unrestricted_isa() -> None:
    if is_limited_to_avx2():
        raise Unavailable("has no setting that limits it to AVX2")


def import_polars_ds(dtype: str = "float64") -> Any:
    import polars_ds

    require_unrestricted_isa()
    polars_ds.config.LIN_REG_EXPR_F64 = dtype == "float64"  # or it would convert float32 first
    return polars_ds


def move_intercept_first(coefficients: Any) -> Array:
    """Reorder the coefficients of the polars plugins, which put the intercept last."""
    return np.roll(np.asarray(coefficients, float), 1, axis=-1)


def build_design(problem: Problem) -> Array:
    return prepend_ones(problem.X) if problem.shape.intercept else problem.X


def count_design_digits(problem: Problem, theta: Array) -> float:
    """Count the correct digits of a theta with one entry per column of `build_design`."""
    return problem.count_digits(theta if problem.shape.intercept else np.append(0, theta))


def prepare_estimator(model: Any, problem: Problem) -> Call:
    model.set_params(fit_intercept=problem.shape.intercept)
    return Call(
        lambda: model.fit(problem.X, problem.y, sample_weight=problem.weights),
        problem.count_estimator_digits,
    )


@define_implementation(BY_HAND)
def by_hand(problem: Problem) -> Call:
    if not problem.shape.intercept:
        return Call(
            lambda: np.linalg.solve(problem.X.T @ problem.X, problem.y @ problem.X),
            partial(count_design_digits, problem),
        )
    return Call(
        lambda: solve_by_hand(problem.X, problem.y, problem.weights),
        lambda fit: problem.count_digits(join_theta(*fit)),
    )


def prepare_lstsq(problem: Problem, rcond: float | None = None) -> Call:
    A, y = (
        build_design(problem).astype(problem.X.dtype, copy=False),
        problem.y.reshape(len(problem.y), -1),
    )

    def run() -> Array:
        if problem.weights is None:
            return np.linalg.lstsq(A, y, rcond)[0]
        root = np.sqrt(problem.weights)[:, None]
        return np.linalg.lstsq(A * root, y * root, rcond)[0]

    return Call(run, partial(count_design_digits, problem))


lstsq = Implementation("numpy.linalg.lstsq", prepare_lstsq)


@define_implementation(SKLEARN)
def sklearn_linear(problem: Problem) -> Call:
    from sklearn.linear_model import LinearRegression

    return prepare_estimator(LinearRegression(), problem)


@define_implementation(RIDGE)
def sklearn_ridge(problem: Problem) -> Call:
    from sklearn.linear_model import Ridge

    return prepare_estimator(Ridge(alpha=0, solver="cholesky"), problem)


def _prepare_intelex_in_worker(X: Array, y: Array, weights: Array | None, intercept: bool) -> Any:
    from sklearnex.linear_model import LinearRegression

    model = LinearRegression(fit_intercept=intercept)
    return lambda: model.fit(X, y, weights), lambda fit: (fit.intercept_, fit.coef_)


@define_implementation(INTELEX)
def intelex(problem: Problem) -> Call:
    require_unrestricted_isa()
    return PYTHON_314.prepare_call(
        _prepare_intelex_in_worker,
        *(problem.X, problem.y, problem.weights, problem.shape.intercept),
        count_digits=lambda fit: problem.count_digits(join_theta(*fit)),
    )


def make_statsmodels_model(A: Array, problem: Problem) -> Any:
    """Return an OLS or WLS model, where A is `build_design(problem)`."""
    from statsmodels.regression.linear_model import OLS, WLS

    if problem.weights is None:
        return OLS(problem.y, A, hasconst=problem.shape.intercept)
    return WLS(problem.y, A, weights=problem.weights, hasconst=problem.shape.intercept)


@define_implementation(STATSMODELS)
def statsmodels(problem: Problem) -> Call:
    A = build_design(problem)
    return Call(
        lambda: make_statsmodels_model(A, problem).fit(method="qr").params,
        partial(count_design_digits, problem),
    )


def make_polars_ds_query(problem: Problem) -> Any:
    if problem.weights is not None and problem.shape.targets > 1:
        raise Unavailable("takes no weights with several targets")
    polars_ds = import_polars_ds(problem.shape.dtype)
    if problem.weights is not None and not hasattr(polars.col(WEIGHT), "rechunk"):
        raise Unavailable("its weighted fit needs polars 1")
    return polars_ds.lin_reg(
        *problem.names,
        target=TARGET if problem.shape.targets == 1 else problem.target_names,
        weights=None if problem.weights is None else WEIGHT,
        add_bias=problem.shape.intercept,
        solver=_POLARS_DS_CHOLESKY,
        null_policy="ignore",
        singular_x_tol=0.0,  # its default refuses many wide, well-conditioned systems
    )


@define_implementation(POLARS_DS)
def polars_ds_frame(problem: Problem) -> Call:
    query, frame = make_polars_ds_query(problem), problem.polars

    def count_digits(answer: Any) -> float:
        coefficients = answer.item()
        return count_design_digits(
            problem,
            move_intercept_first(
                list(coefficients.values()) if problem.y.ndim > 1 else coefficients
            ).T,
        )

    return Call(lambda: frame.select(query), count_digits)


@define_implementation(POLARS_DS)
def polars_ds_array(problem: Problem) -> Call:
    """On few columns this is faster than its frame query."""
    import_polars_ds()
    from polars_ds.linear_models import LR

    if problem.weights is not None or problem.shape.targets > 1 or problem.shape.dtype != "float64":
        raise Unavailable("takes one float64 target and no weights")
    X, model = problem.fortran, LR(has_bias=problem.shape.intercept, solver=_POLARS_DS_CHOLESKY)
    return Call(
        lambda: model.fit(X, problem.y),
        lambda m: problem.count_digits(join_theta(m.bias(), m.coeffs())),
    )


FAST_PEERS: list[Implementation] = [
    by_hand,
    sklearn_ridge,
    intelex,
    polars_ds_frame,
    polars_ds_array,
]
ALL_PEERS: list[Implementation] = [*FAST_PEERS, sklearn_linear, lstsq, statsmodels]


@define_implementation("Polynomial.fit")
def polynomial_fit(problem: Problem) -> Call:
    x = problem.X[:, 0]
    return Call(
        lambda: np.polynomial.Polynomial.fit(x, problem.y, problem.shape.degree),
        lambda polynomial: problem.count_digits(polynomial.convert().coef),
    )


@define_implementation("PolynomialFeatures, NumPy by hand")
def polynomial_features(problem: Problem) -> Call:
    from sklearn.preprocessing import PolynomialFeatures

    # Fortran order is the faster one to fill.
    features = PolynomialFeatures(problem.shape.degree, include_bias=False, order="F")
    return Call(
        lambda: solve_by_hand(features.fit_transform(problem.X), problem.y, problem.weights),
        lambda fit: problem.count_digits(join_theta(*fit)),
    )
