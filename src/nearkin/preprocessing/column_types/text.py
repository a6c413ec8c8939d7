"""Columns of free text, such as reviews and titles."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import polars as pl

from nearkin.preprocessing.column_types.categorical import to_labels
from nearkin.preprocessing.column_types.feature import FeatureColumn
from nearkin.preprocessing.feature_extraction.text import FeatureWeights, count_terms
from nearkin.preprocessing.parsing.labels import is_free_text, is_missing_label
from nearkin.preprocessing.transform import StateDict, validate_state

# The weight of a word relative to a character n-gram. Words predict better, and n-grams match a misspelled name.
PREDICTION_WORD_WEIGHT, MATCHING_WORD_WEIGHT = 2.0, 0.33

# Texts with more terms than this on average, about 30 words, are matched by words more than by spelling.
LONG_TEXT_TERM_COUNT = 250


@dataclass(frozen=True, eq=False)
class TextColumn(FeatureColumn):
    """A column whose items are texts, and whose features are the TF-IDF of their terms."""

    kind = "text"
    heading = "Text"
    empty_item = ""

    for_matching: bool = False  # As for `count_terms`. No model has such a column, so this is not saved.

    @classmethod
    def accepts(cls, parsed: pl.Series) -> bool:
        return is_free_text(parsed)

    def to_values(self, parsed: pl.Series) -> tuple[np.ndarray, Self]:
        if parsed.dtype.is_nested() or parsed.dtype in (pl.Binary, pl.Object):
            raise ValueError(f"The column {self.name!r} must hold text, and it holds {parsed.dtype}.")
        return self.encode_items([*map(_normalize_text, to_labels(parsed).to_list())])

    def featurize(self, items: Sequence[str]) -> Any:
        return count_terms(items, self.for_matching)

    def fit_weights(self, matrix: Any, is_supervised: bool) -> FeatureWeights:
        prefers_words = is_supervised or (self.for_matching and matrix.nnz > LONG_TEXT_TERM_COUNT * matrix.shape[0])
        return FeatureWeights.fit_tf_idf(matrix, PREDICTION_WORD_WEIGHT if prefers_words else MATCHING_WORD_WEIGHT)

    def decode_values(self, values: np.ndarray, training_values: np.ndarray) -> pl.Series:
        return pl.Series(self.decode_items(values), dtype=pl.String)

    def to_dict(self) -> StateDict:
        return {"kind": self.kind, "name": self.name, "texts": self.items}

    @classmethod
    def from_dict(cls, state: StateDict, values: np.ndarray, /) -> Self:
        validate_state(all(isinstance(text, str) for text in state["texts"]), "a text is not a string")
        return cls(state["name"]).restore_items(state["texts"], values)


def _normalize_text(cell: str | None) -> str | None:
    return None if cell is None or is_missing_label(cell) else unicodedata.normalize("NFC", cell.strip())
