"""The only entry point to ``internals/``, the package that uses Numba's private API.

A change in that API could crash the process, so other Numba versions use only the public API. They compile
more slowly, and their disk cache has no checksums.
"""

import os
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from numba import version_info

# The (major, minor) versions on which tests/kernels passes with the internals enabled.
TESTED_NUMBA_VERSIONS = frozenset({(0, 68)})

_INTERNALS_PACKAGE = f"{__package__}.internals"


def _can_use_numba_internals() -> bool:
    if os.environ.get("RANKFILL_NUMBA_INTERNALS") == "0":
        return False
    if (version_info.major, version_info.minor) not in TESTED_NUMBA_VERSIONS:
        return False
    spec = find_spec(_INTERNALS_PACKAGE)
    # A directory that contains only __pycache__ is a namespace package, which has no origin.
    return spec is not None and spec.origin is not None


USES_NUMBA_INTERNALS = _can_use_numba_internals()


def import_numba_internals(module_name: str) -> ModuleType | None:
    """Return the module ``internals/<module_name>.py``, or None if only the public API may be used."""
    if not USES_NUMBA_INTERNALS:
        return None
    return import_module(f"{_INTERNALS_PACKAGE}.{module_name}")
