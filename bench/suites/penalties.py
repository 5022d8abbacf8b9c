"""The lasso, its paths and cross-validation, on columns that are correlated at 0.5."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy import sparse

import gramfit
from bench.harness.benchmark import CPP, Benchmark, Implementation, make_backend_implementations
from bench.harness.data import Array, count_correct_digits
from bench.harness.measurement import Call
from bench.harness.shapes import Shape
from bench.harness.targets import Faster
from bench.harness.workers import PYTHON_314, R

SCIKIT_LEARN, SKGLM, GLMNET, LARS = "scikit-learn", "skglm", "glmnet", "lars_path_gram"

_SIGNAL_COUNT, _SPARSE_SIGNAL_COUNT = 20, 500
_SPARSE_GROUP_SIZE, _ENTRIES_PER_COLUMN = 10, 100
_LASSO_COUNT, _FOLD_COUNT, _CHECKED_STEP = 100, 5, 70
_SINGLE_LASSO_RATIO = 0.05  # of the lasso of a single fit to the smallest at which all terms are 0
_PEER_DIGITS = 8
_PEER_TOLERANCES = 10.0 ** -np.arange(4, 15)
_RIDGES = (0.1, 1.0, 10.0)
_GLMNET_SOURCE = """function(data) {
  library(glmnet)
  force(data)
  function() with(data, cv.glmnet(X, y, lambda = lassos, foldid = folds, standardize = FALSE)$cvm)
}"""


@dataclass(frozen=True)
class _Sample:
    X: Any
    y: Array

    @cached_property
    def lassos(self) -> Array:
        maximum = np.abs(self.X.T @ (self.y - self.y.mean())).max() / len(self.y)
        return maximum * np.geomspace(1, 1e-3, _LASSO_COUNT)

    @property
    def lasso(self) -> float:
        return float(self.lassos[0] * _SINGLE_LASSO_RATIO)

    @cached_property
    def folds(self) -> list[Array]:
        return np.array_split(np.arange(len(self.y)), _FOLD_COUNT)

    @cached_property
    def single_reference(self) -> Array:
        return _certify_lasso(self.X, self.y, self.lasso)[1:]

    @cached_property
    def path_reference(self) -> Array:
        return _certify_lasso(self.X, self.y, self.lassos[_CHECKED_STEP])[1:]

    @cached_property
    def score_reference(self) -> float:
        scores = []
        for rows in self.folds:
            training = np.delete(self.X, rows, axis=0), np.delete(self.y, rows)
            theta = _certify_lasso(*training, self.lassos[_CHECKED_STEP])
            scores.append(np.mean((self.y[rows] - theta[0] - self.X[rows] @ theta[1:]) ** 2))
        return float(np.mean(scores))

    def count_single_digits(self, coef: Array) -> float:
        return count_correct_digits(coef, self.single_reference, 1.0)

    def count_path_digits(self, coef: Array) -> float:
        return count_correct_digits(coef[_CHECKED_STEP], self.path_reference, 1.0)

    def count_score_digits(self, scores: Array) -> float:
        return count_correct_digits(scores[_CHECKED_STEP], self.score_reference)


def _certify_lasso(X: Any, y: Array, lasso: float) -> Array:
    """Solve in NumPy with gramfit's signs. Return theta if it meets the optimality conditions."""
    signs = np.sign(gramfit.fit(X, y, lasso=lasso).coef)
    columns, mean = X[:, signs != 0], X.mean(axis=0)[signs != 0]
    gram = columns.T @ columns - len(y) * np.outer(mean, mean)
    values = np.linalg.solve(gram, columns.T @ (y - y.mean()) - len(y) * lasso * signs[signs != 0])
    theta = np.append(y.mean() - mean @ values, signs)
    theta[1:][signs != 0] = values
    gradient = X.T @ (y - theta[0] - columns @ values) / len(y)
    if (np.sign(theta[1:]) != signs).any() or np.abs(gradient).max() > lasso * (1 + 1e-9):
        raise AssertionError("gramfit's signs are not those of the minimum.")
    return theta


def generate_dense(shape: Shape) -> _Sample:
    rng = np.random.default_rng(0)
    X = rng.standard_normal((shape.rows, shape.columns))
    X += rng.standard_normal((shape.rows, 1))
    X *= 0.5**0.5
    index = np.arange(min(_SIGNAL_COUNT, shape.columns))
    signal = X[:, index] @ ((-1.0) ** index * np.exp(-index / 10))
    return _Sample(X, 3 + signal + rng.standard_normal(shape.rows))


def _generate_sparse(shape: Shape) -> _Sample:
    """The columns of a group share their rows, and are correlated at 0.5."""
    rng = np.random.default_rng(0)
    group_count = max(1, shape.columns // _SPARSE_GROUP_SIZE)
    size = group_count, _SPARSE_GROUP_SIZE, min(_ENTRIES_PER_COLUMN, shape.rows // 2)
    rows = np.broadcast_to(rng.integers(shape.rows, size=(size[0], 1, size[2])), size)
    values = (rng.standard_normal(size) + rng.standard_normal((size[0], 1, size[2]))) * 0.5**0.5
    columns = np.repeat(np.arange(size[0] * size[1]), size[2])
    coordinates = rows.ravel().astype(np.int32), columns.astype(np.int32)
    X = sparse.csr_array((values.ravel(), coordinates), shape=(shape.rows, size[0] * size[1]))
    coef = np.zeros(X.shape[1])
    count = min(_SPARSE_SIGNAL_COUNT, group_count)
    coef[rng.choice(len(coef), count, replace=False)] = rng.standard_normal(count)
    return _Sample(X, 3 + X @ coef + rng.standard_normal(shape.rows) / 2)


def _prepare_single(sample: _Sample, backend: str) -> Call:
    fit = partial(gramfit.fit, sample.X, sample.y, lasso=sample.lasso, backend=backend)
    return Call(lambda: fit().coef, sample.count_single_digits)


def _prepare_descent(
    library: str,
    X: Any,
    y: Array,
    lasso: float,
    tolerances: Array,
    reference: Array,
    max_error: float,
) -> Any:
    """Find the largest tolerance that reaches `max_error`. This also runs in a worker."""
    import importlib

    X = np.asfortranarray(X) if isinstance(X, np.ndarray) else X.tocsc()
    for tolerance in tolerances:
        estimator = importlib.import_module(library).Lasso(lasso, tol=tolerance, max_iter=10**6)
        errors = np.abs(estimator.fit(X, y).coef_ - reference) / np.maximum(np.abs(reference), 1)
        if errors.max() <= max_error:
            break
    return lambda: estimator.fit(X, y).coef_, np.asarray


def _get_descent_arguments(sample: _Sample) -> tuple[Any, ...]:
    limits = _PEER_TOLERANCES, sample.single_reference, 10.0**-_PEER_DIGITS
    return sample.X, sample.y, sample.lasso, *limits


def _prepare_scikit_learn_single(sample: _Sample) -> Call:
    run, _ = _prepare_descent("sklearn.linear_model", *_get_descent_arguments(sample))
    return Call(run, sample.count_single_digits)


def _prepare_skglm(sample: _Sample) -> Call:
    arguments, count_digits = _get_descent_arguments(sample), sample.count_single_digits
    return PYTHON_314.prepare_call(_prepare_descent, "skglm", *arguments, count_digits=count_digits)


def _prepare_path(sample: _Sample, backend: str) -> Call:
    fit_path = partial(gramfit.fit_path, sample.X, sample.y, lassos=sample.lassos, backend=backend)
    return Call(lambda: fit_path().coef, sample.count_path_digits)


def _prepare_lars(sample: _Sample) -> Call:
    from scipy.interpolate import make_interp_spline
    from sklearn.linear_model import lars_path_gram

    X, y, lassos = sample.X, sample.y, sample.lassos

    def run() -> Array:
        mean = np.ones(len(y)) @ X / len(y)
        gram, cross = X.T @ X - len(y) * np.outer(mean, mean), (y - y.mean()) @ X
        options = {"alpha_min": lassos[-1], "method": "lasso", "max_iter": 10 * len(mean)}
        knots, _, coef = lars_path_gram(cross, gram, n_samples=len(y), **options)
        return make_interp_spline(-knots, coef.T, k=1)(-lassos)

    return Call(run, sample.count_path_digits)


def _prepare_lasso_scores(sample: _Sample, backend: str) -> Call:
    run = partial(gramfit.cross_validate, sample.X, sample.y, lassos=sample.lassos, backend=backend)
    return Call(lambda: run().scores[0, 0], sample.count_score_digits)


def _prepare_glmnet(sample: _Sample) -> Call:
    folds = np.repeat(1 + np.arange(_FOLD_COUNT, dtype=np.int32), list(map(len, sample.folds)))
    data = {"X": sample.X, "y": sample.y, "lassos": sample.lassos, "folds": folds}
    return R.prepare_call(_GLMNET_SOURCE, data, count_digits=sample.count_score_digits)


def _make_ridge_call(sample: _Sample, run: Callable[[], Any]) -> Call:
    from sklearn.linear_model import Ridge
    from sklearn.model_selection import cross_val_score

    scores = (
        cross_val_score(
            Ridge(ridge, solver="svd"), sample.X, sample.y, scoring="neg_mean_squared_error"
        )
        for ridge in _RIDGES
    )
    return Call(run, partial(count_correct_digits, exact=-max(map(np.mean, scores))))


def _prepare_ridge_scores(sample: _Sample, backend: str) -> Call:
    run = partial(gramfit.cross_validate, sample.X, sample.y, ridges=_RIDGES, backend=backend)
    return _make_ridge_call(sample, lambda: run().scores.min())


def _prepare_scikit_learn_ridge(sample: _Sample) -> Call:
    from sklearn.linear_model import RidgeCV

    estimator = RidgeCV(_RIDGES, cv=_FOLD_COUNT, scoring="neg_mean_squared_error")
    return _make_ridge_call(sample, lambda: -estimator.fit(sample.X, sample.y).best_score_)


def _make_positive_call(sample: _Sample, fit: Callable[[], Array]) -> Call:
    """The coefficients need not be unique, so the fitted values are compared."""
    from scipy.optimize import nnls

    X, y = sample.X - sample.X.mean(axis=0), sample.y - sample.y.mean()
    expected = X @ nnls(X, y)[0]
    return Call(fit, lambda coef: count_correct_digits(X @ coef, expected, y.std()))


def _prepare_positive(sample: _Sample, backend: str) -> Call:
    fit = partial(gramfit.fit, sample.X, sample.y, positive=True, backend=backend)
    return _make_positive_call(sample, lambda: fit().coef)


def _prepare_scikit_learn_positive(sample: _Sample) -> Call:
    from sklearn.linear_model import LinearRegression

    estimator = LinearRegression(positive=True)
    return _make_positive_call(sample, lambda: estimator.fit(sample.X, sample.y).coef_)


def make_benchmarks() -> Iterator[Benchmark]:
    descent = {SCIKIT_LEARN: _prepare_scikit_learn_single, SKGLM: _prepare_skglm}
    cases: list[tuple[str, Shape, Any, dict[str, Any], float]] = [
        ("5-fold-lasso", Shape(10_000, 1000), _prepare_lasso_scores, {GLMNET: _prepare_glmnet}, 12),
        ("path", Shape(10_000, 1000), _prepare_path, {LARS: _prepare_lars}, 2),
        ("path", Shape(500_000, 100), _prepare_path, {LARS: _prepare_lars}, 2),
        ("wide-lasso", Shape(200, 20_000), _prepare_single, descent, 2),
        ("sparse-lasso", Shape(100_000, 50_000, "csr"), _prepare_single, descent, 2),
        (
            "wide-5-fold-ridge",
            Shape(100, 2000),
            _prepare_ridge_scores,
            {SCIKIT_LEARN: _prepare_scikit_learn_ridge},
            2,
        ),
        (
            "wide-positive",
            Shape(100, 2000),
            _prepare_positive,
            {SCIKIT_LEARN: _prepare_scikit_learn_positive},
            1,
        ),
    ]
    for name, shape, prepare, peers, factor in cases:
        implementations = make_backend_implementations(prepare)
        implementations += [Implementation(*peer) for peer in peers.items()]
        setup = _generate_sparse if name == "sparse-lasso" else generate_dense
        targets = [Faster(CPP, factor, tuple(peers))]
        yield Benchmark(f"penalties/{name}", shape, implementations, targets, setup)
