"""Time `read_table` against `pandas.read_csv` on clean CSV files of about 200 MB.

python benchmarks/reading.py
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl

from nearkin import read_table

rng = np.random.default_rng(0)


def generate_floats():
    return pl.DataFrame(rng.normal(size=(1_050_000, 20)).round(6))


def generate_mixed(cities=("Berlin", "New York", "Lagos", "Lima")):
    row_count = 3_000_000
    income = pl.Series(rng.lognormal(8, 1, row_count).round(2)).scatter(
        rng.integers(row_count, size=row_count // 50), None
    )
    return pl.DataFrame(
        {
            "id": np.arange(row_count),
            "age": rng.integers(18, 90, row_count),
            "income": income,
            "city": pl.Series(cities).sample(row_count, with_replacement=True, seed=0),
            "joined": pl.Series(rng.integers(15_000, 20_000, row_count)).cast(pl.Date),
            "score": rng.random(row_count),
            "label": pl.Series(["stayed", "churned"]).sample(row_count, with_replacement=True, seed=1),
        }
    )


def generate_chinese_and_quoted():
    return generate_mixed(("北京", "上海", "Washington, DC", "广州"))


def generate_pixels():
    return pl.DataFrame(rng.integers(0, 256, (72_000, 784)))


def measure_read_seconds(read, path):
    times = []
    for _ in range(2):
        start_time = time.perf_counter()
        read(path)
        times.append(time.perf_counter() - start_time)
    return min(times)


if __name__ == "__main__":
    print("| Table | MB | nearkin, s | pandas, s |\n|---|---|---|---|")
    generators = {
        "floats": generate_floats,
        "mixed": generate_mixed,
        "chinese_and_quoted": generate_chinese_and_quoted,
        "pixels": generate_pixels,
    }
    for name, generate_table in generators.items():
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "table.csv")
            generate_table().write_csv(path)
            nearkin_seconds = measure_read_seconds(read_table, path)
            pandas_seconds = measure_read_seconds(pd.read_csv, path)
            print(
                f"| {name} | {path.stat().st_size / 1e6:.0f} | {nearkin_seconds:.2f} | {pandas_seconds:.2f} |",
                flush=True,
            )
