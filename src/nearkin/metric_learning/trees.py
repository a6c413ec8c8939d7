"""Additive regression trees as plain arrays, so that prediction does not import scikit-learn.

The nodes of all trees share one index space. A leaf is its own child, so every row can take a fixed number of steps:
the tree's depth.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nearkin.preprocessing.transform import StateDict, are_valid_indices, validate_state
from nearkin.runtime.jit import kernel, unsigned
from nearkin.search.results import Floats, Ints

MAX_DEPTH = 8

# Rows that descend a tree together. Their steps are independent, so the CPU overlaps them.
BLOCK_ROWS = 32

# The saved key and dtype of each field of `TreeEnsemble`, in field order. A model file stores these dtypes unconverted.
_SAVED_DTYPES = {"roots": "i4", "depths": "i4", "outputs": "i4", "coordinates": "i4", "values": "f4", "children": "i4"}


class TreeEnsemble(NamedTuple):
    roots: np.ndarray  # Per tree: its root node,
    depths: np.ndarray  # the depth of its deepest leaf,
    outputs: np.ndarray  # and the output column that it adds to.
    coordinates: np.ndarray  # Per node: the coordinate that it tests,
    values: np.ndarray  # the largest value that goes left or, for a leaf, its score,
    children: np.ndarray  # and its left and right child, interleaved.

    @classmethod
    def concatenate(cls, trees: Sequence[TreeEnsemble]) -> TreeEnsemble:
        """Combine `trees` into one ensemble, offsetting their node indices."""
        offsets = np.cumsum([0, *(len(tree.values) for tree in trees)])
        shifted = [
            tree._replace(roots=tree.roots + offset, children=tree.children + offset).to_dict()
            for tree, offset in zip(trees, offsets, strict=False)
        ]
        return cls._from_arrays({key: np.concatenate([[], *(tree[key] for tree in shifted)]) for key in _SAVED_DTYPES})

    @classmethod
    def _from_arrays(cls, arrays: StateDict) -> TreeEnsemble:
        return cls(*(np.array(arrays[key], dtype).ravel() for key, dtype in _SAVED_DTYPES.items()))

    def add_scores(self, scores: Floats, points: Floats) -> None:
        """Add each tree's leaf value for each of `points` to `scores`, of shape points x outputs."""
        _add_leaf_values(self, np.require(points, np.float64, ["C", "A", "W"]), np.empty(BLOCK_ROWS, np.int64), scores)

    def to_dict(self) -> StateDict:
        return dict(zip(_SAVED_DTYPES, self, strict=True))

    @classmethod
    def from_dict(cls, saved: StateDict, input_count: int, output_count: int) -> TreeEnsemble:
        """Load `saved`, checking its indices against `input_count` coordinates and `output_count` outputs."""
        trees = cls._from_arrays(saved)
        node_count, arrays = len(trees.values), trees.to_dict()
        validate_state(
            len(trees.roots) == len(trees.depths) == len(trees.outputs), "the per-tree arrays differ in length"
        )
        validate_state(
            len(trees.children) == 2 * len(trees.coordinates) == 2 * node_count, "the node arrays differ in length"
        )
        limits = {"roots": node_count, "children": node_count, "depths": MAX_DEPTH + 1}
        for key, limit in (limits | {"outputs": output_count, "coordinates": input_count}).items():
            validate_state(are_valid_indices(arrays[key], limit), f"the trees' {key} are out of range")
        validate_state(np.isfinite(trees.values).all(), "the trees' values are not finite")
        return trees


@kernel
def _add_leaf_values(trees: TreeEnsemble, points: Floats, nodes: Ints, scores: Floats) -> None:
    """Implement `add_scores`. `nodes` is scratch space for the current node of each row in a block."""
    for start in range(0, len(points), len(nodes)):
        block, block_scores = points[start : start + len(nodes)], scores[start : start + len(nodes)]
        rows = range(unsigned(len(block)))
        for tree in range(len(trees.roots)):
            for row in rows:
                nodes[row] = trees.roots[tree]
            for _ in range(trees.depths[tree]):
                for row in rows:
                    node = unsigned(nodes[row])
                    goes_right = block[row, unsigned(trees.coordinates[node])] > trees.values[node]
                    nodes[row] = trees.children[node + node + unsigned(goes_right)]
            for row in rows:
                block_scores[row, unsigned(trees.outputs[tree])] += trees.values[unsigned(nodes[row])]
