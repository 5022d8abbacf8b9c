"""Choosing a backend, falling back, and saying what is installed."""

import errno

import pytest

import gramfit
from fresh_process import run_in_subprocess
from gramfit.core.threads import resolve_thread_count

LINE = [1.0, 2.0, 4.0], [3.0, 5.0, 9.0]
FIT = f"import gramfit; fit = gramfit.fit(*{LINE}); print(fit.backend, fit.theta.round(9))\n"


def block_imports(*modules):
    return f"import sys; sys.modules.update(dict.fromkeys({modules}))\n"


def test_auto_is_the_fastest_installed(monkeypatch):
    monkeypatch.delenv("GRAMFIT_BACKEND", raising=False)
    installed = gramfit.backends()
    assert list(installed) == [name for name in ("cpp", "numba", "numpy") if name in installed]
    assert gramfit.fit(*LINE).backend == installed[0]


def test_the_environment_sets_the_default_and_the_argument_wins(backend, monkeypatch):
    monkeypatch.setenv("GRAMFIT_BACKEND", backend)
    assert gramfit.fit(*LINE).backend == backend
    monkeypatch.setenv("GRAMFIT_BACKEND", "fortran")
    assert gramfit.fit(*LINE, backend=backend).backend == backend
    with pytest.raises(ValueError, match=r"GRAMFIT_BACKEND.*'fortran'"):
        gramfit.fit(*LINE)


def test_auto_falls_back_to_numba():
    pytest.importorskip("numba")
    assert run_in_subprocess(block_imports("gramfit._cpp") + FIT) == "numba [1. 2.]\n"


def test_auto_falls_back_to_numpy_and_says_what_is_missing():
    report = """
gramfit.show_config()
try:
    gramfit.fit([1, 2], [1, 2], backend="numba")
except ImportError as error:
    print("refused:", error)
"""
    lines = run_in_subprocess(block_imports("gramfit._cpp", "numba") + FIT + report).splitlines()
    assert lines[0] == "numpy [1. 2.]"
    assert "cpp: missing" in lines[2] and "numba: missing" in lines[3]
    assert "  default backend: numpy" in lines
    assert lines[-1].startswith("refused:") and "gramfit[numba]" in lines[-1]


def test_numba_is_missing_when_it_may_not_compile():
    pytest.importorskip("numba")
    assert (
        run_in_subprocess(block_imports("gramfit._cpp") + FIT, NUMBA_DISABLE_JIT="1")
        == "numpy [1. 2.]\n"
    )


def test_a_backend_imports_no_other(backend):
    heavy = {"numba", "gramfit._cpp", "scipy.linalg", "sklearn", "matplotlib", "narwhals"}
    loaded = f"print(sorted({heavy} & set(sys.modules)))\n"
    before, _, after = run_in_subprocess(
        "import sys, gramfit\n" + loaded + FIT + loaded, GRAMFIT_BACKEND=backend
    ).splitlines()
    assert before == "[]"
    assert ("numba" in after, "_cpp" in after) == (backend == "numba", backend == "cpp")


def test_show_config(backend, capsys):
    gramfit.show_config()
    output = capsys.readouterr().out
    assert f"  {backend}: " in output and f"{backend}: missing" not in output
    assert gramfit.__version__ in output and f"threads: {resolve_thread_count()}" in output


def test_numba_works_with_narrow_vectors_and_no_cache_directory(tmp_path):
    """A generic processor has neither wide registers nor, on x86, a fused multiply-add."""
    pytest.importorskip("numba")
    (tmp_path / "file").touch()
    code = """
        import numpy as np, gramfit
        X = np.random.default_rng(0).integers(0, 99, (999, 37)) * 1.0
        theta = np.arange(38.0)
        y = theta[0] + X @ theta[1:]
        fit = gramfit.fit(X, y, backend="numba")
        assert fit.solution.moments.is_double_double and np.abs(fit.theta - theta).max() < 1e-20
        assert not gramfit.gradient(X, y, theta, backend="numba").any()
        gramfit.show_config()
        from gramfit.kernels.numba.cholesky import _substitute_strips
        assert _substitute_strips.stats.cache_path is None
    """
    environment = {
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_CACHE_DIR": str(tmp_path / "file" / "cache"),
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
    }
    assert "vectors of 4 values" in run_in_subprocess(code, **environment)


def test_help_needs_no_extra():
    code = "import gramfit, pydoc; print(pydoc.render_doc(gramfit, renderer=pydoc.plaintext))"
    assert "fit_rolling(" in run_in_subprocess(
        block_imports("sklearn", "matplotlib", "numba", "dask") + code
    )


@pytest.mark.parametrize("error", ["OSError", "RuntimeError", "AttributeError"])
def test_a_backend_that_fails_to_load_is_skipped(tmp_path, error):
    (tmp_path / "numba.py").write_text(f"raise {error}('damaged library')")
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r})\n" + block_imports("gramfit._cpp")
    lines = run_in_subprocess(code + FIT + "gramfit.show_config()").splitlines()
    assert lines[0] == "numpy [1. 2.]"
    assert f"numba: missing ({error}: damaged library)" in lines[3]


@pytest.fixture
def compile_increment(tmp_path, monkeypatch):
    """Compile a small kernel anew, with `tmp_path` as the cache directory."""
    numba = pytest.importorskip("numba")
    from gramfit.kernels.numba.jit import compile_kernel

    def compile_increment():
        def increment(value):
            return value + 1

        kernel = compile_kernel(increment)
        assert kernel(1) == 2
        return "loaded" if kernel.stats.cache_hits else "compiled"

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return compile_increment


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
@pytest.mark.parametrize("kept_bytes", [0, 40])
def test_a_damaged_numba_cache_is_repaired(compile_increment, tmp_path, pattern, kept_bytes):
    assert [compile_increment(), compile_increment()] == ["compiled", "loaded"]
    (path,) = tmp_path.rglob(pattern)
    path.write_bytes(path.read_bytes()[:kept_bytes])
    assert [compile_increment(), compile_increment()] == ["compiled", "loaded"]


def test_a_full_numba_cache_is_ignored(compile_increment, monkeypatch):
    def fail_to_write(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("numba.core.caching.IndexDataCacheFile._open_for_write", fail_to_write)
    assert [compile_increment(), compile_increment()] == ["compiled", "compiled"]
