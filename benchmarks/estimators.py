"""Compare KNeighborsClassifier with scikit-learn and scikit-learn-intelex: fit plus predict, and one-row latency.

python benchmarks/estimators.py [TABLE ...]
python benchmarks/estimators.py similar                 AutoNeighbors against a scikit-learn pipeline
python benchmarks/estimators.py outliers [TABLE ...]    LocalOutlierFactor's fit
python benchmarks/estimators.py imputer [CASE ...]      KNNImputer's time and peak memory
python benchmarks/estimators.py trees                   KDTree and BallTree, also against SciPy
"""

import gzip
import sys
import time
import tracemalloc
from functools import partial

import numpy as np
import pandas as pd
from scipy import spatial
from sklearn import impute, neighbors
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.neighbors import KNeighborsClassifier as SklearnClassifier
from sklearn.neighbors import LocalOutlierFactor as SklearnLOF
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearnex.neighbors import KNeighborsClassifier as IntelexClassifier
from sklearnex.neighbors import LocalOutlierFactor as IntelexLOF
from workloads import DATA_DIRECTORY, FASHION_DIRECTORY, make_fashion_loader

from nearkin import AutoNeighbors, BallTree, KDTree, KNeighborsClassifier, KNNImputer, LocalOutlierFactor

TRAINING_ROW_COUNTS = {"letter": 16_000, "shuttle": 43_500, "adult": 32_561, "fashion": 60_000}

# Each imputer case is (row_count, column_count, missing_fraction).
IMPUTER_CASES = {
    "usual": (20_000, 20, 0.1),
    "sorted": (10_000, 20, 0.1),
    "rare-column": (10_000, 20, 0.1),
    "half-missing": (10_000, 20, 0.5),
    "integers": (10_000, 20, 0.1),
    "narrow": (20_000, 3, 0.1),
    "wide": (4_000, 200, 0.1),
}


def load_split(name):
    """Return (X_train, X_test, y_train) for the standard split of `name`. Only adult is standardized."""
    if name == "fashion":
        with gzip.open(FASHION_DIRECTORY / "train-labels-idx1-ubyte.gz") as file:
            return *make_fashion_loader(10_000, np.float32)(), np.frombuffer(file.read(), np.uint8, offset=8).astype(
                int
            )
    frame, train_row_count = pd.read_csv(DATA_DIRECTORY / "tables" / f"{name}.csv.gz"), TRAINING_ROW_COUNTS[name]
    y = pd.factorize(frame.pop(frame.columns[-1]))[0]
    X = np.ascontiguousarray(pd.get_dummies(frame).to_numpy(float))
    X = (X - X.mean(axis=0)) / X.std(axis=0) if name == "adult" else X
    return X[:train_row_count], X[train_row_count:], y[:train_row_count]


def measure_min_seconds(task, budget_seconds):
    """Repeat `task` for `budget_seconds`, at least once, and return its minimum time."""
    times, start_time = [], time.perf_counter()
    while time.perf_counter() < start_time + budget_seconds or not times:
        run_start = time.perf_counter()
        task()
        times.append(time.perf_counter() - run_start)
    time.sleep(0.3)  # Let the previous library's threads stop busy-waiting.
    return min(times)


def time_classifier(make_model, X, Q, y):
    fit_predict_seconds = measure_min_seconds(lambda: make_model().fit(X, y).predict(Q), 3)
    model, rows = make_model().fit(X, y), Q[: 20 if X.size > 1e7 else 200, None]
    model.predict(rows[0])
    return fit_predict_seconds, measure_min_seconds(lambda: [model.predict(row) for row in rows], 1) / len(rows)


def generate_incomplete_rows(name):
    (*shape, missing_fraction), rng = IMPUTER_CASES[name], np.random.default_rng(0)
    X = rng.integers(3, size=shape) * 1.0 if name == "integers" else rng.normal(size=shape)
    if name == "sorted":
        X[:, 0] = np.arange(len(X))
    X[rng.random(shape) < missing_fraction] = np.nan
    if name == "rare-column":
        X[:, 0] = np.where(rng.random(len(X)) < 0.95, np.nan, rng.normal(size=len(X)))
    return X


def measure_time_and_memory(task):
    """Run `task` once, and return its seconds and peak megabytes."""
    tracemalloc.start()
    seconds, peak_memory = measure_min_seconds(task, 0), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak_memory / 1e6


def run_imputer_case(name):
    X = generate_incomplete_rows(name)
    nearkin_imputer, sklearn_imputer, row = KNNImputer(), impute.KNNImputer(), X[np.isnan(X).any(axis=1)][:1]
    nearkin_imputer.fit_transform(X)
    seconds = measure_min_seconds(lambda: nearkin_imputer.fit_transform(X), 1)
    _, peak_memory = measure_time_and_memory(lambda: nearkin_imputer.fit_transform(X))
    sklearn_seconds, sklearn_peak_memory = measure_time_and_memory(lambda: sklearn_imputer.fit_transform(X))
    row_seconds, sklearn_row_seconds = (
        measure_min_seconds(lambda imputer=imputer: imputer.transform(row), 0.1)
        for imputer in (nearkin_imputer, sklearn_imputer)
    )
    print(
        f"| {name} | {len(X):,} x {X.shape[1]} | {seconds:.3g} | {sklearn_seconds / seconds:.0f}x | "
        f"{peak_memory:.0f} | {sklearn_peak_memory:,.0f} | {row_seconds * 1e3:.2f} | "
        f"{sklearn_row_seconds / row_seconds:.1f}x |",
        flush=True,
    )


def benchmark_imputers(names):
    print("| Case | Shape | Fit + transform, s | scikit-learn | Peak, MB | Its peak | One row, ms | scikit-learn |")
    print("|" + "---|" * 8)
    for name in names:
        run_imputer_case(name)


def benchmark_lof(names):
    """Time LocalOutlierFactor.fit on up to 20,000 training rows of each of `names`, or 10,000 of Fashion-MNIST."""
    print("| Table | Fit, s | scikit-learn | intelex |\n|" + "---|" * 4)
    model_factories = LocalOutlierFactor, SklearnLOF, partial(SklearnLOF, n_jobs=-1), IntelexLOF
    for name in names:
        X = load_split(name)[0][: 10_000 if name == "fashion" else 20_000]
        LocalOutlierFactor().fit(X)
        nearkin_seconds, serial_seconds, parallel_seconds, intelex_seconds = (
            measure_min_seconds(lambda make_model=make_model, X=X: make_model().fit(X), 1)
            for make_model in model_factories
        )
        print(
            f"| {name} | {nearkin_seconds:.3g} | {min(serial_seconds, parallel_seconds) / nearkin_seconds:.1f}x | "
            f"{intelex_seconds / nearkin_seconds:.1f}x |",
            flush=True,
        )


def benchmark_auto_neighbors():
    """Time finding the 10 nearest neighbors of each row of adult, starting from the raw data frame."""
    frame = pd.read_csv(DATA_DIRECTORY / "tables" / "adult.csv.gz").iloc[: TRAINING_ROW_COUNTS["adult"], :-1]
    numeric_transformer = StandardScaler(), make_column_selector(dtype_include="number")
    encoder = make_column_transformer(numeric_transformer, remainder=OneHotEncoder(sparse_output=False))
    nearkin_seconds = measure_min_seconds(lambda: AutoNeighbors().fit(frame).kneighbors(n_neighbors=10), 3)
    peer_seconds = measure_min_seconds(
        lambda: NearestNeighbors(n_neighbors=10, n_jobs=-1).fit(encoder.fit_transform(frame)).kneighbors(), 5
    )
    print(
        f"AutoNeighbors {nearkin_seconds:.2f} s, ColumnTransformer and NearestNeighbors {peer_seconds:.2f} s: "
        f"{peer_seconds / nearkin_seconds:.1f}x"
    )


def make_tree_tasks(tree_class, X, Q, radius):
    """Return tasks for build plus query, single queries, and a radius query. SciPy uses all cores for batches."""
    tree, scipy_options = tree_class(X), {"workers": -1} if tree_class is spatial.KDTree else {}
    return [
        lambda: tree_class(X).query(Q, 10, **scipy_options),
        lambda: [tree.query(row, 10) for row in Q[:100, None]],
        lambda: (tree.query_ball_point if scipy_options else tree.query_radius)(Q, radius, **scipy_options),
    ]


def benchmark_trees():
    """Time the trees on uniform rows with 5,000 queries, k = 10, and a radius that contains about 30 rows."""
    print("| Tree | Rows x columns | Job | ms | scikit-learn | SciPy |\n|" + "---|" * 6)
    for name, column_count in ("KDTree", 3), ("KDTree", 8), ("BallTree", 2):
        X, Q = np.split(np.random.default_rng(0).random((105_000, column_count)), [100_000])
        tree_classes = [KDTree, neighbors.KDTree, spatial.KDTree]
        if name == "BallTree":  # SciPy has no haversine distance
            tree_classes = [partial(tree_class, metric="haversine") for tree_class in (BallTree, neighbors.BallTree)]
        radius = np.median(tree_classes[0](X).query(Q, 30)[0][:, -1])
        task_groups = zip(*(make_tree_tasks(tree_class, X, Q, radius) for tree_class in tree_classes), strict=True)
        for task_name, unit_scale, tasks in zip(
            ("Build + query", "One query", "Radius"), (1e3, 10, 1e3), task_groups, strict=True
        ):
            tasks[0]()
            nearkin_seconds, *peer_seconds = (measure_min_seconds(task, 0.4) for task in tasks)
            ratios = [f"{seconds / nearkin_seconds:.1f}x" for seconds in peer_seconds] + [""] * (3 - len(tasks))
            print(
                f"| `{name}` | 100,000 x {column_count} | {task_name} | {nearkin_seconds * unit_scale:.3g} | "
                f"{' | '.join(ratios)} |",
                flush=True,
            )


def benchmark_classifiers(names):
    print(
        "| Table | Fit + predict, s | scikit-learn | intelex | One row, ms | scikit-learn | intelex |\n|" + "---|" * 7
    )
    for name in names:
        table = load_split(name)
        KNeighborsClassifier().fit(table[0], table[2]).predict(table[1])
        # scikit-learn's trees need n_jobs to use all cores, but predict one row faster without it.
        nearkin_times, serial_times, parallel_times, intelex_times = (
            time_classifier(make_model, *table)
            for make_model in (
                KNeighborsClassifier,
                SklearnClassifier,
                lambda: SklearnClassifier(n_jobs=-1),
                IntelexClassifier,
            )
        )
        cells = []
        for unit_scale, nearkin_seconds, *peer_seconds in zip(
            (1, 1e3), nearkin_times, np.minimum(serial_times, parallel_times), intelex_times, strict=True
        ):
            cells += [
                f"{nearkin_seconds * unit_scale:.3g}",
                *(f"{seconds / nearkin_seconds:.1f}x" for seconds in peer_seconds),
            ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["outliers"]:
        benchmark_lof(sys.argv[2:] or TRAINING_ROW_COUNTS)
    elif sys.argv[1:2] == ["imputer"]:
        benchmark_imputers(sys.argv[2:] or IMPUTER_CASES)
    elif sys.argv[1:] == ["similar"]:
        benchmark_auto_neighbors()
    elif sys.argv[1:] == ["trees"]:
        benchmark_trees()
    else:
        benchmark_classifiers(sys.argv[1:] or TRAINING_ROW_COUNTS)
