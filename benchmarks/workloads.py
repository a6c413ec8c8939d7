"""Define the search benchmark's workloads. Real tables come from NEARKIN_DATA, and Fashion-MNIST from Debian."""

import gzip
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

DATA_DIRECTORY = Path(os.environ.get("NEARKIN_DATA", "data"))
FASHION_DIRECTORY = Path(os.environ.get("NEARKIN_FASHION", "/usr/share/datasets/fashion-mnist"))
SENTENCES_PATH = Path(os.environ.get("NEARKIN_SENTENCES", "build/sentences.npy"))
GLOSSES_PATH, TOKENS_PATH, WORDS_PATH = (
    SENTENCES_PATH.with_name(f"{name}.npy") for name in ("glosses", "tokens", "words")
)


class Workload(NamedTuple):
    name: str
    load: Callable  # Returns (rows, queries). If queries is None, each row is queried against the others.
    k: int = 10
    metric: str = "euclidean"
    p: float | None = None
    radius: float | None = None


def sample_normal(rng, shape):
    return rng.standard_normal(shape, np.float32)


def sample_uniform(rng, shape):
    return rng.random(shape)


def sample_clustered(rng, shape):
    centers = 4 * sample_normal(rng, (200, shape[1]))
    return centers[rng.integers(len(centers), size=shape[0])] + sample_normal(rng, shape)


def sample_heavy_tailed(rng, shape):
    return rng.standard_t(2, shape)


def sample_mixed_scales(rng, shape):
    return sample_normal(rng, shape) * np.logspace(-2, 2, shape[1], dtype=np.float32)


def sample_decaying_spectrum(rng, shape):
    """Sample embedding-like rows: the variance along the i-th of some randomly rotated axes is 1 / i."""
    axes = np.linalg.qr(sample_normal(rng, (shape[1], shape[1])))[0]
    return sample_normal(rng, shape) / np.sqrt(np.arange(1, shape[1] + 1, dtype=np.float32)) @ axes


def sample_one_hot(rng, shape):
    return np.eye(8, dtype=np.float32)[rng.integers(8, size=(shape[0], shape[1] // 8))].reshape(shape)


def sample_duplicates(rng, shape):
    return sample_normal(rng, (shape[0] // 50, shape[1]))[rng.integers(shape[0] // 50, size=shape[0])]


def generate_near_ties():
    """Return noisy one-hot rows, and queries whose hot column no row has. 8-bit codes cannot rank those rows."""
    rng = np.random.default_rng(0)
    hot_columns = np.concatenate([rng.integers(64, size=50_000), rng.integers(64, 128, size=2_000)])
    return np.split(
        np.eye(128, dtype=np.float32)[hot_columns] + 1e-3 * sample_normal(rng, (len(hot_columns), 128)), [50_000]
    )


def generate_exact_ties():
    """Return vertices of a hypercube as rows, and its centre as every query."""
    return np.random.default_rng(0).choice(np.float32([-1, 1]), (20_000, 64)), np.zeros((500, 64), np.float32)


def sample_bits(rng, shape):
    return rng.random(shape) < 0.3


def sample_categories(rng, shape):
    return rng.integers(6, size=shape)


def make_synthetic_loader(sample_rows, row_count, column_count, query_count, dtype=np.float32):
    def load():
        data = sample_rows(np.random.default_rng(0), (row_count + query_count, column_count)).astype(dtype)
        return data[:row_count], data[row_count:] if query_count else None

    return load


def split_queries(data, query_count):
    """Return (rows, queries), with `query_count` random rows of `data` as queries, or None if it is 0."""
    if not query_count:
        return data, None
    data = data[np.random.default_rng(0).permutation(data.shape[0])]
    return data[query_count:], data[:query_count]


def make_array_loader(name, query_count, convert=np.asarray):
    return lambda: split_queries(convert(np.load(DATA_DIRECTORY / "arrays" / f"{name}.npz")["X"]), query_count)


def make_table_loader(name, query_count, standardize=False):
    def load():
        import pandas as pd

        frame = pd.get_dummies(
            pd.read_csv(DATA_DIRECTORY / "tables" / f"{name}.csv.gz").iloc[:, :-1].dropna(), dtype=float
        )
        data = np.ascontiguousarray(frame.to_numpy())
        return split_queries((data - data.mean(axis=0)) / data.std(axis=0) if standardize else data, query_count)

    return load


def make_fashion_loader(query_count, dtype):
    def read_images(split_name):
        with gzip.open(FASHION_DIRECTORY / f"{split_name}-images-idx3-ubyte.gz") as file:
            return np.frombuffer(file.read(), np.uint8, offset=16).reshape(-1, 784).astype(dtype)

    return lambda: (read_images("train"), read_images("t10k")[:query_count])


def make_sentence_loader(row_count, query_count):
    """Return a loader for the sentence embeddings that embed_sentences.py writes."""
    return lambda: split_queries(np.load(SENTENCES_PATH)[: row_count + query_count], query_count)


def load_sms():
    from scipy.sparse import load_npz

    counts = load_npz(DATA_DIRECTORY / "arrays" / "sms_spam_counts.npz").astype(np.float64).tocsr()
    return counts, counts


MAIN_WORKLOADS = [
    Workload("normal-3", make_synthetic_loader(sample_normal, 1_000_000, 3, 200_000, np.float64)),
    Workload("uniform-2", make_synthetic_loader(sample_uniform, 2_000_000, 2, 500_000), k=1),
    Workload("uniform-3-k100", make_synthetic_loader(sample_uniform, 500_000, 3, 50_000), k=100),
    Workload("clustered-4-self", make_synthetic_loader(sample_clustered, 300_000, 4, 0, np.float64)),
    Workload("cities-self", make_array_loader("cities", 0)),
    Workload("skin", make_array_loader("skin", 50_000)),
    Workload("flights", make_array_loader("flights", 30_000)),
    Workload("normal-8", make_synthetic_loader(sample_normal, 200_000, 8, 20_000, np.float64)),
    Workload("shuttle-manhattan", make_table_loader("shuttle", 14_500), metric="manhattan"),
    Workload("magic-self", make_table_loader("magic", 0, standardize=True)),
    Workload("letter", make_table_loader("letter", 4_000)),
    Workload("uniform-16", make_synthetic_loader(sample_uniform, 100_000, 16, 10_000), k=1),
    Workload("duplicates-16", make_synthetic_loader(sample_duplicates, 200_000, 16, 10_000)),
    Workload("normal-32", make_synthetic_loader(sample_normal, 100_000, 32, 5_000)),
    Workload("uneven-48", make_synthetic_loader(sample_mixed_scales, 100_000, 48, 5_000, np.float64)),
    Workload("heavy-tails-64", make_synthetic_loader(sample_heavy_tailed, 100_000, 64, 5_000)),
    Workload("clustered-64", make_synthetic_loader(sample_clustered, 200_000, 64, 5_000)),
    Workload("normal-64-manhattan", make_synthetic_loader(sample_normal, 50_000, 64, 2_000), metric="manhattan"),
    Workload(
        "heavy-tails-32-manhattan", make_synthetic_loader(sample_heavy_tailed, 50_000, 32, 4_000), metric="manhattan"
    ),
    Workload("optdigits-self", make_table_loader("optdigits", 0)),
    Workload(
        "small-40-manhattan", make_synthetic_loader(sample_normal, 3_500, 40, 1_500, np.float64), metric="manhattan"
    ),
    Workload("normal-50-self", make_synthetic_loader(sample_normal, 40_000, 50, 0), k=15),
    Workload("adult", make_table_loader("adult", 10_000, standardize=True)),
    Workload("one-hot-128", make_synthetic_loader(sample_one_hot, 50_000, 128, 5_000)),
    Workload("sift-self", make_array_loader("sift_5k", 0)),
    Workload("normal-128", make_synthetic_loader(sample_normal, 100_000, 128, 5_000)),
    Workload("normal-128-k100", make_synthetic_loader(sample_normal, 100_000, 128, 5_000), k=100),
    Workload(
        "decaying-384-cosine", make_synthetic_loader(sample_decaying_spectrum, 100_000, 384, 3_000), metric="cosine"
    ),
    Workload("sentences", make_sentence_loader(37_000, 3_000), metric="cosine"),
    Workload("sentences-self", make_sentence_loader(20_000, 0), k=15, metric="cosine"),
    Workload("normal-768", make_synthetic_loader(sample_normal, 50_000, 768, 2_000)),
    Workload("mnist-self-cosine", make_array_loader("mnist_5k", 0), metric="cosine"),
    Workload("fashion", make_fashion_loader(10_000, np.float32)),
    Workload("fashion-manhattan", make_fashion_loader(500, np.uint8), k=1, metric="manhattan"),
    Workload(
        "decaying-1536-k100",
        make_synthetic_loader(sample_decaying_spectrum, 30_000, 1536, 2_000),
        k=100,
        metric="cosine",
    ),
]

OTHER_WORKLOADS = [
    Workload("chebyshev-3", make_synthetic_loader(sample_uniform, 200_000, 3, 50_000), metric="chebyshev"),
    Workload("chebyshev-32", make_synthetic_loader(sample_normal, 50_000, 32, 2_000), metric="chebyshev"),
    Workload("minkowski-3", make_synthetic_loader(sample_normal, 20_000, 32, 500), metric="minkowski", p=3),
    Workload("minkowski-1.5", make_synthetic_loader(sample_normal, 20_000, 64, 200), metric="minkowski", p=1.5),
    Workload("correlation", make_synthetic_loader(sample_normal, 50_000, 64, 1_000), metric="correlation"),
    Workload(
        "mahalanobis",
        make_synthetic_loader(sample_decaying_spectrum, 10_000, 16, 500, np.float64),
        metric="mahalanobis",
    ),
    Workload("hamming-bits", make_synthetic_loader(sample_bits, 100_000, 256, 2_000, bool), metric="hamming"),
    Workload(
        "hamming-categories", make_synthetic_loader(sample_categories, 20_000, 32, 1_000, np.int64), metric="hamming"
    ),
    Workload("jaccard", make_synthetic_loader(sample_bits, 50_000, 256, 300, bool), metric="jaccard"),
    Workload("haversine", make_array_loader("cities", 10_000, np.radians), metric="haversine"),
    Workload("sparse-euclidean", load_sms),
    Workload("sparse-cosine", load_sms, metric="cosine"),
    Workload("sparse-manhattan", load_sms, metric="manhattan"),
    Workload("nearly-tied", generate_near_ties),
    Workload("all-tied", generate_exact_ties),
    Workload("ten-queries", make_synthetic_loader(sample_normal, 50_000, 128, 10)),
    Workload("radius-3", make_synthetic_loader(sample_uniform, 500_000, 3, 100_000, np.float64), radius=0.02),
    Workload("radius-64", make_synthetic_loader(sample_normal, 50_000, 64, 3_000), radius=8.3),
]
