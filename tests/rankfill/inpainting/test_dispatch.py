import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from skimage import data

from rankfill import inpaint, nonlocal_gaussian
from tests.support import compute_psnr

PHOTO = data.astronaut()[60:124, 180:260]
FLOAT_PHOTO = PHOTO.astype(float)
MISSING = np.random.default_rng(0).random(PHOTO.shape[:2]) < 0.5
MISSING_RGB = np.dstack([MISSING] * 3)
INCOMPLETE = np.where(MISSING_RGB, np.nan, FLOAT_PHOTO)


def make_tiled_problem():
    """Return a wide image, and a mask with a scratch and isolated pixels that needs many tiles."""
    truth = np.tile(data.camera()[:400], 2)
    missing = np.random.default_rng(0).random(truth.shape) < 1e-4
    cols = np.arange(truth.shape[1])
    for row_offset in range(3):
        missing[cols // 3 + row_offset, cols] = True
    return truth, missing


@given(
    st.tuples(st.integers(1, 40), st.integers(1, 40), st.sampled_from([1, 2, 3, 4, 9])),
    st.sampled_from(["u1", "u2", "i2", ">u2", "i8", "f2", "f4", "f8", "?"]),
    st.floats(0, 1),
    st.booleans(),
)
def test_inpaint_preserves_shape_dtype_known_pixels_and_range(shape, dtype, known_fraction, has_common_mask):
    rng = np.random.default_rng(shape)
    values = 100 * rng.random(shape)
    image = np.where(rng.random(shape) < 0.8, values, 0).astype(dtype)
    image.flags.writeable = False
    mask_shape = (*shape[:2], 1) if has_common_mask else shape
    known = rng.random(mask_shape) < known_fraction
    known[-1, 0] = True

    result = inpaint(image, known=known)

    is_known = np.broadcast_to(known, shape)
    assert result.shape == shape
    assert result.dtype == image.dtype
    assert result[is_known].tobytes() == image[is_known].tobytes()
    assert result.min() >= image[is_known].min() - 1e-4
    assert result.max() <= image[is_known].max() + 1e-4


@pytest.mark.parametrize(
    ("image", "options"),
    [
        pytest.param(FLOAT_PHOTO, {"missing": MISSING}, id="missing"),
        pytest.param(np.where(MISSING_RGB, np.inf, FLOAT_PHOTO), {"known": ~MISSING_RGB}, id="known"),
        pytest.param(np.asfortranarray(FLOAT_PHOTO), {"missing": MISSING * np.arange(1, 81)}, id="nonzero"),
        pytest.param(np.ma.array(FLOAT_PHOTO, mask=MISSING_RGB), {}, id="masked_array"),
    ],
)
def test_inpaint_with_mask_matches_nan_input(image, options):
    assert_array_equal(inpaint(image, **options), inpaint(INCOMPLETE))


def test_inpaint_rounds_result_for_integer_image():
    assert_array_equal(inpaint(PHOTO, missing=MISSING), inpaint(INCOMPLETE).round())


def test_inpaint_matches_nonlocal_gaussian_on_single_tile():
    assert_allclose(nonlocal_gaussian(INCOMPLETE).filled(), inpaint(INCOMPLETE), atol=1e-3)


@pytest.mark.parametrize(("scale", "offset"), [(1e-8, 0), (1e200, 0), (1, 1e9), ([1e-6, 1, 1e6], 0)])
def test_psnr_is_insensitive_to_scale_and_offset(scale, offset):
    transformed = PHOTO * np.array(scale, float) + offset
    result = (inpaint(transformed, missing=MISSING) - offset) / scale
    baseline_psnr = compute_psnr(PHOTO, inpaint(PHOTO, missing=MISSING))
    assert compute_psnr(PHOTO, result) > baseline_psnr - 0.3


def test_outlier_pixel_does_not_degrade_distant_rows():
    image = PHOTO.astype(np.float32)
    known_col = np.argmin(MISSING[2])
    image[2, known_col] = 1e30
    psnr = compute_psnr(PHOTO[20:], inpaint(image, missing=MISSING)[20:])
    baseline_psnr = compute_psnr(PHOTO[20:], inpaint(PHOTO, missing=MISSING)[20:])
    assert psnr > baseline_psnr - 1


def test_constant_alpha_channel_does_not_change_result():
    alpha = np.full(MISSING.shape, 255, np.uint8)
    expected = np.dstack([inpaint(PHOTO, missing=MISSING), alpha])
    assert_array_equal(inpaint(np.dstack([PHOTO, alpha]), missing=MISSING), expected)


@pytest.mark.parametrize(
    ("image", "options", "error", "message"),
    [
        (PHOTO, {"missing": np.ones((64, 80))}, ValueError, r"no known pixel\.$"),
        (PHOTO, {"known": np.ones((64, 80, 3)) * [1, 0, 1]}, ValueError, "no known pixel in channel 1"),
        (PHOTO, {"missing": MISSING.T}, ValueError, r"\(80, 64\).*\(64, 80, 3\)"),
        (PHOTO, {"missing": MISSING, "known": ~MISSING}, TypeError, "not both"),
        (PHOTO, {"quality": "good"}, ValueError, "'fast' or 'best'"),
        (PHOTO, {"method": "svt"}, ValueError, "'nonlocal_gaussian' or"),
        (PHOTO, {"method": "nonlocal_riemannian", "quality": "best"}, ValueError, "'best' requires method="),
        (PHOTO + 1j, {}, TypeError, "complex"),
        ([1.0, np.nan], {}, ValueError, r"\(H, W\) or \(H, W, C\), got shape \(2,\)"),
        ([[1, np.nan], [np.inf, 2]], {}, ValueError, r"got inf at index \(1, 0\)"),
    ],
)
def test_inpaint_reports_cause_of_invalid_input(image, options, error, message):
    with pytest.raises(error, match=message):
        inpaint(image, **options)


def test_progress_bar_reaches_100_percent(capsys):
    truth, missing = make_tiled_problem()
    inpaint(truth, missing=missing, progress=True)
    assert "100%" in capsys.readouterr().err


def test_tiled_psnr_is_close_to_whole_image_psnr():
    truth, missing = make_tiled_problem()
    whole_image_result = nonlocal_gaussian(np.where(missing, np.nan, truth)).filled()
    tiled_result = inpaint(truth, missing=missing)
    assert compute_psnr(truth, tiled_result) > compute_psnr(truth, whole_image_result) - 0.5


def test_tiled_result_is_independent_of_thread_count():
    truth, missing = make_tiled_problem()
    expected = inpaint(truth, missing=missing)
    thread_count = numba.get_num_threads()
    numba.set_num_threads(1)
    try:
        assert_array_equal(inpaint(truth, missing=missing), expected)
    finally:
        numba.set_num_threads(thread_count)


def test_inpaint_reproduces_linear_gradient_in_deep_hole():
    rows, cols = np.indices((333, 410))
    truth = 0.3 * rows + 0.2 * cols
    missing = (abs(rows - 160) < 128) & (abs(cols - 207) < 160)
    assert_allclose(inpaint(truth, missing=missing), truth, atol=2)
