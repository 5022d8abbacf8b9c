"""Installs gramfit as users do, each time in a new environment outside the checkout.

Run it with `make installs`. It takes minutes and needs the package index, so pytest leaves it out.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

CHECK = """
import importlib.metadata, pathlib, sys
import gramfit

gramfit.show_config()
assert gramfit.backends() == tuple(sys.argv[1:]), gramfit.backends()
assert gramfit.__version__ == importlib.metadata.version("gramfit")
directory = pathlib.Path(gramfit.__file__).parent
assert (directory / "py.typed").exists() and (directory / "_cpp" / "kernels.pyi").exists()
for backend in gramfit.backends():
    fit = gramfit.fit([1, 2, 3, 4, 5, 6], [13, 14, 20, 21, 25, 30], backend=backend)
    assert abs(fit.coef[0] - 3.4) < 1e-14 and abs(fit.summary().std_error[1] - 0.32071349) < 1e-8
try:
    gramfit.plot.residuals(fit, [1, 2], [13, 14])
except ImportError as error:
    assert "gramfit[plot]" in str(error)
else:
    assert "matplotlib" in sys.modules
"""


def run_command(*command, cwd, **variables):
    subprocess.run(command, cwd=cwd, env={**os.environ, **variables}, check=True, timeout=3600)


def install_and_check(work_directory, name, requirements, backends, **variables):
    print(f"== {name}", flush=True)
    python = work_directory / name / "bin" / "python"
    run_command(sys.executable, "-m", "venv", name, cwd=work_directory)
    install = (python, "-m", "pip", "install", "--quiet", "--no-cache-dir")
    run_command(*install, *requirements, cwd=work_directory, **variables)
    run_command(python, "-c", CHECK, *backends, cwd=work_directory)
    return python


def get_minimum_requirements():
    """Each requirement of the package and its extras, pinned to the minimum version it allows."""
    text = (ROOT / "pyproject.toml").read_text()
    declared = text[text.index("\ndependencies = ") : text.index("[dependency-groups]")]
    return [f"{name}=={version}" for name, version in re.findall(r'"([^">]+)>=([^"]+)"', declared)]


def check_wheel(work_directory, sdist, wheel):
    install_and_check(work_directory, "wheel", [wheel], ["cpp", "numpy"])


def check_git(work_directory, sdist, wheel):
    install_and_check(work_directory, "git", [f"git+{ROOT.as_uri()}"], ["cpp", "numpy"])


def check_without_compiler(work_directory, sdist, wheel):
    install_and_check(
        work_directory, "no-compiler", [sdist, "numba"], ["numba", "numpy"], CXX="/bin/false"
    )


def run_tests(work_directory, name, requirements, backends):
    tools = ["pytest", "pytest-timeout", "pytest-xdist", "hypothesis", "statsmodels", "polars"]
    python = install_and_check(work_directory, name, [*requirements, *tools], backends)
    run_command(python, "-m", "pytest", "-q", "-n", "2", "--dist", "loadfile", cwd=ROOT)


def check_lower_bounds(work_directory, sdist, wheel):
    run_tests(
        work_directory, "oldest", [wheel, *get_minimum_requirements()], ["cpp", "numba", "numpy"]
    )


def check_latest_numpy(work_directory, sdist, wheel):
    """numba holds NumPy back, so `make test` may never see the release that other users get."""
    run_tests(work_directory, "latest", [f"{wheel}[plot,sklearn,dask,progress]"], ["cpp", "numpy"])


def main():
    all_checks = (
        check_wheel,
        check_git,
        check_without_compiler,
        check_lower_bounds,
        check_latest_numpy,
    )
    checks = {check.__name__: check for check in all_checks}
    with tempfile.TemporaryDirectory() as directory:
        work_directory = Path(directory)
        run_command(
            sys.executable, "-m", "build", "--outdir", work_directory, ROOT, cwd=work_directory
        )
        for name in sys.argv[1:] or checks:
            checks[name](
                work_directory,
                next(work_directory.glob("*.tar.gz")),
                next(work_directory.glob("*.whl")),
            )


if __name__ == "__main__":
    main()
