"""Inpainting masks, which are True at the missing pixels."""

import re
from argparse import ArgumentTypeError

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from kernels.runtime.array_types import Array

MASK_KINDS = "randomN (N percent known), text, scratches, blocks, mixed, hole, lattice"


def parse_mask_kind(text: str) -> str:
    """Return `text` if it is one of `MASK_KINDS`; otherwise raise ArgumentTypeError."""
    if not re.fullmatch("random[1-9][0-9]?|text|scratches|blocks|mixed|hole|lattice", text):
        raise ArgumentTypeError(f"{text} is not one of {MASK_KINDS}")
    return text


def _make_text_mask(height: int, width: int, rng: np.random.Generator) -> Array:
    """Return lines of random letters in a 24-pixel font."""
    canvas = Image.new("1", (width, height))
    for top in range(4, height, 28):
        letters = "".join(rng.choice(list("abcdefghijklmnopqrstuvwxyz    "), width // 8))
        ImageDraw.Draw(canvas).text((2, top), letters, fill=1, font=ImageFont.load_default(24))
    return np.array(canvas) != 0


def _make_scratch_mask(height: int, width: int, rng: np.random.Generator) -> Array:
    """Return random straight lines, three pixels wide: one per 20 rows."""
    row, col = np.indices((height, width))
    lines = rng.random((max(height // 20, 1), 3)) * (height, width, np.pi)
    mask = np.zeros((height, width), bool)
    for center_row, center_col, angle in lines:
        distance = (row - center_row) * np.cos(angle) + (col - center_col) * np.sin(angle)
        mask |= abs(distance) < 1.5
    return mask


def make_missing_mask(kind: str, shape: tuple[int, ...], seed: int = 0) -> Array:
    """Return a mask of shape ``shape[:2]`` for one of `MASK_KINDS`."""
    height, width = shape[:2]
    row, col = np.indices((height, width))
    rng = np.random.default_rng(seed)
    match kind:
        case "text":
            return _make_text_mask(height, width, rng)
        case "scratches":
            return _make_scratch_mask(height, width, rng)
        case "blocks":  # 16 x 16 blocks with a period of 48.
            row_offset, col_offset = rng.integers(8, 24, 2)
            return ((row - row_offset) % 48 < 16) & ((col - col_offset) % 48 < 16)
        case "mixed":
            holes = make_missing_mask("scratches", shape, seed) | make_missing_mask("blocks", shape, seed)
            return np.where(col < width // 2, make_missing_mask("random30", shape, seed), holes)
        case "hole":  # One central 48 x 48 block.
            return (abs(row - height // 2 + 0.5) < min(24, height / 4)) & (abs(col - width // 2 + 0.5) < 24)
        case "lattice":  # Only pixels in an even row and an even column are known.
            return (row % 2 == 1) | (col % 2 == 1)
        case _:
            known_fraction = int(kind.removeprefix("random")) / 100
            return rng.random((height, width)) >= known_fraction
