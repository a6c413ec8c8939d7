"""The Auto estimators over Dask collections, which tune on a sample and search all rows; and `load`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, Self

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
from dask.delayed import Delayed, delayed
from sklearn.base import ClassifierMixin, RegressorMixin, is_classifier
from sklearn.utils.validation import check_is_fitted

from nearkin.dask import partitions
from nearkin.dask.partitions import Chunk, compute_in_groups, concatenate_blocks, make_batches, split_chunks, to_task
from nearkin.dask.serialization import read_directory, write_directory
from nearkin.dask.source import (
    ModelSkeleton,
    ShardNeighbors,
    SubsetFetcher,
    build_model_shards,
    build_skeleton,
    merge_summaries,
    search_model_shards,
    summarize_data,
)
from nearkin.estimators import _auto as auto
from nearkin.estimators._auto_base import AutoEstimator
from nearkin.estimators._base import generate_init
from nearkin.estimators._validation import score_predictions
from nearkin.inspection.explanation import Explanation, Explanations, explain_queries
from nearkin.model.ensemble import Model
from nearkin.model.member import EnsembleMember, check_positive_int
from nearkin.model.scenarios import assign_scenarios
from nearkin.model_selection.split import CrossValidationConfig, TooFewRowsError
from nearkin.neighbors.aggregation import aggregate_mixture
from nearkin.preprocessing.dataframes import (
    are_records,
    is_record,
    materialize_table,
    read_query_dataset,
    should_return_pandas,
)
from nearkin.preprocessing.queries import warn_unseen_categories
from nearkin.search.factory import EngineName


class _EncodedBatch(NamedTuple):
    """A batch of queries, each assigned to a scenario and encoded by its members."""

    scenario_indices: np.ndarray
    points: list[Any]  # Per entry of `all_members`, the encoded queries of its scenario.


@generate_init
class BaseShardedKNN(AutoEstimator):
    """The implementation that the Dask classifier and regressor share."""

    sample_rows: int = 50_000

    def _make_local_estimator(self) -> Any:
        """Return an unfitted local estimator with the same parameters."""
        estimator_class = auto.AutoKNNClassifier if is_classifier(self) else auto.AutoKNNRegressor
        return estimator_class(**{name: getattr(self, name) for name in estimator_class().get_params(deep=False)})

    def fit(self, X: da.Array | dd.DataFrame, y: Any, sample_weight: Any = None) -> Self:
        """Tune the model on a sample, and index every partition.

        Parameters
        ----------
        X : Dask array or data frame
            The training rows. They are read up to four times, five with weights, and again if a worker is lost.
        y : Dask array or series, array-like, or str
            The target of each row, paired by position; or the name of the column of `X` that holds it. Rows whose
            target is missing are excluded.
        sample_weight : Dask array or series, array-like, or str, optional
            The weight of each row, as a neighbor and in the error, given as `y` is. A row of weight 0 is excluded.

        Returns
        -------
        self
        """
        chunks = partitions.align_partitions(X, y, sample_weight)
        input_row_count = sum(chunk.size for chunk in chunks)
        row_count = input_row_count if sample_weight is None else partitions.count_weighted_rows(chunks)
        fraction = check_positive_int("sample_rows", self.sample_rows) / row_count
        X_sample, y_sample, weights = partitions.sample_partitions(chunks, fraction)
        if not CrossValidationConfig(self.cv).can_split_subsets and len(y_sample) < input_row_count:
            raise ValueError(
                f"cv lists rows by index, but tuning uses a sample of {len(y_sample):,} rows. Give a number of folds, "
                "or raise sample_rows to the number of rows and give no sample_weight of 0."
            )
        partitions.reject_stringified_vectors(X_sample, self._get_column_overrides())
        local_estimator = self._make_local_estimator()
        if isinstance(self.class_weight, Mapping):  # The sample may lack a rare class.
            labels = pd.Series(y_sample).dropna().unique()
            local_estimator.class_weight = {label: self.class_weight.get(label, 1) for label in labels}
        try:
            sample_model: Model = local_estimator.fit(X_sample, y_sample, weights).model_
        except TooFewRowsError as error:
            hint = f"The sample has {len(y_sample)} of {row_count:,} rows (see sample_rows)."
            raise ValueError(f"{error} {hint}") from None

        empty_target = sample_model.target.take(np.arange(0))
        parse = delayed(partial(partitions.parse_partition, self._make_local_estimator(), empty_target))
        reference = to_task(sample_model.dataset.take(np.arange(0)))
        summaries = dask.compute(*(delayed(summarize_data)(parse(reference, chunk.data)) for chunk in chunks))
        skeleton = build_skeleton(sample_model, merge_summaries(summaries), self.class_weight, self.engine)
        reference = to_task(skeleton.model.dataset)  # This has the categories of all partitions.
        parsed = [parse(reference, chunk.data) for chunk, summary in zip(chunks, summaries, strict=True) if summary]
        shards = build_model_shards(skeleton, parsed)
        return self._set_fitted_state(local_estimator, skeleton, shards, isinstance(X, dd.DataFrame))

    def _set_fitted_state(
        self, local_estimator: Any, skeleton: ModelSkeleton, shards: Sequence[Delayed], fitted_on_pandas: bool
    ) -> Self:
        self.sample_model_, self.n_samples_fit_ = local_estimator, skeleton.row_count
        self._skeleton, self._shards, self._fitted_on_pandas = skeleton, shards, fitted_on_pandas
        self._subset_fetcher: SubsetFetcher | None = None
        return self

    def predict(self, X: Any) -> np.ndarray | da.Array:
        """Predict the target of each query.

        Parameters
        ----------
        X : Dask array or data frame, or rows in memory
            The queries, with the columns of the training rows. A dict or a pandas Series is one row.

        Returns
        -------
        numpy.ndarray or dask.array.Array of shape (queries,)
            It is a lazy Dask array if `X` is a Dask collection.
        """
        return self._predict_outputs(X, self._model.target.decode_predictions)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute the accuracy or, for a regressor, R squared. The predictions and targets are gathered on the client.

        Parameters
        ----------
        X : Dask array or data frame, or rows in memory
            The queries, with the columns of the training rows. A dict or a pandas Series is one row.
        y : Dask array or series, array-like, or str
            The target of each row, paired by position; or the name of the column of `X` that holds it. Rows whose
            target is missing are excluded.
        sample_weight : Dask array or series, array-like, or str, optional
            The weight of each query, given as `y` is.

        Returns
        -------
        float
        """
        target = self._model.target
        if dask.is_dask_collection(X):
            chunks = partitions.align_partitions(X, y, sample_weight)
            batches = split_chunks([Chunk(chunk.data.X, chunk.size) for chunk in chunks], self._values_per_query)
            predictions = [*self._predict_batches(batches, target.decode_predictions)]
            y_pred, y, sample_weight = partitions.gather_scoring_inputs(chunks, predictions)
        else:
            y = _get_column(X, y) if np.isscalar(y) else y
            sample_weight = _get_column(X, sample_weight) if isinstance(sample_weight, str) else sample_weight
            y_pred, (y, sample_weight) = self.predict(X), dask.compute(y, sample_weight, traverse=False)
            y = partitions.restore_labels(y, target.classes)
        return score_predictions(self, y_pred, y, sample_weight, target)

    def explain(self, X: Any) -> list[Explanation]:
        """Find the training rows behind each prediction, with weights that reproduce it.

        The queries and those rows are gathered on the client.

        Parameters
        ----------
        X : Dask array or data frame, or rows in memory
            The queries, with the columns of the training rows. A dict or a pandas Series is one row.

        Returns
        -------
        list of Explanation
            One for each query. Print it, or read its attributes.
        """
        X = X.compute() if dask.is_dask_collection(X) else X
        warn_unseen_categories(self._model.dataset, queries := read_query_dataset(X, self._model.dataset), set())
        if not len(queries):
            return Explanations()
        searches = self._search_batches(self._make_batches(X))
        keys_by_batch = compute_in_groups(delayed(_get_group_keys)(*neighbors) for _, _, neighbors in searches)
        self._subset_fetcher = self._subset_fetcher or SubsetFetcher(self._skeleton, self._shards)
        subset = self._subset_fetcher.fetch_subset([*map(np.concatenate, zip(*keys_by_batch, strict=True))])
        return explain_queries(
            subset, read_query_dataset(X, subset.dataset), should_return_pandas(X, self._fitted_on_pandas)
        )

    def save(self, folder: str | PathLike[str]) -> None:
        """Write the model to a directory, for `nearkin.dask.load`. It holds every training row, with its ID.

        Parameters
        ----------
        folder : str or path-like
            The output directory. Each worker writes its own shards, so all must be able to access this path. If saving
            fails, an existing model is left unchanged.
        """
        check_is_fitted(self)
        write_directory(self.sample_model_.model_, self._skeleton, self._shards, Path(folder).absolute())

    @property
    def _model(self) -> Model:
        check_is_fitted(self)
        return self._skeleton.model

    def _predict_outputs(self, X: Any, decode: Callable[[np.ndarray], np.ndarray]) -> Any:
        """Return `decode` of the model's outputs for `X`, lazily if `X` is a Dask collection."""
        batches, empty = self._make_batches(X), decode(np.zeros((0, self._model.target.output_count)))
        outputs = self._predict_batches(batches, decode)
        if dask.is_dask_collection(X):
            return concatenate_blocks([*outputs], [batch.size for batch in batches], empty.shape[1:], empty.dtype)
        return np.concatenate([empty, *compute_in_groups(outputs)])

    def _predict_batches(self, batches: list[Chunk], decode: Callable[[np.ndarray], np.ndarray]) -> Iterator[Delayed]:
        for skeleton, encoded, neighbors in self._search_batches(batches):
            yield delayed(decode)(delayed(_aggregate_neighbors)(skeleton, encoded, *neighbors))

    @property
    def _values_per_query(self) -> int:
        """The approximate number of values in memory for one query, its outputs and its neighbors."""
        model = self._model
        max_k = max(member.k for member in model.all_members)
        return len(model.dataset.schema) + model.target.output_count + 16 * max_k

    def _make_batches(self, X: Any) -> list[Chunk]:
        values_per_query, X = self._values_per_query, [X] if is_record(X) else X
        is_sliceable = dask.is_dask_collection(X) or hasattr(X, "shape") or are_records(X)
        return make_batches(X if is_sliceable else np.array(materialize_table(X)[0], object), values_per_query)

    def _search_batches(self, batches: list[Chunk]) -> Iterator[tuple[Delayed, Delayed, list[Delayed]]]:
        """Yield, for each of `batches`, the skeleton, its `_EncodedBatch`, and each member's `ShardNeighbors`."""
        skeleton = to_task(self._skeleton)
        for batch_index, batch in enumerate(batches):
            encoded = delayed(_encode_batch)(skeleton, batch.data)
            search = partial(search_model_shards, self._shards, max_query_count=batch.size, batch_index=batch_index)
            members = enumerate(self._model.all_members)
            yield skeleton, encoded, [search(index, encoded.points[index], k=member.k) for index, member in members]


def _get_column(X: Any, name: Any) -> Any:
    if name not in (X if is_record(X) else getattr(X, "columns", ())):
        raise ValueError(f"X has no column {name!r}.")
    return [X[name]] if is_record(X) else X[name]


def _list_member_masks(model: Model, scenario_indices: np.ndarray) -> list[tuple[EnsembleMember, np.ndarray]]:
    """Return each of `model.all_members`, with a mask of the queries that `scenario_indices` assigns to it."""
    return [
        (member, scenario_indices == index)
        for index, scenario in enumerate(model.scenarios)
        for member in scenario.members
    ]


def _encode_batch(skeleton: ModelSkeleton, X: Any) -> _EncodedBatch:
    model = skeleton.model
    queries = read_query_dataset(X, model.dataset)
    scenario_indices = assign_scenarios(model.scenarios, queries)
    points = [member.encode_queries(queries.take(mask)) for member, mask in _list_member_masks(model, scenario_indices)]
    return _EncodedBatch(scenario_indices, points)


def _get_group_keys(*neighbors_by_member: ShardNeighbors) -> list[np.ndarray]:
    return [np.unique(neighbors.group_keys) for neighbors in neighbors_by_member]


def _aggregate_neighbors(skeleton: ModelSkeleton, batch: _EncodedBatch, *neighbors: ShardNeighbors) -> np.ndarray:
    """Return the model's outputs for `batch`, from the `neighbors` of each of its members."""
    model = skeleton.model
    outputs = model.sum_member_outputs([np.zeros((len(batch.scenario_indices), model.target.output_count))])
    for index, (member, mask) in enumerate(_list_member_masks(model, batch.scenario_indices)):
        neighborhoods, sums = neighbors[index].to_neighborhoods(batch.points[index], member, skeleton.axes[index])
        outputs[mask] += aggregate_mixture(neighborhoods, member.ensemble_weights, sums)
    return outputs


@generate_init
class AutoKNNClassifier(ClassifierMixin, BaseShardedKNN):
    """`nearkin.AutoKNNClassifier` for rows that are distributed over a Dask cluster.

    It is tuned on a sample, as the local estimator would be. Then each partition is indexed on its worker, and all
    rows can be neighbors. It uses the current Dask client or, without one, local threads.

    Parameters
    ----------
    sample_rows : int, default=50000
        The approximate size of the random sample for tuning. It must fit in the memory of the client.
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
        The number of threads for tuning, by default all available cores. A task on a worker uses one.

    Attributes
    ----------
    sample_model_ : nearkin.AutoKNNClassifier
        The local estimator that was fitted on the sample. It has the selected hyperparameters.
    n_samples_fit_ : int
        The number of training rows, in all partitions, that have a target and a weight above 0.

    Examples
    --------
    >>> import dask.array as da
    >>> from nearkin.dask import AutoKNNClassifier
    >>> X = da.arange(100, chunks=50).reshape(-1, 1)
    >>> AutoKNNClassifier(plain=True, k=3).fit(X, X[:, 0] >= 50).predict([[10], [90]]).tolist()
    [False, True]
    """

    score = BaseShardedKNN.score

    positive: Any = None
    threshold: float | None = None

    @property
    def classes_(self) -> np.ndarray:
        """The classes of all partitions, sorted."""
        return np.asarray(self._model.target.classes)

    def predict_proba(self, X: Any) -> np.ndarray | da.Array:
        """Estimate the probability of each class, as its fraction of the neighbors' total weight.

        Parameters
        ----------
        X : Dask array or data frame, or rows in memory
            The queries, with the columns of the training rows. A dict or a pandas Series is one row.

        Returns
        -------
        numpy.ndarray or dask.array.Array of shape (queries, classes)
            The columns are in the order of `classes_`. It is a lazy Dask array if `X` is a Dask collection.
        """
        return self._predict_outputs(X, np.asarray)


@generate_init
class AutoKNNRegressor(RegressorMixin, BaseShardedKNN):
    """`nearkin.AutoKNNRegressor` for rows that are distributed over a Dask cluster.

    It is tuned on a sample, as the local estimator would be. Then each partition is indexed on its worker, and all
    rows can be neighbors. It uses the current Dask client or, without one, local threads.

    Parameters
    ----------
    sample_rows : int, default=50000
        The approximate size of the random sample for tuning. It must fit in the memory of the client.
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
        The number of threads for tuning, by default all available cores. A task on a worker uses one.

    Attributes
    ----------
    sample_model_ : nearkin.AutoKNNRegressor
        The local estimator that was fitted on the sample. It has the selected hyperparameters.
    n_samples_fit_ : int
        The number of training rows, in all partitions, that have a target and a weight above 0.

    Examples
    --------
    >>> import dask.array as da
    >>> from nearkin.dask import AutoKNNRegressor
    >>> X = da.arange(100, chunks=50).reshape(-1, 1)
    >>> AutoKNNRegressor(plain=True, k=2, weights="uniform").fit(X, 2 * X[:, 0]).predict([[49.5]]).tolist()
    [99.0]
    """

    score = BaseShardedKNN.score


def load(folder: str | PathLike[str], *, engine: EngineName = "auto") -> AutoKNNClassifier | AutoKNNRegressor:
    """Load a model that a Dask estimator saved. Each shard is read and indexed by a worker.

    Parameters
    ----------
    folder : str or path-like
        The model's directory. All workers must be able to access this path, and read it again if a worker is lost.
    engine : {"auto", "tree", "scan", "gpu"}, default="auto"
        The search engine, as in `Index`. It affects the speed, never the results.

    Returns
    -------
    AutoKNNClassifier or AutoKNNRegressor
        A fitted estimator, whose arguments are set as by `nearkin.load`.

    Raises
    ------
    ValueError
        If the directory is corrupt, or is not a model.

    Examples
    --------
    >>> import dask.array as da
    >>> import nearkin.dask
    >>> X = da.arange(100, chunks=50).reshape(-1, 1)
    >>> nearkin.dask.AutoKNNClassifier(plain=True, k=3).fit(X, X[:, 0] >= 50).save("model")
    >>> nearkin.dask.load("model").predict([[10], [90]]).tolist()
    [False, True]
    """
    local_estimator, skeleton, shards = read_directory(Path(folder).absolute(), engine)
    estimator_class = AutoKNNClassifier if is_classifier(local_estimator) else AutoKNNRegressor
    estimator = estimator_class(**local_estimator.get_params())
    return estimator._set_fitted_state(local_estimator, skeleton, shards, fitted_on_pandas=False)
