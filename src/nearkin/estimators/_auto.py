"""Estimators for raw columns that tune every hyperparameter that their arguments do not fix."""

from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin

from nearkin.estimators._auto_base import BaseAutoKNN
from nearkin.estimators._base import generate_init
from nearkin.metrics.thresholds import override_threshold
from nearkin.model.cross_validation import predict_intervals, predict_label_sets
from nearkin.model.serialization.read import read_model
from nearkin.search.factory import LAZY_ENGINE, EngineName
from nearkin.search.results import Floats


@generate_init
class AutoKNNClassifier(ClassifierMixin, BaseAutoKNN):
    """A k-nearest-neighbors classifier for raw columns, which tunes itself.

    It accepts numbers, categories, dates, free text, embedding columns and missing values without preprocessing, or a
    SciPy sparse matrix. It drops ID, name and constant columns, unless `X` is a numeric array. `fit` tunes every
    hyperparameter that the arguments do not fix.

    After `fit`, `expected_error_` estimates the error on new rows, and `chosen_` and `blend_` have the hyperparameters.

    Parameters
    ----------
    plain : bool, default=False
        Whether to use standard k-NN: the one combination of `k`, `metric`, `scale` and `weights` with the lowest
        validation loss. Otherwise the model is an ensemble of several combinations, with learned metrics.
    k : int or iterable of int, optional
        The number of neighbors, or several candidates. By default, values from 1 to 200, or to 50 if `plain`.
    metric : {"euclidean", "manhattan", "cosine"} or iterable of those, optional
        The distance between scaled rows. By default Manhattan or, beyond 256 columns, the other two. If `plain`, the
        first two.
    scale : {"standard", "minmax", "robust", "quantile", "none"} or iterable of those, optional
        How numeric columns are scaled. By default the scaling is learned, for up to 256 columns; if `plain`, it is
        one of the first three.
    weights : str or iterable of str, optional
        The neighbor weighting: "uniform", "distance", "inverse-square", "triangular", "epanechnikov",
        "gaussian", "exponential", "rank", "samworth", "linear" or "damped-linear". By default five of these or, if
        `plain`, the first two.
    ties : {"fair", "first"}, default="fair"
        With "fair", rows tied for the k-th rank share it, and a tied vote goes to the class with the nearest row.
        With "first", the earlier row and the first class win.
    cv : int, float, "loo", splitter or iterable of (train, test), optional
        The validation scheme: a number of folds, a holdout fraction, leave-one-out, or the splits of a scikit-learn
        splitter. By default shuffled folds, or no validation if there is only one candidate.
    time : str or int, optional
        A column of dates or numbers, by name or zero-based index. Validation then predicts rows from earlier rows
        only. By default, a date that affects the target adds a second ensemble, for queries later than all rows.
    shuffle : bool, default=True
        Whether rows are shuffled before they are split into folds. Ignored if `cv` is a splitter.
    random_state : int, numpy.random.RandomState or None, default=0
        The seed for shuffling and for metric learning.
    scoring : {"accuracy", "balanced_accuracy", "f1", "f1_macro", "auc", "average_precision", "log_loss"}, optional
        The tuning objective, by default accuracy. With two classes, "f1" and "average_precision" refer to the
        positive class. scikit-learn's "roc_auc", "roc_auc_ovr" and "neg_log_loss" work too.
    positive : label, optional
        The positive class in binary classification. By default the minority class.
    threshold : float, optional
        The minimum probability for predicting the positive class. By default the more probable class is predicted,
        unless `scoring` is F1 or balanced accuracy, which tune the threshold. It never changes the probabilities.
    class_weight : "balanced" or dict, optional
        The weight of each class's votes. "balanced" gives all classes the same total weight.
    time_limit : float, optional
        The number of seconds after which tuning stops early. The model then depends on the speed of the machine.
    progress : bool, default=True
        Whether long operations show a progress bar, if stderr is a terminal.
    ignore : str, int or iterable of those, optional
        Columns to drop, by name or zero-based index.
    use : str, int or iterable of those, optional
        Columns to keep even if they look like IDs or names.
    categorical : str, int or iterable of those, optional
        Columns to treat as categorical even if they are numeric.
    text : str, int or iterable of those, optional
        Columns to treat as free text, compared by words and spelling, even if they look like names or categories.
    place : pair of str or int, or list of pairs, optional
        A latitude column and a longitude column, in degrees, to encode as one point on the globe.
    engine : {"auto", "tree", "scan", "gpu"}, default="auto"
        The search engine, as in `Index`. It affects the speed, never the results.
    n_jobs : int, optional
        The number of threads. None or -1 uses all available cores, and -2 all but one.

    Attributes
    ----------
    cv_results_ : list of dict
        For each candidate that was validated, its hyperparameters, `error` and `fold_errors`. It is not saved.
    n_without_target_ : int
        The number of rows that the last `fit` or `partial_fit` excluded for a missing target. It is not saved.

    Examples
    --------
    >>> import polars as pl
    >>> from nearkin import AutoKNNClassifier
    >>> X = pl.DataFrame({"grams": [9, 12, 10, 150, None, 170] * 5, "skin": (["red"] * 3 + ["green"] * 3) * 5})
    >>> model = AutoKNNClassifier().fit(X, (["cherry"] * 3 + ["apple"] * 3) * 5)
    >>> model.predict(pl.DataFrame({"grams": [11, 160], "skin": ["red", "green"]})).tolist()
    ['cherry', 'apple']
    """

    score = BaseAutoKNN.score  # Takes precedence over the mixin's.

    positive: Any = None
    threshold: float | None = None

    @property
    def classes_(self) -> np.ndarray:
        """The classes, sorted."""
        return np.asarray(self._model.target.classes)

    @property
    def threshold_(self) -> float | None:
        """The minimum probability for predicting the positive class, given or tuned. None if the argmax is used."""
        return self._model.target.threshold

    def predict(self, X: Any, *, positive: Any = None, threshold: float | None = None) -> np.ndarray:
        """Predict the class of each query.

        Parameters
        ----------
        X : pandas or polars frame, array, sparse matrix or list of rows
            The queries. Columns are matched by name if both these and the training rows have names, and otherwise by
            position.
        positive : label, optional
            The class that `threshold` applies to. It overrides the model's positive class.
        threshold : float, optional
            The minimum probability for predicting the positive class. It overrides `threshold_`.

        Returns
        -------
        numpy.ndarray of shape (queries,)
            The most probable class, unless there is a threshold.
        """
        target = override_threshold(self._model.target, positive, threshold)
        return self._model.predict_outputs(self._read_checked_queries(X), target.decode_predictions)

    def predict_proba(self, X: Any) -> Floats:
        """Estimate the probability of each class, as its fraction of the neighbors' total weight.

        Parameters
        ----------
        X : pandas or polars frame, array, sparse matrix, list of rows, dict or pandas Series
            The queries. A dict or a Series is one row. Columns are matched by name if both these and the training rows
            have names, and otherwise by position.

        Returns
        -------
        numpy.ndarray of shape (queries, classes)
            The columns are in the order of `classes_`.
        """
        return self._model.predict_outputs(self._read_checked_queries(X))

    def predict_set(self, X: Any, level: float = 0.9) -> list[list[Any]]:
        """Predict a set of classes that contains the true one, by cross-validated conformal prediction.

        Parameters
        ----------
        X : pandas or polars frame, array, sparse matrix, list of rows, dict or pandas Series
            The queries. A dict or a Series is one row. Columns are matched by name if both these and the training rows
            have names, and otherwise by position.
        level : float, default=0.9
            The target coverage, between 0 and 1. A set always contains the predicted class, so a class that is easy
            to predict has a higher coverage.

        Returns
        -------
        list of list
            The classes of each query, the most probable first.
        """
        model, batches = self.model_, self.model_.iter_batches(self._read_checked_queries(X))
        return [
            labels
            for batch in batches
            for labels in predict_label_sets(model, batch, model.predict_outputs(batch), level)
        ]


@generate_init
class AutoKNNRegressor(RegressorMixin, BaseAutoKNN):
    """A k-nearest-neighbors regressor for raw columns, which tunes itself.

    It accepts numbers, categories, dates, free text, embedding columns and missing values without preprocessing, or a
    SciPy sparse matrix. It drops ID, name and constant columns, unless `X` is a numeric array. `fit` tunes every
    hyperparameter that the arguments do not fix.

    After `fit`, `expected_error_` estimates the error on new rows, and `chosen_` and `blend_` have the hyperparameters.

    Parameters
    ----------
    plain : bool, default=False
        Whether to use standard k-NN: the one combination of `k`, `metric`, `scale` and `weights` with the lowest
        validation loss. Otherwise the model is an ensemble of several combinations, with learned metrics.
    k : int or iterable of int, optional
        The number of neighbors, or several candidates. By default, values from 1 to 200, or to 50 if `plain`.
    metric : {"euclidean", "manhattan", "cosine"} or iterable of those, optional
        The distance between scaled rows. By default Manhattan or, beyond 256 columns, the other two. If `plain`, the
        first two.
    scale : {"standard", "minmax", "robust", "quantile", "none"} or iterable of those, optional
        How numeric columns are scaled. By default the scaling is learned, for up to 256 columns; if `plain`, it is
        one of the first three.
    weights : str or iterable of str, optional
        The neighbor weighting: "uniform", "distance", "inverse-square", "triangular", "epanechnikov",
        "gaussian", "exponential", "rank", "samworth", "linear" or "damped-linear". By default five of these or, if
        `plain`, the first two.
    ties : {"fair", "first"}, default="fair"
        With "fair", rows tied for the k-th rank share it. With "first", the earlier rows take it.
    cv : int, float, "loo", splitter or iterable of (train, test), optional
        The validation scheme: a number of folds, a holdout fraction, leave-one-out, or the splits of a scikit-learn
        splitter. By default shuffled folds, or no validation if there is only one candidate.
    time : str or int, optional
        A column of dates or numbers, by name or zero-based index. Validation then predicts rows from earlier rows
        only. By default, a date that affects the target adds a second ensemble, for queries later than all rows.
    shuffle : bool, default=True
        Whether rows are shuffled before they are split into folds. Ignored if `cv` is a splitter.
    random_state : int, numpy.random.RandomState or None, default=0
        The seed for shuffling and for metric learning.
    scoring : {"rmse", "mae"}, optional
        The tuning objective, by default RMSE. scikit-learn's "neg_root_mean_squared_error",
        "neg_mean_squared_error" and "neg_mean_absolute_error" work too.
    class_weight : None
        For classifiers only. Any other value is an error.
    time_limit : float, optional
        The number of seconds after which tuning stops early. The model then depends on the speed of the machine.
    progress : bool, default=True
        Whether long operations show a progress bar, if stderr is a terminal.
    ignore : str, int or iterable of those, optional
        Columns to drop, by name or zero-based index.
    use : str, int or iterable of those, optional
        Columns to keep even if they look like IDs or names.
    categorical : str, int or iterable of those, optional
        Columns to treat as categorical even if they are numeric.
    text : str, int or iterable of those, optional
        Columns to treat as free text, compared by words and spelling, even if they look like names or categories.
    place : pair of str or int, or list of pairs, optional
        A latitude column and a longitude column, in degrees, to encode as one point on the globe.
    engine : {"auto", "tree", "scan", "gpu"}, default="auto"
        The search engine, as in `Index`. It affects the speed, never the results.
    n_jobs : int, optional
        The number of threads. None or -1 uses all available cores, and -2 all but one.

    Attributes
    ----------
    cv_results_ : list of dict
        For each candidate that was validated, its hyperparameters, `error` and `fold_errors`. It is not saved.
    n_without_target_ : int
        The number of rows that the last `fit` or `partial_fit` excluded for a missing target. It is not saved.

    Examples
    --------
    >>> from nearkin import AutoKNNRegressor
    >>> X, y = [[x] for x in range(100)], [2 * x for x in range(100)]
    >>> AutoKNNRegressor().fit(X, y).predict([[40.5]]).round().tolist()
    [81.0]
    >>> AutoKNNRegressor(plain=True, k=[2, 30]).fit(X, y).chosen_["k"]
    2
    """

    score = BaseAutoKNN.score

    def predict_interval(self, X: Any, level: float = 0.9) -> Floats:
        """Predict an interval that contains the true target, by cross-validated conformal prediction.

        Parameters
        ----------
        X : pandas or polars frame, array, sparse matrix, list of rows, dict or pandas Series
            The queries. A dict or a Series is one row. Columns are matched by name if both these and the training rows
            have names, and otherwise by position.
        level : float, default=0.9
            The target coverage, between 0 and 1: the fraction of new rows whose target is in their interval.

        Returns
        -------
        numpy.ndarray of shape (queries, 2)
            The lower and upper bounds. They are infinite if the calibration set is too small for `level`, and
            non-negative if all training targets are.
        """
        return predict_intervals(self.model_, self._read_checked_queries(X), level)[1]


def load(
    path: str | PathLike[str], *, engine: EngineName = "auto", n_jobs: int | None = None
) -> AutoKNNClassifier | AutoKNNRegressor:
    """Load a model that `save` or `nearkin fit` wrote.

    Parameters
    ----------
    path : str or path-like
        The model file.
    engine : {"auto", "tree", "scan", "gpu"}, default="auto"
        The search engine, as in `Index`. It affects the speed, never the results.
    n_jobs : int, optional
        The number of threads. None or -1 uses all available cores, and -2 all but one.

    Returns
    -------
    AutoKNNClassifier or AutoKNNRegressor
        A fitted estimator. If the model is one predictor without a learned metric, the arguments are set to match it.

    Raises
    ------
    ValueError
        If the file is corrupt, or is not a model.

    Examples
    --------
    >>> from nearkin import AutoKNNRegressor, load
    >>> AutoKNNRegressor(plain=True, k=1).fit([[0], [1], [5], [6]], [10, 10, 50, 50]).save("model.nearkin")
    >>> load("model.nearkin").predict([[7]]).tolist()
    [50.0]
    """
    model = read_model(Path(path), n_jobs)
    estimator_class = AutoKNNRegressor if model.target.classes is None else AutoKNNClassifier
    estimator = estimator_class(engine=engine, n_jobs=n_jobs)
    candidate, weight = model.weighted_candidates[0]
    params = candidate.to_dict()
    if weight == 1 and params.pop("learned") == "none" and "cycles" not in params and len(model.scenarios) == 1:
        estimator.set_params(plain=True, **params)
    if model.target.positive is not None and model.target.output_count == 2:
        estimator.set_params(positive=model.target.positive, threshold=model.target.threshold)
    estimator.model_ = model.build_indexes(LAZY_ENGINE if engine == "auto" else engine)
    return estimator
