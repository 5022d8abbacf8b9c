"""Fits that look for performance cliffs: at tile and thread thresholds, or at random shapes."""

from collections.abc import Iterator

import numpy as np

from bench.baselines import least_squares
from bench.harness.benchmark import Benchmark
from bench.harness.shapes import LARGE_BYTES, LAYOUTS, Shape
from bench.suites.fit import make_fit_benchmark

# Either side of the vector widths and the register tiles, and of where kernels change over.
_TILE_EDGES = (3, 4, 5, 7, 8, 9, 10, 11, 15, 16, 17, 24, 25, 31, 32, 33, 47, 49, 63, 64, 65, 95, 97)
_PANEL_EDGES = (127, 128, 129, 191, 193, 255, 257)
_MAX_COLUMNS = 600


def make_benchmarks() -> Iterator[Benchmark]:
    shapes = {
        "columns": [
            Shape.make_large(columns, layout)
            for columns in (*_TILE_EDGES, *_PANEL_EDGES)
            for layout in LAYOUTS
        ],
        # In each pair, the first has a stride that maps every column or row to one cache set.
        "strides": [
            *(
                Shape(2**k + padding, 2 ** (25 - k), "F")
                for k in (22, 20, 18)
                for padding in (0, 1000)
            ),
            *(Shape(rows, 32, "F") for rows in (4096, 4200)),
            *(Shape(50_000, columns) for columns in (512, 520)),
            *(Shape.make_large(columns, "strided") for columns in (8, 32)),
        ],
        "threads": [Shape(250 << k, columns) for columns in (2, 8, 32) for k in range(11)],
        "targets": [Shape(200_000, 32, targets=count) for count in (2, 3, 8, 32, 128)],
    }
    for group, members in shapes.items():
        for shape in members:
            yield make_fit_benchmark(f"cliffs/{group}", shape, [least_squares.by_hand])


def draw_random_benchmarks(count: int, seed: int) -> Iterator[Benchmark]:
    rng = np.random.default_rng(seed)

    def draw_log_uniform(low: float, high: float) -> int:
        return int(np.exp(rng.uniform(np.log(low), np.log(high))))

    for _ in range(count):
        columns = draw_log_uniform(1, _MAX_COLUMNS)
        layout = str(rng.choice([*LAYOUTS, "strided"], p=[0.45, 0.45, 0.1]))
        dtype = str(rng.choice(["float64", "float32"], p=[0.7, 0.3]))
        large_rows = LARGE_BYTES // (columns * np.dtype(dtype).itemsize) + 1
        # Half are large, because that is where most targets apply.
        low, high = (
            (large_rows, 2 * large_rows) if rng.random() < 0.5 else (8 * columns, large_rows)
        )
        yield make_fit_benchmark(
            "random", Shape(draw_log_uniform(max(low, 20), high), columns, layout, dtype)
        )
