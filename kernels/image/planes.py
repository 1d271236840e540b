"""Conversion between an image and the float32 planes of gray levels that the patch kernels use."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from kernels.runtime.array_types import Array
from kernels.runtime.simd import LANES, allocate_aligned

# The number of elements after the last plane that the patch kernels may read, or add zero to.
PLANE_PADDING = 4 * LANES

_MAX_GRAY_LEVEL = 255
# Gray levels are clipped to this magnitude, so that squared patch distances are finite in float32.
_MAX_INTENSITY = 1e5
# Channels whose ranges differ by more than this factor are assumed to have different units. Empirical.
_MAX_CHANNEL_RANGE_RATIO = 8
# The approximate number of values from which the quantiles of a channel are estimated. Empirical.
_INTENSITY_QUANTILE_SAMPLE_SIZE = 20_000
# The robust range is based on the quantiles that exclude one in this many values at each end. Empirical.
_INTENSITY_TAIL_DIVISOR = 200


def allocate_planes(shape: tuple[int, ...], values: Array | float | None = None) -> Array:
    """Return a float32 array of `values`, or of zeros, that is followed by `PLANE_PADDING` zeros."""
    buffer = allocate_aligned((prod(shape) + PLANE_PADDING,), np.float32)
    planes = buffer[:-PLANE_PADDING].reshape(shape)
    if values is not None:
        planes[:] = values
    return planes


def compute_block_sums(planes: Array, block_size: int, dtype: DTypeLike) -> Array:
    """Sum each square block in the last two axes. The last row and column of blocks may be partial."""
    for _ in range(2):  # Each pass reduces one axis and transposes.
        sums = planes[..., ::block_size, :].astype(dtype)
        for k in range(1, block_size):
            rows = planes[..., k::block_size, :]
            sums[..., : rows.shape[-2], :] += rows
        planes = sums.swapaxes(-1, -2)
    return planes


@dataclass(frozen=True, eq=False)
class IntensityScale:
    """The affine map from gray levels to pixel values, ``value = offset + step * gray_level``.

    The constants of the image methods assume gray levels from 0 to 255. Both arrays have shape (C, 1, 1).
    """

    offset: Array
    step: Array

    @classmethod
    def from_channels(cls, channels: Sequence[Array]) -> Self:
        """Fit the map to the known values of each channel.

        A few outliers do not compress the range of the other values. Channels keep their relative
        contrast, unless their ranges differ by more than `_MAX_CHANNEL_RANGE_RATIO`.
        """
        bounds = np.array([_compute_robust_range(values) for values in channels])
        low, high = bounds.T[..., None, None]
        ranges = high - low
        capped_ranges = np.minimum(ranges, ranges.max() / _MAX_CHANNEL_RANGE_RATIO)
        step = capped_ranges * (_MAX_CHANNEL_RANGE_RATIO / _MAX_GRAY_LEVEL)
        constant_channel_step = step.max() if step.any() else 1.0
        return cls(low, np.where(step > 0, step, constant_channel_step))


def _compute_robust_range(values: Array) -> tuple[float, float]:
    """Return the minimum and maximum of `values`, limited to one interquantile range beyond the quantiles."""
    minimum = float(values.min())
    maximum = float(values.max())
    stride = 1 + values.size // _INTENSITY_QUANTILE_SAMPLE_SIZE
    sample = np.sort(values[::stride].astype(float))
    tail_size = sample.size // _INTENSITY_TAIL_DIVISOR
    low_quantile = sample[tail_size]
    high_quantile = sample[-1 - tail_size]
    margin = high_quantile - low_quantile if high_quantile > low_quantile else maximum - minimum
    return max(minimum, low_quantile - margin), min(maximum, high_quantile + margin)


def _to_gray_levels(values: Array, scale: IntensityScale) -> Array:
    """Convert pixel `values` of shape (C, H, W) to planes of gray levels."""
    gray_levels = ((values - scale.offset) / scale.step).clip(-_MAX_INTENSITY, _MAX_INTENSITY)
    return allocate_planes(values.shape, gray_levels)


@dataclass(frozen=True, eq=False)
class PlanarImage:
    """An incomplete image as planes of shape (C, H, W).

    Attributes
    ----------
    data : ndarray
        The gray level of each known pixel, and 0 at each missing pixel.
    known : ndarray
        1 at each known pixel, and 0 at each missing pixel.
    scale : IntensityScale
        The map from gray levels to pixel values.
    """

    data: Array
    known: Array
    scale: IntensityScale

    @classmethod
    def from_image(cls, image: Array, known: Array, scale: IntensityScale | None = None) -> Self:
        """Convert an `image` of shape (H, W, C). `known` has 1 or C channels, each with a true element."""
        values = image.transpose(2, 0, 1)
        masks = np.broadcast_to(known.transpose(2, 0, 1), values.shape)
        if scale is None:
            scale = IntensityScale.from_channels([values[c][masks[c]] for c in range(len(values))])
        data = _to_gray_levels(np.where(masks, values, scale.offset), scale)
        return cls(data, allocate_planes(values.shape, masks), scale)

    def to_planes(self, image: Array) -> Array:
        """Return planes with the known pixels, and elsewhere the values of `image`, of shape (H, W, C)."""
        return self.restore_known_pixels(_to_gray_levels(image.transpose(2, 0, 1), self.scale))

    def restore_known_pixels(self, estimate: Array) -> Array:
        """Return new planes with the known pixels, and `estimate` elsewhere."""
        return allocate_planes(self.data.shape, self.data + (1 - self.known) * estimate)

    def to_image(self, planes: Array) -> Array:
        """Return `planes` as pixel values of shape (H, W, C), clipped to each channel's known range."""
        # This offset excludes the missing pixels from the minimum and the maximum.
        missing_offset = 2 * _MAX_INTENSITY * (1 - self.known)
        low = (self.data + missing_offset).min(axis=(1, 2), keepdims=True)
        high = (self.data - missing_offset).max(axis=(1, 2), keepdims=True)
        return (planes.clip(low, high) * self.scale.step + self.scale.offset).transpose(1, 2, 0)
