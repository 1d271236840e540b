"""Figure 3 of the tensor-train paper: error and PSNR on Lena against the sampling rate.

The ranks and other settings are selected on validation entries. The paper's size is --side 256.
"""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from _images import NamedImage
from _labels import get_column_label
from _script import (
    aggregate_seeds,
    extract_curves,
    is_standard_run,
    load_or_compute,
    map_grid,
    save_table_and_figure,
)
from _tensors import (
    PAPER_METHODS,
    add_image_arguments,
    build_tensor_parser,
    drop_random_entries,
    load_color_images,
    plot_method_groups,
    resolve_tensor_methods,
    restore_image,
)
from rankfill.comparison.curves import Panel, escape_mathtext

NAME = "tt_figure3_sampling"
STANDARD_IMAGE = "lena_colour"
RATES = [0.1, 0.3, 0.5, 0.7]
GROUPS = {
    "As published": PAPER_METHODS,
    "With rankfill's defaults": ["tt_core_nuclear", "halrtc", "tt_sgd", "tt_wopt"],
    "Other models": ["tt_core_nuclear", "halrtc", "fbcp", "stdc", "tucker", "tsvd_nuclear"],
}


def compute_table(arguments: Namespace) -> pd.DataFrame:
    methods = resolve_tensor_methods(arguments)

    def run_case(image: NamedImage, rate: float, seed: int, name: str) -> tuple[Any, ...]:
        incomplete = drop_random_entries(image.pixels, rate, seed)
        result = restore_image(methods[name], image.pixels, incomplete, seed)
        return (
            image.name,
            len(incomplete),
            rate,
            seed,
            name,
            result.rank,
            result.settings,
            result.rse,
            result.psnr,
        )

    rates = [0.5] if arguments.quick else RATES
    seeds = range(1 if arguments.quick else arguments.seeds)
    runs = map_grid(arguments, run_case, load_color_images(arguments), rates, seeds, methods)
    return pd.DataFrame(
        runs, columns=["image", "side", "rate", "seed", "method", "rank", "settings", "rse", "psnr"]
    )


def plot_scores(table: pd.DataFrame) -> Figure:
    panels = []
    for (image, side), rows in table.groupby(["image", "side"], sort=False):
        title = escape_mathtext(f"{str(image).removesuffix('_colour').capitalize()}, {side}×{side}×3")
        for score in ("rse", "psnr"):
            settings = {"title": title, "xlabel": get_column_label("rate"), "ylabel": get_column_label(score)}
            panels.append(Panel(extract_curves(rows, "rate", score), settings))
    return plot_method_groups(panels, GROUPS)


def main(argv: Sequence[str] | None = None) -> None:
    methods = list(dict.fromkeys(name for names in GROUPS.values() for name in names))
    parser = build_tensor_parser(__doc__, methods, seed_count=2)
    add_image_arguments(parser, [STANDARD_IMAGE], side=64)
    arguments = parser.parse_args(argv)
    table = load_or_compute(arguments, NAME, lambda: compute_table(arguments))
    keys = ["image", "rate", "method"]
    summary = aggregate_seeds(
        table[[*keys, "rank", "rse", "psnr"]].astype({"rank": float}), keys, ["rse", "psnr"]
    )
    print(summary.to_string(index=False, na_rep="", float_format="{:.4g}".format))
    committed = is_standard_run(parser, arguments) and (table["image"] == STANDARD_IMAGE).all()
    save_table_and_figure(
        table, plot_scores(table), NAME, arguments.out, committed=bool(committed), summary=summary
    )


if __name__ == "__main__":
    main()
