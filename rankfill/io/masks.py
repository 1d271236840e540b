"""Interpret an image file as an inpainting mask, or raise ValueError if it is ambiguous."""

from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rankfill.io.images import ImageFile, read_image

# These thresholds are heuristics, not tuned on data. Levels are on the 8-bit scale.
_MAX_LEVEL = 255
# Compression artifacts on a black background are taken to stay at or below this level.
_MAX_ARTIFACT_LEVEL = 16
# Where a file also has the inverse interpretation, a mask is accepted up to this fraction of the pixels.
_MAX_UNAMBIGUOUS_FRACTION = 0.5
# A mask is a copy of the image if more than this fraction of its marked pixels match the image,
# within a tolerance that covers differences between decoders, and with more levels than a brush has.
_MIN_MATCHING_FRACTION = 0.5
_MATCH_TOLERANCE = 4
_MAX_BRUSH_LEVEL_COUNT = 16

_FORMAT_HINT = "Save the mask as an opaque grayscale PNG: white at the pixels to fill, black elsewhere."


def read_mask(path: Path, image: ImageFile | None = None) -> NDArray[np.bool_]:
    """Return the pixels to fill: those that are neither black nor transparent in the file at `path`.

    There are two exceptions. A boolean array saved by tifffile marks its True entries, and a copy of
    `image` marks the pixels that were erased to transparency.
    """
    mask = read_image(path)
    marked = _find_non_black_pixels(mask, path)
    if mask.white_is_zero:
        return _resolve_white_is_zero(mask, marked, path)
    if mask.has_alpha:
        opacity = mask.pixels[..., -1]
        visible = opacity > opacity.max() / 2 if mask.is_lossy else opacity != 0
        marked &= visible
    if image is not None and _is_image_copy(mask, marked, image):
        return _find_erased_pixels(mask, path)
    if mask.has_alpha and visible.any() and not visible.all():
        _check_transparency(marked, visible, path)
    if mask.palette_indices is not None:
        _check_palette(marked, mask.palette_indices, path)
    return marked


def _compute_brightness(image: ImageFile) -> NDArray[Any]:
    return reduce(np.maximum, np.moveaxis(image.color_channels, 2, 0))


def _get_full_scale(dtype: np.dtype[Any]) -> int:
    return int(np.iinfo(dtype).max) if dtype.kind in "iu" else 1


def _compute_levels(image: ImageFile) -> NDArray[np.float32]:
    """Return the brightness on the 8-bit scale."""
    scale = _MAX_LEVEL / _get_full_scale(image.pixels.dtype)
    return _compute_brightness(image).astype(np.float32) * scale


def _is_majority(marked: NDArray[np.bool_]) -> bool:
    return bool(marked.mean() > _MAX_UNAMBIGUOUS_FRACTION)


def _find_non_black_pixels(mask: ImageFile, path: Path) -> NDArray[np.bool_]:
    """In a lossy file, pixels up to half the maximum brightness count as black."""
    brightness = _compute_brightness(mask)
    if not mask.is_lossy:
        return brightness != 0
    max_brightness = brightness.max()
    if 0 < max_brightness <= _MAX_ARTIFACT_LEVEL:
        raise ValueError(
            f"Mask {path} is ambiguous: its format is lossy, and its maximum value {max_brightness} "
            f"cannot be distinguished from compression artifacts. {_FORMAT_HINT}"
        )
    return brightness > max(max_brightness // 2, _MAX_ARTIFACT_LEVEL)


def _resolve_white_is_zero(mask: ImageFile, non_black: NDArray[np.bool_], path: Path) -> NDArray[np.bool_]:
    """Viewers show the stored zeros of such a TIFF as white, so it has two inverse interpretations."""
    marked = ~non_black if mask.is_boolean_array else non_black
    if _is_majority(marked):
        raise ValueError(
            f"Mask {path} is ambiguous: it is a white-is-zero TIFF, so either its white pixels or its "
            f"non-zero values may mark the pixels to fill. {_FORMAT_HINT}"
        )
    return marked


def _is_image_copy(mask: ImageFile, marked: NDArray[np.bool_], image: ImageFile) -> bool:
    if marked.shape != image.pixels.shape[:2] or not marked.any():
        return False
    mask_levels = _compute_levels(mask)[marked]
    matching = np.abs(mask_levels - _compute_levels(image)[marked]) <= _MATCH_TOLERANCE
    if matching.mean() <= _MIN_MATCHING_FRACTION:
        return False
    return np.unique(mask_levels[matching].round()).size > _MAX_BRUSH_LEVEL_COUNT


def _find_erased_pixels(mask: ImageFile, path: Path) -> NDArray[np.bool_]:
    """Return the pixels of a copy of the image that are more than half transparent."""
    erased = np.zeros(mask.pixels.shape[:2], bool)
    if mask.has_alpha:
        erased = mask.pixels[..., -1] < _get_full_scale(mask.pixels.dtype) / 2
    if not erased.any():
        raise ValueError(
            f"Mask {path} is ambiguous: it is a copy of the image with no transparent pixels. {_FORMAT_HINT}"
        )
    if _is_majority(erased):
        raise ValueError(
            f"Mask {path} is ambiguous: it is a mostly transparent copy of the image, so either its "
            f"transparent or its opaque pixels may mark the pixels to fill. {_FORMAT_HINT}"
        )
    return erased


def _check_transparency(marked: NDArray[np.bool_], visible: NDArray[np.bool_], path: Path) -> None:
    """Raise ValueError if the transparent pixels may be the ones to fill."""
    if not marked.any():
        raise ValueError(f"Mask {path} has only black and transparent pixels. {_FORMAT_HINT}")
    if _is_majority(marked):
        raise ValueError(
            f"Mask {path} is ambiguous: either its transparent pixels ({1 - visible.mean():.0%}) or its "
            f"opaque, non-black pixels ({marked.mean():.0%}) may mark the pixels to fill. {_FORMAT_HINT}"
        )


def _check_palette(marked: NDArray[np.bool_], palette_indices: NDArray[Any], path: Path) -> None:
    """Raise ValueError if the indices mark other pixels than the colors, which mark most pixels or none."""
    non_zero = palette_indices != 0
    if np.array_equal(non_zero, marked) or (non_zero.all() and not marked.any()):
        return
    if _is_majority(marked) or not marked.any():
        raise ValueError(
            f"Mask {path} is ambiguous: its palette colors mark {marked.mean():.0%} of the pixels, "
            f"but its non-zero palette indices mark {non_zero.mean():.0%}. {_FORMAT_HINT}"
        )
