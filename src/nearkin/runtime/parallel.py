"""Choose a thread count, and process blocks of a range on a shared thread pool.

The default thread count respects the same limits as scikit-learn's OpenMP threads. The calling thread processes blocks
too, so a small job never waits for a pool thread.
"""

import functools
import math
import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, wait
from contextlib import AbstractContextManager
from numbers import Integral
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import threadpoolctl

CGROUP_DIRECTORY = Path("/sys/fs/cgroup")

# Pool threads start on demand. This only caps the total that many concurrent searches can request.
MAX_THREADS = 256

# Elements per block in an elementwise pass: large enough to amortize the call, small enough to stay in cache.
BLOCK_ELEMENTS = 1 << 17


def resolve_thread_count(n_jobs: int | None) -> int:
    """Convert `n_jobs` to a thread count: None or -1 means all usable cores, -2 all but one, and so on."""
    if n_jobs is not None and (not isinstance(n_jobs, Integral) or n_jobs == 0):
        raise ValueError(f"n_jobs must be a non-zero integer, or None for all cores; got {n_jobs!r}")
    if n_jobs is not None and n_jobs > 0:
        return int(n_jobs)
    return max(1, _count_usable_cores() + 1 + int(n_jobs or -1))


def _count_usable_cores() -> int:
    """Return the minimum of the CPU affinity count, the cgroup CPU quota and the OpenMP thread limit.

    `joblib.cpu_count` covers the first two, but importing joblib would slow every start-up. `os.process_cpu_count`
    covers the first, but requires Python 3.13.
    """
    affinity_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(affinity_count, _read_cgroup_quota(), _ThreadLimitController.limit)


@functools.cache
def _read_cgroup_quota() -> int:
    """Return the cgroup v2 or v1 CPU quota in cores, rounded up, or `sys.maxsize` if there is none."""
    for names in ["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]:
        try:
            quota, period = (int(field) for name in names for field in (CGROUP_DIRECTORY / name).read_text().split())
        except (OSError, ValueError):  # The file does not exist, or the quota is "max".
            continue
        if quota > 0:
            return math.ceil(quota / period)
    return sys.maxsize


def _read_omp_num_threads() -> int:
    """Return the outermost level of OMP_NUM_THREADS, which joblib and Dask set in their workers, or `sys.maxsize`."""
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(outermost) if outermost.isdecimal() and int(outermost) else sys.maxsize


class _ThreadLimitController(threadpoolctl.LibController):
    """Lets `threadpool_limits` set `limit` together with OpenMP's limit. A BLAS-only limit does not affect it."""

    user_api, internal_api = "openmp", "nearkin"
    # threadpoolctl discovers a pool by its shared library. nearkin has none, so it matches NumPy's.
    filename_prefixes = ("_multiarray_umath",)
    limit = _read_omp_num_threads()

    def get_num_threads(self) -> int:
        return _count_usable_cores()

    def set_num_threads(self, num_threads: int) -> None:
        _ThreadLimitController.limit = max(1, num_threads)

    def get_version(self) -> None:
        return None


threadpoolctl.register(_ThreadLimitController)


class _ThreadPool:
    """A pool of daemon threads. Unlike `ThreadPoolExecutor`, it accepts jobs after the main thread has exited."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], None], Future[None]]] = SimpleQueue()
        self._idle_threads, self._unstarted_threads = threading.Semaphore(0), threading.Semaphore(MAX_THREADS)

    def submit(self, job: Callable[[], None]) -> Future[None]:
        """Enqueue `job`. It may never start, so the caller must be able to cancel it and do the work itself."""
        future: Future[None] = Future()
        if not self._idle_threads.acquire(blocking=False) and self._unstarted_threads.acquire(blocking=False):
            try:
                threading.Thread(target=self._run_worker, name="nearkin", daemon=True).start()
            except RuntimeError:  # The system's thread limit is reached, or the interpreter is shutting down.
                self._unstarted_threads.release()
                return future
        self._jobs.put((job, future))
        return future

    def _run_worker(self) -> None:
        while True:
            _run_job(*self._jobs.get())
            self._idle_threads.release()


def _run_job(job: Callable[[], None], future: Future[None]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            job()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(None)


class _ThreadState(threading.local):
    cancel_events: tuple[threading.Event, ...] = ()  # One for this thread's current job and each enclosing job.


_pool = _ThreadPool()
_global_lock = threading.RLock()
_thread_state = _ThreadState()


def _reset_after_fork() -> None:
    """Replace the pool and the lock, since a forked child has none of the threads that serve or hold them."""
    global _pool, _global_lock
    _pool, _global_lock = _ThreadPool(), threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)


def run_blocks(
    process_block: Callable[[int, int], object], item_count: int, block_size: int, thread_count: int
) -> None:
    """Call `process_block(start, stop)` on blocks of at most `block_size` that partition `range(item_count)`.

    At most `thread_count` threads are used. An exception in any block, including KeyboardInterrupt, cancels the pending
    blocks and is re-raised once the running ones have finished.
    """
    block_size = max(1, block_size)
    if 0 < item_count <= block_size:
        process_block(0, item_count)
        return
    starts = range(0, item_count, block_size)
    worker_count = min(thread_count, len(starts))
    if worker_count <= 1:
        for start in starts:
            raise_if_cancelled()
            process_block(start, min(start + block_size, item_count))
        return
    pending_starts, pending_lock, cancelled = iter(starts), threading.Lock(), threading.Event()
    cancel_events = (*_thread_state.cancel_events, cancelled)

    def pop_start() -> int | None:
        with pending_lock:  # Without the GIL, an iterator may return the same item to two threads.
            return next(pending_starts, None)

    def run_pending_blocks() -> None:
        outer_events, _thread_state.cancel_events = _thread_state.cancel_events, cancel_events
        try:
            while (start := pop_start()) is not None:
                raise_if_cancelled()
                process_block(start, min(start + block_size, item_count))
        except BaseException as error:
            # Suppress this job's own CancelledError, so that it cannot mask the exception that caused it.
            if not (isinstance(error, CancelledError) and cancelled.is_set()):
                cancelled.set()
                raise
        finally:
            _thread_state.cancel_events = outer_events

    futures = [_pool.submit(run_pending_blocks) for _ in range(worker_count - 1)]
    try:
        run_pending_blocks()
        for future in futures:
            if not future.cancel():
                future.result()
    except BaseException:
        cancelled.set()
        wait([future for future in futures if not future.cancel()])
        raise


def run_row_blocks(process_block: Callable[[int, int], object], shape: tuple[int, ...], thread_count: int) -> None:
    """Call `process_block(start, stop)` on row blocks of about BLOCK_ELEMENTS elements of a matrix of `shape`."""
    run_blocks(process_block, shape[0], BLOCK_ELEMENTS // max(1, shape[1]), thread_count)


def map_in_threads(function: Callable[[Any], Any], items: Sequence[Any], thread_count: int) -> list[Any]:
    """Return `[function(item) for item in items]`, computed on `thread_count` threads. Use it for a few large jobs."""
    results = [None] * len(items)
    run_blocks(lambda index, _: results.__setitem__(index, function(items[index])), len(items), 1, thread_count)
    return results


def get_global_lock() -> AbstractContextManager[object]:
    """Return a fork-safe reentrant lock, for lazy initialization that concurrent callers should not repeat."""
    return _global_lock


def raise_if_cancelled() -> None:
    """Raise `CancelledError` if this thread's current job, or an enclosing job, has failed."""
    for event in _thread_state.cancel_events:
        if event.is_set():
            raise CancelledError
