"""The images, methods and published values of Zhang, Zhao and Cao (2016)."""

import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import Any

import numpy as np

from _images import NamedImage, crop_center, load_images
from _labels import get_method_label
from _script import Method, build_parser
from kernels.matrix.model import LowRank
from kernels.runtime.array_types import Array
from rankfill import Completion, ConvergenceWarning, men, men_sp, tnnr

STRIP_IMAGE = np.outer(np.repeat(np.arange(0.0, 251, 50), [45, 44, 44, 44, 44, 44]), np.ones(100))
# Our choice, since our copy of the paper lacks the ranks. Other images use a tenth of the shorter side.
RANKS = {"boat": 50, "monarch": 40}
# The photographs of the committed figures, which may be redistributed.
PHOTOGRAPHS = ("chelsea", "coins")
# The parameters of Algorithms 2.1 and 2.2 that our copy lacks. Chosen on boat and Monarch with a mask from
# seed 100, which no script reports.
LISTING_SETTINGS = {"p": 0.1, "decay": 0.992, "max_iter": 3000}
_QUICK_LISTING_SETTINGS = {"p": 0.1, "decay": 0.9, "max_iter": 200}
_METHOD_LABELS = {
    "men_sp": "MEN-Sp, default (ALS sweeps)",
    "men_sp_algorithm21": "MEN-Sp, Algorithm 2.1",
    "men_sp_algorithm22": "MEN-Sp, Algorithm 2.2",
}
# Table 3: error and time at 50, 60, 70 and 80% missing. Our copy prints the times without separators,
# so the split is inferred.
_TABLE3: dict[tuple[str, str], list[tuple[float, float]]] = {
    ("boat", "men"): [(0.0067, 24), (0.0281, 24), (0.0656, 24), (0.1246, 24)],
    ("boat", "men_sp"): [(2.2442e-6, 101), (1.2013e-5, 169), (7.0862e-5, 362), (0.0852, np.nan)],
    ("monarch", "men"): [(0.0689, 6), (0.1380, 7), (0.1887, 6), (0.2757, 6)],
    ("monarch", "men_sp"): [(4.7889e-5, 77), (1.4889e-4, 131), (0.1327, 127), (0.2572, 130)],
}


def get_published_result(image: str, missing_percent: int, method: str) -> tuple[float, float]:
    """Return the error and time of Table 3, or NaN. Every iteration of MEN-Sp has the same values."""
    results = _TABLE3.get((image, "men_sp" if method in _METHOD_LABELS else method), [])
    return dict(zip((50, 60, 70, 80), results, strict=False)).get(missing_percent, (np.nan, np.nan))


def get_variant_label(method: str) -> str:
    """Return the label of `method`, which for MEN-Sp names the iteration."""
    return _METHOD_LABELS.get(method, get_method_label(method))


def run_listing(incomplete: Array, *, stage_max_iter: int = 1, **options: Any) -> Completion[LowRank]:
    """Run Algorithm 2.2 or 2.1 as listed: λ decreases after every step, and `max_iter` is a normal exit."""
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return men_sp(incomplete, plain=True, noise=0, stage_max_iter=stage_max_iter, **options)


def make_methods(*, quick: bool = False) -> dict[str, Method]:
    settings: dict[str, Any] = _QUICK_LISTING_SETTINGS if quick else LISTING_SETTINGS
    return {
        "men": lambda x: men(x, epsilon=1e-6).to_dense(),
        "men_sp_algorithm21": lambda x: run_listing(x, algorithm="alternating", **settings).to_dense(),
        "men_sp_algorithm22": lambda x: run_listing(x, **settings).to_dense(),
        "men_sp": lambda x: men_sp(x).to_dense(),
        "men_sp_alternating": lambda x: men_sp(x, algorithm="alternating").to_dense(),
        "men_sp_plain": lambda x: men_sp(x, plain=True, noise=0).to_dense(),
        "tnnr": lambda x: tnnr(x, min(10, *x.shape)).to_dense(),
    }


def build_image_parser(
    description: str | None, images: Sequence[str], *, replot: bool = False
) -> ArgumentParser:
    parser = build_parser(description, replot=replot)
    parser.add_argument("--images", nargs="+", default=list(images), help="image names or file paths")
    return parser


def load_low_rank_images(arguments: Namespace) -> list[NamedImage]:
    """Load the images and truncate the SVD of each, without rounding or clipping."""
    images = []
    for image in load_images(arguments.images):
        pixels = crop_center(image.pixels, 48) if arguments.quick else image.pixels
        rank = 3 if arguments.quick else RANKS.get(image.name, min(pixels.shape) // 10)
        left, singular_values, right_transposed = np.linalg.svd(pixels, full_matrices=False)
        truncated = (left[:, :rank] * singular_values[:rank]) @ right_transposed[:rank]
        images.append(NamedImage(image.name, truncated, image.origin))
    return images
