"""Hashed term counts of texts, feature weights such as TF-IDF, and lossless sparse coordinates.

The terms of a text are its words, word bigrams and character n-grams. A term is identified by its hash, so a model
stores no vocabulary. Saved models depend on every step of the tokenization and hashing.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import scipy

from nearkin.preprocessing.parsing.labels import UNSPACED_SCRIPTS
from nearkin.preprocessing.transform import StateDict, are_valid_indices, validate_state
from nearkin.search.results import find_in_sorted

# Terms are hashed into this many features, and the indices of wider rows are reduced modulo it. More would collide
# less, and cost every fit and every model a longer lookup table.
MAX_FEATURES = 1 << 20

# Character n-grams match misspelled and inflected words. Only a prefix of each text gets them, since a long text has
# enough words, and n-grams dominate the cost.
NGRAM_LENGTHS, NGRAM_PREFIX_LENGTH = (2, 3), 200

# The number of characters that are hashed at once. Each takes about 150 bytes of temporary memory.
BATCH_CHARACTERS = 1 << 18

# The distance between two texts with no common term; two categories are at distance 1. A misspelling costs a large
# fraction of this, so with less, a different name in the same city would be nearer than the misspelled name.
DISJOINT_TEXT_DISTANCE = 2.0

# A word, including the vowel signs of Indic scripts; a character of a script without spaces; or a symbol, such as $.
_TOKEN_PATTERN = re.compile(rf"[^\W{UNSPACED_SCRIPTS}\u0900-\u0dff]+|[\u0900-\u0dff]+|\S")
_ACCENT_PATTERN = re.compile("[\u0300-\u036f]")
_SPACE = ord(" ")


def count_terms(texts: Sequence[str], for_matching: bool = False) -> Any:
    """Return a CSR matrix with 1 + log(count) for each term of each of `texts`. The first half of the columns is words.

    With `for_matching`, the terms exclude punctuation and n-grams across words, and include single characters.
    """
    tokenized = [_tokenize_text(text, for_matching) for text in texts]
    blocks = [_count_batch_terms(batch, for_matching) for batch in _iter_batches(tokenized)]
    return scipy.sparse.vstack(blocks, format="csr") if len(blocks) > 1 else blocks[0]


def _tokenize_text(text: str, for_matching: bool) -> str:
    """Return `text` case-folded, without accents, and with one space before and after each token."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", _ACCENT_PATTERN.sub("", unicodedata.normalize("NFKD", text)))
    tokens = _TOKEN_PATTERN.findall(text.casefold())
    if for_matching:
        tokens = [token for token in tokens if len(token) > 1 or unicodedata.category(token)[0] != "P"]
    return " ".join(["", *tokens, ""])


def _iter_batches(texts: list[str]) -> Iterator[list[str]]:
    start = character_count = 0
    for stop, text in enumerate(texts):
        if character_count > BATCH_CHARACTERS:
            yield texts[start:stop]
            start, character_count = stop, 0
        character_count += len(text)
    yield texts[start:]


def _count_batch_terms(texts: list[str], for_matching: bool) -> Any:
    word_hashes, word_rows = _hash_words(*_to_code_points(texts))
    code_points, character_rows = _to_code_points([text[:NGRAM_PREFIX_LENGTH] for text in texts])
    ngrams = [_hash_ngrams(word_hashes, word_rows, length, 0) for length in (1, 2)]
    for length in (1, *NGRAM_LENGTHS) if for_matching else NGRAM_LENGTHS:
        # An n-gram with a space in the middle would depend on the word order.
        start_mask = code_points[length // 2 :] != _SPACE if for_matching and length % 2 else None
        ngrams.append(_hash_ngrams(code_points, character_rows, length, MAX_FEATURES // 2, start_mask))
    flat_indices, counts = np.unique(np.concatenate(ngrams), return_counts=True)
    indptr, indices = (
        np.searchsorted(flat_indices, np.arange(len(texts) + 1) * MAX_FEATURES),
        flat_indices % MAX_FEATURES,
    )
    arrays = (1 + np.log(counts)).astype(np.float32), indices.astype(np.int32), indptr.astype(np.int32)
    return scipy.sparse.csr_array(arrays, shape=(len(texts), MAX_FEATURES))


def _to_code_points(texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the concatenated code points of `texts`, and the row index of each."""
    code_points = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), "<u4")
    return code_points.astype(np.uint64), np.repeat(np.arange(len(texts)), [*map(len, texts)])


def _hash_words(code_points: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the hash and row index of each word. The hash sums those of its (character, offset in the word) pairs."""
    is_space, indices = code_points == _SPACE, np.arange(len(code_points))
    offsets = indices - np.maximum.accumulate(np.where(is_space, indices, 0))
    hashes = _mix_bits(code_points + (offsets.astype(np.uint64) << np.uint64(32))) * ~is_space
    starts = np.flatnonzero(offsets == 1)
    return np.add.reduceat(hashes, starts), rows[starts]


def _hash_ngrams(
    tokens: np.ndarray, rows: np.ndarray, length: int, first_feature: int, start_mask: np.ndarray | None = None
) -> np.ndarray:
    """Return row * MAX_FEATURES + feature for each n-gram of `length` `tokens` within a row.

    With `start_mask`, return only the n-grams that start where it is true.
    """
    ngram_count = max(len(tokens) - length + 1, 0)
    hashes = np.zeros(ngram_count, np.uint64)
    for offset in range(length):
        hashes = _mix_bits(hashes + tokens[offset : offset + ngram_count])
    features = first_feature + (hashes % np.uint64(MAX_FEATURES // 2)).astype(np.int64)
    is_within_row = rows[:ngram_count] == rows[length - 1 :]
    keep_mask = is_within_row if start_mask is None else is_within_row & start_mask[:ngram_count]
    return np.asarray((rows[:ngram_count] * MAX_FEATURES + features)[keep_mask])


def _mix_bits(bits: np.ndarray) -> np.ndarray:
    for _ in range(2):
        bits = bits * np.uint64(0x9E3779B97F4A7C15)
        bits ^= bits >> np.uint64(32)
    return bits


def count_document_frequencies(matrix: Any) -> np.ndarray:
    """Return the number of rows of the CSR `matrix` that have each feature."""
    counts = np.zeros(matrix.shape[1], np.int64)
    np.add.at(counts, matrix.indices, 1)  # bincount would copy the indices to int64.
    return counts


@dataclass(frozen=True, eq=False, kw_only=True)
class FeatureWeights:
    """A scale factor for each feature."""

    feature_indices: np.ndarray  # The feature of each of `factors`.
    factors: np.ndarray
    default_factor: float  # For all other features.
    word_factor: float | None = None  # For texts: an extra factor for word features. Rows are then L2-normalized.

    @classmethod
    def fit_tf_idf(cls, matrix: Any, word_factor: float) -> Self:
        """Fit IDF weights on `matrix`. A term of only one text gets the default, so the weights do not reveal it."""
        frequencies = count_document_frequencies(matrix)
        indices = np.flatnonzero(frequencies > 1).astype(np.int32)
        idf = 1 + np.log((1 + matrix.shape[0]) / (1 + np.append(frequencies[indices], 1)))
        factors = idf[:-1].astype(np.float32)
        return cls(feature_indices=indices, factors=factors, default_factor=idf[-1], word_factor=word_factor)

    @classmethod
    def fit_max_abs(cls, matrix: Any) -> Self:
        """Fit weights that divide each feature by its maximum magnitude in `matrix`, which preserves sparsity."""
        max_abs = np.zeros(matrix.shape[1], np.float32)
        np.maximum.at(max_abs, matrix.indices, np.abs(matrix.data))
        indices = np.flatnonzero(max_abs > np.finfo(np.float32).tiny).astype(np.int32)
        return cls(feature_indices=indices, factors=1 / max_abs[indices], default_factor=0.0)

    @classmethod
    def fit_uniform(cls, matrix: Any) -> Self:
        """Fit one factor for all features, which preserves the geometry of `matrix` and scales it into [-1, 1]."""
        max_abs = max(np.abs(matrix.data).max(initial=0), np.finfo(np.float32).tiny)
        empty = np.empty(0, np.int32)
        return cls(feature_indices=empty, factors=empty.astype(np.float32), default_factor=1 / float(max_abs))

    @cached_property
    def _lookup_table(self) -> np.ndarray:
        size = MAX_FEATURES if self.word_factor else self.feature_indices.max(initial=-1) + 2
        table = np.full(size, self.default_factor, np.float32)
        table[self.feature_indices] = self.factors
        table[: MAX_FEATURES // 2] *= self.word_factor or 1
        return table

    def transform(self, matrix: Any) -> Any:
        """Return the weighted `matrix`. Query values are unbounded, so they are clipped to keep float32 sums finite."""
        with np.errstate(over="ignore"):
            data = (matrix.data * self._lookup_table.take(matrix.indices, mode="clip")).clip(-1e15, 1e15)
        if self.word_factor:
            row_sizes = np.diff(matrix.indptr)
            squared_norms = np.add.reduceat(data * data, matrix.indptr[:-1][row_sizes > 0])
            data /= np.repeat(np.sqrt(squared_norms), row_sizes[row_sizes > 0])
        return scipy.sparse.csr_array((data, matrix.indices, matrix.indptr), shape=matrix.shape)

    def to_dict(self) -> StateDict:
        return {
            "features": self.feature_indices,
            "factors": self.factors,
            "usual": self.default_factor,
            "word_factor": self.word_factor,
        }

    @classmethod
    def from_dict(cls, state: StateDict, /) -> Self:
        indices, factors = np.asarray(state["features"], np.int32), np.asarray(state["factors"], np.float32)
        validate_state(indices.ndim == 1 and indices.shape == factors.shape, "expected one weight per feature")
        validate_state(are_valid_indices(indices, MAX_FEATURES), "a feature index is out of range")
        default_factor, word_factor = float(state["usual"]), state["word_factor"]
        low, high = (0, np.finfo(np.float32).max) if word_factor is None else (0.01, 100)
        all_factors = np.append(factors, [default_factor, 1 if word_factor is None else word_factor + 0.0])
        validate_state(((all_factors >= low) & (all_factors <= high)).all(), "a feature weight is out of range")
        return cls(feature_indices=indices, factors=factors, default_factor=default_factor, word_factor=word_factor)


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """Sparse coordinates: one per training term, one for all unseen terms, and one for a text without terms."""

    weights: FeatureWeights
    terms: np.ndarray  # Sorted feature indices.

    @classmethod
    def fit(cls, matrix: Any, weights: FeatureWeights) -> Self:
        return cls(weights, np.flatnonzero(count_document_frequencies(matrix)) if matrix.nnz else np.zeros(1, np.int64))

    @property
    def coordinate_count(self) -> int:
        return len(self.terms) + 2

    def transform(self, matrix: Any, values: np.ndarray, power: int) -> Any:
        """Return the rows of `matrix` with equal norms under `power`, or a short text would be near all others."""
        weighted, row_count = self.weights.transform(matrix), matrix.shape[0]
        rows, powers = np.repeat(np.arange(row_count), np.diff(matrix.indptr)), weighted.data.astype(float) ** power
        row_sums = np.bincount(rows, powers, row_count)
        term_indices, is_seen = find_in_sorted(matrix.indices, self.terms)
        # The fractions of unseen terms are summed in one column. scikit-learn accepts only 32-bit indices.
        indices = rows.astype(np.int32), np.where(is_seen, term_indices, len(self.terms)).astype(np.int32)
        fractions = scipy.sparse.csr_array((powers / row_sums[rows], indices), shape=(row_count, len(self.terms) + 1))
        points = hstack_blocks([fractions, (row_sums == 0)[:, None]])
        points.data = DISJOINT_TEXT_DISTANCE * (points.data / 2) ** (1 / power)
        return points


@dataclass(frozen=True)
class IdentityProjection:
    """Sparse coordinates that are the rows of a sparse matrix, unchanged."""

    coordinate_count: int

    def transform(self, matrix: Any, values: np.ndarray, power: int) -> Any:
        return matrix.astype(np.float64)


def hstack_blocks(blocks: list[Any]) -> Any:
    """Stack `blocks` of coordinates horizontally. The result is sparse if any block is."""
    if len(blocks) == 1:
        return blocks[0]
    if all(isinstance(block, np.ndarray) for block in blocks):
        return np.concatenate(blocks, axis=1)
    return scipy.sparse.hstack([*map(scipy.sparse.csr_array, blocks)], format="csr")
