"""Time loading a large saved index or model, and its first query, each in a new process.

python benchmarks/starting.py indexes EMBEDDINGS.npy DIRECTORY
python benchmarks/starting.py models EMBEDDINGS.npy DIRECTORY

EMBEDDINGS.npy needs at least a million rows. Missing files in DIRECTORY are created first, so are in the page cache.
"""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np

PLAIN_OPTIONS = {"plain": True, "k": 10, "weights": "uniform", "metric": "euclidean", "scale": "standard"}


def get_anonymous_megabytes():
    """Return this process's anonymous resident memory in MB, which excludes mapped files. Requires Linux."""
    return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) / 1000


def time_index_startup(path):
    from nearkin import Index

    queries, start_time = np.load(f"{path}.npy"), time.perf_counter()
    index = Index.load(path)
    load_end_time = time.perf_counter()
    index.query(queries[:1], 10)
    first_query_end_time = time.perf_counter()
    index.query(queries, 10)
    print(
        f"load {load_end_time - start_time:.2f} s, with the first answer {first_query_end_time - start_time:.2f} s; "
        f"{len(queries):,} more {time.perf_counter() - first_query_end_time:.2f} s, "
        f"and then {get_anonymous_megabytes():.0f} MB"
    )


def time_model_startup(path):
    import polars as pl

    from nearkin import load

    query, start_time = pl.read_parquet(f"{path}.parquet"), time.perf_counter()
    model = load(path)
    load_end_time = time.perf_counter()
    model.predict(query)
    print(
        f"load {load_end_time - start_time:.2f} s, with the first answer {time.perf_counter() - start_time:.2f} s",
        end="; ",
    )


def run_in_subprocess(command, path):
    print(f"{path.name}, {path.stat().st_size / 1e6:,.0f} MB:", end=" ", flush=True)
    subprocess.run([sys.executable, __file__, command, path], check=True)


def benchmark_indexes(embeddings_path, directory):
    from nearkin import Index

    wide_rows = np.load(embeddings_path, mmap_mode="r")[:1_000_500]
    narrow_rows = np.random.default_rng(0).random((5_000_500, 3))
    for name, rows, metric in (
        ("wide", wide_rows, "euclidean"),
        ("wide", wide_rows, "cosine"),
        ("narrow", narrow_rows, "euclidean"),
    ):
        if not (path := Path(directory, f"{name}-{metric}.index")).exists():
            index, start_time = Index(rows[:-500], metric), time.perf_counter()
            index.save(path)
            print(f"save {time.perf_counter() - start_time:.2f} s")
            np.save(f"{path}.npy", rows[-500:])
        run_in_subprocess("start_index", path)


def benchmark_models(embeddings_path, directory):
    """Time the start-up of models that are tuned on 1,000 rows and extended with `partial_fit`."""
    import polars as pl

    from nearkin import AutoKNNRegressor

    wide_rows = np.load(embeddings_path, mmap_mode="r")[:200_001]
    narrow_rows = np.random.default_rng(0).normal(size=(1_000_001, 10))
    for name, rows in ("narrow", narrow_rows), ("embeddings", wide_rows), ("columns", wide_rows):
        for variant, options in ("plain", PLAIN_OPTIONS), ("default", {}):
            if not (path := Path(directory, f"{name}-{variant}.nearkin")).exists():
                table = pl.DataFrame({"embedding": rows} if name == "embeddings" else rows)
                target = rows[:, 0] * rows[:, 1] + np.sin(rows[:, 2]) + rows[:, 3]
                model = AutoKNNRegressor(**options).fit(table[:1000], target[:1000])
                model.partial_fit(table[1000:-1], target[1000:-1]).save(path)
                table[-1:].write_parquet(f"{path}.parquet")
            run_in_subprocess("start_model", path)
            query = pl.read_parquet(f"{path}.parquet").row(0)
            query_arguments = [f"{path}.parquet"] if name == "embeddings" else ["--row", ",".join(map(str, query))]
            start_time = time.perf_counter()
            subprocess.run(
                [sys.executable, "-m", "nearkin", "predict", path, *query_arguments], check=True, capture_output=True
            )
            print(f"nearkin predict {time.perf_counter() - start_time:.2f} s", flush=True)


if __name__ == "__main__":
    commands = {
        "indexes": benchmark_indexes,
        "models": benchmark_models,
        "start_index": time_index_startup,
        "start_model": time_model_startup,
    }
    commands[sys.argv[1]](*sys.argv[2:])
