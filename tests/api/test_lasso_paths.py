"""`fit_path`, and `cross_validate` with lassos, splitters and leave-one-out."""

import matplotlib
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import model_selection
from sklearn.datasets import load_diabetes
from sklearn.linear_model import lars_path

import gramfit

matplotlib.use("agg")


def make_sample(rows, columns):
    rng = np.random.default_rng([rows, columns])
    X = rng.normal(size=(rows, columns)) + rng.normal(size=(rows, 1)) + 2
    return X, 3 + X[:, 0] - 2 * X[:, 1] + rng.normal(size=rows)


def compute_refit_scores(X, y, pairs, weights=None, **options):
    weights, scores = np.ones(len(y)) if weights is None else weights, []
    for train, test in pairs:
        fit = gramfit.fit(X[train], y[train], weights=weights[train], **options)
        squares = ((y[test] - fit.predict(X[test])) ** 2).reshape(len(test), -1).mean(axis=1)
        scores.append(np.average(squares, weights=weights[test]))
    return scores


def test_the_path_passes_through_the_knots_of_least_angle_regression(backend):
    X, y = load_diabetes(return_X_y=True)
    knots, _, coef = lars_path(X - X.mean(axis=0), y - y.mean(), method="lasso")
    path = gramfit.fit_path(X, y, lassos=knots[::-1], backend=backend)
    assert path.lassos.tolist() == knots.tolist()
    np.testing.assert_allclose(path.coef, coef.T, atol=1e-7)
    assert gramfit.fit_path(X, y).lassos[[0, -1]] == pytest.approx(knots[0] * np.array([1, 1e-3]))


@pytest.mark.parametrize("shape", [(60, 8), (25, 300)])
@pytest.mark.parametrize(
    "options", [{}, {"ridge": 2.0, "standardize": True}, {"positive": True, "intercept": False}]
)
def test_each_step_equals_a_fit_and_the_first_is_the_last_zero_one(shape, options):
    X, y = make_sample(*shape)
    path = gramfit.fit_path(X, y, lassos=20, **options)
    assert not path.coef[0].any()
    assert gramfit.fit(X, y, lasso=path.lassos[0] * (1 - 1e-9), **options).coef.any()
    for step in (0, 1, 9, 19):
        fit = gramfit.fit(X, y, lasso=path.lassos[step], **options)
        np.testing.assert_allclose(path.coef[step], fit.coef, atol=1e-10)
        assert ((path.coef[step] == 0) == (fit.coef == 0)).all()
        assert (path.intercept[step], path.cost[step]) == pytest.approx((fit.intercept, fit.cost))


def test_a_path_takes_factors_and_several_targets():
    X, y = make_sample(50, 3)
    Y = np.column_stack([y, X[:, 2] ** 2])
    path = gramfit.fit_path(X, Y, lassos=5, factors=[0, 1, 2])
    assert (path.coef.shape, path.intercept.shape) == ((5, 2, 3), (5, 2))
    assert path.coef[0, :, 0].all() and not path.coef[0, :, 1:].any()
    expected = gramfit.fit(X, Y, lasso=path.lassos[3] * np.arange(3))
    np.testing.assert_allclose(path.coef[3], expected.coef, atol=1e-12)
    assert "Path of 5 lassos over 3 terms" in repr(path)


def test_a_path_takes_formulas_with_effects_and_lazy_sources():
    X, y = make_sample(60, 2)
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "g": list("uvw") * 20, "y": y})
    lazy = pytest.importorskip("polars").from_pandas(frame).lazy()
    for data, formula in [(frame, "y ~ a*b | g"), (lazy, "y ~ a + b + g")]:
        path = gramfit.fit_path(data, formula, lassos=[0.01, 0.3])
        fit = gramfit.fit(frame, formula, lasso=0.01)
        assert path.names == fit.names
        np.testing.assert_allclose(path.coef[1], fit.coef, atol=1e-10)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lassos": 0}, "lassos, as a count, must be from 1"),
        ({"lassos": []}, "lassos is empty"),
        ({"lassos": [1, -1]}, "lassos must be finite"),
        ({"factors": [0, 0]}, "At least one term"),
        ({"factors": -1}, "factors must be finite"),
    ],
)
def test_bad_paths_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        gramfit.fit_path(*make_sample(9, 2), **options)


@pytest.mark.parametrize(
    ("shape", "to_storage", "options"),
    [
        ((60, 4), np.asarray, {}),
        ((60, 4), np.asarray, {"standardize": True, "weights": 1 + np.arange(60) % 3}),
        ((24, 150), np.asarray, {"standardize": True}),
        ((24, 150), sparse.csr_array, {"weights": 1 + np.arange(24) % 3}),
    ],
)
@pytest.mark.filterwarnings("ignore::gramfit.RankWarning")
def test_lasso_scores_equal_those_of_refits(shape, to_storage, options):
    X, y = make_sample(*shape)
    lassos, ridges = [0.05, 0.0, 0.5], [0.0, 3.0]
    result = gramfit.cross_validate(
        to_storage(X), y, lassos=lassos, ridges=ridges, folds=3, **options
    )
    assert (result.scores.shape, result.lassos) == ((1, 2, 3), tuple(lassos))
    for i, j in np.ndindex(2, 3):
        pairs = model_selection.KFold(3).split(X)
        expected = compute_refit_scores(X, y, pairs, ridge=ridges[i], lasso=lassos[j], **options)
        np.testing.assert_allclose(result.fold_scores[0, i, j], expected, rtol=1e-9)
    best = gramfit.fit(X, y, lasso=result.best_lasso, ridge=result.best_ridge, **options)
    np.testing.assert_allclose(result.best.theta, best.theta, atol=1e-10)
    assert f"lasso={result.best_lasso:g}" in repr(result)


@pytest.mark.parametrize(
    "grid", [{"ridges": [1e6, 0]}, {"lassos": [1e3, 0]}, {"ridges": [0, 1e-3]}]
)
def test_a_candidate_without_a_penalty_keeps_its_baseline(grid):
    X, y = make_sample(40, 2)
    frame = pd.DataFrame({"x": X[:, 0], "g": ["rare", *"abc" * 13], "y": y})
    result, plain = gramfit.cross_validate(frame, "y", **grid), gramfit.cross_validate(frame, "y")
    (values,) = grid.values()
    assert result.scores.ravel()[values.index(0)] == pytest.approx(plain.scores.item(), rel=1e-12)
    expected = gramfit.fit(frame, "y", ridge=result.best_ridge, lasso=result.best_lasso)
    assert result.best.get_coefficients() == pytest.approx(expected.get_coefficients())


@pytest.mark.parametrize("shape", [(90, 3), (30, 120), (30, 15)])
@pytest.mark.parametrize(
    "splitter",
    [
        model_selection.TimeSeriesSplit(3, gap=2, max_train_size=20),
        model_selection.KFold(4, shuffle=True, random_state=0),
        model_selection.ShuffleSplit(9, test_size=0.5, random_state=0),
        [([0, 1, 1, 2, 5, 7, 7], [2, 3, 3])],
    ],
)
def test_splitters_give_the_scores_of_refits(shape, splitter):
    X, y = make_sample(*shape)
    weights, degree = 1.0 + np.arange(len(y)) % 2, 1 + (shape[1] == 15)
    pairs = splitter if isinstance(splitter, list) else list(splitter.split(X))
    expected = compute_refit_scores(X, y, pairs, weights, ridge=2, degree=degree)
    for folds in (splitter, iter(pairs)):
        result = gramfit.cross_validate(
            X, y, ridges=2, degrees=degree, folds=folds, weights=weights
        )
        np.testing.assert_allclose(result.fold_scores[0, 0], expected, rtol=1e-9)
    best = gramfit.fit(X, y, ridge=2, degree=degree, weights=weights)
    np.testing.assert_allclose(result.best.theta, best.theta, atol=1e-10)


def test_a_splitter_indexes_all_rows_and_dropped_ones_do_not_count():
    X, y = make_sample(40, 2)
    X[[3, 25], 0], splitter = np.nan, model_selection.TimeSeriesSplit(3)
    pairs = [[np.setdiff1d(rows, [3, 25]) for rows in pair] for pair in splitter.split(X)]
    result = gramfit.cross_validate(X, y, folds=splitter, missing="drop")
    np.testing.assert_allclose(result.fold_scores[0, 0], compute_refit_scores(X, y, pairs))
    with pytest.raises(ValueError, match="test set of split 0 has no usable row"):
        gramfit.cross_validate(X, y, folds=[([0, 1, 2], [3])], missing="drop")
    with pytest.raises(ValueError, match="row indices from 0 to 39"):
        gramfit.cross_validate(X, y, folds=[([0, 1, 2], [40])], missing="drop")


def make_leave_one_out_case(name):
    X, y = make_sample(16, 130 if name.startswith("wide") else 3)
    options = {}
    match name:
        case "weights" | "wide":
            options["weights"], y = np.arange(16.0) % 4, np.column_stack([y, y**2])
        case "units":
            X = X * [1e-7, 1, 1e7]
        case "collinear":
            X[:, 1] = X[:, 0] + 1e-5 * X[:, 1]
        case "leverage":
            X[:, 2] = np.arange(16) == 5
        case "redundant":
            X[:, 2] = 2 * X[:, 0]
        case "polynomial":
            X, options["degree"] = X[:, :1] + 1000, 3
        case "wide with equal rows":
            X[1] = X[0]
        case "no intercept":
            options["intercept"] = False
        case "standardize" | "positive":
            options[name] = True
    return X, y, options


@pytest.mark.parametrize(
    "name",
    [
        "weights",
        "units",
        "collinear",
        "leverage",
        "redundant",
        "polynomial",
        "no intercept",
        "standardize",
        "positive",
        "wide",
        "wide with equal rows",
    ],
)
@pytest.mark.filterwarnings("ignore::gramfit.RankWarning")
def test_leave_one_out_equals_refits(name):
    X, y, options = make_leave_one_out_case(name)
    ridges, rows = [1.0, 0.0, 1e-6, 1e3], np.flatnonzero(options.get("weights", np.ones(16)))
    keywords = {"degrees" if key == "degree" else key: value for key, value in options.items()}
    result = gramfit.cross_validate(X, y, ridges=ridges, folds="leave_one_out", **keywords)
    pairs = [(np.delete(np.arange(16), row), [row]) for row in rows]
    for ridge, scores in zip(ridges, result.fold_scores[0], strict=True):
        expected = compute_refit_scores(X, y, pairs, ridge=ridge, **options)
        np.testing.assert_allclose(scores**0.5, np.sqrt(expected), rtol=1e-8, atol=1e-9)


def test_leave_one_out_needs_no_moments_per_row(backend):
    X, y = make_sample(20_000, 90)
    result = gramfit.cross_validate(X, y, folds=model_selection.LeaveOneOut(), backend=backend)
    expected = compute_refit_scores(X, y, [(np.arange(19_999), [19_999])])
    assert result.fold_scores[0, 0, -1:] == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("options", [{}, {"ridge": 0.5}, {"degree": 2}])
def test_wide_nonnegative_fits_meet_the_optimality_conditions(options):
    X, y = make_sample(30, 16 if "degree" in options else 400)
    fit = gramfit.fit(X, y, positive=True, **options)
    gradient = gramfit.gradient(X, y, fit.theta, **options)
    assert (fit.coef >= 0).all() and gradient.min() > -1e-11
    np.testing.assert_allclose(gradient[fit.theta != 0], 0, atol=1e-11)


def test_the_plots_show_the_path_and_the_scores():
    X, y = make_sample(60, 14)
    frame = pd.DataFrame(X, columns=["_a$b$", *"bcdefghijklmn"])
    path = gramfit.fit_path(frame, y, lassos=40)
    ax = gramfit.plot.path(path)
    labels = [text.get_text() for text in ax.get_legend().get_texts()]
    assert (labels[0], labels[-1], ax.get_xscale()) == ("b", "3 more", "log")
    assert "_a$b$" in labels
    assert ax.lines[1].get_ydata().tolist() == path.coef[:, 1].tolist()
    for grid, name in [({"lassos": 9}, "lasso"), ({"ridges": [0, 1]}, "ridge"), ({}, "degree")]:
        result = gramfit.cross_validate(X, y, **grid)
        ax = gramfit.plot.cross_validation(result)
        assert ax.get_xlabel() == name
        assert sorted(ax.lines[0].get_ydata()) == sorted(result.scores.ravel())
        ax.figure.canvas.draw()
    matplotlib.pyplot.close("all")
    with pytest.raises(TypeError, match="the result of fit_path"):
        gramfit.plot.path(result)


def test_lasso_count_spans_the_path_of_every_degree():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1000, 200)
    y = x / 10 + rng.normal(size=200)
    result = gramfit.cross_validate(x, y, lassos=40, degrees=[1, 3])
    assert result.lassos[0] == pytest.approx(gramfit.fit_path(x, y, lassos=2, degree=3).lassos[0])
    assert result.lassos[-1] == pytest.approx(gramfit.fit_path(x, y, lassos=2).lassos[-1])
    assert result.scores[0].min() < 1.5  # the variance of the noise is 1


@pytest.mark.parametrize("shape", [(40, 4), (10, 30)])
@pytest.mark.parametrize("exponent", [-455, 480])
def test_path_does_not_depend_on_units(shape, exponent):
    X, y = make_sample(*shape)
    expected = gramfit.fit_path(X, y, lassos=4)
    path = gramfit.fit_path(np.ldexp(X, exponent), np.ldexp(y, exponent), lassos=4)
    np.testing.assert_allclose(path.lassos, np.ldexp(expected.lassos, 2 * exponent), rtol=1e-10)
    np.testing.assert_allclose(path.coef, expected.coef, atol=1e-10)


@pytest.mark.parametrize("shape", [(40, 4), (10, 30)])
def test_explicit_lassos_in_small_units(shape):
    X, y = make_sample(*shape)
    path = gramfit.fit_path(X * 1e-150, y * 1e-150, lassos=[1e-301])
    np.testing.assert_allclose(path.coef[0], gramfit.fit(X, y, lasso=0.1).coef, atol=1e-10)


@pytest.mark.parametrize("scale", [1e-170, 1e160])
def test_lasso_count_outside_float64_is_refused(scale):
    X, y = make_sample(40, 4)
    with pytest.raises(ValueError, match="Rescale X or y"):
        gramfit.fit_path(X * scale, y * scale)


def test_group_splitter_error_names_the_remedy():
    with pytest.raises(TypeError, match=r"GroupKFold needs groups. Pass its split\(X, y, groups\)"):
        gramfit.cross_validate(*make_sample(40, 4), folds=model_selection.GroupKFold(3))
