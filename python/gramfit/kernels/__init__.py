"""Backend selection: the only module that knows the backends by name."""

import importlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from gramfit.core.options import check_choice
from gramfit.kernels.protocol import Kernels
lazy from gramfit.kernels.batched_protocol import BatchedKernels
lazy from gramfit.kernels.compiled_protocol import CompiledColumns, CompiledDescent, CompiledSolvers
lazy from gramfit.kernels.effects_protocol import EffectKernels
lazy from gramfit.kernels.levels_protocol import LevelKernels

# The remedy if each backend is missing, fastest backend first.
_REMEDIES = {
    "cpp": "Reinstall gramfit on a machine with GCC or Clang for C++20.",
    "numba": "Install the extra gramfit[numba]: in a checkout, pip install '.[numba]'.",
    "numpy": "Reinstall gramfit.",
}


@dataclass(frozen=True)
class Backend:
    """A set of kernels. Each further group of kernels is a property, imported on first use."""

    name: str
    kernels: Kernels
    solvers: CompiledSolvers | None = None  # None selects the solvers in gramfit.solvers

    def __reduce__(self) -> tuple[Callable[[str], Backend], tuple[str]]:
        return select_backend, (self.name,)

    @cached_property
    def batched(self) -> BatchedKernels:
        return _import_kernels(f"{self.name}.batched")

    @cached_property
    def levels(self) -> LevelKernels:
        return _import_kernels(f"{self.name}.levels")

    @cached_property
    def columns(self) -> CompiledColumns | None:
        """None selects the encoders of NumPy and of the frame libraries."""
        return _import_kernels(f"{self.name}.columns") if self.solvers else None

    @cached_property
    def effects(self) -> EffectKernels:
        return _import_kernels(f"{self.name}.effects")

    @cached_property
    def descent(self) -> CompiledDescent:
        """Available where `solvers` is."""
        return _import_kernels(f"{self.name}.descent")


def select_backend(name: str = "auto") -> Backend:
    """Return the named backend. "auto" is GRAMFIT_BACKEND, or else the fastest that loads."""
    field = "backend"
    if isinstance(name, str) and name == "auto":
        field, name = "GRAMFIT_BACKEND", os.environ.get("GRAMFIT_BACKEND") or "auto"
    if type(name) is not str or (name != "auto" and name not in _REMEDIES):
        check_choice(field, name, ("auto", *_REMEDIES))
    return _get_backend(name)


def load_backends() -> dict[str, Backend | str]:
    """Return each backend, or why it failed to load and the remedy, fastest first."""
    return {name: _load_backend(name) for name in _REMEDIES}


@cache
def _get_backend(name: str) -> Backend:
    for backend in map(_load_backend, _REMEDIES if name == "auto" else [name]):
        if isinstance(backend, Backend):
            return backend
    raise ImportError(f"The {name} backend is {backend}")


@cache
def _load_backend(name: str) -> Backend | str:
    try:
        kernels = _import_kernels(name)
        return Backend(name, kernels, kernels.solvers if name == "cpp" else None)
    except Exception as error:  # a damaged or mismatched installation can raise any type
        return f"missing ({type(error).__name__}: {error}). {_REMEDIES[name]}"


def _import_kernels(name: str) -> Any:
    return importlib.import_module(f"{__name__}.{name}")
