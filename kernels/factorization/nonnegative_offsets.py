"""The arithmetic of offset reduction for non-negative factors.

A matrix with a large positive offset has non-negative factors of its own rank. The constraint is then
inactive, so an unconstrained fit is optimal, and only needs a change of basis.
"""

import numpy as np

from kernels.factorization.nonnegative_model import NonnegativeLowRank
from kernels.matrix.model import LowRank
from kernels.matrix.offsets import add_term_at_fixed_rank, find_leading_matrix_term
from kernels.solver.offsets import OffsetOperations, RankOneTerm

# The shifts of the row factor, relative to the smallest that make it non-negative, in order of preference.
# A margin lets new rows lie outside the range of the fitted ones. Empirical.
_NONNEGATIVE_SHIFT_MARGINS = (3, 1)


def _shift_to_nonnegative(model: LowRank, margin: float) -> NonnegativeLowRank | None:
    """Add multiples of the first column of each factor to its others. Return None if that is not enough."""
    sign = np.sign(model.left[0, 0])
    left = sign * model.left
    right = sign * model.right
    for factor, other_factor, factor_margin in ((left, right, margin), (right, left, 1)):
        if factor[:, 0].min() <= 0:
            return None
        shifts = factor_margin * (-factor[:, 1:] / factor[:, :1]).max(axis=0)
        factor[:, 1:] = np.maximum(factor[:, 1:] + factor[:, :1] * shifts, 0)
        other_factor[:, 0] -= other_factor[:, 1:] @ shifts
    return NonnegativeLowRank(left, right) if left[:, 0].min() >= 0 else None


def _add_term_to_nonnegative(model: LowRank, term: RankOneTerm, tolerance: float) -> LowRank:
    """Return ``model + term`` at the rank of `model`, as a `NonnegativeLowRank` if possible."""
    total = add_term_at_fixed_rank(LowRank(model.left, model.right), term, tolerance)
    if np.iscomplexobj(total.left):
        return total
    for margin in _NONNEGATIVE_SHIFT_MARGINS:
        if nonnegative_model := _shift_to_nonnegative(total, margin):
            return nonnegative_model
    return total


NONNEGATIVE_OFFSETS = OffsetOperations(
    LowRank, _add_term_to_nonnegative, find_leading_matrix_term, ndim=2, result_type=NonnegativeLowRank
)
