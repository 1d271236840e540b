"""Reuse of the factorized Gram matrices of ALS while the factors change little."""

from collections.abc import Sequence
from math import prod

import numpy as np
from numpy.typing import DTypeLike

from kernels.data.observed import Observed
from kernels.factorization.row_least_squares import MAX_GRAM_RANK
from kernels.linalg.row_accumulation import get_gram_shape
from kernels.runtime.array_types import Array
from kernels.runtime.simd import allocate_aligned
from kernels.runtime.tolerances import FLOAT32_MIN_DENOMINATOR

# A factor's matrices are cached if they have at most this many elements per observed entry. The cache is then
# no larger than the indices and values of the entries.
_GRAM_CACHE_ELEMENTS_PER_ENTRY = 2

# The matrices expire when the steps since their computation exceed this fraction of the norm of the smallest
# rank-one term. Empirical.
_GRAM_CACHE_MAX_DRIFT = 0.15

# A factor is incoherent if its squared, standardized row norms are below ``base + slope * rank``. For a
# Gaussian factor their mean is the rank. Empirical.
_INCOHERENT_NORM_BASE = 30
_INCOHERENT_NORM_SLOPE = 3


def _is_incoherent(factor: Array) -> bool:
    """Return whether no row of `factor` is much larger than the rows of a Gaussian matrix would be."""
    squares = factor * factor
    mean_squares = squares.mean(axis=0)
    standardized_norms = squares @ (1 / (mean_squares + FLOAT32_MIN_DENOMINATOR))
    threshold = _INCOHERENT_NORM_BASE + _INCOHERENT_NORM_SLOPE * np.count_nonzero(mean_squares)
    return bool(standardized_norms.max() < threshold)


class GramCache:
    """Storage for the factorized Gram matrix of every row of both factors, and the rule for its expiry.

    Reuse reduces the cost of an entry from O(rank²) to O(rank). The residuals are always recomputed, so an
    outdated matrix changes the convergence rate but not the solution.

    Attributes
    ----------
    matrices : list of numpy.ndarray
        One stack of matrices for each factor. It is empty if that factor is not cached.
    """

    def __init__(self, observed: Observed, rank: int, dtype: DTypeLike, is_enabled: bool = True) -> None:
        gram_shape = get_gram_shape(rank)
        max_element_count = _GRAM_CACHE_ELEMENTS_PER_ENTRY * observed.size
        self.matrices: list[Array] = []
        for row_count in observed.shape:
            is_cached = (
                is_enabled and rank <= MAX_GRAM_RANK and row_count * prod(gram_shape) <= max_element_count
            )
            matrix_count = row_count if is_cached else 0
            self.matrices.append(allocate_aligned((matrix_count, *gram_shape), dtype))
        self._drift = 0.0  # The sum of the step sizes since the matrices were computed.

    @property
    def is_valid(self) -> bool:
        """Whether the next sweep may reuse `matrices`."""
        return self._drift > 0

    def invalidate(self) -> None:
        """Make the next sweep recompute `matrices`."""
        self._drift = 0.0

    def record_sweep(
        self, change: float, min_term_norm: float, rate: float, factors: Sequence[Array]
    ) -> bool:
        """Record a sweep that produced `factors`, and return whether `matrices` have expired.

        `change` is the sweep's step size, `rate` its ratio to the previous one, and `min_term_norm` the norm
        of the smallest rank-one term, in the units of `change`.
        """
        was_reused = self.is_valid
        self._drift += change
        has_storage = any(stack.size for stack in self.matrices)
        has_small_drift = self._drift <= _GRAM_CACHE_MAX_DRIFT * min_term_norm
        if not (has_storage and has_small_drift):
            remains_valid = False
        elif was_reused:
            remains_valid = rate < 1
        else:
            # If a few rows dominate a factor, a step with a small norm can still change a Gram matrix much.
            remains_valid = all(_is_incoherent(factor) for factor in factors)
        if not remains_valid:
            self.invalidate()
        return not remains_valid
