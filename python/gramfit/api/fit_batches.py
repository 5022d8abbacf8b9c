"""`gramfit.fit_batches`: one fit from any iterable of batches."""

from collections.abc import Generator, Iterable
from contextlib import closing
from operator import length_hint
from typing import Any

from gramfit.api.moments import Moments
from gramfit.core.errors import import_extra
from gramfit.core.hac import get_time_labels
from gramfit.core.huber import Huber
from gramfit.core.options import CovarianceSettings, FitOptions, validate_flag
from gramfit.design.labeled_moments import LabeledMoments
from gramfit.inputs.effects import make_effect_labels
from gramfit.inputs.label_lists import split_labels
from gramfit.inputs.lazy import is_lazy_source
from gramfit.inputs.roles import ColumnRoles
from gramfit.kernels import select_backend
from gramfit.pipeline import fit_source
from gramfit.results.fit import Fit
from gramfit.sources.errors import add_context
from gramfit.sources.formula import resolve_batch_formula
from gramfit.sources.selection import is_replayable, read_batches
from gramfit.sources.stream import StreamSource


def fit_batches(
    batches: Iterable[Any],
    *,
    target: Any = None,
    weights: Any = None,
    absorb: Any = None,
    intercept: bool = True,
    ridge: Any = 0.0,
    lasso: Any = 0.0,
    standardize: bool = False,
    loss: str | Huber = "squared",
    degree: int = 1,
    interactions: bool = True,
    positive: bool = False,
    missing: str = "raise",
    redundant: str = "share",
    cov: str | CovarianceSettings = "classical",
    clusters: Any = None,
    solver: str = "auto",
    backend: str = "auto",
    threads: int | None = None,
    progress: bool = False,
) -> Fit:
    """Fit the rows of all `batches`, holding only a few in memory at a time.

    Args:
        batches: Each is (X, y) or (X, y, weights), or else a data frame or an Arrow batch. A
            pyarrow dataset or a polars LazyFrame is read in batches.
        target: For frames, the name of y, a list of names, or a formula.
        weights: For frames, the name of a column.
        absorb: For frames, the names of the fixed effects. One pass is enough for them.
        cov: Robust errors read `batches` twice, so it must not be an iterator.
        loss: The Huber loss reads `batches` two or three times for each iteration.
        clusters: For frames, a column name or a list of them. Like `cov`, it takes a second pass.
        progress: Show a progress bar. This needs the extra gramfit[progress].

    The other keywords are those of `gramfit.fit`.

    Returns:
        The Fit that `gramfit.fit` returns for the same rows.

    Raises:
        ValueError, TypeError: For an invalid batch. The error's `batch` is its index, from 0, and
            its `moments` are the `Moments` of all the batches before it.
    """
    options = FitOptions(
        intercept=intercept,
        ridge=ridge,
        lasso=lasso,
        standardize=standardize,
        loss=loss,
        degree=degree,
        interactions=interactions,
        positive=positive,
        missing=missing,
        redundant=redundant,
        cov=cov,  # type: ignore[arg-type]
        solver=solver,
        threads=threads,
    )
    tqdm = import_extra("tqdm", "progress").tqdm if validate_flag("progress", progress) else None

    def read_with_progress() -> Generator[Any]:
        with closing(read_batches(batches, roles.required_columns)) as items:
            if tqdm is None:
                yield from items
                return
            count = None if is_lazy_source(batches) else length_hint(batches) or None
            with tqdm(items, total=count, unit=" batches") as bar:
                yield from bar

    def annotate_error(error: Exception, index: int, total: object) -> Exception:
        suffix = " Batches, and the rows of each, count from 0."
        attributes: dict[str, object] = {"batch": index}
        if absorb is None and isinstance(total, LabeledMoments | None):  # the first pass
            suffix += " This error's `moments` hold all earlier batches."
            attributes["moments"] = Moments(total or LabeledMoments(), options, backend)
        error = add_context(error, f"In batch {index}: ", suffix)
        vars(error).update(attributes)
        return error

    labels = split_labels("clusters", clusters) | get_time_labels(cov)
    roles = ColumnRoles(target, weights, labels | make_effect_labels(absorb))
    batches, roles, options = resolve_batch_formula(batches, roles, options)
    source = StreamSource(
        read_with_progress, is_replayable(batches), roles, options, annotate_error
    )
    return fit_source(source, options, select_backend(backend))
