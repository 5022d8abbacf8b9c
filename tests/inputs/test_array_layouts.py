"""Arrays as users hold them give the same fit as clean ones, and are never changed."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import exact
import gramfit
from kernel_cases import LAYOUTS
from peak_memory import measure_peak_memory

rng = np.random.default_rng(0)
X, y, WEIGHTS = (rng.integers(1, 100, (40, width)) * 1.0 for width in (5, 1, 1))
EXPECTED = exact.solve_least_squares(X, y[:, 0], WEIGHTS[:, 0])


def make_unaligned(a):
    copy = np.zeros(a.nbytes + 1, np.uint8)[1:].view(a.dtype).reshape(a.shape)
    copy[:] = a
    return copy


def make_record_field(a):
    records = np.zeros(a.shape, [("flag", "u1"), ("value", "f8")])
    records["value"] = a
    return records["value"]


DTYPES = ["f2", "f4", "g", "i1", "u1", "i2", "i4", "u4", "i8", "u8", "q", ">f8", ">f4", ">i8", "O"]
FORMS = {
    **LAYOUTS,
    **{dtype: lambda a, dtype=dtype: a.astype(dtype) for dtype in DTYPES},
    "read-only": lambda a: np.frombuffer(a.tobytes()).reshape(a.shape),
    "unaligned": make_unaligned,
    "record field": make_record_field,
    "masked, empty mask": lambda a: np.ma.masked_array(a, False),
    "list": np.ndarray.tolist,
    "tuples": lambda a: tuple(map(tuple, a.tolist())),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_exact_fit(backend, form):
    arguments = [FORMS[form](values.copy()) for values in (X, y, WEIGHTS)]
    fit = gramfit.fit(arguments[0], arguments[1], weights=arguments[2], backend=backend)
    exact.assert_within_error_bound(fit.intercept[0], fit.coef[0], EXPECTED)
    assert_allclose(
        fit.predict(arguments[0])[:, 0], EXPECTED.intercept + X @ EXPECTED.coef, rtol=1e-12
    )
    cost = gramfit.cost(
        arguments[0], arguments[1], fit.theta, weights=arguments[2], backend=backend
    )
    assert_allclose(cost, EXPECTED.cost, rtol=1e-12)
    for after, before in zip(arguments, (X, y, WEIGHTS), strict=True):
        assert np.array_equal(after, before)


def test_memory_mapped(backend, tmp_path):
    np.save(tmp_path / "X.npy", X)
    mapped = np.load(tmp_path / "X.npy", mmap_mode="r")
    fit = gramfit.fit(mapped, y[:, 0], weights=WEIGHTS[:, 0], backend=backend)
    exact.assert_within_error_bound(fit.intercept, fit.coef, EXPECTED)


def test_booleans_and_broadcast_weights(backend):
    flags, target = X > 50, y[:, 0] > 50
    fit = gramfit.fit(flags, target, weights=np.broadcast_to(2.0, 40), backend=backend)
    exact.assert_within_error_bound(
        fit.intercept, fit.coef, exact.solve_least_squares(flags * 1, target * 1)
    )


def test_overlapping_windows(backend):
    windows = np.lib.stride_tricks.sliding_window_view(X.ravel()[:45], 6)
    fit = gramfit.fit(windows, y[:, 0], backend=backend)
    expected = exact.solve_least_squares(windows, y[:, 0])
    exact.assert_within_error_bound(fit.intercept, fit.coef, expected)
    assert gramfit.cost(windows, y[:, 0], fit.theta, backend=backend) == pytest.approx(
        expected.cost
    )


@pytest.mark.parametrize("dtype", ["f8", "f4", ">f4", "i1"])
def test_a_large_array_is_not_copied(backend, dtype):
    rows = 1_200_000
    values = np.random.default_rng(1).integers(-99, 99, (rows, 9), np.int8).astype(dtype)
    values[rows // 2 :, :4] //= 8
    gramfit.fit(values[:999, :8], values[:999, 8], backend=backend)
    with measure_peak_memory() as usage:
        fit = gramfit.fit(values[:, :8], values[:, 8], backend=backend, threads=2)
    assert usage.peak_bytes < values.size * 8 / 2
    A = np.column_stack([np.ones(rows), values])
    moments = A.T @ A
    assert_allclose(fit.theta, np.linalg.solve(moments[:-1, :-1], moments[:-1, -1]), 0, 1e-11)
