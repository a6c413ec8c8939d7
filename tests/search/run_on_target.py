"""Check edge-case searches on the SIMD target named by argv[1], emulating its instructions in portable IR."""

import runpy
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from llvmlite import ir

TARGET_NAME = sys.argv[1]

if TARGET_NAME != "PORTABLE":  # PORTABLE is selected as a user would select it, with NUMBA_CPU_NAME.
    # Other modules read TARGET at import time, so this module must be replaced before they are imported.
    namespace = runpy.run_path(str(Path(find_spec("nearkin").origin).parent / "simd/targets.py"))
    sys.modules["nearkin.simd.targets"] = SimpleNamespace(**namespace | {"TARGET": namespace[TARGET_NAME]})


def emulate_instruction(tile, name, element_type, *arguments):
    """Replace `TileEmitter.emit_instruction` with portable IR that follows the vendor's definition of `name`."""
    builder, result_type, vector_bits = tile.builder, tile.make_vector_type(element_type), 32 * tile.target.tile_rows

    def extend_to_i32(value, lane_bits, is_signed):
        lane_count = vector_bits // lane_bits
        value = builder.bitcast(value, ir.VectorType(ir.IntType(lane_bits), lane_count))
        return (builder.sext if is_signed else builder.zext)(value, ir.VectorType(ir.IntType(32), lane_count))

    def sum_products(lane_bits, group_size, signedness):
        operands = zip(arguments[-2:], signedness, strict=True)
        factors = (extend_to_i32(value, lane_bits, is_signed) for value, is_signed in operands)
        return tile.sum_adjacent_lanes(builder.mul(*factors), group_size)

    if "pmadd.ub.sw" in name:
        sums = sum_products(8, 2, (False, True))
        for predicate, limit in (">", 32767), ("<", -32768):
            limits = sums.type([limit] * sums.type.count)
            sums = builder.select(builder.icmp_signed(predicate, sums, limits), limits, sums)
        return builder.trunc(sums, result_type)
    if "pmadd.wd" in name:
        return sum_products(16, 2, (True, True))
    if "psad.bw" in name:
        differences = builder.sub(*(extend_to_i32(value, 8, False) for value in arguments))
        is_negative = builder.icmp_signed("<", differences, differences.type(None))
        magnitudes = builder.select(is_negative, builder.neg(differences), differences)
        return builder.zext(tile.sum_adjacent_lanes(magnitudes, 8), result_type)
    return builder.add(arguments[0], sum_products(8, 4, ("sdot" in name, "udot" not in name)))


def main():
    from search_cases import DISTRIBUTIONS, run_case
    from search_oracle import assert_matches_oracle

    from nearkin import Index
    from nearkin.simd import targets, tiles

    assert getattr(targets, TARGET_NAME) == tiles.TARGET
    tiles.TileEmitter.emit_instruction = emulate_instruction
    rng = np.random.default_rng(0)
    for generate_rows in DISTRIBUTIONS.values():
        for column_count in 5, 64, 141:
            rows, queries = np.split(generate_rows(rng, (405, column_count)), [400])
            for metric in "euclidean", "manhattan", "chebyshev":
                assert_matches_oracle(rows, queries, Index(rows, metric, engine="scan").query(queries, 3), metric)
    for seed in range(60 if TARGET_NAME == "PORTABLE" else 0):
        run_case(seed)


main()
