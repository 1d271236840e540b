"""Figures and typeset tables."""

import numpy as np
import pandas as pd
import pytest

from _images import Crop, find_detailed_crop, plot_zoomed_grid
from _script import (
    build_parser,
    extract_curves,
    is_standard_run,
    load_or_compute,
    plot_line_panels,
    save_result,
)


def make_scores(methods):
    rows = [
        ("a", method, rate, seed, rate + seed) for method in methods for rate in (1, 2) for seed in (0, 2)
    ]
    return pd.DataFrame(rows, columns=["image", "method", "rate", "seed", "psnr"])


def typeset(table, directory):
    save_result(table, "table", directory, committed=False)
    return [(directory / f"table.{suffix}").read_text(encoding="utf-8") for suffix in ("tex", "md")]


def test_typeset_tables_have_labels_and_standard_deviations(tmp_path):
    table = pd.DataFrame({"method": ["svt_plain"], "psnr": [31.2345], "psnr_sd": [0.123], "rse": [4.8e-5]})
    latex, markdown = typeset(table, tmp_path)
    assert r"Method & PSNR (dB) & RSE \\" in latex
    assert r"SVT (plain) & $31.23$ ± $0.12$ & $4.8 \times 10^{-5}$ \\" in latex
    assert "| SVT (plain) | 31.23 ± 0.12 | 4.8e-05 |" in " ".join(markdown.split())


def test_typeset_tables_escape_text(tmp_path):
    latex, markdown = typeset(
        pd.DataFrame({"method": ["my_fit|5%", "1e5"], "image": ["007", "08"]}), tmp_path
    )
    assert r"my\_fit\textbar{}5\% & 007" in latex
    assert r"| my\_fit\|5% | 007 | | 1e5 | 08 |" in " ".join(markdown.split())


def test_equal_figures_give_identical_pdf_files(tmp_path, monkeypatch):
    for name, timestamp in ("first", "0"), ("second", "86400"):
        monkeypatch.setenv("SOURCE_DATE_EPOCH", timestamp)
        figure = plot_line_panels(make_scores(["als"]), "image", "rate", "psnr")
        save_result(figure, name, tmp_path, committed=False)
    assert (tmp_path / "first.pdf").read_bytes() == (tmp_path / "second.pdf").read_bytes()


def test_curves_have_mean_and_standard_deviation_over_seeds():
    curve = extract_curves(make_scores(["als"]), "rate", "psnr")["ALS"]
    np.testing.assert_allclose(curve.y, [2, 3])
    np.testing.assert_allclose(curve.errors, np.sqrt(2))


def test_seven_methods_are_divided_between_two_panels():
    figure = plot_line_panels(make_scores("abcdefg"), "image", "rate", "psnr")
    assert [len(axes.containers) for axes in figure.axes] == [4, 3]


def test_legend_shows_user_names_literally():
    figure = plot_line_panels(make_scores(["_mine", r"$\x$"]), "image", "rate", "psnr")
    figure.draw_without_rendering()
    assert [text.get_text() for text in figure.axes[0].get_legend().get_texts()] == ["_mine", r"\$\x\$"]


def test_replot_reads_committed_table_without_computing():
    table = pd.DataFrame({"method": ["NA", "als"], "error": [0.5, np.nan]})
    save_result(table, "scores", None, committed=True)
    parser = build_parser(None, replot=True)
    arguments = parser.parse_args(["--replot"])
    assert load_or_compute(arguments, "scores", pytest.fail).equals(table)
    assert is_standard_run(parser, arguments)


def test_zoomed_grid_enlarges_most_detailed_region():
    pixels = np.zeros((50, 60))
    pixels[31:39, 11:19] = np.random.default_rng(0).uniform(100, 255, (8, 8))
    assert find_detailed_crop(pixels) == Crop(30, 10, 10)
    zoom_axes = plot_zoomed_grid([{"truth": pixels}]).axes[1]
    np.testing.assert_allclose(zoom_axes.images[0].get_array(), pixels[30:40, 10:20] / 255)
