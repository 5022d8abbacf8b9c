"""The default thread count, the thread pool and the limit on BLAS threads."""

import pytest

from fresh_process import run_in_subprocess
from gramfit.core import threads
from gramfit.core.threads import read_cpu_quota, resolve_thread_count


def test_the_default_thread_count_is_the_smallest_limit(monkeypatch):
    monkeypatch.setattr("os.process_cpu_count", lambda: 64)
    monkeypatch.setattr(threads, "read_cpu_quota", lambda: 4)
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    assert (resolve_thread_count(), resolve_thread_count(9)) == (4, 9)
    monkeypatch.setenv("OMP_NUM_THREADS", "2,1")
    assert resolve_thread_count() == 2


@pytest.mark.parametrize(
    ("cgroup", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "500000 100000"}, 3),
        ("3:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": "50", "cpu/cpu.cfs_period_us": "100"}, 1),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, None),
        ("0::/", {}, None),
    ],
)
@pytest.mark.parametrize("language", ["python", "cpp"])
def test_cpu_quota_is_read_from_cgroups(tmp_path, cgroup, files, expected, language):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": cgroup, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    if language == "cpp":
        compiled = pytest.importorskip("gramfit._cpp.kernels")
        assert compiled.read_cpu_quota(str(tmp_path)) == (expected or 0)
    else:
        assert read_cpu_quota(str(tmp_path)) == expected


@pytest.mark.parametrize("limit", ["", "0", "-1", "1", " 1 ", "1,4", "1x", "1.5", "9" * 30])
def test_python_and_cpp_have_the_same_default_thread_count(monkeypatch, limit):
    compiled = pytest.importorskip("gramfit._cpp.kernels")
    monkeypatch.setenv("OMP_NUM_THREADS", limit)
    assert compiled.get_default_thread_count() == resolve_thread_count()


def test_blas_is_limited_during_fits_and_restored_after_overlapping_calls():
    code = """
        import threading, numpy as np, scipy.linalg, gramfit
        from threadpoolctl import threadpool_info, threadpool_limits
        from gramfit.core.blas_threads import limit_blas_threads

        def print_counts():
            print(*{i["num_threads"] for i in threadpool_info() if i["user_api"] == "blas"})

        def generate_batches():
            print_counts()
            yield np.arange(9.0), np.arange(9.0) ** 2

        def hold_limit():
            with limit_blas_threads(2):
                entered.set()
                may_exit.wait()

        threadpool_limits(3, "blas")
        gramfit.fit_batches(generate_batches(), threads=1)
        print_counts()
        entered, may_exit = threading.Event(), threading.Event()
        with limit_blas_threads(1):
            (other := threading.Thread(target=hold_limit)).start()
            entered.wait()
            print_counts()
        print_counts()
        may_exit.set()
        other.join()
        print_counts()
    """
    threadpoolctl = pytest.importorskip("threadpoolctl")
    if not threadpoolctl.ThreadpoolController().select(threading_layer="pthreads").info():
        pytest.skip("no BLAS with a process-wide thread count")
    assert run_in_subprocess(code).split() == ["1", "3", "1", "2", "3"]


@pytest.mark.parametrize("imports", ["", "import concurrent.futures.thread"])
def test_fits_work_after_the_main_thread_exits(imports):
    code = f"""
        import threading, numpy as np, gramfit
        {imports}
        x, options = np.arange(400_000.0), dict(backend="numpy", threads=2)

        def run_fits():
            threading.main_thread().join()
            print(gramfit.fit(x, 3 * x, **options).coef.round(9))
            print(gramfit.fit_groups(x, 2 * x, x // 100, **options).coef[-1].round(9))

        threading.Thread(target=run_fits).start()
    """
    assert run_in_subprocess(code).split() == ["[3.]", "[2.]"]
