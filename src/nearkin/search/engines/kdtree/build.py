"""Build the kd-tree level by level, in parallel.

    values     columns x (rows + padding)   the rows in column-major order, permuted so that each node owns a range
    values32   the same shape, or empty     `values` in float32, which prunes leaves at half the cost
    order      rows + padding               the original row index at each position
    nodes      nodes x NODE_SIZE            per node: child boundaries, child node indices, child count, leaf bitmask
    boxes      nodes x columns x 2 x 8      the bounding box (minimum, maximum) of each child

Child c of a node owns the positions from boundary c to boundary c + 1. It is a leaf if its child node index is 0, the
root. Eight boxes are scored with the same vector instructions as eight rows. Bounding boxes are computed after the
rows are partitioned, so a poor split can cost time but cannot change a result.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin.runtime.jit import inline, kernel, signed, unsigned
from nearkin.runtime.parallel import run_blocks, run_row_blocks
from nearkin.search.distance import STRIP_ROWS
from nearkin.search.results import Matrix
from nearkin.search.validation import get_storage_dtype
from nearkin.simd.vector import (
    count_set_bits,
    count_trailing_zeros,
    load8,
    load64,
    make_prefix_mask,
    maximum,
    minimum,
    reduce_add,
    reduce_max,
    reduce_min,
    splat8,
)

FANOUT = 8

# Field offsets in one row of `Tree.nodes`, which starts with the FANOUT + 1 child boundaries, and that row's length.
CHILD_NODES, CHILD_COUNT, LEAF_MASK, NODE_SIZE = FANOUT + 1, 2 * FANOUT + 1, 2 * FANOUT + 2, 3 * FANOUT

# The maximum leaf size: one vector operation scores a whole leaf.
LEAF_ROWS = STRIP_ROWS

# Splits are unbalanced, so eight children of at most n rows hold about this many times n rows. Planning the levels
# from the leaves up puts the unused child slots near the root, where they cost nothing.
EFFECTIVE_FANOUT = 6

# Matrix elements that one parallel block partitions: a few milliseconds of work.
BLOCK_VALUES = 1 << 16

# The column counts that get a float32 prefilter. With fewer columns, most visited leaves contain a neighbor; with
# more, float32 rounding errors accumulate.
FLOAT32_FILTER_COLUMNS = range(5, 4096)

# The widest vector load reads this many elements past the last row.
PADDING = 64

# Loaded at offset 8 - n and multiplied, this keeps the first n of eight lanes and zeroes the others.
_LANE_MASK = np.repeat([1.0, 0.0], 8)

# Loaded at offset 8 - n and added, this keeps the first n of eight lanes and sets the others to infinity.
INFINITY_PADDING = np.repeat([0.0, np.inf], 8)


class Tree(NamedTuple):
    """A kd-tree as flat arrays. The module docstring gives their layout."""

    values: Matrix
    values32: NDArray[np.float32]
    order: NDArray[np.int32]
    nodes: NDArray[np.int32]
    boxes: Matrix
    depth: int


def build_tree(rows: Matrix, thread_count: int) -> Tree:
    """Build a tree over a copy of `rows`."""
    row_count, column_count = rows.shape
    # A stride of an odd number of cache lines prevents cache conflicts among the columns of a leaf.
    values = np.empty(
        (column_count, (row_count + PADDING + 15) // 32 * 32 + 16),
        np.promote_types(get_storage_dtype(rows), np.float32),
    )
    values[:, row_count:] = 0
    run_row_blocks(
        lambda start, stop: np.copyto(values[:, start:stop], rows[start:stop].T, "unsafe"), rows.shape, thread_count
    )
    order = np.arange(row_count + PADDING, dtype=np.int32)

    def process_level(process_block: Callable[..., None], level: NDArray[np.int32]) -> None:
        value_count = column_count * int((level[:, FANOUT] - level[:, 0]).sum())
        block_size = max(BLOCK_VALUES * len(level) // value_count, len(level) // (16 * thread_count))
        run_blocks(process_block, len(level), block_size, thread_count)

    levels: list[NDArray[np.int32]] = []
    starts, stops, node_count = np.array([0]), np.array([row_count]), 1
    while len(starts):
        level = np.zeros((len(starts), NODE_SIZE), np.int32)
        level[:, 0], level[:, 1:CHILD_NODES] = starts, stops[:, None]
        # One thread splits the root, so in a large tree the root gets two children, which takes a single pass.
        fanout = 2 if not levels and thread_count > 1 and rows.size > 4 * BLOCK_VALUES else FANOUT
        process_level(
            lambda start, stop, level=level, fanout=fanout: _split_nodes(values, order, level[start:stop], fanout),
            level,
        )
        parents, slots = np.nonzero(level[:, 1:CHILD_NODES] - level[:, :FANOUT] > LEAF_ROWS)
        level[parents, CHILD_NODES + slots] = np.arange(node_count, node_count + len(parents))
        level[:, LEAF_MASK] = np.packbits(level[:, CHILD_NODES:CHILD_COUNT] == 0, axis=1, bitorder="little")[:, 0]
        starts, stops, node_count = level[parents, slots], level[parents, slots + 1], node_count + len(parents)
        levels.append(level)

    nodes, boxes = np.concatenate(levels), np.zeros((node_count, column_count, 2, FANOUT), values.dtype)
    values32 = _convert_to_float32(values, thread_count)
    tree = Tree(values=values, values32=values32, order=order, nodes=nodes, boxes=boxes, depth=len(levels))
    for level in reversed(levels):
        node_count -= len(level)
        process_level(lambda start, stop, first=node_count: _compute_boxes(tree, first + start, first + stop), level)
    return tree


def _convert_to_float32(values: Matrix, thread_count: int) -> NDArray[np.float32]:
    """Return `values` in float32, or an empty array if its column count gets no prefilter."""
    if len(values) not in FLOAT32_FILTER_COLUMNS:
        return np.empty((0, 0), np.float32)
    if values.dtype == np.float32:
        return values
    values32 = np.empty(values.shape, np.float32)

    def process_block(start: int, stop: int) -> None:
        with np.errstate(over="ignore"):
            values32[start:stop] = values[start:stop]

    run_row_blocks(process_block, values.shape, thread_count)
    return values32


@kernel
def _split_nodes(values: Matrix, order: NDArray[np.int32], nodes: NDArray[np.int32], fanout: int) -> None:
    """Give each of `nodes` up to `fanout` children, by splitting its largest child until all fit the next level."""
    for node in range(len(nodes)):
        boundaries = nodes[node]
        child_count, max_child_rows = 1, LEAF_ROWS
        while max_child_rows * EFFECTIVE_FANOUT < boundaries[1] - boundaries[0]:
            max_child_rows *= EFFECTIVE_FANOUT
        while child_count < fanout:
            split_child = 0
            for child in range(1, child_count):
                if boundaries[child + 1] - boundaries[child] > boundaries[split_child + 1] - boundaries[split_child]:
                    split_child = child
            start, stop = signed(boundaries[split_child]), signed(boundaries[split_child + 1])
            if stop - start <= max_child_rows:
                break
            column, threshold = _choose_split(values, start, stop)
            for slot in range(child_count, split_child, -1):
                boundaries[slot + 1] = boundaries[slot]
            boundaries[split_child + 1] = _partition_rows(values, order, start, stop, column, threshold)
            child_count += 1
        boundaries[CHILD_COUNT] = child_count


@inline
def _choose_split(values: Matrix, start: int, stop: int) -> tuple[int, float]:
    """Return the column of largest variance in `start:stop` and its mean, estimated from a few 8-row samples."""
    sample_count = 32 if stop - start > 4096 else 4 if stop - start > 32 else 1
    stride = (stop - start) // sample_count
    sample_rows = stride if stride < 8 else 8
    lane_mask = load8(_LANE_MASK, 8 - sample_rows)
    best_column, max_spread, threshold = 0, -1.0, 0.0
    for column in range(len(values)):
        offset = column * values.shape[1] + start
        origin = np.float64(values[column, start])
        sums = squares = splat8(0.0)
        for sample in range(sample_count):
            differences = (load8(values, offset + sample * stride) - origin) * lane_mask
            sums, squares = sums + differences, squares + differences * differences
        mean = reduce_add(sums) / (sample_count * sample_rows)
        spread = reduce_add(squares) - mean * reduce_add(sums)
        best_column, max_spread, threshold = (
            (column, spread, origin + mean) if spread > max_spread else (best_column, max_spread, threshold)
        )
    return best_column, threshold


@inline
def _partition_rows(
    values: Matrix, order: NDArray[np.int32], start: int, stop: int, column: int, threshold: float
) -> int:
    """Move the rows whose `column` exceeds `threshold` to the end of `start:stop`, and return their first position."""
    keys = values[column]
    middle = stop
    for position in range(start, stop, 64):
        middle -= count_set_bits((load64(keys, position) > threshold) & make_prefix_mask(stop - position))
    if middle in (start, stop):
        return (start + stop) // 2
    # The masks mark the rows that are on the wrong side, among the 64 from `left` and from `right`.
    left, right, left_mask, right_mask = start - 64, middle - 64, 0, 0
    while True:
        while not left_mask:
            left += 64
            if left >= middle:
                return middle
            left_mask = (load64(keys, left) > threshold) & make_prefix_mask(middle - left)
        while not right_mask:
            right += 64
            right_mask = (load64(keys, right) <= threshold) & make_prefix_mask(stop - right)
        a, b = unsigned(left + count_trailing_zeros(left_mask)), unsigned(right + count_trailing_zeros(right_mask))
        left_mask, right_mask = left_mask & (left_mask - 1), right_mask & (right_mask - 1)
        order[a], order[b] = order[b], order[a]
        for j in range(unsigned(len(values))):
            values[j, a], values[j, b] = values[j, b], values[j, a]


@kernel
def _compute_boxes(tree: Tree, start_node: int, stop_node: int) -> None:
    """Compute the child boxes of a range of nodes: a leaf's from its rows, an inner node's from its child boxes."""
    values, nodes, boxes = tree.values, tree.nodes, tree.boxes
    for node in range(start_node, stop_node):
        for child in range(nodes[node, CHILD_COUNT]):
            child_node = nodes[node, CHILD_NODES + child]
            for column in range(len(values)):
                if child_node:
                    offset = (child_node * len(values) + column) * 2 * FANOUT
                    padding = load8(INFINITY_PADDING, 8 - nodes[child_node, CHILD_COUNT])
                    low, high = load8(boxes, offset) + padding, load8(boxes, offset + FANOUT) - padding
                else:
                    low, high, stop = splat8(np.inf), splat8(-np.inf), nodes[node, child + 1]
                    for offset in range(nodes[node, child], stop, 8):
                        padding = load8(INFINITY_PADDING, 8 - (stop - offset) if stop - offset < 8 else 0)
                        vector = load8(values, column * values.shape[1] + offset)
                        low, high = minimum(low, vector + padding), maximum(high, vector - padding)
                boxes[node, column, 0, child], boxes[node, column, 1, child] = reduce_min(low), reduce_max(high)
