"""`inpaint`: validate an image of any dtype and size, and run an inpainting method on its tiles."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from numba import get_num_threads, set_num_threads

from algorithms.nonlocal_gaussian import Quality, run_gaussian_passes
from algorithms.nonlocal_riemannian import run_riemannian_passes
from kernels.data.validation import check_choice, check_mask, check_real
from kernels.image.driver import InpaintingMethod
from kernels.runtime.array_types import Array
from kernels.runtime.blas import limit_blas_threads
from kernels.solver.progress import wrap_with_progress_bar
from rankfill.inpainting.planning import (
    count_missing_per_cell,
    inpaint_tiles,
    plan_inpainting,
    sum_known_per_cell,
    write_pixels,
)
from rankfill.inpainting.tiling import Tile

# The maximum number of batches that are filled concurrently. Each needs about 100 MB for a color image.
_MAX_WORKERS = 8
# Batches run concurrently only if there are this many for each worker, to balance the load. Empirical.
_MIN_BATCHES_PER_WORKER = 2
# By default, a progress bar is shown if the cells to fill have more pixels than this. Empirical.
_PROGRESS_BAR_AREA = 2e6


def inpaint(
    image: Any,
    *,
    known: Any = None,
    missing: Any = None,
    quality: Quality = "fast",
    method: str = "nonlocal_gaussian",
    progress: bool | None = None,
) -> Any:
    """Return a copy of an image with its missing pixels filled.

    Parameters
    ----------
    image : array_like or dask.array.Array, of shape (H, W) or (H, W, C)
        Integer or floating-point pixels on any scale. Without `known` or `missing`, NaN marks a missing
        pixel. The masked entries of a masked array are always missing.
    known : array_like of shape (H, W) or (H, W, C), optional
        A mask that is true at the known pixels. The values of the other pixels are ignored.
    missing : array_like of shape (H, W) or (H, W, C), optional
        The alternative to `known`: a mask that is nonzero at the missing pixels, as in scikit-image and
        OpenCV.
    quality : {"fast", "best"}, default "fast"
        See `nonlocal_gaussian`.
    method : {"nonlocal_gaussian", "nonlocal_riemannian"}, default "nonlocal_gaussian"
        The solver. `nonlocal_riemannian`, the method of Liu et al. (2019), supports only the default
        `quality`.
    progress : bool, optional
        Whether to show a progress bar. By default, one is shown if the region to fill exceeds two
        megapixels, or if the run takes over two seconds in a terminal.

    Returns
    -------
    ndarray or dask.array.Array
        The filled image, with the shape, the dtype and the known pixels of `image`. It is a Dask array if
        `image` is one.

    Raises
    ------
    TypeError
        If both `known` and `missing` are passed.
    ValueError
        If `image` or the mask has an invalid shape, a known pixel is not finite, or a channel has no known
        pixel.

    Notes
    -----
    Only the surroundings of the missing pixels are processed, in tiles.

    A Dask array gives the same values as an array in memory. It is read immediately to plan the tiles,
    which are filled when the result is computed.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> image = np.add.outer(np.arange(32), np.arange(32)).astype(np.uint8)
    >>> missing = np.zeros(image.shape, bool)
    >>> missing[10, 20:23] = True
    >>> image[missing] = 0
    >>> rankfill.inpaint(image, missing=missing)[10, 19:24]
    array([29, 30, 31, 32, 33], dtype=uint8)
    """
    run_passes = _select_method(method, quality)
    is_dask_array = hasattr(image, "dask") and hasattr(image, "rechunk")
    if is_dask_array:
        check_real(np.empty(0, image.dtype))  # Check the dtype without computing the array.
        pixels = image
    else:
        pixels = check_real(image)
    if pixels.ndim not in (2, 3) or not pixels.size > 0:  # The size of a Dask array can be NaN.
        raise ValueError(f"image must have a nonempty shape (H, W) or (H, W, C), got shape {pixels.shape}.")
    missing_mask = _ensure_channel_axis(_build_missing_mask(pixels, known, missing))
    if np.ma.is_masked(image):
        missing_mask = missing_mask | _ensure_channel_axis(image.mask)

    if is_dask_array:
        from rankfill.inpainting.dask_backend import inpaint_dask_array  # Dask is an optional dependency.

        result = inpaint_dask_array(_ensure_channel_axis(image), missing_mask, run_passes)
        return result if image.ndim == 3 else result[..., 0]
    result = np.array(pixels, order="C")
    with limit_blas_threads():
        _inpaint_in_place(_ensure_channel_axis(result), np.asarray(missing_mask), run_passes, progress)
    return result


def _select_method(method: str, quality: Quality) -> InpaintingMethod:
    """Validate `method` and `quality`, and return the corresponding function."""
    check_choice("quality", quality, ("fast", "best"))
    check_choice("method", method, ("nonlocal_gaussian", "nonlocal_riemannian"))
    if method == "nonlocal_gaussian":
        return partial(run_gaussian_passes, quality=quality)
    if quality != "fast":
        raise ValueError(f"quality={quality!r} requires method='nonlocal_gaussian', got method={method!r}.")
    return run_riemannian_passes


def _ensure_channel_axis(array: Any) -> Any:
    """Return a view of `array` with three axes."""
    return array if array.ndim == 3 else array[..., None]


def _build_missing_mask(pixels: Any, known: Any, missing: Any) -> Any:
    """Return the boolean mask of missing pixels that `known` or `missing` specifies, or else that of NaN."""
    if known is not None and missing is not None:
        raise TypeError("Pass either known or missing, not both.")
    valid_shapes = (pixels.shape, pixels.shape[:2], (*pixels.shape[:2], 1))
    if known is not None:
        if hasattr(known, "dask"):
            _check_dask_mask_shape("known", known, valid_shapes)
            return known == 0
        return ~check_mask("known", known, *valid_shapes)
    if missing is not None:
        if hasattr(missing, "dask"):
            _check_dask_mask_shape("missing", missing, valid_shapes)
            return missing != 0
        return check_mask("missing", check_real(missing).astype(bool, copy=False), *valid_shapes)
    return np.isnan(pixels)


def _check_dask_mask_shape(name: str, mask: Any, valid_shapes: tuple[tuple[int, ...], ...]) -> None:
    """Raise ValueError unless `mask` has one of `valid_shapes`, the first of which is the image's."""
    if mask.shape not in valid_shapes:
        raise ValueError(f"{name} has shape {mask.shape}, but the data has shape {valid_shapes[0]}.")


def _inpaint_in_place(
    image: Array, missing: Array, run_passes: InpaintingMethod, progress: bool | None
) -> None:
    """Fill the `missing` pixels of `image` in place. Both arrays have three axes."""
    missing_counts = count_missing_per_cell(image, missing)
    plan = plan_inpainting(image, missing, missing_counts, partial(sum_known_per_cell, image, missing))
    if plan.coarse_fill is not None:
        image_box = np.s_[0 : image.shape[0], 0 : image.shape[1]]
        missing = plan.coarse_fill.fill_pixels(image, missing, image_box)
    if progress is None and plan.area > _PROGRESS_BAR_AREA:
        progress = True

    def fill_batch(batch: list[Tile]) -> None:
        pixels = [image[tile.padded_box] for tile in batch]
        masks = [missing[tile.padded_box] for tile in batch]
        cores = inpaint_tiles(batch, pixels, masks, plan.scale, run_passes)
        for tile, values in zip(batch, cores, strict=True):
            write_pixels(image[tile.core], values, missing[tile.core])

    # Running whole batches concurrently scales better than parallel kernels, because it includes NumPy code.
    thread_count = get_num_threads()
    worker_count = min(thread_count, _MAX_WORKERS)
    if len(plan.batches) < _MIN_BATCHES_PER_WORKER * worker_count:
        worker_count = 1
    threads_per_worker = thread_count // worker_count
    executor = ThreadPoolExecutor(worker_count, initializer=set_num_threads, initargs=(threads_per_worker,))
    try:
        map_batches = executor.map if worker_count > 1 else map
        for _ in wrap_with_progress_bar(map_batches(fill_batch, plan.batches), progress, len(plan.batches)):
            pass
    finally:
        executor.shutdown(cancel_futures=True)
