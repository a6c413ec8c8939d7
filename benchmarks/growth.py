"""Measure how the cost of a default fit scales with categorical columns and with the number of classes.

python benchmarks/growth.py [categories | classes]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

from nearkin import AutoKNNRegressor

TRAINING_ROW_COUNT, CATEGORY_COUNT = 3000, 60

FIT_SCRIPT = """
import sys, nearkin, polars
table = polars.read_csv(sys.argv[1])
nearkin.AutoKNNClassifier().fit(table.drop("y"), table["y"]).predict(table.drop("y"))
"""


def generate_additive_table(column_count: int, as_categories: bool) -> tuple[pl.DataFrame, np.ndarray]:
    """Return (X, y) for equally many training and test rows. y is one effect per column plus noise with SD 0.3."""
    rng = np.random.default_rng(0)
    category_codes = rng.integers(CATEGORY_COUNT, size=(2 * TRAINING_ROW_COUNT, column_count))
    effects = rng.normal(size=(CATEGORY_COUNT, column_count))[category_codes, np.arange(column_count)]
    target = effects.sum(axis=1) / np.sqrt(column_count) + 0.3 * rng.normal(size=2 * TRAINING_ROW_COUNT)
    return pl.DataFrame(np.char.add("c", category_codes.astype(str)) if as_categories else effects), target


def benchmark_categories() -> None:
    print("| Columns | Fit, s | Predict, s | RMSE |\n|---|---|---|---|")
    table, target = generate_additive_table(10, as_categories=True)
    AutoKNNRegressor().fit(table[:500], target[:500]).predict(table)  # Loads the kernels.
    for column_count in (10, 100):
        for as_categories in (False, True):
            table, target = generate_additive_table(column_count, as_categories)
            start_time = time.process_time()
            model = AutoKNNRegressor(n_jobs=1).fit(table[:TRAINING_ROW_COUNT], target[:TRAINING_ROW_COUNT])
            fit_end_time = time.process_time()
            errors = model.predict(table[TRAINING_ROW_COUNT:]) - target[TRAINING_ROW_COUNT:]
            measurements = fit_end_time - start_time, time.process_time() - fit_end_time, np.sqrt(np.mean(errors**2))
            name = f"{column_count} of {f'{CATEGORY_COUNT} categories' if as_categories else 'numbers'}"
            print(f"| {name} | {' | '.join(f'{value:.2f}' for value in measurements)} |", flush=True)


def measure_peak_gigabytes(*arguments: str | Path) -> float:
    """Run Python with `arguments` in a subprocess, and return its peak RSS in GB. Requires Linux."""
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return usage.ru_maxrss * 1024 / 1e9


def benchmark_classes() -> None:
    print("| Rows | Classes | `fit` and `predict`, GB | `nearkin fit` | `nearkin predict` |\n|---|---|---|---|---|")
    for row_count, class_count in ((3000, 500), (30_000, 5000)):
        rng, labels = np.random.default_rng(0), np.arange(row_count) % class_count
        points = rng.normal(size=(class_count, 10))[labels] + 0.5 * rng.normal(size=(row_count, 10))
        with tempfile.TemporaryDirectory() as directory:
            table_path, model_path = Path(directory, "table.csv"), Path(directory, "model.knn")
            pl.DataFrame(points).with_columns(y=np.char.add("class ", labels.astype(str))).write_csv(table_path)
            peaks = (
                measure_peak_gigabytes("-c", FIT_SCRIPT, table_path),
                measure_peak_gigabytes("-m", "nearkin", "fit", table_path, "--target", "y", "-o", model_path),
                measure_peak_gigabytes("-m", "nearkin", "predict", model_path, table_path),
            )
        print(f"| {row_count:,} | {class_count:,} | {' | '.join(f'{peak:.2f}' for peak in peaks)} |", flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or ["categories", "classes"]:
        {"categories": benchmark_categories, "classes": benchmark_classes}[name]()
