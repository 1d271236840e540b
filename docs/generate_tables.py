"""Generate the tables of benchmarks.md from figures/*.csv: ``python docs/generate_tables.py``.

To add a table, add a `TableSpec` to `TABLE_SPECS`, and put the lines ``<!-- table: NAME -->`` and
``<!-- end table -->`` in the page.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

PAGE_PATH = Path(__file__).with_name("benchmarks.md")
FIGURES_DIRECTORY = PAGE_PATH.parents[1] / "figures"

_TABLE_PATTERN = re.compile(r"<!-- table: (\w+) -->\n.*?<!-- end table -->", re.DOTALL)


@dataclass(frozen=True)
class TableSpec:
    """A table of ``figures/<csv_name>.csv``, after `transform`.

    `columns` maps each heading to a `str.format` template over the fields of a row.
    """

    csv_name: str
    columns: Mapping[str, str]
    transform: Callable[[pd.DataFrame], pd.DataFrame] | None = None


def join_peer_results(results: pd.DataFrame) -> pd.DataFrame:
    """Return one row per workload: its first result, and its second with the field prefix ``peer_``."""
    indices = results.groupby("workload").cumcount()
    peer_results = results[indices == 1].set_index("workload").add_prefix("peer_")
    return results[indices == 0].join(peer_results, on="workload")


def select_matrix_comparisons(results: pd.DataFrame) -> pd.DataFrame:
    """Join the peer's results, except for W3, which the peer does not solve."""
    return join_peer_results(results.query("workload != 'W3'"))


def select_recommender_training(results: pd.DataFrame) -> pd.DataFrame:
    """Join the peer's results for the training workloads, sorted by solver and factor count."""
    table = join_peer_results(results.query("workload != 'top ten'"))
    table["factors"] = table["workload"].str.extract(r"(\d+)", expand=False).astype(int)
    return table.sort_values(["method", "factors"])


def join_tensorly_results(results: pd.DataFrame) -> pd.DataFrame:
    """Return one row per workload and solver, with TensorLy's fields prefixed by ``peer_``."""
    is_peer = results["method"] == "TensorLy"
    peer_results = results[is_peer].set_index("workload").add_prefix("peer_")
    table = results[~is_peer].join(peer_results, on="workload")
    return table.assign(peer_ratio=table["peer_seconds"] / table["seconds"])


def select_main_calls(results: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of the commands and the main entry points."""
    pattern = (
        "complete|LowRankImputer|import|rankfill|inpaint|als|soft_impute|gauss_newton|men_sp|gaussian_em"
        "|bayesian_ratings|tt_als|nonlocal_riemannian"
    )
    return results[results["call"].str.match(pattern)]


def compute_series_ratios(results: pd.DataFrame) -> pd.DataFrame:
    """Add the ratios of the error to that of interpolation, and of the reported error to the true one."""
    return results.assign(
        error_ratio=results["complete"] / results["interpolation"],
        reported_ratio=results["reported"] / results["complete"],
    )


def summarize_inpainting(results: pd.DataFrame) -> pd.DataFrame:
    """Return the PSNR gains of ``inpaint`` and its time for each kind of damage, over all images."""
    rows = []
    for damage, group in results.groupby("damage", sort=False):
        psnr = group.pivot(index="image", columns="method", values="psnr")
        psnr["best_peer"] = psnr[["fsr_fast", "biharmonic", "telea"]].max(axis="columns")
        seconds = group.groupby("method")["seconds"].mean()
        row = {
            "damage": damage,
            "seconds": seconds["inpaint"],
            "speedup": seconds["fsr_fast"] / seconds["inpaint"],
        }
        for peer in ("fsr_fast", "biharmonic", "best_peer"):
            gains = psnr["inpaint"] - psnr[peer]
            row[f"{peer}_mean"] = gains.mean()
            row[f"{peer}_min"] = gains.min()
        rows.append(row)
    return pd.DataFrame(rows)


_TIMING_COLUMNS = {
    "Seconds": "{seconds:.3g}",
    "Peer": "{peer_method}",
    "Peer seconds": "{peer_seconds:.3g}",
    "Speedup": "{peer_ratio:.1f}",
}
_COMPARISON_COLUMNS = {
    "Workload": "{workload}",
    "Solver": "`{method}`",
    **_TIMING_COLUMNS,
    "Error": "{error:.0e}",
    "Peer error": "{peer_error:.0e}",
}

TABLE_SPECS = {
    "small_tables": TableSpec(
        "complete_tables",
        {
            "Data set": "{table}",
            "Missing": "{hidden:.0%}",
            "RMSE / best peer's": "{ratio:.3f}",
            "`scaled_error` / true": "{reported_over_true:.2f}",
            "`error` / true": "{in_own_units:.2f}",
        },
    ),
    "imputer": TableSpec(
        "peers_imputer",
        {
            "Data": "{workload}",
            "Method": "`{method}`",
            "Seconds": "{seconds:.1f}",
            "Time / `complete`'s": "{ratio:.1f}",
            "RMSE": "{error:.3f}",
        },
    ),
    "time_series": TableSpec(
        "complete_series",
        {
            "Data, outage of": "{case}",
            "Length in rows": "{length}",
            "Error / linear interpolation's": "{error_ratio:.2f}",
            "On the worst mask": "{worst:.2f}",
            "Reported / true error": "{reported_ratio:.2f}",
        },
        compute_series_ratios,
    ),
    "matrices": TableSpec("peers_matrix", _COMPARISON_COLUMNS, select_matrix_comparisons),
    "tensors": TableSpec("peers_tensor", {**_COMPARISON_COLUMNS, "Notes": "{remark}"}, join_peer_results),
    "decompositions": TableSpec(
        "peers_decompositions",
        {**_COMPARISON_COLUMNS, "Peer stopped by": "{peer_remark}"},
        join_tensorly_results,
    ),
    "outliers": TableSpec(
        "peers_robust",
        {**_COMPARISON_COLUMNS, "Error / that without outliers": "{error_ratio:.2f}"},
        join_tensorly_results,
    ),
    "recommenders": TableSpec(
        "peers_recommenders",
        {
            "Solver": "`{method}`",
            "Factors": "{factors}",
            **_TIMING_COLUMNS,
            "Loss": "{score:.3f}",
            "Peer loss": "{peer_score:.3f}",
        },
        select_recommender_training,
    ),
    "movielens": TableSpec(
        "movielens",
        {
            "Solver": "`{method}`",
            "RMSE": "{rmse:.3f}",
            "Coverage of 90% intervals": "{within_90_percent_interval:.2%}",
            "Seconds": "{seconds:.2g}",
        },
        lambda results: results.query("source == 'measured'"),
    ),
    "covariances": TableSpec("peers_structured", _COMPARISON_COLUMNS, join_peer_results),
    "inpainting": TableSpec(
        "peers_inpainting",
        {
            "Damage": "{damage}",
            "Over FSR_FAST": "{fsr_fast_mean:+.2f} ({fsr_fast_min:+.2f})",
            "Over biharmonic": "{biharmonic_mean:+.2f} ({biharmonic_min:+.2f})",
            "Over each image's best peer": "{best_peer_mean:+.2f} ({best_peer_min:+.2f})",
            "Seconds": "{seconds:.2f}",
            "Speedup over FSR_FAST": "{speedup:.1f}",
        },
        summarize_inpainting,
    ),
    "scaling": TableSpec(
        "scaling",
        {
            "Case": "{case}",
            "Entries or pixels": "{size:,}",
            "Seconds": "{seconds:.2f}",
            "GB": "{gigabytes:.2f}",
        },
    ),
    "first_calls": TableSpec(
        "interfaces",
        {
            "Call": "{call}",
            "First call, empty cache (s)": "{first_empty:.1f}",
            "First call, cached (s)": "{first_cached:.2f}",
            "50×50 cells (s)": "{small:.3f}",
            "Large case / 10 (s)": "{usual:.2f}",
            "Large case (s)": "{large:.2f}",
            "Speedup on two threads": "{speedup:.1f}",
        },
        select_main_calls,
    ),
}


def format_table(spec: TableSpec) -> str:
    """Return the Markdown table of `spec`. A cell is empty if one of its fields is NaN."""
    results = pd.read_csv(FIGURES_DIRECTORY / f"{spec.csv_name}.csv")
    if spec.transform is not None:
        results = spec.transform(results)
    rows = [list(spec.columns), ["---"] * len(spec.columns)]
    for record in results.to_dict("records"):
        rows.append([_format_cell(template, record) for template in spec.columns.values()])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _format_cell(template: str, record: Mapping[str, object]) -> str:
    field_names = re.findall(r"{(\w+)", template)
    if any(pd.isna(record[name]) for name in field_names):
        return ""
    return template.format_map(record)


def replace_tables(page_text: str) -> str:
    """Return `page_text` with the current table between each pair of markers."""

    def format_section(match: re.Match[str]) -> str:
        name = match[1]
        return f"<!-- table: {name} -->\n\n{format_table(TABLE_SPECS[name])}\n\n<!-- end table -->"

    return _TABLE_PATTERN.sub(format_section, page_text)


if __name__ == "__main__":
    PAGE_PATH.write_text(replace_tables(PAGE_PATH.read_text(encoding="utf-8")), encoding="utf-8")
