import itertools
import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import gramfit
from exact_sandwich import ExactModel, clip_eigenvalues, compute_errors

H1, H2, H3 = np.array(list(itertools.product([1.0, -1.0], repeat=3))).T
FORMULA = "y ~ x + [p + q ~ u + v + z]"


def make_frame(seed=0, n=30, strength=1.0):
    rng = np.random.default_rng(seed)
    x, u, v, z, error, first, second = rng.normal(size=(7, n))
    p, q = x + strength * (u + v) + error + first, strength * (z - v) - error + second
    columns = {"x": x, "u": u, "v": v, "z": z, "p": p, "q": q, "y": 1 + x + 2 * p - q + error}
    labels = {"firm": np.arange(n) // 5, "year": np.arange(n) % 5}
    return pd.DataFrame(columns | labels | {"w": rng.uniform(1, 3, n)})


def make_exact_model(frame, intercept=True, weights=None):
    frame, constant = frame.assign(one=1.0), ["one"] * intercept
    X, Z = (frame[constant + list(names)].values for names in ("xpq", "xuvz"))
    return ExactModel(X, frame.y, weights, Z)


def get_statistics(summary):
    return [*summary.first_stage_f.values(), summary.sargan.statistic, summary.wu_hausman.statistic]


def test_first_stage_f_does_not_count_the_controls(backend):
    frame = {"y": H1 * H2 + H3, "x": 10 * H1 + H2 / 10 + H3, "h1": H1, "h2": H2}
    summary = gramfit.fit(frame, "y ~ h1 + [x ~ h2]", backend=backend).summary()
    assert summary.first_stage_f == {"x": pytest.approx(0.05, rel=1e-10)}
    assert summary.sargan is None
    assert any("weak" in note for note in summary.notes)


@pytest.mark.parametrize("scale", [1, 0.1, 1e-30])
@pytest.mark.parametrize("copies", [1, 500])
def test_strong_instruments_that_do_not_identify_are_refused(scale, copies, backend):
    p, q = scale * (10 * (H1 + H2) + H3), 20 * (H1 + H2) + H1 * H2
    frame = pd.concat([pd.DataFrame({"y": H1 * H3, "p": p, "q": q, "h1": H1, "h2": H2})] * copies)
    with pytest.raises(ValueError, match=r"not identified: the first stage has rank 1 for 2 .*'q'"):
        gramfit.fit(frame, "y ~ [p + q ~ h1 + h2]", backend=backend)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ [p + q ~ u]", "2 endogenous terms but 1 independent instrument"),
        ("y ~ x + [p ~ I(2 * x + 1)]", r"0 independent instruments. These are .*I\(2"),
        ("y ~ x + [p ~ I(firm * 0.1)] | firm", "0 independent instruments"),
        ("y ~ [p ~ C(firm >= 0)]", "0 independent instruments"),
        ("y ~ x + [C(firm >= 0) ~ u]", "no endogenous term"),
    ],
)
def test_too_few_instruments_are_refused(formula, message):
    with pytest.raises(ValueError, match=message):
        gramfit.fit(make_frame(), formula)


def test_orthogonal_instrument_is_refused():
    with pytest.raises(ValueError, match="rank 0 for 1 endogenous term"):
        gramfit.fit({"y": H3 + H2, "p": H1 / 3 + 0.7, "z": H2 / 7 + 0.1}, "y ~ [p ~ z]")


@pytest.mark.parametrize("seed", range(18))
def test_accuracy_guarantee(seed, backend):
    frame, size = make_frame(seed, 24, strength=0.1 ** (seed % 3)), 10.0 ** (seed // 2)
    if seed % 6 in (0, 5):
        frame = frame.assign(x=frame.x + size, p=(frame.p + size) * 1e-12, u=frame.u + size)
    elif seed % 6 in (1, 4):
        frame = frame.assign(v=frame.u + frame.v / size, q=frame.p + frame.q / size)
    else:
        frame["y"] = 2 * frame.p - frame.x + frame.y / size**1.5
    intercept, weights = seed % 5 > 0, frame.w if seed % 2 else None
    model, formula = make_exact_model(frame, intercept, weights), FORMULA + " - 1" * (not intercept)
    summary = gramfit.fit(frame, formula, weights=weights, backend=backend).summary()
    theta, deviations = model.theta.astype(float), [1] * intercept + [*frame[list("xpq")].std()]
    bound = 1e-10 * np.maximum(abs(theta), frame.y.std() / np.array(deviations))
    assert (abs(summary.estimate - theta) <= bound).all()
    assert_allclose(summary.std_error, compute_errors(model.compute_classical()), rtol=1e-8)
    expected = np.hstack(model.compute_instrument_tests(1 + intercept))
    assert_allclose(get_statistics(summary), expected, rtol=1e-8)


@pytest.mark.parametrize("offset", [0, 1e8])
def test_every_covariance_is_exact(offset, backend):
    frame = make_frame(3).assign(p=lambda f: f.p + offset, z=lambda f: f.u + f.z / (1 + offset))
    model, firm, year = make_exact_model(frame, True, frame.w), frame.firm.values, frame.year.values
    cases = [({"cov": f"HC{i}"}, model.compute_heteroscedastic(f"HC{i}")) for i in range(4)]
    cases += [
        ({"clusters": "firm"}, model.compute_clustered(firm)),
        ({"clusters": ["firm", "year"]}, clip_eigenvalues(model.compute_clustered(firm, year))),
        ({"cov": gramfit.NeweyWest(2, "year", "firm")}, model.compute_bartlett(2, year, firm)),
        ({"cov": gramfit.DriscollKraay("year", 1)}, model.compute_bartlett(1, year)),
    ]
    for options, expected in cases:
        fit = gramfit.fit(frame, FORMULA, weights="w", backend=backend, **options)
        assert_allclose(fit.summary().std_error, compute_errors(expected), rtol=1e-8)


def test_prediction_intervals_and_saved_fit_need_no_instruments(tmp_path):
    frame = make_frame()
    fit, model = gramfit.fit(frame, FORMULA), make_exact_model(frame)
    fit.save(tmp_path / "fit.json")
    row, covariance = np.array([1, 1, 2, 3]), model.compute_classical().astype(float)
    half_width = stats.t.isf(0.025, 26) * np.sqrt(row @ covariance @ row)
    for copy in (fit, gramfit.load(tmp_path / "fit.json"), pickle.loads(pickle.dumps(fit))):
        new = {"x": [1], "p": [2], "q": [3]}
        center = float(row @ model.theta)
        assert_allclose(copy.predict(new), center)
        limits = copy.interval(new, kind="confidence")
        assert_allclose(np.ravel(limits), [center - half_width, center + half_width])
        assert_allclose(copy.covariance, covariance)
        assert repr(copy.summary()) == repr(fit.summary())
    residuals = model.residuals.astype(float)
    assert fit.r2 == pytest.approx(1 - residuals @ residuals / (30 * frame.y.var(ddof=0)))
    assert "first-stage F of q" in repr(fit.summary()) and np.isnan(fit.summary().aic)


@pytest.mark.parametrize("redundant", ["share", "drop"])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_redundant_terms_and_instruments(redundant, dtype):
    frame = make_frame(n=200).astype(dtype)
    frame = frame.assign(p3=3 * frame.p, uv=frame.u + frame.v / 3)
    formula, expected = "y ~ x + [p + p3 + q ~ u + v + uv + z]", gramfit.fit(frame, FORMULA)
    with pytest.warns(gramfit.RankWarning, match="'p3' is redundant"):
        fit = gramfit.fit(frame, formula, redundant=redundant)
    shares = [0.1, 0.3] if redundant == "share" else [1, 0]
    assert_allclose(fit.coef[1:3], expected.coef[1] * np.array(shares), rtol=1e-6)
    summary, expected = fit.summary(), expected.summary()
    assert_allclose(summary.std_error[-1], expected.std_error[-1])
    assert_allclose(np.delete(get_statistics(summary), 1), get_statistics(expected))
    assert "were left out: 'uv'" in summary.notes[-1]


def test_regressor_that_is_its_own_instrument_gives_least_squares():
    frame = make_frame()
    summary = gramfit.fit(frame, "y ~ x + [p ~ I(2 * p)]").summary()
    assert_allclose(summary.std_error, gramfit.fit(frame, "y ~ x + p").summary().std_error)
    assert summary.first_stage_f == {"p": np.inf} and summary.wu_hausman is None


def test_absorbed_effects_equal_dummies():
    frame = make_frame(n=100)
    absorbed, dummies = (
        gramfit.fit(frame, FORMULA + effects, weights="w", cov="HC1")
        for effects in (" | firm + year", " + C(firm) + C(year)")
    )
    assert_allclose(absorbed.predict(frame.drop(columns=list("uvz"))), dummies.predict(frame))
    assert absorbed.r2 == pytest.approx(dummies.r2)
    absorbed, dummies = absorbed.summary(), dummies.summary()
    indices = [dummies.names.index(name) for name in absorbed.names]
    assert_allclose(absorbed.std_error, dummies.std_error[indices])
    assert_allclose(get_statistics(absorbed), get_statistics(dummies))


def test_every_source_with_categories_missing_values_and_several_targets(tmp_path):
    frame = make_frame(n=600).assign(judge=lambda f: "j" + (f.u * 2).round().astype(str))
    frame = frame.sort_values("judge", ignore_index=True)
    frame.loc[::50, "z"] = np.nan
    frame.to_parquet(path := tmp_path / "rows.parquet")
    right, options = "~ x + C(year) + [p + q ~ judge + z]", {"missing": "drop", "clusters": "firm"}
    dummies = pd.get_dummies(frame.dropna(), columns=["judge"], drop_first=True, dtype=float)
    names = " + ".join(f"`{name}`" for name in dummies if name.startswith("judge"))
    expected = gramfit.fit(dummies, f"y {right}".replace("judge", names), **options).summary()
    sources, formula = (frame, pl.scan_parquet(path), dd.from_pandas(frame, 4)), f"w + y {right}"
    fits = [gramfit.fit(source, formula, **options) for source in sources]
    fits.append(gramfit.fit_batches([frame[:99], frame[99:]], target=formula, **options))
    for summary in (fit.summary() for fit in fits):
        assert_allclose(summary.estimate[1], expected.estimate)
        assert_allclose(summary.std_error[1], expected.std_error)
        assert summary.first_stage_f == pytest.approx(expected.first_stage_f)
        assert summary.sargan.p_value[1] == pytest.approx(expected.sargan.p_value)
    parts = [gramfit.Moments.of(p, f"y {right}", missing="drop") for p in (frame[:9], frame[9:])]
    assert_allclose((parts[0] + parts[1]).solve().theta, expected.estimate)


@pytest.mark.parametrize(
    "options",
    [
        {"ridge": 1.0},
        {"ridge": {"p": 1.0}},
        {"lasso": 0.1},
        {"positive": True},
        {"degree": 2},
        {"solver": "cg"},
        {"solver": "gd"},
    ],
)
def test_unsupported_options_are_refused(options):
    with pytest.raises(ValueError, match=rf"(?i)(?=.*instruments)(?=.*{next(iter(options))})"):
        gramfit.fit(make_frame(), FORMULA, **options)


def test_too_many_levels_are_refused():
    with pytest.raises(ValueError, match="terms and instruments, and the limit is 10,000"):
        gramfit.fit(make_frame(n=51_000), f"{FORMULA} + C(firm)")
