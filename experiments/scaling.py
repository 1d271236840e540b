"""Time and memory at scale: `als` at the size of the Netflix data, and `inpaint` on 24 megapixels.

Writes scaling.csv and scaling.png. Memory is the peak of what the call allocates, beyond the user's arrays.
The full run needs 6 GB.
"""

import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from skimage import data
from tqdm import tqdm

from _script import build_parser, is_standard_run, save_table_and_figure, time_call
from rankfill import LowRank, als, inpaint, observe

Row = tuple[str, int, float, float]  # Case, entries or pixels, seconds, gigabytes.


def measure_time_and_memory(call: Callable[[], Any]) -> tuple[Any, float, float]:
    """Return the result, the seconds and the peak gigabytes of a call."""
    tracemalloc.start()
    try:
        return *time_call(call), tracemalloc.get_traced_memory()[1] / 1e9
    finally:
        tracemalloc.stop()


def benchmark_als(
    user_count: int, item_count: int = 17_770, ratings_per_user: int = 200, rank: int = 20
) -> Row:
    """Measure `als`. The time is that of the slowest of the four sweeps after the first iteration."""
    rng = np.random.default_rng(0)
    rows = np.arange(user_count, dtype=np.int32).repeat(ratings_per_user)
    # Each user rates one item from each of `ratings_per_user` bins, which a random offset shifts.
    bin_size, max_offset = divmod(item_count, ratings_per_user)
    cols = rng.integers(bin_size, size=(user_count, ratings_per_user), dtype=np.int32)
    cols += np.arange(ratings_per_user, dtype=np.int32) * bin_size + rng.integers(
        max_offset + 1, size=(user_count, 1)
    )
    truth = LowRank(rng.standard_normal((user_count, rank)), rng.standard_normal((item_count, rank)))
    values = truth.predict(rows, cols.ravel()).astype(np.float32)

    def run_als() -> Any:
        observed = observe(values, at=(rows, cols.ravel()), shape=truth.shape)
        return als(observed, rank, callback=lambda fit: fit.n_iter == 5)

    fit, _, peak_gigabytes = measure_time_and_memory(run_als)
    return "als, one sweep", values.size, fit.history.seconds[1:].max(), peak_gigabytes


def benchmark_inpaint(height: int, width: int) -> Iterator[Row]:
    """Measure `inpaint` on one diagonal scratch, and with half of the pixels missing."""
    image = np.pad(data.astronaut(), ((0, height), (0, width), (0, 0)), "symmetric")[:height, :width].copy()
    scratch_mask = np.zeros((height, width), bool)
    cols = np.arange(width)
    for offset in range(3):
        scratch_mask[cols * (height - 3) // width + offset, cols] = True
    random_mask = np.random.default_rng(0).integers(2, size=scratch_mask.shape, dtype=bool)
    for name, missing in ("inpaint, one scratch", scratch_mask), ("inpaint, half lost", random_mask):
        _, seconds, peak_gigabytes = measure_time_and_memory(
            partial(inpaint, image, missing=missing, progress=False)
        )
        if missing is scratch_mask:  # tracemalloc slows its many small allocations.
            seconds = time_call(partial(inpaint, image, missing=missing))[1]
        yield name, missing.size, seconds, peak_gigabytes


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser(__doc__)
    arguments = parser.parse_args(argv)
    benchmark_als(2000, 1000)  # Compiling allocates too.
    rows = (
        [benchmark_als(user_count, 1000) for user_count in (500, 1000)]
        if arguments.quick
        else [benchmark_als(user_count) for user_count in tqdm((50_000, 500_000))]
    )
    list(benchmark_inpaint(64, 96))
    for size in tqdm([(64, 96)] if arguments.quick else [(1264, 1900), (4000, 6000)]):
        rows += benchmark_inpaint(*size)
    table = pd.DataFrame(rows, columns=["case", "size", "seconds", "gigabytes"]).sort_values(
        "case", kind="stable"
    )
    print(table.to_string(index=False, float_format="{:.3g}".format))

    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, column in zip(figure.subplots(1, 2), ("seconds", "gigabytes"), strict=True):
        for case, points in table.groupby("case"):
            axes.loglog(points["size"], points[column], "o-", label=case)
        axes.set(xlabel="Entries or pixels", ylabel=column.capitalize())
    axes.legend()
    committed = is_standard_run(parser, arguments)
    save_table_and_figure(table, figure, "scaling", arguments.out, committed=committed)


if __name__ == "__main__":
    main()
