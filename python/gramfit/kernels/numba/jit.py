"""Compiler flags and the disk cache for every numba kernel."""

import os
import re
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock

if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
    raise ImportError("NUMBA_DISABLE_JIT is set, and the kernels only run compiled")

# No fastmath: double-double needs every rounding as written. No parallel=True: numba's
# threading layers abort after fork and on concurrent calls, so threads come from core.threads.
_FLAGS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_INLINE_FLAGS = {**_FLAGS, "forceinline": True, "no_cpython_wrapper": True}
_KERNELS_DIRECTORY = Path(__file__).parents[1]

if hasattr(os, "register_at_fork"):
    # A child forked while another thread compiles would deadlock on this lock.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


class _OptionalCache(FunctionCache):
    """A disk cache whose failures cost only a compilation."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # unpickling a damaged file can raise any type
            with suppress(OSError):
                self.flush()  # replaces the index, so that the next save repairs the cache
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(Exception):  # the disk is full, or the index is damaged and read-only
            super().save_overload(signature, result)


def compile_kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` on first use, and cache it on disk if a directory is writable."""
    # The name is part of the cache key, which otherwise misses edits to callees in other files.
    function.__qualname__ += f"_{_hash_module(function.__module__):08x}"
    dispatcher: Any = numba.njit(**_FLAGS)(function)
    with suppress(RuntimeError, OSError):  # no writable cache directory
        dispatcher._cache = _OptionalCache(function)
    return dispatcher


def inline_function(function: Callable[..., Any]) -> Any:
    """Compile `function` into the kernels that call it."""
    return numba.njit(**_INLINE_FLAGS)(function)


@cache
def _hash_module(name: str) -> int:
    """Return a checksum of the module `name`, and of the kernel modules that it imports from."""
    path = _KERNELS_DIRECTORY.joinpath(*name.split(".")[2:]).with_suffix(".py")
    try:
        source = path.read_text("utf-8")
    except OSError:  # a package, or an installation without sources
        return 0
    imports = re.findall(r"^from (gramfit\.kernels\.\S+) import", source, re.MULTILINE)
    return zlib.crc32(f"{source}{[*map(_hash_module, imports)]}".encode())
