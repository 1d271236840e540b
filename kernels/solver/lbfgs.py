"""Limited-memory BFGS as a generator. SciPy's version runs to completion, and cannot yield to the driver."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from math import inf
from typing import NamedTuple

import numpy as np

from kernels.linalg.tall_matrices import add_scaled_array, dot
from kernels.runtime.array_types import Array

Blocks = Sequence[Array]

# The number of correction pairs that approximate the inverse Hessian. Empirical.
_LBFGS_MEMORY_SIZE = 8

# The conventional constants c1 and c2 of the Wolfe conditions: sufficient decrease, and curvature.
_LBFGS_DECREASE_CONSTANT = 1e-4
_LBFGS_CURVATURE_CONSTANT = 0.9

# The line search multiplies the step size by the expansion factor until it has an upper bound, and then
# tries the point at this fraction of the bracket, for a limited number of trials. All three are empirical.
_LBFGS_EXPANSION_FACTOR = 3
_LBFGS_BRACKET_FRACTION = 0.4
_LBFGS_MAX_TRIALS = 40


class LBFGSIterate(NamedTuple):
    """The parameter blocks after an iteration, their residuals, and the residuals before the iteration."""

    blocks: Blocks
    residuals: Array
    previous_residuals: Array


class _LBFGSPoint(NamedTuple):
    """Parameter blocks with their residuals and their flattened negative gradient."""

    blocks: Blocks
    residuals: Array
    negative_gradient: Array


def compute_lbfgs_direction(negative_gradient: Array, memory: deque[tuple[Array, Array]]) -> Array:
    """Multiply `negative_gradient` by the approximate inverse Hessian, with the two-loop recursion.

    `memory` has the pairs (s, y), oldest first, where s is a step and y the resulting change in the gradient.
    """
    direction = negative_gradient.copy()
    curvatures = [dot(s, y) for s, y in memory]
    coefficients = []
    for (s, y), curvature in zip(reversed(memory), reversed(curvatures), strict=True):
        coefficient = dot(s, direction) / curvature
        coefficients.append(coefficient)
        direction = add_scaled_array(direction, -coefficient, y)
    if memory:
        _, y = memory[-1]
        direction *= curvatures[-1] / dot(y, y)
    for (s, y), curvature, coefficient in zip(memory, curvatures, reversed(coefficients), strict=True):
        direction = add_scaled_array(direction, coefficient - dot(y, direction) / curvature, s)
    return direction


def minimize_with_lbfgs(
    blocks: Blocks,
    compute_residuals: Callable[[Blocks], Array],
    compute_negative_gradients: Callable[[Blocks, Array], Blocks],
) -> Iterator[LBFGSIterate]:
    """Minimize half the sum of squared residuals over the arrays `blocks`, and yield after each iteration.

    ``compute_negative_gradients(blocks, residuals)`` returns the negative gradient for each block.
    If the line search finds no decrease, the iterate is unchanged.
    """
    parameters = _concatenate_blocks(blocks)
    residuals = compute_residuals(blocks)
    point = _LBFGSPoint(blocks, residuals, _concatenate_blocks(compute_negative_gradients(blocks, residuals)))
    memory: deque[tuple[Array, Array]] = deque(maxlen=_LBFGS_MEMORY_SIZE)
    while True:
        previous_residuals = point.residuals
        direction = compute_lbfgs_direction(point.negative_gradient, memory)
        if not memory:
            _scale_initial_direction(direction, point.blocks)
        step_size, new_point = _search_wolfe_step(
            parameters, point, direction, compute_residuals, compute_negative_gradients
        )
        if new_point is not None:
            step = step_size * direction
            parameters = parameters + step
            gradient_change = point.negative_gradient - new_point.negative_gradient
            # Only positive curvature keeps the Hessian approximation positive definite.
            if dot(direction, gradient_change) > 0:
                memory.append((step, gradient_change))
            point = new_point
        yield LBFGSIterate(point.blocks, point.residuals, previous_residuals)


def _scale_initial_direction(direction: Array, blocks: Blocks) -> None:
    """Scale `direction` in place, so that the largest relative change in any block is 1."""
    squared_ratios = []
    for block_direction, block in zip(_split_into_blocks(direction, blocks), blocks, strict=True):
        squared_norm = dot(block, block)
        if squared_norm == 0:
            squared_norm = 1.0
        squared_ratios.append(dot(block_direction, block_direction) / squared_norm)
    max_ratio = np.sqrt(max(squared_ratios))
    if max_ratio != 0:
        direction /= max_ratio


def _search_wolfe_step(
    parameters: Array,
    point: _LBFGSPoint,
    direction: Array,
    compute_residuals: Callable[[Blocks], Array],
    compute_negative_gradients: Callable[[Blocks, Array], Blocks],
) -> tuple[float, _LBFGSPoint | None]:
    """Search along `direction` for a step size that satisfies the weak Wolfe conditions.

    Return the last step size with sufficient decrease and its point, or ``(0, None)`` if there was none.
    """
    cost = dot(point.residuals, point.residuals)  # Twice the objective.
    descent_rate = dot(point.negative_gradient, direction)
    lower_bound = 0.0
    upper_bound = inf
    step_size = 1.0
    accepted = None
    for _ in range(_LBFGS_MAX_TRIALS):
        blocks = _split_into_blocks(parameters + step_size * direction, point.blocks)
        residuals = compute_residuals(blocks)
        if dot(residuals, residuals) <= cost - 2 * _LBFGS_DECREASE_CONSTANT * step_size * descent_rate:
            lower_bound = step_size
            negative_gradient = _concatenate_blocks(compute_negative_gradients(blocks, residuals))
            accepted = _LBFGSPoint(blocks, residuals, negative_gradient)
            if dot(negative_gradient, direction) <= _LBFGS_CURVATURE_CONSTANT * descent_rate:
                break
        else:
            upper_bound = step_size
        if upper_bound == inf:
            step_size *= _LBFGS_EXPANSION_FACTOR
        else:
            step_size = lower_bound + _LBFGS_BRACKET_FRACTION * (upper_bound - lower_bound)
    return lower_bound, accepted


def _concatenate_blocks(blocks: Blocks) -> Array:
    """Flatten `blocks` into one vector."""
    return np.concatenate([block.ravel() for block in blocks])


def _split_into_blocks(vector: Array, templates: Blocks) -> Blocks:
    """Invert `_concatenate_blocks`: return views of `vector` with the shapes of `templates`."""
    blocks = []
    start = 0
    for template in templates:
        blocks.append(vector[start : start + template.size].reshape(template.shape))
        start += template.size
    return blocks
