"""`nearkin compile`, and the kernels that its jobs cover."""

import subprocess
import sys

import pytest

from nearkin.cli.commands import compile
from nearkin.runtime import kernel_cache

LIST_UNUSED_KERNELS_SCRIPT = """
import gc, importlib, pkgutil, nearkin
from nearkin.cli.commands import compile
from nearkin.runtime.kernel_cache import KernelCache
for job in compile.CLI_JOB_NAMES:
    compile.JOBS[job]()
for module in pkgutil.walk_packages(nearkin.__path__, "nearkin."):
    if not any(part in module.name for part in ("gpu", "dask", "report", "__main__")):
        importlib.import_module(module.name)
for obj in gc.get_objects():
    if type(obj).__name__ == "CPUDispatcher" and isinstance(obj._cache, KernelCache) and not obj.signatures:
        print(obj.py_func.__module__)
"""


def test_cli_jobs_call_every_kernel_except_specialized_engines():
    process = subprocess.run(
        [sys.executable, "-c", LIST_UNUSED_KERNELS_SCRIPT], capture_output=True, text=True, check=True
    )
    assert set(process.stdout.split()) == {
        "nearkin.search.engines.sparse",
        "nearkin.search.engines.binary",
        "nearkin.search.engines.ivf.nn_descent",
        "nearkin.search.engines.nan_euclidean",
    }


def test_run_compile_prints_cache_directory(monkeypatch, capsys):
    monkeypatch.setattr(compile, "JOBS", {"tree-float32": None})
    compile.run_compile()
    assert str(kernel_cache.find_writable_cache_directory()) in capsys.readouterr().out
    assert any(kernel_cache.find_writable_cache_directory().glob("search_tree-*"))


def test_run_compile_raises_if_job_fails(monkeypatch):
    monkeypatch.setattr(compile, "JOBS", {"unknown-job": None})
    with pytest.raises(ValueError, match="Compiling failed: KeyError"):
        compile.run_compile()


def test_run_compile_raises_without_writable_cache_directory(monkeypatch):
    monkeypatch.setattr(kernel_cache, "find_writable_cache_directory", lambda: None)
    with pytest.raises(ValueError, match="NUMBA_CACHE_DIR"):
        compile.run_compile()
