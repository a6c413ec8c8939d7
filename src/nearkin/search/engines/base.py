"""The interface that every engine implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np

from nearkin.search.results import UNBOUNDED, Floats, Ints, KnnResult, Matrix
from nearkin.search.topk import copy_without_self


class Engine(ABC):
    """An exact search over rows that it owns. Rows and queries are in the metric's coordinates."""

    name: str

    def prepare_for_queries(self, query_count: int, k: int, thread_count: int) -> None:  # noqa: B027
        """Prepare for `query_count` more queries. Most engines need no preparation after they are built."""

    @abstractmethod
    def search(self, queries: Matrix, bounds: Floats, result: KnnResult, thread_count: int) -> None:
        """Fill `result`. A row whose reduced distance is above its query's entry in `bounds` may be omitted."""

    @abstractmethod
    def iter_rows(self, batch_size: int) -> Iterator[tuple[Ints, Matrix]]:
        """Yield every row once, in batches of about `batch_size`: the row indices, and the rows in query format."""

    def search_all_pairs(self, k: int, thread_count: int) -> KnnResult | None:
        """Return each row's `k` nearest rows, itself included, or None unless scoring each pair once is faster."""
        return None

    def search_indexed_rows(self, result: KnnResult, batch_size: int, thread_count: int) -> None:
        """Fill `result` with each row's nearest other rows, in batches of about `batch_size`."""
        k = result.rows.shape[1] + 1
        if (with_self := self.search_all_pairs(k, thread_count)) is not None:
            copy_without_self(with_self, np.arange(len(result.rows)), result, thread_count)
            return
        with_self = KnnResult.empty(0, k)
        for indices, queries in self.iter_rows(batch_size):
            if len(with_self.rows) < len(indices):
                with_self = KnnResult.empty(len(indices), k)
            self.search(
                queries, np.full(len(indices), UNBOUNDED), with_self.slice_queries(0, len(indices)), thread_count
            )
            copy_without_self(with_self, indices, result, thread_count)
