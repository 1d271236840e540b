"""Figure 4 of the tensor-train paper, on Lena: the relative change at 50% observed, and time by rate.

All trains have the same rank. The times are CPU times on one thread.
"""

from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import product
from time import process_time
from typing import Any

import numba
import pandas as pd
from matplotlib.figure import Figure
from numba.core.event import install_recorder
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from _script import build_parser, extract_curves, is_standard_run, load_or_compute, save_table_and_figure
from _tensors import SOLVERS, add_image_arguments, drop_random_entries, load_color_images, run_solver
from rankfill.comparison.curves import Panel, plot_panels

NAME = "tt_figure4_convergence"
STANDARD_IMAGE = "lena_colour"
# The options of each method, apart from the rank. The penalty is the middle candidate of Figure 3.
METHODS = {
    "tt_core_nuclear_plain": {"penalty": 0.3},
    "halrtc": {},
    "tt_wopt_plain": {},
    "tt_core_nuclear": {},
}
RANK = 32
TRACED_RATE = 0.5


@contextmanager
def limit_to_one_thread() -> Iterator[None]:
    thread_count = numba.get_num_threads()
    numba.set_num_threads(1)
    try:
        with threadpool_limits(1):
            yield
    finally:
        numba.set_num_threads(thread_count)


def measure_cpu_time[Result](function: Callable[[], Result]) -> tuple[Result, float]:
    """Return the result and CPU time of `function`. A call that compiles or loads a kernel is repeated."""
    for _ in range(2):
        with install_recorder("numba:compiler_lock") as recorder:
            start_time = process_time()
            result = function()
            seconds = process_time() - start_time
        if not recorder.buffer:
            break
    return result, seconds


def compute_table(arguments: Namespace) -> pd.DataFrame:
    rates = [TRACED_RATE] if arguments.quick else [0.1, 0.3, TRACED_RATE, 0.7, 0.9]
    rows = []
    for image, rate, name in tqdm(list(product(load_color_images(arguments), rates, METHODS))):
        incomplete = drop_random_entries(image.pixels, rate)
        options = {"rank": min(RANK, len(incomplete) // 4), **METHODS[name]}
        with limit_to_one_thread():
            fit, seconds = measure_cpu_time(partial(run_solver, SOLVERS[name], incomplete, **options))
        rows.append((image.name, "CPU seconds", name, rate, seconds))
        if rate == TRACED_RATE:
            changes = enumerate(fit.history.change, 1)
            rows += [
                (image.name, "Relative change", name, iteration, change) for iteration, change in changes
            ]
    return pd.DataFrame(rows, columns=["image", "quantity", "method", "at", "value"])


def plot_changes_and_times(table: pd.DataFrame) -> Figure:
    settings: dict[str, dict[str, Any]] = {
        "Relative change": {
            "title": f"{TRACED_RATE:.0%} observed",
            "xlabel": "Iteration",
            "ylabel": "Relative change",
            "yscale": "log",
        },
        "CPU seconds": {
            "title": "At most 500 iterations",
            "xlabel": "Sampling rate",
            "ylabel": "CPU time (s)",
            "ylim": (0, None),
        },
    }
    panels = []
    for quantity, labels in settings.items():
        curves = extract_curves(table[table["quantity"] == quantity], "at", "value")
        panels.append(Panel(curves, labels))
    return plot_panels(panels)


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser(__doc__, replot=True)
    add_image_arguments(parser, [STANDARD_IMAGE], side=256)
    arguments = parser.parse_args(argv)
    if len(arguments.images) > 1:
        parser.error(f"--images takes one image, got {len(arguments.images)}")
    table = load_or_compute(arguments, NAME, lambda: compute_table(arguments))
    shown = table[(table["quantity"] == "CPU seconds") | table["at"].isin([10, 50, 100, 500])]
    summary = shown.pivot(index=["quantity", "at"], columns="method", values="value").reset_index()
    print(summary.to_string(index=False, na_rep="", float_format="{:.3g}".format))
    committed = is_standard_run(parser, arguments) and (table["image"] == STANDARD_IMAGE).all()
    figure = plot_changes_and_times(table)
    save_table_and_figure(table, figure, NAME, arguments.out, committed=bool(committed), summary=summary)


if __name__ == "__main__":
    main()
