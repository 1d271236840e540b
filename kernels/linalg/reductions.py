"""Parallel, single-pass inner products of two long arrays."""

from math import ceil, sqrt
from typing import NamedTuple

import numpy as np

from kernels.runtime.array_types import Array
from kernels.runtime.parallel import parallel_kernel, partition_evenly

# Shorter arrays fit the cache, where NumPy is equally fast and needs no compilation. Empirical.
MIN_PARALLEL_SIZE = 2**18

# The chunk size is independent of the thread count, so the summation order and the result are too. Empirical.
_SUM_CHUNK_SIZE = 2**13

# The cost per element, which determines the thread count. Derived: three multiply-adds and a subtraction.
_PAIR_SUM_COST_PER_ELEMENT = 4


class PairSums(NamedTuple):
    """The sums of ``a**2``, of ``a * b`` and of ``(a - b)**2``."""

    squared_norm: float
    inner_product: float
    squared_distance: float


@parallel_kernel
def _sum_chunks(chunk_start: int, chunk_stop: int, a: Array, b: Array, chunk_sums: Array) -> None:
    """Write the `PairSums` of each chunk in the range to ``chunk_sums[:, chunk]``."""
    for chunk in range(chunk_start, chunk_stop):
        squared_norm = inner_product = squared_distance = 0.0
        # Unsigned indices omit Numba's negative-index check, which would prevent vectorization.
        start = np.uint64(chunk * _SUM_CHUNK_SIZE)
        stop = np.uint64(min((chunk + 1) * _SUM_CHUNK_SIZE, a.size))
        for i in range(start, stop):
            squared_norm += a[i] * a[i]
            inner_product += a[i] * b[i]
            squared_distance += (a[i] - b[i]) ** 2
        chunk_sums[0, chunk] = squared_norm
        chunk_sums[1, chunk] = inner_product
        chunk_sums[2, chunk] = squared_distance


def compute_pair_sums(a: Array, b: Array) -> PairSums:
    """Return the `PairSums` of two real arrays of the same shape."""
    a = a.ravel()
    b = b.ravel()
    if a.size < MIN_PARALLEL_SIZE:
        difference = a - b
        return PairSums(float(a @ a), float(a @ b), float(difference @ difference))
    chunk_count = ceil(a.size / _SUM_CHUNK_SIZE)
    chunk_sums = np.empty((len(PairSums._fields), chunk_count))
    _sum_chunks(partition_evenly(chunk_count, _PAIR_SUM_COST_PER_ELEMENT * a.size), a, b, chunk_sums)
    return PairSums(*chunk_sums.sum(axis=1).tolist())


def compute_norm_and_distance(a: Array, b: Array, scale: float = 1.0) -> tuple[float, float]:
    """Return ``‖a‖ / scale`` and ``‖a - b‖ / scale``."""
    sums = compute_pair_sums(a, b)
    return sqrt(sums.squared_norm) / scale, sqrt(sums.squared_distance) / scale
