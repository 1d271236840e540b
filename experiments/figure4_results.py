"""Figure 4 of Liu et al. (2019): every method's result from 30% of the pixels.

Writes figure4_results.csv and figure4_results.png. Barbara and House may not be redistributed, so the default
run draws them in figures/local/, and two of scikit-image's photographs in figures/.
"""

from collections.abc import Sequence

import pandas as pd
from matplotlib.figure import Figure
from tqdm import tqdm

from _images import (
    NamedImage,
    compute_psnr,
    compute_ssim,
    crop_center,
    drop_random_pixels,
    load_images,
    plot_zoomed_grid,
    restore_known_pixels,
)
from _labels import get_method_label
from _script import (
    Method,
    add_comparison_arguments,
    build_parser,
    is_standard_run,
    resolve_methods,
    save_result,
)
from _table3 import OTHER_METHODS, PAPER_METHODS

KNOWN_PERCENT = 30
# Biharmonic interpolation is not in the paper's figure. It is the start of `nonlocal_riemannian`.
METHODS = PAPER_METHODS | {"biharmonic": OTHER_METHODS["biharmonic"]}


def score_and_plot_methods(
    images: list[NamedImage], methods: dict[str, Method], quick: bool
) -> tuple[pd.DataFrame, Figure]:
    """Return the scores of each method on each image, and a figure of the results with enlarged crops."""
    scores = []
    panel_rows = []
    for image in images:
        truth = crop_center(image.pixels, 64) if quick else image.pixels
        incomplete = drop_random_pixels(truth, KNOWN_PERCENT)
        panels = {f"Original\n{image.name}": truth, f"{KNOWN_PERCENT}% observed": incomplete}
        for name in tqdm(methods, desc=image.name):
            result = restore_known_pixels(incomplete, methods[name](incomplete))
            psnr = compute_psnr(truth, result)
            panels[f"{get_method_label(name)}\n{psnr:.2f} dB"] = result
            scores.append((image.name, name, psnr, compute_ssim(truth, result)))
        panel_rows.append(panels)
    return pd.DataFrame(scores, columns=["image", "method", "psnr", "ssim"]), plot_zoomed_grid(panel_rows)


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--images", nargs="+", default=["barbara", "house"], help="image names or file paths")
    add_comparison_arguments(parser, METHODS, seeds=False)
    arguments = parser.parse_args(argv)
    methods = resolve_methods(arguments.methods, METHODS)
    images = load_images(arguments.images)
    table, figure = score_and_plot_methods(images, methods, arguments.quick)
    save_result(figure, "figure4_results", arguments.out, committed=False)
    committed = is_standard_run(parser, arguments) and all(image.origin == "standard" for image in images)
    if committed:
        bundled_images = load_images(["camera", "astronaut"])
        bundled_table, figure = score_and_plot_methods(bundled_images, methods, quick=False)
        table = pd.concat([table, bundled_table])
        save_result(figure, "figure4_results", None, committed=True)
    print(table.round(3).to_string(index=False))
    save_result(table, "figure4_results", arguments.out, committed=committed)


if __name__ == "__main__":
    main()
