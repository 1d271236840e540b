"""Latency of each public interface: first call, 50 x 50 entries, a typical size, and ten times that size.

Each first call, with an empty and a warm cache, runs in a new process and includes the imports. The large
problem also runs on one thread. Times are the minimum of two to five runs, except with an empty cache.
"""

import os
import pickle
import subprocess
import sys
import warnings
from collections.abc import Sequence
from contextlib import chdir, redirect_stdout
from importlib import import_module
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import numba
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from tqdm import tqdm

import rankfill
from _calls import CALLS, BenchmarkCall, make_image, write_image_files
from _peers import measure_min_time
from _script import build_parser, is_standard_run, save_table_and_figure

FIRST_CALL_SETUP = (
    "from importlib import import_module; import pickle, rankfill; x = pickle.load(open('x.pkl', 'rb')); "
)
COLUMN_LABELS = {
    "first_empty": "First call, empty cache",
    "first_cached": "Warm cache",
    "small": "50 × 50 entries",
}


# Timing stops after MAX_ROUNDS, or once MIN_ROUNDS are complete and the time budget is exhausted.
MIN_ROUNDS = 2
MAX_ROUNDS = 5
TIME_BUDGET_SECONDS = 3


def time_process(*arguments: str) -> float:
    """Return the wall time of a Python process whose Numba cache is in the working directory."""
    environment = {**os.environ, "NUMBA_CACHE_DIR": os.getcwd()}
    start_time = perf_counter()
    subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, check=True)
    return perf_counter() - start_time


def time_expression(code: str, call_input: Any, thread_counts: Sequence[int] = (2,)) -> list[float]:
    """Return the minimum time per thread count. Runs are interleaved, since the first incurs page faults."""
    original_thread_count = numba.get_num_threads()
    namespace = {"rankfill": rankfill, "import_module": import_module, "x": call_input}
    rounds: list[list[float]] = []
    with redirect_stdout(StringIO()):
        while len(rounds) < MIN_ROUNDS or (len(rounds) < MAX_ROUNDS and np.sum(rounds) < TIME_BUDGET_SECONDS):
            rounds.append([])
            for thread_count in thread_counts:
                numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))
                rounds[-1].append(measure_min_time(lambda: eval(code, namespace), 1)[1])
    numba.set_num_threads(original_thread_count)
    return list(np.min(rounds, axis=0))


def measure_call(call: BenchmarkCall, quick: bool) -> dict[str, float]:
    """Return the timing columns for one call."""
    row = {"small": time_expression(call.code, call.make_input(50**2))[0]}
    if quick:
        return row
    typical_size = call.large_size / 10
    first_call_size = 100**2 if call.make_input in (make_image, write_image_files) else 300**2
    Path("x.pkl").write_bytes(pickle.dumps(call.make_input(min(first_call_size, typical_size))))
    row["first_empty"] = time_process("-c", FIRST_CALL_SETUP + call.code)
    row["first_cached"] = min(time_process("-c", FIRST_CALL_SETUP + call.code) for _ in range(2))
    row["usual"] = time_expression(call.code, call.make_input(typical_size))[0]
    parallel_seconds, serial_seconds = time_expression(call.code, call.make_input(call.large_size), (2, 1))
    row["large"] = parallel_seconds
    row["speedup"] = serial_seconds / parallel_seconds
    return row


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--calls", nargs="+", choices=CALLS, default=list(CALLS), metavar="NAME")
    arguments = parser.parse_args(argv)
    rows = dict[str, dict[str, float]]()
    for name, *command in (
        ("import rankfill", "-c", "import rankfill"),
        ("rankfill --help", "-m", "rankfill", "--help"),
    ):
        rows[name] = {"first_cached": time_process(*command)}
    for name in tqdm(["als", "rankfill fill, CSV"] if arguments.quick else arguments.calls):
        with TemporaryDirectory() as directory, chdir(directory), warnings.catch_warnings(action="ignore"):
            sys.path.append(directory)  # For an exported file.
            rows[name] = measure_call(CALLS[name], arguments.quick)
            sys.path.remove(directory)
    results = pd.DataFrame.from_dict(rows, orient="index").rename_axis("call")
    print(results.to_string(na_rep="", float_format="{:.3g}".format))
    figure = Figure(figsize=(8, 1.5 + 0.2 * len(rows)), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="Seconds", ymargin=0.02)
    for column in results.filter(list(COLUMN_LABELS)):
        axes.plot(results[column], results.index, "o", label=COLUMN_LABELS[column])
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=3)
    table = results.reset_index()
    committed = is_standard_run(parser, arguments)
    save_table_and_figure(table, figure, "interfaces", arguments.out, committed=committed)


if __name__ == "__main__":
    main()
