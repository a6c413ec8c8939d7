"""Thread counts on a simulated 16-core machine, and error handling in `run_blocks`."""

import os
import subprocess
import sys
import threading

import pytest
from threadpoolctl import threadpool_limits

from nearkin.runtime import parallel
from nearkin.runtime.parallel import resolve_thread_count, run_blocks


@pytest.fixture(autouse=True)
def _simulate_16_cores(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16), raising=False)
    monkeypatch.setattr(parallel, "CGROUP_DIRECTORY", tmp_path)
    monkeypatch.setattr(parallel, "_read_cgroup_quota", parallel._read_cgroup_quota.__wrapped__)
    monkeypatch.setattr(parallel._ThreadLimitController, "limit", sys.maxsize)


@pytest.mark.parametrize(
    ("user_api", "expected"), [(None, [3, 3, 2, 8]), ("openmp", [3, 3, 2, 8]), ("blas", [16, 16, 15, 8])]
)
def test_resolve_thread_count_respects_threadpool_limits_unless_n_jobs_is_positive(user_api, expected):
    with threadpool_limits(3, user_api):
        assert [resolve_thread_count(n_jobs) for n_jobs in (None, -1, -2, 8)] == expected
    assert resolve_thread_count(None) == 16


@pytest.mark.parametrize(
    ("cgroup_files", "expected"),
    [
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "5000 100000\n"}, 1),
        ({"cpu.max": "max 100000\n"}, 16),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 16),
    ],
)
def test_resolve_thread_count_respects_cgroup_quota(tmp_path, cgroup_files, expected):
    (tmp_path / "cpu").mkdir()
    for name, content in cgroup_files.items():
        (tmp_path / name).write_text(content)
    assert resolve_thread_count(None) == expected


@pytest.mark.parametrize(("value", "expected"), [("3", 3), ("4,2", 4), ("", None), ("0", None), ("many", None)])
def test_read_omp_num_threads_parses_outermost_level(monkeypatch, value, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert parallel._read_omp_num_threads() == (expected or sys.maxsize)


@pytest.mark.parametrize(("omp_num_threads", "limits"), [("1", None), ("", 1)])
def test_query_starts_no_thread_when_limited_to_one(omp_num_threads, limits):
    script = f"""
import threading, numpy, nearkin, threadpoolctl
rows = numpy.random.default_rng(0).normal(size=(50_000, 3))
with threadpoolctl.threadpool_limits({limits}):
    nearkin.Index(rows, engine="tree").query(rows, 3)
assert threading.active_count() == 1
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"OMP_NUM_THREADS": omp_num_threads}, check=True)


def test_run_blocks_uses_calling_thread_when_no_thread_can_start(monkeypatch):
    def raise_start_error(self):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(parallel, "_pool", parallel._ThreadPool())
    monkeypatch.setattr(threading.Thread, "start", raise_start_error)
    completed = []
    run_blocks(lambda start, stop: completed.append(start), 10, 1, 4)
    assert completed == list(range(10))


def test_run_blocks_propagates_error_from_any_block():
    def process_block(start, stop):
        if start == 40:
            raise MemoryError

    with pytest.raises(MemoryError):
        run_blocks(process_block, 100, 1, 4)


@pytest.mark.parametrize("inner_thread_count", [1, 2])
def test_run_blocks_stops_after_error_despite_nested_jobs(inner_thread_count):
    started, first_nested_job_done, caller = [], threading.Event(), threading.current_thread()

    def process_block(start, stop):
        started.append(start)
        if threading.current_thread() is not caller:
            first_nested_job_done.wait()
            raise MemoryError
        run_blocks(lambda start, stop: None, 2, 1, inner_thread_count)
        first_nested_job_done.set()
        threading.Event().wait(0.05)

    with pytest.raises(MemoryError):
        run_blocks(process_block, 50, 1, 2)
    assert len(started) < 25


def test_nested_job_raises_when_enclosing_job_fails():
    completed, nested_job_started = [], threading.Event()

    def process_inner_block(start, stop):
        nested_job_started.set()
        threading.Event().wait(0.02)

    def process_block(start, stop):
        if start == 1:
            nested_job_started.wait()
            raise MemoryError
        run_blocks(process_inner_block, 500, 1, 2)
        completed.append(start)

    with pytest.raises(MemoryError):
        run_blocks(process_block, 2, 1, 2)
    assert completed == []
