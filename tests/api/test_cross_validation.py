import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures

import gramfit
from exact import solve_linear_system, to_rational
from exact_inference import build_design_matrix
from peak_memory import measure_peak_memory

RIDGES = [0.0, 0.3, 50.0]


def make_sample(n=103):
    rng = np.random.default_rng(2)
    X = rng.normal(size=(n, 2)) + np.array([3, 0])
    return X, X[:, 0] ** 2 - X[:, 1] + rng.normal(size=n)


def compute_refitted_scores(X, y, labels, weights, **keywords):
    scores = []
    for held in (labels == label for label in np.unique(labels)):
        fit = gramfit.fit(X[~held], y[~held], weights=weights[~held], **keywords)
        errors = (fit.predict(X[held]) - y[held]) ** 2
        scores.append(np.average(errors, axis=0, weights=weights[held]).mean())
    return scores


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("intercept", [True, False])
def test_scores_are_those_of_scikit_learn(backend, shuffle, intercept):
    X, y = make_sample()
    keywords = {"intercept": intercept, "backend": backend}
    seed = 7 if shuffle else None
    result = gramfit.cross_validate(
        X, y, ridges=RIDGES, degrees=[3, 1, 2], shuffle=shuffle, seed=seed, **keywords
    )
    folds = KFold(5, shuffle=shuffle, random_state=seed)
    for row, degree in enumerate(result.degrees):
        for column, ridge in enumerate(result.ridges):
            model = make_pipeline(
                PolynomialFeatures(degree, include_bias=False),
                Ridge(ridge, fit_intercept=intercept, solver="svd"),
            )
            expected = -cross_val_score(model, X, y, cv=folds, scoring="neg_mean_squared_error")
            assert_allclose(result.fold_scores[row, column], expected, rtol=1e-8)
            assert_allclose(result.scores[row, column], expected.mean(), rtol=1e-8)
    place = result.degrees.index(result.best_degree), result.ridges.index(result.best_ridge)
    assert result.scores[place] == result.scores.min()
    refit = gramfit.fit(X, y, degree=result.best_degree, ridge=result.best_ridge, **keywords)
    assert_allclose(result.best.theta, refit.theta, rtol=1e-9)
    assert f"best: degree={result.best_degree}" in repr(result)


@pytest.mark.parametrize("positive", [False, True])
def test_labels_weights_and_several_targets(backend, positive):
    X, y = make_sample()
    Y, weights = np.column_stack([y, 1e15 * y[::-1]]), 1.0 + np.arange(103) % 3
    labels = np.array(list("cab"))[np.arange(103) ** 2 % 7 % 3]
    keywords = {"positive": positive, "backend": backend}
    result = gramfit.cross_validate(X, Y, ridges=0.3, folds=labels, weights=weights, **keywords)
    expected = compute_refitted_scores(X, Y, labels, weights, ridge=0.3, **keywords)
    assert_allclose(result.fold_scores[0, 0], expected, rtol=1e-9)


def test_leave_one_out(backend):
    X, y = make_sample(20)
    result = gramfit.cross_validate(X, y, folds=20, backend=backend)
    expected = compute_refitted_scores(X, y, np.arange(20), np.ones(20), backend=backend)
    assert_allclose(result.fold_scores[0, 0], expected, rtol=1e-8)
    refit = gramfit.fit(X, y, backend=backend)
    assert_allclose(result.best.summary().std_error, refit.summary().std_error, rtol=1e-9)


@pytest.mark.parametrize("case", ["tiny residuals", "offset", "outlier", "collinear"])
def test_hard_inputs_against_exact_arithmetic(backend, case):
    k = np.arange(30.0)
    noise = np.sin(k * k)
    X, y = {
        "tiny residuals": (k, k / 3 + noise * 1e-7),
        "offset": (1.75e9 + k, 1e12 + k + noise),
        "outlier": (np.where(k == 4, 1e9, k), np.where(k == 4, 1e9, k) + noise),
        "collinear": (np.column_stack([k, k + k * k % 7 / 2**20]), k + noise),
    }[case]
    A, exact_y, expected = build_design_matrix(X), to_rational(y), []
    for held in (k // 10 == fold for fold in range(3)):
        theta = solve_linear_system(A[~held].T @ A[~held], A[~held].T @ exact_y[~held])
        expected.append(float(((exact_y - A @ theta)[held] ** 2).mean()))
    result = gramfit.cross_validate(X, y, folds=3, backend=backend)
    assert_allclose(result.fold_scores[0, 0], expected, rtol=1e-7 if case == "outlier" else 1e-8)


@pytest.mark.parametrize("scale", [1e170, 1e-170])
def test_the_winner_does_not_depend_on_units(backend, scale):
    X, y = make_sample()
    assert gramfit.cross_validate(X, y * scale, degrees=[1, 2], backend=backend).best_degree == 2


@pytest.mark.parametrize("shuffle", [False, True])
def test_zero_weights_and_dropped_rows_count_for_nothing(backend, shuffle):
    X, y = make_sample()
    kept = (np.arange(103) % 3 > 0) & (np.arange(103) > 40)
    keywords = {"ridges": RIDGES, "shuffle": shuffle, "backend": backend}
    expected = gramfit.cross_validate(X[kept], y[kept], **keywords).scores
    X[~kept, 0] = np.nan
    for more in ({"weights": kept}, {"missing": "drop"}):
        assert_allclose(
            gramfit.cross_validate(X, y, **keywords, **more).scores, expected, rtol=1e-9
        )


def test_a_frame_with_a_column_of_folds(backend):
    X, y = make_sample()
    labels, flag = np.arange(103) % 4.0, X[:, 1] > 0
    labels[0] = np.nan
    frame = pd.DataFrame({"a": X[:, 0], "kind": np.where(flag, "q", "p"), "site": labels, "y": y})
    result = gramfit.cross_validate(frame, "y", folds="site", missing="drop", backend=backend)
    assert result.best.names == ("a", "kind[q]")
    expected = compute_refitted_scores(
        np.column_stack([X[:, 0], flag])[1:], y[1:], labels[1:], np.ones(102)
    )
    assert_allclose(result.fold_scores[0, 0], expected, rtol=1e-9)
    with pytest.raises(ValueError, match=r"folds has NaN.* row 0"):
        gramfit.cross_validate(frame, "y", folds="site", backend=backend)


def test_only_the_refit_warns(backend):
    X, y = make_sample()
    gramfit.cross_validate(np.column_stack([X, np.arange(103) < 5]), y, backend=backend)
    with pytest.warns(gramfit.RankWarning) as caught:
        gramfit.cross_validate(np.column_stack([X, X]), y, degrees=[1, 2], backend=backend)
    assert len(caught) == 1


def test_shuffling_does_not_copy_x(backend):
    X = np.random.default_rng(0).normal(size=(300_000, 24))
    y, before = X[:, 0] + X[::-1, 1], X[:100].copy()
    gramfit.cross_validate(X[:1000], y[:1000], shuffle=True, backend=backend)
    with measure_peak_memory() as usage:
        result = gramfit.cross_validate(X, y, shuffle=True, backend=backend)
    assert usage.peak_bytes < X.nbytes / 3
    assert result.best.n_rows == len(X)
    assert_array_equal(X[:100], before)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"folds": 1}, "folds must be at least 2"),
        ({"folds": 2.5}, "folds must be an integer"),
        ({"folds": 104}, "usable rows, 103"),
        ({"folds": [0, 1]}, "folds has 2"),
        ({"folds": np.zeros(103)}, "at least 2 different labels"),
        ({"folds": np.arange(103) % 2, "shuffle": True}, "needs a number of folds"),
        ({"folds": None}, "a number, a label for each row"),
        ({"seed": 1}, "Pass shuffle=True"),
        ({"ridges": []}, "ridges is empty"),
        ({"ridges": [1, -1]}, "ridge must be"),
        ({"ridges": "auto"}, "ridges must be"),
        ({"degrees": [0]}, "degree must be"),
        ({"weights": np.zeros(103)}, "All weights are zero"),
        ({"weights": np.where(np.arange(103) == 77, -1, 1)}, "negative value in row 77"),
    ],
)
def test_bad_arguments_are_refused(keywords, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gramfit.cross_validate(*make_sample(), **keywords)


def test_too_many_large_folds_are_refused():
    with pytest.raises(ValueError, match="too large to hold"):
        gramfit.cross_validate(np.ones((2000, 3)), np.ones(2000), degrees=20, folds=100)


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_bad_value_is_reported_with_its_own_row(backend, shuffle):
    X, y = make_sample()
    X[90, 1] = np.nan
    with pytest.raises(ValueError, match="row 90, column 1"):
        gramfit.cross_validate(X, y, shuffle=shuffle, backend=backend)
