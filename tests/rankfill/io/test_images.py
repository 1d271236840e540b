"""Reading image files."""

from pathlib import Path

import pytest
from numpy.testing import assert_array_equal
from PIL import ExifTags, Image, ImageOps
from skimage import data

from rankfill.io.images import read_image


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(data.astronaut()[60:100, 180:230]).save("in.jpg", exif=exif)
    with Image.open("in.jpg") as file:
        assert_array_equal(read_image(Path("in.jpg")).pixels, ImageOps.exif_transpose(file))
