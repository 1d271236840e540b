"""Figure 3 of Zhang et al. (2016): images of reduced rank, with 60% missing, and restored.

The committed figure shows scikit-image's photographs. `--images boat monarch` shows the paper's.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from tqdm import tqdm

from _images import compute_relative_error, drop_random_pixels, plot_zoomed_grid
from _schatten import (
    PHOTOGRAPHS,
    build_image_parser,
    get_published_result,
    get_variant_label,
    load_low_rank_images,
    make_methods,
)
from _script import add_comparison_arguments, is_standard_run, resolve_methods, save_table_and_figure


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_image_parser(__doc__, PHOTOGRAPHS)
    add_comparison_arguments(parser, make_methods(), seeds=False)
    parser.set_defaults(methods=["men", "men_sp_algorithm22"])
    arguments = parser.parse_args(argv)
    methods = resolve_methods(arguments.methods, make_methods(quick=arguments.quick))
    images = load_low_rank_images(arguments)
    rows = []
    image_rows = []
    for image in tqdm(images):
        title = f"{image.name}, rank {np.linalg.matrix_rank(image.pixels)}"
        incomplete = drop_random_pixels(image.pixels, 40)
        image_rows.append({title: image.pixels, "60% missing": incomplete})
        for name, method in methods.items():
            result = method(incomplete)
            error = compute_relative_error(image.pixels, result)
            image_rows[-1][f"{get_variant_label(name)}\nerror {error:.2g}"] = result
            published_error, _ = get_published_result(image.name, 60, name)
            rows.append((image.name, name, error, published_error))
    table = pd.DataFrame(rows, columns=["image", "method", "error", "printed_error"])
    print(table.to_string(index=False, na_rep=""))
    summary = table.assign(method=table["method"].map(get_variant_label)).dropna(axis="columns", how="all")
    committed = is_standard_run(parser, arguments)
    save_table_and_figure(
        table,
        plot_zoomed_grid(image_rows),
        "schatten_figure3_results",
        arguments.out,
        committed=committed,
        summary=summary,
    )


if __name__ == "__main__":
    main()
