"""Statistics and morphology of masks of missing pixels."""

import numpy as np

from kernels.image.planes import compute_block_sums
from kernels.runtime.array_types import Array

# Periodicity is tested in square blocks of this size, for periods up to this length. Empirical.
_LATTICE_BLOCK_SIZE = 32
_MAX_LATTICE_PERIOD = 8
# A block is periodic if a shift changes at least this many of its mask's elements, and a longer shift
# changes less than this fraction of that number. Empirical.
_MIN_LATTICE_MISMATCH_COUNT = 4 * _LATTICE_BLOCK_SIZE
_MAX_LATTICE_MISMATCH_RATIO = 0.3


def compute_known_neighbor_fraction(targets: Array, missing: Array) -> float:
    """Return the fraction of known pixels among the four neighbors of the pixels in `targets`.

    Both masks have shape (C, H, W). If pixels are missing at random, the result is the known fraction.
    """
    known = ~missing
    vertical_pairs = (np.s_[:, 1:], np.s_[:, :-1])
    horizontal_pairs = (np.s_[:, :, 1:], np.s_[:, :, :-1])
    known_count = 0
    for after, before in (vertical_pairs, horizontal_pairs):
        known_count += int(np.count_nonzero(targets[after] & known[before]))
        known_count += int(np.count_nonzero(targets[before] & known[after]))
    return (known_count + 1) / (4 * np.count_nonzero(targets) + 1)  # Adding 1 keeps both terms positive.


def detect_periodic_mask(missing: Array) -> Array:
    """Return an (H, W) mask of the blocks in which the first plane of `missing` has a short period."""
    is_vertically_periodic = _find_vertically_periodic_blocks(missing[0])
    is_horizontally_periodic = _find_vertically_periodic_blocks(missing[0].T.copy()).T
    is_periodic = is_vertically_periodic | is_horizontally_periodic
    height, width = missing.shape[1:]
    upsampled = is_periodic.repeat(_LATTICE_BLOCK_SIZE, axis=0).repeat(_LATTICE_BLOCK_SIZE, axis=1)
    return upsampled[:height, :width]


def _find_vertically_periodic_blocks(mask: Array) -> Array:
    """Return, for each block of the 2-D `mask`, whether its rows approximately repeat."""
    mismatches = np.zeros((_MAX_LATTICE_PERIOD, *mask.shape), bool)
    for lag in range(1, _MAX_LATTICE_PERIOD + 1):
        np.not_equal(mask[lag:], mask[:-lag], out=mismatches[lag - 1, lag:])
    counts = compute_block_sums(mismatches, _LATTICE_BLOCK_SIZE, np.uint16)
    running_max = np.maximum.accumulate(counts)
    is_varying = running_max >= _MIN_LATTICE_MISMATCH_COUNT
    is_period = counts < _MAX_LATTICE_MISMATCH_RATIO * running_max
    return (is_varying & is_period).any(axis=0)


def dilate_mask(mask: Array, before: int, after: int) -> Array:
    """Return where the 2-D `mask` is true within `before` pixels up and left, or `after` down and right."""
    dilated = mask.copy()
    for view in (dilated, dilated.T):
        _dilate_rows_in_place(view, after)
        _dilate_rows_in_place(view[::-1], before)
    return dilated


def _dilate_rows_in_place(mask: Array, radius: int) -> None:
    """Combine each row with the next `radius` rows by logical OR, doubling the shift at each step."""
    current_radius = 0
    while current_radius < radius:
        shift = min(current_radius + 1, radius - current_radius)
        mask[:-shift] |= mask[shift:]
        current_radius += shift
