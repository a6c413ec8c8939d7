"""Decorators that compile functions with Numba. No other module sets Numba's flags."""

import gc
from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from llvmlite.binding import Linkage
from numba import types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

from nearkin.runtime import cpu
from nearkin.runtime.kernel_cache import KernelCache

# Without reference counting (`_nrt`) a kernel cannot allocate, but threads do not contend on shared arrays' counts.
# `fastmath` is off, so floating-point operations are evaluated in source order on every CPU.
_FLAGS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True, "no_rewrites": True}

# Integer casts for use in kernels. An unsigned index avoids Numba's check for a negative index.
signed: Callable[[Any], Any] = np.int64
unsigned: Callable[[Any], Any] = np.uint64


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` as an entry point that Python calls, and cache its machine code on disk."""
    dispatcher = numba.njit(**_FLAGS, pipeline_class=_KernelCompiler)(function)
    dispatcher._cache = KernelCache(function)
    return cast(Function, dispatcher)


def noinline_function[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function`, which only kernels call, once per kernel regardless of the number of call sites."""
    return _compile_callee(function, "noinline")


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Inline a small `function` at each call site in a kernel."""
    return _compile_callee(function, "alwaysinline")


def cold_function[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function`, which kernels rarely call, as cold code outside their hot loops."""
    return _compile_callee(function, "noinline", "cold")


def _compile_callee[Function: Callable[..., Any]](function: Function, *attributes: str) -> Function:
    """Compile `function` for calls from kernels only, with the LLVM function `attributes`."""
    pipeline = type("Pipeline", (_CalleeCompiler,), {"attributes": attributes})
    dispatcher = numba.njit(**_FLAGS, no_cpython_wrapper=True, pipeline_class=pipeline)(function)
    get_template = dispatcher.get_call_template
    # Numba would otherwise compile a specialization for each literal argument, such as a counter initialized to 0.
    dispatcher.get_call_template = lambda argument_types, keyword_types: get_template(
        tuple(map(types.unliteral, argument_types)), keyword_types
    )
    return cast(Function, dispatcher)


class _BaseLibrary(JITCodeLibrary):
    """A code library that adds `cpu.FUNCTION_ATTRIBUTES` and its own `attributes` to each function."""

    attributes: tuple[str, ...] = ()

    def add_ir_module(self, module: Any) -> None:
        for function in module.functions:
            if not function.is_declaration:
                # `attributes.add` rejects key="value" attributes.
                function.attributes.update(cpu.FUNCTION_ATTRIBUTES, self.attributes)
        super().add_ir_module(module)

    def _optimize_functions(self, module: Any) -> None:
        """Skip Numba's per-function passes. The linked module is optimized instead."""
        module.data_layout = self._codegen._data_layout


class _KernelLibrary(_BaseLibrary):
    """A kernel linked with its callees, and optimized once."""

    def _optimize_final_module(self) -> None:
        # Numba flattens a named tuple into hundreds of scalar arguments. With internal linkage, LLVM drops unused ones.
        for function in self._final_module.functions:
            if not function.is_declaration and function.linkage == Linkage.linkonce_odr:
                function.linkage = "internal"
        pass_manager, pass_builder = self._codegen._module_pass_manager(opt=2)
        pass_manager.run(self._final_module, pass_builder)


class _CalleeLibrary(_BaseLibrary):
    """Code that is only linked into kernels, so Numba's standalone optimization and code generation are skipped."""

    def _optimize_final_module(self) -> None:
        self._shared_module = self._final_module.clone()
        for function in self._shared_module.functions:
            if not function.is_declaration and function.linkage == Linkage.external:
                function.linkage = "linkonce_odr"
        for function in self._final_module.functions:
            if not function.is_declaration:
                function.linkage = "available_externally"


class _KernelCompiler(Compiler):
    def __init__(self, typing_context: Any, context: Any, library: Any, *arguments: Any) -> None:
        super().__init__(typing_context, context, _KernelLibrary(context.codegen(), "kernel"), *arguments)
        self.state.library.enable_object_caching()

    def compile_extra(self, function: Any) -> Any:
        """Compile `function` with garbage collection disabled, which would take an eighth of the compile time."""
        was_gc_enabled = gc.isenabled()
        gc.disable()
        try:
            return super().compile_extra(function)
        finally:
            if was_gc_enabled:
                gc.enable()


class _CalleeCompiler(Compiler):
    attributes: tuple[str, ...] = ()

    def __init__(self, typing_context: Any, context: Any, library: Any, *arguments: Any) -> None:
        super().__init__(typing_context, context, _CalleeLibrary(context.codegen(), "callee"), *arguments)
        self.state.library.attributes = self.attributes
