"""SIMD operations on arrays whose size is a multiple of `HALF_LANES`."""

from typing import Any

from kernels.linalg.row_accumulation import HALF_LANES
from kernels.runtime.array_types import Array
from kernels.runtime.jit import inlined
from kernels.runtime.simd import HALF_VECTOR, fma, load, splat, store, sum_lanes


@inlined
def fill_zeros(a: Array) -> None:
    """Set every element of the padded array `a` to zero."""
    for k in range(0, a.size, HALF_LANES):
        store(a, k, splat(0, a, HALF_VECTOR))


@inlined
def dot_padded(a: Array, b: Array) -> Any:
    """Return the inner product of the padded arrays `a` and `b`."""
    total = splat(0, a, HALF_VECTOR)
    for k in range(0, a.size, HALF_LANES):
        total = total + load(a, k, HALF_VECTOR) * load(b, k, HALF_VECTOR)
    return sum_lanes(total)


@inlined
def add_multiple(a: Array, factor: float, b: Array) -> None:
    """Add ``factor * b`` to `a` in place. Both arrays are padded."""
    for k in range(0, a.size, HALF_LANES):
        store(a, k, fma(factor, load(b, k, HALF_VECTOR), load(a, k, HALF_VECTOR)))


@inlined
def symmetrize_gram(gram: Array, rank: int) -> None:
    """Copy the lower triangle of ``gram[:rank, :rank]`` to its upper triangle."""
    for k in range(rank):
        for j in range(k):
            gram[j, k] = gram[k, j]
