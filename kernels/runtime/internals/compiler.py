"""Hooks into Numba's compiler that omit redundant optimization, which shortens compilation by about 30%.

If Numba stops calling one of the overridden methods, only time is lost.
"""

import gc
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from numba import njit
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

from kernels.runtime.cache import find_cache_directory
from kernels.runtime.internals.disk_cache import enable_disk_cache
from kernels.runtime.internals.signal_deferral import defer_signals


@cache
def _print_compilation_notice() -> None:
    if find_cache_directory() is None:
        message = "rankfill: compiling kernels in memory, since no cache can be written ..."
    else:
        message = "rankfill: compiling kernels once; later runs load the result ..."
    with suppress(OSError):  # Standard error can be a file on a full disk.
        print(message, file=sys.stderr, flush=True)


class _ModuleOptimizedLibrary(JITCodeLibrary):
    """Skips the per-function passes, which the passes over the linked module repeat."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout


def _set_definition_linkage(module: Any, linkage: str) -> None:
    """Set the linkage of each function that the LLVM `module` defines and exports."""
    for function in module.functions:
        if not function.is_declaration and function.linkage.name in ("external", "linkonce_odr"):
            function.linkage = linkage


class _LinkOnlyLibrary(_ModuleOptimizedLibrary):
    """The code of a helper, which is optimized and translated to machine code only as part of a kernel.

    By default, Numba repeats both steps at every level of the call graph.
    """

    def _optimize_final_module(self) -> None:
        self._shared_module = self._final_module.clone()
        _set_definition_linkage(self._shared_module, "linkonce_odr")
        _set_definition_linkage(self._final_module, "available_externally")


class _KernelCompiler(Compiler):
    """Compiles a kernel after a cache miss. It suspends garbage collection, which takes 10% of the time."""

    def compile_extra(self, function: Any) -> Any:
        _print_compilation_notice()
        self.state.library = _ModuleOptimizedLibrary(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        was_gc_enabled = gc.isenabled()
        gc.disable()
        try:
            return super().compile_extra(function)
        finally:
            if was_gc_enabled:
                gc.enable()


class _HelperCompiler(Compiler):
    """Compiles a helper function into a `_LinkOnlyLibrary`."""

    def define_pipelines(self) -> Any:
        codegen = self.state.targetctx.codegen()
        self.state.library = _LinkOnlyLibrary(codegen, self.state.func_id.func_qualname)
        return super().define_pipelines()


def create_hooked_dispatcher(function: Callable[..., Any], **options: Any) -> Any:
    """Apply ``numba.njit`` with the compiler hooks, the checksummed disk cache and signal deferral."""
    dispatcher = njit(pipeline_class=_KernelCompiler, no_cfunc_wrapper=True, **options)(function)
    enable_disk_cache(dispatcher)
    dispatcher.compile = defer_signals()(dispatcher.compile)  # This method also loads from the cache.
    return dispatcher


def get_hooked_helper_options(*, is_inlined: bool) -> dict[str, Any]:
    """Return the private JIT options of a helper function."""
    options = {"no_cfunc_wrapper": True, "pipeline_class": _HelperCompiler}
    if is_inlined:
        # Omit reference counting: the counts are atomic, so threads would contend for them on every row.
        options["_nrt"] = False
    return options
