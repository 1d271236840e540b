"""Figure 1 of the tensor-train paper, on scikit-image's photographs: the color images of Figure 2."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from _images import plot_image_grid
from _script import build_parser, is_standard_run, save_table_and_figure
from _tensors import PHOTOGRAPHS, add_image_arguments, load_color_images


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser(__doc__)
    add_image_arguments(parser, PHOTOGRAPHS, side=256)
    arguments = parser.parse_args(argv)
    images = {image.name: image.pixels for image in load_color_images(arguments, quick_side=128)}
    rows = []
    for name, pixels in images.items():
        for axis, length in enumerate(pixels.shape):
            unfolding = np.moveaxis(pixels, axis, 0).reshape(length, -1)
            rows.append((name, axis, length, np.linalg.matrix_rank(unfolding, rtol=0.01)))
    table = pd.DataFrame(rows, columns=["image", "axis", "length", "rank_to_one_percent"])
    print(table.to_string(index=False))
    figure = plot_image_grid([{name.capitalize(): pixels for name, pixels in images.items()}])
    committed = is_standard_run(parser, arguments)
    save_table_and_figure(table, figure, "tt_figure1_images", arguments.out, committed=committed)


if __name__ == "__main__":
    main()
