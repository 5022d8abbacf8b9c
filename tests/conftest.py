import os
import signal

import pytest
from hypothesis import HealthCheck, settings

import gramfit

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def default_sigint_handler():
    """A shell's background jobs inherit an ignored SIGINT, which would hang the Ctrl-C tests."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.fixture(scope="session", params=["cpp", "numba", "numpy"])
def backend(request):
    """Each backend's name. A missing one is skipped, except in CI, where it fails."""
    if request.param not in gramfit.backends():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no {request.param} backend")
    return request.param
