"""Coherent against incoherent matrices: 200 x 200, rank 3, 12% observed, with increasing spikiness."""

from argparse import Namespace
from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd

from _matrices import make_random_problem
from _recovery import build_recovery_parser, get_seeds, plot_recovery, run_trials, summarize_recovery
from _script import is_standard_run, load_or_compute, save_table_and_figure
from rankfill import incoherence


def measure_recovery(arguments: Namespace) -> pd.DataFrame:
    """Return the trials, with the median incoherence over the seeds of each spikiness."""
    side, entry_count = (30, 500) if arguments.quick else (200, 4800)
    make_problem = partial(make_random_problem, (side, side), 3, entry_count)
    exponents = [0, 0.5] if arguments.quick else [0, 0.3, 0.5, 0.75, 1, 1.5]
    table = run_trials(arguments, "spikiness", exponents, make_problem)
    medians = {}
    for exponent in exponents:
        truths = [make_problem(seed, spikiness=exponent).truth for seed in get_seeds(arguments)]
        medians[exponent] = np.median([incoherence(truth).mu0 for truth in truths])
    table.insert(1, "mu0", table["spikiness"].map(medians).round(1))
    return table


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_recovery_parser(__doc__, seeds=5)
    arguments = parser.parse_args(argv)
    table = load_or_compute(arguments, "coherence", partial(measure_recovery, arguments))
    summary = summarize_recovery(table, "mu0")
    print("The recovery rate at each median incoherence:", summary.to_string(index=False), sep="\n")
    committed = is_standard_run(parser, arguments)
    figure = plot_recovery(table, "mu0", xscale="linear")
    save_table_and_figure(table, figure, "coherence", arguments.out, committed=committed, summary=summary)


if __name__ == "__main__":
    main()
