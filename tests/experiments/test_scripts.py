"""Run every script with --quick, and check its output files, CSV columns and results."""

import importlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

import regenerate


class Expectation(NamedTuple):
    """The space-separated CSV columns of a script, and a predicate that its table satisfies."""

    columns: str
    is_plausible: Callable[[pd.DataFrame], bool]


def is_within(values, low, high):
    """Return whether there are values and all lie in [low, high], which excludes NaN."""
    return len(values) > 0 and values.between(low, high).all()


def get_method_values(table, method, column):
    return table.loc[table["method"] == method, column].reset_index(drop=True)


def is_greater(table, column, method, other_method):
    """Return whether `column` is greater for `method` than for `other_method` in every case."""
    difference = get_method_values(table, method, column) - get_method_values(table, other_method, column)
    return len(difference) > 0 and (difference > 0).all()


def has_accurate_als_recovery(table):
    return is_within(get_method_values(table, "als", "relative_error"), 0, 1e-4)


def has_published_path_and_negative_certificate(table):
    return np.allclose(table.value[:3], [2 / 3, 1 / 2, 1 / 6], atol=1e-5) and table.value.iloc[-1] < 0


def has_inverse_with_zero_missing_block(table):
    return np.allclose(np.linalg.inv(table.to_numpy())[1:6, 6:], 0, atol=1e-5)


def has_decreasing_changes(table):
    changes = table[table.quantity == "Relative change"].groupby("method")["value"]
    return is_within(changes.last() / changes.max(), 0, 0.1)


RECOVERY_COLUMNS = "method seed relative_error seconds"
STABILITY_COLUMNS = "missing method run psnr error steps"
PEER_COLUMNS = "workload method seconds ratio"
EXPECTATIONS = {
    "coherence": Expectation(f"spikiness mu0 {RECOVERY_COLUMNS}", has_accurate_als_recovery),
    "complete_series": Expectation(
        "case length complete interpolation reported worst",
        lambda table: is_within(table.complete / table.interpolation, 0.1, 1.1),
    ),
    # Mean imputation has an error of 1.
    "complete_tables": Expectation(
        "table hidden complete IterativeImputer KNNImputer ratio reported_over_true in_own_units",
        lambda table: is_within(table.complete, 0.1, 0.7) and is_within(table.reported_over_true, 0.5, 2),
    ),
    "condition_number": Expectation(f"condition {RECOVERY_COLUMNS}", has_accurate_als_recovery),
    "example62_1_max_det": Expectation(
        "pattern entry value printed_value", has_published_path_and_negative_certificate
    ),
    "example62_6_sensors": Expectation(
        "noise seed error error_from_truth loose seconds",
        lambda table: is_within(table.error - table.noise / 2, -1, 1e-8),
    ),
    "example62_7_solvers": Expectation(
        "method iteration seconds relative_error",
        lambda table: is_within(table.groupby("method").relative_error.last(), 0, 1e-3),
    ),
    "figure1_pipeline": Expectation(
        "stage scored_on psnr", lambda table: 25 < table.psnr.iloc[0] < table.psnr.iloc[-1] < 50
    ),
    "figure2_patch_group": Expectation(
        "row column distance singular_value",
        lambda table: table.distance[0] == 0 and table.singular_value[0] > 10 * table.singular_value[20],
    ),
    "figure3_manifold_cg": Expectation("step cost", lambda table: (np.diff(table.cost) < 0).all()),
    "figure4_results": Expectation(
        "image method psnr ssim", lambda table: is_greater(table, "psnr", "nonlocal_riemannian", "svt")
    ),
    "hangzhou_metro": Expectation(
        "hidden method mape rmse seconds printed_mape printed_rmse",
        lambda table: is_within(table.mape, 0.1, 0.3),
    ),
    "inpainting_example": Expectation("damage psnr", lambda table: is_within(table.psnr, 25, 50)),
    "insurance_correlation": Expectation("0 1 2 3 4 5 6 7 8 9", has_inverse_with_zero_missing_block),
    "interfaces": Expectation(
        "call first_cached small", lambda table: is_within(table.first_cached.fillna(table.small), 1e-6, 600)
    ),
    # Predicting the global mean has an RMSE above 1.1.
    "movielens": Expectation(
        "method source rmse within_90_percent_interval seconds",
        lambda table: is_within(table.rmse, 0.85, 0.95),
    ),
    "movielens_ranking": Expectation(
        "method rank precision_at_10 recall_at_10 ndcg_at_10 "
        "precision_at_10_sd recall_at_10_sd ndcg_at_10_sd",
        lambda table: is_greater(table, "ndcg_at_10", "implicit_als", "popularity"),
    ),
    "peers_imputer": Expectation(f"{PEER_COLUMNS} error", lambda table: is_within(table.error, 0.3, 0.9)),
    "peers_inpainting": Expectation(
        "image damage method psnr seconds", lambda table: is_greater(table, "psnr", "inpaint", "biharmonic")
    ),
    "peers_matrix": Expectation(
        f"{PEER_COLUMNS} error remark", lambda table: is_within(table.error.abs(), 0, 1e-5)
    ),
    "peers_recommenders": Expectation(
        f"{PEER_COLUMNS} score",
        lambda table: (
            is_within(get_method_values(table, "recommend", "score"), 0.99, 1)
            and is_within(table.score, 0.5, 2.5)
        ),
    ),
    "peers_robust": Expectation(
        f"{PEER_COLUMNS} error error_ratio remark",
        lambda table: is_within(get_method_values(table, "robust_als", "error_ratio"), 0.9, 1.25),
    ),
    "peers_structured": Expectation(
        f"{PEER_COLUMNS} error",
        lambda table: is_within(get_method_values(table, "max_det", "error"), 0, 1e-8),
    ),
    "peers_decompositions": Expectation(
        f"{PEER_COLUMNS} error remark", lambda table: is_within(table.error, 0, 1e-4)
    ),
    "peers_tensor": Expectation(
        f"{PEER_COLUMNS} error remark",
        lambda table: is_within(get_method_values(table, "tt_als", "error"), 0, 1e-5),
    ),
    "network_folds": Expectation(
        "shape noise seed error error_from_truth converged seconds",
        lambda table: is_within(table.error / table.error_from_truth, 0, 1.5),
    ),
    "phase_transition": Expectation(
        "method rank seed min_fraction", lambda table: is_within(table.min_fraction, 0.4, 0.8)
    ),
    "power_grid": Expectation("loss share method degrees", lambda table: is_within(table.degrees, 0.001, 1)),
    "proteins": Expectation(
        "protein atoms largest_error loose seconds", lambda table: is_within(table.largest_error, 0, 1e-6)
    ),
    "sample_complexity": Expectation(
        "method n seed entries", lambda table: is_greater(table, "entries", "ialm", "Lower bound")
    ),
    "regularization": Expectation(
        "seed method oversampling noise offset converged over_column_means over_best_ridge",
        lambda table: is_within(get_method_values(table, "als", "over_column_means"), 0, 1),
    ),
    "scaling": Expectation(
        "case size seconds gigabytes", lambda table: is_within(table.gigabytes, 1e-5, 0.1)
    ),
    "schatten_convergence": Expectation(
        "image method step error rank",
        lambda table: is_within(get_method_values(table, "p = 0.1, decay 0.9", "error").tail(1), 0, 1e-4),
    ),
    "schatten_figure1_images": Expectation(
        "image height width rank",
        lambda table: table["rank"][0] == 1 and is_within(table["rank"][1:], 100, 512),
    ),
    "schatten_figure2_stability": Expectation(
        STABILITY_COLUMNS, lambda table: is_greater(table, "steps", "MEN-Sp2", "MEN-Sp0")
    ),
    "schatten_figure3_results": Expectation(
        "image method error printed_error",
        lambda table: is_within(table.error[table.image == "chelsea"], 0, 1e-5),
    ),
    "schatten_measurements": Expectation(
        "operator oversampling method error seconds", lambda table: is_within(table.error, 0, 1e-5)
    ),
    "schatten_noise": Expectation(
        "solver noise method seed error rank",
        lambda table: is_greater(table, "error", "exact fit, noise=0", "default"),
    ),
    "schatten_table1_synthetic": Expectation(
        STABILITY_COLUMNS, lambda table: is_within(table.psnr, 130, 170)
    ),
    "schatten_table2_strip": Expectation(STABILITY_COLUMNS, lambda table: is_within(table.psnr, 130, 170)),
    "schatten_table3_recovery": Expectation(
        "image missing method error cpu_seconds printed_error printed_time",
        lambda table: is_within(table.error, 0, 1e-4),
    ),
    "structure_from_motion": Expectation(
        "tracks seed rms printed_rms seconds",
        lambda table: is_within(table.rms / table.printed_rms, 0.999, 1.5),
    ),
    "table3_ablation": Expectation(
        "image rate variant method psnr ssim settings", lambda table: is_within(table.psnr, 10, 60)
    ),
    "table3_psnr": Expectation(
        "image rate method psnr ssim seconds printed_psnr printed_ssim psnr_saturated source",
        lambda table: is_greater(table, "psnr", "nonlocal_riemannian", "svt"),
    ),
    "tt_figure1_images": Expectation(
        "image axis length rank_to_one_percent",
        lambda table: is_within(table.rank_to_one_percent / table.length, 0.01, 1),
    ),
    "tt_figure2_results": Expectation(
        "image method rank settings psnr", lambda table: is_within(table.psnr, 10, 50)
    ),
    "tt_figure3_sampling": Expectation(
        "image side rate seed method rank settings rse psnr", lambda table: is_within(table.rse, 0.001, 0.3)
    ),
    "tt_figure4_convergence": Expectation("image quantity method at value", has_decreasing_changes),
    "tt_figure5_synthetic": Expectation(
        "tensor rate seed method rse",
        lambda table: is_within(get_method_values(table, "tt_als", "rse"), 0, 1e-4),
    ),
}


@pytest.mark.parametrize("script_path", regenerate.SCRIPTS, ids=lambda path: path.stem)
def test_quick_run_writes_plausible_results_to_local_directory(script_path, figures_directory, request):
    name = script_path.stem
    if "require_dataset(" in script_path.read_text(encoding="utf-8"):
        request.getfixturevalue("data_directory")
    importlib.import_module(name).main(["--quick"])

    assert [path.name for path in figures_directory.iterdir()] == ["local"]
    assert (figures_directory / f"local/{name}.png").stat().st_size > 10_000
    assert all((figures_directory / f"local/{name}.{suffix}").exists() for suffix in ("pdf", "tex", "md"))
    table = pd.read_csv(figures_directory / f"local/{name}.csv")
    assert len(table) > 1
    assert list(table.columns) == EXPECTATIONS[name].columns.split()
    assert EXPECTATIONS[name].is_plausible(table), table.to_string()


def test_regenerate_runs_matching_scripts(tmp_path):
    regenerate.main(["--only", "schatten_figure1*", "--quick", "--out", str(tmp_path)])
    assert (tmp_path / "schatten_figure1_images.png").exists()


def test_regenerate_lists_failed_scripts(tmp_path, monkeypatch):
    monkeypatch.setenv("RANKFILL_DATA", str(tmp_path))
    with pytest.raises(SystemExit, match=r"scripts failed.*: movielens"):
        regenerate.main(["--only", "movielens", "--out", str(tmp_path)])
