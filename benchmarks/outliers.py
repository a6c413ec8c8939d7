"""Compare the table audit with scikit-learn's IsolationForest and LocalOutlierFactor on injected errors.

python benchmarks/outliers.py [duplicates]
"""

import logging
import sys
import warnings
from collections import defaultdict
from dataclasses import replace

import numpy as np
from sklearn.ensemble import IsolationForest
from sklearn.metrics import average_precision_score
from sklearn.neighbors import LocalOutlierFactor
from workloads import DATA_DIRECTORY

from nearkin import read_table
from nearkin.audit.near_duplicates import find_duplicates
from nearkin.audit.outliers import OutlierScorer
from nearkin.preprocessing.column_types import NumberColumn
from nearkin.preprocessing.dataframes import read_training_dataset
from nearkin.preprocessing.encoder import fit_encoder

CLASSIFICATION_TABLES = ["magic", "pendigits", "penguins", "pima", "satimage", "segment", "vehicle"]
TABLES = [
    *CLASSIFICATION_TABLES,
    *("abalone", "adult", "ames", "auto_mpg", "bank_marketing", "california_housing", "churn", "concrete"),
    *("credit_g", "diamonds", "hypothyroid", "wine_quality"),
]
MAX_TABLE_ROWS = 1500


def find_continuous_columns(dataset):
    """Return the indices of the numeric columns of `dataset` that have more than 15 distinct values."""
    return [
        column_index
        for column_index, column in enumerate(dataset.schema)
        if type(column) is NumberColumn and len({*dataset.values[:, column_index]}) > 15
    ]


def inject_errors(dataset, error_type, rng):
    """Inject `error_type` into 1% of the rows. Return the new dataset and the corrupted column names by row index."""
    values, continuous_columns, corrupted_columns = dataset.values.copy(), find_continuous_columns(dataset), {}
    correlations = np.corrcoef(np.nan_to_num(values[:, continuous_columns]).T)
    max_correlations = np.abs(correlations - np.eye(len(continuous_columns))).max(axis=1)
    correlated_columns = np.take(
        continuous_columns, np.argsort(-max_correlations)[: max(2, len(continuous_columns) // 3)]
    )
    for row_index in rng.choice(len(values), max(len(values) // 100, 5), replace=False):
        if error_type == "Decimal point":
            column_indices = rng.choice(
                [index for index in continuous_columns if abs(values[row_index, index]) > 0] or continuous_columns, 1
            )
            values[row_index, column_indices] *= rng.choice([10, 0.1])
        elif error_type == "Swapped cells":
            column_indices = rng.choice(continuous_columns, 2, replace=False)
            values[row_index, column_indices] = values[row_index, column_indices[::-1]]
        else:  # Set a value in a correlated column to the opposite decile of that column.
            column_indices = rng.choice(correlated_columns, 1)
            low, median, high = np.nanquantile(dataset.values[:, column_indices], [0.1, 0.5, 0.9])
            values[row_index, column_indices] = high if values[row_index, column_indices] < median else low
        corrupted_columns[row_index] = {dataset.names[index] for index in column_indices}
    return replace(dataset, values=values), corrupted_columns


def inject_rare_class(table):
    """Drop the target, and keep only enough rows of the last class to be 1% of the rows. Those are the outliers."""
    is_last_class = table.values[:, -1] == table.values[:, -1].max()
    inlier_indices = np.flatnonzero(~is_last_class)[:MAX_TABLE_ROWS]
    row_indices = np.append(inlier_indices, np.flatnonzero(is_last_class)[: max(len(inlier_indices) // 100, 5)])
    dataset = replace(table, schema=table.schema[:-1], values=table.values[row_indices, :-1])
    return dataset, dict.fromkeys(range(len(inlier_indices), len(row_indices)))


def benchmark_outliers(tables):
    results, false_positive_rates = defaultdict(list), []
    for name, table, rng in tables:
        dataset = table.take(slice(MAX_TABLE_ROWS))
        false_positive_rates.append(OutlierScorer(dataset).score_rows(np.arange(len(dataset))).is_outlier.mean())
        cases = {
            error_type: inject_errors(dataset, error_type, rng)
            for error_type in ("Decimal point", "Swapped cells", "Odd combination")
        }
        if name in CLASSIFICATION_TABLES:
            cases["Rare class"] = inject_rare_class(table)
        for error_type, (dataset, corrupted_columns) in cases.items():
            detector, row_indices = OutlierScorer(dataset), np.arange(len(dataset))
            points = fit_encoder(dataset, "standard", "euclidean", compact=True).encode(dataset).coordinates
            result, is_corrupted = detector.score_rows(row_indices), np.isin(row_indices, [*corrupted_columns])
            lof_scores = -LocalOutlierFactor().fit(points).negative_outlier_factor_
            forest_scores = -IsolationForest(random_state=0).fit(points).score_samples(points)
            detected_indices = np.flatnonzero(result.is_outlier & is_corrupted)
            pairs = zip(detected_indices, detector.find_anomalous_cells(detected_indices), strict=True)
            is_column_correct = [
                bool(flagged_cells) and flagged_cells[0].column in corrupted_columns[row_index]
                for row_index, flagged_cells in pairs
                if corrupted_columns[row_index]
            ]
            precisions = (
                average_precision_score(is_corrupted, scores)
                for scores in (result.relative_knn_distance, lof_scores, forest_scores)
            )
            results[error_type].append(
                [*precisions, len(detected_indices) / len(corrupted_columns), np.mean(is_column_correct)]
            )
    print("| Fault | nearkin | LOF | IsolationForest | Reported | Right cell first |\n|" + "---|" * 6)
    for error_type, measurements in results.items():
        print(
            "| {} | {:.2f} | {:.2f} | {:.2f} | {:.0%} | {:.0%} |".format(error_type, *np.nanmean(measurements, axis=0))
        )
    print(
        f"With nothing planted, {np.mean(false_positive_rates):.2%} of the rows are reported, "
        f"and at most {max(false_positive_rates):.2%}."
    )


def corrupt_digit(number, rng):
    """Return `number` with one random digit changed."""
    text = f"{number:.7g}"
    digit_index = rng.choice([digit_index for digit_index, character in enumerate(text) if character.isdigit()])
    return float(
        text[:digit_index] + str((int(text[digit_index]) + rng.integers(1, 10)) % 10) + text[digit_index + 1 :]
    )


def benchmark_duplicates(tables):
    results = []
    for name, table, rng in tables:
        dataset = table.take(slice(MAX_TABLE_ROWS))
        continuous_columns = find_continuous_columns(dataset)
        source_indices = rng.choice(len(dataset), 20, replace=False)
        copies = dataset.values[source_indices]
        for row in copies[:10]:
            column_index = rng.choice(
                [column_index for column_index in continuous_columns if row[column_index] == row[column_index]]
            )
            row[column_index] = corrupt_digit(row[column_index], rng)
        copies[10:, continuous_columns] += (
            rng.normal(size=(10, len(continuous_columns)))
            * np.nanstd(dataset.values[:, continuous_columns], axis=0)
            / 1000
        )
        is_detected = (
            find_duplicates(replace(dataset, values=np.vstack([dataset.values, copies]))).near_duplicate_of[-20:] >= 0
        )
        results.append(
            [is_detected[:10].mean(), is_detected[10:].mean(), np.mean(find_duplicates(dataset).near_duplicate_of >= 0)]
        )
        print("{}: {:.0%} with a wrong digit, {:.0%} with noise; {:.2%} as it is".format(name, *results[-1]))
    print("Mean: {:.0%}, {:.0%}; {:.2%}".format(*np.mean(results, axis=0)))


def iter_shuffled_tables():
    for name in TABLES:
        table = read_training_dataset(read_table(DATA_DIRECTORY / "tables" / f"{name}.csv.gz"))
        rng = np.random.default_rng(1)
        yield name, table.take(rng.permutation(len(table))), rng


if __name__ == "__main__":
    logging.disable()
    warnings.simplefilter("ignore")
    (benchmark_duplicates if sys.argv[1:] else benchmark_outliers)(iter_shuffled_tables())
