"""`nearkin compile`: populate the kernel cache by running small jobs that together call every common kernel.

Numba compiles on one thread, so each job runs in a subprocess: `python -m nearkin.cli.commands.compile JOB`.
"""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from nearkin.cli.terminal import print_stdout
from nearkin.runtime import kernel_cache
from nearkin.runtime.parallel import resolve_thread_count
from nearkin.search import Index
from nearkin.search.factory import EngineName


def _generate_clusters(row_count: int, column_count: int, dtype: str) -> np.ndarray:
    rng = np.random.default_rng(0)
    centers = rng.uniform(0, 240, (20, column_count))
    row_centers = centers[rng.integers(len(centers), size=row_count)]
    return (row_centers + rng.uniform(0, 10, (row_count, column_count))).astype(dtype)


def _warm_up_search(engine: EngineName, dtype: str) -> None:
    rows = _generate_clusters(20_000, 8, dtype)  # Enough for the tree to sort queries and the scan to partition rows.
    Index(rows, engine=engine).query(rows[:1000], 5)
    Index(rows[:100].repeat(20, axis=0), engine=engine).query(None, 5)  # Deduplication.
    if engine == "scan":
        wide_rows = np.random.default_rng(0).uniform(0, 255, (2000, 300)).astype(dtype)
        Index(wide_rows, n_jobs=2).query(wide_rows[:2], 5)  # So few queries use brute force, parallel over rows.


def _warm_up_fit() -> None:
    from nearkin.estimators._auto import AutoKNNRegressor

    _warm_up_search("tree", "float64")
    rows = _generate_clusters(300, 3, "float64")
    AutoKNNRegressor().fit(rows, rows[:, 0]).predict(rows)
    with tempfile.TemporaryDirectory() as directory:
        Index(rows, "mahalanobis").save(Path(directory, "rows.index"))


JOBS: dict[str, Callable[[], None]] = {
    "fit": _warm_up_fit,
    "scan-float64": partial(_warm_up_search, "scan", "float64"),
    "scan-float32": partial(_warm_up_search, "scan", "float32"),
    "scan-uint8": partial(_warm_up_search, "scan", "uint8"),
    "tree-float32": partial(_warm_up_search, "tree", "float32"),
}

# The commands compute in float64, so these jobs compile all of their kernels.
CLI_JOB_NAMES = "fit", "scan-float64"


def run_compile() -> None:
    """Run all `JOBS`, and print the cache directory."""
    if (cache_directory := kernel_cache.find_writable_cache_directory()) is None:
        raise ValueError("No kernel cache directory is writable. Set NUMBA_CACHE_DIR to a writable directory.")
    kernel_cache.log_compilation_notice()
    if errors := _run_jobs(JOBS):
        raise ValueError(f"Compiling failed: {errors[0]}")
    print_stdout(f"The usual kernels for this CPU are in {cache_directory}")


def compile_all_on_first_miss() -> None:
    """Make this process's first kernel cache miss compile the kernels of every command, in parallel."""
    kernel_cache.KernelCache.on_first_miss = lambda: _run_jobs(CLI_JOB_NAMES)


def _run_jobs(job_names: Iterable[str]) -> list[str]:
    """Run each of `job_names` in a subprocess, and return the last stderr line of each one that failed."""

    def run_job(job_name: str) -> subprocess.CompletedProcess[str]:
        command = [sys.executable, "-P", "-m", "nearkin.cli.commands.compile", job_name]
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")

    with ThreadPoolExecutor(resolve_thread_count(None)) as pool:
        failures = [process for process in pool.map(run_job, job_names) if process.returncode]
    return [process.stderr.strip().rpartition("\n")[2] or f"exit status {process.returncode}" for process in failures]


if __name__ == "__main__":
    JOBS[sys.argv[1]]()
