import numpy as np
import pytest
from skimage import data
from skimage.io import imread
from skimage.restoration import inpaint_biharmonic

from rankfill import nonlocal_riemannian, observe
from tests.support import compute_psnr


@pytest.mark.parametrize(("image_name", "min_psnr"), [("house", 35.0), ("barbara", 32.0)])
def test_nonlocal_riemannian_reaches_min_psnr_on_paper_images(data_folder, image_name, min_psnr):
    truth = imread(data_folder / f"images/gray/{image_name}.png")
    known = np.random.default_rng(0).random(truth.shape) < 0.3
    filled = nonlocal_riemannian(observe(truth, known=known)).filled()
    assert compute_psnr(truth, filled) >= min_psnr


@pytest.mark.parametrize(
    "truth", [data.brick()[:128, :128, None], data.astronaut()[:128, 150:278]], ids=["gray", "rgb"]
)
def test_nonlocal_riemannian_exceeds_biharmonic_psnr(truth):
    known = np.random.default_rng(0).random(truth.shape[:2]) < 0.4
    baseline = 255 * inpaint_biharmonic(truth, ~known, channel_axis=2)
    filled = nonlocal_riemannian(np.where(known[..., None], truth, np.nan)).filled()
    assert compute_psnr(truth, filled) > compute_psnr(truth, baseline) + 1
