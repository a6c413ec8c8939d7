"""Compile the tiles for each SIMD target, and check each target's results with emulated instructions."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import llvmlite.binding as llvm
import pytest
from llvmlite import ir

from nearkin.simd import targets, tiles

X86_TRIPLE, ARM_TRIPLE = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"


@pytest.mark.parametrize(
    ("triple", "cpu_name", "features", "target_name", "dot_instruction", "abs_diff_instruction"),
    [
        (X86_TRIPLE, "znver2", "+avx2", "avx2-winograd", "vpmaddubsw", "vpsadbw"),
        (X86_TRIPLE, "znver3", "+avx2,-avxvnni", "avx2", "vpmaddubsw", "vpsadbw"),
        (X86_TRIPLE, "alderlake", "+avx2,+avxvnni", "avx-vnni", "vpdpbusd", "vpsadbw"),
        (X86_TRIPLE, "znver4", "+avx2,+avx512bw,+avx512vnni", "avx512-vnni", "vpdpbusd", "vpsadbw"),
        (ARM_TRIPLE, "neoverse-n1", "+neon,+dotprod", "neon", "sdot", "udot"),
        (ARM_TRIPLE, "cortex-a53", "+neon", "portable", "mul", "uabd"),
    ],
)
def test_emit_tile_compiles_to_expected_instructions(
    triple, cpu_name, features, target_name, dot_instruction, abs_diff_instruction
):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        machine = llvm.Target.from_triple(triple).create_target_machine(cpu_name, features)
    except RuntimeError:
        pytest.skip("LLVM was built without this architecture")
    target = targets.select_target(cpu_name, features)
    assert target.name == target_name
    for operation, instruction in (
        (tiles.INT8_DOT, dot_instruction),
        (tiles.ABS_DIFF_SUM, abs_diff_instruction),
        (tiles.ABS_DIFF_MAX, "max"),
    ):
        module, word_pointer_type = ir.Module(), ir.IntType(32).as_pointer()
        result_type = ir.VectorType(ir.FloatType(), target.tile_rows * target.tile_queries)
        function = ir.Function(
            module,
            ir.FunctionType(result_type, [word_pointer_type] * (1 + target.tile_queries) + [ir.IntType(64)]),
            "tile",
        )
        builder = ir.IRBuilder(function.append_basic_block())
        row_pointer, *query_pointers, column_count = function.args
        builder.ret(
            tiles.emit_tile(operation, tiles.TileEmitter(builder, target, row_pointer, query_pointers, column_count))
        )
        assert instruction in machine.emit_assembly(llvm.parse_assembly(str(module)))


def test_query_matches_oracle_on_every_target(tmp_path):
    target_names = ["PORTABLE", "NEON", "VNNI_512", "AVX2", "WINOGRAD"]

    def run_on_target(name):
        python_path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
        environment = {"NUMBA_CACHE_DIR": str(tmp_path / name), "PYTHONPATH": python_path}
        if name == "PORTABLE":
            environment["NUMBA_CPU_NAME"] = "generic"
        script = Path(__file__).with_name("run_on_target.py")
        return subprocess.run([sys.executable, script, name], env=os.environ | environment, capture_output=True)

    non_host_names = [name for name in target_names if getattr(targets, name) != targets.TARGET]
    with ThreadPoolExecutor(2) as pool:
        for name, result in zip(non_host_names, pool.map(run_on_target, non_host_names), strict=True):
            assert result.returncode == 0, f"{name}: {result.stderr.decode()}"
