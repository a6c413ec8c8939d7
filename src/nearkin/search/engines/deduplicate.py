"""Groups duplicate rows and searches each group once, so that any number of duplicates costs linear time."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nearkin.runtime.jit import kernel, signed, unsigned
from nearkin.runtime.parallel import run_blocks, run_row_blocks
from nearkin.search.engines.base import Engine
from nearkin.search.results import NO_ROW, Floats, Ints, KnnResult, Matrix, concatenate_ranges
from nearkin.search.validation import get_storage_dtype, is_sparse
from nearkin.simd.vector import prefetch

# Grouping costs a pass over the rows, which is worthwhile above this mean number of duplicates per row.
MIN_MEAN_DUPLICATES = 1.5

# Below this row count, even quadratic time is negligible.
MIN_DEDUPLICATION_ROWS = 512

# Odd multipliers for the hash's bit mixing.
_MULTIPLIER_1, _MULTIPLIER_2 = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xD6E8FEB86659FD93)


class DuplicateGroups(NamedTuple):
    """Groups of identical rows, in order of first occurrence. Group g is `members[starts[g]:starts[g + 1]]`, sorted."""

    group_ids: Ints
    starts: Ints
    members: Ints

    @property
    def has_duplicates(self) -> bool:
        return len(self.starts) <= len(self.group_ids)

    @property
    def representative_indices(self) -> Ints:
        """The first row of each group."""
        return self.members[self.starts[:-1]]

    @property
    def sizes(self) -> Ints:
        return np.diff(self.starts)


def group_duplicate_rows(rows: Matrix, thread_count: int = 1) -> DuplicateGroups:
    """Group identical `rows` by a 64-bit hash. The groups are verified, and a collision causes a rehash."""
    if is_sparse(rows):
        return _group_sparse_rows(rows)
    rows, row_count = np.require(rows, get_storage_dtype(rows), ["C", "A"]), len(rows)
    hashes, seed = np.empty(row_count, np.uint64), np.uint64(0)

    def process_block(start: int, stop: int) -> None:
        _compute_hashes(rows[start:stop], seed, hashes[start:stop])

    while True:
        seed += np.uint64(1)
        run_row_blocks(process_block, rows.shape, thread_count)
        group_ids, members = np.empty(row_count, np.int64), np.empty(row_count, np.int64)
        starts = np.zeros(row_count + 2, np.int64)
        table = np.zeros(1 << (row_count + row_count // 2).bit_length(), np.int32)
        group_count = _group_hashes(hashes, table, DuplicateGroups(group_ids, starts, members))
        groups = DuplicateGroups(group_ids, starts[: group_count + 1].copy(), members)
        if group_count == row_count or not _has_collision(rows, groups, thread_count):
            return groups


def hash_rows(rows: Floats) -> Matrix:
    """Return a 31-bit hash of each of `rows`, as int32. Saved models contain these, so they must never change."""
    hashes = np.empty(len(rows), np.uint64)
    _compute_hashes(np.require(rows, np.float64, ["C", "A", "W"]), np.uint64(1), hashes)
    return (hashes >> np.uint64(33)).astype(np.int32)


def create_singleton_groups(row_count: int) -> DuplicateGroups:
    """Return `row_count` groups of one row each."""
    indices = np.arange(row_count + 1)
    return DuplicateGroups(indices[:-1], indices, indices[:-1])


def _group_sparse_rows(rows: Matrix) -> DuplicateGroups:
    groups = group_duplicate_rows(_fingerprint_sparse_rows(rows))
    return (
        create_singleton_groups(rows.shape[0])
        if (rows[groups.representative_indices[groups.group_ids]] != rows).nnz
        else groups
    )


def _fingerprint_sparse_rows(rows: Matrix) -> Floats:
    row_indices = np.repeat(np.arange(rows.shape[0]), np.diff(rows.indptr))
    return np.column_stack(
        [np.bincount(row_indices, rows.data * basis(rows.indices + 1.0), rows.shape[0]) for basis in (np.sin, np.cos)]
    )


@kernel
def _compute_hashes(rows: Matrix, seed: np.uint64, hashes: Matrix) -> None:
    for row in range(len(rows)):
        row_hash, key = unsigned(0), seed * _MULTIPLIER_1
        for value in rows[row]:
            key += _MULTIPLIER_2
            bits = np.float64(value + 0.0).view(np.uint64)  # Adding 0.0 turns -0.0 into 0.0.
            bits = ((bits ^ bits >> unsigned(32)) + key) * _MULTIPLIER_1
            bits = (bits ^ bits >> unsigned(29)) * _MULTIPLIER_2
            row_hash += bits ^ bits >> unsigned(32)
        hashes[row] = row_hash


@kernel
def _group_hashes(hashes: Matrix, table: Matrix, groups: DuplicateGroups) -> int:
    """Fill `groups` by linear probing in `table` (1-based group IDs) and a counting sort. Return the group count."""
    group_ids, starts, members = groups
    group_count, slot_mask = 0, unsigned(len(table) - 1)
    for row in range(len(hashes)):
        prefetch(table, signed(hashes[row + 8 if row + 8 < len(hashes) else row] & slot_mask))
        row_hash = hashes[row]
        slot = row_hash & slot_mask
        while table[slot] and hashes[unsigned(table[slot] - 1)] != row_hash:
            slot = (slot + unsigned(1)) & slot_mask
        if not table[slot]:
            hashes[group_count] = row_hash  # The prefix that has been read is reused for the groups' hashes.
            group_count += 1
            table[slot] = group_count
        group_ids[row] = table[slot] - 1
        starts[unsigned(table[slot] + 1)] += 1
    for group in range(group_count):
        starts[group + 2] += starts[group + 1]
    for row in range(len(hashes)):
        end = unsigned(group_ids[row] + 1)
        members[unsigned(starts[end])] = row
        starts[end] += 1
    return group_count


def _has_collision(rows: Matrix, groups: DuplicateGroups, thread_count: int) -> bool:
    representatives, collisions = groups.representative_indices, []

    def process_block(start: int, stop: int) -> None:
        expected = rows.take(representatives.take(groups.group_ids[start:stop]), axis=0)
        mismatches = expected != rows[start:stop]
        # NaN is not a mismatch, or rehashing would never terminate.
        collisions.append(mismatches.any() and mismatches[expected == expected].any())

    run_row_blocks(process_block, rows.shape, thread_count)
    return any(collisions)


def has_many_duplicates(rows: Matrix) -> bool:
    """Estimate whether `rows` exceed MIN_MEAN_DUPLICATES, from a sample that would then have dozens of equal pairs."""
    row_count = rows.shape[0]
    if row_count < MIN_DEDUPLICATION_ROWS:
        return False
    rng = np.random.default_rng(0)
    sample = rows[rng.choice(row_count, 5 * math.isqrt(row_count), replace=False, shuffle=False)]
    # NaN is replaced with an arbitrary constant, so that it compares equal.
    sample = _fingerprint_sparse_rows(sample) if is_sparse(sample) else np.where(sample == sample, sample, np.pi)
    keys = np.sort(np.einsum("ij,j->i", sample, rng.random(sample.shape[1])))
    sizes = np.diff(np.flatnonzero(np.diff(keys, prepend=-np.inf, append=np.inf)))
    return bool((sizes * (sizes - 1)).sum() * row_count / len(sample) ** 2 > MIN_MEAN_DUPLICATES)


class DeduplicatingEngine(Engine):
    """Wraps `engine`, which indexes the first row of each of `groups`, and expands its results to all members."""

    def __init__(self, engine: Engine, groups: DuplicateGroups) -> None:
        self.engine, self.starts, self.members, self.name = engine, groups.starts, groups.members, engine.name
        self.median_group_size = int(np.median(groups.sizes[:: len(groups.starts) // 1000 + 1]))

    def prepare_for_queries(self, query_count: int, k: int, thread_count: int) -> None:
        self.engine.prepare_for_queries(query_count, min(k, len(self.starts) - 1), thread_count)

    def search(self, queries: Floats, bounds: Floats, result: KnnResult, thread_count: int) -> None:
        inverse = np.arange(len(queries))
        if bounds.min() == bounds.max() and has_many_duplicates(queries):
            query_groups = group_duplicate_rows(queries, thread_count)
            queries, bounds, inverse = (
                queries[query_groups.representative_indices],
                bounds[query_groups.representative_indices],
                query_groups.group_ids,
            )
        group_result = self._search_groups(queries, bounds, result.rows.shape[1], thread_count)

        def process_block(start: int, stop: int) -> None:
            _expand_groups(
                group_result, inverse[start:stop], self.starts, self.members, result.slice_queries(start, stop)
            )

        run_blocks(process_block, len(inverse), (1 << 16) // result.rows.shape[1], thread_count)

    def search_all_pairs(self, k: int, thread_count: int) -> KnnResult | None:
        sizes = np.diff(self.starts)
        if (group_result := self.engine.search_all_pairs(min(k, len(sizes)), thread_count)) is None:
            return None
        group_ids, result = np.empty_like(self.members), KnnResult.empty(len(self.members), k)
        group_ids[self.members] = np.repeat(np.arange(len(sizes)), sizes)
        _expand_groups(group_result, group_ids, self.starts, self.members, result)
        return result

    def _search_groups(self, queries: Floats, bounds: Floats, k: int, thread_count: int) -> KnnResult:
        """Return groups that contain each query's `k` nearest rows. `k` groups suffice, since each has a row."""
        result = KnnResult.empty(len(queries), min(k, len(self.starts) - 1))
        initial_k = 2 * k // self.median_group_size + 2
        if 2 * initial_k > result.rows.shape[1]:
            self.engine.search(queries, bounds, result, thread_count)
            return result
        # With large groups, `initial_k` suffice wherever those strictly nearer than the last contain k rows.
        initial = KnnResult.empty(len(queries), initial_k)
        self.engine.search(queries, bounds, initial, thread_count)
        result.distances[:, :initial_k], result.rows[:, :initial_k] = initial
        result.rows[:, initial_k] = NO_ROW
        sizes = self.starts[initial.rows + 1] - self.starts[initial.rows]
        row_counts = (sizes * (initial.distances < initial.distances[:, -1:])).sum(axis=1)
        if len(incomplete := np.flatnonzero((row_counts < k) & (initial.rows[:, -1] != NO_ROW))):
            retry = KnnResult.empty(len(incomplete), result.rows.shape[1])
            self.engine.search(queries[incomplete], bounds[incomplete], retry, thread_count)
            result.distances[incomplete], result.rows[incomplete] = retry
        return result

    def iter_rows(self, batch_size: int) -> Iterator[tuple[Ints, Floats]]:
        for group_ids, rows in self.engine.iter_rows(batch_size):
            sizes = self.starts[group_ids + 1] - self.starts[group_ids]
            inverse = np.repeat(np.arange(len(group_ids)), sizes)
            indices = self.members[concatenate_ranges(self.starts[group_ids], sizes)]
            for start in range(0, len(inverse), batch_size):
                yield indices[start : start + batch_size], rows[inverse[start : start + batch_size]]


@kernel
def _expand_groups(group_result: KnnResult, inverse: Ints, starts: Ints, members: Ints, result: KnnResult) -> None:
    """Fill row i of `result` with the members of `group_result` row `inverse[i]`. Tied groups interleave by row."""
    k = result.rows.shape[1]
    for query in range(len(inverse)):
        distances, rows, count = result.distances[query], result.rows[query], 0
        for slot in range(group_result.rows.shape[1]):
            distance, group = group_result.distances[inverse[query], slot], group_result.rows[inverse[query], slot]
            if group == NO_ROW or (count == k and distance > distances[k - 1]):
                break
            for member in range(starts[group], starts[group + 1]):
                row = members[member]
                if count == k and row > rows[k - 1]:
                    break
                count += count < k
                i = count - 1
                distances[i] = distance
                while i and distances[i - 1] == distance and rows[i - 1] > row:
                    rows[i] = rows[i - 1]
                    i -= 1
                rows[i] = row
        for slot in range(count, k):
            distances[slot], rows[slot] = np.inf, NO_ROW
