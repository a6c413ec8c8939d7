"""SIMD vectors as Numba values, so that kernels are written in ordinary Python.

A vector has a fixed number of lanes of one scalar type. `+ - * /` and `abs` on floats, and `& | ^` on integers, are
elementwise, and a scalar operand is broadcast. A comparison returns an int64 bit mask with one bit per lane, so it
supports at most 64 lanes.

Everything is portable LLVM IR, which LLVM legalizes to the target's registers. Loads and stores take an offset into the
flattened array and have no bounds checks: callers pad their arrays.

Functions named `emit_*` build IR at compile time. In an `@intrinsic`, the parameters are Numba types, and `lower`
receives the corresponding IR values in `values`.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

from nearkin.simd.targets import TARGET

Vector = Any  # Annotates a value of a `VectorType` inside a kernel.

I32, I64 = ir.IntType(32), ir.IntType(64)

TWO_POW_52_BITS = 0x433 << 52  # The bit pattern of the float64 2^52.


class VectorType(types.Type):
    """The Numba type of a vector with `count` lanes of `dtype`."""

    def __init__(self, dtype: types.Type, count: int) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(f"Vector({dtype}, {count})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: VectorType) -> None:
        element_type = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element_type, vector_type.count))


# IR builders, shared with the other modules of this package.


def emit_shuffle(builder: Any, first: Any, second: Any, indices: Sequence[int]) -> Any:
    """Select the lanes at `indices` from the concatenation of `first` and `second`."""
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(indices))(list(indices)))


def emit_splat(builder: Any, scalar: Any, lane_count: int) -> Any:
    """Broadcast `scalar` to `lane_count` lanes."""
    vector = builder.insert_element(ir.VectorType(scalar.type, lane_count)(None), scalar, I32(0))
    return emit_shuffle(builder, vector, vector, [0] * lane_count)


def emit_concat(builder: Any, vectors: Sequence[Any]) -> Any:
    """Concatenate `vectors`, whose number must be a power of two."""
    if len(vectors) == 1:
        return vectors[0]
    middle = len(vectors) // 2
    first, second = emit_concat(builder, vectors[:middle]), emit_concat(builder, vectors[middle:])
    return emit_shuffle(builder, first, second, range(2 * first.type.count))


def emit_split(builder: Any, vector: Any, part_count: int) -> list[Any]:
    """Split `vector` into `part_count` vectors of equal length."""
    size = vector.type.count // part_count
    return [emit_shuffle(builder, vector, vector, range(i * size, (i + 1) * size)) for i in range(part_count)]


def emit_load(builder: Any, pointer: Any, offset: Any, ir_type: Any) -> Any:
    """Load an unaligned `ir_type` from `offset` elements after `pointer`."""
    return builder.load(builder.bitcast(builder.gep(pointer, [offset]), ir_type.as_pointer()), align=1)


def emit_call(builder: Any, name: str, return_type: Any, *arguments: Any) -> Any:
    """Declare the function `name`, and call it with `arguments`."""
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)


def emit_intrinsic(builder: Any, name: str, *arguments: Any) -> Any:
    """Call the overloaded LLVM intrinsic `name`, such as "fabs", on the vectors `arguments`."""
    ir_type = arguments[0].type
    return emit_call(builder, f"llvm.{name}.v{ir_type.count}{ir_type.element.intrinsic_name}", ir_type, *arguments)


def emit_data_pointer(context: Any, builder: Any, array_type: Any, array: Any) -> Any:
    """Return a pointer to the first element of `array`."""
    return context.make_array(array_type)(context, builder, array).data


def _emit_cast(context: Any, builder: Any, value: Any, from_type: Any, to_type: VectorType) -> Any:
    """Convert `value`, a scalar or vector of `from_type`, to `to_type`."""
    if not isinstance(from_type, VectorType):
        return emit_splat(builder, context.cast(builder, value, from_type, to_type.dtype), to_type.count)
    ir_type = context.get_value_type(to_type)
    if from_type.dtype == to_type.dtype:
        return value
    if isinstance(from_type.dtype, types.Integer):
        return (builder.sitofp if from_type.dtype.signed else builder.uitofp)(value, ir_type)
    return (builder.fpext if from_type.dtype.bitwidth < to_type.dtype.bitwidth else builder.fptrunc)(value, ir_type)


def _emit_lane_mask(builder: Any, mask: Any, lane_count: int) -> Any:
    """Convert the low `lane_count` bits of the integer `mask` to a vector of booleans."""
    return builder.bitcast(builder.trunc(mask, ir.IntType(lane_count)), ir.VectorType(ir.IntType(1), lane_count))


# Arithmetic and comparisons.


def _register_operator(function: Any, emit: Callable[..., Any], return_type: Any = None, arity: int = 2) -> None:
    """Overload `function` for vectors with `emit`, broadcasting scalars. `return_type` defaults to the vector type."""

    def find_vector_type(argument_types: Sequence[Any]) -> Any:
        return next((numba_type for numba_type in argument_types if isinstance(numba_type, VectorType)), None)

    @infer_global(function)
    class Template(AbstractTemplate):
        def generic(self, argument_types: Sequence[Any], keyword_types: Any) -> Any:
            vector_type = find_vector_type(argument_types)
            return vector_type and (return_type or vector_type)(*map(types.unliteral, argument_types))

    def lower(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        to_type = find_vector_type(signature.args)
        operands = zip(values, signature.args, strict=True)
        return emit(builder, *(_emit_cast(context, builder, *operand, to_type) for operand in operands))

    binary_signatures = [(VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)]
    for argument_types in [(VectorType,)] if arity == 1 else binary_signatures:
        lower_builtin(function, *argument_types)(lower)


def _make_comparison_emitter(predicate: str) -> Callable[..., Any]:
    """Return an emitter that compares two vectors by `predicate`, such as "<", and returns a bit mask."""

    def emit(builder: Any, left: Any, right: Any) -> Any:
        compare = builder.icmp_signed if isinstance(left.type.element, ir.IntType) else builder.fcmp_ordered
        lane_bits = {"i64": 64, "f32": 32, "f64": 64}[left.type.element.intrinsic_name]
        mask, size = I64(0), min(left.type.count, max(TARGET.register_bits, 256) // lane_bits)
        for start in range(0, left.type.count, size):
            registers = (emit_shuffle(builder, vector, vector, range(start, start + size)) for vector in (left, right))
            bits = builder.zext(builder.bitcast(compare(predicate, *registers), ir.IntType(size)), I64)
            # Empty inline assembly is an optimization barrier. Without it, LLVM merges the masks bit by bit.
            bits = builder.asm(ir.FunctionType(I64, [I64]), "", "=r,0", [bits], side_effect=False)
            mask = builder.or_(mask, builder.shl(bits, I64(start)))
        return mask

    return emit


def _emit_any_less_equal(builder: Any, left: Any, right: Any) -> Any:
    size = min(left.type.count, TARGET.register_bits // 32)
    register_pairs = [
        [emit_shuffle(builder, vector, vector, range(start, start + size)) for vector in (left, right)]
        for start in range(0, left.type.count, size)
    ]
    combined = functools.reduce(builder.or_, [builder.fcmp_ordered("<=", *pair) for pair in register_pairs])
    return builder.icmp_unsigned("!=", builder.bitcast(combined, ir.IntType(size)), ir.IntType(size)(0))


def _emit_not_equal(builder: Any, left: Any, right: Any) -> Any:
    ones, zeros = left.type([1.0] * left.type.count), left.type(None)
    return builder.select(builder.fcmp_unordered("!=", left, right), ones, zeros)


def emit_minimum(builder: Any, left: Any, right: Any) -> Any:
    """Return the elementwise minimum, which is `right` where either operand is NaN."""
    return builder.select(builder.fcmp_ordered("<", left, right), left, right)


def _emit_maximum(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


for _function, _emit in [
    (operator.add, ir.IRBuilder.fadd),
    (operator.iadd, ir.IRBuilder.fadd),
    (operator.sub, ir.IRBuilder.fsub),
    (operator.mul, ir.IRBuilder.fmul),
    (operator.imul, ir.IRBuilder.fmul),
    (operator.and_, ir.IRBuilder.and_),
    (operator.or_, ir.IRBuilder.or_),
    (operator.xor, ir.IRBuilder.xor),
    (operator.truediv, ir.IRBuilder.fdiv),
]:
    _register_operator(_function, _emit)
for _function, _predicate in (operator.le, "<="), (operator.ge, ">="), (operator.gt, ">"), (operator.lt, "<"):
    _register_operator(_function, _make_comparison_emitter(_predicate), types.int64)
_register_operator(abs, lambda builder, vector: emit_intrinsic(builder, "fabs", vector), arity=1)
_register_operator(math.sqrt, lambda builder, vector: emit_intrinsic(builder, "sqrt", vector), arity=1)


def _make_binary_function(emit: Callable[..., Any], return_type: Any = None) -> Any:
    """Return an intrinsic (left, right) that applies `emit` to a vector and a vector or scalar."""

    @intrinsic
    def function(_: Any, left: Any, right: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return emit(builder, values[0], _emit_cast(context, builder, values[1], right, left))

        return (return_type or left)(left, right), lower

    return function


minimum, maximum = _make_binary_function(emit_minimum), _make_binary_function(_emit_maximum)
any_less_equal = _make_binary_function(_emit_any_less_equal, types.boolean)  # One test for any number of float32 lanes.
not_equal = _make_binary_function(_emit_not_equal)  # 1.0 where the lanes differ, and 0.0 elsewhere.


def _make_reduction(emit: Callable[..., Any]) -> Any:
    """Return an intrinsic that reduces a vector to a scalar, by repeatedly combining its halves with `emit`."""

    @intrinsic
    def function(_: Any, vector: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            value = values[0]
            while value.type.count > 1:
                value = emit(builder, *emit_split(builder, value, 2))
            return builder.extract_element(value, I32(0))

        return vector.dtype(vector), lower

    return function


reduce_min, reduce_max, reduce_add = map(_make_reduction, (emit_minimum, _emit_maximum, ir.IRBuilder.fadd))


def _make_counter(predicate: str) -> Any:
    """Return an intrinsic that increments the integer lanes of `counts` where `vector <predicate> threshold`."""

    @intrinsic
    def function(_: Any, counts: Any, vector: Any, threshold: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            matches = builder.fcmp_ordered(predicate, values[1], emit_splat(builder, values[2], vector.count))
            return builder.sub(values[0], builder.sext(matches, values[0].type))

        return counts(counts, vector, vector.dtype), lower

    return function


count_if_greater, count_if_greater_equal = _make_counter(">"), _make_counter(">=")


@intrinsic
def where(_: Any, mask: Any, vector: Any, fill_value: Any) -> Any:
    """Return the lanes of `vector` whose bits are set in `mask`, and the scalar `fill_value` in the other lanes."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lane_mask = _emit_lane_mask(builder, values[0], vector.count)
        return builder.select(lane_mask, values[1], _emit_cast(context, builder, values[2], fill_value, vector))

    return vector(types.int64, vector, fill_value), lower


@intrinsic
def multiply_add(_: Any, left: Any, right: Any, addend: Any) -> Any:
    """Return `left * right + addend`, rounded once or twice depending on the CPU. Never use it for exact distances."""
    return left(left, right, addend), lambda _, builder, __, values: emit_intrinsic(builder, "fmuladd", *values)


def _make_bitwise_function(emit: Callable[..., Any]) -> Any:
    """Return an intrinsic that applies `emit(builder, bits, splat)` to the bit patterns of a float64 vector."""

    @intrinsic
    def function(_: Any, vector: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            bits_type = ir.VectorType(I64, vector.count)
            bits = emit(builder, builder.bitcast(values[0], bits_type), lambda value: bits_type([value] * vector.count))
            return builder.bitcast(bits, values[0].type)

        return vector(vector), lower

    return function


# Map a positive number to 2^52 plus its biased exponent field.
extract_exponent_field = _make_bitwise_function(
    lambda builder, bits, splat: builder.or_(builder.lshr(bits, splat(52)), splat(TWO_POW_52_BITS))
)
# Map 2^52 plus a biased exponent field to the power of two that has that field.
build_power_of_two = _make_bitwise_function(lambda builder, bits, splat: builder.shl(bits, splat(52)))


# Loads and stores.


def make_loader(dtype: Any, lane_count: int) -> Any:
    """Return an intrinsic (array, offset) that loads `lane_count` elements, converted to `dtype` unless it is None."""

    @intrinsic
    def function(_: Any, array: Any, offset: Any) -> Any:
        stored_type, result_type = VectorType(array.dtype, lane_count), VectorType(dtype or array.dtype, lane_count)

        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            pointer = emit_data_pointer(context, builder, array, values[0])
            value = emit_load(builder, pointer, values[1], context.get_value_type(stored_type))
            return _emit_cast(context, builder, value, stored_type, result_type)

        return result_type(array, types.intp), lower

    return function


load8, load16, load32 = (make_loader(types.float64, lane_count) for lane_count in (8, 16, 32))
load64 = make_loader(None, 64)
load8_int64, load16_int64, load32_int64 = (make_loader(types.int64, lane_count) for lane_count in (8, 16, 32))
load16_float32, load32_float32 = make_loader(types.float32, 16), make_loader(types.float32, 32)


def _make_store(dtype: Any) -> Any:
    """Return an intrinsic (array, offset, vector) that stores `vector` as `dtype`, or as `array.dtype` for None."""

    @intrinsic
    def function(_: Any, array: Any, offset: Any, vector: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
            value = _emit_cast(context, builder, values[2], vector, VectorType(dtype or array.dtype, vector.count))
            pointer = builder.gep(emit_data_pointer(context, builder, array, values[0]), [values[1]])
            builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)

        return types.none(array, types.intp, vector), lower

    return function


store, store_float32 = _make_store(None), _make_store(types.float32)


@intrinsic
def compress_store(_: Any, array: Any, offset: Any, vector: Any, mask: Any) -> Any:
    """Store contiguously the lanes of `vector` whose bits are set in `mask`. It may overwrite a full vector's width."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer, value = builder.gep(emit_data_pointer(context, builder, array, values[0]), [values[1]]), values[2]
        if TARGET.register_bits == 512:
            lane_mask = _emit_lane_mask(builder, values[3], vector.count)
            value = emit_intrinsic(builder, "experimental.vector.compress", value, lane_mask, value.type(ir.Undefined))
            builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)
            return
        for i in range(vector.count):  # Branchless: the next lane overwrites an unselected one.
            builder.store(builder.extract_element(value, I32(i)), pointer)
            pointer = builder.gep(pointer, [builder.and_(builder.lshr(values[3], I64(i)), I64(1))])

    return types.none(array, types.intp, vector, types.int64), lower


def _emit_row_pointers(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    """Return pointers to the rows `matrix[row_indices[:8]]`, for intrinsic arguments (matrix, row_indices, ...)."""
    matrix = context.make_array(signature.args[0])(context, builder, values[0])
    stride = cgutils.unpack_tuple(builder, matrix.shape)[1]
    indices = emit_data_pointer(context, builder, signature.args[1], values[1])
    return [builder.gep(matrix.data, [builder.mul(emit_load(builder, indices, I64(i), I64), stride)]) for i in range(8)]


@intrinsic
def gather_column(_: Any, matrix: Any, row_indices: Any, column_index: Any) -> Any:
    """Return `matrix[row_indices[:8], column_index]` as a float64 vector."""
    stored_type, result_type = VectorType(matrix.dtype, 8), VectorType(types.float64, 8)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value = context.get_value_type(stored_type)(None)
        for i, pointer in enumerate(_emit_row_pointers(context, builder, signature, values)):
            value = builder.insert_element(value, builder.load(builder.gep(pointer, [values[2]])), I32(i))
        return _emit_cast(context, builder, value, stored_type, result_type)

    return result_type(matrix, row_indices, types.intp), lower


@intrinsic
def gather_columns(_: Any, matrix: Any, row_indices: Any, column_index: Any) -> Any:
    """Return a tuple of `gather_column` for the four columns from `column_index`, using two 4 x 4 transposes."""
    stored_type, column_type = VectorType(matrix.dtype, 8), VectorType(types.float64, 8)
    result_type = types.UniTuple(column_type, 4)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointers = _emit_row_pointers(context, builder, signature, values)
        is_uint8 = matrix.dtype == types.uint8
        row_type = ir.VectorType(I32, 1) if is_uint8 else context.get_value_type(VectorType(matrix.dtype, 4))
        rows = [emit_load(builder, pointer, values[2], row_type) for pointer in pointers]
        if is_uint8:  # Four columns fit in one 32-bit word, so shifts and masks replace the transposes.
            words = emit_concat(builder, rows)
            byte_columns = [
                builder.and_(builder.lshr(words, words.type([8 * i] * 8)), words.type([255] * 8)) for i in range(4)
            ]
            columns = [builder.sitofp(column, context.get_value_type(column_type)) for column in byte_columns]
            return context.make_tuple(builder, result_type, columns)
        a, b, c, d = (emit_concat(builder, [rows[i], rows[i + 4]]) for i in range(4))
        columns = []
        for unpack_indices in ([0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]):
            ab, cd = emit_shuffle(builder, a, b, unpack_indices), emit_shuffle(builder, c, d, unpack_indices)
            for indices in ([0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15]):
                column = emit_shuffle(builder, ab, cd, indices)
                columns.append(_emit_cast(context, builder, column, stored_type, column_type))
        return context.make_tuple(builder, result_type, columns)

    return result_type(matrix, row_indices, types.intp), lower


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Prefetch the element of `array` at `offset` into the cache. An out-of-bounds `offset` is safe."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = builder.gep(emit_data_pointer(context, builder, array, values[0]), [values[1]])
        address = builder.bitcast(pointer, cgutils.voidptr_t)
        emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))

    return types.none(array, types.intp), lower


# Broadcasting, packing and extracting lanes.


@intrinsic
def splat8(_: Any, scalar: Any) -> Any:
    """Broadcast `scalar` to eight float64 lanes."""
    result_type = VectorType(types.float64, 8)
    return result_type(scalar), lambda context, builder, _, values: _emit_cast(
        context, builder, values[0], scalar, result_type
    )


@intrinsic(prefer_literal=True)
def pack_fields(_: Any, fields: Any, bits_per_field: Any) -> Any:
    """Pack `fields`, a tuple of integer-valued float64 vectors, into one or two 32-bit words per lane.

    `bits_per_field` must be a compile-time constant. The first field occupies the lowest bits.
    """
    lane_count, field_bits = fields[0].count, bits_per_field.literal_value
    result_type = VectorType(types.int32, lane_count * len(fields) * field_bits // 32)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def make_integer_type(bit_width: int) -> Any:
            return ir.VectorType(ir.IntType(bit_width), lane_count)

        words = make_integer_type(len(fields) * field_bits)(None)
        for i, field in enumerate(cgutils.unpack_tuple(builder, values[0])):
            integers = builder.fptosi(field, make_integer_type(64 if field_bits == 32 else 32))
            integers = builder.zext(builder.trunc(integers, make_integer_type(field_bits)), words.type)
            words = builder.or_(words, builder.shl(integers, words.type([i * field_bits] * lane_count)))
        return builder.bitcast(words, context.get_value_type(result_type))

    return result_type(fields, bits_per_field), lower


@intrinsic
def extract_lane(_: Any, vector: Any, index: Any) -> Any:
    """Return the lane of `vector` at `index`."""
    return vector.dtype(vector, types.intp), lambda _, builder, __, values: builder.extract_element(*values)


# Scalars and bit masks.


def _make_scalar_extremum(predicate: str) -> Any:
    """Return an intrinsic for `min` ("<") or `max` (">") of two scalars. Numba's own compile a function per use."""

    @intrinsic
    def function(typing_context: Any, left: Any, right: Any) -> Any:
        common_type = typing_context.unify_types(types.unliteral(left), types.unliteral(right))

        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            compare = builder.fcmp_ordered if isinstance(common_type, types.Float) else builder.icmp_signed
            return builder.select(compare(predicate, values[1], values[0]), values[1], values[0])

        return common_type(common_type, common_type), lower

    return function


scalar_min, scalar_max = _make_scalar_extremum("<"), _make_scalar_extremum(">")


@intrinsic
def count_trailing_zeros(_: Any, mask: Any) -> Any:
    """Return the index of the lowest set bit of `mask`, which must be nonzero."""
    return types.int64(types.int64), lambda _, builder, __, values: builder.cttz(values[0], cgutils.true_bit)


@intrinsic
def count_set_bits(_: Any, mask: Any) -> Any:
    """Return the number of set bits in `mask`."""
    return types.int64(types.int64), lambda _, builder, __, values: builder.ctpop(values[0])


@intrinsic
def make_prefix_mask(_: Any, lane_count: Any) -> Any:
    """Return a mask with the low `lane_count` bits set, or with all bits set if `lane_count` >= 64."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        mask = builder.sub(builder.shl(I64(1), values[0]), I64(1))
        return builder.select(builder.icmp_signed(">=", values[0], I64(64)), I64(-1), mask)

    return types.int64(types.int64), lower
