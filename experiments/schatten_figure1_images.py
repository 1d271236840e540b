"""Figure 1 of Zhang et al. (2016): the original images.

The committed figure shows scikit-image's photographs. `--images boat monarch` shows the paper's.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from _images import load_images, plot_image_grid
from _schatten import PHOTOGRAPHS, STRIP_IMAGE, build_image_parser
from _script import is_standard_run, save_table_and_figure


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_image_parser(__doc__, PHOTOGRAPHS)
    arguments = parser.parse_args(argv)
    images = {"strip": STRIP_IMAGE} | {image.name: image.pixels for image in load_images(arguments.images)}
    rows = [(name, *pixels.shape, np.linalg.matrix_rank(pixels)) for name, pixels in images.items()]
    table = pd.DataFrame(rows, columns=["image", "height", "width", "rank"])
    print(table.to_string(index=False))
    titles = [
        f"{name}\n{height} \N{MULTIPLICATION SIGN} {width}, rank {rank}" for name, height, width, rank in rows
    ]
    figure = plot_image_grid([dict(zip(titles, images.values(), strict=True))])
    committed = is_standard_run(parser, arguments)
    save_table_and_figure(table, figure, "schatten_figure1_images", arguments.out, committed=committed)


if __name__ == "__main__":
    main()
