"""Time the GPU engine beside PyTorch and, if it is installed, FlashLib.

    python benchmarks/gpu.py [WORKLOAD ...]

Every contender keeps its rows on the device. A time includes uploading float32 queries from a NumPy array, and
downloading the distances and indices. It prints a Markdown table.
"""

import argparse
import time
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import torch

from nearkin import Index

# Queries that are checked against a float64 brute-force search.
CHECKED_QUERIES = 200

# The largest distance matrix that PyTorch computes at once.
MAX_MATRIX_ELEMENTS = 1 << 31

# A contender is repeated until it has run this long, or this often.
TARGET_SECONDS, MAX_REPEATS = 0.3, 200


class Workload(NamedTuple):
    distribution: str
    row_count: int
    column_count: int
    query_count: int
    k: int = 10
    metric: str = "euclidean"


WORKLOADS = {
    "normal-128": Workload("normal", 1_000_000, 128, 20_000),
    "normal-128-k100": Workload("normal", 1_000_000, 128, 20_000, k=100),
    "normal-768": Workload("normal", 1_000_000, 768, 20_000),
    "decaying-384-cosine": Workload("decaying", 1_000_000, 384, 20_000, metric="cosine"),
    "clustered-64": Workload("clustered", 1_000_000, 64, 20_000),
    "heavy-tails-64": Workload("heavy-tails", 1_000_000, 64, 20_000),
    "normal-3": Workload("normal", 1_000_000, 3, 20_000),
    "ten-million": Workload("normal", 10_000_000, 128, 10_000),
    "small": Workload("normal", 100_000, 32, 5_000),
    "hundred-queries": Workload("normal", 1_000_000, 128, 100),
    "one-query": Workload("normal", 1_000_000, 128, 1),
    "manhattan-64": Workload("normal", 200_000, 64, 2_000, metric="manhattan"),
}


def generate_points(distribution, count, column_count):
    torch.manual_seed(0)
    normal = partial(torch.randn, device="cuda")
    points = normal(count, column_count)
    match distribution:
        case "normal":
            return points
        case "decaying":  # As in embeddings, the variance along the i-th of some rotated axes falls as 1 / i.
            axes = torch.linalg.qr(normal(column_count, column_count))[0]
            return points / torch.arange(1, column_count + 1, device="cuda").sqrt() @ axes
        case "clustered":
            return points + 4 * normal(200, column_count)[torch.randint(200, (count,), device="cuda")]
        case "heavy-tails":  # Student's t with 2 degrees of freedom.
            return points / torch.empty_like(points).exponential_().clamp(min=1e-12).sqrt()
    raise ValueError(f"Unknown distribution {distribution!r}")


def measure_median_seconds(function):
    """Return the median time of `function` after one warm-up call, and its result."""
    result, durations = function(), []
    while len(durations) < 2 or (sum(durations) < TARGET_SECONDS and len(durations) < MAX_REPEATS):
        start = time.perf_counter()
        result = function()
        durations.append(time.perf_counter() - start)
    return float(np.median(durations)), result


def normalize_if_cosine(points, workload):
    return torch.nn.functional.normalize(points) if workload.metric == "cosine" else points


def build_torch_search(rows, workload):
    squared_norms, batch_size = rows.square().sum(1), max(MAX_MATRIX_ELEMENTS // len(rows), 1)

    def search_batch(queries):
        if workload.metric == "manhattan":
            return torch.cdist(queries, rows, p=1).topk(workload.k, largest=False)
        return torch.addmm(squared_norms, queries, rows.T, alpha=-2).topk(workload.k, largest=False)

    return lambda queries: [torch.cat(part) for part in zip(*map(search_batch, queries.split(batch_size)), strict=True)]


def build_flashlib_search(rows, workload):
    from flashlib import flash_knn

    return lambda queries: flash_knn(queries, rows, workload.k)


def run_peer(search, queries, dtype, workload):
    device_queries = normalize_if_cosine(torch.from_numpy(queries).cuda(), workload).to(dtype)
    return [tensor.cpu().numpy() for tensor in search(device_queries)]


def iterate_peers(rows, queries, workload):
    """Yield each peer's name, and a function that returns its distances and indices."""
    builders = {"PyTorch": build_torch_search}
    if find_spec("flashlib") and workload.metric != "manhattan":
        builders["FlashLib"] = build_flashlib_search
    for dtype in (torch.float32,) if workload.metric == "manhattan" else (torch.float32, torch.float16):
        for name, build_search in builders.items():
            search = build_search(normalize_if_cosine(rows, workload).to(dtype), workload)
            yield f"{name} {str(dtype).removeprefix('torch.')}", partial(run_peer, search, queries, dtype, workload)


def find_true_neighbors(rows, queries, workload):
    rows, queries = (normalize_if_cosine(points.double(), workload) for points in (rows, queries[:CHECKED_QUERIES]))
    distances = torch.cdist(queries, rows, p=1 if workload.metric == "manhattan" else 2)
    return distances.topk(workload.k, largest=False).indices.cpu().numpy()


def measure_workload(workload):
    """Return the build time, and each contender's query time and fraction of missed neighbors."""
    points = generate_points(workload.distribution, workload.row_count + workload.query_count, workload.column_count)
    rows, queries = points.split([workload.row_count, workload.query_count])
    expected, host_queries = find_true_neighbors(rows, queries, workload), queries.cpu().numpy()
    build_seconds, index = measure_median_seconds(partial(Index, rows.cpu().numpy(), workload.metric, engine="gpu"))

    def measure_search(search):
        seconds, (_, indices) = measure_median_seconds(search)
        return seconds, 1 - (expected[:, :, None] == indices[:CHECKED_QUERIES, None]).any(axis=2).mean()

    results = {"nearkin": measure_search(partial(index.query, host_queries, workload.k))}
    results |= {name: measure_search(search) for name, search in iterate_peers(rows, host_queries, workload)}
    torch.cuda.empty_cache()
    return build_seconds, results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=WORKLOADS, help="workloads to run; all by default")
    names = parser.parse_args().names or WORKLOADS
    contenders = ["nearkin", "PyTorch float32", "PyTorch float16", "FlashLib float32", "FlashLib float16"]
    header = ["Workload", "Rows", "Queries", "k", "Build, s", *contenders, "Speed-up"]
    print(f"{torch.cuda.get_device_name()}. Query times are in ms, with any share of missed neighbors.\n")
    print(f"| {' | '.join(header)} |\n|" + "---|" * len(header))
    for name in names:
        workload = WORKLOADS[name]
        build_seconds, results = measure_workload(workload)
        shape = f"{workload.row_count:,} x {workload.column_count}"
        cells = [name, shape, f"{workload.query_count:,}", str(workload.k), f"{build_seconds:.2f}"]
        for contender in contenders:
            seconds, missed = results.get(contender, (None, 0))
            cells.append("" if seconds is None else f"{seconds * 1e3:,.2f}" + f" ({missed:.2%})" * bool(missed))
        own_seconds, own_missed = results.pop("nearkin")
        speedup = min(seconds for seconds, _ in results.values()) / own_seconds
        print(f"| {' | '.join(cells)} | **{speedup:.1f}** |", flush=True)
        if own_missed:
            raise SystemExit(f"nearkin missed neighbors in {name}")


if __name__ == "__main__":
    main()
