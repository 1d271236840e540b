"""variable_projection on three sets of tracks, compared with the best known errors; and the dinosaur in 3-D.

The best known errors are from Hong and Fitzgibbon (2015).
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.io import loadmat
from tqdm import tqdm

from _data import require_dataset
from _script import add_seeds_argument, build_parser, is_standard_run, save_table_and_figure, time_call
from kernels.runtime.array_types import Array
from rankfill import affine_sfm, variable_projection

# The rank and the best known RMS error of each dataset.
BEST_KNOWN = {"dino_trimmed": (4, 1.084673), "dino": (4, 1.134558), "giraffe": (6, 0.322795)}


def load_tracks(name: str) -> Array:
    stored = loadmat(require_dataset(f"sfm/{name}.mat"))
    return np.where(stored["W"], stored["M"], np.nan)


def plot_points(points: Array, cameras: Array) -> Figure:
    """Plot the points from three sides, upright as in the first view."""
    view_directions = np.cross(cameras[:, 0, :3], cameras[:, 1, :3])
    turntable_axis = np.linalg.svd(view_directions - view_directions.mean(axis=0))[2][2]
    turntable_axis *= -np.sign(turntable_axis[1])
    horizontal_basis = np.linalg.svd(turntable_axis[None])[2][1:]
    radius = 1.25 * np.nanquantile(np.linalg.norm(points, axis=1), 0.99)  # Short tracks produce outliers.
    figure = Figure(figsize=(12, 4.5), layout="constrained")
    for axes, degrees in zip(figure.subplots(1, 3), (0, 60, 120), strict=True):
        rotated = np.exp(1j * np.radians(degrees)) * (points @ horizontal_basis.T @ [1, 1j])
        axes.scatter(
            rotated.real, points @ turntable_axis, s=2, c=rotated.imag, vmin=-radius / 2, vmax=radius / 2
        )
        axes.set(xlim=(-radius, radius), ylim=(-radius, radius))
        axes.set(title=f"Rotated by {degrees}°; color is depth", aspect="equal", xticks=[], yticks=[])
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser(__doc__)
    add_seeds_argument(parser, 10)
    arguments = parser.parse_args(argv)
    names = list(BEST_KNOWN)[: 1 if arguments.quick else None]
    rows = []
    for name, seed in tqdm(
        [(name, seed) for name in names for seed in range(2 if arguments.quick else arguments.seeds)]
    ):
        rank, best_known_rms = BEST_KNOWN[name]
        tracks = load_tracks(name)
        fit, seconds = time_call(
            partial(variable_projection, restarts=1 if arguments.quick else None, seed=seed), tracks, rank
        )
        rows.append(
            (name, seed, np.sqrt(np.nanmean((fit.to_dense() - tracks) ** 2)), best_known_rms, seconds)
        )
    table = pd.DataFrame(rows, columns=["tracks", "seed", "rms", "printed_rms", "seconds"])
    print(
        table.groupby("tracks").agg(
            worst=("rms", "max"), published=("printed_rms", "max"), slowest=("seconds", "max")
        )
    )
    scene = affine_sfm(
        load_tracks("dino_trimmed" if arguments.quick else "dino"), restarts=2 if arguments.quick else None
    )
    print(f"The dinosaur, with affine cameras: RMS {scene.rms:.6f}")
    figure = plot_points(scene.points, scene.cameras)
    committed = is_standard_run(parser, arguments)
    save_table_and_figure(table, figure, "structure_from_motion", arguments.out, committed=committed)


if __name__ == "__main__":
    main()
