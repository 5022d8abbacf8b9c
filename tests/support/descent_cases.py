"""Inputs for gradient descent, as (X, y, options)."""

import numpy as np

X_BOOK, Y_BOOK = np.arange(1.0, 7.0), np.array([13.0, 14, 20, 21, 25, 30])
K = np.arange(12)
A, B = K % 5, K * K % 7


HARD = {
    "unscaled": (np.linspace(500, 4000, 12), 3.0 * K + B, {}),
    "mixed units": (np.c_[A * 2.0**20, B / 2**10], 3 + 2 * A + 5 * B, {}),
    "large offset": (1_750_000_000.0 + K, 20 + K / 4, {}),
    "offset in y": (np.c_[A, B], 1e9 + A - B + K % 2, {}),
    "offset in y, no intercept": (np.c_[A - 2, B - 2, K - 5], 1e9 + K % 2, {"intercept": False}),
    "nanoseconds": (np.c_[1_750_000_000_000_000_000 + K * 86_400_000_000_000, B], K + 2 * B, {}),
    "float32": (np.c_[9950 + A, 9950 + B].astype(np.float32), 7 + 2.0 * A - B, {}),
    "tiny": (np.c_[A, B] * 1e-170, K * 1.0, {}),
    "huge": (np.c_[A, B] * 1e170, K * 1e100, {}),
    "light weights": (np.c_[A, B], K, {"weights": (1 + K) * 1e-30}),
    "no intercept": (np.c_[np.ones(12), A, B * 1e5], K, {"intercept": False}),
    "ridge on small units": (np.c_[A * 1e-6, B], K, {"ridge": 2.0}),
    "quadratic": ((K - 4) * 1000, A, {"degree": 2}),
    "polynomial with ridge": (np.c_[A - 2, B - 2], K, {"degree": 2, "ridge": 1.0}),
}


REDUNDANT = {
    "kelvin": (np.c_[1.7 * K, 1.7 * K + 273.15], 4 + 3.4 * K + B, {}),
    "other units": (np.c_[A, B, A * 1000.0], K, {}),
    "float32": (np.c_[A / 7, B, A / 7 * 0.3].astype(np.float32), K, {}),
    "dummy trap": (np.eye(3)[K % 3], np.array([10.0, 20, 60])[K % 3], {}),
    "constant": (np.c_[np.full(12, 0.1), A], K, {"weights": 1 + B / 3}),
    "constant up to rounding": (np.c_[np.where(K % 2, 0.3, 0.1 + 0.2), A], K, {}),
    "zero column": (np.c_[np.zeros(12), A], K, {"intercept": False}),
    "square of a sign": (np.c_[K % 2 - 0.5, A - 2], K, {"degree": 2}),
    "wide": (np.c_[A, B, K, K % 3, K % 2][:3], K[:3] ** 3, {}),
}
