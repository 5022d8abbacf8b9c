"""Peak resident memory, which counts native allocations too. It needs Linux."""

import ctypes
import sys
from pathlib import Path


def read_peak_bytes() -> int | None:
    """Return the peak resident set size since process start or the last PeakMemoryMonitor."""
    if sys.platform != "linux":
        return None
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


class PeakMemoryMonitor:
    """Measures the peak resident set size above its value at construction."""

    def __init__(self) -> None:
        if sys.platform == "linux":
            libc = ctypes.CDLL(None)
            if hasattr(libc, "malloc_trim"):  # reuse of freed pages would not raise the peak
                libc.malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        self._start = read_peak_bytes()

    def get_extra_bytes(self) -> int | None:
        peak = read_peak_bytes()
        return None if peak is None or self._start is None else max(peak - self._start, 0)
