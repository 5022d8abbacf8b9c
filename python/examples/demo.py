"""Fit a real data set, then compare the speed with scikit-learn's on a million generated rows."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.datasets import load_diabetes
from sklearn.linear_model import LinearRegression

import gramfit

ROWS, COLUMNS = 1_000_000, 32
REPETITIONS = 3
PAUSE_SECONDS = 0.2  # BLAS threads spin after a call, and would slow the next one


def measure_best_time(fit: Callable[[], Any]) -> tuple[float, Any]:
    time.sleep(PAUSE_SECONDS)
    times = []
    for _ in range(REPETITIONS):
        start = time.perf_counter()
        model = fit()
        times.append(time.perf_counter() - start)
    return min(times), model


def show_diabetes() -> None:
    print("Diabetes progression after one year (Efron, Hastie, Johnstone and Tibshirani, 2004)\n")
    patients = load_diabetes(scaled=False, as_frame=True).frame
    fit = gramfit.fit(patients, "target")
    print(fit.summary())
    predicted, observed = fit.predict(patients)[0], patients["target"][0]
    print(f"\nThe first patient: {predicted:.1f} predicted, {observed:.0f} observed.")


def compare_speed() -> None:
    print(f"\nTiming on {ROWS:,} generated rows of {COLUMNS} columns, best of {REPETITIONS}\n")
    rng = np.random.default_rng(0)
    X = rng.standard_normal((ROWS, COLUMNS))
    y = 3 + X @ rng.standard_normal(COLUMNS) + rng.standard_normal(ROWS)

    gramfit_seconds, fit = measure_best_time(lambda: gramfit.fit(X, y))
    print(f"  {f'gramfit ({fit.backend})':<16}{gramfit_seconds * 1e3:>9.1f} ms", flush=True)
    sklearn_seconds, model = measure_best_time(lambda: LinearRegression().fit(X, y))
    print(f"  {'scikit-learn':<16}{sklearn_seconds * 1e3:>9.1f} ms")

    max_difference = np.abs(fit.theta - np.append(model.intercept_, model.coef_)).max()
    print(f"\ngramfit ran at {sklearn_seconds / gramfit_seconds:.1f}x the speed.")
    print(f"The answers differ by {max_difference:.0e} at most.")
    print("`make bench` times the faster peers too.")


if __name__ == "__main__":
    show_diabetes()
    compare_speed()
