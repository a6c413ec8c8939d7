"""Cache the machine code of kernels on disk.

This replaces Numba's cache, which can return stale code: its index file can become inconsistent, and it tracks only a
kernel's own source file, not the functions and constants that the kernel imports.

There is no index here. An entry is one file, written atomically and named by a hash of everything that its code depends
on, so processes of any version and CPU can share a directory without locking. The file starts with a checksum of its
name and payload. Any error counts as a cache miss, since recompiling is always correct.
"""

import contextlib
import functools
import hashlib
import logging
import pickle
import re
import sys
from collections.abc import Callable
from importlib.util import resolve_name
from pathlib import Path
from typing import Any, ClassVar

import llvmlite
import numba
import numpy as np
from numba.core import config, serialize
from numba.core.caching import CompileResultCacheImpl
from numba.core.compiler import CompileResult

from nearkin._atomic_file import open_atomic
from nearkin.runtime import cpu

# The oldest entries are evicted above this size. It fits every kernel for a few versions or CPU models.
MAX_BYTES = 128 << 20

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_CODEGEN_SETTINGS = ("OPT", "BOUNDSCHECK", "LOOP_VECTORIZE", "SLP_VECTORIZE", "DEBUGINFO_DEFAULT")

# Using `ast` would double the time to load kernels. A test checks that this pattern finds every import that `ast` does.
_IMPORT_PATTERN = re.compile(rb"from ([\w.]+) import (\([^)]*\)|.*)")


class SourceSnapshot:
    """The source files of a package at import time. An upgrade may replace them while the process runs."""

    def __init__(self, package_directory: Path) -> None:
        self._paths = {
            ".".join(path.parts[len(package_directory.parts) - 1 :]).removesuffix(".py").removesuffix(".__init__"): path
            for path in package_directory.rglob("*.py")
        }
        self._sources = {module: path.read_bytes() for module, path in self._paths.items()}
        self._imports: dict[str, set[str]] = {}
        self._digests: dict[str, str] = {}

    def find_imports(self, module: str) -> set[str]:
        """Return the modules of the package that `module` imports directly."""
        if module not in self._imports:
            package = module if self._paths[module].stem == "__init__" else module.rpartition(".")[0]
            imported = set()
            for from_clause, names in _IMPORT_PATTERN.findall(self._sources[module]):
                parent = resolve_name(from_clause.decode(), package)
                imported |= {parent, *(f"{parent}.{name}" for name in re.findall(r"\w+", names.decode()))}
            self._imports[module] = imported & self._paths.keys()
        return self._imports[module]

    def compute_digest(self, module: str) -> str:
        """Hash `module` and its transitive imports. Raise OSError if any of them has changed since the snapshot."""
        if module not in self._digests:
            dependencies = [module]
            for importer in dependencies:
                dependencies += sorted(self.find_imports(importer).difference(dependencies))
            if any(self._paths[name].read_bytes() != self._sources[name] for name in dependencies):
                raise OSError(f"The sources of {module} changed after import, so the running version is unknown.")
            self._digests[module] = hashlib.sha256(b"\0".join(self._sources[name] for name in dependencies)).hexdigest()
        return self._digests[module]


_SOURCE_SNAPSHOT = SourceSnapshot(Path(__file__).parents[1])


class KernelCache:
    """The cache entries of one kernel. The public methods are the interface that Numba's dispatcher calls."""

    # An optional callback that populates the cache faster than on-demand compilation. It is called at most once.
    on_first_miss: ClassVar[Callable[[], object] | None] = None

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    @property
    def cache_path(self) -> str:
        return str(_get_cache_directory())

    def load_overload(self, signature: Any, context: Any) -> CompileResult | None:
        if (compiled := self._load_entry(signature, context)) is not None:
            return compiled
        log_compilation_notice()
        populate_cache, KernelCache.on_first_miss = KernelCache.on_first_miss, None
        if populate_cache is not None and find_writable_cache_directory() is not None:
            populate_cache()
        return self._load_entry(signature, context)

    def save_overload(self, signature: Any, compiled: CompileResult) -> None:
        if compiled.library.has_dynamic_globals:  # The code embeds addresses that are valid only in this process.
            return
        with contextlib.suppress(Exception):
            entry_path = self._get_entry_path(signature)
            payload = serialize.dumps(compiled._reduce())
            entry_path.parent.mkdir(parents=True, exist_ok=True)
            with open_atomic(entry_path) as file:
                file.write(_compute_checksum(entry_path, payload) + payload)
            _evict_oldest_entries(entry_path.parent)

    def _load_entry(self, signature: Any, context: Any) -> CompileResult | None:
        with contextlib.suppress(Exception):
            entry_path = self._get_entry_path(signature)
            content = entry_path.read_bytes()
            checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
            if checksum == _compute_checksum(entry_path, payload):
                # Numba's cache would first load all of Numba's implementations, which takes 0.5 s.
                return CompileResult._rebuild(context, *pickle.loads(payload))
        return None

    def _get_entry_path(self, signature: Any) -> Path:
        function = self.function
        key = (
            _SOURCE_SNAPSHOT.compute_digest(function.__module__),
            (function.__qualname__, function.__code__.co_firstlineno),
            serialize.dumps([cell.cell_contents for cell in function.__closure__ or ()]),
            [_describe_type(argument_type) for argument_type in signature],
            (cpu.TRIPLE, cpu.NAME, cpu.FEATURES),
            (sys.version, numba.__version__, llvmlite.__version__, np.__version__),
            [getattr(config, setting) for setting in _CODEGEN_SETTINGS],
        )
        return _get_cache_directory() / f"{function.__name__}-{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}"


def _describe_type(numba_type: Any) -> object:
    """Return a cache key for `numba_type`. Its name alone omits a named tuple's module and field names."""
    if not isinstance(numba_type, numba.types.BaseTuple):
        return str(numba_type)
    item_keys = [_describe_type(item_type) for item_type in numba_type]
    return getattr(numba_type, "instance_class", tuple), getattr(numba_type, "fields", ()), item_keys


def _compute_checksum(entry_path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(entry_path.name.encode() + payload).digest()


@functools.cache
def _get_cache_directory() -> Path:
    """Return a directory under the first writable one of `NUMBA_CACHE_DIR`, the package and the user's cache."""
    return Path(CompileResultCacheImpl(_compute_checksum).locator.get_cache_path()) / "kernels"


def find_writable_cache_directory() -> Path | None:
    """Return the cache directory, or None if no location is writable."""
    try:
        return _get_cache_directory()
    except RuntimeError:
        return None


def _evict_oldest_entries(directory: Path) -> None:
    """Delete the oldest entries in `directory` until the rest total at most MAX_BYTES."""
    stats = {path: path.stat() for path in directory.iterdir()}
    total_bytes = 0
    for path in sorted(stats, key=lambda path: stats[path].st_mtime_ns, reverse=True):
        total_bytes += stats[path].st_size
        if total_bytes > MAX_BYTES:
            path.unlink(missing_ok=True)


@functools.cache
def log_compilation_notice() -> None:
    """Log, once per process, that kernels are being compiled."""
    detail = "They are cached for later runs."
    if find_writable_cache_directory() is None:
        detail = "Every run will recompile them until NUMBA_CACHE_DIR is set to a writable directory."
    logging.getLogger("nearkin").warning("Compiling kernels for this CPU, which takes some seconds. %s", detail)
