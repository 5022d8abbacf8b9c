import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import gramfit
from elimination_cases import (
    COLUMN_KINDS,
    expand_dummies,
    fit_eliminated,
    force_elimination,
    make_table,
)
from exact import assert_within_error_bound, solve_least_squares
from exact_minimum_norm import fit_recording_warnings, solve_minimum_norm
from gramfit.design import level_sums
from gramfit.design.one_hot import encode_one_hot_blocks
from gramfit.inputs.coded_columns import CodedColumns
from gramfit.inputs.sparse import SparseColumns
from gramfit.solvers import elimination
from gramfit.solvers.elimination import null_space


@settings(max_examples=60)
@given(
    seed=st.integers(0, 999),
    kinds=st.lists(st.sampled_from(COLUMN_KINDS), max_size=4),
    position=st.integers(0, 4),
    intercept=st.booleans(),
    ridge=st.sampled_from([0.0, 0.0, 0.0, 1e-6, 30.0]),
    redundant=st.sampled_from(["share", "drop"]),
    is_weighted=st.booleans(),
    sparse_sums=st.booleans(),
    is_sparse=st.booleans(),
)
def test_random_tables_match_exact_dummy_arithmetic(
    seed, kinds, position, intercept, ridge, redundant, is_weighted, sparse_sums, is_sparse
):
    frame, y = make_table(seed, kinds, position, row_count=24)
    weights = 2.0 ** (np.arange(24) % 5) * (np.arange(24) != 3) if is_weighted else None
    options = {"weights": weights, "intercept": intercept, "ridge": ridge}
    dense, expected_messages = fit_recording_warnings(frame, y, redundant=redundant, **options)
    X = expand_dummies(frame, dense.names)
    with force_elimination(sparse_sums):
        rows = sparse.csr_array(X) if is_sparse else frame
        fit, messages = fit_recording_warnings(rows, y, redundant=redundant, **options)
    exact, redundant_names = solve_minimum_norm(X, y, drop=redundant == "drop", **options)
    assert fit.solution.elimination is not None
    assert tuple(f"x{term}" for term in fit.solution.redundant) == redundant_names
    assert_within_error_bound(fit.intercept, fit.coef, exact._replace(x_std=exact.x_std + 1e-3))
    assert fit.cost == pytest.approx(exact.cost, rel=1e-8)
    assert (fit.r2, fit.rank) == (pytest.approx(dense.r2, rel=1e-8), dense.rank)
    assert fit.condition == pytest.approx(dense.condition, rel=1e-3)
    assert is_sparse or messages == expected_messages
    active = slice(4, None) if not is_weighted else np.flatnonzero(weights)
    predicted = fit.predict(rows[active] if is_sparse else frame.iloc[active])
    assert predicted == pytest.approx(dense.predict(X[active]), abs=1e-6)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(
    "case", ["collinear", "explained", "exact", "units", "timestamps", "weights", "float32"]
)
def test_hard_columns_keep_the_guarantee(case, intercept, backend):
    frame, y = make_table(1, ["number", "category", "number"], 1)
    rng, levels, weights = np.random.default_rng(2), frame["g"].cat.codes.to_numpy(float), None
    match case:
        case "collinear":
            frame["x2"] = frame["x0"] + 1e-7 * rng.normal(size=40)
        case "explained":
            frame["x2"] = 1e8 * levels + rng.normal(size=40)
        case "exact":
            y = 3 * frame["x0"].to_numpy() + levels + 1e-11 * rng.normal(size=40)
        case "units":
            frame["x0"], frame["x2"], y = frame["x0"] * 1e150, frame["x2"] * 1e-150, y * 1e100
        case "timestamps":
            frame["x2"] = 1_700_000_000_000 + rng.integers(0, 10**6, 40)
        case "weights":
            weights = 1e30 * 10.0 ** rng.integers(0, 12, 40)
        case "float32":
            frame["x2"] = (1.7e9 + 128 * rng.integers(0, 10, 40)).astype(np.float32)
    fit, messages = fit_eliminated(frame, y, weights=weights, intercept=intercept, backend=backend)
    exact = solve_least_squares(expand_dummies(frame, fit.names), y, weights, intercept)
    assert not messages
    assert_within_error_bound(fit.intercept, fit.coef, exact)
    assert fit.cost == pytest.approx(exact.cost, rel=1e-8)


def test_several_targets_and_a_ridge_by_term():
    frame, y = make_table(3, ["number", "category"], 1)
    Y, ridge = np.column_stack([y, 1e9 + y[::-1]]), {"g": 4.0, "x1": 0.5}
    fit, _ = fit_eliminated(frame, Y, ridge=ridge)
    X = expand_dummies(frame, fit.names)
    roots = np.diag(np.sqrt([ridge.get(name.partition("[")[0], 0.0) for name in fit.names]))
    augmented = np.column_stack([np.arange(40 + len(roots)) < 40, np.vstack([X, roots])])
    for target, coef in zip(Y.T, fit.coef, strict=True):
        padded = np.append(target, np.zeros(len(roots)))
        assert coef == pytest.approx(solve_least_squares(augmented, padded, None, False).coef[1:])


def test_a_rounded_relation_among_numbers_is_redundant():
    frame, y = make_table(4, ["offset"])
    celsius = (30 * (frame.pop("x0") - 1e6)).astype(np.float32)
    frame = frame.assign(celsius=celsius, kelvin=celsius + np.float32(273.15))
    fit, [message] = fit_eliminated(frame, y)
    assert fit.redundant == ("kelvin",)
    assert "kelvin = celsius + 273.15" in message
    assert fit.coef[-1] == pytest.approx(fit.coef[-2], rel=1e-4)


@pytest.mark.parametrize("case", ["rounded", "too many"])
def test_what_elimination_cannot_decide_is_solved_densely_or_refused(case, monkeypatch):
    frame, y = make_table(5, ["number", "nested"])
    if case == "rounded":
        x = (frame.pop("x0") / 3).astype(np.float32)
        frame = frame.assign(x=x, within=x - x.groupby(frame["g"]).transform("mean"))
    else:
        monkeypatch.setattr(null_space, "MAX_NULL_SPACE_VALUES", 10)
    expected, _ = fit_recording_warnings(frame, y)
    with force_elimination():
        fit, _ = fit_recording_warnings(frame, y)
        assert (fit.redundant, fit.coef.tolist()) == (expected.redundant, expected.coef.tolist())
        monkeypatch.setattr(elimination, "MAX_TERMS", 5)
        with pytest.raises(ValueError, match=r"'within' is nearly a comb|terms are redundant, and"):
            gramfit.fit(frame, y)


def test_redundant_raise_names_the_later_term():
    frame, y = make_table(6, ["by level"], 1)
    with (
        force_elimination(),
        pytest.raises(ValueError, match=r"'g\[\d\]' is redundant: g.* = .*x0"),
    ):
        gramfit.fit(frame, y, redundant="raise")


@pytest.mark.parametrize("is_sparse", [False, True])
def test_invalid_values_are_named(is_sparse):
    frame, y = make_table(7, ["number"])
    frame.loc[5, "x0"] = np.nan
    X = sparse.csr_array(pd.get_dummies(frame, drop_first=True).iloc[:, ::-1].to_numpy(float))
    rows, column = (X, "6") if is_sparse else (frame, "'x0'")
    with force_elimination(), pytest.raises(ValueError, match=f"row 5, column {column}"):
        gramfit.fit(rows, y)
    fit, _ = fit_eliminated(rows, y, missing="drop")
    expected = gramfit.fit(frame.drop(index=5), np.delete(y, 5))
    assert (fit.n_dropped, fit.cost) == (1, pytest.approx(expected.cost))


@pytest.mark.parametrize("standardize", [False, True])
def test_cross_validation_scores_are_those_of_the_dummies(standardize):
    frame, y = make_table(8, ["number", "category"], row_count=60, level_count=20)
    options = {"ridges": [0, 0.5, 9], "folds": 3, "standardize": standardize}
    expected = gramfit.cross_validate(frame, y, **options)
    with force_elimination():
        result = gramfit.cross_validate(frame, y, **options)
    assert result.best.solution.elimination is not None
    np.testing.assert_allclose(result.scores, expected.scores, 1e-9)
    np.testing.assert_allclose(result.best.theta, expected.best.theta, 1e-9)


def make_large_table(level_count):
    """Each level has the rows x = -1, 0, 1, whose residuals are 1, -2, 1."""
    levels = np.repeat(np.arange(level_count), 3)
    x = np.tile([-1.0, 0.0, 1.0], level_count)
    return pd.DataFrame(
        {"g": pd.Categorical(levels), "x": x, "y": levels % 11 + 2 * x + 3 * x * x - 2}
    )


def test_many_levels_have_closed_form_results(backend, tmp_path):
    frame = make_large_table(30_000)
    fit = gramfit.fit(frame, "y", backend=backend)
    assert fit.coef == pytest.approx(np.append(np.arange(1, 30_000) % 11, 2), abs=1e-9)
    fit.save(tmp_path / "fit.json")
    assert (tmp_path / "fit.json").stat().st_size < 150 * 30_000
    summary, variance = gramfit.load(tmp_path / "fit.json").summary(), 6 * 30_000 / 59_999
    expected = variance * np.array([1 / 3, *[2 / 3] * 29_999, 1 / 60_000])
    assert summary.std_error == pytest.approx(np.sqrt(expected), rel=1e-9)
    assert summary.condition == pytest.approx(30_000**0.5, rel=1e-3)


def test_limits_are_refused_clearly(monkeypatch):
    frame = make_large_table(12_000)
    with pytest.raises(ValueError, match=r"multiway clusters and HAC .* absorb="):
        gramfit.fit(frame, "y", cov=gramfit.NeweyWest())
    monkeypatch.setattr(level_sums, "MAX_LEVEL_VALUES", 30_000)
    with pytest.raises(ValueError, match="12,000 levels needs 3 sums for each, for the num"):
        gramfit.fit(frame, "y")
    with pytest.raises(ValueError, match="for its robust covariances"):
        gramfit.fit(frame, "y", cov="HC1")


def test_sparse_one_hot_blocks_have_errors_and_can_drop():
    frame = make_large_table(12_000)
    rows, codes = np.arange(len(frame)), frame["g"].cat.codes
    X = sparse.hstack([frame[["x"]], sparse.csr_array((np.ones(len(rows)), (rows, codes)))])
    fit, [message] = fit_recording_warnings(X, frame["y"], redundant="drop", cov="HC0")
    assert message.startswith("'x12000' is redundant: x12000 = -x1 - x2")
    assert fit.coef[1:] == pytest.approx(np.arange(12_000) % 11 - 11_999 % 11, abs=1e-9)
    assert fit.summary().std_error[2:-1] == pytest.approx(np.sqrt(2 * 6 / 9))


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([[1, 0, 0, 0, 1, 0], [0, 1, 0, 1, 0, 0], [0, 0, 1, 0, 0, 1]], [(3, True), (3, True)]),
        ([[2, 1, 0, 0, 1], [0, 0, 1, 0, 1], [0, 0, 0, 1, 1]], [(1, False), (3, True), (1, False)]),
        ([[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 2]], [(3, True), (1, False)]),
        ([[1, 1, 0, 0], [0, 0, 1, 1]], None),
    ],
)
def test_one_hot_blocks_are_recognized_and_keep_their_values(rows, expected):
    with force_elimination():
        blocks = encode_one_hot_blocks(SparseColumns(sparse.csr_array(np.array(rows, float))))
    assert expected == (blocks and [(b.shape[1], isinstance(b, CodedColumns)) for b in blocks])
    assert not blocks or np.hstack([b.read(slice(None))[0] for b in blocks]).tolist() == rows
