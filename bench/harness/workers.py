"""Calls that are timed in a worker process, under another Python or under R.

A worker starts on first use and receives its data before the timing starts.
"""

import atexit
import inspect
import json
import os
import pickle
import sys
import tempfile
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from subprocess import PIPE, Popen
from typing import Any

import numpy as np

from bench.harness.environment import ROOT
from bench.harness.measurement import SAMPLE_SECONDS, Call, Measurement, Unavailable


class _Worker(ABC):
    def __init__(self, command: Sequence[str | Path], environment: Mapping[str, str]) -> None:
        self._command, self._environment = command, environment
        self._process: Any = None

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    @abstractmethod
    def release(self) -> None:
        """Free the prepared calls and their data."""

    def _send(self, write_request: Callable[[Any], Any]) -> Any:
        """Write a request to the worker's input, and return the stream that has its reply."""
        if not self.is_running:
            if not Path(self._command[0]).exists():
                raise Unavailable(f"{self._command[0]} is not installed; see docs/benchmarks.md")
            environment = {**os.environ, **self._environment}
            self._process = Popen(self._command, stdin=PIPE, stdout=PIPE, cwd=ROOT, env=environment)
            atexit.register(self._process.communicate)  # the worker exits at the end of its input
        _active_workers.add(self)
        write_request(self._process.stdin)
        self._process.stdin.flush()
        try:
            has_reply = self._process.stdout.peek()
        except KeyboardInterrupt:
            self._process.kill()  # its pending reply would be taken for that of the next request
            self._process.wait()
            raise
        if not has_reply:
            raise RuntimeError(f"{self._command[0]} exited with status {self._process.wait()}")
        return self._process.stdout


_active_workers: set[_Worker] = set()


def release_worker_calls() -> None:
    """Free the calls that any worker has prepared since the last release."""
    for worker in list(_active_workers):
        if worker.is_running:
            worker.release()
    _active_workers.clear()


class PythonWorker(_Worker):
    def __init__(self, executable: Path, **environment: str) -> None:
        command = [str(executable), "-W", "ignore", "-m", "bench.harness.python_worker"]
        super().__init__(command, environment)

    def prepare_calls(
        self, prepare: Callable[..., Any], *arguments: Any
    ) -> list[Callable[[], Measurement]]:
        """Run `prepare(*arguments)` in the worker, and return a `run` for each of its calls.

        `prepare` is sent as source code, so it must import all that it uses, except `np`. It
        returns a pair (function to time, function that makes its result picklable), a list of such
        pairs, or a context manager that yields either.
        """
        source = textwrap.dedent(inspect.getsource(prepare))
        indices = self._request("prepare", prepare.__name__, source, arguments)
        return [partial(self._request, "measure", index) for index in indices]

    def prepare_call(
        self, prepare: Callable[..., Any], *arguments: Any, count_digits: Callable[[Any], float]
    ) -> Call:
        """Like `prepare_calls`, for one call whose answer `count_digits` checks in this process."""
        (run,) = self.prepare_calls(prepare, *arguments)
        return Call(run, count_digits)

    def release(self) -> None:
        self._request("release")

    def _request(self, method: str, *arguments: Any) -> Any:
        error, result = pickle.load(self._send(partial(pickle.dump, (method, arguments))))
        if error:
            raise error
        return result


class RWorker(_Worker):
    def __init__(self, executable: Path) -> None:
        super().__init__([executable, "--vanilla", Path(__file__).with_name("r_worker.R")], {})

    def prepare_call(
        self, prepare: str, data: Mapping[str, Any], *, count_digits: Callable[[Any], float]
    ) -> Call:
        """Return a call that is timed in R.

        `prepare` is the source of an R function. It takes `data` as a named list, and returns the
        function to time, whose numeric result `count_digits` receives as a vector. The values of
        `data` are scalars, vectors or matrices of numbers, or vectors of single-line strings.
        """
        with tempfile.TemporaryDirectory() as directory:
            items = ", ".join(
                f"`{name}` = {_write_r_array(np.asarray(values), Path(directory, name))}"
                for name, values in data.items()
            )
            (index,) = self._evaluate(f"prepare_call({prepare}, list({items}))")

        def run() -> Measurement:
            reply = self._evaluate(f"measure_call({index:.0f}, {SAMPLE_SECONDS})")
            return Measurement(reply[1:], float(reply[0]))

        return Call(run, count_digits)

    def release(self) -> None:
        self._evaluate("calls <- list(); gc(); NULL")

    def _evaluate(self, script: str) -> np.ndarray:
        with tempfile.NamedTemporaryFile("w", suffix=".R") as file:
            print(script, file=file, flush=True)
            reply = self._send(lambda stream: stream.write(f"{file.name}\n".encode())).readline()
        status, _, text = reply.decode().strip().partition(" ")
        if status != "ok":
            raise (Unavailable if status == "unavailable" else RuntimeError)(text)
        return np.array(text.split(), float)


def _write_r_array(values: np.ndarray, path: Path) -> str:
    """Write `values` to `path`, and return the R expression that reads them."""
    quoted_path = json.dumps(str(path))
    if values.dtype.kind not in "biuf":
        path.write_text("".join(f"{value}\n" for value in values.ravel()), encoding="utf-8")
        return f'readLines({quoted_path}, encoding = "UTF-8")'
    r_type, dtype = ("integer", "i4") if np.can_cast(values.dtype, "i4") else ("double", "f8")
    values.ravel("F").astype(dtype, copy=False).tofile(path)
    vector = f'readBin({quoted_path}, "{r_type}", {values.size})'
    return f"matrix({vector}, {len(values)})" if values.ndim == 2 else vector


# `make bench` creates both environments inside the virtual environment.
PYTHON_314 = PythonWorker(Path(sys.prefix, "python314", "bin", "python"))
R = RWorker(Path(sys.prefix, "r", "bin", "Rscript"))
