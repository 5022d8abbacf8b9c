"""The limit on BLAS threads.

Most BLAS thread counts are process-wide. While calls overlap, the smallest of their limits applies,
and the last call to finish restores the original counts.
"""

import importlib
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

lazy from threadpoolctl import LibController, OpenBLASController, ThreadpoolController

_lock = threading.Lock()
_active_limits: list[int] = []
_original_counts: dict[LibController, int] = {}

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


@contextmanager
def limit_blas_threads(threads: int | None) -> Iterator[None]:
    """Let BLAS use at most `threads` threads inside the `with` block. None sets no limit."""
    if threads is None:
        yield
        return
    process_wide, thread_local = _find_blas_libraries()
    with _lock:
        if not _active_limits:
            _original_counts.update({library: library.num_threads for library in process_wide})
        _active_limits.append(threads)
    try:
        with _lock:
            _apply_limits()
        with thread_local.limit(limits=threads):
            yield
    finally:
        with _lock:
            _active_limits.remove(threads)
            _apply_limits()
            if not _active_limits:
                _original_counts.clear()


def _apply_limits() -> None:
    for library, count in _original_counts.items():
        library.set_num_threads(min([count, *_active_limits]))
    # Otherwise threadpoolctl ignores later calls from other threads.
    OpenBLASController.clear_controlling_thread()


@cache
def _find_blas_libraries() -> tuple[list[LibController], ThreadpoolController]:
    """Return the libraries with a process-wide count, and a controller for the others."""
    # SciPy loads its own BLAS, which would escape the limit if it were first imported in a fit.
    with suppress(RuntimeError):  # SciPy cannot be imported once the main thread has exited
        importlib.import_module("scipy.linalg")
    blas = ThreadpoolController().select(user_api="blas")
    thread_local = blas.select(internal_api="mkl", threading_layer="openmp")  # matches either
    return [
        lib for lib in blas.lib_controllers if lib not in thread_local.lib_controllers
    ], thread_local
