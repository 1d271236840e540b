"""Table 3 of Zhang et al. (2016): measured and published error and time on images of reduced rank.

The time is process time, summed over threads. The committed table was computed with NUMBA_NUM_THREADS=1 and
OPENBLAS_NUM_THREADS=1.
"""

from argparse import Namespace
from collections.abc import Sequence
from time import process_time
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from numba.core.event import install_recorder

from _images import NamedImage, compute_relative_error, drop_random_pixels
from _schatten import (
    RANKS,
    build_image_parser,
    get_published_result,
    get_variant_label,
    load_low_rank_images,
    make_methods,
)
from _script import (
    Method,
    add_comparison_arguments,
    aggregate_seeds,
    extract_curves,
    is_standard_run,
    load_or_compute,
    map_grid,
    resolve_methods,
    save_table_and_figure,
)
from kernels.runtime.array_types import Array
from rankfill.comparison.curves import Curve, Panel, escape_mathtext, plot_panels

NAME = "schatten_table3_recovery"
COLUMNS = ["image", "missing", "method", "error", "cpu_seconds", "printed_error", "printed_time"]
HEADINGS = {
    "missing": "Missing (%)",
    "cpu_seconds": "Process time (s)",
    "printed_error": "Error, printed",
    "printed_time": "Time, printed",
}


def measure_process_time(method: Method, incomplete: Array) -> tuple[Array, float]:
    """Return the result and its process time. A call that compiles or loads a kernel is repeated once."""
    for _ in range(2):
        with install_recorder("numba:compiler_lock") as recorder:
            start = process_time()
            estimate = method(incomplete)
            seconds = process_time() - start
        if not recorder.buffer:
            break
    return estimate, seconds


def compute_table(arguments: Namespace) -> pd.DataFrame:
    methods = resolve_methods(arguments.methods, make_methods(quick=arguments.quick))
    rates = (50, 60) if arguments.quick else (50, 60, 70, 80)

    def run_case(image: NamedImage, missing: int, seed: int, name: str) -> tuple[Any, ...]:
        incomplete = drop_random_pixels(image.pixels, 100 - missing, seed)
        estimate, seconds = measure_process_time(methods[name], incomplete)
        error = compute_relative_error(image.pixels, estimate)
        return image.name, missing, name, error, seconds, *get_published_result(image.name, missing, name)

    runs = map_grid(
        arguments, run_case, load_low_rank_images(arguments), rates, range(arguments.seeds), methods
    )
    return aggregate_seeds(pd.DataFrame(runs, columns=COLUMNS), COLUMNS[:3], ["error"])


def plot_errors(table: pd.DataFrame) -> Figure:
    panels = []
    for image, rows in table.groupby("image", sort=False):
        curves = extract_curves(rows.assign(method=rows["method"].map(get_variant_label)), "missing", "error")
        for method, printed in rows.dropna(subset="printed_error").groupby("method", sort=False):
            label = "MEN, printed" if method == "men" else "MEN-Sp, printed"
            curves[label] = Curve(printed["missing"].to_numpy(), printed["printed_error"].to_numpy())
        settings = {
            "title": escape_mathtext(image),
            "xlabel": "Missing (%)",
            "ylabel": "Relative error",
            "yscale": "log",
            "xticks": rows["missing"].unique(),
        }
        panels.append(Panel(curves, settings))
    return plot_panels(panels)


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_image_parser(__doc__, list(RANKS), replot=True)
    add_comparison_arguments(parser, make_methods())
    parser.set_defaults(methods=["men", "men_sp_algorithm21", "men_sp_algorithm22", "men_sp"])
    arguments = parser.parse_args(argv)
    table = load_or_compute(arguments, NAME, lambda: compute_table(arguments))
    print(table.to_string(index=False, na_rep="", float_format="{:.3g}".format))
    summary = table.assign(method=table["method"].map(get_variant_label)).rename(columns=HEADINGS)
    committed = is_standard_run(parser, arguments) and set(table["image"]) == set(RANKS)
    save_table_and_figure(
        table, plot_errors(table), NAME, arguments.out, committed=committed, summary=summary
    )


if __name__ == "__main__":
    main()
