"""`LocalOutlierFactor` against scikit-learn's, and on duplicate rows, where scikit-learn's scores diverge."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist
from sklearn import neighbors as sklearn_neighbors

from nearkin import LocalOutlierFactor, kneighbors_graph
from nearkin.neighbors.source import NeighborSource

X, Q = np.split(np.random.default_rng(0).standard_t(4, size=(360, 3)), [300])
X_WITH_DUPLICATES = np.vstack([X, np.repeat(X[:2], [20, 150], axis=0)])


@pytest.mark.parametrize("metric", ["minkowski", "manhattan", "cosine", "precomputed"])
@pytest.mark.parametrize("contamination", ["auto", 0.1])
def test_scores_match_sklearn(metric, contamination):
    rows, queries = (cdist(X, X), cdist(Q, X)) if metric == "precomputed" else (X, Q)
    options = {"metric": metric, "contamination": contamination}
    model, reference = (
        estimator_class(novelty=True, **options).fit(rows)
        for estimator_class in (LocalOutlierFactor, sklearn_neighbors.LocalOutlierFactor)
    )
    assert isinstance(model, sklearn_neighbors.LocalOutlierFactor)
    assert model.offset_ == pytest.approx(reference.offset_)
    assert_allclose(model.negative_outlier_factor_, reference.negative_outlier_factor_)
    assert_allclose(model.decision_function(queries), reference.decision_function(queries), atol=1e-9)
    assert_array_equal(model.predict(queries), reference.predict(queries))
    assert_array_equal(
        *(estimator_class(**options).fit_predict(rows) for estimator_class in (type(model), type(reference)))
    )


@pytest.mark.filterwarnings("ignore:Duplicate values")
@pytest.mark.parametrize("convert", [np.array, csr_array, lambda rows: cdist(rows, rows)])
def test_duplicates_are_ignored_in_k_distance_and_other_scores_match_sklearn(convert):
    fit_input, distances = convert(X_WITH_DUPLICATES), cdist(X_WITH_DUPLICATES, X_WITH_DUPLICATES)
    factors = (
        -LocalOutlierFactor(metric="minkowski" if fit_input.shape[1] == 3 else "precomputed")
        .fit(fit_input)
        .negative_outlier_factor_
    )
    sklearn_factors = -sklearn_neighbors.LocalOutlierFactor().fit(X_WITH_DUPLICATES).negative_outlier_factor_
    assert (sklearn_factors > 1e6).sum() > 10
    assert factors.max() == pytest.approx(sklearn_factors[sklearn_factors < 1e6].max())
    assert_allclose(factors[sklearn_factors < 1e6], sklearn_factors[sklearn_factors < 1e6])

    nearest = np.argsort(distances + np.diag(np.full(len(X_WITH_DUPLICATES), np.inf)), kind="stable")[:, :20]
    k_distances = np.array(
        [
            row_distances[neighbors[-1]] or np.sort(row_distances[row_distances > 0])[19]
            for row_distances, neighbors in zip(distances, nearest, strict=True)
        ]
    )
    reachability = np.maximum(np.take_along_axis(distances, nearest, 1), k_distances[nearest]).mean(axis=1)
    assert_allclose(
        factors[sklearn_factors > 1e6], (reachability * (1 / reachability)[nearest].mean(axis=1))[sklearn_factors > 1e6]
    )


@pytest.mark.parametrize("values", [[7], [0, 1], [0, 1, 2, 3, 4]])
def test_fit_predict_flags_only_the_outlier_among_repeated_values(values):
    rows = np.append(np.repeat(values, 50), 40)[:, None]
    assert np.flatnonzero(LocalOutlierFactor().fit_predict(rows) < 0).tolist() == [len(rows) - 1]
    assert LocalOutlierFactor(novelty=True).fit(rows[:-1]).predict([[values[0]], [40]]).tolist() == [1, -1]


def test_scores_are_bounded_when_graph_neighbors_are_all_duplicates():
    graph = kneighbors_graph(X_WITH_DUPLICATES, 21, mode="distance", include_self=True)
    assert LocalOutlierFactor(metric="precomputed").fit(graph).negative_outlier_factor_.min() > -10


def test_search_cost_is_linear_in_duplicate_count(monkeypatch):
    search_sizes, query = [], NeighborSource.query
    monkeypatch.setattr(
        NeighborSource,
        "query",
        lambda source, rows, k: search_sizes.append(0 if rows is None else len(rows) * k) or query(source, rows, k),
    )
    rows = np.repeat(X, [20_000] + [30] * 299, axis=0)
    assert_allclose(LocalOutlierFactor().fit(rows).negative_outlier_factor_, -1)
    assert sum(search_sizes) < 6 * len(rows)


def test_scores_after_remove_match_refit():
    updated, refitted = (
        LocalOutlierFactor(novelty=True).fit(X_WITH_DUPLICATES).remove(range(50)),
        LocalOutlierFactor(novelty=True).fit(X_WITH_DUPLICATES[50:]),
    )
    assert_allclose(updated.negative_outlier_factor_, refitted.negative_outlier_factor_)
    assert_allclose(updated.score_samples(Q), refitted.score_samples(Q))


@pytest.mark.parametrize(
    "invalid_params",
    [{"contamination": 0.6}, {"contamination": "all"}, {"novelty": "no"}, {"n_neighbors": 0}, {"n_neighbors": None}],
)
def test_fit_error_names_invalid_parameter(invalid_params):
    with pytest.raises(ValueError, match=next(iter(invalid_params))):
        LocalOutlierFactor(**invalid_params).fit(X)
