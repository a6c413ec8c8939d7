"""The serialization interface of every fitted step between a raw cell and a search point.

    cells  --Column.to_values-->  values  --Encoder.encode-->  coordinates  --a learned embedding-->  coordinates

Each step is a frozen record that serializes itself under explicit keys, and validates itself when it is loaded. The
model file does not depend on the contents of a step, so a new step needs no change there.
"""

from typing import Any, Protocol, Self

import numpy as np

# JSON values and NumPy arrays. Arrays of float32 and int32 are for bulk data, and load as arrays. Others load as lists.
StateDict = dict[str, Any]


class Transform[Source](Protocol):
    """A serializable fitted step. `Source` describes the output of the previous step, such as a coordinate count."""

    def to_dict(self) -> StateDict:
        """Return the fitted state. Its keys are part of the file format."""

    @classmethod
    def from_dict(cls, state: StateDict, source: Source, /) -> Self:
        """Restore the transform from the `state` that `to_dict` returned.

        `state` is untrusted. If it is incomplete or incompatible with `source`, this raises ValueError, through
        `validate_state`, or the LookupError or TypeError from reading it. The loader reports all as a damaged file.
        """


def validate_state(condition: bool | np.bool_, message: str) -> None:
    """Raise ValueError with `message` unless `condition` holds for a deserialized state."""
    if not condition:
        raise ValueError(message)


def are_valid_indices(values: np.ndarray, length: int) -> bool:
    """Return whether all `values` are whole numbers that can index an array of `length` elements."""
    return bool(((values >= 0) & (values < length) & (values == np.floor(values))).all())
