"""Figure 2 of the tensor-train paper: scikit-image's photographs, restored from 20% of their entries.

The ranks and other settings are selected on validation entries.
"""

from collections.abc import Sequence

import pandas as pd

from _images import NamedImage, plot_zoomed_grid
from _labels import get_method_label
from _script import is_standard_run, map_grid, save_table_and_figure
from _tensors import (
    PAPER_METHODS,
    PHOTOGRAPHS,
    Restoration,
    add_image_arguments,
    build_tensor_parser,
    drop_random_entries,
    load_color_images,
    resolve_tensor_methods,
    restore_image,
)

SAMPLING_RATE = 0.2


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_tensor_parser(__doc__, [*PAPER_METHODS, "tt_core_nuclear", "stdc"])
    add_image_arguments(parser, PHOTOGRAPHS, side=96)
    arguments = parser.parse_args(argv)
    methods = resolve_tensor_methods(arguments)
    images = load_color_images(arguments)

    def run_case(image: NamedImage, name: str) -> Restoration:
        return restore_image(methods[name], image.pixels, drop_random_entries(image.pixels, SAMPLING_RATE))

    results = iter(map_grid(arguments, run_case, images, methods))
    rows = []
    image_rows = []
    for image in images:
        incomplete = drop_random_entries(image.pixels, SAMPLING_RATE)
        image_rows.append(
            {image.name.capitalize(): image.pixels, f"{1 - SAMPLING_RATE:.0%} missing": incomplete}
        )
        for name in methods:
            result = next(results)
            rows.append((image.name, name, result.rank, result.settings, result.psnr))
            image_rows[-1][f"{get_method_label(name)}\n{result.psnr:.2f} dB"] = result.pixels
    table = pd.DataFrame(rows, columns=["image", "method", "rank", "settings", "psnr"])
    print(table.round(2).to_string(index=False, na_rep=""))
    figure = plot_zoomed_grid(image_rows)
    committed = is_standard_run(parser, arguments)
    save_table_and_figure(table, figure, "tt_figure2_results", arguments.out, committed=committed)


if __name__ == "__main__":
    main()
