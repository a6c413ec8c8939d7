"""Traverse the kd-tree for one query.

The traversal starts nearest-first: it always enters the nearest unvisited box, which quickly gives a tight bound. After
that the order matters little, so it takes every box within the bound in any order, several leaves at a time. That
removes the data dependency between consecutive branches.

A *link* is the offset of a node's child in the flattened `Tree.nodes`: node * NODE_SIZE + child.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin.runtime.jit import inline, kernel, signed, unsigned
from nearkin.search.distance import (
    TERM_ABSOLUTE,
    TERM_SQUARED,
    ZEROS,
    DistanceFormula,
    add_term,
    compute_strip_distances,
    widen_bound,
)
from nearkin.search.engines.kdtree.build import (
    CHILD_COUNT,
    CHILD_NODES,
    FANOUT,
    INFINITY_PADDING,
    LEAF_MASK,
    LEAF_ROWS,
    NODE_SIZE,
    Tree,
)
from nearkin.search.results import NO_ROW, UNBOUNDED, Floats, Ints, KnnResult, Matrix
from nearkin.search.topk import (
    MAX_APPEND_COUNT,
    CandidateBuffer,
    SortScratch,
    advance_to_next_bit,
    allocate_exact_buffers,
    find_kth_upper_bound,
    prune_exact_candidates,
    write_neighbors,
)
from nearkin.simd.vector import (
    Vector,
    compress_store,
    count_set_bits,
    count_trailing_zeros,
    extract_lane,
    load8,
    load8_int64,
    load32,
    load32_float32,
    make_prefix_mask,
    maximum,
    minimum,
    multiply_add,
    prefetch,
    reduce_min,
    scalar_max,
    scalar_min,
    splat8,
    store,
    where,
)

# Matrix elements that one kernel call may score before it returns, so that Ctrl-C is handled: tens of milliseconds.
MAX_VALUES_PER_CALL = 1 << 24

# Leaves that are gathered before they are scored and the bound is updated.
LEAF_BATCH_SIZE = 8

# Inner nodes that are expanded together, so that the CPU overlaps their memory latency.
NODE_BATCH_SIZE = 4

# A float32 reduced distance is at most FLOAT32_ERROR_FACTOR times the exact one, plus the query's rounding error,
# provided that this limit is below MAX_FLOAT32_LIMIT, which prevents overflow. docs/proofs.md derives it.
FLOAT32_ERROR_FACTOR, MAX_FLOAT32_LIMIT = 1.002, 1e30

# `TreeQueries.self_indices` for queries that are not rows of the tree.
NO_SELF_INDICES = np.empty(0, np.int32)

_CHILD_SLOTS = np.arange(FANOUT)


class Traversal(NamedTuple):
    """One thread's scratch space. The first three arrays hold the path from the root, indexed by depth."""

    path_nodes: Ints
    box_distances: Floats  # the reduced distances to the node's child boxes
    unvisited: Ints  # a bit for each child that has not been entered
    previous_path: Ints  # (node, child) per depth, to the previous query's first leaf; child FANOUT terminates it
    node_stack: Ints  # links to the inner nodes that remain to be expanded
    node_batch: Ints  # the nodes popped from `node_stack` together
    leaves: Ints  # links to the leaves to score
    leaf_starts: Ints  # for each leaf with a row within the bound: the position of its first row,
    masks: Ints  # a bit for each such row,
    distances: Floats  # and the reduced distances to all its rows
    query32: NDArray[np.float32]
    visited_node_count: Ints  # one element, cumulative over queries
    candidates: CandidateBuffer
    scratch: SortScratch


class TreeQueries(NamedTuple):
    values: Floats
    bounds: Floats
    # If the queries are rows of the tree, their row indices. Each result is written at that index and excludes it.
    self_indices: NDArray[np.int32]


def allocate_traversal(tree: Tree, k: int) -> Traversal:
    """Allocate the scratch space for finding `k` neighbors in `tree`."""
    previous_path, (candidates, scratch) = np.zeros(2 * tree.depth + 2, np.int64), allocate_exact_buffers(k)
    previous_path[1], max_leaves = FANOUT, (tree.depth + NODE_BATCH_SIZE + 1) * FANOUT + LEAF_BATCH_SIZE
    return Traversal(
        path_nodes=np.empty(tree.depth, np.int64),
        box_distances=np.empty(tree.depth * FANOUT),
        unvisited=np.empty(tree.depth, np.int64),
        previous_path=previous_path,
        node_stack=np.empty((tree.depth + 1) * FANOUT * NODE_BATCH_SIZE, np.int64),
        node_batch=np.empty(NODE_BATCH_SIZE, np.int64),
        leaves=np.empty(max_leaves, np.int64),
        leaf_starts=np.empty(max_leaves, np.int64),
        masks=np.empty(max_leaves, np.int64),
        distances=np.empty(max_leaves * LEAF_ROWS),
        query32=np.empty(len(tree.values32), np.float32),
        visited_node_count=np.zeros(1, np.int64),
        candidates=candidates,
        scratch=scratch,
    )


@inline
def _compute_box_distances(tree: Tree, formula: DistanceFormula, node: int, query: Floats) -> Vector:
    """Return a lower bound on the reduced distance to each child of `node`. It holds because rounding is monotone."""
    reduced = splat8(0.0)
    offset = node * len(query) * 2 * FANOUT
    for column in range(unsigned(len(query))):
        value = query[column]
        clamped = minimum(maximum(load8(tree.boxes, offset), value), load8(tree.boxes, offset + FANOUT))
        reduced = add_term(formula, reduced, clamped - value)
        offset += 2 * FANOUT
    return reduced + load8(INFINITY_PADDING, FANOUT - tree.nodes[unsigned(node), CHILD_COUNT])


@kernel
def locate_queries(
    tree: Tree, formula: DistanceFormula, queries: Floats, resolution: int, nodes: Ints, keys: Matrix
) -> None:
    """Write to `keys` each query's position in `tree`, to within `resolution` rows, as a 16-bit fraction.

    All queries descend one level before any descends further, so the CPU overlaps them. `nodes` is zeroed scratch
    space.
    """
    descending = True
    while descending:
        descending = False
        for query in range(unsigned(len(queries))):
            if nodes[query] >= 0:
                reduced = _compute_box_distances(tree, formula, nodes[query], queries[query])
                child, record = (
                    unsigned(count_trailing_zeros(reduced <= reduce_min(reduced))),
                    tree.nodes[unsigned(nodes[query])],
                )
                keys[query] = record[child] * (65535 / len(tree.order))
                is_located = record[child + unsigned(1)] - record[child] <= resolution
                nodes[query] = -1 if is_located else record[unsigned(CHILD_NODES) + child]
                descending |= not is_located


@inline
def _round_query(formula: DistanceFormula, query: Floats, query32: NDArray[np.float32]) -> float:
    """Round `query` into `query32`. Return what rounding it and nearby rows can add to a reduced distance."""
    error = splat8(1e-36)
    for column in range(unsigned(len(query32))):
        query32[column] = query[column]
        error = add_term(formula, error, splat8(query[column] * 2.0**-17))
    return extract_lane(error, 0)


@inline
def _get_leaf_range(tree: Tree, link: int) -> tuple[int, int]:
    """Return the first position and the row count of the leaf at `link`."""
    node, child = unsigned(link) // unsigned(NODE_SIZE), unsigned(link) % unsigned(NODE_SIZE)
    return signed(tree.nodes[node, child]), signed(tree.nodes[node, child + unsigned(1)] - tree.nodes[node, child])


@inline
def _filter_leaves(
    tree: Tree, formula: DistanceFormula, leaves: Ints, leaf_count: int, query: Matrix, limit: float
) -> int:
    """Compact `leaves` to those with a row whose float32 distance is within `limit`, and return their count."""
    retained_count = 0
    for leaf in range(unsigned(leaf_count)):
        (start, size), reduced = _get_leaf_range(tree, leaves[leaf]), load32_float32(ZEROS, 0)
        for column in range(len(query)):
            deltas = load32_float32(tree.values32, start + column * tree.values32.shape[1]) - query[unsigned(column)]
            reduced = multiply_add(deltas, deltas, reduced) if formula.term == TERM_SQUARED else reduced + abs(deltas)
        leaves[unsigned(retained_count)] = leaves[leaf]
        retained_count += (reduced <= limit) & make_prefix_mask(size) != 0
    return retained_count


@inline
def _score_leaves(
    tree: Tree, formula: DistanceFormula, query: Floats, bound: float, state: Traversal, leaf_count: int
) -> int:
    """Compute the exact distances to all rows of `state.leaves`. Return how many leaves have one within `bound`."""
    retained_count = 0
    for leaf in range(unsigned(leaf_count)):
        start, size = _get_leaf_range(tree, state.leaves[leaf])
        prefetch(tree.order, start)
        prefetch(tree.order, start + 16)
        reduced = compute_strip_distances(formula, tree.values, start, query)
        store(state.distances, retained_count * LEAF_ROWS, reduced)
        mask = (reduced <= bound) & make_prefix_mask(size)
        state.leaf_starts[unsigned(retained_count)], state.masks[unsigned(retained_count)] = start, mask
        retained_count += mask != 0
    return retained_count


@inline
def _enter_node(state: Traversal, depth: int, node: int, box_distances: Vector) -> None:
    state.path_nodes[unsigned(depth)], state.unvisited[unsigned(depth)] = node, (1 << FANOUT) - 1
    store(state.box_distances, depth * FANOUT, box_distances)
    state.visited_node_count[0] += 1


@inline
def _follow_previous_path(tree: Tree, formula: DistanceFormula, query: Floats, state: Traversal) -> int:
    """Descend along the previous query's path while its boxes contain `query`, and return the depth reached.

    The path is known in advance, so the CPU can score its levels concurrently.
    """
    depth = 0
    while True:
        node, child = state.previous_path[unsigned(2 * depth)], state.previous_path[unsigned(2 * depth + 1)]
        reduced = _compute_box_distances(tree, formula, node, query)
        _enter_node(state, depth, node, reduced)
        if not (reduced <= 0.0) >> child & 1:
            return depth
        state.unvisited[unsigned(depth)] ^= 1 << child
        depth += 1


@inline
def _find_nearest_leaf(
    tree: Tree, formula: DistanceFormula, query: Floats, bound: float, state: Traversal, depth: int, record_path: bool
) -> int:
    """Put the next leaf in nearest-first order in `state.leaves[0]`.

    Return the depth of its parent, or -1 if no unvisited leaf is within `bound`.
    """
    while depth >= 0:
        reduced = load8(state.box_distances, depth * FANOUT)
        mask = (reduced <= bound) & state.unvisited[unsigned(depth)]
        if not mask:
            depth -= 1
            continue
        node = state.path_nodes[unsigned(depth)]
        child = count_trailing_zeros((reduced <= reduce_min(where(mask, reduced, np.inf))) & mask)
        child_node = signed(tree.nodes[unsigned(node), unsigned(CHILD_NODES + child)])
        state.unvisited[unsigned(depth)] ^= 1 << child
        if record_path:
            state.previous_path[unsigned(2 * depth + 1)] = child if child_node else FANOUT
            state.previous_path[unsigned(2 * depth + 2)] = child_node
            state.previous_path[unsigned(2 * depth + 3)] = FANOUT
        if not child_node:
            state.leaves[0] = node * NODE_SIZE + child
            break
        depth += 1
        _enter_node(state, depth, child_node, _compute_box_distances(tree, formula, child_node, query))
    return depth


@inline
def _push_children(
    tree: Tree, state: Traversal, node: int, mask: int, stack_size: int, leaf_count: int
) -> tuple[int, int]:
    """Append the children of `node` in `mask` to the node stack or the leaf list. Return both new lengths."""
    links, leaf_mask = load8_int64(_CHILD_SLOTS, 0) | node * NODE_SIZE, tree.nodes[unsigned(node), LEAF_MASK]
    compress_store(state.node_stack, stack_size, links, mask & ~leaf_mask)
    compress_store(state.leaves, leaf_count, links, mask & leaf_mask)
    return stack_size + count_set_bits(mask & ~leaf_mask), leaf_count + count_set_bits(mask & leaf_mask)


@inline
def _gather_leaves(
    tree: Tree, formula: DistanceFormula, query: Floats, bound: float, state: Traversal, depth: int, stack_size: int
) -> tuple[int, int]:
    """List a batch of leaves within `bound`, in any order. Return the new `stack_size` and the leaf count.

    The unvisited children on the path down to `depth` are pushed first.
    """
    leaf_count = 0
    for level in range(depth + 1):
        reduced = load8(state.box_distances, level * FANOUT)
        mask = (reduced <= bound) & state.unvisited[unsigned(level)]
        if mask:
            stack_size, leaf_count = _push_children(
                tree, state, state.path_nodes[unsigned(level)], mask, stack_size, leaf_count
            )
    while stack_size and leaf_count < LEAF_BATCH_SIZE:
        batch_size = scalar_min(stack_size, NODE_BATCH_SIZE)
        for i in range(NODE_BATCH_SIZE):
            link = unsigned(state.node_stack[unsigned(scalar_max(stack_size - 1 - i, 0))])
            state.node_batch[i] = tree.nodes[
                link // unsigned(NODE_SIZE), link % unsigned(NODE_SIZE) + unsigned(CHILD_NODES)
            ]
        stack_size -= batch_size
        state.visited_node_count[0] += batch_size
        for node in state.node_batch[:batch_size]:
            mask = _compute_box_distances(tree, formula, node, query) <= bound
            stack_size, leaf_count = _push_children(tree, state, node, mask, stack_size, leaf_count)
    return stack_size, leaf_count


@inline
def _collect_candidates(
    tree: Tree, formula: DistanceFormula, query: Floats, k: int, bound: float, self_index: int, state: Traversal
) -> tuple[int, int]:
    """Fill `state.candidates` for `query`, without row `self_index`. Return the candidate and scored leaf counts."""
    candidates, count, scored_leaves, prune_count, stack_size = state.candidates, 0, 0, k, 0
    use_float32 = len(tree.values32) > 0 and formula.term <= TERM_ABSOLUTE
    rounding_error = _round_query(formula, query, state.query32) if use_float32 else np.inf
    depth = _follow_previous_path(tree, formula, query, state)
    # The number of leaves to visit nearest-first grows with the column count and with k.
    ordered_leaves = scalar_min(scalar_max(len(query) - 3, 0), 8) // 2 + (k >> 3)
    while depth >= 0 or stack_size:
        if depth >= 0 and (scored_leaves < ordered_leaves or bound == UNBOUNDED):
            depth = _find_nearest_leaf(tree, formula, query, bound, state, depth, scored_leaves == 0)
            leaf_count = signed(depth >= 0)
            scored_leaves += leaf_count
        else:
            stack_size, leaf_count = _gather_leaves(tree, formula, query, bound, state, depth, stack_size)
            depth, scored_leaves, limit = -1, scored_leaves + leaf_count, bound * FLOAT32_ERROR_FACTOR + rounding_error
            if limit < MAX_FLOAT32_LIMIT:
                leaf_count = _filter_leaves(tree, formula, state.leaves, leaf_count, state.query32, limit)
        leaf_count = _score_leaves(tree, formula, query, bound, state, leaf_count)
        leaf, mask = 0, state.masks[0]
        # An initial bound avoids appending every row.
        if bound == UNBOUNDED and leaf_count and count_set_bits(mask) > k:
            kth = find_kth_upper_bound(state.distances, count_set_bits(mask), k + (self_index != NO_ROW), bound)
            bound, prune_count = scalar_min(bound, widen_bound(formula, kth)), count + k + (k >> 1) + 4
            mask &= load32(state.distances, 0) <= bound
        while leaf < leaf_count:  # one iteration per set bit, over all masks
            bit = count_trailing_zeros(mask)
            row = tree.order[unsigned(state.leaf_starts[unsigned(leaf)] + bit)]
            candidates.lower[unsigned(count)] = state.distances[unsigned(leaf * LEAF_ROWS + bit)]
            candidates.rows[unsigned(count)], count = row, count + (row != self_index)
            if count >= prune_count + MAX_APPEND_COUNT:
                count, bound = prune_exact_candidates(formula, candidates, count, k, bound, state.scratch)
                prune_count = count
            leaf, mask = advance_to_next_bit(state.masks, leaf, mask)
        if count >= prune_count:
            count, bound = prune_exact_candidates(formula, candidates, count, k, bound, state.scratch)
            prune_count = count + (k >> 1) + 4
    return count, scored_leaves


@kernel
def search_tree(
    tree: Tree, formula: DistanceFormula, queries: TreeQueries, query_indices: Ints, state: Traversal, result: KnnResult
) -> tuple[int, int]:
    """Search for `query_indices` in order, until done or MAX_VALUES_PER_CALL is exceeded.

    Return the number of completed queries and the number of leaves that they scored.
    """
    k, column_count, total_leaves = result.rows.shape[1], queries.values.shape[1], 0
    for i in range(len(query_indices)):
        query_index, prefetch_index = query_indices[i], query_indices[scalar_min(i + 2, len(query_indices) - 1)]
        self_index = signed(queries.self_indices[query_index]) if len(queries.self_indices) else NO_ROW
        result_index = self_index if len(queries.self_indices) else query_index
        prefetch(queries.values, prefetch_index * column_count)
        prefetch(queries.values, prefetch_index * column_count + column_count - 1)
        prefetch(queries.bounds, prefetch_index)
        for offset in range(0, k + 7, 8):
            prefetch(result.distances, result_index * k + offset)
            prefetch(result.rows, result_index * k + offset)
        query, bound = queries.values[query_index], queries.bounds[query_index]
        if formula.term == TERM_SQUARED:  # a constant term specializes the call, which removes branches from its loops
            count, scored_leaves = _collect_candidates(
                tree, DistanceFormula(TERM_SQUARED, formula.finish, 0.0), query, k, bound, self_index, state
            )
        else:
            count, scored_leaves = _collect_candidates(tree, formula, query, k, bound, self_index, state)
        write_neighbors(formula, state.candidates, count, state.scratch, result, result_index)
        total_leaves += scored_leaves
        if total_leaves * LEAF_ROWS * column_count > MAX_VALUES_PER_CALL:
            return i + 1, total_leaves
    return len(query_indices), total_leaves
