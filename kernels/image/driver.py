"""Adapt an inpainting method to the iteration driver."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.random import Generator

from kernels.data.conversion import ObservedLike, observe_real
from kernels.data.observed import Observed
from kernels.image.biharmonic import interpolate_biharmonic
from kernels.image.model import Pixels
from kernels.image.planes import PlanarImage
from kernels.runtime.array_types import Array
from kernels.runtime.memory import require_memory
from kernels.solver.steps import Step

# An inpainting method takes an image and planes with an initial estimate. It yields the planes of each new
# estimate, with the fraction of the work that remains.
type InpaintingMethod = Callable[[PlanarImage, Array], Iterator[tuple[Array, float]]]

# The peak memory of an image solver, in float64 arrays of the image's size. Empirical.
_IMAGE_SOLVER_ARRAY_COUNT = 8


def observe_image(data: ObservedLike) -> Observed:
    """Convert an image of shape (H, W) or (H, W, C) that has an observed pixel in every channel."""
    observed = observe_real(data)
    if len(observed.shape) > 3:
        raise ValueError(f"An image must have 2 or 3 axes, got shape {observed.shape}.")
    require_memory(
        (*observed.shape, _IMAGE_SOLVER_ARRAY_COUNT),
        "an image solver stores every pixel, so use riemannian_cg",
    )
    if len(observed.shape) == 3:
        channel_counts = np.bincount(observed.trailing_indices[1], minlength=observed.shape[2])
        if not channel_counts.all():
            raise ValueError(f"data has no observed pixel in channel {channel_counts.argmin()}.")
    return observed


def iterate_inpainting(
    observed: Observed, start: Pixels | None, rng: Generator, *, run_passes: InpaintingMethod
) -> Iterator[Step[Pixels]]:
    """Yield a `Step` for each estimate of `run_passes`. The known pixels are kept, so the residual is 0."""
    image, known = observed.to_dense_with_mask()
    planar_image = PlanarImage.from_image(np.atleast_3d(image), np.atleast_3d(known))
    if start is None:
        initial_estimate = interpolate_biharmonic(planar_image)
    else:
        initial_estimate = planar_image.to_planes(np.atleast_3d(start.to_dense()))
    image = planar_image.to_image(initial_estimate)
    for planes, remaining_fraction in run_passes(planar_image, initial_estimate):
        previous = image
        image = planar_image.to_image(planes)
        change = float(np.linalg.norm(image - previous)) / observed.norm
        model = Pixels(image.reshape(observed.shape))
        yield Step(model, residual=0.0, change=change, remaining_fraction=remaining_fraction)
