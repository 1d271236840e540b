"""Figure 2 of Liu et al. (2019): how similar patches make a matrix of low rank.

Writes figure2_patch_group.csv and figure2_patch_group.png.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from _images import show_image
from _patch_group import label_group_axes, load_group_from_arguments
from _script import save_table_and_figure
from algorithms.nonlocal_riemannian import PATCH_SIZE, SEARCH_WINDOW_SIZE


def main(argv: Sequence[str] | None = None) -> None:
    group, arguments, committed = load_group_from_arguments(__doc__, argv)
    rows, cols = group.corners
    matrix = group.extract_matrix(group.initial_estimate)
    side = SEARCH_WINDOW_SIZE + PATCH_SIZE - 1
    top = rows[0] - SEARCH_WINDOW_SIZE // 2 - 0.5
    left = cols[0] - SEARCH_WINDOW_SIZE // 2 - 0.5
    figure = Figure(figsize=(14, 3.9), layout="constrained")
    image_axes, window_axes, matrix_axes, spectrum_axes = figure.subplots(1, 4, width_ratios=[1, 1, 0.7, 1])

    show_image(image_axes, group.initial_estimate, "(a) Biharmonic start and one search window")
    image_axes.add_patch(Rectangle((left, top), side, side, fill=False, color="#E69F00", linewidth=2))
    show_image(window_axes, group.initial_estimate, f"(b) Reference and centers of {rows.size} matches")
    window_axes.set(xlim=(left, left + side), ylim=(top + side, top))
    window_axes.add_patch(
        Rectangle(
            (cols[0] - 0.5, rows[0] - 0.5), PATCH_SIZE, PATCH_SIZE, fill=False, color="#D55E00", linewidth=2
        )
    )
    window_axes.plot(
        cols + (PATCH_SIZE - 1) / 2, rows + (PATCH_SIZE - 1) / 2, ".", color="#56B4E9", markersize=5
    )
    show_image(matrix_axes, matrix, "(c) Matrix of the group")
    label_group_axes(matrix_axes)

    table = pd.DataFrame({"row": rows, "column": cols, "distance": group.distances})
    table["singular_value"] = np.linalg.svd(matrix, compute_uv=False)
    spectrum_axes.semilogy(
        np.arange(1, 41), table["singular_value"][:40], "o-", color="#0072B2", markersize=3
    )
    spectrum_axes.set(xlabel="Index", ylabel="Singular value")
    spectrum_axes.set_title("(d) Leading singular values of (c)", fontsize=10)
    spectrum_axes.grid(alpha=0.3)
    print(table.head(10).round(1).to_string(index=False))
    save_table_and_figure(table, figure, "figure2_patch_group", arguments.out, committed=committed)


if __name__ == "__main__":
    main()
