"""Figure 1 of Liu et al. (2019): the stages of image completion, each drawn from a real run.

Writes figure1_pipeline.csv and figure1_pipeline.png.
"""

from collections.abc import Sequence

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from _images import compute_psnr, show_image
from _patch_group import KNOWN_PERCENT, PatchGroup, label_group_axes, load_group_from_arguments
from _script import save_table_and_figure
from algorithms.nonlocal_riemannian import GROUP_CG_STEP_COUNT, PATCH_SIZE
from kernels.runtime.array_types import Array
from rankfill import nonlocal_riemannian


def draw_reference_inset(axes: Axes, pixels: Array, group: PatchGroup) -> None:
    """Draw an enlargement of the surroundings of the group's reference patch, and outline them."""
    side = 4 * PATCH_SIZE
    top, left = (max(corners[0] - (side - PATCH_SIZE) // 2, 0) for corners in group.corners)
    inset = axes.inset_axes((0.55, 0.01, 0.44, 0.44))
    show_image(inset, pixels[top : top + side, left : left + side], "")
    for target, corner in [(axes, (left - 0.5, top - 0.5)), (inset, (-0.5, -0.5))]:
        target.add_patch(Rectangle(corner, side, side, fill=False, color="#E69F00", clip_on=False))


def main(argv: Sequence[str] | None = None) -> None:
    group, arguments, committed = load_group_from_arguments(__doc__, argv)
    _, states = group.compute_cg_states(GROUP_CG_STEP_COUNT)
    initial_group = states[0].x.left @ states[0].x.v.T
    refined_group = states[-1].x.left @ states[-1].x.v.T
    true_group = group.extract_matrix(group.truth)
    stages = [
        (f"{KNOWN_PERCENT}% of the pixels", group.incomplete, None),
        ("Biharmonic start", group.initial_estimate, group.truth),
        ("One group of similar patches", group.extract_matrix(group.incomplete), None),
        (f"Algorithm 1 finds rank {states[0].x.v.shape[1]}", initial_group, true_group),
        ("Algorithm 2", refined_group, true_group),
        ("All groups averaged", nonlocal_riemannian(group.incomplete).filled(), group.truth),
    ]
    figure = Figure(figsize=(10.5, 7.8), layout="constrained")
    rows = []
    panels = figure.subplots(2, 3).ravel()
    for index, (stage, pixels, truth) in enumerate(stages):
        title = f"{index + 1}. {stage}"
        if truth is not None:
            psnr = compute_psnr(truth, pixels)
            scored_on = "image" if truth is group.truth else "group"
            title += f"\nPSNR of the {scored_on}: {psnr:.1f} dB"
            rows.append((stage, scored_on, psnr))
        show_image(panels[index], pixels, title)
        if pixels.shape == group.truth.shape:
            draw_reference_inset(panels[index], pixels, group)
        else:
            label_group_axes(panels[index])
    table = pd.DataFrame(rows, columns=["stage", "scored_on", "psnr"])
    print(table.round(2).to_string(index=False))
    save_table_and_figure(table, figure, "figure1_pipeline", arguments.out, committed=committed)


if __name__ == "__main__":
    main()
