"""The scikit-learn estimators. They validate their arguments and delegate to the lower-level packages.

_auto.py, _auto_base.py    `AutoKNNClassifier` and `AutoKNNRegressor`, which take raw columns and tune themselves
_auto_neighbors.py         `AutoNeighbors`, which takes raw columns and no target
_auto_imputer.py           `AutoKNNImputer`
_table_base.py             the base classes of the estimators that take raw columns
_base.py                   the base classes of the drop-in estimators: metric, training set and search
_supervised.py             the drop-in classifiers and regressors
_unsupervised.py           the drop-in `NearestNeighbors`, graph transformers and graph functions
_lof.py, _knn_imputer.py   the drop-in `LocalOutlierFactor` and `KNNImputer`
_trees.py                  the drop-in `KDTree` and `BallTree`
_validation.py             validation of `y`, `sample_weight`, `groups` and the arguments of `remove`
"""
