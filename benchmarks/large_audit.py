"""Measure how the audits' CPU time scales with the row count, and the recall of screening against the exact audit.

python benchmarks/large_audit.py time (10 | 50 | mixed) ROWS ...
python benchmarks/large_audit.py kept TABLE ...
"""

import logging
import sys
import time
from unittest.mock import patch

import numpy as np
import pandas as pd
import polars as pl
from accuracy import load_sample, make_default_model

from nearkin import AutoKNNClassifier, AutoNeighbors
from nearkin.audit import spill_tree

TOP_ROW_COUNT, INJECTED_ROW_COUNT = 100, 100


def generate_table(kind: str, row_count: int) -> tuple[pl.DataFrame, np.ndarray]:
    """Generate `int(kind)` normal columns; or, for "mixed", 6 normal, 2 categorical and 1 text. Flip 1% of labels."""
    rng = np.random.default_rng(0)
    numbers = rng.normal(size=(row_count, 6 if kind == "mixed" else int(kind)))
    table = pl.DataFrame(numbers)
    if kind == "mixed":
        words = np.char.add("w", rng.zipf(1.3, size=(8, row_count)).clip(max=5000).astype(str))
        table = table.with_columns(
            shop=np.char.add("shop ", rng.integers(30, size=row_count).astype(str)),
            size=rng.choice(["small", "medium", "large"], row_count),
            text=pl.concat_str(*map(pl.Series, words), separator=" "),
        )
    labels = numbers[:, 0] * numbers[:, 1] + numbers[:, 2] + np.sin(numbers[:, 3]) > 0
    return table, labels ^ (rng.random(row_count) < 0.01)


def format_cpu_seconds(audit) -> str:
    start_time = time.process_time()
    audit()
    return f"{time.process_time() - start_time:.2f}"


def benchmark_time(kind: str, *sizes: str) -> None:
    """Time the audits. The model is tuned on 10,000 rows and extended, so its ensemble is the same at every size."""
    table, labels = generate_table(kind, max(map(int, sizes)))
    model, fitted_row_count = AutoKNNClassifier(n_jobs=1).fit(table[:10_000], labels[:10_000]), 10_000
    AutoNeighbors(n_jobs=1).fit(table[:2000]).audit()  # Loads the kernels.
    model.partial_fit(table[:1], labels[:1]).audit()
    print("| Rows | A model, s | A table, s |\n|---|---|---|")
    for row_count in map(int, sizes):
        model.partial_fit(table[fitted_row_count - 1 : row_count], labels[fitted_row_count - 1 : row_count])
        audits, fitted_row_count = (model.audit, AutoNeighbors(n_jobs=1).fit(table[:row_count]).audit), row_count
        print(f"| {row_count:,} | {' | '.join(map(format_cpu_seconds, audits))} |", flush=True)


def run_screened_and_exact(audit) -> tuple[pd.DataFrame, pd.DataFrame]:
    screened = audit()
    with patch.object(spill_tree, "MAX_EXACT_SEARCH_ROWS", np.inf):
        return screened, audit()


def format_overlap(frames: tuple[pd.DataFrame, pd.DataFrame], select) -> str:
    screened, exact = (set(select(frame)["row"]) for frame in frames)
    return f"{len(screened & exact):,} of {len(exact):,}" + f", +{len(screened - exact)}" * bool(screened - exact)


def benchmark_screening_recall(*names: str) -> None:
    """Inject equally many near duplicates, values multiplied by 10 and wrong targets, then compare both audits."""
    print("| Table | Top suspects | Suspects | Outliers | Near duplicates | Error of remoteness |")
    print("|---" * 6 + "|")
    for name in names:
        if name.isdigit():
            table, y = generate_table(name, 60_000)
            X, is_classification = pd.DataFrame(table.to_numpy()), True
        else:
            X, y, is_classification = load_sample(name)
        rng, column = np.random.default_rng(0), X.select_dtypes("number").nunique().idxmax()
        duplicated_rows, outlier_rows, mislabeled_rows, label_source_rows = rng.choice(
            len(X), (4, INJECTED_ROW_COUNT), replace=False
        )
        near_duplicates = X.iloc[duplicated_rows].copy()
        near_duplicates[column] += 1
        X, y = pd.concat([X, near_duplicates], ignore_index=True), np.append(y, y[duplicated_rows])
        X.loc[outlier_rows, column] *= 10
        y[mislabeled_rows] = y[label_source_rows]
        model_audits = run_screened_and_exact(make_default_model(X, is_classification).fit(X, y).audit)
        table_audits = run_screened_and_exact(AutoNeighbors().fit(X).audit)
        screened, exact = (frame.sort_values("row")["remoteness"].to_numpy() for frame in table_audits)
        cells = (
            format_overlap(model_audits, lambda frame: frame[:TOP_ROW_COUNT]),
            format_overlap(model_audits, lambda frame: frame[frame["suspicion"] >= 0.9]),
            format_overlap(table_audits, lambda frame: frame[frame["outlier"]]),
            format_overlap(table_audits, lambda frame: frame[frame["near_duplicate_of"].notna()]),
            f"{np.quantile(np.abs(screened / exact - 1), 0.95):.1%}",
        )
        print(f"| {name}, {len(X):,} rows | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    logging.getLogger("nearkin").setLevel(logging.ERROR)
    {"time": benchmark_time, "kept": benchmark_screening_recall}[sys.argv[1]](*sys.argv[2:])
