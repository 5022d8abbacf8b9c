"""The shape of a benchmark's data, and the sizes that the suites share."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

MB = 10**6
GB = 10**9
LARGE_BYTES = 200 * MB  # well beyond any cache
LAYOUTS = ("C", "F")

_SMOKE_ROWS = 2000
_SMOKE_COLUMNS = 40


@dataclass(frozen=True)
class Shape:
    rows: int
    columns: int
    layout: str = "C"  # "C", "F", "strided" or "csr"
    dtype: str = "float64"
    condition: float = 1.0
    weighted: bool = False
    targets: int = 1
    degree: int = 1
    intercept: bool = True

    @classmethod
    def make_large(
        cls, columns: int, layout: str = "C", dtype: str = "float64", **overrides: Any
    ) -> Shape:
        """Return the shape with the fewest thousands of rows for which X has LARGE_BYTES."""
        rows = math.ceil(LARGE_BYTES / (columns * np.dtype(dtype).itemsize) / 1000) * 1000
        return cls(rows, columns, layout, dtype, **overrides)

    @property
    def terms(self) -> int:
        return math.comb(self.columns + self.degree, self.degree) - 1

    @property
    def x_bytes(self) -> int:
        return self.rows * self.columns * np.dtype(self.dtype).itemsize

    @property
    def read_bytes(self) -> int:
        """The size of X, y and the weights."""
        return self.x_bytes // self.columns * (self.columns + self.targets + self.weighted)

    def shrink(self) -> Shape:
        """Return a small shape of the same kind, for warm-up and smoke runs."""
        if self.columns >= self.rows:
            return replace(self, rows=min(self.rows, 30), columns=min(self.columns, 200))
        rows, columns = min(self.rows, _SMOKE_ROWS), min(self.columns, _SMOKE_COLUMNS)
        return replace(self, rows=rows, columns=columns)

    def limit(self, max_bytes: int) -> Shape:
        """Return this shape with X reduced to about `max_bytes`, if it is dense and tall."""
        rows = max(self.rows * max_bytes // self.x_bytes, 5 * self.columns, 1000) // 1000 * 1000
        return self if self.layout == "csr" else replace(self, rows=min(self.rows, rows))

    def __str__(self) -> str:
        parts = [
            f"{self.rows}x{self.columns}-{self.layout}",
            self.dtype != "float64" and self.dtype,
            self.condition > 1 and f"cond1e{math.log10(self.condition):.0f}",
            self.weighted and "weighted",
            self.targets > 1 and f"{self.targets}targets",
            self.degree > 1 and f"degree{self.degree}",
            not self.intercept and "no-intercept",
        ]
        return "-".join(part for part in parts if part)


def count_gram_flops(shape: Shape) -> int:
    """Count the operations for one triangle of XᵀX, and Xᵀy."""
    return shape.rows * shape.terms * (shape.terms + 1 + 2 * shape.targets)


def count_product_flops(shape: Shape) -> int:
    """Count the operations for one product of X with a vector."""
    return 2 * shape.rows * shape.terms
