"""The kernel cache never returns code that was compiled for other sources, types, CPUs or versions."""

import ast
import importlib
import os
import shutil
import subprocess
import sys
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from importlib.util import resolve_name
from pathlib import Path

import pytest

import nearkin
from nearkin.runtime import kernel_cache
from nearkin.runtime.kernel_cache import SourceSnapshot

MODULE_SOURCES = {
    "__init__": "",
    "factor": "FACTOR = 2",
    "intermediate": "from .factor import FACTOR",
    "unrelated": "",
    "kernels": """
from nearkin.runtime.jit import kernel
from sample_package import intermediate

@kernel
def scale(x):
    return intermediate.FACTOR * x

@kernel
def get_first(pair):
    return pair.first
""",
}
Pair = namedtuple("Pair", "first second")


class SamplePackage:
    """A small package of kernels, with its own cache directory."""

    def __init__(self, parent, monkeypatch):
        self.directory, self.monkeypatch, self.cache_misses = parent / "sample_package", monkeypatch, []
        self.directory.mkdir()
        for name, source in MODULE_SOURCES.items():
            self.write_module(name, source)
        monkeypatch.syspath_prepend(parent)
        monkeypatch.setattr(sys, "dont_write_bytecode", True)
        monkeypatch.setattr("numba.core.config.CACHE_DIR", str(parent / "cache"))
        monkeypatch.setattr(kernel_cache, "_get_cache_directory", kernel_cache._get_cache_directory.__wrapped__)
        monkeypatch.setattr(kernel_cache, "log_compilation_notice", lambda: self.cache_misses.append(1))

    def write_module(self, name, source):
        (self.directory / f"{name}.py").write_text(source)

    def import_kernels(self):
        """Import the package from scratch, as a new process would, and return its `kernels` module."""
        for name in [name for name in sys.modules if name.partition(".")[0] == "sample_package"]:
            del sys.modules[name]
        self.monkeypatch.setattr(kernel_cache, "_SOURCE_SNAPSHOT", SourceSnapshot(self.directory))
        self.cache_misses.clear()
        return importlib.import_module("sample_package.kernels")

    def run_kernel(self, x=10):
        """Return `scale(x)` after a fresh import, and whether the kernel missed the cache."""
        return self.import_kernels().scale(x), bool(self.cache_misses)

    def list_entries(self):
        return sorted(kernel_cache._get_cache_directory().iterdir())


@pytest.fixture
def package(tmp_path, monkeypatch):
    package = SamplePackage(tmp_path, monkeypatch)
    assert [package.run_kernel(), package.run_kernel()] == [(20, True), (20, False)]
    return package


def test_cache_is_invalidated_only_by_imported_modules(package):
    package.write_module("unrelated", "FACTOR = 5")
    assert package.run_kernel() == (20, False)
    package.write_module("factor", "FACTOR = 3")
    assert [package.run_kernel(), package.run_kernel()] == [(30, True), (30, False)]


def test_cache_does_not_save_stale_code_after_sources_change(package):
    stale_kernels = package.import_kernels()
    package.write_module("factor", "FACTOR = 3")
    assert stale_kernels.scale(0.5) == 1
    assert package.run_kernel(0.5) == (1.5, True)


def test_cache_does_not_load_stale_code_after_failed_write(package, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError("No space left on device")

    initial_entries = package.list_entries()
    package.write_module("factor", "FACTOR = 3")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    assert [package.run_kernel(), package.run_kernel()] == [(30, True), (30, True)]
    assert package.list_entries() == initial_entries


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("nearkin.runtime.cpu.NAME", "another"),
        ("nearkin.runtime.cpu.FEATURES", "+another"),
        ("numba.core.config.BOUNDSCHECK", 2),
        ("numba.__version__", "99"),
        ("llvmlite.__version__", "99"),
        ("sys.version", "3.99"),
    ],
)
def test_cache_key_includes_cpu_settings_and_versions(package, name, value):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(name, value)
        assert [package.run_kernel(), package.run_kernel()] == [(20, True), (20, False)]
    assert package.run_kernel() == (20, False)


def test_cache_key_includes_named_tuple_field_order(package, monkeypatch):
    assert package.import_kernels().get_first(Pair(first=1, second=2)) == 1
    monkeypatch.setitem(globals(), "Pair", namedtuple("Pair", "second first"))
    assert package.import_kernels().get_first(Pair(first=1, second=2)) == 1
    assert len(package.list_entries()) == 3


@pytest.mark.parametrize(
    "corrupt", [lambda data: b"", lambda data: data[:-9], lambda data: data.replace(b"ELF", b"elf")]
)
def test_cache_replaces_corrupt_entry(package, corrupt):
    (entry,) = package.list_entries()
    entry.write_bytes(corrupt(entry.read_bytes()) + b"\0")
    assert [package.run_kernel(), package.run_kernel()] == [(20, True), (20, False)]


def test_cache_rejects_entry_copied_to_another_name(package):
    (old_entry,) = package.list_entries()
    package.write_module("factor", "FACTOR = 3")
    package.run_kernel()
    (new_entry,) = set(package.list_entries()) - {old_entry}
    shutil.copy(old_entry, new_entry)
    assert package.run_kernel() == (30, True)


def test_cache_evicts_oldest_entries_above_max_bytes(package, monkeypatch):
    monkeypatch.setattr(kernel_cache, "MAX_BYTES", 2.5 * package.list_entries()[0].stat().st_size)
    for factor in 3, 4, 5:
        package.write_module("factor", f"FACTOR = {factor}")
        package.run_kernel()
    assert len(package.list_entries()) == 2
    assert package.run_kernel() == (50, False)


def test_kernel_recompiles_without_writable_cache_directory(package, monkeypatch):
    def raise_permission_error(self):
        raise PermissionError

    monkeypatch.setattr("numba.core.caching._CacheLocator.ensure_cache_path", raise_permission_error)
    assert [package.run_kernel(), package.run_kernel()] == [(20, True), (20, True)]


def test_cache_loads_entry_written_by_first_miss_callback(package, monkeypatch):
    package.run_kernel()
    (entry,) = package.list_entries()
    content = entry.read_bytes()
    entry.unlink()
    monkeypatch.setattr(kernel_cache.KernelCache, "on_first_miss", lambda: entry.write_bytes(content))
    scale = package.import_kernels().scale
    assert scale(10) == 20
    assert sum(scale.stats.cache_hits.values()) == 1
    assert kernel_cache.KernelCache.on_first_miss is None


def test_find_imports_includes_every_import_found_by_ast():
    root = Path(nearkin.__file__).parent
    snapshot = SourceSnapshot(root)
    name_by_path = {path: ".".join(path.relative_to(root.parent).with_suffix("").parts) for path in root.rglob("*.py")}
    modules = {name.removesuffix(".__init__") for name in name_by_path.values()}
    for path, name in name_by_path.items():
        imported = set()
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                parent = resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0])
                imported |= {parent, *(f"{parent}.{alias.name}" for alias in node.names)}
        assert imported & modules <= snapshot.find_imports(name.removesuffix(".__init__")), name


def test_only_first_process_per_cpu_target_compiles(tmp_path):
    script = "import sys, nearkin; print(nearkin.Index([[0], [3]]).query([[1]], 1)[0], 'sklearn' in sys.modules)"

    def run_process(cpu_variables):
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), **cpu_variables}
        result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, timeout=300)
        assert result.stdout == b"[[1.]] False\n", result.stderr
        return result.stderr

    with ThreadPoolExecutor(2) as pool:
        cold_stderr, warm_stderr = ([*pool.map(run_process, [{}, {"NUMBA_CPU_NAME": "generic"}])] for _ in range(2))
    assert [output.count(b"Compiling") for output in cold_stderr] == [1, 1]
    assert warm_stderr == [b"", b""]
    assert len([*tmp_path.rglob("search_tree-*")]) == 2
