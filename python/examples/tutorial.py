"""From one variable to the normal equation, on synthetic house prices. See docs/tutorial.md.

Usage: python tutorial.py [OUTPUT_DIRECTORY]
"""

import sys
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

import gramfit
from gramfit import GradientDescent, plot


def create_panels(count: int) -> Any:
    return plt.subplots(1, count, figsize=(9, 3.6), layout="constrained")[1]


def generate_houses(count: int = 80) -> tuple[np.ndarray, np.ndarray]:
    """Return X (area in m², number of rooms) and the price in thousands."""
    rng = np.random.default_rng(7)
    area = rng.uniform(40, 260, count)
    rooms = np.clip(np.rint(2 + area / 110 + rng.normal(0, 1.2, count)), 1, 7)
    price = 20 + 4.1 * area - 0.008 * area**2 + 22 * rooms + rng.normal(0, 15, count)
    return np.column_stack([area, rooms]), price


def show_one_variable() -> None:
    x, y = np.arange(1.0, 7.0), np.array([13.0, 14, 20, 21, 25, 30])
    print(
        "J at zero:", gramfit.cost(x, y, [0, 0]), " its gradient:", gramfit.gradient(x, y, [0, 0])
    )
    solver = GradientDescent(learning_rate=0.03, scaling=None)
    fit = gramfit.fit(x, y, solver=solver)
    print(f"θ = {fit.theta.round(4)} after {fit.iterations} steps, J = {fit.cost:.4g}")
    left, middle, right = create_panels(3)
    plot.line(fit, x, y, ax=left)
    plot.cost(fit, ax=middle)
    plot.contour(fit, ax=right)


def show_feature_scaling() -> None:
    X, price = generate_houses()
    unscaled = GradientDescent(scaling=None)
    scaled_X = gramfit.scaling(X, "std").apply(X)
    for ax, features, title in zip(
        create_panels(2), (X, scaled_X), ("as given", "scaled"), strict=True
    ):
        fit = gramfit.fit(features - features.mean(axis=0), price, solver=unscaled)
        print(f"{title}: {fit.iterations:,} steps")
        # Equal ranges on both axes show the conditioning that determines the step count.
        half_range = 1.3 * np.abs(fit.coef).max()
        plot.contour(fit, limits=[(c - half_range, c + half_range) for c in fit.coef], ax=ax)
        ax.set(title=f"{title}: {fit.iterations:,} steps", aspect="equal")
        ax.set(xlabel="coefficient of area", ylabel="coefficient of rooms")
    print(gramfit.fit(X, price, solver="gd"))


def show_learning_rates() -> None:
    sweep = gramfit.try_learning_rates(*generate_houses())
    print(sweep)
    plot.cost(sweep, ax=create_panels(1))


def show_polynomial() -> None:
    X, price = generate_houses()
    linear = gramfit.fit(X, price, solver="gd")
    quadratic = gramfit.fit(X, price, degree=2, interactions=False, solver="gd")
    print(f"R² rises from {linear.r2:.3f} to {quadratic.r2:.3f}, in {quadratic.iterations:,} steps")
    left, right = create_panels(2)
    plot.residuals(linear, X, price, column=0, ax=left).set(title="degree 1", xlabel="area")
    plot.line(quadratic, X, price, kind="prediction", ax=right)
    right.set(title="degree 2", xlabel="area", ylabel="price, at the mean number of rooms")


def show_normal_equation() -> None:
    X, price = generate_houses()
    descent = gramfit.fit(X, price, degree=2, interactions=False, solver="gd")
    normal = gramfit.fit(X, price, degree=2, interactions=False)
    print(f"Descent is within {np.abs(descent.theta / normal.theta - 1).max():.0e} of:")
    print(normal.summary())


def main(output_directory: Path) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    for show_section in (
        show_one_variable,
        show_feature_scaling,
        show_learning_rates,
        show_polynomial,
        show_normal_equation,
    ):
        name = show_section.__name__.removeprefix("show_")
        print(f"\n== {name.replace('_', ' ')}")
        show_section()
        if plt.get_fignums():
            plt.savefig(output_directory / f"{name}.png", dpi=80)
            plt.close()


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "."))
