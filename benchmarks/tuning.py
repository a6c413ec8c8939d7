"""Time plain tuning against GridSearchCV, and the default fit on large tables.

python benchmarks/tuning.py
"""

import time

import numpy as np
from sklearn.datasets import make_classification
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.neighbors import KNeighborsClassifier
from workloads import DATA_DIRECTORY

from nearkin import AutoKNNClassifier, AutoKNNRegressor, read_table


def time_fit(model, X, y):
    start_time = time.perf_counter()
    model.fit(X, y)
    return time.perf_counter() - start_time


def load_table(name):
    frame = read_table(DATA_DIRECTORY / "tables" / f"{name}.csv.gz")
    return frame[:, :-1], frame[:, -1].to_numpy()


def benchmark_plain_tuning(name, X, y):
    X, cv, k_values = np.asarray(X), KFold(5, shuffle=True, random_state=0), range(1, 31)
    model = AutoKNNClassifier(
        plain=True, k=k_values, metric="euclidean", scale="none", weights="uniform", ties="first", cv=cv
    )
    grid_search = GridSearchCV(KNeighborsClassifier(), {"n_neighbors": k_values}, cv=cv)
    seconds, grid_search_seconds = min(time_fit(model, X, y) for _ in range(5)), time_fit(grid_search, X, y)
    accuracies = [1 - np.mean(result["fold_errors"]) for result in model.cv_results_]
    max_score_difference = np.abs(accuracies - grid_search.cv_results_["mean_test_score"]).max()
    print(
        f"{name}: {seconds:.3f} s, GridSearchCV {grid_search_seconds:.1f} s, "
        f"{grid_search_seconds / seconds:.0f}x; scores differ by {max_score_difference:.1g}"
    )


if __name__ == "__main__":
    benchmark_plain_tuning("magic", *load_table("magic"))
    benchmark_plain_tuning("5,500 x 40", *make_classification(5500, 40, n_informative=12, n_classes=4, random_state=0))
    flights = np.load(DATA_DIRECTORY / "arrays" / "flights.npz")
    for copy_count in 1, 4:
        X, y = np.tile(flights["X"], (copy_count, 1)), np.tile(flights["y"], copy_count)
        X = X + np.random.default_rng(0).random(X.shape) * (copy_count > 1)
        print(f"Default fit on {len(X):,} flights: {time_fit(AutoKNNRegressor(), X, y):.1f} s")
    row_indices = np.random.default_rng(0).permutation(len(flights["y"]))
    model = AutoKNNRegressor().fit(flights["X"][row_indices[65_000:]], flights["y"][row_indices[65_000:]])
    start_time = time.perf_counter()
    model.predict(flights["X"][row_indices[:65_000]])
    print(f"Predicting 65,000 flights from the rest: {time.perf_counter() - start_time:.1f} s")
