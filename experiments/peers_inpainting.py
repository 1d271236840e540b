"""`inpaint` compared with OpenCV's FSR_FAST and Telea and scikit-image's biharmonic, on the same masks.

Writes peers_inpainting.csv and peers_inpainting.png. Each image is cropped to its central 256 x 256 pixels.
OpenCV comes with: pip install -e ".[peers]"
"""

from collections.abc import Sequence
from functools import partial
from itertools import product
from math import ceil

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from numba import get_num_threads
from tqdm import tqdm

from _damage import MASK_KINDS, make_missing_mask, parse_mask_kind
from _images import compute_psnr, crop_center, fill_biharmonic, load_images, restore_known_pixels
from _script import (
    Method,
    add_comparison_arguments,
    aggregate_seeds,
    build_parser,
    is_standard_run,
    resolve_methods,
    save_table_and_figure,
    time_call,
)
from kernels.runtime.array_types import Array
from rankfill import inpaint

try:
    import cv2
except ImportError:
    cv2 = None  # type: ignore[assignment]

IMAGES = ["house", "barbara", "airplane", "lena_colour", "facade_colour"]
IMAGES += ["astronaut", "chelsea", "rocket", "gravel", "clock", "text", "retina", "hubble_deep_field", "cell"]
DEFAULT_MASK_KINDS = ["random10", "random30", "random70", "scratches", "blocks", "hole", "lattice"]


def _convert_to_opencv(incomplete: Array) -> tuple[Array, Array]:
    """Return 8-bit pixels in BGR order, and the 8-bit mask of the missing pixels."""
    planes = np.atleast_3d(incomplete)
    pixels = np.nan_to_num(planes[..., ::-1]).round().astype(np.uint8)
    return pixels, np.isnan(planes[..., 0]).astype(np.uint8)


def fill_fsr_fast(incomplete: Array) -> Array:
    pixels, missing = _convert_to_opencv(incomplete)
    filled = np.zeros_like(pixels)
    cv2.xphoto.inpaint(pixels, 255 - 255 * missing, filled, cv2.xphoto.INPAINT_FSR_FAST)
    return filled[..., ::-1].reshape(incomplete.shape)


def fill_telea(incomplete: Array) -> Array:
    filled = cv2.inpaint(*_convert_to_opencv(incomplete), 3, cv2.INPAINT_TELEA)
    return np.atleast_3d(filled)[..., ::-1].reshape(incomplete.shape)


PEERS: dict[str, Method] = {"biharmonic": fill_biharmonic}
if cv2:
    PEERS |= {"fsr_fast": fill_fsr_fast, "telea": fill_telea}
METHODS: dict[str, Method] = {"inpaint": inpaint, "inpaint_best": partial(inpaint, quality="best"), **PEERS}


def summarize_scores(table: pd.DataFrame) -> pd.DataFrame:
    """Return each method's mean PSNR and time, and its gain over the best peer on the same image."""
    peer_psnr = (
        table["psnr"].where(table["method"].isin(list(PEERS))).groupby([table["image"], table["damage"]])
    )
    rows = table.assign(gain=table["psnr"] - peer_psnr.transform("max")).groupby(
        ["damage", "method"], sort=False
    )
    return rows.agg(
        psnr=("psnr", "mean"),
        mean_gain=("gain", "mean"),
        min_gain=("gain", "min"),
        seconds=("seconds", "mean"),
    )


def plot_psnr_against_time(means: pd.DataFrame) -> Figure:
    kinds = means.groupby("damage", sort=False)
    rows = ceil(len(kinds) / 4)
    cols = min(len(kinds), 4)
    figure = Figure(figsize=(2.6 * cols + 1.5, 3 * rows), layout="constrained")
    for index, (kind, methods) in enumerate(kinds, 1):
        axes = figure.add_subplot(rows, cols, index, title=kind, xlabel="Seconds", ylabel="Mean PSNR (dB)")
        for (_, method), row in methods.iterrows():
            axes.semilogx(row["seconds"], row["psnr"], "o", label=method)
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper")
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--images", nargs="+", default=IMAGES, help="image names or file paths")
    parser.add_argument(
        "--damage", nargs="+", type=parse_mask_kind, default=DEFAULT_MASK_KINDS, help=MASK_KINDS
    )
    add_comparison_arguments(parser, METHODS)
    arguments = parser.parse_args(argv)
    max_count = 2 if arguments.quick else None
    side = 64 if arguments.quick else 256
    methods = resolve_methods(arguments.methods, METHODS)
    images = load_images(arguments.images[:max_count], color=True)
    if cv2:
        cv2.setNumThreads(get_num_threads())
    else:
        print("OpenCV is not installed, so FSR_FAST and Telea are skipped.")

    runs = []
    for image, kind, seed in tqdm(
        list(product(images, arguments.damage[:max_count], range(arguments.seeds)))
    ):
        truth = crop_center(image.pixels, side).round()
        incomplete = truth.copy()
        incomplete[make_missing_mask(kind, truth.shape, seed)] = np.nan
        for name, method in methods.items():
            estimate, seconds = time_call(method, incomplete)
            runs.append(
                (
                    image.name,
                    kind,
                    name,
                    compute_psnr(truth, restore_known_pixels(incomplete, estimate).round()),
                    seconds,
                )
            )
    keys = ["image", "damage", "method"]
    table = aggregate_seeds(pd.DataFrame(runs, columns=[*keys, "psnr", "seconds"]), keys, ["psnr"])
    print(
        summarize_scores(table).round(2).to_string(),
        "Gains are in dB, over the best peer on each image.",
        sep="\n",
    )
    committed = is_standard_run(parser, arguments) and bool(cv2) and len(images) == len(IMAGES)
    figure = plot_psnr_against_time(summarize_scores(table))
    save_table_and_figure(table, figure, "peers_inpainting", arguments.out, committed=committed)


if __name__ == "__main__":
    main()
