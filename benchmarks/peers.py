"""Wrap each peer library: `build(rows, workload)` returns `search(queries, k)`, which returns neighbor indices.

Every peer uses all cores. A peer without a cosine metric searches normalized rows, and normalization is timed.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.sparse import issparse
from threadpoolctl import ThreadpoolController

THREAD_COUNT = len(os.sched_getaffinity(0))
BLAS_CONTROLLER = ThreadpoolController().select(user_api="blas")
MINKOWSKI_EXPONENTS = {"euclidean": 2, "cosine": 2, "manhattan": 1, "chebyshev": np.inf}


class Peer(NamedTuple):
    name: str
    build: Callable
    metrics: set | None = None  # None means all metrics.
    is_tree: bool = False
    supports_radius: bool = False
    supports_sparse: bool = False

    def supports_workload(self, workload, rows):
        return (
            (self.metrics is None or workload.metric in self.metrics)
            and (workload.radius is None or self.supports_radius)
            and (self.supports_sparse or not issparse(rows))
        )


def prepare_rows(rows, workload, dtype=None):
    """Convert `rows` to floats, normalized if the metric needs it. Integers become float32, which is fastest."""
    rows = np.ascontiguousarray(rows, dtype or (rows.dtype if rows.dtype.kind == "f" else np.float32))
    if workload.metric == "correlation":
        rows = rows - rows.mean(axis=1, keepdims=True)
    if workload.metric in ("cosine", "correlation"):
        rows = rows / np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None]
    return rows


def build_sklearn(rows, workload, algorithm, module="sklearn.neighbors"):
    neighbors = __import__(module, fromlist=["NearestNeighbors"])
    uses_raw_input = issparse(rows) or workload.metric in ("jaccard", "hamming")
    prepare = (lambda data: data) if uses_raw_input else partial(prepare_rows, workload=workload)
    metric = workload.metric if uses_raw_input or workload.metric not in ("cosine", "correlation") else "euclidean"
    options = {"p": workload.p} if workload.p else {}
    if metric == "mahalanobis":
        options["metric_params"] = {"VI": np.linalg.inv(np.cov(rows.T))}
    model = neighbors.NearestNeighbors(algorithm=algorithm, metric=metric, n_jobs=THREAD_COUNT, **options).fit(
        prepare(rows)
    )
    if workload.radius:
        return lambda queries, k: model.radius_neighbors(prepare(queries), workload.radius)[1]
    return lambda queries, k: model.kneighbors(prepare(queries), k)[1]


def build_numpy_matmul(rows, workload):
    """Search by float32 matrix multiplication and `argpartition`, with blocks of queries on a thread pool."""
    rows = prepare_rows(rows, workload, np.float32)
    half_squared_norms = np.einsum("ij,ij->i", rows, rows) / 2

    def search_block(queries, k):
        scores = queries @ rows.T
        np.subtract(half_squared_norms, scores, out=scores)
        indices = np.argpartition(scores, k - 1, axis=1)[:, :k] if k > 1 else scores.argmin(axis=1)[:, None]
        return np.take_along_axis(indices, np.take_along_axis(scores, indices, 1).argsort(axis=1), 1)

    def search(queries, k):
        queries, block_size = prepare_rows(queries, workload, np.float32), max(min(256, 2**25 // len(rows)), 1)
        if len(queries) <= block_size:  # A single block uses BLAS's own threads.
            return search_block(queries, k)
        blocks = [queries[start : start + block_size] for start in range(0, len(queries), block_size)]
        with BLAS_CONTROLLER.limit(limits=1), ThreadPoolExecutor(THREAD_COUNT) as pool:
            return np.concatenate(list(pool.map(partial(search_block, k=k), blocks)))

    return search


def build_faiss_flat(rows, workload, blas_threshold):
    import faiss

    faiss_metrics = {"manhattan": faiss.METRIC_L1, "chebyshev": faiss.METRIC_Linf, "minkowski": faiss.METRIC_Lp}
    faiss_metrics["cosine"] = faiss_metrics["correlation"] = faiss.METRIC_INNER_PRODUCT
    index = faiss.IndexFlat(rows.shape[1], faiss_metrics.get(workload.metric, faiss.METRIC_L2))
    index.metric_arg = workload.p or 0
    index.add(prepare_rows(rows, workload, np.float32))

    def search(queries, k):
        faiss.cvar.distance_compute_blas_threshold = blas_threshold
        queries = prepare_rows(queries, workload, np.float32)
        if workload.radius:
            starts, _, indices = index.range_search(queries, workload.radius**2)
            return np.split(indices, starts[1:-1].astype(int))
        return index.search(queries, k)[1]

    return search


def build_faiss_binary(rows, workload):
    import faiss

    if rows.dtype != bool:
        return None
    index = faiss.IndexBinaryFlat(rows.shape[1])
    index.add(np.packbits(rows, axis=1))
    return lambda queries, k: index.search(np.packbits(queries, axis=1), k)[1]


def build_scipy_kdtree(rows, workload):
    from scipy.spatial import KDTree

    tree = KDTree(prepare_rows(rows, workload), leafsize=24, balanced_tree=False, compact_nodes=False)
    options = {"p": workload.p or MINKOWSKI_EXPONENTS[workload.metric], "workers": THREAD_COUNT}
    if workload.radius:
        return lambda queries, k: tree.query_ball_point(queries, workload.radius, return_sorted=False, **options)
    return lambda queries, k: tree.query(prepare_rows(queries, workload), k, **options)[1]


def build_pykdtree(rows, workload, leaf_size):
    from pykdtree.kdtree import KDTree

    tree = KDTree(prepare_rows(rows, workload), leafsize=leaf_size)
    return lambda queries, k: tree.query(prepare_rows(queries, workload), k)[1]


def build_pynanoflann(rows, workload):
    from pynanoflann import KDTree

    tree = KDTree(leaf_size=20, metric="l1" if workload.metric == "manhattan" else "l2")
    tree.fit(prepare_rows(rows, workload))
    return lambda queries, k: tree.kneighbors(prepare_rows(queries, workload), k, n_jobs=THREAD_COUNT)[1]


def build_napf(rows, workload):
    from napf import KDT

    tree = KDT(
        prepare_rows(rows, workload), metric=MINKOWSKI_EXPONENTS[workload.metric], leaf_size=20, nthread=THREAD_COUNT
    )
    if workload.radius:
        return lambda queries, k: tree.radius_search(queries, workload.radius**2, False)[0]
    return lambda queries, k: tree.knn_search(prepare_rows(queries, workload), k)[1]


L2_METRICS = {"euclidean", "cosine"}
L1_L2_METRICS = L2_METRICS | {"manhattan"}
MINKOWSKI_METRICS = L1_L2_METRICS | {"chebyshev", "minkowski"}
BRUTE_FORCE_METRICS = MINKOWSKI_METRICS | {"correlation"}
BALL_TREE_METRICS = {"haversine", "mahalanobis", "hamming", "jaccard"}

PEERS = [
    Peer("intelex", partial(build_sklearn, algorithm="brute", module="sklearnex.neighbors"), BRUTE_FORCE_METRICS),
    Peer("faiss BLAS", partial(build_faiss_flat, blas_threshold=0), BRUTE_FORCE_METRICS, supports_radius=True),
    Peer("NumPy", build_numpy_matmul, L2_METRICS | {"correlation"}),
    Peer("pykdtree", partial(build_pykdtree, leaf_size=16), L2_METRICS, is_tree=True),
    Peer("napf", build_napf, L1_L2_METRICS, is_tree=True, supports_radius=True),
    Peer(
        "intelex tree",
        partial(build_sklearn, algorithm="kd_tree", module="sklearnex.neighbors"),
        L2_METRICS,
        is_tree=True,
    ),
    Peer("pykdtree leaf 48", partial(build_pykdtree, leaf_size=48), L2_METRICS, is_tree=True),
    Peer("faiss direct", partial(build_faiss_flat, blas_threshold=2**31 - 1), L2_METRICS, supports_radius=True),
    Peer("faiss binary", build_faiss_binary, {"hamming"}),
    Peer("SciPy", build_scipy_kdtree, MINKOWSKI_METRICS, is_tree=True, supports_radius=True),
    Peer("pynanoflann", build_pynanoflann, L1_L2_METRICS, is_tree=True),
    Peer("scikit-learn", partial(build_sklearn, algorithm="brute"), supports_radius=True, supports_sparse=True),
    Peer(
        "scikit-learn kd",
        partial(build_sklearn, algorithm="kd_tree"),
        MINKOWSKI_METRICS,
        is_tree=True,
        supports_radius=True,
    ),
    Peer("scikit-learn ball", partial(build_sklearn, algorithm="ball_tree"), BALL_TREE_METRICS, is_tree=True),
]
