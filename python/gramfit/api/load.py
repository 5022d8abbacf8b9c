"""`gramfit.load`."""

import os

from gramfit.results.fit import Fit
from gramfit.results.serialization import read_fit


def load(path: str | os.PathLike[str]) -> Fit:
    """Read a saved fit. The file holds only data: loading runs no code from it.

    Args:
        path: A file that `Fit.save` wrote, in this release or an earlier one.

    Returns:
        The `Fit`, with its names, levels and standard errors.

    Raises:
        ValueError: If the file is damaged, is not a saved fit, or has a newer format.
        OSError: If the file cannot be read.
    """
    return Fit.from_solution(*read_fit(path))
