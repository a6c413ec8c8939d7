"""Compare the codes of queries with those of rows, a tile at a time. No kernel writes a distance matrix.

A pair's *score* is an exact integer that rises as the pair gets nearer: the dot product of its codes for the Euclidean
distance, and their negated sum of absolute differences for the Manhattan distance.

A program scores a block of queries against one *split*: every `split_count`-th tile. The tensor cores leave each
query's 128 scores in four *lanes* (threads) of 32, so each lane reduces its own scores, with no communication:

    row in tile    0  1  2  3  4  5  6  7  8  9 ... 127
    lane           0  0  1  1  2  2  3  3  0  0 ...   3
    bit            0  1  0  1  0  1  0  1  2  3 ...  31

A *bucket* is the rows of one lane of one split.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from nearkin.search.engines.gpu.device import IS_INTERPRETED
from nearkin.search.engines.gpu.quantize import MAX_STEP, QuantizedPoints, Quantizer
from nearkin.search.engines.quantized import bounds as cpu_bounds
from nearkin.search.engines.quantized.quantizer import FLOAT32_MARGIN

TILE_ROWS, LANE_COUNT, LANE_ROWS = tl.constexpr(128), tl.constexpr(4), tl.constexpr(32)

MARGIN, UNDERFLOW_MARGIN = tl.constexpr(FLOAT32_MARGIN), tl.constexpr(cpu_bounds.UNDERFLOW_MARGIN)

# Above the magnitude of every score of up to 65,536 columns, and low enough that a difference of two fits int32.
MAX_THRESHOLD = tl.constexpr(2.0**30)

_IS_INTERPRETED = tl.constexpr(IS_INTERPRETED)


class TileConfig(NamedTuple):
    query_count: int
    depth: int  # elements of the codes in each step of the inner loop
    warp_count: int
    stage_count: int


def choose_tile_config(quantizer: Quantizer, query_count: int) -> TileConfig:
    width = quantizer.code_width
    if not quantizer.is_euclidean:
        return TileConfig(query_count=32, depth=4, warp_count=4, stage_count=1)
    depth = min(width & -width, 128)
    if query_count <= 64:
        return TileConfig(query_count=64, depth=depth, warp_count=4, stage_count=3)
    # With an inner loop over the columns, 4 warps would spill registers.
    return TileConfig(query_count=128, depth=depth, warp_count=4 if depth == width else 8, stage_count=3)


def get_launch_options(quantizer: Quantizer, config: TileConfig) -> dict[str, Any]:
    return {
        "IS_EUCLIDEAN": quantizer.is_euclidean,
        "WIDTH": quantizer.code_width // (1 if quantizer.is_euclidean else 4),
        "DEPTH": config.depth,
        "BLOCK_QUERIES": config.query_count,
        "num_warps": config.warp_count,
        "num_stages": config.stage_count,
        "enable_fp_fusion": True,  # The thresholds' slack covers either rounding.
    }


def compute_tile_terms(quantizer: Quantizer, rows: QuantizedPoints) -> torch.Tensor:
    """Return each tile's four float32 terms in `_compute_thresholds`, rounded towards passing more rows."""
    steps, norms, errors = rows.statistics.view(-1, TILE_ROWS.value, 3).unbind(2)
    steps, max_norms, max_errors = steps[:, 0], norms.amax(1), errors.amax(1) + FLOAT32_MARGIN
    terms = torch.stack([norms.amin(1) ** 2 * steps * (1 - FLOAT32_MARGIN), 1 / steps, max_errors, max_norms], 1)
    terms[:, 2:] *= 1 + FLOAT32_MARGIN
    if quantizer.is_euclidean:
        terms[steps > MAX_STEP.value] = terms.new_tensor([0, 1, torch.inf, 0])
    return terms.float()


@triton.jit
def _load_query_terms(
    statistics: tl.tensor, bounds: tl.tensor, scale: tl.tensor, queries: tl.tensor, IS_EUCLIDEAN: tl.constexpr
) -> tl.tuple:
    """Return each query's four float32 terms in `_compute_thresholds`, rounded towards passing more rows."""
    step, norm = tl.load(statistics + 3 * queries), tl.load(statistics + 3 * queries + 1)
    error = (tl.load(statistics + 3 * queries + 2) + MARGIN) * (1 + MARGIN)
    bound = (tl.load(bounds + queries) + tl.full((), UNDERFLOW_MARGIN, tl.float64)) * scale / step * (1 + MARGIN)
    if IS_EUCLIDEAN:
        in_range = step <= MAX_STEP
        weight = tl.where(in_range, 0.5 / step, 0.0)
        offset = tl.where(in_range, (norm * norm * step * (1 - MARGIN) - bound * scale) / 2, float("-inf"))
        norm = norm * (1 + MARGIN) + error
    else:
        weight, offset, norm = tl.zeros_like(step), -bound, tl.minimum(norm * (1 - MARGIN), 1e30)
    return weight.to(tl.float32), offset.to(tl.float32), norm.to(tl.float32), error.to(tl.float32)


@triton.jit
def _compute_thresholds(query_terms: tl.tuple, tile_terms: tl.tensor, IS_EUCLIDEAN: tl.constexpr) -> tl.tensor:
    """Return, for each query, an integer below the score of every row of the tile that is within the query's bound."""
    weight, offset, query_norm, query_error = query_terms
    row_error, row_norm = tl.load(tile_terms + 2), tl.load(tile_terms + 3)
    if IS_EUCLIDEAN:
        thresholds = weight * tl.load(tile_terms) + offset * tl.load(tile_terms + 1)
        thresholds = thresholds - query_norm * row_error - query_error * row_norm
    else:
        thresholds = offset - query_error - row_error + tl.maximum(query_norm - row_norm, 0.0)
    return tl.minimum(tl.maximum(thresholds - 2, -MAX_THRESHOLD), MAX_THRESHOLD).to(tl.int32)


@triton.jit
def split_four_columns(matrix: tl.tensor) -> tl.tuple:
    even, odd = tl.split(tl.reshape(matrix, (matrix.shape[0], 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def _add_byte_differences(left: tl.tensor, right: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """Add the absolute differences of each word's four bytes to `sums`. The interpreter runs no assembly."""
    if _IS_INTERPRETED:
        for shift in tl.static_range(0, 32, 8):
            sums += tl.abs(((left >> shift) & 255) - ((right >> shift) & 255))
    else:
        instruction: tl.constexpr = "vabsdiff4.u32.u32.u32.add $0, $1, $2, $3;"
        sums = tl.inline_asm_elementwise(instruction, "=r,r,r,r", [left, right, sums], tl.int32, True, 1)
    return sums


@triton.jit
def _score_tile(
    query_pointers: tl.tensor,
    resident_codes: tl.tensor,
    tile_codes: tl.tensor,
    IS_EUCLIDEAN: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Return the scores as queries x lanes x bits. `resident_codes` are the codes at `query_pointers`."""
    BLOCK_QUERIES: tl.constexpr = query_pointers.shape[0]
    DEPTH: tl.constexpr = query_pointers.shape[1]
    row_pointers = tile_codes + tl.arange(0, TILE_ROWS)[:, None] * WIDTH + tl.arange(0, DEPTH)[None, :]
    if IS_EUCLIDEAN and WIDTH == DEPTH:
        scores = tl.dot(resident_codes, tl.load(row_pointers).T, out_dtype=tl.int32)
    else:
        scores = tl.zeros((BLOCK_QUERIES, TILE_ROWS), tl.int32)
        for column in range(0, WIDTH, DEPTH):
            query_codes, row_codes = tl.load(query_pointers + column), tl.load(row_pointers + column)
            if IS_EUCLIDEAN:
                scores = tl.dot(query_codes, row_codes.T, scores, out_dtype=tl.int32)
            else:
                query_words, row_words = split_four_columns(query_codes), split_four_columns(row_codes)
                for word in tl.static_range(4):
                    scores = _add_byte_differences(query_words[word][:, None], row_words[word][None, :], scores)
    if not IS_EUCLIDEAN:
        scores = -scores
    scores = tl.permute(tl.reshape(scores, (BLOCK_QUERIES, LANE_ROWS // 2, LANE_COUNT, 2)), (0, 2, 1, 3))
    return tl.reshape(scores, (BLOCK_QUERIES, LANE_COUNT, LANE_ROWS))


@triton.jit
def get_row_position(tile: tl.tensor, lane: tl.tensor, bit: tl.tensor) -> tl.tensor:
    return tile * TILE_ROWS + (bit >> 1) * (2 * LANE_COUNT) + lane * 2 + (bit & 1)


@triton.jit
def _pack_sign_bits(values: tl.tensor) -> tl.tensor:
    """Pack the sign bits along the last axis of `values` into one word. Each takes one funnel shift."""
    parts: tl.tuple = (values,)
    for level in tl.static_range(5):  # Triton cannot index a tensor, but it can halve one for free.
        halves: tl.tuple = ()
        for index in tl.static_range(len(parts)):
            pairs = tl.reshape(parts[index], (values.shape[0], LANE_COUNT, 2, LANE_ROWS // (2 << level)))
            low, high = tl.split(tl.permute(pairs, (0, 1, 3, 2)))
            halves += (high, low)
        parts = halves
    masks = tl.zeros((values.shape[0], LANE_COUNT), tl.uint32)
    for index in tl.static_range(LANE_ROWS):
        masks = (masks << 1) | (tl.reshape(parts[index], masks.shape).to(tl.uint32, bitcast=True) >> 31)
    return masks


@triton.jit(do_not_specialize=["query_count", "tile_count"])
def find_bucket_winners(
    row_codes: tl.tensor,
    tile_terms: tl.tensor,
    query_codes: tl.tensor,
    query_statistics: tl.tensor,
    candidates: tl.tensor,  # output: queries x buckets x (query, position)
    query_count: int,
    tile_count: int,
    IS_EUCLIDEAN: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
) -> None:
    """Find the approximately nearest row of each bucket. The choice affects only speed, so rounding is ignored."""
    split, split_count = tl.program_id(1), tl.num_programs(1)
    slots = tl.program_id(0) * BLOCK_QUERIES + tl.arange(0, BLOCK_QUERIES)
    queries, lanes = tl.minimum(slots, query_count - 1), tl.arange(0, LANE_COUNT)[None, :]
    query_pointers = query_codes + queries[:, None] * WIDTH + tl.arange(0, DEPTH)[None, :]
    resident_codes = tl.load(query_pointers)
    weights = (0.5 / tl.load(query_statistics + 3 * queries)).to(tl.float32)[:, None]

    best_scores = tl.full((BLOCK_QUERIES, LANE_COUNT), float("-inf"), tl.float32)
    best_positions = get_row_position(split, lanes, tl.zeros((BLOCK_QUERIES, LANE_COUNT), tl.int32))
    for tile in range(split, tile_count, split_count):
        norm_term, inverse_step = tl.load(tile_terms + 4 * tile), tl.load(tile_terms + 4 * tile + 1)
        tile_codes = row_codes + tl.cast(tile, tl.int64) * (TILE_ROWS * WIDTH)
        scores = _score_tile(query_pointers, resident_codes, tile_codes, IS_EUCLIDEAN, WIDTH)
        # The low bits of a key identify the row, so one maximum gives the argmax too.
        keys = scores * LANE_ROWS if WIDTH <= 4096 else scores & -LANE_ROWS
        keys = tl.max(keys + tl.arange(0, LANE_ROWS)[None, None, :], 2)
        tile_scores = keys.to(tl.float32) * (1 / LANE_ROWS if WIDTH <= 4096 else 1)
        if IS_EUCLIDEAN:
            tile_scores = (tile_scores - weights * norm_term) * (1 / inverse_step)
        positions = get_row_position(tile, lanes, keys & (LANE_ROWS - 1))
        best_positions = tl.where(tile_scores > best_scores, positions, best_positions)
        best_scores = tl.maximum(best_scores, tile_scores)

    pointers = candidates + ((queries[:, None] * split_count + split) * LANE_COUNT + lanes) * 2
    tl.store(pointers, queries[:, None], (slots < query_count)[:, None])
    tl.store(pointers + 1, best_positions, (slots < query_count)[:, None])


@triton.jit(do_not_specialize=["query_count", "tile_count"])
def filter_rows(
    row_codes: tl.tensor,
    tile_terms: tl.tensor,
    query_codes: tl.tensor,
    query_statistics: tl.tensor,
    quantizer_parameters: tl.tensor,
    bounds: tl.tensor,
    entries: tl.tensor,  # output: int64, tiles of a split x queries x buckets. Each is `tile << 32 | mask`.
    entry_counts: tl.tensor,  # output: queries x buckets
    query_count: int,
    tile_count: int,
    IS_EUCLIDEAN: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
) -> None:
    """List, for each query and bucket, the nonzero bit masks of the rows that may be within the query's bound.

    Each list has one writer and room for every tile, so it needs no atomic operation and cannot overflow.
    """
    split, split_count = tl.program_id(1), tl.num_programs(1)
    slots = tl.program_id(0) * BLOCK_QUERIES + tl.arange(0, BLOCK_QUERIES)
    queries, is_query = tl.minimum(slots, query_count - 1), (slots < query_count)[:, None]
    query_pointers = query_codes + queries[:, None] * WIDTH + tl.arange(0, DEPTH)[None, :]
    resident_codes = tl.load(query_pointers)
    query_terms = _load_query_terms(query_statistics, bounds, tl.load(quantizer_parameters), queries, IS_EUCLIDEAN)

    list_indices = (queries[:, None] * split_count + split) * LANE_COUNT + tl.arange(0, LANE_COUNT)[None, :]
    list_count = query_count * split_count * LANE_COUNT
    entry_indices = list_indices
    for tile in range(split, tile_count, split_count):
        thresholds = _compute_thresholds(query_terms, tile_terms + 4 * tile, IS_EUCLIDEAN)
        tile_codes = row_codes + tl.cast(tile, tl.int64) * (TILE_ROWS * WIDTH)
        scores = _score_tile(query_pointers, resident_codes, tile_codes, IS_EUCLIDEAN, WIDTH)
        masks = _pack_sign_bits(thresholds[:, None, None] - scores)
        has_rows = is_query & (masks != 0)
        tl.store(entries + entry_indices, tl.cast(tile, tl.int64) << 32 | masks.to(tl.int64), has_rows)
        entry_indices += tl.where(has_rows, list_count, 0)
    tl.store(entry_counts + list_indices, entry_indices // list_count, is_query)
