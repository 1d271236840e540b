"""Image completion by Riemannian optimization on groups of similar patches (Liu, Liu, Huang and Su, 2019)."""

from collections.abc import Iterator
from functools import partial
from typing import Any, Unpack

import numpy as np

from kernels.data.conversion import ObservedLike
from kernels.image.driver import iterate_inpainting, observe_image
from kernels.image.model import Pixels
from kernels.image.patch_aggregation import StripAccumulator, add_patch, add_strips, allocate_strips
from kernels.image.patch_matching import (
    PatchShape,
    choose_patch_shape,
    find_nearest_patches,
    gather_patches,
    make_reference_grid,
)
from kernels.image.planes import PlanarImage, allocate_planes
from kernels.linalg.masked_overloads import MaskedMatrix
from kernels.linalg.small_matrices import multiply_factors, slice_columns
from kernels.linalg.sparse_products import compute_residual
from kernels.linalg.tall_matrices import multiply_matrices, multiply_transposed, orthonormalize_columns
from kernels.matrix.fixed_rank_manifold import initialize_cg_state, take_cg_step
from kernels.matrix.rank_one_updates import run_rank_sweep
from kernels.runtime.array_types import Array
from kernels.runtime.jit import jitable
from kernels.runtime.parallel import parallel_kernel
from kernels.runtime.simd import LANES
from kernels.solver.driver import SolverOptions, iterate
from kernels.solver.result import Completion

# The paper does not publish its parameters. All of these are empirical, for gray levels from 0 to 255.
PATCH_SIZE = 12  # The side length of a patch.
PATCH_STRIDE = 9  # The spacing of the reference patches.
SEARCH_WINDOW_SIZE = 32  # The side length of the square of candidate positions.
GROUP_SIZE = 100  # The number of patches in a group.
GROUP_CG_STEP_COUNT = 10  # The conjugate gradient steps of Algorithm 2.
_GROUP_INITIAL_RANK = 12  # The rank at which Algorithm 1 starts.
_GROUP_SUBSPACE_ITERATION_COUNT = 2  # The subspace iterations that initialize Algorithm 1.
_GROUP_RANK_SWEEP_COUNT = 30  # The sweeps of Algorithm 1.
_GROUP_RANK_MU = 50.0  # The parameter μ of Algorithm 1.
_GROUP_RANK_ALPHA = 1800.0  # The parameter α of Algorithm 1.

# The groups are divided into a minimum number of iterations, plus one for each so many groups. This sets
# how often progress is reported. Empirical.
_MIN_GROUP_CHUNK_COUNT = 4
_GROUPS_PER_EXTRA_CHUNK = 4000
# The number of groups that one task processes. Empirical.
_RIEMANNIAN_GROUP_BATCH_SIZE = 25


def nonlocal_riemannian(data: ObservedLike, **options: Unpack[SolverOptions]) -> Completion[Pixels]:
    """Complete an image by completing matrices of similar patches, each at its own estimated rank.

    Parameters
    ----------
    data : array_like or Observed, of shape (H, W) or (H, W, C)
        Real image on any scale. NaN marks a missing pixel; see `observe` for the other input formats.
    **options
        ``tol`` (default 1e-8), ``max_iter`` (default 2000), ``start``, ``seed``, ``callback`` and
        ``progress``; see `SolverOptions`. The method makes one pass over the image. An iteration processes
        a fraction of the groups, and ``tol`` bounds the fraction that remains. ``start`` replaces the
        initial interpolation.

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
    nonlocal_gaussian : The default method of `inpaint`.

    Notes
    -----
    The missing pixels are first interpolated. Each reference patch and its nearest neighbors then form the
    columns of a matrix. Algorithm 1 of [1]_ estimates its rank, Algorithm 2 completes it, and the
    overlapping patches are averaged. A patch spans all channels.

    The text of [1]_ gives neither this pipeline nor its constants, so both are a reconstruction. The rank
    can only decrease. Its estimation starts from the interpolated image; starting from zeros, as in the
    paper, costs 9 to 19 dB.

    ``rankfill export nonlocal_riemannian`` writes this method as one standalone file.

    References
    ----------
    .. [1] J. Liu, H. Liu, K. Huang, L. Su, "Automatic rank estimation based Riemannian optimization matrix
       completion algorithm and application to image completion", J. Electron. Inf. Technol. 41(11), 2019,
       doi:10.11999/JEIT181076.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> image = np.add.outer(np.arange(32.0), np.arange(32.0))
    >>> image[10, 20] = np.nan
    >>> round(rankfill.nonlocal_riemannian(image).filled()[10, 20])
    30
    """
    method = partial(iterate_inpainting, run_passes=run_riemannian_passes)
    return iterate(method, observe_image(data), solver_name="nonlocal_riemannian", **options)


def run_riemannian_passes(image: PlanarImage, initial_estimate: Array) -> Iterator[tuple[Array, float]]:
    """Yield the average of the groups that are completed so far, and the fraction that remains."""
    ones = allocate_planes(initial_estimate.shape, 1)
    patch = choose_patch_shape(PATCH_SIZE, initial_estimate)
    sums = np.zeros((2 * patch.depth, *initial_estimate.shape[1:]), np.float32)
    estimate_sums, patch_counts = np.split(sums, 2)
    references = make_reference_grid(initial_estimate, patch, PATCH_STRIDE)
    chunk_count = min(len(references), _MIN_GROUP_CHUNK_COUNT + len(references) // _GROUPS_PER_EXTRA_CHUNK)
    for completed_count, chunk in enumerate(np.array_split(references, chunk_count), 1):
        strips = allocate_strips(sums.shape, chunk, patch, SEARCH_WINDOW_SIZE, _RIEMANNIAN_GROUP_BATCH_SIZE)
        task_bounds = np.arange(strips.batch_bounds.size)  # One task for each batch.
        _complete_groups(task_bounds, initial_estimate, image.known, ones, chunk, patch, strips)
        add_strips(strips, sums)
        estimate = np.divide(estimate_sums, patch_counts, out=initial_estimate.copy(), where=patch_counts > 0)
        estimate = image.restore_known_pixels(estimate)
        yield estimate, 1 - completed_count / chunk_count


@parallel_kernel
def _complete_groups(
    batch_start: int,
    batch_stop: int,
    initial_estimate: Array,
    known: Array,
    ones: Array,
    references: Array,
    patch: PatchShape,
    strips: StripAccumulator,
) -> None:
    """Complete the groups in ``range(batch_start, batch_stop)``, and add patches and counts to `strips`."""
    for batch in range(batch_start, batch_stop):
        for reference in range(strips.batch_bounds[batch], strips.batch_bounds[batch + 1]):
            row = references[reference, 0]
            col = references[reference, 1]
            corners, _ = find_nearest_patches(
                initial_estimate, ones, row, col, patch, SEARCH_WINDOW_SIZE, GROUP_SIZE
            )
            values = gather_patches(initial_estimate, corners, patch, LANES)
            mask = gather_patches(known, corners, patch, LANES)
            group = MaskedMatrix(values, mask)
            left, right = estimate_group_factors(group, values)  # Algorithm 1.
            state = initialize_cg_state(group, left, right)
            for _ in range(GROUP_CG_STEP_COUNT):  # Algorithm 2.
                state = take_cg_step(group, state)
            estimate = multiply_factors(state.x.left, state.x.v)
            for k in range(corners.size):
                add_patch(strips, batch, 0, corners[k], patch, estimate, k * len(estimate))
                # The transpose has the layout of `estimate`, so `add_patch` is compiled only once.
                add_patch(strips, batch, patch.depth, corners[k], patch, ones[0].T, 0)


@jitable
def estimate_group_factors(group: Any, initial_estimate: Array) -> tuple[Array, Array]:
    """Run Algorithm 1 on `group`, and return the left and right factors at the estimated rank.

    `group` is a `MaskedMatrix` or an `Observed`. The factors start in the leading singular subspace of the
    dense `initial_estimate`.
    """
    leading_columns = slice_columns(initial_estimate, 0, _GROUP_INITIAL_RANK)
    right = orthonormalize_columns(multiply_transposed(initial_estimate, leading_columns))
    for _ in range(_GROUP_SUBSPACE_ITERATION_COUNT):
        left_basis = orthonormalize_columns(multiply_matrices(initial_estimate, right))
        right = orthonormalize_columns(multiply_transposed(initial_estimate, left_basis))
    left = multiply_matrices(initial_estimate, right)
    for _ in range(_GROUP_RANK_SWEEP_COUNT):
        residuals = compute_residual(group, left, right)
        left, right = run_rank_sweep(group, left, right, residuals, _GROUP_RANK_MU, _GROUP_RANK_ALPHA)
    return left, right
