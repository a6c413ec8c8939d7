"""Compare approximate search on real embeddings with pynndescent, faiss, hnswlib and rabitqlib at equal recall.

    python benchmarks/recall.py glosses                                   # every job but growth, and every library
    python benchmarks/recall.py words --jobs queries --libraries nearkin rabitqlib faiss-ivf
    python benchmarks/recall.py tokens --jobs growth

The data sets are in the same directory as NEARKIN_SENTENCES. embed_sentences.py writes glosses.npy and tokens.npy.
words.npy has the word vectors of spaCy's en_core_web_lg 3.8 (Explosion, CC0). Create it once by passing that package's
file `vocab/vectors` to --spacy-vectors.

Rows are normalized beforehand, so inner product, Euclidean distance and cosine give the same ranking.
Recall is measured on 2,000 queries against nearkin's exact search, and a tie with the k-th neighbor is correct. A
peer's search effort (`ef`, `nprobe` or `n_neighbors`) is tuned on the same queries to about the minimum that reaches
the target recall. That tuning is not timed, but nearkin's is. Every library uses all cores. Compilation is not timed.
"""

import argparse
import os
from functools import cache, partial
from time import perf_counter

import numpy as np
from numba.core.event import install_timer
from workloads import GLOSSES_PATH, TOKENS_PATH, WORDS_PATH

from nearkin import Index

DATA_SETS = {"glosses": GLOSSES_PATH, "tokens": TOKENS_PATH, "words": WORDS_PATH}
THREAD_COUNT = len(os.sched_getaffinity(0))
GRAPH_K, QUERY_K = 15, 10
EVALUATION_QUERY_COUNT, SINGLE_QUERY_COUNT, WARM_UP_ROWS = 2_000, 300, 100_000

# A peer's batch that would take longer than this is not run. Its time is extrapolated from the evaluation queries.
MAX_BATCH_SECONDS = 3


def search_faiss(faiss, index, queries):
    """Search `index`, on one thread for a single query. Restore the OpenMP setting, which other peers share."""
    faiss.omp_set_num_threads(min(THREAD_COUNT, len(queries)))
    indices = index.search(queries, QUERY_K)[1]
    faiss.omp_set_num_threads(THREAD_COUNT)
    return indices


def build_faiss_hnsw(rows, degree, ef_construction):
    import faiss

    index = faiss.IndexHNSWFlat(rows.shape[1], degree, faiss.METRIC_INNER_PRODUCT)
    index.hnsw.efConstruction = ef_construction
    index.add(rows)

    def search(queries, effort):
        index.hnsw.efSearch = effort
        return search_faiss(faiss, index, queries)

    return search


def build_faiss_ivf(rows, nlist_factor, fast_scan):
    """Build IVF with `nlist_factor * sqrt(len(rows))` lists, whose centroids are trained on a sample.

    With `fast_scan`, use 4-bit PQ codes for each two columns, and rerank 10 * k candidates.
    """
    import faiss

    encoding = f"PQ{rows.shape[1] // 2}x4fs,RFlat" if fast_scan else "Flat"
    index = faiss.index_factory(rows.shape[1], f"IVF{int(nlist_factor * len(rows) ** 0.5)},{encoding}")
    ivf_index = faiss.extract_index_ivf(index)
    ivf_index.cp.max_points_per_centroid = 40
    if fast_scan:
        index.k_factor = 10
    index.train(rows)
    index.add(rows)

    def search(queries, effort):
        ivf_index.nprobe = effort
        return search_faiss(faiss, index, queries)

    return search


def build_hnswlib(rows, degree, ef_construction):
    import hnswlib

    index = hnswlib.Index("ip", rows.shape[1])
    index.init_index(len(rows), M=degree, ef_construction=ef_construction)
    index.add_items(rows, num_threads=THREAD_COUNT)

    def search(queries, effort):
        index.set_ef(effort)
        return index.knn_query(queries, QUERY_K, num_threads=min(THREAD_COUNT, len(queries)))[0].astype(np.int64)

    return search


def build_rabitq_ivf(rows, nlist_factor, points_per_list):
    """Build IVF with one bit per column, and rerank with the original rows."""
    import rabitqlib

    index = rabitqlib.IvfIndex(rows.shape[1], int(nlist_factor * len(rows) ** 0.5), nbits=32, seed=0)
    index.cp.max_points_per_centroid = points_per_list
    index.add(rows, num_threads=THREAD_COUNT, fast_quantization=True)
    return lambda queries, effort: index.search(queries, QUERY_K, effort, num_threads=min(THREAD_COUNT, len(queries)))[
        0
    ]


def build_symphonyqg(rows):
    import rabitqlib

    index = rabitqlib.SymqgIndex(rows.shape[1], seed=0)
    index.add(rows, num_threads=THREAD_COUNT)
    return lambda queries, effort: index.search(
        queries, QUERY_K, max(effort, QUERY_K), num_threads=min(THREAD_COUNT, len(queries))
    )[0]


# Each builds an index of `rows` and returns `search(queries, effort)`, which returns neighbor indices.
PEERS = {
    "rabitqlib-ivf-light": partial(build_rabitq_ivf, nlist_factor=1, points_per_list=40),
    "rabitqlib-ivf": partial(build_rabitq_ivf, nlist_factor=4, points_per_list=256),
    "rabitqlib-symphonyqg": build_symphonyqg,
    "faiss-ivf-fast-scan": partial(build_faiss_ivf, nlist_factor=2, fast_scan=True),
    "faiss-ivf-flat": partial(build_faiss_ivf, nlist_factor=4, fast_scan=False),
    "faiss-hnsw-light": partial(build_faiss_hnsw, degree=16, ef_construction=24),
    "faiss-hnsw-default": partial(build_faiss_hnsw, degree=32, ef_construction=40),
    "hnswlib-light": partial(build_hnswlib, degree=16, ef_construction=40),
    "hnswlib-default": partial(build_hnswlib, degree=16, ef_construction=200),
}


def time_call(function, *arguments):
    start_time = perf_counter()
    result = function(*arguments)
    return result, perf_counter() - start_time


def print_table_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_table_header(title, *columns):
    print(f"\n{title}\n")
    print_table_row(*columns)
    print_table_row(*["---"] * len(columns))


def make_recall_scorer(rows, queries, k):
    """Return a function from neighbor indices to recall. If `queries` is None, score the k-NN graph of `rows`."""
    is_graph = queries is None
    evaluation_queries = (rows if is_graph else queries)[:EVALUATION_QUERY_COUNT].astype(np.float64)
    kth_distances = Index(rows).query(evaluation_queries, k + is_graph)[0][:, -1:]

    def compute_recall(indices):
        indices = indices[:EVALUATION_QUERY_COUNT]
        if is_graph:
            is_self = indices == np.arange(len(indices))[:, None]
            indices = np.take_along_axis(indices, is_self.argsort(axis=1, kind="stable")[:, :k], axis=1)
        distances = np.linalg.norm(rows[indices] - evaluation_queries[:, None], axis=2)
        return np.mean((indices >= 0) & (distances <= kth_distances + 1e-6))

    return compute_recall


def find_min_effort(get_recall, target_recall, min_effort, max_effort):
    """Return the minimum effort that reaches `target_recall`, or `max_effort` if none does.

    The result is within 10% in effort or in miss rate. Trials are expensive, so the search interpolates on the
    assumption that the miss rate is a power law of the effort.
    """

    def get_miss_rate(effort):
        return max(1 - get_recall(effort), 1e-5)

    max_miss_rate, low, high = 1 - target_recall + 1e-12, min_effort, min_effort
    while get_miss_rate(high) > max_miss_rate and high < max_effort:
        low, high = high, min(2 * high, max_effort)
    while high > max(low + 1, 1.1 * low) and get_miss_rate(high) < 0.9 * max_miss_rate:
        fraction = np.log(get_miss_rate(low) / (0.95 * max_miss_rate)) / np.log(
            get_miss_rate(low) / get_miss_rate(high)
        )
        candidate = int(np.clip(np.ceil(low * (high / low) ** fraction), low + 1, high - 1))
        low, high = (low, candidate) if get_miss_rate(candidate) <= max_miss_rate else (candidate, high)
    return high


def format_recall(recall, target_recall):
    return f"{recall:.4f}" + " (missed)" * bool(recall < target_recall - 0.005)


def run_nearkin_graph(rows, recall):
    index = Index(rows, recall=recall)
    return index, index.query(None, GRAPH_K)[1]


def run_nearkin_queries(rows, queries, recall):
    index = Index(rows, recall=recall)
    return index, index.query(queries, QUERY_K)[1]


def benchmark_graph(rows, target_recalls, libraries):
    title = f"The graph of {len(rows):,} x {rows.shape[1]}, k = {GRAPH_K}"
    print_table_header(title, "Library", "Asked", "Setting", "Recall", "Seconds")
    compute_recall = make_recall_scorer(rows, None, GRAPH_K)
    if "nearkin" in libraries:
        run_nearkin_graph(rows[:WARM_UP_ROWS], target_recalls[0])
        for target_recall in target_recalls:
            (index, indices), seconds = time_call(run_nearkin_graph, rows, target_recall)
            print_table_row(
                "nearkin",
                target_recall,
                f"recall_ {index.recall_:.4f}",
                format_recall(compute_recall(indices), target_recall),
                f"{seconds:.2f}",
            )
    if "pynndescent" in libraries:
        from pynndescent import NNDescent

        def run_nn_descent(rows, effort):
            return NNDescent(rows, "dot", n_neighbors=effort, random_state=0).neighbor_graph[0]

        @cache
        def run_trial(effort):
            compile_times = []  # Larger inputs reach code that the warm-up did not compile.
            with install_timer("numba:compiler_lock", compile_times.append):
                indices, seconds = time_call(run_nn_descent, rows, effort)
            return compute_recall(indices), seconds - sum(compile_times)

        run_nn_descent(rows[:3_000], GRAPH_K + 1)
        for target_recall in target_recalls:
            effort = find_min_effort(lambda effort: run_trial(effort)[0], target_recall, GRAPH_K + 1, 128)
            recall, seconds = run_trial(effort)
            print_table_row(
                "pynndescent",
                target_recall,
                f"n_neighbors {effort}",
                format_recall(recall, target_recall),
                f"{seconds:.2f}",
            )


def benchmark_queries(rows, queries, target_recalls, libraries):
    title = (
        f"{len(queries):,} queries in {len(rows):,} x {rows.shape[1]}, k = {QUERY_K} "
        f"(~: scaled up from {EVALUATION_QUERY_COUNT:,})"
    )
    time_headers = "Build, s", "Build + queries, s", "Queries/s, batch", "Queries/s, one at a time"
    print_table_header(title, "Library", "Asked", "Setting", "Recall", *time_headers)
    compute_recall = make_recall_scorer(rows, queries, QUERY_K)
    if "nearkin" in libraries:
        run_nearkin_queries(rows[:WARM_UP_ROWS], queries[: WARM_UP_ROWS // 10], target_recalls[0])
        for target_recall in target_recalls:
            (index, indices), seconds = time_call(run_nearkin_queries, rows, queries, target_recall)
            cells = (
                "nearkin",
                target_recall,
                f"recall_ {index.recall_:.4f}",
                format_recall(compute_recall(indices), target_recall),
            )
            search = partial(index.query, k=QUERY_K)
            query_seconds = time_call(search, queries)[1]  # Part of the build is deferred until the first query.
            print_table_row(
                *cells,
                f"{seconds - query_seconds:.2f}",
                f"{seconds:.2f}",
                f"{len(queries) / query_seconds:,.0f}",
                measure_single_query_rate(search, queries),
            )
    for name in filter(PEERS.__contains__, libraries):
        benchmark_peer_queries(name, rows, queries, target_recalls, compute_recall)


def benchmark_peer_queries(name, rows, queries, target_recalls, compute_recall):
    search, build_seconds = time_call(PEERS[name], rows)
    evaluation_queries = queries[:EVALUATION_QUERY_COUNT]

    @cache
    def run_trial(effort):
        indices, seconds = time_call(search, evaluation_queries, effort)
        return compute_recall(indices), seconds * len(queries) / len(evaluation_queries)

    for target_recall in target_recalls:
        effort = find_min_effort(
            lambda effort: run_trial(effort)[0], target_recall, 4 if "ivf" in name else QUERY_K, 2048
        )
        recall, seconds = run_trial(effort)
        if not (estimate_marker := "~" * (seconds > MAX_BATCH_SECONDS)):
            seconds = time_call(search, queries, effort)[1]
        cells = (
            name,
            target_recall,
            f"{'nprobe' if 'ivf' in name else 'ef'} {effort}",
            format_recall(recall, target_recall),
            f"{build_seconds:.2f}",
        )
        rates = f"{len(queries) / seconds:,.0f}", measure_single_query_rate(partial(search, effort=effort), queries)
        print_table_row(*cells, f"{estimate_marker}{build_seconds + seconds:.2f}", *rates)


def measure_single_query_rate(search, queries):
    """Return the formatted queries per second when `search` is called once per query."""
    single_queries = queries[:SINGLE_QUERY_COUNT, None]
    search(queries[-1:])
    return f"{len(single_queries) / time_call(lambda: [search(query) for query in single_queries])[1]:,.0f}"


def benchmark_scaling(rows, queries, target_recalls):
    print_table_header("Ten times the rows and queries", "Job", "Asked", "Rows", "Recall", "Seconds", "Growth")
    subsets = [(rows[: len(rows) // 10], queries[: len(queries) // 10]), (rows, queries)]
    jobs = {
        "graph": lambda rows, queries, recall: run_nearkin_graph(rows, recall),
        "build + queries": run_nearkin_queries,
    }
    for name, job in jobs.items():
        job(*subsets[0], target_recalls[0])
        baseline_seconds = {}
        for row_subset, query_subset in subsets:
            compute_recall = (
                make_recall_scorer(row_subset, None, GRAPH_K)
                if name == "graph"
                else make_recall_scorer(row_subset, query_subset, QUERY_K)
            )
            for target_recall in target_recalls:
                (_, indices), seconds = time_call(job, row_subset, query_subset, target_recall)
                time_ratio = seconds / baseline_seconds.setdefault(target_recall, seconds)
                print_table_row(
                    name,
                    target_recall,
                    f"{len(row_subset):,}",
                    format_recall(compute_recall(indices), target_recall),
                    f"{seconds:.2f}",
                    f"{time_ratio:.1f}",
                )


def save_word_vectors(file):
    vectors = np.load(file)
    np.save(WORDS_PATH, np.random.default_rng(0).permutation(vectors[vectors.any(axis=1)]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", choices=DATA_SETS)
    parser.add_argument("--jobs", nargs="+", choices=["graph", "queries", "growth"], default=["graph", "queries"])
    parser.add_argument(
        "--libraries", nargs="+", default=[""], help=f"prefixes of: nearkin pynndescent {' '.join(PEERS)}"
    )
    parser.add_argument("--recalls", nargs="+", type=float, default=[0.95, 0.99])
    parser.add_argument("--rows", type=int, help="maximum number of rows, including queries")
    parser.add_argument("--spacy-vectors", help="create words.npy from this file first")
    options = parser.parse_args()
    if options.spacy_vectors:
        save_word_vectors(options.spacy_vectors)
    libraries = [name for name in ("nearkin", "pynndescent", *PEERS) if name.startswith(tuple(options.libraries))]
    data = np.array(np.load(DATA_SETS[options.data], mmap_mode="r")[: options.rows], np.float32)  # already shuffled
    data /= np.sqrt(np.einsum("ij,ij->i", data, data))[:, None]
    rows, queries = np.split(data, [len(data) - len(data) // 11])
    if "graph" in options.jobs:
        benchmark_graph(data, options.recalls, libraries)
    if "queries" in options.jobs:
        benchmark_queries(rows, queries, options.recalls, libraries)
    if "growth" in options.jobs:
        benchmark_scaling(rows, queries, options.recalls)


if __name__ == "__main__":
    main()
