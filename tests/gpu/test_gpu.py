"""The GPU engine needs PyTorch and Triton. All but the first two tests skip without them."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import nearkin
from nearkin.search import factory

requires_gpu_extra = pytest.mark.skipif(not (find_spec("torch") and find_spec("triton")), reason="needs nearkin[gpu]")


@pytest.mark.parametrize("name", ["NearestNeighbors", "AutoKNNRegressor"])
def test_fit_without_gpu_extra_names_missing_packages(monkeypatch, name):
    monkeypatch.setattr(factory, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match=r"torch and triton.*\[gpu\]"):
        getattr(nearkin, name)(engine="gpu").fit([[0], [1]], [0, 1])


def test_index_rejects_unsupported_metric():
    with pytest.raises(ValueError, match="Euclidean, cosine or Manhattan"):
        nearkin.Index([[0]], "chebyshev", engine="gpu")


@requires_gpu_extra
def test_index_without_device_raises(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(ValueError, match="NVIDIA GPU"):
        nearkin.Index([[0]], engine="gpu")


@requires_gpu_extra
@pytest.mark.parametrize("filename", ["kernel_checks.py", "compile_checks.py"])
def test_checks_pass_in_subprocess(filename):
    command = [sys.executable, "-m", "pytest", "-x", "-n0", str(Path(__file__).with_name(filename))]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stdout[-3000:]
