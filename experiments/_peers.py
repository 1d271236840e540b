"""Timing and plotting for the comparisons with other libraries (peers)."""

from collections.abc import Callable
from time import sleep
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import rankfill
from _script import time_call

BLAS_IDLE_SECONDS = 0.15  # Seconds for which BLAS threads may spin after making the data.


def measure_min_time(function: Callable[[], Any], runs: int = 3) -> tuple[Any, float]:
    """Return the result and the minimum time of `runs` calls, which is robust to other system load."""
    sleep(BLAS_IDLE_SECONDS)
    result, min_seconds = time_call(function)
    for _ in range(runs - 1):
        min_seconds = min(min_seconds, time_call(function)[1])
    return result, min_seconds


def add_time_ratios(table: pd.DataFrame) -> pd.DataFrame:
    """Add each row's time relative to the first (rankfill) row of its workload, and print the table."""
    table.insert(3, "ratio", table["seconds"] / table.groupby("workload")["seconds"].transform("first"))
    print(table.to_string(index=False, float_format="{:.4g}".format))
    return table


def plot_peer_times(table: pd.DataFrame, score: str, score_format: str = ".0e") -> Figure:
    """Draw the times, with the peers in gray and each bar labeled by its `score`."""
    figure = Figure(figsize=(8, 1 + 0.3 * len(table)), layout="constrained")
    axes = figure.add_subplot(xlabel=f"Seconds; the labels give the {score}", xscale="log")
    is_peer = table["workload"].duplicated() & ~table["method"].isin([*dir(rankfill), "LowRankImputer"])
    colors = np.where(is_peer, "darkgray", "C0")
    bars = axes.barh(table["workload"] + ": " + table["method"], table["seconds"], color=colors)
    axes.bar_label(bars, [f" {value:{score_format}}" for value in table[score]])
    axes.margins(x=0.15)
    axes.invert_yaxis()
    return figure
