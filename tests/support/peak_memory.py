"""Peak memory of a block of code, including allocations in C++ and numba."""

import contextlib
import ctypes
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

_PR_SET_THP_DISABLE = 41


def _read_peak_resident_bytes():
    """Leave out mapped files: the system may evict a library's pages and load them again."""
    status = Path("/proc/self/status").read_text()
    peak, files = (int(status.partition(key)[2].split()[0]) for key in ("VmHWM:", "RssFile:"))
    return (peak - files) * 1024


@contextlib.contextmanager
def measure_peak_memory():
    """Yield an object whose `peak_bytes`, set on exit, is the peak rise in resident set size.

    Imports, JIT compilation and BLAS buffers count too, so make the same call once before
    measuring. Skips the test on systems other than Linux.
    """
    if sys.platform != "linux":
        pytest.skip("measuring the peak resident set size requires Linux")
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):  # glibc: reuse of freed pages would not raise the peak
        libc.malloc_trim(0)
    libc.prctl(_PR_SET_THP_DISABLE, 1, 0, 0, 0)  # a huge page adds 2 MB for one touched byte
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    usage, baseline_bytes = SimpleNamespace(), _read_peak_resident_bytes()
    try:
        yield usage
        usage.peak_bytes = _read_peak_resident_bytes() - baseline_bytes
    finally:
        libc.prctl(_PR_SET_THP_DISABLE, 0, 0, 0, 0)
