"""scikit-learn's own checks and tests, and its tools that take an estimator or a graph."""

import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import neighbors as sklearn_neighbors
from sklearn.base import clone, is_classifier
from sklearn.cluster import DBSCAN
from sklearn.datasets import make_blobs
from sklearn.manifold import TSNE, Isomap
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import nearkin

NOT_ESTIMATORS = "Index", "KDTree", "BallTree"
ESTIMATORS = [getattr(nearkin, name)() for name in nearkin.__all__ if name[0].isupper() and name not in NOT_ESTIMATORS]

# Maps each test to the last parameter of its failing cases. docs/scikit-learn.md gives the reasons.
KNOWN_FAILURES = {
    "test_k_and_radius_neighbors_duplicates": ["auto", "ball_tree", "brute", "kd_tree"],
    "test_neighbors_metrics": ["braycurtis", "canberra", "haversine", "mahalanobis", "minkowski", "seuclidean"],
    "test_predict_sparse_ball_kd_tree": ["csr_array", "csr_matrix"],
    "test_kneighbors_brute_backend": ["mahalanobis"],
    "test_radius_neighbors_brute_backend": ["mahalanobis"],
    "test_auto_algorithm": ["kd_tree", "ball_tree"],
    "test_kd_tree_numerical_consistency": ["euclidean", "chebyshev", "minkowski"],
    "test_ball_tree_numerical_consistency": ["euclidean", "chebyshev", "minkowski", "jaccard"],
    "test_lof_duplicate_samples": [""],
    "test_query_haversine": ["6"],
    "test_thread_safety": ["42"],  # This and the next, from 1.10 on, call `get_tree_stats`.
    "test_stats_deprecated": [""],
}


def get_expected_failures(estimator):
    reason = "A weight multiplies a vote. A repeated row would count as several of the k neighbors."
    return {f"check_sample_weight_equivalence_on_{input_format}_data": reason for input_format in ("dense", "sparse")}


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks(ESTIMATORS, expected_failed_checks=get_expected_failures)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "files",
    [("neighbors", "graph", "neighbors_pipeline", "lof"), ("kd_tree", "ball_tree", "neighbors_tree")],
    ids="+".join,
)
def test_sklearn_neighbors_test_suite_passes(tmp_path, files):
    modules = [f"sklearn.neighbors.tests.test_{name}" for name in files]
    options = ["-q", "--tb=no", "-rfE", "-p", "drop_in_plugin", "--pyargs"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *sys.path])}
    stdout = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *modules],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    ).stdout
    failures = re.findall(r"^(?:FAILED|ERROR) \S*?(\w+)(?:\[\S*?(\w*)\])?(?: |$)", stdout, re.MULTILINE)
    assert [(test, case) for test, case in failures if case not in KNOWN_FAILURES.get(test, ())] == []
    assert len(failures) == len(re.findall(r"^(?:FAILED|ERROR) ", stdout, re.MULTILINE))
    passed_count = int(re.findall(r"(\d+) passed", stdout)[-1])
    assert passed_count > 450
    assert passed_count / (passed_count + len(failures)) >= 0.95


@pytest.fixture(scope="module")
def blobs():
    return make_blobs(100, 5, cluster_std=4, random_state=0)


@pytest.mark.parametrize(
    "estimator", [estimator for estimator in ESTIMATORS if hasattr(estimator, "predict")], ids=repr
)
def test_fit_aligns_rows_by_position_and_ignores_pandas_index(estimator, blobs):
    rng = np.random.default_rng(0)
    X, y, weights = blobs[0] / 10, blobs[1], rng.random(100)
    frame = pd.DataFrame(X, rng.integers(30, size=100))
    series = [pd.Series(values, rng.permutation(100)) for values in (y, weights)]
    array_model = clone(estimator).fit(X, y, sample_weight=weights)
    frame_model = clone(estimator).fit(frame, series[0], sample_weight=series[1])
    method = "predict_proba" if is_classifier(estimator) else "predict"
    assert_allclose(getattr(frame_model, method)(frame), getattr(array_model, method)(X))
    assert frame_model.score(frame, *series) == pytest.approx(array_model.score(X, y, weights))


def test_grid_search_in_worker_processes_matches_sklearn(blobs):
    def run_grid_search(estimator):
        grid = {"kneighborsregressor__n_neighbors": [1, 4, 9], "kneighborsregressor__weights": ["uniform", "distance"]}
        search = GridSearchCV(make_pipeline(StandardScaler(), estimator), grid, n_jobs=2).fit(*blobs)
        return search.cv_results_["mean_test_score"]

    assert_allclose(
        run_grid_search(nearkin.KNeighborsRegressor()), run_grid_search(sklearn_neighbors.KNeighborsRegressor())
    )
    search = GridSearchCV(nearkin.AutoKNNClassifier(), {"plain": [True, False]}, cv=2, n_jobs=2).fit(*blobs)
    best_estimator = search.best_estimator_
    assert_array_equal(
        pickle.loads(pickle.dumps(best_estimator)).predict(blobs[0]),
        clone(best_estimator).fit(*blobs).predict(blobs[0]),
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "consumer",
    [
        TSNE(metric="precomputed", init="random", perplexity=5, max_iter=250, random_state=0),
        DBSCAN(7, metric="precomputed"),
        Isomap(n_neighbors=12, metric="precomputed", eigen_solver="dense"),
    ],
)
def test_transformer_in_pipeline_matches_sklearn(blobs, consumer):
    def run_pipeline(transformer):
        pipeline = make_pipeline(transformer(n_neighbors=40), clone(consumer))
        return pipeline.fit_predict(blobs[0]) if isinstance(consumer, DBSCAN) else pipeline.fit_transform(blobs[0])

    assert_allclose(
        run_pipeline(nearkin.KNeighborsTransformer), run_pipeline(sklearn_neighbors.KNeighborsTransformer), atol=1e-4
    )
