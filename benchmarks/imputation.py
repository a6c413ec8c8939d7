"""Compare `AutoKNNImputer` with scikit-learn's imputers, by error on masked values and by time.

python benchmarks/imputation.py [MISSING_FRACTION [TABLE...]]
python benchmarks/imputation.py growth
"""

import logging
import sys
import time
import warnings

import numpy as np
import pandas as pd
import tables
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer, KNNImputer
from threadpoolctl import threadpool_limits

from nearkin import AutoKNNImputer

MAX_TABLE_ROWS = 1500

# The imputer was not tuned on these tables.
TABLES = [*tables.HELD_OUT_TABLES, "Boston"]


def time_imputer(imputer, X):
    start_time = time.perf_counter()
    return imputer.fit_transform(X), time.perf_counter() - start_time


def evaluate_imputers(name, missing_fraction):
    """Return each imputer's MSE on standardized numbers, error rate on categories, and time in seconds."""
    X, y, is_classification = tables.load_table(name, MAX_TABLE_ROWS)
    complete = X.assign(target=y.astype(str) if is_classification else y).reset_index(drop=True)
    complete = complete.loc[:, complete.nunique() > 1]
    numeric_columns = [*complete.select_dtypes("number")]
    categorical_columns = [column for column in complete if column not in numeric_columns]
    numbers = complete[numeric_columns]
    complete[numeric_columns] = (numbers - numbers.mean()) / numbers.std()
    complete[categorical_columns] = "is " + complete[categorical_columns].astype("string")
    is_masked = complete.notna() & (np.random.default_rng(0).random(complete.shape) < missing_fraction)
    masked = complete.mask(is_masked)

    # scikit-learn's imputers get one-hot encoded categories, which are decoded by argmax.
    one_hot = {
        column: pd.get_dummies(masked[column], dtype=float).mask(masked[column].isna(), axis=0)
        for column in categorical_columns
    }
    encoded = pd.concat({"": masked[numeric_columns], **one_hot}, axis=1)
    results = {"AutoKNNImputer": time_imputer(AutoKNNImputer(), masked)}
    for peer in KNNImputer(), IterativeImputer(random_state=0):
        array, seconds = time_imputer(peer, encoded.to_numpy())
        imputed = pd.DataFrame(array, columns=encoded.columns)
        results[type(peer).__name__] = (
            imputed[""].assign(**{column: imputed[column].idxmax(axis=1) for column in categorical_columns}),
            seconds,
        )

    def compute_errors(imputed):
        squared_errors = ((imputed[numeric_columns] - complete[numeric_columns]) ** 2).to_numpy()
        is_mismatch = imputed[categorical_columns].fillna("") != complete[categorical_columns].fillna("")
        is_incorrect = is_mismatch.to_numpy(bool)[is_masked[categorical_columns].to_numpy(bool)]
        error_rate = is_incorrect.mean() if categorical_columns else np.nan
        return {"squared error": squared_errors[is_masked[numeric_columns]].mean(), "wrong": error_rate}

    return pd.DataFrame(
        {name: compute_errors(imputed) | {"seconds": seconds} for name, (imputed, seconds) in results.items()}
    ).T


def benchmark_scaling():
    """Print single-threaded CPU seconds for several shapes, with 10% of each column missing."""
    rng = np.random.default_rng(0)
    for row_count, column_count in (1500, 30), (1500, 300), (24_000, 30):
        X = np.tanh(rng.normal(size=(row_count, 8)) @ rng.normal(size=(8, column_count)) / 2)
        X = np.where(rng.random(X.shape) < 0.1, np.nan, X + rng.normal(0, 0.2, X.shape))
        with threadpool_limits(1):
            start_time = time.process_time()
            AutoKNNImputer(n_jobs=1).fit_transform(X)
        print(f"{row_count:,} x {column_count}: {time.process_time() - start_time:.1f} s")


def compare_imputers(missing_fraction, names):
    results = pd.concat({name: evaluate_imputers(name, missing_fraction) for name in names}).unstack()
    print(results.round(3).to_string())
    for metric in "squared error", "wrong":
        ratios = results[metric].div(results[metric, "KNNImputer"], axis=0)
        print(f"{metric} over KNNImputer's, geometric mean:", np.exp(np.log(ratios).mean()).round(3).to_dict())
    print("seconds in all:", results["seconds"].sum().round(1).to_dict())


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable()
    warm_up_rows = np.random.default_rng(0).random((1500, 30))
    AutoKNNImputer().fit(warm_up_rows).transform(np.where(np.arange(30) < 2, np.nan, warm_up_rows))
    if sys.argv[1:] == ["growth"]:
        benchmark_scaling()
    else:
        compare_imputers(float(sys.argv[1]) if sys.argv[1:] else 0.1, sys.argv[2:] or TABLES)
