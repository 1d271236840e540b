"""A mask file marks the pixels that its author meant, or raises ValueError."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image, features

from rankfill.io.images import ImageFile
from rankfill.io.masks import read_mask

PHOTO = np.random.default_rng(0).integers(0, 256, (40, 56, 3), np.uint8)
MISSING = np.zeros((40, 56), bool)
MISSING[10:15, 5:43] = True
WHITE = np.uint8(255)
STRIPE_MASK = np.zeros((40, 50), bool)
STRIPE_MASK[10:13, 5:40] = True


def read_photo_mask(name):
    return read_mask(Path(name), ImageFile(PHOTO, has_alpha=False))


def save_palette_image(name, indices, levels):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(np.repeat(levels, 3).tolist())
    image.save(name)


@pytest.mark.parametrize(
    "options", [{}, {"metadata": None}, {"compression": "zlib"}, {"photometric": "minisblack"}]
)
def test_boolean_tiff_marks_true_entries(options):
    tifffile.imwrite("mask.tif", MISSING, **options)
    assert_array_equal(read_photo_mask("mask.tif"), MISSING)


@pytest.mark.parametrize("white", [np.True_, WHITE, np.uint16(65535)], ids=["1", "8", "16"])
def test_white_is_zero_tiff_marks_white_pixels(white):
    options = {"photometric": "miniswhite", "metadata": None, "software": "editor"}
    tifffile.imwrite("mask.tif", ~MISSING * white, **options)
    assert_array_equal(read_photo_mask("mask.tif"), MISSING)
    tifffile.imwrite("mask.tif", MISSING * white, **options)
    with pytest.raises(ValueError, match=r"ambiguous.*white-is-zero"):
        read_photo_mask("mask.tif")


def test_mostly_true_boolean_tiff_raises():
    tifffile.imwrite("mask.tif", ~MISSING)
    with pytest.raises(ValueError, match=r"ambiguous.*white-is-zero"):
        read_photo_mask("mask.tif")


@pytest.mark.parametrize("name", ["mask.png", "mask.tif", "mask.bmp"])
def test_palette_marks_non_black_colors(name):
    save_palette_image(name, ~MISSING, [255, 0])
    assert_array_equal(read_photo_mask(name), MISSING)
    save_palette_image(name, ~MISSING, [0, 128])
    assert_array_equal(read_photo_mask(name), ~MISSING)


@pytest.mark.parametrize("levels", [[255, 0], [68, 253], [0, 0]])
@pytest.mark.parametrize("name", ["mask.png", "mask.tif", "mask.bmp"])
def test_palette_that_contradicts_its_indices_raises(name, levels):
    save_palette_image(name, MISSING, levels)
    with pytest.raises(ValueError, match=r"ambiguous.*palette"):
        read_photo_mask(name)


@pytest.mark.parametrize("name", ["mask.png", "mask.tif", "mask.webp"])
@pytest.mark.parametrize("residual_opacity", [0, 20])
def test_erased_copy_of_the_image_marks_transparent_pixels(name, residual_opacity):
    opacity = np.where(MISSING, residual_opacity, WHITE)
    Image.fromarray(np.dstack([PHOTO, opacity])).save(name, lossless=True)
    assert_array_equal(read_photo_mask(name), MISSING)


@pytest.mark.parametrize(
    "pixels",
    [
        np.dstack([np.full_like(PHOTO, 255), ~MISSING * WHITE]),
        np.dstack([PHOTO[::-1], ~MISSING * WHITE]),
        np.dstack([PHOTO, MISSING * WHITE]),
        np.where(MISSING[..., None], 0, PHOTO),
    ],
    ids=["erased white", "erased other photo", "mostly erased copy", "painted copy"],
)
def test_ambiguous_transparency_or_copy_raises(pixels):
    Image.fromarray(pixels).save("mask.png")
    with pytest.raises(ValueError, match=r"ambiguous.*transparent"):
        read_photo_mask("mask.png")


def test_layer_with_the_color_of_the_painted_pixels_marks_opaque_pixels():
    painted = np.where(MISSING[..., None], WHITE, PHOTO)
    Image.fromarray(np.dstack([painted, MISSING * WHITE])).save("mask.png")
    assert_array_equal(read_mask(Path("mask.png"), ImageFile(painted, has_alpha=False)), MISSING)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mask.webp", {}),
        ("mask.webp", {"icc_profile": b"odd"}),
        ("mask.tif", {"compression": "jpeg"}),
        ("mask.jp2", {"irreversible": True, "quality_layers": [5]}),
        pytest.param(
            "mask.avif", {}, marks=pytest.mark.skipif(not features.check("avif"), reason="needs AVIF")
        ),
    ],
)
def test_lossy_mask_is_thresholded(name, options):
    Image.fromarray(MISSING * WHITE).save(name, **options)
    assert_array_equal(read_photo_mask(name), MISSING)


def test_faint_mask_needs_a_lossless_format():
    image = Image.fromarray(MISSING * np.uint8(8))
    image.save("mask.webp", lossless=True)
    assert_array_equal(read_photo_mask("mask.webp"), MISSING)
    image.save("mask.jpg")
    with pytest.raises(ValueError, match=r"ambiguous.*lossy"):
        read_photo_mask("mask.jpg")


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "RGBA", "LA"])
@pytest.mark.parametrize("suffix", [".png", ".tif", ".gif", ".webp"])
def test_white_pixels_are_marked_in_every_mode(mode, suffix):
    Image.fromarray(STRIPE_MASK).convert(mode).save(f"mask{suffix}", lossless=True)
    assert_array_equal(read_mask(Path(f"mask{suffix}")), STRIPE_MASK)


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("zero_one.png", STRIPE_MASK.astype(np.uint8)),
        ("lossy.jpg", STRIPE_MASK * np.uint8(255)),
        ("layer.png", np.dstack([np.full(STRIPE_MASK.shape, 255, np.uint8), STRIPE_MASK * np.uint8(255)])),
    ],
    ids=["zero and one", "lossy", "transparent layer"],
)
def test_mask_is_read_without_the_image(name, pixels):
    Image.fromarray(pixels).save(name)
    assert_array_equal(read_mask(Path(name)), STRIPE_MASK)
