"""Time build plus query against every peer, and check the results against the oracle.

    python benchmarks/search.py [WORKLOAD ...] [--chart FILE.png] [--json FILE]

It prints Markdown tables. Run it on an otherwise idle machine.
"""

import argparse
import json
import sys
import time
import tracemalloc
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from peers import PEERS
from scipy.sparse import issparse
from workloads import MAIN_WORKLOADS, OTHER_WORKLOADS

from nearkin import Index

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from search_oracle import compute_distances

# The number of queries per workload that are checked against the oracle.
CHECKED_QUERY_COUNT = 16

# A peer is skipped if its estimated time exceeds the best time so far by this factor.
MAX_PEER_SLOWDOWN = 1.6

# If trees are this many times slower than brute force, or vice versa, the remaining peers of that family are skipped.
MAX_FAMILY_SLOWDOWN = 8

# Tree-based peers are skipped above this column count.
MAX_TREE_COLUMNS = 127


class Timing(NamedTuple):
    total: float
    build: float
    neighbors: object


def time_single_run(build, rows, queries, k):
    time.sleep(0.05)  # Let the previous library's threads stop busy-waiting.
    start_time = time.perf_counter()
    search = build(rows)
    build_end_time = time.perf_counter()
    neighbors = search(queries, k)
    return Timing(time.perf_counter() - start_time, build_end_time - start_time, neighbors)


def time_fastest_run(build, rows, queries, k, budget_seconds=1.5, runs=()):
    """Return the fastest of two to five runs, including any earlier `runs`."""
    runs = list(runs)
    while len(runs) < 2 or (len(runs) < 5 and sum(run.total for run in runs) < budget_seconds):
        runs.append(time_single_run(build, rows, queries, k))
    return min(runs, key=lambda run: run.total)


def estimate_seconds(build, rows, queries, k, limit_seconds):
    """Extrapolate the total time from growing query samples, until it is reliable or well above `limit_seconds`."""
    start_time = time.perf_counter()
    if (search := build(rows)) is None:
        return np.inf
    build_seconds, query_count, query_seconds = time.perf_counter() - start_time, 0, 0.0
    while query_count < queries.shape[0] and query_seconds < min(limit_seconds / 4, 0.3):
        query_count = min(max(4 * query_count, 16), queries.shape[0])
        start_time = time.perf_counter()
        search(queries[:query_count], k)
        query_seconds = time.perf_counter() - start_time
    return build_seconds + query_seconds * queries.shape[0] / query_count


def time_fastest_peers(workload, rows, queries, k, nearkin_seconds):
    """Return full timings for the peers whose estimated times are competitive."""
    builders, estimates, estimates_by_family = {}, {}, {False: [], True: []}
    for peer in PEERS:
        family_seconds, other_family_seconds = (
            min(estimates_by_family[is_tree], default=np.inf) for is_tree in (peer.is_tree, not peer.is_tree)
        )
        is_family_too_slow = np.inf > family_seconds > MAX_FAMILY_SLOWDOWN * other_family_seconds
        if (
            peer.supports_workload(workload, rows)
            and not is_family_too_slow
            and not (peer.is_tree and rows.shape[1] > MAX_TREE_COLUMNS)
        ):
            builders[peer.name] = partial(peer.build, workload=workload)
            builders[peer.name](rows[:256])  # Exclude the import from the trial's time.
            estimates[peer.name] = estimate_seconds(
                builders[peer.name], rows, queries, k, max(3 * nearkin_seconds, 0.3)
            )
            estimates_by_family[peer.is_tree].append(estimates[peer.name])
    timings = {}
    for name in sorted(estimates, key=estimates.get):
        best_seconds = min((timing.total for timing in timings.values()), default=np.inf)
        if estimates[name] < MAX_PEER_SLOWDOWN * best_seconds:
            timings[name] = time_single_run(builders[name], rows, queries, k)
            if timings[name].total < min(1.15 * best_seconds, 8):
                timings[name] = time_fastest_run(builders[name], rows, queries, k, runs=[timings[name]])
    return timings


def make_nearkin_builder(workload, is_self_query, **options):
    def build(rows):
        index = Index(rows, workload.metric, p=workload.p, **options)
        if workload.radius:
            return lambda queries, k: index.query_radius(queries, workload.radius)
        return lambda queries, k: index.query(None, k - 1)[1] if is_self_query else index.query(queries, k)[1]

    return build


def compute_oracle_distances(workload, rows, queries):
    """Return the oracle's distances to all `rows`, by query index, for evenly spaced `queries`."""
    query_indices = np.linspace(0, queries.shape[0] - 1, CHECKED_QUERY_COUNT).astype(int)
    rows, queries = (data.toarray() if issparse(data) else data for data in (rows, queries[query_indices]))
    metric = workload.metric
    if metric == "mahalanobis":
        whitening = np.linalg.cholesky(np.linalg.inv(np.cov(rows.T)))
        rows, queries, metric = rows @ whitening, queries @ whitening, "euclidean"
    rows = np.asfortranarray(rows)
    return {
        i: compute_distances(rows, query, metric, workload.p) for i, query in zip(query_indices, queries, strict=True)
    }


def count_incorrect_neighbors(workload, oracle_distances, neighbors, k, is_self_query=False):
    """Count neighbors beyond the true k-th distance, or on the wrong side of the radius. Any tied row is correct."""
    incorrect_count = 0
    for i, distances in oracle_distances.items():
        if workload.radius:
            returned_indices = (
                neighbors.rows[neighbors.starts[i] : neighbors.starts[i + 1]]
                if hasattr(neighbors, "starts")
                else neighbors[i]
            )
            incorrect_count += len(
                set(map(int, returned_indices)) ^ set(np.flatnonzero(distances <= workload.radius).tolist())
            )
        else:
            returned_indices = np.unique([*np.atleast_1d(neighbors[i]), *[i] * is_self_query]).astype(int)
            incorrect_count += k - np.count_nonzero(
                distances[returned_indices] <= np.partition(distances, k - 1)[k - 1] * (1 + 1e-9) + 1e-14
            )
    return int(incorrect_count)


def measure_peak_memory(build, rows, queries, k):
    """Return the peak allocation of build plus query, excluding the results, as a multiple of the size of `rows`."""
    tracemalloc.start()
    neighbors = build(rows)(queries, k)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    result_bytes = 2 * (neighbors.rows if hasattr(neighbors, "starts") else neighbors).nbytes
    return (peak_bytes - result_bytes) / (rows.data.nbytes + rows.indices.nbytes if issparse(rows) else rows.nbytes)


def benchmark_workload(workload, with_peers):
    rows, queries = workload.load()
    is_self_query = queries is None  # Peers then query k + 1 neighbors, and need not remove the row itself.
    queries, k = rows if is_self_query else queries, workload.k + is_self_query
    search_arguments = rows, queries, k
    time_single_run(make_nearkin_builder(workload, is_self_query), *search_arguments)  # Compile or load the kernels.
    timing = time_fastest_run(make_nearkin_builder(workload, is_self_query), *search_arguments)
    oracle_distances = compute_oracle_distances(workload, rows, queries)
    engine = Index(rows, workload.metric, p=workload.p).engine
    result = {
        "name": workload.name,
        "shape": f"{rows.shape[0]:,} x {rows.shape[1]:,} {rows.dtype}",
        "queries": "all" if is_self_query else f"{queries.shape[0]:,}",
        "k": "radius" if workload.radius else workload.k,
        "metric": workload.metric,
        "engine": engine,
        "total": timing.total,
        "build": timing.build,
        "wrong": count_incorrect_neighbors(workload, oracle_distances, timing.neighbors, k, is_self_query),
        "threads": time_fastest_run(
            make_nearkin_builder(workload, is_self_query, n_jobs=1), *search_arguments, budget_seconds=1
        ).total
        / timing.total,
        "memory": measure_peak_memory(make_nearkin_builder(workload, is_self_query), *search_arguments),
        "regret": 1.0,
    }
    if engine in ("tree", "scan") and workload.metric != "hamming":
        other_engine_options = {"engine": "scan" if engine == "tree" else "tree"}
        if (
            estimate_seconds(
                make_nearkin_builder(workload, False, **other_engine_options), *search_arguments, timing.total
            )
            < 12 * timing.total
        ):
            result["regret"] = max(
                1.0,
                timing.total
                / time_fastest_run(
                    make_nearkin_builder(workload, is_self_query, **other_engine_options),
                    *search_arguments,
                    budget_seconds=1,
                ).total,
            )
    if with_peers:
        peer_timings = time_fastest_peers(workload, *search_arguments, timing.total)
        peer = min(peer_timings, key=lambda name: peer_timings[name].total)
        result |= {
            "peer": peer,
            "peer_total": peer_timings[peer].total,
            "peer_build": peer_timings[peer].build,
            "peer_wrong": count_incorrect_neighbors(workload, oracle_distances, peer_timings[peer].neighbors, k),
            "speedup": peer_timings[peer].total / timing.total,
            "peers": {name: peer_timing.total for name, peer_timing in peer_timings.items()},
        }
    return result


COLUMNS = {
    "Workload": "{name}",
    "Rows": "{shape}",
    "Queries": "{queries}",
    "k": "{k}",
    "Engine": "{engine}",
    "Build + query, ms": "{build_ms:,.0f} + {query_ms:,.0f}",
    "Wrong": "{wrong}",
    "Threads": "{threads:.2f}",
    "Auto": "{regret:.2f}",
    "Memory": "{memory:.2f}",
}
PEER_COLUMNS = {
    "Fastest peer": "{peer}",
    "Its build + query": "{peer_build_ms:,.0f} + {peer_query_ms:,.0f}",
    "Its wrong": "{peer_wrong}",
    "Speed-up": "**{speedup:.1f}**",
}


def format_table_row(result, columns):
    times = {}
    for prefix in ("", "peer_") if "peer" in result else ("",):
        times[f"{prefix}build_ms"] = 1000 * result[f"{prefix}build"]
        times[f"{prefix}query_ms"] = 1000 * (result[f"{prefix}total"] - result[f"{prefix}build"])
    return "| " + " | ".join(cell.format(**result, **times) for cell in columns.values()) + " |"


def save_speedup_chart(results, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(8, 0.24 * len(results) + 1), layout="constrained")
    colors = ["#2a7f62" if result["engine"] == "tree" else "#3b6ea5" for result in results]
    speedups = [result["speedup"] for result in results]
    bars = axes.barh([result["name"] for result in results], np.subtract(speedups, 1), left=1, color=colors)
    axes.bar_label(bars, [f" {result['speedup']:.1f}x {result['peer']}" for result in results], fontsize=8)
    axes.set(xscale="log", xlim=(1, 3 * max(speedups)), ylim=(len(results) - 0.3, -0.7))
    axes.set_xticks([1, 2, 4, 8, 16, 32], ["1x", "2x", "4x", "8x", "16x", "32x"])
    axes.set_xlabel("Speed-up over the fastest peer, build plus query (green: tree, blue: scan)")
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="workloads to run; all by default")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--chart", type=Path)
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - {workload.name for workload in MAIN_WORKLOADS + OTHER_WORKLOADS}:
        parser.error(f"no workload named {', '.join(sorted(unknown))}")
    warnings.simplefilter("ignore")
    columns = COLUMNS if arguments.no_peers else COLUMNS | PEER_COLUMNS
    all_results = []
    for group in MAIN_WORKLOADS, OTHER_WORKLOADS:
        results = []
        print("\n| " + " | ".join(columns) + " |\n|" + "---|" * len(columns))
        for workload in group:
            if workload.name in arguments.names or not arguments.names:
                try:
                    results.append(benchmark_workload(workload, not arguments.no_peers))
                    print(format_table_row(results[-1], columns), flush=True)
                except FileNotFoundError as error:
                    print(f"{workload.name} skipped: no {error.filename}", file=sys.stderr)
        if results and not arguments.no_peers:
            speedups = [result["speedup"] for result in results]
            print(f"\nGeometric mean {np.exp(np.mean(np.log(speedups))):.2f}, lowest {min(speedups):.2f}")
            if arguments.chart and group is MAIN_WORKLOADS:
                save_speedup_chart(results, arguments.chart)
        all_results += results
    if arguments.json:
        arguments.json.write_text(json.dumps(all_results, indent=1))
    if any(result["wrong"] for result in all_results):
        sys.exit("nearkin disagreed with the oracle")


if __name__ == "__main__":
    main()
