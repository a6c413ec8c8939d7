"""Describe how each CPU family multiplies bytes, and the limits on quantized codes that keep its dot products exact.

A *step* is eight columns: two 32-bit words, A and B, of four signed codes each.

x86 multiplies unsigned by signed bytes, so rows are stored with an `offset`, and a *bias* term cancels its effect.
AVX2 adds two adjacent products with saturation, and then accumulates in 16-bit lanes: one for columns 0, 1, 4, 5 of
each step and one for the rest. A lane may wrap around provided that its true sum fits, and it is widened after each
*span* of columns. By Cauchy-Schwarz:

- If each pair of adjacent codes has a norm of at most P, and the offset is P, the sum of a pair of products is at most
  (1 + sqrt 2) P^2, which fits in 16 bits for P = 116.
- If the codes that share a lane within a span have a norm of at most 181, the lane's true sum is below 2^15.

Other targets accumulate in 32 bits. Each code is at most 127, and with both norms below 2^15 the sum is below 2^31.

CPUs with a single integer multiplier use Winograd's identity, which replaces half of the multiplications by two
additions each: for a row x and a query q, (xA + qB) . (xB + qA) = x . q + xA . xB + qA . qB, and the last two terms
are folded into the biases. The sums x + q must satisfy the bound P, so x and q are each limited to P / 2.
"""

from typing import NamedTuple

from nearkin.runtime import cpu


class SimdTarget(NamedTuple):
    """The instruction set, quantization limits and tile shape for one CPU family."""

    name: str
    register_bits: int  # The width of a vector register.
    offset: int  # Added to the codes of rows to make them unsigned.
    max_pair_norm: int | None = None  # The bound on two adjacent codes, or None if products accumulate in 32 bits.
    max_lane_norm: int = 2**15 - 1  # The bound on the codes that share an accumulator lane within a span.
    span_columns: int = 1 << 20  # The number of columns after which accumulators are widened.
    tile_rows: int = 16  # A power of two. A tile's accumulators occupy about half of the registers.
    tile_queries: int = 4
    relative_scan_cost: float = 2.5  # The cost ratio of a scan to a tree search, normalized to 1 for AVX-512 VNNI.


PORTABLE = SimdTarget(name="portable", register_bits=128, offset=128)
NEON = SimdTarget(name="neon", register_bits=128, offset=0)
AVX2 = SimdTarget(name="avx2", register_bits=256, offset=116, max_pair_norm=116, max_lane_norm=181, span_columns=64)
WINOGRAD = SimdTarget(
    name="avx2-winograd", register_bits=256, offset=116, max_pair_norm=58, max_lane_norm=181, span_columns=128
)
VNNI_256 = SimdTarget(name="avx-vnni", register_bits=256, offset=128, relative_scan_cost=1.5)
VNNI_512 = SimdTarget(name="avx512-vnni", register_bits=512, offset=128, tile_rows=64, relative_scan_cost=1.0)

SINGLE_MULTIPLIER_CPUS = {"znver1", "znver2", "haswell", "broadwell"}

# Up to this many columns, the rounding error of quantization stays well below `max_lane_norm`.
MAX_QUANTIZED_COLUMNS = 1 << 18


def select_target(cpu_name: str, features: str) -> SimdTarget:
    """Return the fastest target for LLVM's `cpu_name` and comma-separated `features`."""
    enabled = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    if {"avx512vnni", "avx512bw"} <= enabled:
        return VNNI_512
    if "avxvnni" in enabled:
        return VNNI_256
    if "avx2" in enabled:
        return WINOGRAD if cpu_name in SINGLE_MULTIPLIER_CPUS else AVX2
    return NEON if "dotprod" in enabled else PORTABLE


# This follows Numba's target rather than the host CPU, so NUMBA_CPU_NAME=generic selects PORTABLE.
TARGET = select_target(cpu.NAME, cpu.FEATURES)
