"""Fits and predictions on Dask collections, in this process and on a cluster of two workers."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose

import exact
import gramfit
from in_memory import assert_same_errors, assert_same_fit, make_drifting_data, make_house_frame


def make_unknown_chunks(values, chunks):
    array = da.from_array(values, chunks)
    return array[da.ones(len(values), dtype=bool, chunks=array.chunks[:1])]


def make_series(values, count):
    return dd.from_pandas(pd.Series(values), npartitions=count)


X_FORMS = {
    "rows": lambda X: da.from_array(X, (20, 3)),
    "tiles": lambda X: da.from_array(X, (70, 2)),
    "one block": lambda X: da.from_array(X, -1),
    "empty blocks": lambda X: da.from_array(X, ((0, 100, 0, 1, 139, 0), 3)),
    "unknown": lambda X: make_unknown_chunks(X, (70, 2)),
}
Y_FORMS = {
    "array": lambda y: da.from_array(y, 20),
    "unknown": lambda y: make_unknown_chunks(y, 70),
    "unknown and different": lambda y: make_unknown_chunks(y, 60),
    "series": lambda y: make_series(y, 4),
    "in memory": lambda y: y,
    "list": lambda y: y.tolist(),
}


@pytest.mark.parametrize("x_form", X_FORMS)
@pytest.mark.parametrize("y_form", Y_FORMS)
def test_arrays_however_they_are_chunked(x_form, y_form):
    X, y, w = make_drifting_data()
    fit = gramfit.fit(X_FORMS[x_form](X), Y_FORMS[y_form](y), weights=Y_FORMS[y_form](w))
    assert_same_fit(fit, gramfit.fit(X, y, weights=w))


def test_error_bound_and_deterministic_reduction(backend):
    X, y, _ = make_drifting_data(70)
    lazy = da.from_array(X, (1, 3)), da.from_array(y, 1)
    fit = gramfit.fit(*lazy, degree=2, backend=backend)
    exact.assert_within_error_bound(
        fit.intercept, fit.coef, exact.solve_least_squares(X, y, degree=2)
    )
    with dask.config.set(scheduler="sync"):
        assert (gramfit.fit(*lazy, degree=2, backend=backend).theta == fit.theta).all()


def test_one_column_several_targets_and_masks(backend):
    X, y, _ = make_drifting_data()
    x, Y = np.ma.masked_greater(X[:, 0], 45), np.column_stack([y, y * y])
    lazy = da.from_array(x, 50), da.from_array(Y, (80, 1))
    fit = gramfit.fit(*lazy, missing="drop", backend=backend)
    assert_same_fit(fit, gramfit.fit(x, Y, missing="drop"))
    assert_allclose(fit.predict(lazy[0]).compute(), fit.predict(x))


@pytest.mark.parametrize("options", [{"cov": "HC3"}, {"clusters": "rooms"}], ids=str)
def test_robust_errors(backend, options):
    frame = make_house_frame()
    lazy = dd.from_pandas(frame, npartitions=10).query("area > 40 and (index < 20 or index > 50)")
    fit = gramfit.fit(lazy, "price", backend=backend, **options)
    assert_same_errors(fit, gramfit.fit(lazy.compute(), "price", **options))


def test_clusters_with_arrays():
    X, y, _ = make_drifting_data()
    labels = [f"firm {row % 7}" for row in range(len(y))]
    for clusters in (labels, np.array(labels), make_series(labels, 5)):
        fit = gramfit.fit(da.from_array(X, (50, 3)), y, clusters=clusters)
        assert_same_errors(fit, gramfit.fit(X, y, clusters=labels))


def test_frames_with_named_or_separate_y():
    frame = make_house_frame()
    lazy, expected = dd.from_pandas(frame, npartitions=3), gramfit.fit(frame, "price")
    X = lazy.drop(columns="price")
    shifted = dd.from_pandas(frame, chunksize=45).price
    for y in (
        lazy.price,
        shifted,
        shifted.clear_divisions(),
        make_series(frame.price, 7),
        frame.price,
    ):
        assert_same_fit(gramfit.fit(X, y), expected)
    assert_same_fit(gramfit.fit(X, lazy.price.values), expected)
    assert_same_fit(gramfit.fit(lazy.astype({"city": "category"}), "price"), expected)
    assert_same_fit(gramfit.Moments.of(lazy, "price").solve(), expected)
    assert_same_fit(gramfit.fit(lazy.area, lazy.price), gramfit.fit(frame.area, frame.price))
    with pytest.raises(ValueError, match="indexes of X and y disagree"):
        gramfit.fit(X, dd.from_pandas(frame.price[::-1], npartitions=3, sort=False))


def test_errors_give_the_position():
    X, y, _ = make_drifting_data()
    X[205, 2] = np.nan
    with pytest.raises(ValueError, match="in row 205, column 2"):
        gramfit.fit(da.from_array(X, (20, 3)), y)
    with pytest.raises(ValueError, match=r"In partition 10: .* in row 5, column 2"):
        gramfit.fit(make_unknown_chunks(X, (20, 3)), make_unknown_chunks(y, 20))
    with pytest.raises(ValueError, match="X has 240 rows, but y has 239"):
        gramfit.fit(make_unknown_chunks(X[:, :2], (20, 2)), make_unknown_chunks(y[1:], 20))
    with pytest.raises(ValueError, match="1 or 2 dimensions"):
        gramfit.fit(da.ones((4, 2, 2)), y)
    with pytest.raises(TypeError, match="must be a Dask array"):
        gramfit.fit(dask.delayed(X), y)


def test_each_block_is_computed_once():
    calls = []
    X = da.from_array(make_drifting_data()[0], (60, 3)).map_blocks(
        lambda block: calls.append(1) or block, meta=np.empty((0, 0))
    )
    gramfit.fit(X, X[:, 0] ** 2)
    assert len(calls) == 4


def test_predict_stays_lazy(backend):
    X, y, _ = make_drifting_data()
    fit, calls = gramfit.fit(X, y, degree=2, backend=backend), []
    for form in X_FORMS.values():
        lazy = form(X).map_blocks(lambda block: calls.append(1) or block, meta=np.empty((0, 0)))
        predicted = fit.predict(lazy)
        assert isinstance(predicted, da.Array)
        assert not calls
        assert_allclose(predicted.compute(), fit.predict(X))
        calls.clear()
    with pytest.raises(ValueError, match="X has 2 columns, but the fit has 3"):
        fit.predict(da.ones((5, 2)))


def test_predict_on_frames():
    frame = make_house_frame().set_axis(np.arange(120) * 3)
    lazy = dd.from_pandas(frame.iloc[:, ::-1], npartitions=3)
    fit, both = gramfit.fit(frame, "price"), gramfit.fit(frame, ["price", "area"])
    assert_allclose(lazy.assign(guess=fit.predict(lazy)).compute().guess, fit.predict(frame))
    assert list(both.predict(lazy).columns) == ["price", "area"]
    assert_allclose(both.predict(lazy).compute(), both.predict(frame))
    with pytest.raises(ValueError, match="missing the column 'city'"):
        fit.predict(lazy.drop(columns="city"))


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        scheduler_port=0,
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    ) as started:
        yield started


@pytest.fixture
def client(cluster):
    with Client(cluster) as connected:
        yield connected


def make_random_arrays(n_blocks, rows):
    X = da.random.default_rng(0).normal(size=(n_blocks * rows, 4), chunks=(rows, 4))
    return X, X[:, 0] ** 3 + X[:, 1]


def test_only_moments_are_transferred(client, backend):
    def get_received_bytes(dask_worker):
        return sum(transfer["total"] for transfer in dask_worker.transfer_incoming_log)

    def generate_block(rows):
        return np.random.default_rng(rows[0]).normal(size=(len(rows), 4))

    # Blocks that Dask can fuse with the task that reads them. It may move others to balance work.
    rows = da.arange(120_000, chunks=10_000)
    X = rows.map_blocks(generate_block, new_axis=1, chunks=(10_000, 4), meta=np.empty((0, 4)))
    y = X.map_blocks(lambda block: block[:, 0] ** 3, drop_axis=1, meta=np.empty(0))
    before = sum(client.run(get_received_bytes).values())
    fit = gramfit.fit(X, y, cov="HC1", backend=backend)
    assert (
        sum(client.run(get_received_bytes).values()) - before < 10_000 * 8
    )  # less than one block of y
    assert_same_errors(fit, gramfit.fit(*dask.compute(X, y, scheduler="sync"), cov="HC1"))


def test_a_frame_on_the_cluster(client):
    frame = make_house_frame()
    lazy = dd.from_pandas(frame, npartitions=4)
    fit = gramfit.fit(lazy, "price")
    assert_same_fit(fit, gramfit.fit(frame, "price"))
    assert_allclose(fit.predict(lazy).compute(), fit.predict(frame))


def test_a_peer_to_peer_shuffle_keeps_rows_paired(client):
    frame = make_house_frame()
    shuffled = dd.from_pandas(frame, npartitions=4).shuffle("rooms", shuffle_method="p2p")
    fit = gramfit.fit(shuffled[["area"]], shuffled.price)
    assert_same_fit(fit, gramfit.fit(frame[["area"]], frame.price))
    with pytest.raises(ValueError, match="row order undefined"):
        gramfit.fit(shuffled[["area"]], frame.price.to_numpy())
    rechunked = da.from_array(frame[["area", "rooms"]].values, (60, 1)).rechunk(
        (30, 2), method="p2p"
    )
    fit = gramfit.fit(rechunked, frame.price.to_numpy())
    assert_allclose(fit.theta, gramfit.fit(frame[["area", "rooms"]], frame.price).theta)


def test_killing_a_worker_changes_nothing(client, tmp_path):
    X, y = make_random_arrays(16, 100)
    expected, workers = gramfit.fit(X, y), set(client.run(os.getpid).values())

    def block_on_third_partition(block):
        """Block a worker in its third partition until the file named go exists."""
        (tmp_path / f"{os.getpid()}-{time.monotonic_ns()}").touch()
        while len(list(tmp_path.glob(f"{os.getpid()}-*"))) > 2 and not (tmp_path / "go").exists():
            time.sleep(0.01)
        return block

    with ThreadPoolExecutor(1) as pool:
        fit = pool.submit(gramfit.fit, X.map_blocks(block_on_third_partition, meta=X._meta), y)
        try:
            killed_pid, deadline = min(workers), time.monotonic() + 60
            while len(list(tmp_path.glob(f"{killed_pid}-*"))) < 3:
                assert time.monotonic() < deadline
                time.sleep(0.01)
            assert not fit.done()
            os.kill(killed_pid, signal.SIGKILL)
        finally:
            (tmp_path / "go").touch()
        assert (fit.result(60).theta == expected.theta).all()
    client.wait_for_workers(2, timeout=60)
    assert killed_pid not in client.run(os.getpid).values()
