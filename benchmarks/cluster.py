"""Compare the build and query times of two single-threaded Dask workers with a local index on two threads.

python benchmarks/cluster.py
"""

import time

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster, wait

import nearkin
import nearkin.dask

K = 10

# Each entry is (row_count, column_count, query_count, shard_count, direct_to_workers).
WORKLOADS = [
    (8_000_000, 3, 1_000_000, 2, True),
    (8_000_000, 3, 1_000_000, 2, False),
    (8_000_000, 3, 1_000_000, 8, True),
    (1_000_000, 128, 10_000, 2, False),
    (1_000_000, 128, 10_000, 8, False),
    (2_000_000, 32, 10_000, 4, False),
]

# Each workload is repeated for this long, and the fastest run is reported.
TIME_BUDGET_SECONDS = 5


def time_single_run(index_class, rows, queries):
    """Return the build seconds, the query seconds and the query result."""
    start_time = time.perf_counter()
    index = index_class(rows)
    build_end_time = time.perf_counter()
    result = index.query(queries, K)
    return build_end_time - start_time, time.perf_counter() - build_end_time, result


def time_fastest_run(*arguments):
    deadline, best = time.perf_counter() + TIME_BUDGET_SECONDS, time_single_run(*arguments)
    while time.perf_counter() < deadline:
        best = min(best, time_single_run(*arguments), key=lambda run: run[0] + run[1])
    return best


def main():
    print("| Rows x columns | Queries | Shards | Direct | Local build, s | Query | Dask build | Query | Over local |")
    print("|---" * 9 + "|")
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster) as client:
        for row_count, column_count, query_count, shard_count, direct_to_workers in WORKLOADS:
            client.direct_to_workers = direct_to_workers
            rng = da.random.default_rng(0)
            rows = rng.standard_normal(
                (row_count, column_count), chunks=(row_count // shard_count, -1), dtype=np.float32
            ).persist()
            queries = np.random.default_rng(1).standard_normal((query_count, column_count), np.float32)
            wait(rows)
            warm_up_rows = rng.standard_normal((80_000, column_count), chunks=(20_000, -1), dtype=np.float32)
            (
                time_single_run(nearkin.dask.Index, warm_up_rows, queries[:5000]),
                time_single_run(nearkin.Index, warm_up_rows.compute(), queries[:3000]),
            )
            *local_seconds, expected = time_fastest_run(nearkin.Index, rows.compute(), queries)
            *dask_seconds, result = time_fastest_run(nearkin.dask.Index, rows, queries)
            np.testing.assert_array_equal(result, expected)
            times = " | ".join(f"{seconds:.2f}" for seconds in (*local_seconds, *dask_seconds))
            direct_label = "yes" if direct_to_workers else "no"
            label = f"{row_count:,} x {column_count} | {query_count:,} | {shard_count} | {direct_label}"
            print(f"| {label} | {times} | {sum(dask_seconds) / sum(local_seconds):.2f} |", flush=True)


if __name__ == "__main__":
    main()
