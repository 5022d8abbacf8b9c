"""Errors about a source, and the position of a batch in errors about its rows."""

from dataclasses import replace

from gramfit.core.errors import CellError

NOT_REPLAYABLE_MESSAGE = (
    "Robust standard errors need a second pass over the rows, but this source can be read only "
    "once. Pass one that can be read again, such as a list of batches, a pyarrow dataset or a "
    "polars LazyFrame, or leave out cov and clusters."
)


class EmptySourceError(ValueError):
    """A pass over a source produced no batch."""


class ReplayError(ValueError):
    """A later pass over a source failed to read the rows of the first."""


def add_context(error: Exception, prefix: str = "", suffix: str = "") -> Exception:
    """Return a picklable copy of a ValueError or TypeError, with text around its message."""
    if isinstance(error, CellError):
        return replace(error, problem=prefix + error.problem, remedy=error.remedy + suffix)
    return (ValueError if isinstance(error, ValueError) else TypeError)(f"{prefix}{error}{suffix}")


def add_row_offset(error: Exception, offset: int) -> Exception:
    """Return `error` with its row, if it has one, counted from the start of the source."""
    return error.add_row_offset(offset) if isinstance(error, CellError) else error
