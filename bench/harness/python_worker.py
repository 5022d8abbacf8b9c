"""The server side of `workers.PythonWorker`. It also runs on Python 3.14, without gramfit.

A request is a pickled (method name, arguments) on standard input, and a reply is a pickled
(exception, result) on standard output.
"""

import os
import pickle
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import numpy as np

from bench.harness.measurement import (
    Measurement,
    Unavailable,
    get_unavailable_reason,
    measure_call,
    wait_until_idle,
)
from bench.harness.memory import PeakMemoryMonitor


class _Server:
    def __init__(self) -> None:
        self._calls: list[tuple[Callable[[], Any], Callable[[Any], Any] | None]] = []
        self._measured_indices: set[int] = set()
        self._resources = ExitStack()

    def prepare(self, name: str, source: str, arguments: tuple[Any, ...]) -> range:
        """Call the function `name` in `source`, and return the indices of its prepared calls."""
        namespace: dict[str, Any] = {"np": np}
        exec(source, namespace)
        # Unpickled arrays lack the huge pages that the other implementations' data has.
        arguments = tuple(np.copy(x) if isinstance(x, np.ndarray) else x for x in arguments)
        prepared = namespace[name](*arguments)
        if isinstance(prepared, AbstractContextManager):
            prepared = self._resources.enter_context(prepared)
        first_index = len(self._calls)
        self._calls += prepared if isinstance(prepared, list) else [prepared]
        wait_until_idle()
        return range(first_index, len(self._calls))

    def measure(self, index: int) -> Measurement:
        run, extract_answer = self._calls[index]
        monitor = None if index in self._measured_indices else PeakMemoryMonitor()
        self._measured_indices.add(index)
        answer, seconds, peak_bytes = measure_call(run)
        if monitor and peak_bytes is None:
            peak_bytes = monitor.get_extra_bytes()
        answer = extract_answer(answer) if extract_answer else None
        wait_until_idle()
        return Measurement(answer, seconds, peak_bytes)

    def release(self) -> None:
        self._calls.clear()
        self._measured_indices.clear()
        self._resources.close()


def main() -> None:
    server, replies = _Server(), os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # a library's output must not corrupt replies
    while sys.stdin.buffer.peek():
        method, arguments = pickle.load(sys.stdin.buffer)
        try:
            reply = None, getattr(server, method)(*arguments)
        except Exception as error:
            reason = get_unavailable_reason(error)
            reply = Unavailable(reason) if reason else RuntimeError(repr(error)), None
        pickle.dump(reply, replies)
        replies.flush()
    server.release()


if __name__ == "__main__":
    main()
