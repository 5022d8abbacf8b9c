"""The choice between the compiled readers of columns and those of the frame libraries."""

from typing import NamedTuple

from gramfit.kernels import Backend, select_backend
from gramfit.kernels.compiled_protocol import CompiledColumns


class Encoder(NamedTuple):
    """What reads and encodes columns. The labels are the same for every Encoder."""

    compiled: CompiledColumns | None  # None selects NumPy and the frame libraries
    threads: int | None

    @classmethod
    def create(cls, backend: Backend | None = None, threads: int | None = 1) -> Encoder:
        """Return the encoder of `backend`, or of the default backend."""
        return cls((backend or select_backend()).columns, threads)
