"""Environment variables for this process and its children. Imports nothing that reads them."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

# Some machines set these, and they slow the peers.
_UNSET = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
_AVX2 = {
    "GRAMFIT_ISA": "avx2",
    "OPENBLAS_CORETYPE": "Haswell",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma",
    # NumPy 2.4 renamed its targets. It ignores unknown names.
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512F AVX512CD AVX512_SKX AVX512_CLX AVX512_CNL "
    "AVX512_ICL AVX512_SPR",
}


def prepare_environment(avx2: bool) -> None:
    for name in _UNSET:
        os.environ.pop(name, None)
    if avx2:
        os.environ.update(_AVX2)


def is_limited_to_avx2() -> bool:
    return all(os.environ.get(name) == value for name, value in _AVX2.items())
