"""The chapter's Example 62.6: sensors that know only the distances to about 20 neighbors.

The table has 3000 sensors, compared with a fit that starts from the truth.
The figure has 300, with five anchors.
"""

import warnings
from collections.abc import Sequence
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from tqdm import tqdm

from _networks import compute_position_error, make_sensor_network
from _script import add_seeds_argument, build_parser, is_standard_run, save_table_and_figure, time_call
from rankfill import Points, UndeterminedWarning, edm


def plot_network(count: int) -> Figure:
    """Localize `count` sensors with five anchors, and plot true and estimated positions."""
    truth, data = make_sensor_network(count, 20, 0.1)
    model = edm(data, 2, anchors=dict(enumerate(truth[:5]))).model
    figure = Figure(figsize=(7.5, 6), layout="constrained")
    axes = figure.add_subplot(aspect="equal", title=f"{count} sensors, with 10% noise in each distance")
    axes.add_collection(
        LineCollection(list(truth[np.column_stack(data.indices)]), color="0.88", linewidth=0.5, zorder=0)
    )
    axes.scatter(truth[:, 0], truth[:, 1], s=30, facecolors="none", edgecolors="C0", label="true")
    axes.scatter(model.points[:, 0], model.points[:, 1], s=6, c="C3", label="estimated")
    axes.scatter(truth[:5, 0], truth[:5, 1], s=70, c="k", marker="^", label="anchor")
    figure.legend(loc="outside right upper")
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser(__doc__)
    add_seeds_argument(parser, 5)
    arguments = parser.parse_args(argv)
    rows = []
    with warnings.catch_warnings(action="ignore", category=UndeterminedWarning):  # The table counts them.
        for noise, seed in tqdm(list(product((0, 0.05), range(1 if arguments.quick else arguments.seeds)))):
            truth, data = make_sensor_network(100 if arguments.quick else 3000, 20, noise, seed)
            fit, seconds = time_call(partial(edm, data, 2))
            reference_fit = edm(data, 2, start=Points(truth))
            error = compute_position_error(truth, fit.model.points)
            reference_error = compute_position_error(truth, reference_fit.model.points)
            rows.append((noise, seed, error, reference_error, fit.model.loose.size, seconds))
        figure = plot_network(60 if arguments.quick else 300)
    table = pd.DataFrame(rows, columns=["noise", "seed", "error", "error_from_truth", "loose", "seconds"])
    print(table.to_string(index=False, float_format="{:.3g}".format))
    committed = is_standard_run(parser, arguments)
    save_table_and_figure(table, figure, "example62_6_sensors", arguments.out, committed=committed)


if __name__ == "__main__":
    main()
