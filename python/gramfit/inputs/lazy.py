"""Type tests for input whose rows are not in memory. None of them imports a library."""

import sys

from gramfit.inputs.libraries import is_instance


def is_lazy_collection(X: object) -> bool:
    """Return whether X has a Dask graph. An xarray object has one only if it is chunked."""
    return (
        hasattr(X, "__dask_graph__")
        and "dask" in sys.modules
        and sys.modules["dask"].is_dask_collection(X)
    )


def is_arrow_source(X: object) -> bool:
    """Return whether X is a pyarrow dataset, fragment, scanner or batch reader."""
    return type(X).__module__.startswith("pyarrow") and any(
        hasattr(X, name) for name in ("scanner", "projected_schema", "read_next_batch")
    )


def is_lazy_frame(X: object) -> bool:
    return is_instance(X, "polars", "LazyFrame")


def is_lazy_source(X: object) -> bool:
    return is_arrow_source(X) or is_lazy_frame(X)
