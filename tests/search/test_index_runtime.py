"""`Index` under concurrent threads, forks, SIGINT and lazy imports, and its peak memory."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from nearkin import Index
from nearkin.runtime.parallel import get_global_lock

ROWS = np.random.default_rng(0).normal(size=(6000, 12))


@pytest.mark.parametrize("engine", ["tree", "scan"])
def test_query_is_thread_safe(engine):
    expected = Index(ROWS).query(ROWS[:2400], 5)
    index = Index(ROWS, engine=engine)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda queries: index.query(queries, 5), np.split(ROWS[:2400], 24)))
    np.testing.assert_array_equal(np.concatenate(results, axis=1), expected)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires os.fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_query_works_in_child_forked_while_global_lock_is_held():
    expected = Index(ROWS, engine="scan", n_jobs=2).query(ROWS, 3)
    lock_acquired, child_started = threading.Event(), threading.Event()

    def hold_lock():
        with get_global_lock():
            lock_acquired.set()
            child_started.wait()

    def check_query():
        np.testing.assert_array_equal(Index(ROWS, engine="scan", n_jobs=2).query(ROWS, 3), expected)

    threading.Thread(target=hold_lock).start()
    lock_acquired.wait()
    child = multiprocessing.get_context("fork").Process(target=check_query, daemon=True)
    child.start()
    child_started.set()
    child.join(120)
    assert child.exitcode == 0


@pytest.mark.parametrize("setup_code", ["", "run_query()"])
def test_query_works_after_main_thread_exits(setup_code):
    script = f"""
import threading, numpy, nearkin
rows = numpy.random.default_rng(0).normal(size=(50_000, 3))
def run_query():
    return nearkin.Index(rows, engine="tree", n_jobs=2).query(rows, 1)[1]
def query_after_main_exits():
    threading.main_thread().join()
    print((run_query().ravel() == numpy.arange(len(rows))).all())
{setup_code}
threading.Thread(target=query_after_main_exits).start()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout == "True\n", result.stderr


def test_sigint_cancels_query_and_leaves_index_usable(monkeypatch):
    from nearkin.search.engines.quantized import engine

    calls, original_kernel = [], engine.scan_blocks
    index = Index(ROWS, engine="scan", n_jobs=2)
    expected = index.query(ROWS[:9], 3)

    def interrupt_on_third_call(*arguments):
        calls.append(1)
        if len(calls) == 3:
            os.kill(os.getpid(), signal.SIGINT)
        return original_kernel(*arguments)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with SIGINT ignored.
    monkeypatch.setattr(engine, "scan_blocks", interrupt_on_third_call)
    with pytest.raises(KeyboardInterrupt):
        index.query(np.tile(ROWS, (100, 1)), 3)
    assert len(calls) < 100 * len(ROWS) / engine.BATCH_QUERIES[0] / 4
    np.testing.assert_array_equal(index.query(ROWS[:9], 3), expected)


@pytest.mark.skipif(sys.version_info < (3, 15), reason="requires lazy imports")
def test_index_compiles_under_lazy_imports(tmp_path):
    script = """
import sys, numpy, nearkin
nearkin.__version__  # This import is lazy too.
assert {"nearkin._fork_safety", "nearkin.runtime.parallel"} <= sys.modules.keys()
rows = numpy.random.default_rng(0).normal(size=(500, 3))
print(nearkin.Index(rows, engine="tree").query(rows[7:9], 1)[1].tolist())
"""
    command, environment = [sys.executable, "-X", "lazy_imports=all", "-c", script], {"NUMBA_CACHE_DIR": str(tmp_path)}
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert result.stdout == "[[7], [8]]\n", result.stderr


@pytest.mark.parametrize("shape", [(1_000_000, 4), (150_000, 128)])
def test_index_peak_memory_is_bounded_by_input_size(shape):
    rows = np.random.default_rng(0).standard_normal(shape, np.float32 if shape[1] > 4 else np.float64)
    Index(rows).query(rows[:600], 10)
    tracemalloc.start()
    distances, indices = Index(rows, n_jobs=2).query(rows[:600], 10)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 1.5 * rows.nbytes + distances.nbytes + indices.nbytes
