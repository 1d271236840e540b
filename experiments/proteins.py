"""The backbones of crambin (1crn) and myoglobin (1mbn) from their distances below 6 Å, in shuffled order."""

import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from _data import require_dataset
from _script import add_seeds_argument, build_parser, is_standard_run, save_table_and_figure, time_call
from rankfill import UndeterminedWarning, edm, observe


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser(__doc__)
    add_seeds_argument(parser, 20)
    arguments = parser.parse_args(argv)
    rows = []
    figure = Figure(figsize=(10, 5), layout="constrained")
    for axes, name in zip(figure.subplots(1, 2), ("1crn", "1mbn"), strict=True):
        *atoms, distances = np.loadtxt(require_dataset(f"edm/{name}.nmr"), usecols=(0, 1, 2), unpack=True)
        atom_count = int(np.max(atoms))
        for seed in range(1 if arguments.quick else arguments.seeds):
            order = np.random.default_rng(seed).permutation(atom_count)
            first_atoms, second_atoms = order[np.array(atoms, int) - 1]
            # The "loose" column counts the undetermined atoms.
            with warnings.catch_warnings(action="ignore", category=UndeterminedWarning):
                observed = observe(distances, at=(first_atoms, second_atoms), shape=(atom_count, atom_count))
                fit, seconds = time_call(edm, observed, 3)
            max_error = np.abs(fit.predict(first_atoms, second_atoms) - distances).max()
            rows.append((name, atom_count, max_error, fit.model.loose.size, seconds))
        chain = fit.model.points[order] - fit.model.points.mean(axis=0)
        chain = chain @ np.linalg.svd(chain, full_matrices=False)[2].T
        axes.plot(*chain.T[:2], color="0.7", zorder=0)
        axes.scatter(*chain.T[:2], c=np.arange(atom_count), s=12)
        axes.set(title=f"{name}; color follows the chain", aspect="equal", xlabel="Å")
    runs = pd.DataFrame(rows, columns=["protein", "atoms", "largest_error", "loose", "seconds"])
    table = runs.groupby("protein").max().reset_index()
    print("The worst over all orders of the atoms:", table.to_string(index=False), sep="\n")
    committed = is_standard_run(parser, arguments)
    save_table_and_figure(table, figure, "proteins", arguments.out, committed=committed)


if __name__ == "__main__":
    main()
