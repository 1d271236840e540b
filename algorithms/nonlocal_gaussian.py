"""Inpainting with a Gaussian for each group of similar patches: this project's own method.

The depth of a pixel is its chessboard distance from the nearest pixel that is known in some channel.
"""

from collections import deque
from collections.abc import Iterator
from functools import partial
from math import ceil, sqrt
from typing import Literal, NamedTuple, Unpack

import numpy as np
from scipy.ndimage import distance_transform_cdt, uniform_filter

from kernels.data.conversion import ObservedLike
from kernels.data.validation import check_choice
from kernels.image.biharmonic import interpolate_biharmonic
from kernels.image.driver import iterate_inpainting, observe_image
from kernels.image.mask_analysis import compute_known_neighbor_fraction, detect_periodic_mask, dilate_mask
from kernels.image.model import Pixels
from kernels.image.patch_gaussian import PatchGroupParameters, accumulate_group_estimates
from kernels.image.patch_matching import PatchShape, choose_patch_shape, make_reference_grid
from kernels.image.planes import IntensityScale, PlanarImage, allocate_planes
from kernels.image.spectral_shrinkage import shrink_spectra
from kernels.runtime.array_types import Array
from kernels.runtime.simd import LANES, WIDE_VECTOR
from kernels.solver.driver import SolverOptions, iterate
from kernels.solver.result import Completion

Quality = Literal["fast", "best"]


class PassSchedule(NamedTuple):
    """The passes for one type of missing region. A pair gives the values of the first and the last pass."""

    patch_size: int  # The side length of a single-channel patch.
    stride: float  # The spacing of the reference patches, relative to the patch width.
    group_size: int  # The number of patches to which a Gaussian is fitted.
    estimated_patch_count: int  # The number of those whose missing pixels are estimated.
    pass_count: int
    window_sizes: tuple[int, int]  # The side length of the search window.
    noise_stds: tuple[float, float]  # The standard deviation of the noise, in gray levels.
    high_pass_weight: float  # The fraction of the local mean that is subtracted before matching.
    taper_length: float  # The standard deviation, in pixels, of the taper of the sample covariance.
    prior_weight: float  # The variance of the stationary prior, relative to the sample variance.
    correlation_length: float  # The distance in pixels at which the prior's correlation is 1 / e.
    spectral_pass_count: int = 0  # The number of passes of `shrink_spectra` that come first.
    averaged_pass_count: int = 1  # The result is the mean of this many final passes.


# All schedules and constants below are empirical.

# For pixels that are missing at random.
_RANDOM_LOSS_SCHEDULE = PassSchedule(
    patch_size=8,
    stride=1.0,
    group_size=30,
    estimated_patch_count=13,
    pass_count=6,
    window_sizes=(16, 36),
    noise_stds=(8, 1.7),
    high_pass_weight=0.6,
    taper_length=7,
    prior_weight=0.1,
    correlation_length=4,
)
# For text and scratches.
_STROKE_SCHEDULE = PassSchedule(
    patch_size=9,
    stride=1.0,
    group_size=36,
    estimated_patch_count=16,
    pass_count=6,
    window_sizes=(32, 48),
    noise_stds=(6, 1.3),
    high_pass_weight=0.3,
    taper_length=12,
    prior_weight=0.1,
    correlation_length=4,
)
# For holes, by their minimum depth, in decreasing order.
_HOLE_SCHEDULES = {
    7: PassSchedule(
        patch_size=15,
        stride=0.8,
        group_size=80,
        estimated_patch_count=7,
        pass_count=11,
        window_sizes=(64, 64),
        noise_stds=(20, 2),
        high_pass_weight=0.0,
        taper_length=20,
        prior_weight=0.3,
        correlation_length=8,
    ),
    4: PassSchedule(
        patch_size=11,
        stride=0.9,
        group_size=60,
        estimated_patch_count=6,
        pass_count=8,
        window_sizes=(48, 48),
        noise_stds=(14, 3),
        high_pass_weight=0.0,
        taper_length=14,
        prior_weight=0.2,
        correlation_length=6,
    ),
}

# A missing square is a hole only if random loss would have left at least this many known pixels in it.
_MIN_HOLE_EXPECTED_KNOWN_COUNT = 12
# The local known fraction is measured within this many pixels of a region.
_LOCAL_DENSITY_RADIUS = 3
# A region consists of strokes if that fraction exceeds the fraction among adjacent pixels by this margin.
_STROKE_DENSITY_MARGIN = 0.2
# The known fraction for which the two shallow schedules are specified.
_SCHEDULE_KNOWN_FRACTION = 0.3
# Their pass count is multiplied by a power of (that fraction / the actual one), with this ratio clipped.
_PASS_COUNT_RATIO_LIMITS = (0.7, 6)
_PASS_COUNT_EXPONENT = 0.7
# Their estimated patch count is multiplied by this power of such a ratio, if that is below 1.
_ESTIMATED_PATCH_COUNT_EXPONENT = 0.8
# Spectral shrinkage runs for this many passes, if the local known fraction is below its schedule's limit.
_SPECTRAL_SHRINKAGE_PASS_COUNT = 8
_RANDOM_LOSS_SHRINKAGE_LIMIT = 0.65
_STROKE_SHRINKAGE_LIMIT = 0.35

# The changes of a schedule for ``quality="best"``, which averages runs with three patch sizes.
_BEST_GROUP_SIZE_FACTOR = 1.2
_BEST_PASS_COUNT_FACTOR = 1.3
_BEST_AVERAGED_PASS_COUNT = 3
_BEST_SMALL_PATCH_FACTOR = 0.75
_BEST_LARGE_PATCH_INCREMENT = 2

# A patch spans at most this many channels, if they have different masks.
_MAX_PATCH_CHANNEL_COUNT = 4
# The color covariance is estimated from horizontal differences at this lag, in rows with this stride.
_COLOR_DIFFERENCE_LAG = 4
_COLOR_ROW_STRIDE = 2
# Added to its diagonal, so that every channel has a positive variance.
_COLOR_COVARIANCE_RIDGE = 1e-6

# Reference patches are placed only on pixels up to this depth.
_MAX_PATCH_DISTANCE = 32
# The matching weight of a missing pixel with no known neighbor. Other missing pixels have weight 0.
_ESTIMATED_PIXEL_WEIGHT = 0.05
# The (row, column) shift of the reference grid between passes.
_REFERENCE_GRID_SHIFT = (3, 5)
# The side length of the box filter for the local mean, and the number of passes between its updates.
_LOCAL_MEAN_FILTER_SIZE = 9
_LOCAL_MEAN_UPDATE_INTERVAL = 3
# The over-relaxation factor and the momentum of every pass but the last.
_PATCH_PASS_RELAXATION = 1.75
_PATCH_PASS_MOMENTUM = 0.2

# The weight of the patch estimate against the initial estimate is a product of two piecewise linear
# functions, given as (breakpoints, weights). On a periodic mask, a constant replaces the second.
_PATCH_WEIGHT_BY_DEPTH = ((16, 40), (1, 0))
_PATCH_WEIGHT_BY_KNOWN_FRACTION = ((0.03, 0.12), (0.5, 1))
_PATCH_WEIGHT_ON_LATTICE = 0.5
# A region that exceeds this depth is also blended with a converged biharmonic interpolation, whose weight
# is this piecewise linear function.
_BIHARMONIC_BLEND_DEPTH = 8
_BIHARMONIC_WEIGHT_BY_DEPTH = ((3, 14), (0, 0.8))
# That interpolation's iteration limit is this multiple of the squared depth, up to a maximum.
_BIHARMONIC_ITERATIONS_PER_SQUARED_DEPTH = 3
_BIHARMONIC_BLEND_MAX_ITER = 1500


def nonlocal_gaussian(
    data: ObservedLike, *, quality: Quality = "fast", **options: Unpack[SolverOptions]
) -> Completion[Pixels]:
    r"""Complete an image by modeling each group of similar patches as one Gaussian.

    Parameters
    ----------
    data : array_like or Observed, of shape (H, W) or (H, W, C)
        Real image on any scale. NaN marks a missing pixel; see `observe` for the other input formats.
    quality : {"fast", "best"}, default "fast"
        ``"best"`` averages longer runs with three patch sizes.
    **options
        ``tol`` (default 1e-8), ``max_iter`` (default 2000), ``start``, ``seed``, ``callback`` and
        ``progress``; see `SolverOptions`. An iteration is one pass of a fixed schedule, and ``tol`` bounds
        the fraction of passes that remains. ``start`` replaces the initial interpolation.

    Returns
    -------
    Completion
        Its ``model`` is a `Pixels` with the shape of `data`.

    Raises
    ------
    ValueError
        If `data` has more than three axes, or a channel with no observed pixel.

    Warns
    -----
    ConvergenceWarning
        If ``max_iter`` is reached before ``tol``.

    See Also
    --------
    inpaint : The same method for large images, which it processes in tiles.

    Notes
    -----
    The method starts from a smooth interpolation. Each pass matches patches on their known pixels
    :math:`o`, fits a mean :math:`m` and a covariance :math:`C` to each group, and sets the missing pixels
    :math:`u` of a patch to their conditional mean

    .. math:: x_u = m_u + C_{uo} C_{oo}^{-1} (x_o - m_o).

    Overlapping estimates are weighted by their precision. A group has fewer patches than a patch has
    pixels, so :math:`C` is regularized: it is the sample covariance, tapered with distance, plus a
    stationary prior and a noise variance that decreases with each pass.

    Regions with wider holes use larger patches. Patches have little data to learn from deep in a hole, on
    a regular lattice, and where very few pixels are known, so there the result is blended with the
    interpolation. Channels with a common mask share their matches and their covariance. If the masks
    differ, a patch spans up to four channels.

    ``rankfill export nonlocal_gaussian`` writes this method as one standalone file.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> image = np.add.outer(np.arange(32.0), np.arange(32.0))
    >>> image[10, 20] = np.nan
    >>> round(rankfill.nonlocal_gaussian(image).filled()[10, 20])
    30
    """
    quality = check_choice("quality", quality, ("fast", "best"))
    method = partial(iterate_inpainting, run_passes=partial(run_gaussian_passes, quality=quality))
    return iterate(method, observe_image(data), solver_name="nonlocal_gaussian", **options)


class _RegionUpdate(NamedTuple):
    """The result of one pass: flat pixel indices, their values in each channel, and the work that remains."""

    pixel_indices: Array
    values: Array
    remaining_fraction: float


def run_gaussian_passes(
    image: PlanarImage, initial_estimate: Array, quality: Quality = "fast"
) -> Iterator[tuple[Array, float]]:
    """Yield the estimate after each pass, and the fraction of the work that remains."""
    estimate = initial_estimate.copy()
    flat_estimate = estimate.reshape(len(estimate), -1)
    groups = _group_channels(image)
    if not groups:
        yield estimate, 0.0
    for group_index, (channels, known) in enumerate(groups):
        later_group_count = len(groups) - group_index - 1
        for update in _fill_channels(initial_estimate[channels], known, image.scale, quality):
            flat_estimate[channels[:, None], update.pixel_indices] = update.values
            yield estimate, (later_group_count + update.remaining_fraction) / len(groups)


def _group_channels(image: PlanarImage) -> list[tuple[Array, Array]]:
    """Return the groups of channels to fill together, each with one common mask or one mask per channel.

    Constant channels and complete groups are omitted.
    """
    varying_channels = np.flatnonzero(image.data.any(axis=(1, 2)))
    known = image.known[varying_channels]
    if (known == known[:1]).all():
        groups = [(varying_channels, known[:1])]
    else:
        group_count = ceil(len(varying_channels) / _MAX_PATCH_CHANNEL_COUNT)
        groups = [(group, image.known[group]) for group in np.array_split(varying_channels, group_count)]
    return [(channels, allocate_planes(mask.shape, mask)) for channels, mask in groups if not mask.all()]


def _fill_channels(
    initial_estimate: Array, known: Array, scale: IntensityScale, quality: Quality
) -> Iterator[_RegionUpdate]:
    """Fill one group of channels, region by region, and yield the result of each pass."""
    basis, correlation = _compute_color_basis(initial_estimate, has_common_mask=len(known) == 1)
    planes = allocate_planes(initial_estimate.shape, np.tensordot(basis.T, initial_estimate, 1))
    flat_planes = planes.reshape(len(planes), -1)
    missing = known == 0
    depth = distance_transform_cdt(missing.all(axis=0))
    match_weights = allocate_planes(known.shape, np.where(depth > 1, _ESTIMATED_PIXEL_WEIGHT, known))
    stages = [
        (region, _expand_schedule(schedule, quality))
        for region, schedule in _partition_missing_regions(missing, depth)
    ]
    total_passes = sum(schedule.pass_count for _, schedules in stages for schedule in schedules)
    remaining_passes = total_passes
    for region, schedules in stages:
        pixel_indices = np.flatnonzero(region)
        initial_values = flat_planes[:, pixel_indices]
        patch_weights, interpolation_term = _compute_blend_weights(planes, missing, region, depth, scale)
        # Each schedule starts from the same values, and the results are averaged.
        completed_mean: Array | float = 0.0
        for completed_count, schedule in enumerate(schedules):
            flat_planes[:, pixel_indices] = initial_values
            for values in _refine_region(planes, known, match_weights, region, correlation, schedule):
                remaining_passes -= 1
                running_mean = (completed_count * completed_mean + values) / (completed_count + 1)
                channel_values = basis @ (patch_weights * running_mean + interpolation_term)
                yield _RegionUpdate(pixel_indices, channel_values, remaining_passes / total_passes)
            completed_mean = running_mean
        flat_planes[:, pixel_indices] = patch_weights * completed_mean + interpolation_term


def _compute_color_basis(planes: Array, has_common_mask: bool) -> tuple[Array, Array]:
    """Return an orthogonal basis of the channels, and the correlation between the planes of a patch.

    With a common mask, the basis is the principal components, and only the first of them is matched.
    Otherwise it is the identity, and a patch spans all channels.
    """
    channel_count = len(planes)
    rows = planes[:, ::_COLOR_ROW_STRIDE]
    differences = rows[..., _COLOR_DIFFERENCE_LAG:] - rows[..., :-_COLOR_DIFFERENCE_LAG]
    differences = differences.reshape(channel_count, -1).astype(float)
    covariance = differences @ differences.T + _COLOR_COVARIANCE_RIDGE * np.eye(channel_count)
    if has_common_mask:
        _, eigenvectors = np.linalg.eigh(covariance)
        return eigenvectors[:, ::-1].astype(np.float32), np.ones((1, 1))
    variances = covariance.diagonal()
    return np.eye(channel_count, dtype=np.float32), covariance / np.sqrt(np.outer(variances, variances))


def _partition_missing_regions(missing: Array, depth: Array) -> list[tuple[Array, PassSchedule]]:
    """Partition the missing pixels into regions, each with its schedule, in order of increasing depth."""
    # A pixel of depth d is the center of a missing square with the side length 2 d - 1.
    known_fraction = 1 - missing.mean()
    min_significant_depth = ceil((sqrt(_MIN_HOLE_EXPECTED_KNOWN_COUNT / known_fraction) + 1) / 2)
    unassigned = np.logical_or.reduce(missing)
    regions = []
    for schedule_depth, schedule in _HOLE_SCHEDULES.items():
        min_depth = max(schedule_depth, min_significant_depth)
        hole_centers = unassigned & (depth >= min_depth)
        if hole_centers.any():
            radius = min_depth + 1
            holes = unassigned & dilate_mask(hole_centers, radius, radius)
            regions.append((holes, schedule))
            unassigned = unassigned & ~holes
    if unassigned.any():
        regions.append((unassigned, _choose_shallow_schedule(missing, unassigned)))
    return regions[::-1]


def _choose_shallow_schedule(missing: Array, region: Array) -> PassSchedule:
    """Return the schedule for a `region` without holes, adapted to the density of its known pixels."""
    adjacent_fraction = compute_known_neighbor_fraction(missing & region, missing)
    surroundings = dilate_mask(region, _LOCAL_DENSITY_RADIUS, _LOCAL_DENSITY_RADIUS)
    local_fraction = 1 - missing[:, surroundings].mean()
    if local_fraction > adjacent_fraction + _STROKE_DENSITY_MARGIN:
        schedule = _STROKE_SCHEDULE
        shrinkage_limit = _STROKE_SHRINKAGE_LIMIT
    else:
        schedule = _RANDOM_LOSS_SCHEDULE
        shrinkage_limit = _RANDOM_LOSS_SHRINKAGE_LIMIT
    if local_fraction < shrinkage_limit and not detect_periodic_mask(missing).any():
        schedule = schedule._replace(spectral_pass_count=_SPECTRAL_SHRINKAGE_PASS_COUNT)

    # Fewer known neighbors need more passes. More known pixels make each patch more expensive to estimate.
    pass_ratio = np.clip(_SCHEDULE_KNOWN_FRACTION / adjacent_fraction, *_PASS_COUNT_RATIO_LIMITS)
    patch_ratio = _SCHEDULE_KNOWN_FRACTION / max(local_fraction, _SCHEDULE_KNOWN_FRACTION)
    pass_count = round(schedule.pass_count * pass_ratio**_PASS_COUNT_EXPONENT)
    patch_count = round(schedule.estimated_patch_count * patch_ratio**_ESTIMATED_PATCH_COUNT_EXPONENT)
    return schedule._replace(pass_count=pass_count, estimated_patch_count=patch_count)


def _expand_schedule(schedule: PassSchedule, quality: Quality) -> list[PassSchedule]:
    """Return the variants of `schedule` whose results are averaged at this `quality`."""
    if quality == "fast":
        return [schedule]
    extended = schedule._replace(
        group_size=round(_BEST_GROUP_SIZE_FACTOR * schedule.group_size),
        estimated_patch_count=schedule.estimated_patch_count + 1,
        pass_count=round(_BEST_PASS_COUNT_FACTOR * schedule.pass_count),
        averaged_pass_count=_BEST_AVERAGED_PASS_COUNT,
    )
    patch_sizes = (
        round(_BEST_SMALL_PATCH_FACTOR * schedule.patch_size),
        schedule.patch_size,
        schedule.patch_size + _BEST_LARGE_PATCH_INCREMENT,
    )
    return [extended._replace(patch_size=patch_size) for patch_size in patch_sizes]


def _compute_blend_weights(
    planes: Array, missing: Array, region: Array, depth: Array, scale: IntensityScale
) -> tuple[Array, Array]:
    """Return the weight of the patch estimate at each pixel of `region`, and the weighted interpolation.

    The blended result is ``patch_weights * patch_estimate + interpolation_term``.
    """
    region_depth = depth[region]
    density_weight = np.interp(1 - missing.mean(), *_PATCH_WEIGHT_BY_KNOWN_FRACTION)
    is_periodic = detect_periodic_mask(missing)[region]
    patch_weights = np.interp(region_depth, *_PATCH_WEIGHT_BY_DEPTH)
    patch_weights *= np.where(is_periodic, _PATCH_WEIGHT_ON_LATTICE, density_weight)
    interpolation_term = (1 - patch_weights) * planes[:, region]
    max_depth = int(region_depth.max())
    if max_depth > _BIHARMONIC_BLEND_DEPTH:
        # The initial estimate follows the wider surroundings of a hole. The converged interpolation
        # follows the gradient at its boundary.
        fixed = np.broadcast_to(~(region & missing), planes.shape).astype(np.float32)
        max_iter = min(_BIHARMONIC_ITERATIONS_PER_SQUARED_DEPTH * max_depth**2, _BIHARMONIC_BLEND_MAX_ITER)
        converged = interpolate_biharmonic(PlanarImage(planes * fixed, fixed, scale), max_iter)
        weights = np.interp(region_depth, *_BIHARMONIC_WEIGHT_BY_DEPTH)
        patch_weights = (1 - weights) * patch_weights
        interpolation_term = (1 - weights) * interpolation_term + weights * converged[:, region]
    return patch_weights.astype(np.float32), interpolation_term.astype(np.float32)


def _refine_region(
    planes: Array,
    known: Array,
    match_weights: Array,
    region: Array,
    correlation: Array,
    schedule: PassSchedule,
) -> Iterator[Array]:
    """Update the missing pixels of `planes` in `region`, in place, and yield the region after each pass."""
    patch = choose_patch_shape(ceil(schedule.patch_size / sqrt(len(known))), known)
    reference_mask = _build_reference_mask(known, region, patch)
    stride = round(schedule.stride * patch.width)
    row_shift, col_shift = _REFERENCE_GRID_SHIFT
    pixel_indices = np.flatnonzero(region)
    is_missing = known.reshape(patch.depth, -1)[:, pixel_indices] == 0
    flat_planes = planes.reshape(len(planes), -1)
    first_layer = planes[: patch.depth]  # It has the texture, so patches are matched on it.
    if schedule.spectral_pass_count > 0:
        first_layer[:] = shrink_spectra(first_layer, region & (known == 0), schedule.spectral_pass_count)

    values = flat_planes[:, pixel_indices]
    previous = values
    recent_estimates: deque[Array] = deque(maxlen=schedule.averaged_pass_count)
    background: Array | float = 0.0
    for pass_index, parameters in enumerate(_build_pass_parameters(patch, correlation, schedule)):
        shift = (row_shift * pass_index, col_shift * pass_index)
        references = make_reference_grid(planes, patch, stride, shift)
        references = references[reference_mask[references[:, 0], references[:, 1]]]
        if schedule.high_pass_weight > 0 and pass_index % _LOCAL_MEAN_UPDATE_INTERVAL == 0:
            filter_shape = (1, _LOCAL_MEAN_FILTER_SIZE, _LOCAL_MEAN_FILTER_SIZE)
            background = schedule.high_pass_weight * uniform_filter(first_layer, filter_shape)
        guide = allocate_planes(first_layer.shape, first_layer - background)

        sums = accumulate_group_estimates(planes, known, guide, match_weights, references, parameters)
        sums = sums.reshape(len(sums), -1).take(pixel_indices, axis=1)
        estimate_sums = sums[: len(planes)]
        weight_sums = sums[len(planes) :]
        has_estimate = is_missing & (weight_sums > 0)
        estimate = np.divide(estimate_sums, weight_sums, out=values.copy(), where=has_estimate)
        recent_estimates.append(estimate)

        if pass_index < schedule.pass_count - 1:
            new_values = (
                values
                + _PATCH_PASS_RELAXATION * (estimate - values)
                + _PATCH_PASS_MOMENTUM * (estimate - previous)
            )
        else:
            new_values = np.mean(recent_estimates, axis=0)
        previous = values
        values = new_values
        flat_planes[:, pixel_indices] = values
        yield values


def _build_reference_mask(known: Array, region: Array, patch: PatchShape) -> Array:
    """Return the mask of the corners of patches that overlap `region` near a known pixel."""
    is_near_known = dilate_mask(known.max(axis=0) > 0, _MAX_PATCH_DISTANCE, _MAX_PATCH_DISTANCE)
    return dilate_mask(region & is_near_known, 0, max(patch.height, patch.width) - 1)


def _build_pass_parameters(
    patch: PatchShape, correlation: Array, schedule: PassSchedule
) -> list[PatchGroupParameters]:
    """Return the parameters of each pass of `schedule`."""
    taper, prior = _build_taper_and_prior(patch, correlation, schedule)
    window_sizes = np.linspace(*schedule.window_sizes, schedule.pass_count)
    noise_stds = np.geomspace(*schedule.noise_stds, schedule.pass_count)
    return [
        PatchGroupParameters(
            patch=patch,
            window_size=LANES * round(window_size / LANES),
            group_size=schedule.group_size,
            estimated_patch_count=schedule.estimated_patch_count,
            taper=taper,
            prior=prior,
            noise_variance=float(noise_std) ** 2,
            is_regularization_limited=schedule.high_pass_weight > 0,
        )
        for window_size, noise_std in zip(window_sizes, noise_stds, strict=True)
    ]


def _build_taper_and_prior(
    patch: PatchShape, correlation: Array, schedule: PassSchedule
) -> tuple[Array, Array]:
    """Return the taper and the prior of `PatchGroupParameters`, for planes with this `correlation`."""
    rows, cols = np.indices((patch.height, patch.width)).reshape(2, -1)
    distances = np.hypot(rows - rows[:, None], cols - cols[:, None])
    spatial_taper = np.exp(-((distances / schedule.taper_length) ** 2) / 2)
    taper = np.kron(np.ones_like(correlation), spatial_taper)
    spatial_prior = schedule.prior_weight / len(taper) * np.exp(-distances / schedule.correlation_length)
    prior = np.kron(correlation, spatial_prior)
    padding = (0, -len(taper) % len(WIDE_VECTOR))
    return np.pad(taper, padding).astype(np.float32), np.pad(prior, padding).astype(np.float32)
