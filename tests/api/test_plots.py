"""The plots draw the right numbers."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse

import gramfit
from descent_cases import X_BOOK, Y_BOOK
from gramfit import GradientDescent, plot
from gramfit.plot.quadratic import build_quadratic

pytest.importorskip("matplotlib").use("agg")
plt = pytest.importorskip("matplotlib.pyplot")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_cost_draws_the_history_on_the_given_axes():
    fit = gramfit.fit(X_BOOK, Y_BOOK, solver=GradientDescent(0.1))
    ax = plt.subplot()
    assert plot.cost(fit, ax=ax) is ax
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), fit.history.cost)
    assert len(plot.cost(gramfit.try_learning_rates(X_BOOK, Y_BOOK)).lines) == 9


@pytest.mark.parametrize("pass_rows", [True, False])
@pytest.mark.parametrize("options", [{}, {"intercept": False}, {"degree": 2, "ridge": 3.0}])
def test_contours_lie_where_the_cost_has_their_value(backend, pass_rows, options):
    rng = np.random.default_rng(0)
    X, y, weights = rng.normal(5, 2, (20, 2)), rng.normal(9, 1, 20), rng.random(20)
    solver = GradientDescent(max_iter=8, tol=None)
    fit = gramfit.fit(X, y, weights=weights, solver=solver, backend=backend, **options)
    rows = {"X": X, "y": y, "weights": weights} if pass_rows else {}
    ax = plot.contour(fit, parameters=(0, "x1"), coordinates="data", **rows)
    indices = [0, 2 if fit.options.intercept else 1]
    np.testing.assert_array_equal(ax.lines[0].get_xydata(), fit.history.theta[:, indices])
    lines = ax.collections[0]
    for level, path in list(zip(lines.levels, lines.get_paths(), strict=True))[4:-1]:
        theta = fit.theta
        theta[indices] = path.vertices[1]
        assert gramfit.cost(X, y, theta, weights=weights, **options) == pytest.approx(level, 0.01)


def test_surface_draws_the_path_at_its_cost():
    fit = gramfit.fit(X_BOOK, Y_BOOK, solver=GradientDescent(0.05, None))
    np.testing.assert_allclose(plot.surface(fit).lines[0].get_data_3d()[2], fit.history.cost)
    with pytest.raises(ValueError, match="three-dimensional"):
        plot.surface(fit, ax=plt.figure().add_subplot())


def test_line_draws_the_data_the_curve_and_the_band():
    fit = gramfit.fit(X_BOOK, Y_BOOK, degree=2)
    ax = plot.line(fit, X_BOOK, Y_BOOK, kind="prediction")
    x, y = ax.lines[0].get_data()
    np.testing.assert_allclose(y, fit.predict(x))
    points, band = ax.collections
    np.testing.assert_array_equal(points.get_offsets(), np.c_[X_BOOK, Y_BOOK])
    assert band.get_paths()[0].vertices[:, 1].max() == pytest.approx(fit.interval(x)[1].max())
    assert len(plot.line(gramfit.fit(X_BOOK, Y_BOOK, ridge=1), X_BOOK, Y_BOOK).collections) == 1


def test_line_holds_other_columns_at_their_means_and_hides_dropped_rows():
    X, y = np.c_[X_BOOK % 2, X_BOOK], 10 * (X_BOOK % 2) + 2 * X_BOOK
    y[4:] = np.nan
    ax = plot.line(gramfit.fit(X, y, missing="drop"), X, y, column="x1")
    np.testing.assert_allclose(ax.collections[0].get_offsets(), [[1, 7], [2, 9], [3, 11], [4, 13]])


@pytest.mark.parametrize("storage", ["sparse", "frame"])
def test_rows_are_read_from_any_storage(backend, storage):
    rng = np.random.default_rng(0)
    is_b, x, y, weights = np.arange(12) % 2, *rng.normal(size=(2, 12)), np.arange(12) % 5
    dense = np.c_[x, is_b]
    X = sparse.csr_array(dense)
    if storage == "frame":
        X = pytest.importorskip("pandas").DataFrame({"x": x, "c": np.array(["a", "b"])[is_b]})
    fit = gramfit.fit(X, y, weights=weights, backend=backend)
    expected = np.c_[is_b, y - fit.intercept - dense @ fit.coef][weights > 0]
    ax = plot.residuals(fit, X, y, column=1, weights=weights)
    np.testing.assert_allclose(ax.collections[0].get_offsets(), expected, atol=1e-12)
    curve_x, curve_y = plot.line(fit, X, y, weights=weights).lines[0].get_data()
    offset = fit.intercept + fit.coef[1] * np.average(is_b, weights=weights)
    np.testing.assert_allclose(curve_y, offset + fit.coef[0] * curve_x)
    minimizer = plot.contour(fit, X, y, weights=weights).lines[-1].get_xydata()
    np.testing.assert_allclose(minimizer, [fit.coef])


def test_many_points_are_thinned_and_the_outlier_stays():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, 300_000))
    y[123_456] = 12.0
    points = plot.residuals(gramfit.fit(x, y), x, y, column=0).collections[0].get_offsets()
    assert len(points) < 28_000
    assert points[points[:, 1].argmax()].tolist() == pytest.approx([x[123_456], 12], abs=0.05)


def test_names_stay_text():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({r"$\bad{$": X_BOOK, "$^^$": Y_BOOK, r"$\worse$": X_BOOK % 3})
    fit = gramfit.fit(frame, ["$^^$", r"$\worse$"], solver="gd")
    all_axes = [plot.line(fit, frame, target=1), plot.residuals(fit, frame), plot.cost(fit)]
    for ax in [*all_axes, plot.contour(fit), plot.surface(fit)]:
        ax.figure.draw_without_rendering()  # fails on text that is read as a formula
    assert (all_axes[0].get_xlabel(), all_axes[0].get_ylabel()) == (r"$\bad{$", r"$\worse$")


@pytest.mark.filterwarnings("ignore::gramfit.RankWarning")
@pytest.mark.parametrize(
    ("X", "y"),
    [
        (np.c_[X_BOOK, 2 * X_BOOK], Y_BOOK),
        (np.ones(6), Y_BOOK),
        (X_BOOK, np.zeros(6)),
        (X_BOOK + 1.75e9, Y_BOOK),
    ],
)
def test_degenerate_fits_can_be_drawn(X, y):
    fit = gramfit.fit(X, y, solver="gd")
    all_axes = [plot.cost(fit), plot.contour(fit), plot.line(fit, X, y), plot.residuals(fit, X, y)]
    for ax in [*all_axes, plot.cost(gramfit.try_learning_rates(X, y))]:
        assert np.isfinite([*ax.get_xlim(), *ax.get_ylim()]).all()


def test_errors_leave_no_figure():
    fit = gramfit.fit(X_BOOK, Y_BOOK)
    for draw, message in [
        (lambda: plot.cost(fit), "no history"),
        (lambda: plot.line(X_BOOK, Y_BOOK, fit), "must be a Fit"),
        (lambda: plot.line(fit, X_BOOK), "y is missing"),
        (lambda: plot.line(fit, X_BOOK, Y_BOOK, column="size"), "column must be"),
        (lambda: plot.residuals(fit, X_BOOK, Y_BOOK * np.nan), "NaN"),
        (lambda: plot.residuals(fit, [], []), "no rows"),
        (lambda: plot.contour(fit, parameters=(1, 1)), "two different"),
        (lambda: plot.contour(fit, limits=[(0, 1), (1, 0)]), "limits"),
        (lambda: plot.contour(gramfit.fit(X_BOOK, Y_BOOK, intercept=False)), "only one"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            draw()
    assert not plt.get_fignums()


def test_the_tutorial_draws_the_figures_of_its_page(tmp_path):
    root = Path(__file__).parents[2]
    runpy.run_path(str(root / "python/examples/tutorial.py"))["main"](tmp_path)
    page = (root / "docs/tutorial.md").read_text(encoding="utf-8")
    assert [f"images/{path.name}" in page for path in tmp_path.iterdir()] == [True] * 4


@pytest.fixture(scope="module")
def crime():
    datasets = pytest.importorskip("statsmodels.api").datasets
    return datasets.statecrime.load_pandas().data[["murder", "poverty", "single", "urban"]]


@pytest.mark.parametrize("route", ["moments", "samples"])
@pytest.mark.parametrize("scaling", ["std", "range", None])
@pytest.mark.parametrize("options", [{}, {"ridge": 2.0}, {"intercept": False}])
def test_descent_steps_down_the_gradient_of_the_drawn_cost(
    backend, route, scaling, options, tmp_path
):
    X = X_BOOK if options.get("intercept", True) else np.c_[X_BOOK, X_BOOK % 4]
    solver = GradientDescent(scaling=scaling, max_iter=5, tol=None, route=route)
    original = gramfit.fit(X, Y_BOOK, solver=solver, backend=backend, **options)
    original.save(tmp_path / "fit.json")
    fit = gramfit.load(tmp_path / "fit.json")
    assert fit.learning_rate == original.learning_rate
    rows = (X, Y_BOOK, None) if route == "samples" else (None, None, None)
    cost = build_quadratic(fit, rows, None, None, 0, "descent")
    expected = -fit.learning_rate * (cost.path[:-1] - cost.minimizer) @ cost.hessian
    np.testing.assert_allclose(np.diff(cost.path, axis=0), expected, atol=1e-9)
    np.testing.assert_allclose(cost.minimum + cost.compute_excess(*cost.path.T), fit.history.cost)
    assert cost.is_isometric


def test_a_sweep_that_only_diverges_shows_its_curves_and_the_stable_limit():
    area = 1000 * X_BOOK
    sweep = gramfit.try_learning_rates(area, Y_BOOK, scaling=None)
    design = np.c_[np.ones(6), area]
    assert sweep.max_stable_rate == pytest.approx(2 / np.linalg.eigvalsh(design.T @ design / 6)[-1])
    ax = plot.cost(sweep)
    assert ax.get_ylim()[1] > max(trial.cost[-1] for trial in sweep.trials)
    assert "1.3186e-07" in ax.get_legend().get_title().get_text()
    assert "1.3186e-07" in repr(sweep)


@pytest.mark.parametrize("scale", [1e-7, 1.0, 1e5])
def test_tick_labels_of_a_surface_do_not_overlap(crime, scale):
    ax = plot.surface(gramfit.fit(crime.assign(murder=crime.murder * scale), "murder", solver="gd"))
    ax.figure.draw_without_rendering()
    # get_xticklabels would move the labels back from their projected positions.
    axes = ax.xaxis, ax.yaxis, ax.zaxis
    labels = [t.label1 for axis in axes for t in axis.majorTicks[: len(axis.get_majorticklocs())]]
    boxes = [label.get_window_extent() for label in labels]
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * len(boxes)


def test_qq_and_leverage_draw_the_diagnostics(crime):
    fit = gramfit.fit(crime, "murder")
    result = fit.compute_diagnostics(crime)
    quantiles, values = plot.qq(fit, crime).collections[0].get_offsets().T
    np.testing.assert_array_equal(values, np.sort(result.studentized_residuals))
    assert quantiles[[0, 25]].tolist() == pytest.approx([-2.3337688, 0])
    ax = plot.leverage(fit, crime)
    expected = np.c_[result.leverage, result.studentized_residuals]
    np.testing.assert_array_equal(ax.collections[0].get_offsets(), expected)
    assert {text.get_text() for text in ax.texts} == {"8", "24", "32"}
    h, t = (values[150] for values in ax.lines[1].get_data())
    assert 47 * t**2 / (46 + t**2) * h / (1 - h) / 4 == pytest.approx(0.5)
    with pytest.raises(ValueError, match="ridge"):
        plot.leverage(gramfit.fit(crime, "murder", ridge=1), crime)


def test_coefficients_draw_the_limits_of_each_fit(crime):
    data = crime.assign(size=np.where(crime.urban > 60, r"$\large{$", "#"))
    fits = {"_$^^$": gramfit.fit(crime, "murder", cov="HC1"), "b": gramfit.fit(data, "murder")}
    ax = plot.coefficients(fits, terms=["single", "size"], level=0.9)
    ax.figure.draw_without_rendering()
    assert [label.get_text() for label in ax.get_yticklabels()] == ["single", r"size[$\large{$]"]
    assert [text.get_text() for text in ax.get_legend().get_texts()] == list(fits)
    summary = fits["b"].summary(0.9)
    limits = np.array(ax.collections[1].get_segments())[:, :, 0]
    np.testing.assert_array_equal(limits, np.c_[summary.lower, summary.upper][[2, 4]])
    with pytest.raises(ValueError, match="each of terms"):
        plot.coefficients(fits, terms=["area"])


def test_plots_of_rows_include_absorbed_effects(crime):
    data = crime.assign(group=np.resize(list("abcd"), 51))
    absorbed = gramfit.fit(data, "murder ~ poverty + single | group")
    dummies = gramfit.fit(data, "murder ~ poverty + single + group")
    for draw in (plot.residuals, plot.line):
        points, expected = (draw(f, data).collections[0].get_offsets() for f in (absorbed, dummies))
        np.testing.assert_allclose(points, expected)
    values = plot.qq(absorbed, data).collections[0].get_offsets()[:, 1]
    np.testing.assert_allclose(values, np.sort(dummies.compute_diagnostics(data).scaled_residuals))
