"""The decorators that compile kernels and their helper functions."""

from collections.abc import Callable
from typing import Any, NoReturn

from numba import config
from numba.extending import register_jitable

from kernels.runtime.compatibility import import_numba_internals
from kernels.runtime.public_dispatcher import create_public_dispatcher


def _create_dispatcher(function: Callable[..., Any], **options: Any) -> Any:
    """Apply ``numba.njit`` with rankfill's disk cache."""
    compiler = import_numba_internals("compiler")
    if compiler is None:
        return create_public_dispatcher(function, **options)
    return compiler.create_hooked_dispatcher(function, **options)


def _get_private_helper_options(*, is_inlined: bool) -> dict[str, Any]:
    """Return the undocumented options of a helper function, if they may be used. They affect only speed."""
    compiler = import_numba_internals("compiler")
    if compiler is None:
        return {}
    return compiler.get_hooked_helper_options(is_inlined=is_inlined)


# The flags are listed, because fastmath=True would also remove every test for NaN.
JIT_OPTIONS = {"fastmath": {"arcp", "contract", "nsz", "reassoc"}, "error_model": "numpy"}
HELPER_OPTIONS = JIT_OPTIONS | _get_private_helper_options(is_inlined=False)
_INLINED_HELPER_OPTIONS = JIT_OPTIONS | _get_private_helper_options(is_inlined=True)


def raise_jit_disabled(*arguments: Any, **keywords: Any) -> NoReturn:
    """Replace a kernel if compilation is disabled: kernels use intrinsics, which Python cannot run."""
    raise RuntimeError(
        "rankfill's kernels must be compiled, but NUMBA_DISABLE_JIT is set. Unset it, or set it to 0."
    )


def compile_with_cache(function: Callable[..., Any], **options: Any) -> Any:
    """Apply ``numba.njit`` with a disk cache. If compilation is disabled, a call raises RuntimeError."""
    if config.DISABLE_JIT:
        return raise_jit_disabled
    return _create_dispatcher(function, **options)


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` on first use. It releases the GIL and checks no bounds."""
    return compile_with_cache(function, nogil=True, **JIT_OPTIONS)


def jitable[Function: Callable[..., Any]](function: Function) -> Function:
    """Leave `function` as Python, and compile it only as part of the kernels that call it."""
    return register_jitable(**HELPER_OPTIONS)(function)


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `jitable`, for a function that is called for every row. It must not allocate or return arrays."""
    return register_jitable(forceinline=True, **_INLINED_HELPER_OPTIONS)(function)
