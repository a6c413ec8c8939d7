"""`Index` under memory and time limits: adversarial rows, malformed files, SIGKILL and fork."""

import json
import multiprocessing
import os
import signal
import sys
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from search_cases import DISTRIBUTIONS, run_case
from search_oracle import compute_distances

from nearkin import Index
from nearkin.search.engines.ivf import engine as ivf_engine
from nearkin.search.engines.ivf import inverted_lists, nn_descent
from nearkin.search.serialization import container

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="uses Linux resource limits and signals"),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "search/saved"
MAX_EXTRA_BYTES, TIMEOUT_SECONDS = 2 << 30, 300


def run_with_limits(function):
    """Call `function` in a forked child, within MAX_EXTRA_BYTES and TIMEOUT_SECONDS, and return its exit code."""

    def run_child():
        import resource

        limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + MAX_EXTRA_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        signal.alarm(TIMEOUT_SECONDS)
        function()

    child = multiprocessing.get_context("fork").Process(target=run_child)
    child.start()
    child.join()
    return child.exitcode


@pytest.fixture(autouse=True)
def _enable_ivf_and_mmap_for_small_indexes(monkeypatch):
    monkeypatch.setattr(ivf_engine, "MIN_IVF_ROWS", 1000)
    monkeypatch.setattr(container, "MIN_MMAP_BYTES", 0)


def test_exact_query_matches_oracle_on_adversarial_rows():
    assert run_with_limits(lambda: [run_case(seed, small=seed % 10 > 0) for seed in range(1000, 1060)]) == 0


def test_approximate_query_reaches_recall_on_adversarial_rows(monkeypatch):
    """IVF and NN-descent are forced, even where they are no faster."""
    monkeypatch.setattr(ivf_engine, "MAX_SCANNED_FRACTION", 1)
    monkeypatch.setattr(nn_descent, "MAX_SCANNED_FRACTION", 1)
    monkeypatch.setattr(nn_descent, "DESCENT_COST", 0)

    def check_distribution(seed, name):
        rng = np.random.default_rng(seed)
        rows, queries = np.split(DISTRIBUTIONS[name](rng, (4400, rng.choice([1, 9, 33]))), [4000])
        metric, k = ["euclidean", "manhattan", "cosine"][seed % 3], int(rng.choice([1, 5, 40]))
        index, exact_index = (Index(rows, metric, engine="scan", n_jobs=2, recall=recall) for recall in (0.9, None))
        for Q, points in (queries, queries), (None, rows):
            (distances, numbers), kth_distances = index.query(Q, k), exact_index.query(Q, k)[0][:, -1:]
            assert numbers.min() >= 0, name
            assert (np.diff(np.sort(numbers)) > 0).all(), name
            assert (np.diff(distances) >= 0).all(), name
            assert (distances <= kth_distances).mean() >= 0.88, name
            assert_allclose(
                distances[0], compute_distances(rows[numbers[0]], points[0], metric), 1e-9, 1e-9, err_msg=name
            )

    assert run_with_limits(lambda: [check_distribution(seed, name) for seed, name in enumerate(DISTRIBUTIONS)]) == 0


def test_rebuild_does_not_deadlock_when_uint8_codes_cannot_separate_centroids(monkeypatch):
    """The k-means threads must then build a more precise filter, while their caller holds the rebuild lock."""
    monkeypatch.setattr(inverted_lists, "MIN_ROWS_PER_LIST", 10)
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(40_000, 16)) + 1e3 * rng.integers(2, size=(40_000, 1))
    index = Index(rows[:1], engine="scan", n_jobs=2, recall=0.9)
    index.add(rows[1:])
    assert run_with_limits(lambda: assert_array_equal(index.query(rows[:3])[1].ravel(), range(3))) == 0


@pytest.mark.parametrize("name", ["cosine", "seuclidean", "sparse", "recall"])
def test_load_does_not_allocate_oversized_declared_sizes(tmp_path, name):
    fixture_path, path = FIXTURE_DIRECTORY / f"{name}.index", tmp_path / "malformed.index"
    original = fixture_path.read_bytes()
    offset = container.HEADER.unpack(original[:64])[3]
    metadata, row_count = json.loads(original[offset:]), len(Index.load(fixture_path))

    def iter_mutations(node):
        """Yield the encoded metadata with each integer under `node`, in turn, replaced by a huge one."""
        for key, value in node.items() if isinstance(node, dict) else enumerate(node):
            if isinstance(value, dict | list):
                yield from iter_mutations(value)
            elif type(value) is int:
                for node[key] in 2**30, 2**45:
                    yield json.dumps(metadata).encode()
                node[key] = value

    def load_mutations():
        for encoded in iter_mutations(metadata):
            header = container.HEADER.pack(container.MAGIC, 1, zlib.crc32(encoded), offset, len(encoded))
            path.unlink(missing_ok=True)
            path.write_bytes(header + original[64:offset] + encoded)
            with suppress(ValueError):
                assert len(Index.load(path, n_jobs=2)) == row_count

    assert run_with_limits(load_mutations) == 0


@pytest.mark.parametrize(
    "kill_point",
    [(container.ContainerWriter, "write_metadata"), (os, "fsync"), (Path, "replace")],
    ids=lambda kill_point: kill_point[1],
)
def test_killed_save_preserves_old_file_and_next_save_removes_temporary_file(tmp_path, kill_point):
    path, new_index = tmp_path / "rows.index", Index(np.eye(5))
    Index(np.eye(3)).save(path)

    def save_until_killed():
        setattr(*kill_point, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        new_index.save(path)

    assert run_with_limits(save_until_killed) == -signal.SIGKILL
    assert len(Index.load(path)) == 3
    new_index.save(path)
    assert len(Index.load(path)) == 5
    assert [*tmp_path.iterdir()] == [path]


@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize("recall", [None, 0.9])
def test_query_in_forked_child_matches_parent(tmp_path, recall, is_loaded):
    rng, path = np.random.default_rng(0), tmp_path / "rows.index"
    points = rng.normal(size=(100, 32))[rng.integers(100, size=8000)] + rng.normal(size=(8000, 32))
    rows, warmup_queries, queries = np.split(points, [7000, 7500])
    index = Index(rows, engine="scan", n_jobs=2, recall=recall)
    if is_loaded:
        index.save(path)
        index = Index.load(path, engine="scan", n_jobs=2)
    index.query(warmup_queries, 5)
    assert (index.recall_ < 1) == bool(recall)

    def query_and_save():
        np.save(tmp_path / "result.npy", index.query(queries, 5))
        index.remove(range(100))
        index.save(path)  # replaces the file that the parent may have mapped

    assert run_with_limits(query_and_save) == 0
    assert_array_equal(np.load(tmp_path / "result.npy"), index.query(queries, 5))
    assert len(Index.load(path)) == len(index) - 100
