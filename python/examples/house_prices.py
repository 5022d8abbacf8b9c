"""Fit a frame with a text column and missing values, print its summary, predict, and save it.

Run it as `python house_prices.py [MODEL.json]`. It needs pandas. Without a path, the model goes to
a temporary directory.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import gramfit

CITY_PREMIUM = {"Lille": 0.0, "Lyon": 60.0, "Paris": 240.0}


def generate_sales(row_count: int = 600) -> pd.DataFrame:
    """Return sales with price = 50 + 3.2 · area - 0.8 · age + the city's premium + noise."""
    rng = np.random.default_rng(7)
    sales = pd.DataFrame(
        {
            "area": rng.uniform(25, 160, row_count).round(),
            "age": pd.array(rng.integers(0, 90, row_count), "Int64"),
            "city": rng.choice(list(CITY_PREMIUM), row_count),
        }
    )
    noise = rng.normal(0, 25, row_count)
    sales["price"] = 50 + 3.2 * sales.area - 0.8 * sales.age + sales.city.map(CITY_PREMIUM) + noise
    return sales.mask(rng.random(sales.shape) < 0.02)


def main(path: Path) -> None:
    sales = generate_sales()
    print(sales.head(), end="\n\n")

    fit = gramfit.fit(sales, "price", missing="drop")
    print(f"{fit.n_dropped} of {len(sales)} rows have missing values and were dropped.\n")
    print(fit.summary(), end="\n\n")

    offers = pd.DataFrame({"city": ["Paris", "Lille"], "area": [45, 120], "age": [70, 5]})
    lower, upper = fit.interval(offers, level=0.95)
    print("Predicted prices, with 95% prediction intervals:")
    print(offers.assign(price=fit.predict(offers), lower=lower, upper=upper).round(1), end="\n\n")

    fit.save(path)
    same = np.array_equal(gramfit.load(path).predict(offers), fit.predict(offers))
    print(f"Saved {path.stat().st_size:,} bytes to {path}. Same predictions after loading: {same}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(directory, "house_prices.json"))
