import numpy as np
import pytest
from skimage import data
from skimage.io import imread

from _damage import make_missing_mask
from _images import fill_biharmonic
from rankfill import inpaint, nonlocal_gaussian
from tests.support import compute_psnr

CAMERA = data.camera()[80:208, 180:308]
ASTRONAUT = data.astronaut()[40:168, 160:288]


def remove_pixels(truth, mask_kind):
    """Return `truth` as floats, with NaN at the pixels of a mask of this kind."""
    incomplete = truth.astype(float)
    incomplete[make_missing_mask(mask_kind, truth.shape)] = np.nan
    return incomplete


@pytest.mark.parametrize("truth", [CAMERA, ASTRONAUT], ids=["gray", "rgb"])
@pytest.mark.parametrize(
    ("mask_kind", "min_gain"),
    [("random3", 0), ("random30", 0.8), ("text", 1), ("blocks", 0.5), ("mixed", 1), ("lattice", 0)],
)
def test_nonlocal_gaussian_exceeds_biharmonic_psnr(truth, mask_kind, min_gain):
    incomplete = remove_pixels(truth, mask_kind)
    psnr = compute_psnr(truth, nonlocal_gaussian(incomplete).filled())
    assert psnr > compute_psnr(truth, fill_biharmonic(incomplete)) + min_gain


def test_mean_psnr_on_large_holes_exceeds_biharmonic():
    gains = []
    for top in range(60, 400, 60):
        truth = data.camera()[top : top + 112, 200:312]
        incomplete = remove_pixels(truth, "hole")
        baseline_psnr = compute_psnr(truth, fill_biharmonic(incomplete))
        gains.append(compute_psnr(truth, inpaint(incomplete)) - baseline_psnr)
    assert np.mean(gains) > 0.2


def test_psnr_on_house_exceeds_nonlocal_riemannian(data_folder):
    truth = imread(data_folder / "images/gray/house.png")
    incomplete = remove_pixels(truth, "random30")
    baseline_psnr = compute_psnr(truth, inpaint(incomplete, method="nonlocal_riemannian"))
    assert compute_psnr(truth, inpaint(incomplete)) > baseline_psnr + 0.5


def test_best_quality_exceeds_fast_psnr():
    incomplete = remove_pixels(CAMERA, "random30")
    fast_psnr = compute_psnr(CAMERA, inpaint(incomplete))
    assert compute_psnr(CAMERA, inpaint(incomplete, quality="best")) > fast_psnr


@pytest.mark.parametrize("channel_count", [3, 6])
def test_joint_fill_exceeds_per_channel_psnr_with_independent_masks(channel_count):
    truth = np.dstack([ASTRONAUT, 255 - ASTRONAUT])[..., :channel_count]
    incomplete = np.where(np.random.default_rng(0).random(truth.shape) > 0.3, np.nan, truth)
    per_channel = np.dstack([inpaint(plane) for plane in np.moveaxis(incomplete, 2, 0)])
    assert compute_psnr(truth, inpaint(incomplete)) > compute_psnr(truth, per_channel) + 2
