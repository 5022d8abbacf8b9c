"""`fit_batches` gives the in-memory answer, for any batch boundaries."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import exact
import gramfit
from gramfit import fit_batches
from gramfit.inputs import schema_merging
from gramfit.sources import buffer as batch_buffer
from in_memory import (
    assert_same_errors,
    assert_same_fit,
    iterate_batches,
    make_drifting_data,
    make_house_frame,
)
from peak_memory import measure_peak_memory

LIBRARIES = {
    "pandas": lambda frame: frame,
    "polars": pl.from_pandas,
    "arrow": lambda frame: pa.RecordBatch.from_pandas(frame, preserve_index=False),
}


@pytest.fixture(params=["buffered", "direct"])
def buffering(request, monkeypatch):
    """Small batches are buffered. Lower thresholds send them down the path of large ones."""
    if request.param == "direct":
        monkeypatch.setattr(batch_buffer, "_MIN_BATCH_VALUES", 0)
        monkeypatch.setattr(batch_buffer, "_MIN_BATCH_ROWS", 4)


@pytest.mark.parametrize("size", [1, 50])
@pytest.mark.parametrize(
    "options",
    [{}, {"degree": 2}, {"ridge": 2.0}, {"positive": True}, {"intercept": False}],
    ids=str,
)
def test_arrays(backend, buffering, size, options):
    X, y, w = make_drifting_data(120)
    fit = fit_batches(iterate_batches(size, X, y, w), backend=backend, **options)
    assert_same_fit(fit, gramfit.fit(X, y, weights=w, backend=backend, **options))


@settings(max_examples=15)
@given(boundaries=st.lists(st.integers(0, 30), max_size=8), degree=st.integers(1, 2))
def test_any_batch_boundaries_meet_the_error_bound(backend, buffering, boundaries, degree):
    X, y, w = make_drifting_data(30)
    batches = zip(*(np.split(values, sorted(boundaries)) for values in (X, y, w)), strict=True)
    fit = fit_batches(batches, degree=degree, backend=backend)
    exact.assert_within_error_bound(
        fit.intercept, fit.coef, exact.solve_least_squares(X, y, w, degree=degree)
    )


def test_mixed_batches(backend, buffering):
    X, y, w = make_drifting_data()
    X[:40], w[:100], Y = X[:40].round(), 1.0, np.column_stack([y, -y * y])
    X[200, 1] = Y[7, 1] = np.nan
    batches = [
        ([], []),
        (X[:40].astype(np.int64), Y[:40]),
        (np.empty((0, 3)), np.empty(0)),
        [X[40:100].tolist(), np.asfortranarray(Y[40:100]), None],
        (np.full((5, 3), np.inf), Y[:5], np.zeros(5)),
        (np.ma.masked_invalid(X[100:]), Y[100:], w[100:]),
    ]
    fit = fit_batches(iter(batches), missing="drop", backend=backend)
    assert_same_fit(fit, gramfit.fit(X, Y, weights=w, missing="drop"))


def test_large_integers_and_float32_keep_their_precision(backend, buffering):
    k = np.arange(40)
    frame = pd.DataFrame({"t": 1_750_000_000_000_000_001 + 3 * k, "b": k * k % 7 / 2})
    fit = fit_batches(iterate_batches(1, frame, 5 + k + 2 * frame.b), backend=backend)
    assert_allclose(fit.coef, [1 / 3, 2], 1e-10)
    X = np.column_stack([1.7 * k, 1.7 * k + 273.15]).astype(np.float32)
    with pytest.warns(gramfit.RankWarning, match="'x1' is redundant"):
        fit_batches(iterate_batches(3, X, k), backend=backend)


@pytest.mark.parametrize("size", [1, 30])
def test_a_producer_may_reuse_its_buffers(backend, buffering, size):
    X, y, w = make_drifting_data()

    def refill_buffers():
        buffers = np.empty((size, 3)), np.empty(size), np.empty(size)
        for batch in iterate_batches(size, X, y, w):
            for buffer, values in zip(buffers, batch, strict=True):
                buffer[:] = values
            yield buffers

    assert_same_fit(fit_batches(refill_buffers(), backend=backend), gramfit.fit(X, y, weights=w))


@pytest.mark.parametrize(
    ("library", "size", "intercept"),
    [("pandas", 25, True), ("polars", 7, False), ("arrow", 1, True)],
)
def test_levels_that_first_appear_in_a_later_batch(backend, buffering, library, size, intercept):
    frame = make_house_frame(60).assign(w=np.arange(60) % 4, side=["north", "east", "south"] * 20)
    frame.loc[4, "city"] = "Aa"  # only in a row of weight 0
    table, options = LIBRARIES[library](frame), {"weights": "w", "intercept": intercept}
    fit = fit_batches(iterate_batches(size, table), target="price", backend=backend, **options)
    expected = gramfit.fit(table, "price", **options)
    assert_same_errors(fit, expected)
    assert fit.schema == expected.schema
    assert ("city[Agen]" in fit.names) != intercept


def test_columns_match_by_name_and_dtypes_may_change(backend, buffering):
    frame = make_house_frame()
    parts = list(iterate_batches(20, frame))
    parts[0] = parts[0].assign(city=None)
    parts[1] = parts[1].astype({"rooms": float}).iloc[:, ::-1]
    parts[2] = pl.from_pandas(parts[2]).with_columns(area=None)
    parts[3] = parts[3].astype({"city": "category", "rooms": "Int8"})
    fit = fit_batches([pd.DataFrame(), *parts], target="price", missing="drop", backend=backend)
    kept = pd.concat([frame[20:40], frame[60:]])
    assert_same_fit(fit, gramfit.fit(kept, "price"))
    robust = fit_batches(parts, target="price", missing="drop", cov="HC1", backend=backend)
    assert_same_errors(robust, gramfit.fit(kept, "price", cov="HC1"))
    with pytest.raises(ValueError, match=r"batch 1: X has NaN or a missing .* column 'city'"):
        fit_batches([parts[1], parts[0]], target="price", backend=backend)


def test_the_order_of_levels(buffering):
    frame = make_house_frame()
    declared = frame.astype(
        {"city": pd.CategoricalDtype(["Rome", "Nice", "Agen", "Paris", "Lyon"])}
    )
    fit = fit_batches(iterate_batches(7, declared), target="price")
    assert fit.names[1:4] == ("city[Agen]", "city[Paris]", "city[Lyon]")
    parts = (part.astype({"city": "category"}) for part in iterate_batches(2, frame))
    assert_same_fit(fit_batches(parts, target="price"), gramfit.fit(frame, "price"))
    encoded = [
        batch.set_column(1, "city", batch["city"].dictionary_encode())
        for batch in iterate_batches(2, LIBRARIES["arrow"](frame))
    ]
    expected = gramfit.fit(pa.Table.from_batches(encoded), "price")
    assert_same_fit(fit_batches(encoded, target="price"), expected)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda X, y, w: (np.where(X[4, 1] == X, np.nan, X), y), "NaN .* in row 4, column 1"),
        (lambda X, y, w: (X, np.where(y == y[2], np.inf, y)), "y has infinity in row 2"),
        (lambda X, y, w: (X, y, np.where(y == y[3], -1, 1)), "negative value in row 3"),
        (lambda X, y, w: (X[:, :2], y), "X has 2 columns, but it had 3"),
        (lambda X, y, w: (X, y[1:]), "X has 30 rows, but y has 29"),
        (lambda X, y, w: (X.astype(str), y), "X holds text"),
        (lambda X, y, w: X, "A batch must be"),
    ],
)
def test_an_invalid_batch_keeps_the_earlier_moments(backend, buffering, corrupt, message):
    X, y, w = make_drifting_data()
    valid = list(iterate_batches(30, X, y, w))
    stream = (batch for batch in [*valid[:3], corrupt(*valid[3]), *valid[3:]])
    with pytest.raises((ValueError, TypeError), match=f"In batch 3: .*{message}") as caught:
        fit_batches(stream, backend=backend)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.batch, error.moments.n_rows) == (3, np.count_nonzero(w[:90]))
    total = sum((gramfit.Moments.of(*batch) for batch in stream), error.moments)
    assert_same_fit(total.solve(), gramfit.fit(X, y, weights=w))


def test_errors_of_the_producer_pass_unchanged():
    def generate_then_fail():
        yield make_drifting_data()
        raise ValueError("no signal")

    with pytest.raises(ValueError, match=r"^no signal$"):
        fit_batches(generate_then_fail())


def test_invalid_arguments():
    for batches, options, message in [
        ([], {}, "no rows"),
        ([make_house_frame()], {}, "named by target="),
        (make_house_frame(), {"target": "price"}, "This one is a str"),
        ([make_house_frame()], {"target": "cost"}, "missing the column 'cost'"),
        ([make_house_frame()], {"target": "price", "weights": np.ones(120)}, "name of a column"),
        ([make_drifting_data()], {"solver": "cg"}, "needs the rows in memory"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            fit_batches(batches, **options)


def test_an_identifier_is_refused_early(monkeypatch):
    monkeypatch.setattr(schema_merging, "_MAX_UNCHECKED_LEVELS", 200)
    frame = make_house_frame(3000).assign(city=[f"id-{row}" for row in range(3000)])
    with pytest.raises(ValueError, match="In batch 2: Column 'city' has 300 levels in 300 rows"):
        fit_batches(iterate_batches(100, frame), target="price")
    with pytest.raises(ValueError, match="'city' has 90 levels in 90 rows"):
        fit_batches(iterate_batches(9, frame[:90]), target="price")
    # Each batch of a panel looks like an identifier, but the table does not.
    panel = make_house_frame(300).assign(city=[f"firm-{row % 50}" for row in range(300)])
    assert_same_fit(
        fit_batches(iterate_batches(50, panel), target="price"), gramfit.fit(panel, "price")
    )


@pytest.mark.parametrize("options", [{"cov": "HC3"}, {"clusters": "rooms"}], ids=str)
def test_robust_errors_need_a_second_pass(backend, options):
    frame = make_house_frame()
    fit = fit_batches(list(iterate_batches(25, frame)), target="price", backend=backend, **options)
    assert_same_errors(fit, gramfit.fit(frame, "price", **options))
    stream = iterate_batches(25, frame)
    with pytest.raises(ValueError, match="can be read only once"):
        fit_batches(stream, target="price", **options)
    assert len(list(stream)) == 5

    class SinglePass:
        def __iter__(self, stream=iterate_batches(25, frame)):  # noqa: B008
            return stream

    with pytest.raises(ValueError, match="can be read only once"):
        fit_batches(SinglePass(), target="price", **options)


@pytest.mark.parametrize("size", [500, 20_000])
def test_memory_does_not_grow_with_the_stream(backend, size):
    X = np.random.default_rng(0).normal(size=(size, 5))

    def measure_peak(n_rows):
        with measure_peak_memory() as usage:
            fit_batches(
                ((X + i, X[:, 0] ** 2) for i in range(n_rows // size)), backend=backend, threads=1
            )
        return usage.peak_bytes

    measure_peak(size)
    assert measure_peak(300_000) < measure_peak(60_000) + 1_000_000


def test_progress_bar(capsys):
    fit_batches(list(iterate_batches(60, *make_drifting_data())), progress=True)
    assert "4/4" in capsys.readouterr().err
