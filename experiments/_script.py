"""Shared script utilities: command-line options, timing, user-supplied methods, and output files."""

import runpy
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace, RawDescriptionHelpFormatter
from collections.abc import Callable, Iterable, Mapping
from itertools import cycle, product
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import pandas as pd
from cloudpickle import register_pickle_by_value
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numba.core.event import install_timer
from tqdm import tqdm

from kernels.runtime.array_types import Array
from rankfill.jobs import open_worker_pool

FIGURES_DIRECTORY = Path(__file__).resolve().parents[1] / "figures"
# A method receives an array with NaN at the missing entries and returns the completed array.
Method = Callable[[Array], Array]
MARKERS = "os^vDx+"
# Lines with this many points are drawn without markers, which would overlap.
_MARKER_POINT_LIMIT = 30


def build_parser(description: str | None) -> ArgumentParser:
    """Return a parser with the options that every script has."""
    parser = ArgumentParser(description=description, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, help="output directory (default: figures/)")
    parser.add_argument("--quick", action="store_true", help="run a reduced problem that takes seconds")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="run a grid of cases on N processes")
    parser.add_argument("--scheduler", metavar="ADDRESS", help="run the grid on a Dask cluster")
    return parser


def map_grid(arguments: Namespace, function: Callable[..., Any], *axes: Iterable[Any]) -> list[Any]:
    """Return ``function(*case)`` for the Cartesian product of `axes`, honoring --jobs and --scheduler."""
    cases = list(product(*axes))
    if arguments.scheduler or arguments.jobs != 1:
        # Workers can import rankfill, but not the modules of this directory.
        for module in list(sys.modules.values()):
            module_path = getattr(module, "__file__", None)
            if module_path and Path(module_path).parent == Path(__file__).parent:
                register_pickle_by_value(module)
    with open_worker_pool(arguments.jobs, arguments.scheduler) as mapper:
        return list(tqdm(mapper(function, cases), total=len(cases)))


def add_comparison_arguments(
    parser: ArgumentParser, methods: Mapping[str, Any], *, seeds: bool = True
) -> None:
    """Add --methods and, unless the script plots a single run, --seeds."""
    parser.add_argument(
        "--methods",
        nargs="+",
        default=list(methods),
        metavar="NAME",
        help=f"any of {', '.join(methods)}, or FILE.py:FUNCTION, which receives an array "
        "with NaN at missing entries and returns it filled",
    )
    if seeds:
        add_seeds_argument(parser, 1)


def add_seeds_argument(parser: ArgumentParser, default: int) -> None:
    parser.add_argument(
        "--seeds", type=_parse_positive_int, default=default, metavar="N", help="repeat with N random seeds"
    )


def _parse_positive_int(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise ArgumentTypeError(f"must be an integer of at least 1, got {text}")
    return int(text)


def is_standard_run(parser: ArgumentParser, arguments: Namespace) -> bool:
    """Return whether all options that affect results have their defaults, as for the committed files."""
    execution_defaults = {"jobs": 1, "scheduler": None}
    return vars(arguments) | execution_defaults == vars(parser.parse_args([]))


def resolve_methods(names: list[str], methods: Mapping[str, Any]) -> dict[str, Any]:
    """Look up each name in `methods`, or load it from a FILE.py:FUNCTION specification."""
    resolved = {}
    for name in dict.fromkeys(names):
        file, _, function_name = name.rpartition(":")
        if name in methods:
            resolved[name] = methods[name]
        elif Path(file).is_file():
            sys.path.append(str(Path(file).resolve().parent))  # The file may import sibling modules.
            solve = runpy.run_path(file).get(function_name)
            if not callable(solve):
                sys.exit(f"{file} has no function {function_name!r}")
            is_duplicate = function_name in methods or function_name in resolved
            resolved[name if is_duplicate else function_name] = _wrap_with_validation(solve, name)
        else:
            sys.exit(f"{name} is neither an existing FILE.py:FUNCTION nor one of {', '.join(methods)}")
    return resolved


def _wrap_with_validation(solve: Method, name: str) -> Method:
    def validated_method(incomplete: Array) -> Array:
        filled = np.asarray(solve(incomplete.copy()), incomplete.dtype)
        if filled.shape != incomplete.shape or not np.isfinite(filled).all():
            sys.exit(
                f"{name} must return finite numbers of shape {incomplete.shape}, got shape {filled.shape}"
            )
        return filled

    return validated_method


def time_call(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """Return the function's result and its wall time in seconds, excluding Numba's compilation."""
    compile_times: list[float] = []
    start_time = perf_counter()
    with install_timer("numba:compiler_lock", compile_times.append):
        result = function(*arguments)
    return result, perf_counter() - start_time - sum(compile_times)


def aggregate_seeds(runs: pd.DataFrame, keys: list[str], std_columns: list[str]) -> pd.DataFrame:
    """Average the runs with equal `keys`. With several seeds, add standard deviations of `std_columns`."""
    groups = runs.groupby(keys, sort=False)
    table = groups.mean()
    if len(table) < len(runs):
        table = table.join(groups[std_columns].std().add_suffix("_sd"))
    return table.reset_index()


def plot_line_panels(table: pd.DataFrame, panel: str, x: str, y: str, **settings: Any) -> Figure:
    """Plot column `y` against column `x` for each method, with one subplot per value of `panel`."""
    groups = table.groupby(panel, sort=False)
    figure = Figure(figsize=(4.5 * len(groups) + 2, 3.8), layout="constrained")
    panels = figure.subplots(1, len(groups), squeeze=False)[0]
    for axes, (title, rows) in zip(panels, groups, strict=True):
        for (method, series), marker in zip(rows.groupby("method", sort=False), cycle(MARKERS)):
            if len(series) >= _MARKER_POINT_LIMIT:
                marker = ""
            axes.plot(series[x], series[y], marker=marker, fillstyle="none", label=method)
        axes.set(**{"title": title} | settings)
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper")
    return figure


def show_matrix(axes: Axes, matrix: Array, data: Array, title: str) -> None:
    """Draw a small matrix with its numbers, in bold where `data` has NaN."""
    limit = 1.3 * np.abs(matrix).max()
    axes.imshow(matrix, cmap="coolwarm", vmin=-limit, vmax=limit)
    for (i, j), value in np.ndenumerate(matrix):
        weight = "bold" if np.isnan(data[i, j]) else "normal"
        axes.text(j, i, f"{round(value, 2) + 0:.2f}", ha="center", va="center", weight=weight)
    axes.set(title=title, xticks=[], yticks=[])


def save_result(
    result: pd.DataFrame | Figure, name: str, output_directory: Path | None, *, committed: bool
) -> None:
    """Write a table or a figure. The default directory is figures/ if `committed`, else figures/local/."""
    if output_directory is None:
        output_directory = FIGURES_DIRECTORY if committed else FIGURES_DIRECTORY / "local"
    output_directory.mkdir(parents=True, exist_ok=True)
    if isinstance(result, Figure):
        path = output_directory / f"{name}.png"
        result.savefig(path, dpi=100)
    else:
        path = output_directory / f"{name}.csv"
        result.to_csv(path, index=False, float_format="%.6g")
    print(f"Wrote {path}")


def save_table_and_figure(
    table: pd.DataFrame, figure: Figure, name: str, output_directory: Path | None, *, committed: bool
) -> None:
    """Write `name`.csv and `name`.png with `save_result`."""
    save_result(table, name, output_directory, committed=committed)
    save_result(figure, name, output_directory, committed=committed)
