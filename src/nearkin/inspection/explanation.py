"""The public `Explanation` of a prediction, and `explain_queries`, which creates them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from nearkin.inspection.attribution import Attribution, AttributionBatch, attribute_queries
from nearkin.inspection.column_profile import (
    build_result_frame,
    build_row_metadata_columns,
    decode_rows,
    get_column_profile,
    rank_columns_by_weight,
)
from nearkin.model.ensemble import Model
from nearkin.model.member import check_positive_int
from nearkin.preprocessing.dataframes import to_pandas
from nearkin.preprocessing.dataset import Dataset


class Explanation(Attribution):
    """The training rows that produce one query's prediction, and their weights.

    An Auto estimator's `explain` returns these. Print one, display it in a notebook, or read its properties.

    Examples
    --------
    >>> from nearkin import AutoKNNRegressor
    >>> model = AutoKNNRegressor(plain=True, k=2, weights="uniform").fit([[0], [1], [5], [6]], [10, 20, 50, 60])
    >>> (explanation,) = model.explain([[0.4]])
    >>> explanation.prediction, explanation.rows.tolist(), explanation.weights.tolist(), explanation.targets.tolist()
    (15.0, [0, 1], [0.5, 0.5], [10.0, 20.0])
    """

    def __init__(self, batch: AttributionBatch, query_index: int, as_pandas: bool) -> None:
        super().__init__(batch, query_index)
        self._as_pandas = as_pandas

    def frame(self, top: int | None = None) -> Any:
        """Return the rows that contribute to the prediction, in their original values, by descending weight.

        Parameters
        ----------
        top : int, optional
            The maximum number of neighbors to return. By default, every row with a nonzero weight.

        Returns
        -------
        pandas.DataFrame or polars.DataFrame
            `row`, `line` and `id` if known, `weight`, `target`, the columns that are `like` and `unlike` the query, and
            then the row's values. The frame has the type of the queries. If those were not a frame, it is a pandas
            frame only if `fit` was given one.
        """
        frame = build_neighbor_frame([self], top and check_positive_int("top", top)).drop("query")
        return to_pandas(frame) if self._as_pandas else frame

    def __repr__(self) -> str:
        from nearkin.inspection.explanation_view import render_text

        return render_text(self)

    def _repr_html_(self) -> str:
        return Explanations([self])._repr_html_()


class Explanations(list[Explanation]):
    """A list that a notebook displays as tables."""

    def _repr_html_(self) -> str:
        from nearkin.inspection.explanation_view import render_html_fragment

        return render_html_fragment(self)


def explain_queries(model: Model, queries: Dataset, as_pandas: bool = False) -> list[Explanation]:
    """Return an explanation for each of `queries`. With `as_pandas`, their `frame` returns a pandas frame."""
    by_index: dict[int, Explanation] = {}
    for scenario_index, query_indices in model.group_by_scenario(queries):
        batch = attribute_queries(model, scenario_index, queries.take(query_indices))
        by_index |= {
            index: Explanation(batch, offset, as_pandas) for offset, index in enumerate(query_indices.tolist())
        }
    return Explanations(by_index[index] for index in range(len(queries)))


def build_neighbor_frame(explanations: Sequence[Explanation], top: int | None) -> pl.DataFrame:
    """Build a frame of each query's `top` neighbors, or all its weighted rows if None. `query` is zero-based."""
    model, by_query = explanations[0].model, [explanation.weighted_rows for explanation in explanations]
    counts = [len(rows.row_indices) if top is None else min(top, rows.neighbor_count) for rows in by_query]
    row_indices = np.concatenate([rows.row_indices[:count] for rows, count in zip(by_query, counts, strict=True)])
    weights = np.concatenate([rows.weights[:count] for rows, count in zip(by_query, counts, strict=True)])
    row_values, column_order = model.dataset.values[row_indices], rank_columns_by_weight(model)
    query_values = np.repeat([explanation.query.values[0] for explanation in explanations], counts, axis=0)
    is_dissimilar = get_column_profile(model).is_dissimilar(row_values, query_values, column_order)
    column_names = np.array(model.dataset.names, object)[column_order]
    result_columns = {
        "query": np.repeat(np.arange(len(counts)), counts),
        **build_row_metadata_columns(model.row_metadata, row_indices),
        "weight": weights,
        "target": model.target.decode_labels(model.target.values[row_indices]).tolist(),
        "like": pl.Series([column_names[~mask].tolist() for mask in is_dissimilar], dtype=pl.List(pl.String)),
        "unlike": pl.Series([column_names[mask].tolist() for mask in is_dissimilar], dtype=pl.List(pl.String)),
    }
    return build_result_frame(result_columns, decode_rows(model, row_values))
