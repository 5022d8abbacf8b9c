"""Running code in a new interpreter, for what depends on imports, the environment or signals."""

import os
import subprocess
import sys
import textwrap


def run_in_subprocess(code, **environment):
    """The standard output of `code`, which must succeed."""
    variables = {name: value for name, value in os.environ.items() if name != "GRAMFIT_BACKEND"}
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=variables | environment,
        capture_output=True,
        encoding="utf-8",
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
