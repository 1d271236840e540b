"""One photograph before and after `inpaint`, with a different mask in each third.

Writes inpainting_example.csv and inpainting_example.png.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from _damage import make_missing_mask
from _images import compute_psnr, crop_center, load_images, show_image
from _script import build_parser, is_standard_run, save_table_and_figure
from rankfill import inpaint


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--image", default="chelsea", help="image name or file path")
    arguments = parser.parse_args(argv)
    truth = crop_center(load_images([arguments.image], color=True)[0].pixels, 64 if arguments.quick else 450)
    region = 3 * np.arange(truth.shape[1]) // truth.shape[1]
    masks = {
        kind: make_missing_mask(kind, truth.shape) for kind in ("random20", "text", "scratches", "blocks")
    }
    incomplete = truth.copy()
    region_masks = [masks["random20"], masks["text"], masks["scratches"] | masks["blocks"]]
    incomplete[np.choose(region, region_masks)] = np.nan
    result = inpaint(incomplete)

    region_labels = ["80% lost at random", "text", "scratches and blocks"]
    scores = [compute_psnr(truth[:, region == k], result[:, region == k]) for k in range(3)]
    table = pd.DataFrame({"damage": region_labels, "psnr": scores})
    print(table.round(2).to_string(index=False))
    figure = Figure(figsize=(9.4, 4.6 * truth.shape[0] / truth.shape[1] + 0.4), layout="constrained")
    before, after = figure.subplots(1, 2)
    show_image(before, incomplete, ", ".join(region_labels))
    show_image(after, result, f"rankfill.inpaint: {compute_psnr(truth, result):.1f} dB")
    committed = is_standard_run(parser, arguments)
    save_table_and_figure(table, figure, "inpainting_example", arguments.out, committed=committed)


if __name__ == "__main__":
    main()
