"""The code that uses Numba's private API. Only `kernels.runtime.compatibility` imports it.

The library works without this package, and exported files do not contain it.
"""
