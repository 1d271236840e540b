"""Read and write image files without loss of bit depth, alpha channel or color profile."""

import warnings
from dataclasses import dataclass, replace
from io import BytesIO
from pathlib import Path
from struct import Struct
from typing import Any, NamedTuple

import numpy as np
from imagecodecs import png_decode, png_encode
from numpy.typing import NDArray
from PIL import ExifTags, Image
from tifffile import COMPRESSION, PHOTOMETRIC, TiffFile, imwrite

from rankfill.io.atomic import open_atomic


class _OutputFormat(NamedTuple):
    """The dtypes and the channel counts that a format supports, and the keywords of Pillow's `save`."""

    dtype_names: tuple[str, ...]
    channel_counts: tuple[int, ...]
    save_options: dict[str, Any]


# The zlib level, which trades file size for encoding time, and the JPEG quality. Both are empirical.
_PNG_COMPRESSION_LEVEL = 3
_JPEG_QUALITY = 95

# TIFF supports every dtype and channel count.
_TIFF_SUFFIXES = (".tif", ".tiff")
_JPEG_FORMAT = _OutputFormat(
    ("uint8",), (1, 3), {"format": "JPEG", "quality": _JPEG_QUALITY, "subsampling": 0}
)
_OUTPUT_FORMATS = {
    ".png": _OutputFormat(
        ("bool", "uint8", "uint16"), (1, 2, 3, 4), {"format": "PNG", "compress_level": _PNG_COMPRESSION_LEVEL}
    ),
    ".bmp": _OutputFormat(("bool", "uint8"), (1, 3), {"format": "BMP"}),
    ".webp": _OutputFormat(("uint8",), (3, 4), {"format": "WEBP", "lossless": True, "exact": True}),
    ".jpg": _JPEG_FORMAT,
    ".jpeg": _JPEG_FORMAT,
}
# In formats other than TIFF, these are grayscale with alpha, and RGBA.
_ALPHA_CHANNEL_COUNTS = (2, 4)

# The values of the EXIF and TIFF orientation tag that need each operation.
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
_VERTICALLY_FLIPPED_ORIENTATIONS = (3, 4, 7, 8)
_HORIZONTALLY_FLIPPED_ORIENTATIONS = (2, 3, 6, 7)

# Codecs that are usually lossy: Pillow's format names, and substrings of tifffile's compression names.
_LOSSY_FORMATS = ("JPEG", "MPO", "JPEG2000", "AVIF", "HEIF")
_LOSSY_TIFF_CODECS = ("JPEG", "JP2000", "WEBP")
_RIFF_HEADER_SIZE = 12
_RIFF_CHUNK_HEADER = Struct("<4sI")


@dataclass(frozen=True, eq=False)
class ImageFile:
    """`pixels` of shape (height, width, channels), in display orientation. Alpha is the last channel."""

    pixels: NDArray[Any]
    has_alpha: bool
    icc_profile: bytes | None = None
    is_lossy: bool = False
    # How the file stores the pixels, which can make a mask ambiguous.
    palette_indices: NDArray[Any] | None = None
    white_is_zero: bool = False
    is_boolean_array: bool = False

    @property
    def color_channels(self) -> NDArray[Any]:
        return self.pixels[..., :-1] if self.has_alpha else self.pixels


def read_image(path: Path) -> ImageFile:
    """Read an image file, or raise ValueError."""
    try:
        if path.suffix.lower() in _TIFF_SUFFIXES:
            return _read_tiff(path)
        return _read_with_pillow(path)
    except (OSError, ValueError, RuntimeError, SyntaxError, Image.DecompressionBombError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ValueError(f"Cannot read {path}: {reason}") from error


def _read_tiff(path: Path) -> ImageFile:
    """Read a TIFF with tifffile where possible, since Pillow would lose its bit depth and extra bands."""
    with TiffFile(path) as file:
        series = file.series[0]
        page = file.pages.first
        is_lossy = any(codec in COMPRESSION(page.compression).name for codec in _LOSSY_TIFF_CODECS)
        white_is_zero = page.photometric == PHOTOMETRIC.MINISWHITE
        # Pillow inverts white-is-zero samples only up to 8 bits.
        needs_inversion = white_is_zero and page.bitspersample > 8 and series.dtype.kind == "u"
        if page.photometric not in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB) and not needs_inversion:
            # tifffile tags a boolean array as white-is-zero, without inverting it.
            is_boolean_array = page.bitspersample == 1 and (file.is_shaped or page.software == "tifffile.py")
            image = _read_with_pillow(path)  # Pillow converts palettes, inverted grayscale and YCbCr.
            return replace(
                image, is_lossy=is_lossy, white_is_zero=white_is_zero, is_boolean_array=is_boolean_array
            )
        if len(file.series) > 1 or series.ndim > 3:
            raise ValueError("the file contains several images.")
        spatial_axes = [series.axes.index("Y"), series.axes.index("X")]
        pixels = np.moveaxis(series.asarray(), spatial_axes, [0, 1])
        pixels = _apply_orientation(np.atleast_3d(pixels), page.tags.valueof("Orientation"))
        if needs_inversion:
            pixels[..., 0] = 2**page.bitspersample - 1 - pixels[..., 0]
        has_alpha = any(page.extrasamples[-1:])  # An extra sample of type 0 is unspecified data.
        return ImageFile(pixels, has_alpha, page.iccprofile, is_lossy, white_is_zero=white_is_zero)


def _read_with_pillow(path: Path) -> ImageFile:
    """Read a single-frame grayscale, palette or RGB image in any format that Pillow supports."""
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        file = Image.open(path)
    with file:
        if file.mode == "CMYK":
            raise ValueError("CMYK is not supported. Save the image as grayscale or RGB.")
        # The additional frames of an MPO file, which phone cameras write, are previews.
        if getattr(file, "is_animated", False) and file.format != "MPO":
            raise ValueError("the file contains several images.")
        pixels = _decode_pixels(file, path)
        orientation = file.getexif().get(ExifTags.Base.Orientation)
        pixels = _apply_orientation(np.atleast_3d(pixels), orientation)
        return ImageFile(
            pixels,
            has_alpha=pixels.shape[2] in _ALPHA_CHANNEL_COUNTS,
            icc_profile=file.info.get("icc_profile"),
            is_lossy=file.format in _LOSSY_FORMATS or (file.format == "WEBP" and _is_lossy_webp(path)),
            palette_indices=_apply_orientation(np.asarray(file), orientation) if file.mode == "P" else None,
        )


def _decode_pixels(file: Image.Image, path: Path) -> NDArray[Any]:
    """Return the pixels of `file` at full bit depth, with palette indices converted to colors."""
    if file.format == "PNG" and file.mode != "1":
        return png_decode(path.read_bytes())  # Pillow would truncate 16-bit color to 8 bits.
    if file.mode == "P":
        return np.asarray(file.convert("RGBA" if file.has_transparency_data else "RGB"))
    return np.asarray(file)


def _is_lossy_webp(path: Path) -> bool:
    """Return whether the file has a lossy ``VP8`` chunk. Pillow does not report the codec."""
    content = path.read_bytes()
    offset = _RIFF_HEADER_SIZE
    while offset + _RIFF_CHUNK_HEADER.size <= len(content):
        chunk_type, size = _RIFF_CHUNK_HEADER.unpack_from(content, offset)
        if chunk_type == b"VP8 ":
            return True
        offset += _RIFF_CHUNK_HEADER.size + size + size % 2  # Chunks are padded to an even size.
    return False


def _apply_orientation(pixels: NDArray[Any], orientation: int | None) -> NDArray[Any]:
    """Apply one of the eight orientations of EXIF and TIFF."""
    if orientation in _TRANSPOSED_ORIENTATIONS:
        pixels = pixels.swapaxes(0, 1)
    if orientation in _VERTICALLY_FLIPPED_ORIENTATIONS:
        pixels = pixels[::-1]
    if orientation in _HORIZONTALLY_FLIPPED_ORIENTATIONS:
        pixels = pixels[:, ::-1]
    return pixels


def check_format(path: Path, image: ImageFile) -> None:
    """Raise ValueError if the format of `path` cannot store `image`."""
    suffix = path.suffix.lower()
    if suffix in _TIFF_SUFFIXES:
        return
    if suffix not in _OUTPUT_FORMATS:
        raise ValueError(f"{path} must end in one of {', '.join([*_OUTPUT_FORMATS, *_TIFF_SUFFIXES])}.")
    output_format = _OUTPUT_FORMATS[suffix]
    dtype_name = image.pixels.dtype.name
    channel_count = image.pixels.shape[2]
    is_supported = (
        dtype_name in output_format.dtype_names
        and channel_count in output_format.channel_counts
        and image.has_alpha == (channel_count in _ALPHA_CHANNEL_COUNTS)
    )
    if not is_supported:
        alpha_description = "with alpha" if image.has_alpha else "without alpha"
        raise ValueError(
            f"A {suffix} file cannot store a {channel_count}-channel {dtype_name} image {alpha_description}. "
            "Write a .tif file."
        )


def write_image(path: Path, image: ImageFile) -> None:
    """Write `image` atomically, in a format that `check_format` accepts."""
    suffix = path.suffix.lower()
    is_single_channel = image.pixels.shape[2] == 1
    pixels = np.ascontiguousarray(image.pixels[..., 0] if is_single_channel else image.pixels)
    encoded = BytesIO()
    if suffix in _TIFF_SUFFIXES:
        imwrite(encoded, pixels, iccprofile=image.icc_profile, **_build_tiff_options(image))
    elif pixels.dtype == np.uint16 and not is_single_channel:
        # Pillow has no 16-bit mode with several channels.
        encoded.write(png_encode(pixels, level=_PNG_COMPRESSION_LEVEL))
    else:
        save_options = _OUTPUT_FORMATS[suffix].save_options
        Image.fromarray(pixels).save(encoded, icc_profile=image.icc_profile, **save_options)
    with open_atomic(path) as stream:
        stream.write(encoded.getbuffer())


def _build_tiff_options(image: ImageFile) -> dict[str, Any]:
    """Return the keywords of `imwrite` that declare the meaning of each channel."""
    color_count = image.color_channels.shape[2]
    is_rgb = color_count == 3
    extra_samples = [] if is_rgb else ["unspecified"] * (color_count - 1)
    if image.has_alpha:
        extra_samples.append("unassalpha")
    options: dict[str, Any] = {"photometric": "rgb" if is_rgb else "minisblack"}
    if extra_samples:
        options |= {"extrasamples": extra_samples, "planarconfig": "contig"}
    return options
