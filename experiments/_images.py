"""Test images and image quality metrics. Pixel values are floats from 0 to 255."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from skimage import data
from skimage.color import rgb2gray
from skimage.io import imread
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from skimage.restoration import inpaint_biharmonic
from skimage.util import img_as_float

from _data import SOURCES, fetch_dataset
from kernels.runtime.array_types import Array

# Photographs that come with scikit-image, all in the public domain or CC0.
BUNDLED_IMAGES = (
    *("camera", "astronaut", "chelsea", "coffee", "rocket", "coins", "brick", "grass", "gravel", "clock"),
    *("text", "retina", "hubble_deep_field", "cell"),
)
STANDARD_IMAGES = {
    Path(file).stem + ("_colour" if "color" in file else ""): file for file in SOURCES if "images" in file
}
_FALLBACK_IMAGES = {"barbara": "camera", "house": "coins"}
# The side of the Gaussian window in scikit-image's SSIM.
_SSIM_WINDOW_SIZE = 11


@dataclass(frozen=True)
class NamedImage:
    name: str
    pixels: Array
    origin: Literal["standard", "bundled", "user"]


def load_images(names: list[str], *, color: bool = False) -> list[NamedImage]:
    """Load standard images, scikit-image's photographs or files, in grayscale unless `color`."""
    images: dict[str, NamedImage] = {}
    for name in names:
        if name in STANDARD_IMAGES:
            image = _load_standard_image(name, color)
        elif name in BUNDLED_IMAGES:
            image = _load_bundled_image(name, color)
        elif Path(name).is_file():
            stem = Path(name).stem
            label = name if stem in {*images, *STANDARD_IMAGES, *BUNDLED_IMAGES} else stem
            image = _load_user_image(name, label, color)
        else:
            sys.exit(f"{name} is neither a file nor one of {', '.join([*STANDARD_IMAGES, *BUNDLED_IMAGES])}")
        images[image.name] = image
    return list(images.values())


def _load_standard_image(name: str, keep_color: bool) -> NamedImage:
    """Load a standard image, or a bundled fallback if it is unavailable."""
    try:
        stored = imread(fetch_dataset(STANDARD_IMAGES[name]))
    except OSError:
        fallback = _FALLBACK_IMAGES.get(name, "astronaut")
        print(f"{name} is not in RANKFILL_DATA and cannot be downloaded: using scikit-image's {fallback}.")
        return _load_bundled_image(fallback, keep_color)
    return NamedImage(name, _normalize_pixels(stored, keep_color), "standard")


def _load_bundled_image(name: str, keep_color: bool) -> NamedImage:
    return NamedImage(name, _normalize_pixels(getattr(data, name)(), keep_color), "bundled")


def _load_user_image(path: str, label: str, keep_color: bool) -> NamedImage:
    try:
        return NamedImage(label, _normalize_pixels(imread(Path(path)), keep_color), "user")
    except (OSError, ValueError) as error:
        sys.exit(f"cannot read {path} as an image: {str(error).splitlines()[0]}")


def _normalize_pixels(stored: Array, keep_color: bool) -> Array:
    """Drop any alpha channel and convert to floats from 0 to 255."""
    if stored.ndim > 3 or min(stored.shape[:2]) < _SSIM_WINDOW_SIZE:
        raise ValueError(f"SSIM requires one image of at least 11 x 11 pixels, got shape {stored.shape}")
    pixels = img_as_float(stored).astype(float)
    if pixels.ndim == 3:
        if pixels.shape[2] < 3:
            pixels = pixels[..., 0]
        elif keep_color:
            pixels = pixels[..., :3]
        else:
            pixels = rgb2gray(pixels[..., :3])
    if pixels.min() < 0 or pixels.max() > 1 + 1e-6:  # A float image with a range other than [0, 1].
        pixels = (pixels - pixels.min()) / np.ptp(pixels)
    return 255 * pixels


def crop_center(pixels: Array, side: int) -> Array:
    """Return the central square of an image."""
    top = max(pixels.shape[0] - side, 0) // 2
    left = max(pixels.shape[1] - side, 0) // 2
    return pixels[top : top + side, left : left + side]


def drop_random_pixels(truth: Array, percent: float, seed: int = 0) -> Array:
    """Keep `percent` of the pixels at random, and put NaN in the others."""
    known = np.random.default_rng(seed).random(truth.shape[:2]) < percent / 100
    return np.where(known if truth.ndim == 2 else known[..., None], truth, np.nan)


def fill_biharmonic(incomplete: Array) -> Array:
    """Fill the NaNs by scikit-image's biharmonic inpainting."""
    planes = np.atleast_3d(incomplete)
    filled = inpaint_biharmonic(np.nan_to_num(planes), np.isnan(planes[..., 0]), channel_axis=2)
    return filled.reshape(incomplete.shape)


def restore_known_pixels(incomplete: Array, estimate: Array) -> Array:
    """Clip an estimate to the pixel range, and restore the known pixels."""
    return np.where(np.isnan(incomplete), estimate.clip(0, 255), incomplete)


def compute_relative_error(truth: Array, estimate: Array) -> float:
    return float(np.linalg.norm(estimate - truth) / np.linalg.norm(truth))


def compute_psnr(truth: Array, result: Array) -> float:
    return float(peak_signal_noise_ratio(truth, result, data_range=255))


def compute_ssim(truth: Array, result: Array) -> float:
    """Return SSIM with the Gaussian window of its authors."""
    options = {"data_range": 255, "gaussian_weights": True, "use_sample_covariance": False}
    return float(structural_similarity(truth, result, channel_axis=2 if truth.ndim == 3 else None, **options))


def compute_saturated_psnr(truth: Array, result: Array) -> float:
    """Return PSNR in saturating 8-bit arithmetic: differences clip at 0, squares at 255."""
    squares = ((truth.round() - result.round()).clip(min=0) ** 2).clip(max=255)
    return compute_psnr(np.sqrt(squares), np.zeros_like(squares))


def plot_image_grid(rows: list[dict[str, Array]], *, transposed: bool = False) -> Figure:
    """Draw rows of images under their titles, or columns of them."""
    shape = (len(rows[0]), len(rows)) if transposed else (len(rows), len(rows[0]))
    figure = Figure(figsize=(2.8 * shape[1], 3 * shape[0]), layout="constrained")
    grid = figure.subplots(*shape, squeeze=False)
    for axes_row, images in zip(grid.T if transposed else grid, rows, strict=True):
        for axes, (title, pixels) in zip(axes_row, images.items(), strict=True):
            show_image(axes, pixels, title)
    return figure


def show_image(axes: Axes, pixels: Array, title: str) -> None:
    """Draw an image, with black for NaN."""
    axes.imshow(np.nan_to_num(pixels).clip(0, 255) / 255, cmap="gray", vmin=0, vmax=1)
    axes.set_title(title, fontsize=10)
    axes.set_axis_off()
