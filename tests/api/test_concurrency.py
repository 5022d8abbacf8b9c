"""Threads, fork, Ctrl-C and requests that are too large."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gramfit
from fresh_process import run_in_subprocess
from peak_memory import measure_peak_memory


def make_data(rows, columns, noise=1.0):
    rng = np.random.default_rng(columns)
    X = rng.random((rows, columns))
    return X, X.sum(axis=1) + noise * rng.random(rows)


@pytest.mark.parametrize("shape", [(1_000_001, 4), (110_000, 40), (9000, 270)])
@pytest.mark.parametrize("noise", [10.0, 1e-7])
def test_any_thread_count_gives_the_same_bits(backend, shape, noise):
    if backend == "numpy":
        pytest.skip("BLAS results depend on its thread count")
    X, y = make_data(*shape, noise)

    def compute_result_bytes(threads):
        options = {"backend": backend, "threads": threads}
        fit = gramfit.fit(X, y, **options)
        gradient = gramfit.gradient(X, y, fit.theta, **options)
        return np.r_[fit.theta, fit.cost, gradient, fit.predict(X)].tobytes()

    assert len({compute_result_bytes(threads) for threads in (1, 2, 7)}) == 1


def test_concurrent_calls(backend):
    cases = [
        make_data(rows, columns) for rows, columns in [(30, 2), (5000, 9), (600_000, 3), (900, 70)]
    ]

    def compute_results(case):
        fit = gramfit.fit(*case, backend=backend, threads=2)
        return np.r_[
            fit.theta, fit.predict(case[0][:99]), gramfit.cost(*case, fit.theta, backend=backend)
        ]

    sequential = [compute_results(case) for case in cases]
    with ThreadPoolExecutor(8) as pool:
        for actual, expected in zip(
            pool.map(compute_results, cases * 5), sequential * 5, strict=True
        ):
            np.testing.assert_allclose(actual, expected, rtol=1e-12)


@pytest.mark.skipif(sys.platform != "linux", reason="requires high-resolution CPU clocks")
def test_small_inputs_start_no_thread(backend):
    """Process CPU time includes native threads, even those that have exited."""
    code = """
        import time, numpy as np, gramfit
        def measure_other_threads(row_count, repetitions):
            X = np.random.default_rng(0).random((row_count, 9))
            start = time.process_time() - time.thread_time()
            for _ in range(repetitions):
                gramfit.fit(X[:, 1:], X[:, 0], threads=4).predict(X[:, 1:])
            return time.process_time() - time.thread_time() - start
        print(measure_other_threads(2000, 200), measure_other_threads(1_000_000, 2))
    """
    output = run_in_subprocess(code, GRAMFIT_BACKEND=backend, OPENBLAS_NUM_THREADS="1")
    small_seconds, large_seconds = map(float, output.split())
    assert small_seconds < 5e-4
    if backend != "numpy":  # positive control; the numpy backend leaves threading to BLAS
        assert large_seconds > 5e-4


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_child_forked_during_a_fit_can_fit(backend):
    code = """
        import os, signal, threading, numpy as np, gramfit
        X = np.random.default_rng(0).random((600_000, 8))
        def fit_theta():
            return gramfit.fit(X[:, 1:], X[:, 0], threads=2).theta
        expected = fit_theta()
        busy = threading.Thread(target=lambda: [fit_theta() for _ in range(3)])
        busy.start()
        child = os.fork()
        if not child:
            signal.alarm(100)
            os._exit(0 if np.allclose(fit_theta(), expected, rtol=1e-12) else 1)
        print(os.waitpid(child, 0)[1])
        busy.join()
    """
    assert run_in_subprocess(code, GRAMFIT_BACKEND=backend) == "0\n"


@pytest.mark.skipif(os.name != "posix", reason="signals are sent the POSIX way")
@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_stops_a_long_fit(backend, threads):
    """Sliding windows give a long fit in little memory. CPU time is independent of load."""
    code = f"""
        import os, signal, threading, time, numpy as np, gramfit
        signal.signal(signal.SIGINT, signal.default_int_handler)
        series = np.random.default_rng(0).random(6_000_000)
        X = np.lib.stride_tricks.sliding_window_view(series[1:], 1000)
        y = series[:len(X)]
        gramfit.fit(X[:999, :3], y[:999])
        sent = []
        def interrupt():
            start = time.process_time()
            while time.process_time() < start + 0.6:
                time.sleep(0.01)
            sent.append(time.process_time())
            os.kill(os.getpid(), signal.SIGINT)
        threading.Thread(target=interrupt).start()
        try:
            gramfit.fit(X, y, solver="normal", threads={threads})
        except KeyboardInterrupt:
            print(time.process_time() - sent[0])
        assert gramfit.fit([1, 2, 3], [2, 4, 6]).coef[0] == 2
    """
    assert (
        float(run_in_subprocess(code, GRAMFIT_BACKEND=backend, OPENBLAS_NUM_THREADS="1")) < threads
    )


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        (100, {"degree": 10}, "46,897,636,623,980 terms, and the limit is 10,000"),
        (50_000, {"solver": "normal", "degree": 2, "interactions": False}, "100,000 terms"),
    ],
)
def test_an_oversized_request_is_refused_before_allocating(backend, columns, options, message):
    X, y = make_data(3, columns)
    gramfit.fit(X[:, 0], y, backend=backend)
    with measure_peak_memory() as usage, pytest.raises(ValueError, match=message):
        gramfit.fit(X, y, backend=backend, **options)
    assert usage.peak_bytes < 5e6
