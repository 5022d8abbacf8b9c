"""The default thread count and the thread pool."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Self
lazy from concurrent.futures import Future, ThreadPoolExecutor
lazy from pathlib import Path


def resolve_thread_count(threads: int | None = None) -> int:
    """Return `threads`, or the minimum of the CPU affinity, CPU quota and OMP_NUM_THREADS."""
    if threads:
        return threads
    count = os.process_cpu_count() or 1
    # joblib and Dask set this in their workers to prevent oversubscription.
    limit = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if limit.isdecimal() and int(limit) > 0:
        count = min(count, int(limit))
    return min(count, read_cpu_quota() or count)


@cache
def read_cpu_quota(root: str = "/") -> int | None:
    """Return the smallest CPU quota of this process's cgroups and their ancestors, rounded up."""
    try:
        entries = Path(root, "proc/self/cgroup").read_text(errors="replace").splitlines()
    except OSError:
        return None
    quotas = []
    for entry in entries:
        controllers, _, name = entry.partition(":")[2].partition(":")
        if not controllers:  # cgroup v2
            mount, files = "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        group = Path(name.lstrip("/"))
        for directory in (group, *group.parents):
            with suppress(OSError, ValueError):  # no such file, or the quota is "max"
                text = " ".join(Path(root, mount, directory, file).read_text() for file in files)
                quota, period = map(int, text.split())
                if quota > 0 and period > 0:
                    quotas.append(math.ceil(quota / period))
    return min(quotas, default=None)


def split_range(n_rows: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, n_rows)) for start in range(0, n_rows, step)]


class ThreadPool:
    """Worker threads for one `with` block, so that `fork` and concurrent callers share no state.

    No thread starts before the first task.
    """

    def __init__(self, threads: int | None) -> None:
        self.thread_count = resolve_thread_count(threads)
        self._executor: ThreadPoolExecutor | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._executor is not None:
            self._executor.shutdown(cancel_futures=True)

    def submit[Result](self, function: Callable[..., Result], *arguments: object) -> Future[Result]:
        """Run `function` on a worker, or on this thread once the main thread has exited."""
        try:
            if self._executor is None:
                self._executor = ThreadPoolExecutor(self.thread_count, "gramfit")
            return self._executor.submit(function, *arguments)
        except RuntimeError as error:
            if "shutdown" not in str(error):  # the task may be queued, and must not run twice
                raise
        future: Future[Result] = Future()
        future.set_result(function(*arguments))
        return future

    def map_ordered[Task, Result](
        self, function: Callable[[Task], Result], tasks: Sequence[Task]
    ) -> Iterator[Result]:
        """Yield the results in the order of `tasks`, with at most 2 per thread pending."""
        if self.thread_count == 1 or len(tasks) < 2:
            yield from map(function, tasks)
            return
        pending: deque[Future[Result]] = deque()
        for task in tasks:
            pending.append(self.submit(function, task))
            if len(pending) > 2 * self.thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def map_ordered[Task, Result](
    function: Callable[[Task], Result], tasks: Sequence[Task], threads: int | None
) -> Iterator[Result]:
    """Apply `ThreadPool.map_ordered` on a temporary pool."""
    with ThreadPool(threads if len(tasks) > 1 else 1) as pool:
        yield from pool.map_ordered(function, tasks)


def run_tasks[Task](
    function: Callable[[Task], object], tasks: Sequence[Task], threads: int | None
) -> None:
    """Call `function` on `tasks` in any order. The caller is one of the `threads`."""
    if len(tasks) == 1:
        function(tasks[0])
        return
    pending = deque(tasks)

    def drain_queue() -> None:
        try:
            while True:
                try:
                    task = pending.popleft()
                except IndexError:
                    return
                function(task)
        finally:
            pending.clear()  # an error or KeyboardInterrupt stops the other threads too

    worker_count = min(resolve_thread_count(threads), len(tasks)) - 1
    with ThreadPool(max(worker_count, 1)) as pool:
        workers = [pool.submit(drain_queue) for _ in range(worker_count)]
        drain_queue()
        for worker in workers:
            worker.result()
