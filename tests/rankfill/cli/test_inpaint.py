"""``rankfill inpaint``."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from imagecodecs import png_decode, png_encode
from numpy.testing import assert_array_equal
from PIL import Image
from skimage import data

from rankfill import inpaint
from rankfill.cli import main
from rankfill.io.images import read_image
from tests.file_support import read_directory

PHOTO = data.astronaut()[60:100, 180:230]
MISSING_MASK = np.zeros(PHOTO.shape[:2], bool)
MISSING_MASK[10:13, 5:40] = True
ALPHA = np.tile(np.arange(50, dtype=np.uint8), (40, 1))


@pytest.fixture(autouse=True)
def input_files(working_directory):
    Image.fromarray(PHOTO).save("photo.png")
    Image.fromarray(MISSING_MASK).save("mask.png")


def run_inpaint(image="photo.png", output="out.png", mask="mask.png"):
    main(["inpaint", image, "--mask", mask, "-o", output])


@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)], ids=["8-bit", "16-bit"])
@pytest.mark.parametrize("color_count", [1, 3])
@pytest.mark.parametrize("has_alpha", [False, True])
@pytest.mark.parametrize("output", ["out.png", "out.tif"])
def test_bit_depth_and_alpha_are_preserved(scale, color_count, has_alpha, output):
    colors = PHOTO[..., :color_count] * scale
    alpha_channels = [ALPHA * scale] if has_alpha else []
    Path("in.png").write_bytes(png_encode(np.dstack([colors, *alpha_channels]).squeeze().copy()))
    run_inpaint("in.png", output)
    result = png_decode(Path(output).read_bytes()) if output.endswith(".png") else tifffile.imread(output)
    expected = np.dstack([inpaint(colors, missing=MISSING_MASK), *alpha_channels]).squeeze()
    assert_array_equal(result, expected, strict=True)
    assert read_image(Path(output)).has_alpha == has_alpha


def test_transparent_masked_pixels_become_opaque():
    Image.fromarray(np.dstack([PHOTO, ~MISSING_MASK * np.uint8(255)])).save("in.png")
    run_inpaint("in.png")
    assert (np.asarray(Image.open("out.png"))[..., 3] == 255).all()


def test_planar_float_tiff_keeps_all_bands():
    bands = np.dstack([PHOTO, PHOTO[..., :2]]).astype(np.float32)
    tifffile.imwrite("in.tif", np.moveaxis(bands, 2, 0), photometric="minisblack", planarconfig="separate")
    run_inpaint("in.tif", "out.tif")
    assert_array_equal(tifffile.imread("out.tif"), inpaint(bands, missing=MISSING_MASK), strict=True)


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif", ".webp"])
def test_color_profile_is_preserved(suffix):
    Image.fromarray(PHOTO).save("in.png", icc_profile=b"a profile")
    run_inpaint("in.png", f"out{suffix}")
    assert read_image(Path(f"out{suffix}")).icc_profile == b"a profile"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output": "photo.png"}, "is an input"),
        ({"output": "link.png"}, "is an input"),
        ({"output": "mask.png"}, "is an input"),
        ({"output": "absent/out.png"}, "existing directory"),
        ({"output": "out.txt"}, "must end in one of"),
        ({"image": "black.png", "output": "out.jpg"}, "cannot store.*with alpha"),
        ({"image": "absent.png"}, "Cannot read absent.png: No such file"),
        ({"image": "truncated.png"}, "Cannot read truncated.png"),
        ({"mask": "small.png"}, "mask is 30 x 40 pixels, but the image is 50 x 40"),
        ({"mask": "black.png"}, "only black and transparent"),
        ({"mask": "photo.png"}, "copy of the image"),
    ],
)
def test_error_is_one_line_and_changes_no_file(options, message):
    Path("link.png").symlink_to("photo.png")
    Path("truncated.png").write_bytes(Path("photo.png").read_bytes()[:900])
    Image.fromarray(MISSING_MASK[:, :30]).save("small.png")
    Image.fromarray(np.dstack([ALPHA * 0, MISSING_MASK * np.uint8(255)])).save("black.png")
    expected = read_directory()
    with pytest.raises(SystemExit, match=f"^rankfill: .*{message}.*$"):
        run_inpaint(**options)
    assert read_directory() == expected
