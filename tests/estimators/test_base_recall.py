"""The `recall` parameter and the `recall_` attribute of each estimator."""

import pickle

import numpy as np
import pytest
from approximate_cases import (
    CHECKED_QUERY_COUNT,
    RECALL,
    K,
    assert_approximate,
    find_true_neighbors,
    make_rows_and_queries,
)
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.exceptions import NotFittedError

import nearkin
from nearkin.neighbors import source

ROWS, QUERIES = make_rows_and_queries()
ESTIMATOR_CLASSES = [
    nearkin.NearestNeighbors,
    nearkin.KNeighborsClassifier,
    nearkin.KNeighborsRegressor,
    nearkin.KNeighborsTransformer,
    nearkin.LocalOutlierFactor,
]


def unpack_graph(graph):
    return graph.data.reshape(graph.shape[0], -1), graph.indices.reshape(graph.shape[0], -1)


@pytest.mark.parametrize("is_self_query", [False, True])
@pytest.mark.parametrize(
    "model", [nearkin.NearestNeighbors(recall=RECALL), nearkin.AutoNeighbors(recall=RECALL, scale="none")], ids=repr
)
def test_kneighbors_meets_target_recall_and_reports_it(model, is_self_query):
    assert model.fit(ROWS).recall_ is None
    recall = assert_approximate(*model.kneighbors(None if is_self_query else QUERIES, K), is_self_query)
    assert model.recall_ == pytest.approx(recall, abs=0.02)


def test_kneighbors_graph_and_transformer_meet_target_recall():
    assert_approximate(*unpack_graph(nearkin.kneighbors_graph(ROWS, K, mode="distance", recall=RECALL)), True)
    transformer = nearkin.KNeighborsTransformer(n_neighbors=K, recall=RECALL)
    distances, rows = unpack_graph(transformer.fit_transform(ROWS))
    assert_array_equal(rows[:, 0], np.arange(len(ROWS)))
    assert transformer.recall_ == pytest.approx(assert_approximate(distances[:, 1:], rows[:, 1:], True), abs=0.02)
    with pytest.raises(ValueError, match=r"has recall=0\.9, but the call requests recall=None"):
        nearkin.kneighbors_graph(transformer, K, recall=None)


@pytest.mark.parametrize("scenario", ["batch", "batches", "single queries", "training rows", "duplicates"])
def test_predict_proba_meets_target_recall(scenario, monkeypatch):
    """A class has few rows, so the votes show which rows were found."""
    classes, repeat_count = np.arange(len(ROWS)) % 200, 2 if scenario == "duplicates" else 1
    model = nearkin.KNeighborsClassifier(K * repeat_count, recall=RECALL)
    model.fit(np.tile(ROWS, (repeat_count, 1)), np.tile(classes, repeat_count))
    if scenario == "batches":
        monkeypatch.setattr(source, "BATCH_NEIGHBORS", 5000)
    if scenario == "single queries":
        votes = np.concatenate([model.predict_proba(query[None]) for query in QUERIES[:CHECKED_QUERY_COUNT]])
    else:
        votes = model.predict_proba(None if scenario == "training rows" else QUERIES)[:CHECKED_QUERY_COUNT]
    true_votes = np.eye(200)[classes[find_true_neighbors(scenario == "training rows")]].mean(axis=1)
    assert RECALL - 0.005 <= np.minimum(votes, true_votes).sum(axis=1).mean() < 0.99
    assert RECALL - 0.005 <= model.recall_ < 0.99


def test_predict_requests_same_k_for_every_batch_size(monkeypatch):
    """Each new k would require another recall calibration."""
    requested_ks, query = set(), nearkin.Index.query
    monkeypatch.setattr(nearkin.Index, "query", lambda index, Q, k: requested_ks.add(k) or query(index, Q, k))
    monkeypatch.setattr(source, "MIN_TIE_SAMPLING_QUERIES", 200)
    model = nearkin.KNeighborsRegressor(recall=RECALL).fit(ROWS[:500], ROWS[:500, 0])
    for query_count in 1, 10, 300:
        model.predict(QUERIES[:query_count])
    assert len(requested_ks) == 1


def test_approximate_outlier_factors_are_close_to_exact():
    rows = np.concatenate([ROWS, ROWS[:1].repeat(2 * K, axis=0), 10 * ROWS[:5]])
    model, exact = (nearkin.LocalOutlierFactor(n_neighbors=K, recall=recall).fit(rows) for recall in (RECALL, None))
    assert RECALL - 0.005 <= model.recall_ < 0.99 < exact.recall_
    assert 0 < np.abs(model.negative_outlier_factor_ - exact.negative_outlier_factor_).mean() < 0.01
    assert (model.negative_outlier_factor_[-5:] < model.offset_).all()


def test_recall_survives_partial_fit_and_pickle_and_radius_search_stays_exact():
    model = nearkin.NearestNeighbors(n_neighbors=K, recall=RECALL).fit(ROWS[:-100])
    model = pickle.loads(pickle.dumps(model.partial_fit(ROWS[-100:])))
    assert_approximate(*model.kneighbors(QUERIES))
    graph = model.radius_neighbors_graph(QUERIES[:100], 1.6).toarray()
    assert_array_equal(graph, cdist(QUERIES[:100], ROWS) <= 1.6)
    assert graph.any()
    assert model.recall_ < 0.99


@pytest.mark.parametrize("metric", ["euclidean", "precomputed"])
@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_small_or_precomputed_input_is_exact_and_invalid_recall_raises(estimator_class, metric):
    distances = cdist(ROWS[:50], ROWS[:50])
    X, y = distances if metric == "precomputed" else ROWS[:50], np.arange(50) % 2
    with pytest.raises(NotFittedError):
        estimator_class().recall_  # noqa: B018
    model = estimator_class(n_neighbors=K, metric=metric, recall=0.1).fit(X, y)
    assert_allclose(model.kneighbors()[0], np.sort(distances)[:, 1 : K + 1])
    assert model.recall_ == 1
    for invalid_recall in 0, 95, np.nan, "high", True:
        with pytest.raises(ValueError, match="recall must be above 0 and at most 1"):
            estimator_class(metric=metric, recall=invalid_recall).fit(X, y)


@pytest.mark.parametrize("estimator_class", [nearkin.NearestNeighbors, nearkin.AutoNeighbors])
def test_recall_attribute_is_none_before_first_approximate_search(estimator_class):
    assert [estimator_class(recall=recall).fit(ROWS[:50]).recall_ for recall in (None, RECALL)] == [1, None]
