"""The command-line options and scores of table3_psnr.py."""

import numpy as np
import pandas as pd
import pytest
from skimage import data
from skimage.io import imsave

import table3_psnr
from _images import compute_saturated_psnr


def test_table_includes_published_and_measured_scores(data_directory, tmp_path, capsys):
    table3_psnr.main(["--images", "house", "--rates", "30", "--out", str(tmp_path)])
    table = pd.read_csv(tmp_path / "table3_psnr.csv").set_index("method")
    assert table.loc["svt", ["printed_psnr", "printed_ssim"]].tolist() == [30.2986, 0.6472]
    # The expected values come from plain NumPy versions of the baselines, with full SVDs.
    expected = [23.62, 20.08, 24.85, 25.25]
    assert table.psnr[["svp", "optspace", "svt", "ialm"]].tolist() == pytest.approx(expected, abs=0.1)
    assert "8-bit saturated" in capsys.readouterr().out


def test_user_image_and_method_are_scored(tmp_path):
    imsave(tmp_path / "custom.png", data.astronaut()[:40, :50])
    (tmp_path / "custom.py").write_text(
        "import numpy\ndef solve(x): return numpy.nan_to_num(x, nan=numpy.nanmean(x))"
    )
    arguments = ["--images", f"{tmp_path}/custom.png", "--rates", "50", "--seeds", "2"]
    arguments += ["--methods", "svt", f"{tmp_path}/custom.py:solve", "--out", str(tmp_path)]
    table3_psnr.main(arguments)
    table = pd.read_csv(tmp_path / "table3_psnr.csv")
    assert table[["image", "rate", "method"]].to_numpy().tolist() == [
        ["custom", 50, "svt"],
        ["custom", 50, "solve"],
    ]
    assert table.psnr[0] > table.psnr[1]
    assert (table.psnr_sd > 0).all()
    assert table.printed_psnr.isna().all()


def test_unavailable_images_fall_back_to_bundled_images(monkeypatch, figures_directory, capsys):
    monkeypatch.delenv("RANKFILL_DATA", raising=False)
    table3_psnr.main(["--quick", "--methods", "svp"])
    table = pd.read_csv(figures_directory / "local/table3_psnr.csv")
    assert set(table.image) == {"camera", "coins"}
    assert table.printed_psnr.isna().all()
    assert "using scikit-image's camera" in capsys.readouterr().out


@pytest.mark.parametrize("option", ["--images", "--methods"])
def test_unknown_name_exits_with_valid_choices(option):
    with pytest.raises(SystemExit, match=r"unknown is neither .* nor one of"):
        table3_psnr.main([option, "unknown"])


def test_saturated_psnr_matches_8_bit_arithmetic():
    truth = np.array([[200.0, 10, 13, 0]])
    estimate = np.array([[0.0, 200, 10, 0]])
    expected = 10 * np.log10(255**2 / ((255 + 0 + 9 + 0) / 4))
    assert compute_saturated_psnr(truth, estimate) == pytest.approx(expected)
