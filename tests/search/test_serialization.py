"""`Index.save` and `Index.load`."""

import copy
import json
import pickle
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.sparse import csr_array

from nearkin import Index
from nearkin.search.engines.ivf import engine as ivf_engine
from nearkin.search.serialization import container

FIXTURE_DIRECTORY = Path(__file__).parent / "saved"

# The rows that the fixture files were built from.
FIXTURE_ROWS = (np.arange(40 * 8).reshape(40, 8) ** 3 % 11 - 3.0) * (np.arange(40)[:, None] % 9 > 0)

CASES = [
    *((metric, 3, np.asarray, {}) for metric in ("euclidean", "cosine", "mahalanobis", "hamming", "canberra")),
    *((metric, 40, np.asarray, {"engine": "scan"}) for metric in ("manhattan", "cosine", "correlation", "seuclidean")),
    *((metric, 12, csr_array, {}) for metric in ("euclidean", "cosine", "correlation")),
    ("cosine", 300, np.float32, {}),
    ("euclidean", 300, lambda rows: np.uint8(3 * rows), {}),
    ("jaccard", 70, np.asarray, {}),
    ("hamming", 70, np.bool_, {}),
    ("haversine", 2, np.asarray, {}),
    ("nan_euclidean", 5, lambda rows: np.where(rows == 0, np.nan, rows), {}),
    ("minkowski", 4, np.asarray, {"p": 3}),
    ("minkowski", 4, np.asarray, {"metric_params": {"p": np.inf}}),
    ("minkowski", 3, np.asarray, {"p": 1.5, "metric_params": {"w": [1, 2, 3]}}),
    ("mahalanobis", 3, np.asarray, {"metric_params": {"VI": np.diag([1, 2, 3])}}),
]


@pytest.fixture
def path(tmp_path, monkeypatch):
    """Return a path for an index file, which is memory-mapped at any size."""
    monkeypatch.setattr(container, "MIN_MMAP_BYTES", 0)
    return tmp_path / "rows.index"


def assert_indexes_equal(index, reference, queries):
    assert index.shape == reference.shape
    assert_array_equal(index.numbers, reference.numbers)
    for Q in (queries[:1], queries, None):
        for actual, expected in zip(index.query(Q, 7), reference.query(Q, 7), strict=True):
            assert_array_equal(actual, expected)
    radii = reference.query(queries, 3)[0][:, -1]
    assert_array_equal(index.query_radius(queries, radii).rows, reference.query_radius(queries, radii).rows)


@pytest.mark.parametrize(("metric", "column_count", "convert", "options"), CASES)
def test_loaded_index_matches_original_across_add_and_remove(path, metric, column_count, convert, options):
    rng = np.random.default_rng(column_count)
    distinct = rng.integers(0, 3, (150, column_count)) * (rng.random((150, 1)) < 0.95) / 3

    def sample_rows(row_count):
        return convert(distinct[rng.integers(len(distinct), size=row_count)])

    index, queries = Index(sample_rows(600), metric, **options), sample_rows(6)
    index.save(path)
    loaded = Index.load(path, engine=options.get("engine", "auto"))
    assert_indexes_equal(pickle.loads(pickle.dumps(loaded)), index, queries)
    for added_count in (5, 0, 100):
        new_rows, removed = sample_rows(added_count), [*rng.choice(index.numbers[:-1], 20), index.numbers[-1]]
        assert_array_equal(loaded.add(new_rows), index.add(new_rows))
        loaded.remove(removed)
        index.remove(removed)
        loaded.save(path)  # replaces the file that it has mapped
        previous, loaded = loaded, Index.load(path)
        assert_indexes_equal(Index.load(path), copy.deepcopy(index), queries)
        assert_array_equal(previous.query(queries, 3)[1], index.query(queries, 3)[1])


@pytest.mark.parametrize("engine", ["tree", "scan"])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_load_accepts_file_saved_by_another_engine(path, metric, engine):
    rows = np.random.default_rng(0).normal(size=(400, 9)) * np.logspace(-140, 140, 400)[:, None]
    (index := Index(rows, metric, engine=engine)).save(path)
    other_engine = "scan" if engine == "tree" else "tree"
    loaded = Index.load(path, engine=other_engine)
    assert loaded.engine == other_engine
    assert_indexes_equal(loaded, index, rows[::9])


@pytest.mark.parametrize("convert", [np.asarray, csr_array])
@pytest.mark.parametrize("engine", ["tree", "scan"])
def test_save_omits_removed_rows(path, engine, convert):
    rows = np.random.default_rng(0).random((100, 4))
    index = Index(convert(rows), engine=engine)
    index.remove(17)
    index.save(path)
    assert rows[16].tobytes() in path.read_bytes()
    assert not any(value.tobytes() in path.read_bytes() for value in rows[17])


@pytest.mark.parametrize("metric", ["euclidean", "mahalanobis", "cosine"])
def test_save_of_empty_index_preserves_next_row_number(path, metric):
    index = Index(np.eye(3), metric)
    index.remove([0, 1, 2])
    index.save(path)
    loaded = Index.load(path)
    assert len(loaded) == 0
    assert loaded.add(np.eye(3)).tolist() == [3, 4, 5]
    assert loaded.query([[0, 1, 0]])[1] == 4


def test_load_restores_index_of_only_zero_vectors(path):
    Index(np.zeros((4, 3)), "cosine").save(path)
    assert Index.load(path).query([[1, 2, 3]], 2)[0].tolist() == [[1, 1]]


def test_save_rejects_callable_metric_and_preserves_existing_file(path):
    path.write_text("old")
    with pytest.raises(ValueError, match="metric is a function"):
        Index(np.eye(3), lambda a, b: 0.0).save(path)
    assert path.read_text() == "old"


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_save_and_load_do_not_copy_wide_rows(path, metric):
    rows = np.random.default_rng(0).random((20_000, 300), np.float32)
    index = Index(rows, metric)
    index.remove(5)
    index.save(path)
    Index.load(path).query(rows[:1])  # loads the kernels before memory is traced
    tracemalloc.start()
    index.save(path)
    Index.load(path).query(rows[:1])
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < rows.nbytes / 3


@pytest.mark.parametrize(("metric", "engine"), [("euclidean", "auto"), ("cosine", "scan")])
def test_save_with_recall_stores_inverted_lists_but_no_queries(path, monkeypatch, metric, engine):
    monkeypatch.setattr(ivf_engine, "MIN_IVF_ROWS", 5000)
    rng = np.random.default_rng(0)
    points = rng.normal(size=(100, 48))[rng.integers(100, size=13_000)] + rng.normal(size=(13_000, 48))
    rows, queries = np.split(points, [12_000])
    index, exact_index = Index(rows, metric, engine=engine, recall=0.9), Index(rows, metric)
    expected = index.query(queries, 10)[1]
    index.save(path)
    assert queries[0].tobytes() not in path.read_bytes()
    monkeypatch.setattr(ivf_engine, "train_lists", None)
    loaded = Index.load(path)
    assert loaded.recall_ is None
    assert_array_equal(loaded.query(queries, 10)[1], expected)
    assert 0.9 <= loaded.recall_ == index.recall_ < 1

    lists = (index._initial_engine.engine if metric == "cosine" else index._initial_engine).lists
    removed = [*np.flatnonzero(lists.list_ids == 0), np.flatnonzero(lists.list_ids == 1)[0]]
    loaded.remove(removed)
    exact_index.remove(removed)
    loaded.save(path)
    assert [centroid.tobytes() in path.read_bytes() for centroid in lists.centroids[:3]] == [False, False, True]
    actual, expected = Index.load(path).query(queries, 10)[1], exact_index.query(queries, 10)[1]
    assert (actual[:, :, None] == expected[:, None]).sum() >= 0.895 * expected.size


def build_fixture_indexes():
    """Return the indexes that the fixture files were saved from, by file name."""
    indexes = {
        "cosine": Index(np.tile(FIXTURE_ROWS, (15, 1)).astype(np.float32), "cosine", engine="scan"),
        "seuclidean": Index(FIXTURE_ROWS, "seuclidean"),
        "sparse": Index(csr_array(FIXTURE_ROWS), "minkowski", p=1),
    }
    for index in indexes.values():
        index.add(FIXTURE_ROWS[:2] + 1)
        index.remove([1, 41])
    return indexes


@pytest.mark.parametrize("name", ["cosine", "seuclidean", "sparse"])
def test_load_reads_format_1(name):
    loaded = Index.load(FIXTURE_DIRECTORY / f"{name}.index")
    assert_indexes_equal(loaded, build_fixture_indexes()[name], FIXTURE_ROWS[:5] + np.arange(8))


def test_load_reads_format_1_inverted_lists():
    """The fixture has FIXTURE_ROWS in four lists."""
    loaded = Index.load(FIXTURE_DIRECTORY / "recall.index", engine="scan")
    assert len(loaded._initial_engine.lists.centroids) == 4
    assert_array_equal(loaded.query(FIXTURE_ROWS, 3)[0], Index(FIXTURE_ROWS).query(FIXTURE_ROWS, 3)[0])


def test_compute_checksum_matches_documented_formula():
    words = np.random.default_rng(0).integers(0, 2**64, 100, np.uint64)
    mixed = [
        ((word ^ word >> 32) + i * 0x9E3779B97F4A7C15) * 0xD6E8FEB86659FD93 % 2**64
        for i, word in enumerate(words.tolist(), 1)
    ]
    assert container.compute_checksum(words, 0) == sum(bits ^ bits >> 29 for bits in mixed) % 2**64


@pytest.mark.parametrize("name", ["cosine", "seuclidean", "sparse"])
def test_load_rejects_truncated_or_corrupted_file(path, name):
    rng, original = np.random.default_rng(0), (FIXTURE_DIRECTORY / f"{name}.index").read_bytes()
    corrupted = [b"", original + b"\0", original[:64] + original[72:80] + original[64:72] + original[80:]]
    for offset in [*range(64), *rng.integers(len(original), size=100)]:
        flipped = bytes([original[offset] ^ 1 << rng.integers(8)])
        corrupted += [original[:offset], original[:offset] + flipped + original[offset + 1 :]]
    for data in set(corrupted) - {original}:
        path.unlink(missing_ok=True)
        path.write_bytes(data)
        with pytest.raises(ValueError, match=r"or is damaged|Upgrade nearkin"):
            Index.load(path)


def iter_json_keys(node):
    """Yield (parent, key) for every value nested in `node`."""
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(value, dict | list):
            yield from iter_json_keys(value)


@pytest.mark.parametrize("name", ["cosine", "seuclidean", "sparse", "recall"])
def test_fuzzed_file_with_valid_checksums_is_rejected_or_safe_to_search(path, name):
    rng, original, rejected_count = np.random.default_rng(0), (FIXTURE_DIRECTORY / f"{name}.index").read_bytes(), 0
    metadata_offset = container.HEADER.unpack(original[:64])[3]
    for case in range(200):
        data, metadata, start = bytearray(original[:metadata_offset]), json.loads(original[metadata_offset:]), 64
        for array_id, entry in enumerate(metadata["arrays"]):
            array = np.frombuffer(data, entry["type"], np.prod(entry["shape"]), start)
            if case % 2 and array_id == case // 2 % len(metadata["arrays"]):
                values = [-2, -1, 0, 39, 2**62] if entry["type"] == "int64" else [np.nan, np.inf, -1, 0, 3e38]
                array[rng.integers(len(array))] = values[rng.integers(5)]
            words = np.frombuffer(data, "<u8", -(-array.nbytes // 64) * 8, start)
            entry["checksum"], start = container.compute_checksum(words, 0), start + words.nbytes
        if not case % 2:
            node, key = (keys := [*iter_json_keys(metadata["content"])])[rng.integers(len(keys))]
            node[key] = [None, -1, 0, 1, 2, 7, 2**70, 0.5, "jaccard", [], {}, True][rng.integers(12)]
        encoded = json.dumps(metadata).encode()
        data[:64] = container.HEADER.pack(container.MAGIC, 1, zlib.crc32(encoded), metadata_offset, len(encoded))
        path.unlink(missing_ok=True)
        path.write_bytes(data + encoded)
        try:
            index = Index.load(path, engine="scan")
        except ValueError:
            rejected_count += 1
            continue
        if len(index):
            distances, rows = index.search(np.ones((30, index.shape[1])), len(index))  # A huge p may overflow.
            assert not np.isnan(distances).any()
            assert np.isin(rows[np.isfinite(distances)], index.numbers).all()
    assert rejected_count > 100
