"""The start and the patch groups of `nonlocal_riemannian`, for its figures and for other solvers."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from matplotlib.axes import Axes
from numpy.lib.stride_tricks import sliding_window_view

from _images import NamedImage, crop_center, drop_random_pixels, load_images
from _script import build_parser, is_standard_run
from algorithms.nonlocal_riemannian import (
    GROUP_SIZE,
    PATCH_SIZE,
    PATCH_STRIDE,
    SEARCH_WINDOW_SIZE,
    estimate_group_factors,
)
from kernels.data.conversion import observe
from kernels.data.observed import Observed
from kernels.image.biharmonic import interpolate_biharmonic
from kernels.image.patch_matching import choose_patch_shape, find_nearest_patches, make_reference_grid
from kernels.image.planes import PlanarImage, allocate_planes
from kernels.matrix.fixed_rank_manifold import CGState, initialize_cg_state, take_cg_step
from kernels.runtime.array_types import Array
from kernels.runtime.jit import kernel

KNOWN_PERCENT = 30


def _make_planar_image(image: Array) -> PlanarImage:
    return PlanarImage.from_image(image[..., None], ~np.isnan(image[..., None]))


def interpolate_image(incomplete: Array) -> Array:
    """Return the biharmonic interpolation from which `nonlocal_riemannian` starts."""
    planar_image = _make_planar_image(incomplete)
    return planar_image.to_image(interpolate_biharmonic(planar_image))[..., 0].astype(float)


def match_groups(incomplete: Array) -> Array:
    """Return the groups that `nonlocal_riemannian` matches on its interpolation of `incomplete`.

    The result has shape (groups, pixels of a patch, patches), and contains flat indices of the image.
    """
    planes = interpolate_biharmonic(_make_planar_image(incomplete))
    weights = allocate_planes(planes.shape, 1)
    patch_shape = choose_patch_shape(PATCH_SIZE, planes)
    pixel_offsets = np.add.outer(
        incomplete.shape[1] * np.arange(patch_shape.height), range(patch_shape.width)
    )
    find_patches = kernel(find_nearest_patches)
    groups = []
    for row, col in make_reference_grid(planes, patch_shape, PATCH_STRIDE):
        corners, _ = find_patches(planes, weights, row, col, patch_shape, SEARCH_WINDOW_SIZE, GROUP_SIZE)
        groups.append(np.add.outer(pixel_offsets.ravel(), corners))
    return np.array(groups)


def average_groups(
    solve: Callable[[Array, Array], Array], incomplete: Array, initial_estimate: Array, groups: Array
) -> tuple[Array, Array]:
    """Return the average of ``solve(matrix, initial_matrix)`` over `groups`, and each pixel's patch count.

    A pixel that no patch covers keeps its initial estimate.
    """
    sums = np.zeros(incomplete.shape)
    patch_counts = np.zeros(incomplete.shape)
    for indices in groups:
        estimate = solve(incomplete.take(indices), initial_estimate.take(indices))
        np.add.at(sums.ravel(), indices.ravel(), estimate.ravel())
        np.add.at(patch_counts.ravel(), indices.ravel(), 1.0)
    return np.divide(sums, patch_counts, out=initial_estimate.copy(), where=patch_counts > 0), patch_counts


def _observe_unscaled(incomplete: Array) -> Observed:
    """Observe without scaling, since the method's constants are for gray levels."""
    observed = observe(incomplete)
    return replace(observed, values=observed.get_original_values(), scale=1.0)


@dataclass(frozen=True)
class PatchGroup:
    """The group of the highest-variance reference patch. Its matrices have one patch per column."""

    truth: Array
    incomplete: Array
    initial_estimate: Array
    corners: tuple[Array, Array]
    distances: Array

    def extract_matrix(self, image: Array) -> Array:
        patches = sliding_window_view(image, (PATCH_SIZE, PATCH_SIZE))[self.corners]
        return patches.reshape(len(patches), -1).T

    def compute_cg_states(self, steps: int) -> tuple[Observed, list[CGState]]:
        """Return the group's entries, and Algorithm 2's state at the start and after each step."""
        observed = _observe_unscaled(self.extract_matrix(self.incomplete))
        factors = estimate_group_factors(observed, self.extract_matrix(self.initial_estimate))
        states = [initialize_cg_state(observed, *factors)]
        for _ in range(steps):
            states.append(take_cg_step(observed, states[-1]))
        return observed, states


def extract_patch_group(image: NamedImage, side: int) -> PatchGroup:
    """Crop `image` to `side`, drop pixels, and match patches to the highest-variance reference patch."""
    truth = crop_center(image.pixels, side)
    incomplete = drop_random_pixels(truth, KNOWN_PERCENT)
    planar_image = _make_planar_image(incomplete)
    planes = interpolate_biharmonic(planar_image)
    weights = allocate_planes(planar_image.data.shape, 1)
    initial_estimate = planar_image.to_image(planes)[..., 0]
    patch_shape = choose_patch_shape(PATCH_SIZE, planes)
    grid = make_reference_grid(planes, patch_shape, PATCH_STRIDE)
    is_interior = (grid >= SEARCH_WINDOW_SIZE // 2) & (grid <= np.array(truth.shape) - SEARCH_WINDOW_SIZE)
    grid = grid[is_interior.all(axis=1)]
    reference_patches = sliding_window_view(initial_estimate, patch_shape[1:])[tuple(grid.T)]
    row, col = grid[reference_patches.std(axis=(1, 2)).argmax()]
    corners, distances = kernel(find_nearest_patches)(
        planes, weights, row, col, patch_shape, SEARCH_WINDOW_SIZE, GROUP_SIZE
    )
    return PatchGroup(truth, incomplete, initial_estimate, np.divmod(corners, truth.shape[1]), distances)


def label_group_axes(axes: Axes) -> None:
    """Label the axes on which `show_image` has drawn the matrix of a group."""
    axes.set_axis_on()
    axes.set(xlabel="Patch, by distance", ylabel="Pixel of the patch")


def load_group_from_arguments(
    description: str | None, argv: Sequence[str] | None
) -> tuple[PatchGroup, Namespace, bool]:
    """Return the patch group, the parsed arguments, and the result of `is_standard_run`."""
    parser = build_parser(description)
    parser.add_argument("--image", default="camera", help="image name or file path")
    arguments = parser.parse_args(argv)
    (image,) = load_images([arguments.image])
    if min(image.pixels.shape) < 2 * SEARCH_WINDOW_SIZE:
        parser.error(f"the image must have at least {2 * SEARCH_WINDOW_SIZE} pixels along each axis")
    return (
        extract_patch_group(image, 64 if arguments.quick else 320),
        arguments,
        is_standard_run(parser, arguments),
    )
