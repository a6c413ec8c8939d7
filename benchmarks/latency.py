"""Measure latencies: one query, a small batch, the response to Ctrl-C, start-up, and the first run.

python benchmarks/latency.py
"""

import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import faiss
import numpy as np
from sklearn.neighbors import KNeighborsClassifier

from nearkin import AutoKNNClassifier, Index, load

rng = np.random.default_rng(0)
logging.getLogger("nearkin").setLevel(logging.ERROR)


def measure_median_ms(search, batches):
    times = []
    for batch in batches:
        start_time = time.perf_counter()
        search(batch, 10)
        times.append(time.perf_counter() - start_time)
    return 1000 * np.median(times)


def benchmark_single_query(row_count, column_count):
    rows, queries = np.split(rng.standard_normal((row_count + 40, column_count), np.float32), [row_count])
    peer = faiss.IndexFlatL2(column_count)
    peer.add(rows)
    nearkin_time = measure_median_ms(Index(rows).query, queries[:, None])
    peer_time = measure_median_ms(peer.search, queries[:, None])
    print(
        f"One query, {row_count:,} x {column_count}: {nearkin_time:.3f} ms, faiss {peer_time:.3f} ms, "
        f"{peer_time / nearkin_time:.1f}x"
    )


def benchmark_small_batch():
    rows, queries = np.split(rng.standard_normal((1_000_060, 128), np.float32), [1_000_000])
    serial_ms, parallel_ms = (
        measure_median_ms(Index(rows, n_jobs=n_jobs).query, np.split(queries, 15)) for n_jobs in (1, None)
    )
    print(
        f"Four queries, 1,000,000 x 128: {serial_ms:.1f} ms on one thread, {parallel_ms:.1f} ms on all, "
        f"{serial_ms / parallel_ms:.2f}x"
    )


def benchmark_interrupt(engine):
    rows = rng.standard_normal((1_000_000, 64), np.float32)
    index = Index(rows, engine=engine)
    index.query(rows[:1], 10)
    threading.Timer(2, os.kill, [os.getpid(), signal.SIGINT]).start()
    start_time = time.perf_counter()
    try:
        index.query(rows, 10)
    except KeyboardInterrupt:
        print(f"Ctrl-C stops the {engine} in {time.perf_counter() - start_time - 2:.2f} s")


def benchmark_first_run(name, *arguments):
    with tempfile.TemporaryDirectory() as directory:
        times = []
        for _ in range(2):
            start_time, environment = time.perf_counter(), os.environ | {"NUMBA_CACHE_DIR": directory}
            subprocess.run(
                [sys.executable, *arguments], env=environment, cwd=directory, check=True, capture_output=True
            )
            times.append(time.perf_counter() - start_time)
    print(f"{name}: {times[0]:.1f} s the first time, then {times[1]:.1f} s")


def measure_process_seconds(directory, *arguments):
    times = []
    for _ in range(7):
        start_time = time.perf_counter()
        subprocess.run([sys.executable, *arguments], cwd=directory, check=True, capture_output=True)
        times.append(time.perf_counter() - start_time)
    return np.median(times)


def benchmark_startup():
    X = rng.normal(size=(1000, 9))
    y, row = (X[:, 0] * X[:, 1] + X[:, 2] > 0.3 * rng.normal(size=len(X))).astype(int), ",".join("1" * 9)
    with tempfile.TemporaryDirectory() as directory:
        print(f"nearkin --help: {measure_process_seconds(directory, '-m', 'nearkin', '--help'):.2f} s")
        AutoKNNClassifier().fit(X, y).save(path := Path(directory) / "m")
        (Path(directory) / "p").write_bytes(pickle.dumps(KNeighborsClassifier().fit(X, y)))
        nearkin_time = measure_process_seconds(directory, "-m", "nearkin", "predict", "m", "--row", row)
        peer_time = measure_process_seconds(
            directory, "-c", f"import pickle; pickle.load(open('p', 'rb')).predict([[{row}]])"
        )
        load_seconds = measure_median_ms(lambda *_: load(path).predict(X[:1]), range(5)) / 1000
        print(f"predict --row {nearkin_time:.2f} s, a pickle {peer_time:.2f} s; load and one row {load_seconds:.2f} s")


if __name__ == "__main__":
    for shape in (5_000, 128), (20_000, 128), (100_000, 128), (50_000, 768):
        benchmark_single_query(*shape)
    benchmark_small_batch()
    benchmark_startup()
    for engine in "tree", "scan":
        benchmark_interrupt(engine)
    benchmark_first_run("nearkin fit --example", "-m", "nearkin", "fit", "--example")
    benchmark_first_run("nearkin compile", "-m", "nearkin", "compile")
    search_script = "import numpy, nearkin; X = numpy.random.rand(5000, {}); nearkin.Index(X).query(X, 10)"
    for column_count in 3, 12, 128:
        benchmark_first_run(f"Index on {column_count} columns", "-c", search_script.format(column_count))
