"""The drop-in classes subclass scikit-learn's, so code that requires those classes accepts them."""

import inspect

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import neighbors as sklearn_neighbors
from sklearn.datasets import make_classification
from sklearn.manifold import locally_linear_embedding

import nearkin

CLASS_NAMES = [name for name in nearkin.__all__ if "Neighbors" in name and name in sklearn_neighbors.__all__]
X, y = make_classification(120, 4, weights=[0.75], class_sep=0.7, random_state=0)

# These methods read only parameters and public attributes, or call nearkin's overrides.
ALLOWED_INHERITED_METHODS = {"score", "fit_transform", "_check_algorithm_metric", "_kneighbors_reduce_func"}
ALLOWED_INHERITED_METHODS |= {"_radius_neighbors_reduce_func"}


@pytest.mark.parametrize("name", CLASS_NAMES)
def test_drop_in_subclasses_sklearn_and_overrides_its_search_methods(name):
    assert issubclass(getattr(nearkin, name), getattr(sklearn_neighbors, name))
    methods = inspect.getmembers(getattr(nearkin, name), inspect.isfunction)
    assert {
        name for name, method in methods if method.__module__.startswith("sklearn.neighbors")
    } <= ALLOWED_INHERITED_METHODS


@pytest.mark.parametrize("name", [*CLASS_NAMES, "LocalOutlierFactor"])
def test_private_attributes_match_sklearn(name):
    targets = np.array(["b", "a"])[y] if "Classifier" in name else X[:, :2]
    actual, reference = (getattr(package, name)()._fit(X, targets) for package in (nearkin, sklearn_neighbors))
    assert_array_equal(actual._fit_X, reference._fit_X)
    assert_array_equal(getattr(actual, "_y", None), getattr(reference, "_y", None))
    assert not hasattr(getattr(nearkin, name)(), "_fit_X")


def test_fit_x_converts_uint8_storage_to_float():
    images = np.random.default_rng(0).integers(256, size=(10, 784)).astype(float)
    assert_array_equal(nearkin.NearestNeighbors().fit(images)._fit_X, images, strict=True)


def test_subclass_can_shadow_fit_x_and_y():
    class ShadowingRegressor(nearkin.KNeighborsRegressor):
        def fit(self, X, y):
            self._fit_X, self._y = "rows", "targets"
            return super().fit(X, y)

    model = ShadowingRegressor(1).fit(X, y)
    assert (model._fit_X, model._y) == ("rows", "targets")
    assert_array_equal(model.predict(X), y)


@pytest.mark.parametrize(("producer", "consumer"), [(nearkin, sklearn_neighbors), (sklearn_neighbors, nearkin)])
def test_fitted_estimators_are_interchangeable_with_sklearn(producer, consumer):
    fitted, expected = (
        producer.NearestNeighbors().fit(X),
        sklearn_neighbors.kneighbors_graph(X, 5, include_self=True).toarray(),
    )
    assert_array_equal(consumer.kneighbors_graph(fitted, 5, include_self=True).toarray(), expected)
    assert_array_equal(consumer.NearestNeighbors().fit(fitted).kneighbors_graph(X).toarray(), expected)


def test_locally_linear_embedding_accepts_fitted_estimator():
    errors = [
        locally_linear_embedding(package.NearestNeighbors().fit(X), n_neighbors=8, n_components=2)[1]
        for package in (nearkin, sklearn_neighbors)
    ]
    assert errors[0] == pytest.approx(errors[1])


SAMPLERS = [
    ("under_sampling", "OneSidedSelection", "KNeighborsClassifier", ["n_neighbors"]),
    ("under_sampling", "CondensedNearestNeighbour", "KNeighborsClassifier", ["n_neighbors"]),
    ("under_sampling", "NeighbourhoodCleaningRule", "NearestNeighbors", ["n_neighbors"]),
    ("under_sampling", "EditedNearestNeighbours", "NearestNeighbors", ["n_neighbors"]),
    ("under_sampling", "RepeatedEditedNearestNeighbours", "NearestNeighbors", ["n_neighbors"]),
    ("under_sampling", "AllKNN", "NearestNeighbors", ["n_neighbors"]),
    ("under_sampling", "NearMiss", "NearestNeighbors", ["n_neighbors"]),
    ("under_sampling", "InstanceHardnessThreshold", "KNeighborsClassifier", ["estimator"]),
    ("over_sampling", "SMOTE", "NearestNeighbors", ["k_neighbors"]),
    ("over_sampling", "ADASYN", "NearestNeighbors", ["n_neighbors"]),
    ("over_sampling", "BorderlineSMOTE", "NearestNeighbors", ["k_neighbors", "m_neighbors"]),
    ("over_sampling", "SVMSMOTE", "NearestNeighbors", ["k_neighbors", "m_neighbors"]),
]


@pytest.mark.parametrize(("module", "sampler_name", "name", "arguments"), SAMPLERS)
def test_imbalanced_learn_resampling_matches_sklearn(module, sampler_name, name, arguments):
    sampler = getattr(pytest.importorskip(f"imblearn.{module}"), sampler_name)

    def resample_with(package):
        options = {argument: getattr(package, name)(n_neighbors=5) for argument in arguments}
        seed = {"random_state": 0} if "random_state" in sampler().get_params() else {}
        return np.column_stack(sampler(**options, **seed).fit_resample(X, y))

    actual = resample_with(nearkin)
    assert len(actual) != len(X)
    assert_allclose(actual, resample_with(sklearn_neighbors))
