"""A pytest plugin that replaces scikit-learn's classes with nearkin's, before scikit-learn's tests import them.

pytest -p drop_in_plugin --pyargs sklearn.neighbors.tests.test_neighbors
"""

import sklearn.impute
import sklearn.neighbors

import nearkin

PUBLIC_OBJECTS = {name: getattr(nearkin, name) for name in nearkin.__all__}  # Load before patching the base classes.

for name in PUBLIC_OBJECTS.keys() & sklearn.neighbors.__all__:
    setattr(sklearn.neighbors, name, PUBLIC_OBJECTS[name])
sklearn.impute.KNNImputer = nearkin.KNNImputer

# The tests of the trees import them from private modules, and also under the names of their 64-bit bases.
sklearn.neighbors._kd_tree.KDTree = sklearn.neighbors._kd_tree.KDTree64 = nearkin.KDTree
sklearn.neighbors._ball_tree.BallTree = sklearn.neighbors._ball_tree.BallTree64 = nearkin.BallTree
