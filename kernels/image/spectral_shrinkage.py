"""Sharpen an interpolated image by shrinking the Fourier coefficients of overlapping windows.

Where few pixels are known, this recovers periodic texture that patch groups cannot learn from a smooth
initial estimate.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.fft import irfft2, rfft2
from scipy.ndimage import laplace

from kernels.runtime.array_types import Array

# Half the window length, which is empirical. The squares of sine windows that overlap by half sum to 1.
_HOP_LENGTH = 16
_SINE_WINDOW = np.sin(np.pi * (np.arange(2 * _HOP_LENGTH) + 0.5) / (2 * _HOP_LENGTH)).astype(np.float32)
# The (row, column) shift of the grid of windows between passes. Empirical.
_WINDOW_SHIFT_PER_PASS = (5, 11)
# The thresholds of the first and the last pass, in gray levels. Empirical.
_FOURIER_THRESHOLD_RANGE = (20, 3)
# The thresholds are reduced for an image whose root mean square Laplacian is below this value. Empirical.
_REFERENCE_LAPLACIAN_RMS = 20.0
# Added to each squared Fourier magnitude, to prevent division by zero.
_FOURIER_POWER_OFFSET = 1e-9


def shrink_spectra(planes: Array, missing: Array, pass_count: int) -> Array:
    """Return `planes`, of shape (C, H, W), with new estimates of the `missing` pixels.

    Each pass multiplies a Fourier coefficient c by max(1 - t² / abs(c)², 0), with a decreasing threshold t.
    """
    height, width = planes.shape[1:]
    window = np.outer(_SINE_WINDOW, _SINE_WINDOW)
    laplacian_energy = float(np.mean(laplace(planes[0])[~missing[0]] ** 2))
    threshold_scale = min(laplacian_energy / _REFERENCE_LAPLACIAN_RMS**2, 1)
    thresholds = np.geomspace(*_FOURIER_THRESHOLD_RANGE, pass_count) * threshold_scale
    row_shift, col_shift = _WINDOW_SHIFT_PER_PASS
    for pass_index, threshold in enumerate(thresholds):
        top = _HOP_LENGTH + (row_shift * pass_index) % _HOP_LENGTH
        left = _HOP_LENGTH + (col_shift * pass_index) % _HOP_LENGTH
        bottom = _HOP_LENGTH + -(height + top) % _HOP_LENGTH
        right = _HOP_LENGTH + -(width + left) % _HOP_LENGTH
        padded = np.pad(planes, ((0, 0), (top, bottom), (left, right)), "symmetric")
        segments = sliding_window_view(padded, window.shape, (1, 2))[:, ::_HOP_LENGTH, ::_HOP_LENGTH]
        spectra = rfft2(segments * window, norm="ortho")
        spectra *= np.maximum(
            1 - float(threshold) ** 2 / (spectra.real**2 + spectra.imag**2 + _FOURIER_POWER_OFFSET), 0
        )
        _overlap_add_segments(irfft2(spectra, norm="ortho") * window, out=padded)
        planes = np.where(missing, padded[:, top : top + height, left : left + width], planes)
    return planes


def _overlap_add_segments(segments: Array, out: Array) -> None:
    """Overwrite the planes `out` with the sum of `segments`, which overlap by half along each axis."""
    hop = _HOP_LENGTH
    channel_count, row_count, col_count = segments.shape[:3]
    out[:] = 0
    blocks = out.reshape(channel_count, -1, hop, out.shape[2] // hop, hop).swapaxes(2, 3)
    for i, j in np.ndindex(2, 2):
        quadrants = segments[..., i * hop : (i + 1) * hop, j * hop : (j + 1) * hop]
        blocks[:, i : i + row_count, j : j + col_count] += quadrants
