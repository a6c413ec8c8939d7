"""Zero vectors under directional metrics: all-zero rows for cosine, and constant rows for correlation.

A zero vector is at distance 1 from every row.
"""

from collections.abc import Iterator

import numpy as np

from nearkin.search.engines.base import Engine
from nearkin.search.metrics import L2Normalizer
from nearkin.search.results import NO_ROW, Floats, Ints, KnnResult, Matrix
from nearkin.search.topk import merge_knn_results


class ZeroVectorEngine(Engine):
    """Wraps `engine`, which indexes the nonzero rows (None if there are none), to handle zero rows and queries."""

    def __init__(self, engine: Engine | None, is_zero: Matrix, zero_query: Matrix) -> None:
        self.engine, self.name, self.zero_query = engine, engine.name if engine else "none", zero_query
        self.zero_indices = np.flatnonzero(is_zero)
        # Maps the inner engine's indices to this one's, and NO_ROW to itself. None is the identity.
        self.nonzero_indices = np.append(np.flatnonzero(~is_zero), NO_ROW) if len(self.zero_indices) else None

    def prepare_for_queries(self, query_count: int, k: int, thread_count: int) -> None:
        if self.engine:
            self.engine.prepare_for_queries(query_count, k, thread_count)

    def search(self, queries: Matrix, bounds: Floats, result: KnnResult, thread_count: int) -> None:
        is_zero = L2Normalizer(centered=False).find_zero_vectors(queries, thread_count)
        if self.engine:
            self.engine.search(queries, np.where(is_zero, 0.0, bounds), result, thread_count)
        else:
            result.distances[:], result.rows[:] = np.inf, NO_ROW
        self._merge_zero_vectors(result, is_zero)

    def _merge_zero_vectors(self, result: KnnResult, zero_queries: Matrix) -> None:
        """Extend the inner engine's `result` to all rows. `zero_queries` is a mask or an array of indices."""
        query_count, k = result.rows.shape
        if self.nonzero_indices is not None:
            result.rows[:] = self.nonzero_indices[result.rows]
            rows = np.tile(self.zero_indices[:k], (query_count, 1))
            merge_knn_results(result, KnnResult(np.ones(rows.shape), rows))
        result.distances[zero_queries], result.rows[zero_queries] = 1.0, np.arange(k)

    def search_all_pairs(self, k: int, thread_count: int) -> KnnResult | None:
        if self.engine is None or self.nonzero_indices is None:
            return self.engine.search_all_pairs(k, thread_count) if self.engine else None
        indices = self.nonzero_indices[:-1]
        if k > len(indices) or (inner_result := self.engine.search_all_pairs(k, thread_count)) is None:
            return None
        result = KnnResult.create_unfilled(len(indices) + len(self.zero_indices), k)
        result.distances[indices], result.rows[indices] = inner_result
        self._merge_zero_vectors(result, self.zero_indices)
        return result

    def search_indexed_rows(self, result: KnnResult, batch_size: int, thread_count: int) -> None:
        if self.engine and self.nonzero_indices is None:
            self.engine.search_indexed_rows(result, batch_size, thread_count)
        else:
            super().search_indexed_rows(result, batch_size, thread_count)

    def iter_rows(self, batch_size: int) -> Iterator[tuple[Ints, Matrix]]:
        for indices, rows in self.engine.iter_rows(batch_size) if self.engine else ():
            yield indices if self.nonzero_indices is None else self.nonzero_indices[indices], rows
        for start in range(0, len(self.zero_indices), batch_size):
            indices = self.zero_indices[start : start + batch_size]
            yield indices, self.zero_query[np.zeros_like(indices)]
