"""Vectorized exponentiation and population count.

`power` uses only basic arithmetic, so it is several times faster than the C library's and identical on every CPU.
Population counts use `vpopcntq` where the CPU has it.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from nearkin.runtime.cpu import FEATURES
from nearkin.runtime.jit import cold_function, inline
from nearkin.simd.targets import TARGET
from nearkin.simd.vector import (
    I64,
    TWO_POW_52_BITS,
    Vector,
    VectorType,
    build_power_of_two,
    emit_call,
    emit_concat,
    emit_intrinsic,
    emit_split,
    extract_exponent_field,
    maximum,
    minimum,
    not_equal,
)

# A bound on the combined relative error of a few calls of `power`, each of which contributes at most 2e-13.
MAX_POWER_RELATIVE_ERROR = 1e-12

# Adding this to a small float64 rounds it to an integer, and leaves its biased exponent field in the low mantissa bits.
_EXPONENT_MAGIC = 2.0**52 + 1023

# Taylor coefficients, highest degree first: log2((1 + s) / (1 - s)) / s in s^2 for |s| < 0.18, and 2^x for |x| <= 0.5.
_LOG2_COEFFICIENTS = np.array([2 / math.log(2) / n for n in range(19, 0, -2)])
_EXP2_COEFFICIENTS = np.array([math.log(2) ** n / math.factorial(n) for n in range(12, -1, -1)])

# Without `vpopcntq`, AVX2 accumulates a count per byte, which could overflow after more than 31 words.
_USE_BYTE_COUNTS = TARGET.register_bits > 128 and "+avx512vpopcntdq" not in FEATURES
MAX_BIT_COUNT_WORDS = 31


@cold_function
def power(base: Vector, exponent: float) -> Vector:
    """Return `base ** exponent` for 0 <= base <= 1e151 and exponent > 0. Integer exponents use repeated squaring."""
    result, remaining_exponent = base, np.int64(exponent) - 1
    if remaining_exponent + 1 != exponent:
        return _exp2(_log2(base) * exponent) * not_equal(base, 0.0)
    while remaining_exponent:
        if remaining_exponent & 1:
            result *= base
        base *= base
        remaining_exponent >>= 1
    return result


@inline
def _evaluate_polynomial(coefficients: np.ndarray, x: Vector) -> Vector:
    result = x * coefficients[0] + coefficients[1]
    for i in range(2, len(coefficients)):
        result = result * x + coefficients[i]
    return result


@inline
def _log2(x: Vector) -> Vector:
    x = maximum(x * 2.0**64, 2.0**-1020)  # Scale out of the subnormal range.
    exponent_field = extract_exponent_field(x * math.sqrt(2))
    nearest_power = build_power_of_two(exponent_field)
    s = (x - nearest_power) / (x + nearest_power)
    return s * _evaluate_polynomial(_LOG2_COEFFICIENTS, s * s) + (exponent_field - (_EXPONENT_MAGIC + 64))


@inline
def _exp2(x: Vector) -> Vector:
    x = minimum(maximum(x, -1100.0), 1100.0)
    # The integer part is split between two factors, so that the result can overflow or underflow correctly.
    first_field = x * 0.5 + _EXPONENT_MAGIC
    second_field = x - (first_field - _EXPONENT_MAGIC) + _EXPONENT_MAGIC
    return (
        _evaluate_polynomial(_EXP2_COEFFICIENTS, x - (first_field - _EXPONENT_MAGIC) - (second_field - _EXPONENT_MAGIC))
        * build_power_of_two(first_field)
        * build_power_of_two(second_field)
    )


@intrinsic
def add_bit_counts(_: Any, partial_counts: Any, words: Any) -> Any:
    """Add the population count of each 64-bit lane of `words` to `partial_counts`. See `finish_bit_counts`."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        count_type = ir.VectorType(ir.IntType(8), 8 * words.count) if _USE_BYTE_COUNTS else values[0].type
        counts, bits = (builder.bitcast(value, count_type) for value in values)
        return builder.bitcast(builder.add(counts, emit_intrinsic(builder, "ctpop", bits)), values[0].type)

    return partial_counts(partial_counts, words), lower


@intrinsic
def finish_bit_counts(_: Any, partial_counts: Any) -> Any:
    """Convert `partial_counts`, accumulated over at most MAX_BIT_COUNT_WORDS words, to float64 totals."""
    lane_count = partial_counts.count
    result_type = VectorType(types.float64, lane_count)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        counts = values[0]
        if _USE_BYTE_COUNTS:
            i64x4, i8x32 = ir.VectorType(I64, 4), ir.VectorType(ir.IntType(8), 32)
            sums = [
                emit_call(builder, "llvm.x86.avx2.psad.bw", i64x4, builder.bitcast(register, i8x32), i8x32(None))
                for register in emit_split(builder, counts, lane_count // 4)
            ]
            counts = emit_concat(builder, sums)
        # With a small integer n in its low mantissa bits, the float64 2^52 becomes 2^52 + n.
        floats = builder.bitcast(
            builder.or_(counts, counts.type([TWO_POW_52_BITS] * lane_count)), context.get_value_type(result_type)
        )
        return builder.fsub(floats, floats.type([2.0**52] * lane_count))

    return result_type(partial_counts), lower
