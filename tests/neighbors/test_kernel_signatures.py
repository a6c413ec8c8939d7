"""Each additional signature of a kernel would cost the user another compilation."""

import pickle
from functools import partial

import numpy as np
from scipy.spatial.distance import cdist

import nearkin
from nearkin.metric_learning import nca, piecewise_linear
from nearkin.neighbors import aggregation, source, weights

KERNELS = [
    source.find_truncated_ties,
    weights.fill_kernel_weights,
    weights._add_slope_terms,
    aggregation._accumulate_predictions,
    piecewise_linear._fill_knot_positions,
    piecewise_linear.evaluate_splines,
    nca._backpropagate,
]


def test_neighbor_and_metric_learning_kernels_have_one_signature(tmp_path):
    rng = np.random.default_rng(0)
    X, y = np.asfortranarray(rng.integers(4, size=(60, 3)) * 1.0), rng.integers(3, size=120, dtype=np.int8)[::2]
    sample_weights = np.broadcast_to(np.float32(2), 60)
    for estimator_class in nearkin.KNeighborsClassifier, nearkin.KNeighborsRegressor, nearkin.RadiusNeighborsRegressor:
        for weighting, ties in ("distance", "fair"), ("linear", "first"), (partial(np.add, 1), "fair"):
            model = estimator_class(np.int32(3), weights=weighting, ties=ties)
            model.fit(X, np.column_stack([y, y]), sample_weights)
            for queries in X, X[:1], None:
                pickle.loads(pickle.dumps(model)).predict(queries)
    nearkin.KNeighborsRegressor(np.int16(3)).fit(X, y).remove([0]).partial_fit(X, y).predict(X[:1])
    nearkin.KNeighborsClassifier(metric="precomputed").fit(cdist(X, X).astype(np.float32), y).predict(cdist(X, X))
    for auto_model in nearkin.AutoKNNClassifier(), nearkin.AutoKNNRegressor():
        auto_model.fit(X[:, :1], y, sample_weights).fit(X, y).save(tmp_path / "model")
        loaded = nearkin.load(tmp_path / "model")
        loaded.explain(X[:1]), loaded.audit()
    assert {kernel.__name__: kernel.signatures for kernel in KERNELS if len(kernel.signatures) != 1} == {}
