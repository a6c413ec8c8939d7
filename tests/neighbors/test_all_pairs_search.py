"""Every operation that queries all training rows scores each pair once, and returns the same result as the tree."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nearkin
from nearkin.search.engines.quantized import engine as scan_engine
from nearkin.search.engines.quantized import partitions

PLAIN_OPTIONS = {"plain": True, "metric": "euclidean", "scale": "none", "weights": "distance"}


def run_audit(X, y, engine):
    frame = nearkin.AutoKNNRegressor(k=5, engine=engine, **PLAIN_OPTIONS).fit(X, y).audit()
    return frame.select("row", "predicted", "suspicion").to_numpy()


OPERATIONS = {
    "kneighbors": lambda X, y, engine: nearkin.NearestNeighbors(engine=engine).fit(X).kneighbors(),
    "kneighbors of X": lambda X, y, engine: nearkin.NearestNeighbors(engine=engine).fit(X).kneighbors(X),
    "graph": lambda X, y, engine: nearkin.kneighbors_graph(X, 4, engine=engine).indices,
    "graph with self": lambda X, y, engine: nearkin.kneighbors_graph(X, 4, include_self=True, engine=engine).indices,
    "transformer": lambda X, y, engine: (
        nearkin.KNeighborsTransformer(metric="cosine", engine=engine).fit_transform(X).toarray()
    ),
    "predict": lambda X, y, engine: nearkin.KNeighborsRegressor(engine=engine).fit(X, y, y + 9).predict(None),
    "audit": run_audit,
}


@pytest.fixture
def all_pairs_results(monkeypatch):
    """Enable the all-pairs search for small inputs, and record what each call returns."""
    results, search, is_worthwhile = [], scan_engine.search_all_pairs, scan_engine.should_search_all_pairs
    monkeypatch.setattr(scan_engine, "ALL_PAIRS_COST_PER_NEIGHBOR", 0)
    monkeypatch.setattr(partitions, "MAX_BLOCK_ROWS", 32)
    monkeypatch.setattr(scan_engine, "should_search_all_pairs", lambda rows, k, thread_count: is_worthwhile(rows, k, 1))
    monkeypatch.setattr(scan_engine, "search_all_pairs", lambda *args: results.append(search(*args)) or results[-1])
    return results


@pytest.fixture(params=[1, 4], ids=["distinct", "grouped"])
def training_data(request):
    rng = np.random.default_rng(0)
    X = rng.permutation(np.repeat(rng.normal(size=(600, 60)), request.param, axis=0))
    return X, rng.normal(size=len(X))


def force_engine(monkeypatch, name):
    monkeypatch.setattr("nearkin.search.factory.tree_is_faster", lambda *args: name == "tree")


@pytest.mark.parametrize("operation", OPERATIONS)
def test_self_query_uses_all_pairs_search(operation, training_data, all_pairs_results):
    expected = OPERATIONS[operation](*training_data, "tree")
    all_pairs_results.clear()
    assert_array_equal(OPERATIONS[operation](*training_data, "scan"), expected)
    assert all_pairs_results
    assert all(all_pairs_results)


def test_audit_outlier_score_uses_all_pairs_search(training_data, all_pairs_results, monkeypatch):
    def compute_scores(engine_name):
        force_engine(monkeypatch, engine_name)
        return nearkin.AutoKNNRegressor(k=5, engine="tree", **PLAIN_OPTIONS).fit(*training_data).audit()["remoteness"]

    assert_array_equal(compute_scores("tree"), compute_scores("scan"))
    assert all_pairs_results
    assert all(all_pairs_results)


def test_leave_one_out_tuning_uses_all_pairs_search(training_data, all_pairs_results, monkeypatch):
    model = nearkin.AutoKNNRegressor(k=[1, 5, 9], cv="loo", **PLAIN_OPTIONS)
    force_engine(monkeypatch, "tree")
    expected = model.fit(*training_data).by_k_
    force_engine(monkeypatch, "scan")
    assert model.fit(*training_data).by_k_ == expected
    assert all_pairs_results
    assert all(all_pairs_results)
