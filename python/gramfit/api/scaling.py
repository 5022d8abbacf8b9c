"""The center and scale of each column, as gradient descent uses them."""

from typing import Any

import numpy as np

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.options import FitOptions, check_choice
from gramfit.design.dense import DenseDesign
from gramfit.design.selection import make_design
from gramfit.inputs.read import read_dataset, read_prediction_dataset
from gramfit.inputs.roles import ColumnRoles
from gramfit.kernels import select_backend
from gramfit.results.scaling import Scaling


def scaling(
    X: Any,
    method: str = "std",
    *,
    weights: Any = None,
    missing: str = "raise",
    backend: str = "auto",
    threads: int | None = None,
) -> Scaling:
    """Compute the mean and scale of each column of X.

    Args:
        X: The columns, in any in-memory form that `fit` takes.
        method: "std" for the standard deviation, with divisor Σ w, or "range" for max - min.
        weights, missing, backend, threads: As in `fit`.

    Returns:
        A Scaling with `center`, `scale` and `apply`. A constant column has a scale of 1.

    Raises:
        ValueError: If `method` is unknown, a value is not finite, or no row is active.
    """
    check_choice("method", method, ("std", "range"))
    options, loaded_backend = FitOptions(missing=missing, threads=threads), select_backend(backend)
    dataset = read_prediction_dataset(X, None, missing)
    if weights is not None:
        roles = ColumnRoles(np.broadcast_to(0.0, dataset.n_rows), weights)
        dataset = read_dataset(X, roles, missing=missing)
    terms = options.get_terms(dataset.schema.n_variables)
    arguments = dataset, terms, loaded_backend, options.threads
    # DenseDesign can center every column, so its variances do not cancel under uneven weights.
    statistics = DenseDesign(*arguments).compute_column_statistics()
    scale = np.ldexp(np.sqrt(statistics.variance), statistics.transform.design_exponent)[1:]
    if method == "range":
        identity = ColumnTransform.make_identity(terms, 0)
        minimum, maximum = make_design(*arguments).compute_column_range(identity)
        scale = (maximum - minimum)[1:]
    center = statistics.compute_data_mean()
    return Scaling(center, np.where(scale > 0, scale, 1.0), dataset.schema, missing)
