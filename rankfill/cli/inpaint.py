"""``rankfill inpaint``: fill the masked pixels of an image file."""

from argparse import Namespace
from dataclasses import replace

import numpy as np

from algorithms.nonlocal_gaussian import Quality
from kernels.runtime.array_types import Array
from rankfill.inpainting.dispatch import inpaint
from rankfill.io.atomic import check_output_path
from rankfill.io.images import ImageFile, check_format, read_image, write_image
from rankfill.io.masks import read_mask


def run_command(arguments: Namespace) -> None:
    """Validate the inputs and the output path, then inpaint the image and write it."""
    image = read_image(arguments.image)
    missing_mask = read_mask(arguments.mask, image)
    check_output_path(arguments.output, arguments.image, arguments.mask)
    if missing_mask.shape != image.pixels.shape[:2]:
        raise ValueError(
            f"The mask is {_format_size(missing_mask)} pixels, but the image is {_format_size(image.pixels)} "
            "(width x height)."
        )
    check_format(arguments.output, image)
    pixels = _inpaint_pixels(image, missing_mask, arguments.quality, arguments.method)
    write_image(arguments.output, replace(image, pixels=pixels))


def _format_size(pixels: Array) -> str:
    height, width = pixels.shape[:2]
    return f"{width} x {height}"


def _inpaint_pixels(image: ImageFile, missing_mask: Array, quality: Quality, method: str) -> Array:
    """Return the filled pixels. Alpha is also filled if all masked pixels are transparent."""
    keep_alpha = image.has_alpha and image.pixels[..., -1][missing_mask].any()
    if not keep_alpha:
        return inpaint(image.pixels, missing=missing_mask, quality=quality, method=method)
    colors = inpaint(image.color_channels, missing=missing_mask, quality=quality, method=method)
    return np.dstack([colors, image.pixels[..., -1]])
