"""One ``prange`` loop for all parallel kernels, which calls each kernel's machine code by its address.

A separate loop for each kernel would add a second of compilation, and compile its body three more times.
A trampoline is a function ``(arguments_address, start, stop)`` that unpacks the arguments and calls a block.
"""

import os
from collections.abc import Callable
from ctypes import CFUNCTYPE, c_int32, c_int64, c_void_p, cast
from functools import cache
from threading import Lock
from types import FunctionType
from typing import Any

import numpy as np
from llvmlite import ir
from numba import prange, types
from numba.core import cgutils
from numba.extending import intrinsic

from kernels.runtime.array_types import Array
from kernels.runtime.internals.fork_detection import may_have_inherited_thread_pool
from kernels.runtime.jit import compile_with_cache, jitable, kernel, raise_jit_disabled

_WORD = types.int64
_TRAMPOLINE_ARGUMENT_TYPES = (_WORD, _WORD, _WORD)
# Numba's calling convention returns a status, and prepends pointers for the result and the exception.
_PYTHON_TRAMPOLINE = CFUNCTYPE(c_int32, c_void_p, c_void_p, c_int64, c_int64, c_int64)
_NULL_ADDRESS = 0
_block_kernel: Any = None  # Each copy of `_launch_kernel` has its own block under this global name.


def _create_numba_pool_lock() -> Lock:
    """Return the lock that a caller must acquire to use Numba's thread pool. Other callers run serially.

    The workqueue layer aborts the process when two Python threads enter it. GNU OpenMP aborts in a forked
    child, so there the lock is never released.
    """
    lock = Lock()
    if may_have_inherited_thread_pool():
        lock.acquire()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: lock.acquire(blocking=False))
    return lock


_NUMBA_POOL_LOCK = _create_numba_pool_lock()


@intrinsic
def _pack_arguments(typing_context: Any, block: Any, arguments: Any) -> Any:
    """Copy `arguments` to the stack. Return the addresses of a trampoline for `block` and of the copy."""
    result_type = types.UniTuple(_WORD, 2)
    block_signature = block.get_call_type(typing_context, (_WORD, _WORD, *arguments), {})

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        packed_arguments = cgutils.alloca_once_value(builder, values[1])
        convention = context.call_conv
        function_type = convention.get_function_type(types.none, _TRAMPOLINE_ARGUMENT_TYPES)
        trampoline = ir.Function(builder.module, function_type, builder.module.get_unique_name("trampoline"))
        trampoline.linkage = "internal"
        # A single copy of the machine code gives bit-identical results for every thread count.
        trampoline.attributes.add("noinline")

        arguments_address, start, stop = convention.get_arguments(trampoline)
        body = ir.IRBuilder(trampoline.append_basic_block())
        argument_tuple = body.load(body.inttoptr(arguments_address, packed_arguments.type))
        block_arguments = [start, stop, *cgutils.unpack_tuple(body, argument_tuple)]
        context.get_function(block, block_signature)(body, block_arguments)
        convention.return_native_none(body)

        addresses = [builder.ptrtoint(pointer, start.type) for pointer in (trampoline, packed_arguments)]
        return context.make_tuple(builder, result_type, addresses)

    return result_type(block, arguments), codegen


def _make_call_intrinsic(*, propagates_errors: bool) -> Any:
    @intrinsic
    def call(typing_context: Any, address: Any, arguments: Any) -> Any:
        """Call the compiled function at `address`, which returns None. Return whether it raised an error."""

        def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            convention = context.call_conv
            argument_values = cgutils.unpack_tuple(builder, values[1])
            function_type = convention.get_function_type(types.none, arguments)
            function = builder.inttoptr(values[0], function_type.as_pointer())
            status, _ = convention.call_function(builder, function, types.none, arguments, argument_values)
            if propagates_errors:
                with cgutils.if_unlikely(builder, status.is_error):
                    convention.return_status_propagate(builder, status)
            return status.is_error

        return types.boolean(_WORD, arguments), codegen

    return call


_call_address = _make_call_intrinsic(propagates_errors=True)
_try_call_address = _make_call_intrinsic(propagates_errors=False)


def _dispatch_blocks(thread_count: int, bounds: Array, trampoline: int, arguments_address: int) -> None:
    """Assign the blocks to the threads in round-robin order."""
    failure_count = 0
    for thread in prange(thread_count):
        for i in range(np.int64(thread), bounds.size - 1, thread_count):
            failure_count += _try_call_address(trampoline, (arguments_address, bounds[i], bounds[i + 1]))
    if failure_count:
        raise RuntimeError("A kernel failed on a thread. Set NUMBA_NUM_THREADS=1 to see the original error.")


_dispatch_blocks_in_parallel = compile_with_cache(_dispatch_blocks, parallel=True, nogil=True)


@cache
def _get_parallel_loop_address() -> int:
    """Return the address of the parallel loop, which is compiled or loaded on the first call."""
    if _dispatch_blocks_in_parallel is raise_jit_disabled:
        raise_jit_disabled()
    argument_types = (_WORD, _WORD[::1], _WORD, _WORD)
    _dispatch_blocks_in_parallel.compile(argument_types)
    compile_result = _dispatch_blocks_in_parallel.overloads[argument_types]
    return compile_result.library.get_pointer_to_function(compile_result.fndesc.llvm_func_name)


def _call_python_in_parallel(thread_count: int, task: Callable[[], None]) -> None:
    completions = []
    _get_parallel_loop_address()  # Compile outside the `try`.

    @_PYTHON_TRAMPOLINE
    def trampoline(*_: Any) -> int:
        task()
        completions.append(True)
        return 0

    address = cast(trampoline, c_void_p).value
    try:
        _dispatch_blocks_in_parallel(thread_count, np.arange(thread_count + 1), address, _NULL_ADDRESS)
    finally:
        # Only Ctrl-C can raise an exception outside `task`, and ctypes discards it.
        if len(completions) < thread_count:
            raise KeyboardInterrupt


def run_on_numba_threads(thread_count: int, task: Callable[[], None]) -> None:
    """Call `task` on `thread_count` of Numba's threads, or once if they are in use. It must not raise."""
    if not _NUMBA_POOL_LOCK.acquire(blocking=False):
        task()
        return
    try:
        _call_python_in_parallel(thread_count, task)
    finally:
        _NUMBA_POOL_LOCK.release()


def _launch_kernel(loop_address: int, thread_count: int, bounds: Array, *arguments: Any) -> None:
    """Run `_block_kernel` through the parallel loop, or serially if `loop_address` is null."""
    trampoline, arguments_address = _pack_arguments(_block_kernel, arguments)
    if loop_address != _NULL_ADDRESS:
        _call_address(loop_address, (thread_count, bounds, trampoline, arguments_address))
    else:
        for i in range(bounds.size - 1):
            _call_address(trampoline, (arguments_address, bounds[i], bounds[i + 1]))


def make_launcher(block: Any) -> Callable[..., None]:
    """Compile ``block(start, stop, *arguments)``, and return ``run(thread_count, bounds, *arguments)``."""
    # Numba's cache identifies a function by its name, and invalidates it when its source file changes.
    code = _launch_kernel.__code__.replace(co_filename=block.__code__.co_filename)
    specialization = FunctionType(code, globals() | {"_block_kernel": jitable(block)})
    specialization.__qualname__ = f"launch_{block.__name__}"
    launch = kernel(specialization)

    def run_blocks(thread_count: int, bounds: Array, *arguments: Any) -> None:
        if thread_count == 1 or not _NUMBA_POOL_LOCK.acquire(blocking=False):
            launch(_NULL_ADDRESS, 1, bounds, *arguments)
            return
        try:
            launch(_get_parallel_loop_address(), thread_count, bounds, *arguments)
        finally:
            _NUMBA_POOL_LOCK.release()

    return run_blocks
