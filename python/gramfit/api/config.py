"""What this installation can do."""

from gramfit.core.threads import resolve_thread_count
from gramfit.core.version import __version__
from gramfit.kernels import Backend, load_backends, select_backend


def backends() -> tuple[str, ...]:
    """Return the names of the backends that load on this machine, fastest first."""
    return tuple(name for name, backend in load_backends().items() if isinstance(backend, Backend))


def show_config() -> None:
    """Print the backends, why one is missing, the instruction set and the default thread count."""
    print(f"gramfit {__version__}")
    for name, backend in load_backends().items():
        print(f"  {name}: {backend if isinstance(backend, str) else backend.kernels.describe()}")
    try:
        default = select_backend().name
    except (ImportError, ValueError) as error:
        default = f"none. {error}"
    print(f"  default backend: {default}\n  threads: {resolve_thread_count()}")
