"""The micro-kernels of the quantized scan: a *tile* of encoded rows against a few queries, accumulated in registers.

A query is a sequence of 32-bit words. The words of a tile's rows are interleaved, so that a vector holds one word of
each row. ABS_DIFF_SUM and ABS_DIFF_MAX reduce eight bytes at once, so their rows are interleaved by pairs of words.
INT8_DOT appends one bias word per span. See targets.py for steps, spans and biases. The result has one lane per
(query, row) pair, in query-major order.

The vectors here are as wide as the tile. LLVM splits them into the target's registers.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from nearkin.simd.targets import TARGET, SimdTarget
from nearkin.simd.vector import (
    I32,
    I64,
    VectorType,
    emit_call,
    emit_concat,
    emit_data_pointer,
    emit_intrinsic,
    emit_load,
    emit_minimum,
    emit_shuffle,
    emit_splat,
    emit_split,
    make_loader,
)

TILE_ROWS, TILE_QUERIES = TARGET.tile_rows, TARGET.tile_queries

# The number of lanes per query that `reduce_query_minima` returns.
MINIMA_PER_QUERY = 16

# The operations of a tile: the dot product of bytes or of float32, and the L1 or L-infinity distance between bytes.
INT8_DOT, FLOAT32_DOT, ABS_DIFF_SUM, ABS_DIFF_MAX = range(4)

I8, I16, F32 = ir.IntType(8), ir.IntType(16), ir.FloatType()


class TileEmitter(NamedTuple):
    """The IR operands of one tile, with methods that emit IR for them."""

    builder: Any
    target: SimdTarget
    row_pointer: Any  # To the tile's interleaved words.
    query_pointers: Sequence[Any]  # To the words of each query.
    column_count: Any

    def make_vector_type(self, element_type: Any) -> Any:
        """Return the vector type of `element_type` that is as wide as one word of each row."""
        element_bits = 32 if element_type == F32 else element_type.width
        return ir.VectorType(element_type, self.target.tile_rows * 32 // element_bits)

    def make_constant(self, element_type: Any, value: float) -> Any:
        vector_type = self.make_vector_type(element_type)
        return vector_type([value] * vector_type.count)

    def count_groups(self, group_size: int) -> Any:
        """Return `ceil(column_count / group_size)`."""
        return self.builder.udiv(self.builder.add(self.column_count, I64(group_size - 1)), I64(group_size))

    def load_rows(self, word_index: Any, element_type: Any) -> Any:
        """Load the word at `word_index` of each row, as one vector of `element_type`."""
        offset = self.builder.mul(word_index, I64(self.target.tile_rows))
        return emit_load(self.builder, self.row_pointer, offset, self.make_vector_type(element_type))

    def load_queries(self, word_index: Any, element_type: Any, load_type: Any = I32) -> list[Any]:
        """Broadcast the `load_type` at `word_index` of each query to a vector of `element_type`."""
        builder, lane_count = self.builder, self.make_vector_type(load_type).count
        vectors = [
            emit_splat(builder, emit_load(builder, pointer, word_index, load_type), lane_count)
            for pointer in self.query_pointers
        ]
        return [builder.bitcast(vector, self.make_vector_type(element_type)) for vector in vectors]

    def get_word_indices(self, step: Any) -> tuple[Any, Any]:
        """Return the indices of the words A and B of `step`."""
        first = self.builder.shl(step, I64(1))
        return first, self.builder.add(first, I64(1))

    def emit_loop(
        self, start: Any, stop: Any, sums: list[Any], update: Callable[..., Any], may_be_empty: bool = False
    ) -> Any:
        """Emit `for i in range(start, stop): sums = update(i, sums)`, and return the final `sums`.

        Unless `may_be_empty`, the body runs at least once.
        """
        builder = self.builder
        preheader, body, exit_block = builder.block, builder.append_basic_block(), builder.append_basic_block()
        builder.cbranch(builder.icmp_signed("<", start, stop) if may_be_empty else cgutils.true_bit, body, exit_block)
        builder.position_at_end(body)
        initial = [start, *sums]
        carried = [builder.phi(value.type) for value in initial]
        updated = [builder.add(carried[0], I64(1)), *update(carried[0], carried[1:])]
        latch = builder.block
        branch = builder.cbranch(builder.icmp_signed("<", updated[0], stop), body, exit_block)
        branch.set_metadata("llvm.loop", _make_no_unroll_metadata(builder.module))
        builder.position_at_end(exit_block)
        results = [builder.phi(value.type) for value in initial]
        for phi, initial_value, updated_value in zip(carried + results, initial * 2, updated * 2, strict=True):
            phi.add_incoming(initial_value, preheader)
            phi.add_incoming(updated_value, latch)
        return results[1:]

    def emit_instruction(self, name: str, element_type: Any, *arguments: Any) -> Any:
        """Apply the target intrinsic `name`, which returns `element_type` lanes, to each register of `arguments`."""
        builder, register_count = self.builder, self.target.tile_rows * 32 // self.target.register_bits
        return_type = ir.VectorType(element_type, self.target.register_bits // element_type.width)
        registers = zip(*(emit_split(builder, argument, register_count) for argument in arguments), strict=True)
        return emit_concat(builder, [emit_call(builder, name, return_type, *operands) for operands in registers])

    def sum_adjacent_lanes(self, vector: Any, group_size: int) -> Any:
        """Sum each group of `group_size` adjacent integer lanes of `vector`. `group_size` is a power of two."""
        for _ in range(group_size.bit_length() - 1):
            even, odd = (emit_shuffle(self.builder, vector, vector, range(i, vector.type.count, 2)) for i in (0, 1))
            vector = self.builder.add(even, odd)
        return vector


def _make_no_unroll_metadata(module: Any) -> Any:
    """Return loop metadata that disables unrolling. LLVM requires the first operand to be the node itself."""
    node = module.add_metadata([f"loop {len(module.metadata)}"])
    node.operands = (node, module.add_metadata(["llvm.loop.unroll.disable"]))
    return node


def _accumulate_byte_products(tile: TileEmitter, sums: Any, rows: Any, query: Any) -> Any:
    """Add to each 32-bit lane of `sums` the dot product of the corresponding four bytes of `rows` and `query`."""
    builder = tile.builder
    if tile.target.name == "neon":
        return tile.emit_instruction("llvm.aarch64.neon.sdot.v4i32.v16i8", I32, sums, rows, query)
    if tile.target.name == "portable":
        i16_type, i32_type = (ir.VectorType(element_type, rows.type.count) for element_type in (I16, I32))
        products = builder.sext(builder.mul(builder.zext(rows, i16_type), builder.sext(query, i16_type)), i32_type)
        return builder.add(sums, tile.sum_adjacent_lanes(products, 4))
    # LLVM 22 takes byte vectors here, and upgrades this older signature when it parses the module.
    operands = builder.bitcast(rows, sums.type), builder.bitcast(query, sums.type)
    return tile.emit_instruction(f"llvm.x86.avx512.vpdpbusd.{tile.target.register_bits}", I32, sums, *operands)


def _emit_int8_dot_32bit(tile: TileEmitter) -> list[Any]:
    """Emit byte dot products with 32-bit accumulators."""

    def add_word(word_index: Any, sums: list[Any]) -> list[Any]:
        rows, queries = tile.load_rows(word_index, I8), tile.load_queries(word_index, I8)
        return [_accumulate_byte_products(tile, total, rows, query) for total, query in zip(sums, queries, strict=True)]

    biases = tile.load_queries(tile.get_word_indices(tile.count_groups(8))[0], I32)
    return tile.emit_loop(I64(0), tile.count_groups(4), biases, add_word)


def _emit_int8_dot_16bit(tile: TileEmitter) -> list[Any]:
    """Emit byte dot products with AVX2's 16-bit accumulators, which are widened after each span."""
    builder, step_count, steps_per_span = tile.builder, tile.count_groups(8), I64(tile.target.span_columns // 8)

    def add_products(total: Any, unsigned: Any, signed: Any) -> Any:
        return builder.add(total, tile.emit_instruction("llvm.x86.avx2.pmadd.ub.sw", I16, unsigned, signed))

    def add_winograd_step(step: Any, sums: list[Any]) -> list[Any]:
        a, b = tile.get_word_indices(step)
        rows_a, rows_b = tile.load_rows(a, I8), tile.load_rows(b, I8)
        return [
            add_products(total, builder.add(rows_a, query_b), builder.add(rows_b, query_a))
            for total, query_a, query_b in zip(sums, tile.load_queries(a, I8), tile.load_queries(b, I8), strict=True)
        ]

    def add_word(word_index: Any, sums: list[Any]) -> list[Any]:
        rows, queries = tile.load_rows(word_index, I8), tile.load_queries(word_index, I8)
        return [add_products(total, rows, query) for total, query in zip(sums, queries, strict=True)]

    def sum_span(span_index: Any) -> list[Any]:
        start = builder.mul(span_index, steps_per_span)
        stop = emit_call(builder, "llvm.smin.i64", I64, builder.add(start, steps_per_span), step_count)
        bias_index = builder.add(tile.get_word_indices(step_count)[0], span_index)
        sums = tile.load_queries(bias_index, I16)
        if tile.target.name == "avx2-winograd":
            biases = [builder.add(query_bias, tile.load_rows(bias_index, I16)) for query_bias in sums]
            sums = tile.emit_loop(start, stop, biases, add_winograd_step)
        else:
            sums = tile.emit_loop(tile.get_word_indices(start)[0], tile.get_word_indices(stop)[0], sums, add_word)
        ones = tile.make_constant(I16, 1)
        return [tile.emit_instruction("llvm.x86.avx2.pmadd.wd", I32, total, ones) for total in sums]

    def add_span(span_index: Any, totals: list[Any]) -> list[Any]:
        return [builder.add(*pair) for pair in zip(totals, sum_span(span_index), strict=True)]

    return tile.emit_loop(
        I64(1), tile.count_groups(tile.target.span_columns), sum_span(I64(0)), add_span, may_be_empty=True
    )


def _emit_float32_dot(tile: TileEmitter) -> list[Any]:
    def add_word(word_index: Any, sums: list[Any]) -> list[Any]:
        rows, queries = tile.load_rows(word_index, F32), tile.load_queries(word_index, F32)
        pairs = zip(sums, queries, strict=True)
        return [emit_intrinsic(tile.builder, "fmuladd", rows, query, total) for total, query in pairs]

    zeros = [tile.make_constant(F32, 0.0)] * len(tile.query_pointers)
    return tile.emit_loop(I64(0), tile.column_count, zeros, add_word)


def _emit_half_tiles(
    tile: TileEmitter, zero: Any, accumulate: Callable[..., Any], finalize: Callable[[Any], Any]
) -> list[Any]:
    """Emit one loop for each half of the rows, for layouts in which a vector holds eight bytes of half of the rows.

    Accumulators start at `zero`, are updated by `accumulate(total, rows, query)`, and are reduced by `finalize`.
    """

    def emit_half(half_index: int) -> list[Any]:
        def add_step(step: Any, sums: list[Any]) -> list[Any]:
            word_indices = tile.get_word_indices(step)
            rows, queries = tile.load_rows(word_indices[half_index], I8), tile.load_queries(word_indices[0], I8, I64)
            return [accumulate(total, rows, query) for total, query in zip(sums, queries, strict=True)]

        totals = tile.emit_loop(I64(0), tile.count_groups(8), [zero] * len(tile.query_pointers), add_step)
        return [finalize(total) for total in totals]

    return [emit_concat(tile.builder, halves) for halves in zip(emit_half(0), emit_half(1), strict=True)]


def _emit_abs_diff(builder: Any, rows: Any, query: Any) -> Any:
    return builder.sub(emit_intrinsic(builder, "umax", rows, query), emit_intrinsic(builder, "umin", rows, query))


def _truncate_to_i32(builder: Any, vector: Any) -> Any:
    return builder.trunc(vector, ir.VectorType(I32, vector.type.count))


def _emit_abs_diff_sum(tile: TileEmitter) -> list[Any]:
    builder = tile.builder

    def accumulate_i32(total: Any, rows: Any, query: Any) -> Any:
        differences, ones = _emit_abs_diff(builder, rows, query), tile.make_constant(I8, 1)
        if tile.target.name == "neon":
            return tile.emit_instruction("llvm.aarch64.neon.udot.v4i32.v16i8", I32, total, differences, ones)
        return _accumulate_byte_products(tile, total, differences, ones)

    def accumulate_i64(total: Any, rows: Any, query: Any) -> Any:
        name = "llvm.x86.avx512.psad.bw.512" if tile.target.register_bits == 512 else "llvm.x86.avx2.psad.bw"
        return builder.add(total, tile.emit_instruction(name, I64, rows, query))

    if tile.target.name in ("portable", "neon"):
        return _emit_half_tiles(
            tile, tile.make_constant(I32, 0), accumulate_i32, lambda total: tile.sum_adjacent_lanes(total, 2)
        )
    return _emit_half_tiles(
        tile, tile.make_constant(I64, 0), accumulate_i64, lambda total: _truncate_to_i32(builder, total)
    )


def _emit_abs_diff_max(tile: TileEmitter) -> list[Any]:
    builder, i64_type = tile.builder, tile.make_vector_type(I64)

    def reduce_bytes(maxima: Any) -> Any:
        for shift in (32, 16, 8):
            shifted = builder.lshr(builder.bitcast(maxima, i64_type), tile.make_constant(I64, shift))
            maxima = emit_intrinsic(builder, "umax", maxima, builder.bitcast(shifted, maxima.type))
        return _truncate_to_i32(builder, builder.and_(builder.bitcast(maxima, i64_type), tile.make_constant(I64, 255)))

    def accumulate(maxima: Any, rows: Any, query: Any) -> Any:
        return emit_intrinsic(builder, "umax", maxima, _emit_abs_diff(builder, rows, query))

    return _emit_half_tiles(tile, tile.make_constant(I8, 0), accumulate, reduce_bytes)


def emit_tile(operation: int, tile: TileEmitter) -> Any:
    """Emit `operation` for `tile`, and return a float32 vector with one lane per (query, row) pair."""
    sums = {
        INT8_DOT: _emit_int8_dot_16bit if tile.target.name.startswith("avx2") else _emit_int8_dot_32bit,
        FLOAT32_DOT: _emit_float32_dot,
        ABS_DIFF_SUM: _emit_abs_diff_sum,
        ABS_DIFF_MAX: _emit_abs_diff_max,
    }[operation](tile)
    if operation != FLOAT32_DOT:
        sums = [tile.builder.sitofp(total, tile.make_vector_type(F32)) for total in sums]
    return emit_concat(tile.builder, sums)


def _emit_row_pointer(context: Any, builder: Any, matrix_type: Any, matrix: Any, row_index: Any) -> Any:
    array = context.make_array(matrix_type)(context, builder, matrix)
    return builder.gep(array.data, [builder.mul(row_index, builder.extract_value(array.shape, 1))])


@intrinsic(prefer_literal=True)
def compute_tile_sums(
    _: Any, operation: Any, tiles: Any, tile_index: Any, queries: Any, slots: Any, column_count: Any
) -> Any:
    """Apply the constant `operation` to the rows of `tiles[tile_index]` and each of `queries` in the tuple `slots`."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        tile = TileEmitter(
            builder=builder,
            target=TARGET,
            row_pointer=_emit_row_pointer(context, builder, tiles, values[1], values[2]),
            query_pointers=[
                _emit_row_pointer(context, builder, queries, values[3], slot)
                for slot in cgutils.unpack_tuple(builder, values[4])
            ],
            column_count=values[5],
        )
        return emit_tile(operation.literal_value, tile)

    result_type = VectorType(types.float32, TILE_ROWS * len(slots))
    return result_type(operation, tiles, types.intp, queries, slots, types.intp), lower


@intrinsic
def load_tile_slots(_: Any, slots: Any, start: Any) -> Any:
    """Return `slots[start : start + TILE_QUERIES]` as a tuple."""
    result_type = types.UniTuple(types.int64, TILE_QUERIES)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = builder.gep(emit_data_pointer(context, builder, slots, values[0]), [values[1]])
        items = [emit_load(builder, pointer, I64(i), I64) for i in range(TILE_QUERIES)]
        return context.make_tuple(builder, result_type, items)

    return result_type(slots, types.intp), lower


# `load_tile(array, offset)` loads one element for each row of a tile.
load_tile = make_loader(None, TILE_ROWS)


@intrinsic
def broadcast_row_terms(_: Any, terms: Any, slots: Any) -> Any:
    """Repeat the vector `terms`, which has one lane per row, for each query in `slots`, to match a tile's result."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit_concat(builder, [values[0]] * len(slots))

    return VectorType(terms.dtype, terms.count * len(slots))(terms, slots), lower


@intrinsic
def broadcast_query_terms(_: Any, terms: Any, like: Any, slots: Any) -> Any:
    """Broadcast each float32 of `terms[: len(slots)]` to its query's lanes, in a vector of the same type as `like`."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = emit_data_pointer(context, builder, terms, values[0])
        scalars = [emit_load(builder, pointer, I64(i), F32) for i in range(len(slots))]
        return emit_concat(builder, [emit_splat(builder, scalar, like.count // len(slots)) for scalar in scalars])

    return like(terms, like, slots), lower


@intrinsic
def reduce_query_minima(_: Any, scores: Any) -> Any:
    """Reduce each query's TILE_ROWS lanes of `scores` to MINIMA_PER_QUERY lanes by elementwise minimum."""
    query_count = scores.count // TILE_ROWS

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def reduce_halves(vector: Any) -> Any:
            if vector.type.count == MINIMA_PER_QUERY:
                return vector
            return emit_minimum(builder, *map(reduce_halves, emit_split(builder, vector, 2)))

        return emit_concat(builder, [reduce_halves(vector) for vector in emit_split(builder, values[0], query_count)])

    return VectorType(types.float32, query_count * MINIMA_PER_QUERY)(scores), lower
