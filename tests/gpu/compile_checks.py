"""Compile every kernel of a search for each supported architecture, with no GPU, and check the machine code.

This replaces Triton's driver, so test_gpu.py runs this file in a subprocess.
"""

import re
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from nearkin.search.distance import FINISH_IDENTITY, TERM_ABSOLUTE, TERM_SQUARED, DistanceFormula, ScaledMatrix
from nearkin.search.engines.gpu import pipeline
from nearkin.search.engines.gpu.quantize import fit_quantizer
from nearkin.search.results import KnnResult

# The shared memory that one program may have on sm_86 and sm_89, which have the least.
MAX_SHARED_BYTES = 99 * 1024


@pytest.fixture(params=[80, 89, 90])  # such as an A100, an L4 and an H100
def capability(request, monkeypatch):
    driver = SimpleNamespace(
        get_current_device=lambda: request.param,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", request.param, 32),
    )
    triton.runtime.driver.set_active(driver)
    monkeypatch.setattr(pipeline, "get_multiprocessor_count", lambda device: 100)
    return request.param


def compile_search(monkeypatch, rows, term, query_count):
    """Return the kernels that a search launches, by name. None of them runs."""
    kernels = {}

    def compile_kernel(function, grid, *arguments, **options):
        kernels[function.__name__] = function.warmup(*arguments, grid=grid, **options)

    monkeypatch.setattr(triton.JITFunction, "__getitem__", lambda self, grid: partial(compile_kernel, self, grid))
    monkeypatch.setattr(pipeline, "download_tensor", lambda tensor: torch.zeros_like(tensor).numpy())
    quantizer = fit_quantizer(rows, term == TERM_SQUARED, torch.device("cpu"))
    context = pipeline.SearchContext(
        shard=pipeline.build_shard(rows, quantizer),
        quantizer=quantizer,
        formula=DistanceFormula(term, FINISH_IDENTITY),
        max_candidates=1000,
        thread_count=1,
    )
    pipeline.search_batch(context, rows.values[:query_count], np.ones(query_count), KnnResult.empty(query_count, 3))
    return kernels


@pytest.mark.parametrize(
    ("term", "column_count", "dtype", "is_scaled", "query_count"),
    [
        (TERM_SQUARED, 126, "f4", True, 300),
        (TERM_SQUARED, 3, "u1", False, 1),
        (TERM_SQUARED, 768, "f4", False, 300),
        (TERM_ABSOLUTE, 64, "f8", False, 300),
    ],
)
def test_kernels_compile_to_expected_instructions(
    monkeypatch, capability, term, column_count, dtype, is_scaled, query_count
):
    rows = ScaledMatrix(np.ones((300, column_count), dtype), *np.ones((2, 300 * is_scaled)))
    kernels = compile_search(monkeypatch, rows, term, query_count)
    tensor_instruction = "IGMMA" if capability == 90 else "IMMA"
    assert (tensor_instruction if term == TERM_SQUARED else "VABSDIFF4") in kernels["filter_rows"].asm["sass"]
    assert not re.search(r"\b(STL|LDL)\b", kernels["filter_rows"].asm["sass"]), "registers spill"
    assert "DADD" in kernels["compute_distances"].asm["sass"]
    assert "DFMA" not in kernels["compute_distances"].asm["sass"]
    assert max(kernel.metadata.shared for kernel in kernels.values()) <= MAX_SHARED_BYTES
