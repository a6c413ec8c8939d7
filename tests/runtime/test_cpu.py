"""Detection and use of the CPU features that LLVM does not report."""

import numpy as np
import pytest

from nearkin.runtime import cpu, jit


@pytest.mark.parametrize(
    ("extensions", "configured_cpu_name", "expected"),
    [
        ({"baseline": ["NEON", "ASIMD"], "found": ["ASIMDHP", "ASIMDDP"]}, None, ["+dotprod"]),
        ({"baseline": ["NEON", "ASIMD", "ASIMDDP"]}, None, ["+dotprod"]),
        ({"baseline": ["NEON", "ASIMD"], "not found": ["ASIMDDP"]}, None, []),
        ({"found": ["ASIMDDP"]}, "generic", []),
    ],
)
def test_detect_extra_features_reports_dotprod_from_numpy(monkeypatch, extensions, configured_cpu_name, expected):
    monkeypatch.setattr(np, "show_config", lambda mode: {"SIMD Extensions": extensions})
    monkeypatch.setattr("numba.core.config.CPU_NAME", configured_cpu_name)
    assert cpu.detect_extra_features() == expected


def test_function_attributes_apply_to_kernels_and_callees(monkeypatch):
    attribute = f'"target-features"="{cpu.FEATURES}"'
    monkeypatch.setattr(cpu, "FUNCTION_ATTRIBUTES", (attribute,))
    double = jit.cold_function(lambda x: 2 * x)
    kernel = jit.kernel(lambda x: double(x) + 1)
    assert kernel(3) == 7
    (llvm_ir,) = kernel.inspect_llvm().values()
    attribute_groups = [line for line in llvm_ir.splitlines() if line.startswith("attributes") and attribute in line]
    assert {"noinline" in group for group in attribute_groups} == {True, False}
