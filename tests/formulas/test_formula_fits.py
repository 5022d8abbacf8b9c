"""Formula fits through every entry point, against statsmodels and against each other."""

import pickle

import dask.dataframe as dd
import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from matplotlib.figure import Figure
from tqdm import tqdm

import gramfit
from gramfit import plot

FORMULA = "log(y) ~ x*g + poly(z, 2) + C(k, baseline=2) + g:C(k, baseline=2) + bs(center(w), df=4)"


def make_frame(row_count=400):
    rng = np.random.default_rng(1)
    frame = pd.DataFrame(
        {
            "x": rng.normal(size=row_count),
            "z": rng.uniform(10, 20, row_count),
            "w": rng.uniform(1, 2, row_count),
            "g": np.sort(rng.choice(["a", "b", "c"], row_count))[::-1],  # late batches add levels
            "k": rng.integers(1, 4, row_count),
            "firm": rng.integers(12, size=row_count),
            "unused": np.nan,
        }
    )
    return frame.assign(y=np.exp(frame.x * frame.k / 4 + rng.normal(size=row_count) / 5))


FRAME = make_frame()


def split_frame(frame, size=70):
    return [frame[start : start + size] for start in range(0, len(frame), size)]


def assert_same_fit(actual, expected):
    assert actual.names == expected.names
    assert (actual.n_rows, actual.n_dropped) == (expected.n_rows, expected.n_dropped)
    np.testing.assert_allclose(actual.theta, expected.theta, rtol=1e-9, atol=1e-11)
    np.testing.assert_allclose(actual.summary().std_error, expected.summary().std_error, rtol=1e-9)


@pytest.mark.parametrize(
    ("name", "text", "cov"),
    [
        (
            "grunfeld",
            "np.log(invest) ~ np.log(value)*firm + I(capital / 100) + C(year)",
            "classical",
        ),
        ("grunfeld", "invest ~ 0 + firm + firm:value", "HC1"),
        ("fair", "affairs ~ (age + educ + C(religious))**2 + C(children > 0)", "HC3"),
        (
            "anes96",
            "selfLR ~ C(PID, Treatment(3)) / scale(age, ddof=0) + np.sqrt(income)",
            "classical",
        ),
        ("engel", "foodexp ~ bs(income, df=5)", "classical"),
        ("longley", "TOTEMP ~ GNP + center(YEAR) + I(center(YEAR) ** 2)", "classical"),
    ],
)
def test_agreement_with_statsmodels(name, text, cov, backend):
    data = getattr(sm.datasets, name).load_pandas().data
    reference_text = text.replace("scale(age, ddof=0)", "standardize(age)")
    expected = smf.ols(reference_text, data).fit(
        cov_type=cov.replace("classical", "nonrobust"), use_t=True
    )
    fit = gramfit.fit(data, text, cov=cov, backend=backend)
    summary = fit.summary()
    order, expected_order = np.argsort(summary.estimate), np.argsort(expected.params.to_numpy())
    for actual, reference in [
        (summary.estimate, expected.params),
        (summary.std_error, expected.bse),
        (summary.p_value, expected.pvalues),
    ]:
        np.testing.assert_allclose(actual[order], reference.to_numpy()[expected_order], rtol=1e-8)
    assert summary.r2 == pytest.approx(expected.rsquared, rel=1e-10)
    lower, upper = fit.interval(data[:9], kind="confidence")
    limits = expected.get_prediction(data[:9]).conf_int()
    np.testing.assert_allclose(np.column_stack([lower, upper]), limits, rtol=1e-8)


def write_parquet(frame, directory):
    for index, part in enumerate(split_frame(frame, 150)):
        pq.write_table(
            pa.Table.from_pandas(part, preserve_index=False), directory / f"{index}.parquet"
        )
    return directory


FIT_FUNCTIONS = {
    "polars": lambda f, _, **k: gramfit.fit(pl.from_pandas(f), FORMULA, **k),
    "pyarrow": lambda f, _, **k: gramfit.fit(pa.table(f), FORMULA, **k),
    "dict": lambda f, _, **k: gramfit.fit({n: c.to_numpy() for n, c in f.items()}, FORMULA, **k),
    "lazy": lambda f, d, **k: gramfit.fit(pl.scan_parquet(write_parquet(f, d)), FORMULA, **k),
    "dataset": lambda f, d, **k: gramfit.fit(ds.dataset(write_parquet(f, d)), FORMULA, **k),
    "scanner": lambda f, _, **k: gramfit.fit(ds.dataset(pa.table(f)).scanner(), FORMULA, **k),
    "dask": lambda f, _, **k: gramfit.fit(dd.from_pandas(f, 3), FORMULA, **k),
    "batches": lambda f, _, **k: gramfit.fit_batches(split_frame(f), target=FORMULA, **k),
    "dict batches": lambda f, _, **k: gramfit.fit_batches(
        [part.to_dict("list") for part in split_frame(f)], target=FORMULA, **k
    ),
}


@pytest.mark.parametrize("container", FIT_FUNCTIONS)
def test_every_container_gives_the_fit_of_the_complete_rows(container, tmp_path):
    frame = FRAME.copy()
    frame.loc[3, "z"] = frame.loc[200, "y"] = frame.loc[250, "g"] = np.nan
    keywords = {"missing": "drop", "weights": "w", "clusters": "firm"}
    expected = gramfit.fit(frame, FORMULA, **keywords)
    complete = gramfit.fit(frame.drop([3, 200, 250]), FORMULA, **keywords)
    np.testing.assert_allclose(expected.theta, complete.theta, rtol=1e-10)
    assert expected.n_dropped == 3
    actual = FIT_FUNCTIONS[container](frame, tmp_path, **keywords)
    assert_same_fit(actual, expected)
    np.testing.assert_allclose(actual.predict(FRAME[4:9]), expected.predict(FRAME[4:9]), rtol=1e-10)


@pytest.mark.parametrize("text", ["y ~ 1", "y + log(z) ~ x:g", "y ~ 0 + g:C(k)", "y ~ g:C(k) + x"])
def test_moments_add_and_solve(text, tmp_path):
    parts = [gramfit.Moments.of(part, text) for part in split_frame(FRAME)]
    sum(parts[:3]).save(tmp_path / "moments.json")
    total = gramfit.Moments.load(tmp_path / "moments.json") + sum(parts[3:])
    assert_same_fit(total.solve(), gramfit.fit(FRAME, text))
    if text != "y ~ 1":
        assert_same_fit(total.solve(intercept=False), gramfit.fit(FRAME, text, intercept=False))
        np.testing.assert_allclose(
            total.solve(ridge=2.0).theta, gramfit.fit(FRAME, text, ridge=2.0).theta, rtol=1e-9
        )


@pytest.mark.parametrize("text", ["y ~ x*g*C(k)", "y ~ 0 + C(k)/g"])
def test_buffered_batches_that_add_levels(text):
    frame = make_frame(30_000)
    fit = gramfit.fit_batches(split_frame(frame, 2800), target=text, cov="HC1")
    assert_same_fit(fit, gramfit.fit(frame, text, cov="HC1"))


def test_moments_select_terms():
    moments = gramfit.Moments.of(FRAME, "y ~ x*g + center(z)")
    assert moments.columns == ("x", "g", "center(z)", "x:g")
    fit = moments.solve(columns=["g", "x:g"])
    assert_same_fit(fit, gramfit.fit(FRAME, "y ~ g + x:g"))
    assert fit.predict(FRAME[["x", "g"]]).shape == (len(FRAME),)


def test_moments_of_different_formulas_or_states_do_not_add():
    first, second = split_frame(FRAME, 200)
    with pytest.raises(ValueError, match=r"center\(x\) different states"):
        gramfit.Moments.of(first, "y ~ center(x)") + gramfit.Moments.of(second, "y ~ center(x)")
    with pytest.raises(ValueError, match="read with 'y ~ x' and with 'y ~ z'"):
        gramfit.Moments.of(first, "y ~ x") + gramfit.Moments.of(second, "y ~ z")


def test_intercept_only(backend):
    fit = gramfit.fit(FRAME, "y ~ 1", cov="HC1", backend=backend)
    assert fit.names == ()
    assert fit.summary().std_error[0] == pytest.approx(FRAME.y.sem(), rel=1e-12)
    np.testing.assert_allclose(fit.predict(FRAME[:2]), FRAME.y.mean(), rtol=1e-14)


def test_entry_points_in_memory_match_explicit_columns():
    text = "log(y) ~ 0 + x + x:center(z)"
    X = np.column_stack([FRAME.x, FRAME.x * (FRAME.z - FRAME.z.mean())])
    arrays, options = (X, np.log(FRAME.y.to_numpy())), {"intercept": False}
    for compute in [
        lambda *data, **k: gramfit.cross_validate(*data, ridges=[0, 1], **k).scores,
        lambda *data, **k: gramfit.fit_groups(*data, FRAME.firm, **k).coef,
        lambda *data, **k: gramfit.fit_rolling(*data, 50, **k).coef,
        lambda *data, **k: gramfit.cost(*data, [1.0, 2.0], **k),
        lambda *data, **k: gramfit.gradient(*data, [1.0, 2.0], **k),
        lambda *data, **k: gramfit.fit(*data, solver="gd", **k).coef,
        lambda *data, **k: gramfit.fit(*data, degree=2, **k).coef,
        lambda *data, **k: gramfit.try_learning_rates(*data, [0.1], **k).trials[0].cost,
    ]:
        np.testing.assert_allclose(compute(FRAME, text), compute(*arrays, **options), rtol=1e-7)


def test_plots_evaluate_the_target():
    fit = gramfit.fit(FRAME, FORMULA)
    for y in (None, FORMULA, "log(y)"):
        ax = plot.residuals(fit, FRAME, y, ax=Figure().add_subplot())
        residuals = ax.collections[0].get_offsets()[:, 1]
        np.testing.assert_allclose(residuals, np.log(FRAME.y) - fit.predict(FRAME), atol=1e-12)
    with pytest.raises(ValueError, match="can only be that of the fit"):
        plot.residuals(fit, FRAME, "y ~ x", ax=Figure().add_subplot())


def test_the_line_follows_an_input_column():
    fit = gramfit.fit(FRAME, "y ~ bs(z, df=5)*g + x", weights="w")
    ax = plot.line(fit, FRAME, weights="w", kind="prediction", ax=Figure().add_subplot())
    z, curve = ax.lines[-1].get_data()
    g = FRAME.g.mode()[0]
    rows = pd.DataFrame({"z": z, "g": g, "x": np.average(FRAME.x, weights=FRAME.w)})
    assert (ax.get_xlabel(), z[0], z[-1]) == ("z", FRAME.z.min(), FRAME.z.max())
    np.testing.assert_allclose(curve, fit.predict(rows), rtol=1e-12)


def test_instruments_with_categories_and_transforms():
    fit = gramfit.fit(FRAME, "log(y) ~ g + [x + x:g ~ poly(z, 2)*g + C(k)]")
    X = formulaic.model_matrix("g + x + x:g", FRAME).to_numpy()
    Z = formulaic.model_matrix("poly(z, 2)*g + C(k)", FRAME).to_numpy()
    expected = np.linalg.lstsq(Z @ np.linalg.lstsq(Z, X)[0], np.log(FRAME.y))[0]
    np.testing.assert_allclose(fit.theta, expected, rtol=1e-9)
    np.testing.assert_allclose(fit.predict(FRAME[["g", "x"]]), X @ expected, atol=1e-9)
    assert_same_fit(gramfit.fit_batches(split_frame(FRAME), target=fit.schema.formula.text), fit)


def test_a_stateful_transform_keeps_its_training_state(tmp_path):
    fit = gramfit.fit(pd.DataFrame({"x": [1, 2, 3, 6], "y": [3, 5, 7, 13]}), "y ~ center(x)")
    fit.save(tmp_path / "fit.json")
    for each in (fit, gramfit.load(tmp_path / "fit.json"), pickle.loads(pickle.dumps(fit))):
        for rows in (pd.DataFrame({"x": [10]}), {"x": [10]}, {"x": 10}, [10], np.array([[10.0]])):
            assert each.predict(rows) == pytest.approx([21], rel=1e-14)


def test_lazy_prediction():
    fit = gramfit.fit(FRAME, FORMULA)
    np.testing.assert_array_equal(
        fit.predict(dd.from_pandas(FRAME, 2)).compute(), fit.predict(FRAME)
    )


def test_weights_and_clusters_do_not_change_the_terms():
    frame = FRAME[["y", "x", "w", "firm"]]
    for text in ("y ~ x + w + firm", "y ~ ."):
        assert gramfit.fit(frame, text, weights="w", clusters="firm").names == ("x", "w", "firm")


def test_a_dot_omits_absorbed_columns_and_group_keys():
    frame = FRAME[["y", "x", "firm"]]
    assert gramfit.fit(frame, "y ~ .", absorb="firm").names == ("x",)
    assert gramfit.fit(frame, "y ~ . | firm").names == ("x",)
    assert gramfit.fit_groups(frame, "y ~ .", "firm").names == ("x",)


def test_a_stream_inside_an_iterable_loses_no_batch():
    def make_stream():
        return tqdm(iter(split_frame(FRAME)), disable=True)

    assert_same_fit(gramfit.fit_batches(make_stream(), target="y ~ x"), gramfit.fit(FRAME, "y ~ x"))
    with pytest.raises(ValueError, match="read only once"):
        gramfit.fit_batches(make_stream(), target="y ~ center(x)")


def test_a_column_with_the_name_of_a_formula_wins():
    frame = FRAME[["y", "x"]].rename(columns={"y": "a ~ b"})
    expected = gramfit.fit(FRAME, "y ~ x").theta
    np.testing.assert_allclose(gramfit.fit(frame, "a ~ b").theta, expected)
    np.testing.assert_allclose(gramfit.fit_batches(iter([frame]), target="a ~ b").theta, expected)
    np.testing.assert_allclose(gramfit.fit(frame, "`a ~ b` ~ x").theta, expected)


def test_a_source_that_is_read_once():
    text = "y ~ g*poly(x, 2, raw=True) + bs(z, knots=[15], lower_bound=10, upper_bound=20)"
    batches = [pd.DataFrame(), *split_frame(FRAME)]
    assert_same_fit(gramfit.fit_batches(iter(batches), target=text), gramfit.fit(FRAME, text))
    with pytest.raises(ValueError, match=r"center\(x\) needs a pass .* read only once"):
        gramfit.fit_batches(iter(batches), target="y ~ center(x)")
    with pytest.raises(ValueError, match="read only once"):
        gramfit.fit(pa.table(FRAME).to_reader(), "y ~ poly(x, 2)")


@pytest.mark.parametrize("open_file", [ds.dataset, pl.scan_parquet, dd.read_parquet])
def test_only_the_columns_in_use_are_read_from_parquet(open_file, tmp_path):
    path = tmp_path / "rows.parquet"
    pq.write_table(pa.Table.from_pandas(FRAME, preserve_index=False), path)
    chunk = pq.read_metadata(path).row_group(0).column(FRAME.columns.get_loc("z"))
    with path.open("r+b") as file:  # reading the column z now fails
        file.seek(chunk.dictionary_page_offset)
        file.write(b"\xff" * chunk.total_compressed_size)
    text = "y ~ scale(x)*g"
    assert_same_fit(
        gramfit.fit(open_file(path), text, weights="w"), gramfit.fit(FRAME, text, weights="w")
    )


def test_absorbed_effects_match_dummies():
    actual = gramfit.fit(FRAME, "log(y) ~ x*center(z) + x:g | firm + g:k")
    expected = gramfit.fit(FRAME, "log(y) ~ x*center(z) + x:g + C(firm) + g*C(k)")
    coefficients = dict(zip(expected.names, expected.coef, strict=True))
    np.testing.assert_allclose(
        actual.coef, [coefficients[name] for name in actual.names], rtol=1e-9
    )
    np.testing.assert_allclose(actual.predict(FRAME), expected.predict(FRAME), atol=1e-10)
    streamed = gramfit.fit_batches(split_frame(FRAME), target=actual.schema.formula.text)
    assert_same_fit(streamed, actual)


def test_effects_alone():
    fit = gramfit.fit(FRAME, "y ~ 1 | firm")
    np.testing.assert_allclose(fit.predict(FRAME), FRAME.groupby("firm").y.transform("mean"))
