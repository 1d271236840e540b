"""Rank continuation: increase the rank in stages, by the terms that exceed the noise in the residual.

The usual initialization, the leading singular vectors of the zero-filled data, fails when one singular value
dominates, as it does in any data with a nonzero mean: the sampling noise of that term exceeds the other
terms. Fitting the large terms removes their noise, so the next ones become detectable. The idea is that of
Jain and Netrapalli (2015).
"""

from collections import abc
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from math import sqrt

import numpy as np
from numpy.random import Generator

from kernels.data.connectivity import Components, find_components
from kernels.data.observed import Observed
from kernels.linalg.reductions import compute_pair_sums
from kernels.linalg.sparse_products import (
    compute_residual,
    multiply_sparse,
    multiply_sparse_transposed,
    sample_product,
)
from kernels.linalg.tall_matrices import dot
from kernels.matrix.model import LowRank
from kernels.matrix.partial_svd import LowRankPlusSparse, compute_leading_triplets
from kernels.runtime.array_types import Array
from kernels.runtime.parallel import map_chunks
from kernels.runtime.tolerances import FLOAT64_MIN_DENOMINATOR, ROUNDING_RESIDUAL
from kernels.solver.steps import Step, iterate_until_stalled

type FixedRankSolver = Callable[[Observed, LowRank, Generator], Iterator[Step[LowRank]]]
# Called with the data, the residuals, the current rank, the maximum number of new terms, and a generator.
type ResidualTermSelector = Callable[[Observed, Array, int, int, Generator], LowRank]

# This fraction of the mean is added to each energy and entry count before dividing by it. Empirical.
_CONTINUATION_SMOOTHING_FRACTION = 0.2
# The number of basis vectors beyond the requested terms, and the width of the noise estimate. Empirical.
_CONTINUATION_OVERSAMPLING = 3
_CONTINUATION_NOISE_BLOCK_WIDTH = 4
# The number of subspace iterations for the terms of one stage. Empirical.
_CONTINUATION_PASSES = 4
# The number of power iterations for the terms of a disconnected pattern. Empirical.
_CONTINUATION_POWER_ITERATIONS = 10
# The lower limit of a norm in a denominator: the square root of FLOAT64_MIN_DENOMINATOR.
_CONTINUATION_MIN_NORM = 1e-150
# The signal-to-noise ratio that a significant term exceeds. Empirical.
_CONTINUATION_MIN_SIGNAL_TO_NOISE = 1.05
# A stage adds at least the current rank divided by this, so that the rank grows geometrically. Empirical.
_CONTINUATION_GROWTH_DIVISOR = 3
# By default, a stage ends at a step below this fraction of the residual. Empirical.
_CONTINUATION_STALL_RATIO = 0.2
# The iteration limit of a stage below the final rank. Empirical.
_CONTINUATION_MAX_STAGE_ITERATIONS = 50


def _compute_whitening_weights(observed: Observed, residuals: Array) -> tuple[Array, Array]:
    """Return the weights that give the rows, and the columns, of `residuals` approximately equal energy."""

    def compute_inverse_roots(energies: Array) -> Array:
        smoothed_energies = energies + _CONTINUATION_SMOOTHING_FRACTION * energies.mean()
        return 1 / np.sqrt(smoothed_energies + FLOAT64_MIN_DENOMINATOR)

    row_count, column_count = observed.shape
    squares = np.empty(observed.size)
    map_chunks(lambda chunk: np.square(residuals[chunk], out=squares[chunk]), observed.size)
    row_energies = multiply_sparse(observed, squares, np.ones((column_count, 1)))[:, 0]
    column_energies = multiply_sparse_transposed(observed, squares, np.ones((row_count, 1)))[:, 0]
    return compute_inverse_roots(row_energies), compute_inverse_roots(column_energies)


def _randomize_signs(entries: Array, rng: Generator) -> None:
    """Multiply each of `entries` by a random sign, in place."""
    random_bytes = rng.integers(256, size=entries.size // 8 + 1, dtype=np.uint8)
    bits = np.unpackbits(random_bytes, count=entries.size).view(np.int8)
    map_chunks(
        lambda chunk: np.multiply(entries[chunk], 2 * bits[chunk] - 1, out=entries[chunk]), entries.size
    )


def _invert_entry_counts(counts: Array) -> Array:
    """Return the reciprocals of `counts`, smoothed so that a small count gets a bounded weight."""
    return 1 / (counts + _CONTINUATION_SMOOTHING_FRACTION * counts.mean())


def find_residual_terms(
    observed: Observed, residuals: Array, max_terms: int, passes: int, rng: Generator
) -> tuple[LowRank, Array]:
    """Return up to `max_terms` rank-one terms of `residuals`, largest first, and their signal-to-noise ratio.

    The rows and columns are whitened first, or the singular vectors would concentrate on those of the highest
    energy. The noise level is the largest singular value of the same entries with random signs.
    """
    row_weights, column_weights = _compute_whitening_weights(observed, residuals)
    whitened = sample_product(observed, row_weights[:, None], column_weights[:, None])
    map_chunks(
        lambda chunk: np.multiply(whitened[chunk], residuals[chunk], out=whitened[chunk]), observed.size
    )
    signal = LowRankPlusSparse.from_sparse(observed, whitened)
    u, s, v = compute_leading_triplets(signal, max_terms + _CONTINUATION_OVERSAMPLING, passes, rng)

    _randomize_signs(whitened, rng)
    noise = LowRankPlusSparse.from_sparse(observed, whitened)
    noise_singular_value = compute_leading_triplets(noise, _CONTINUATION_NOISE_BLOCK_WIDTH, passes, rng).s[0]
    signal_to_noise = s[:max_terms] / max(noise_singular_value, FLOAT64_MIN_DENOMINATOR)

    # Undo the whitening, and divide by the entry counts: the singular vectors of a sampled matrix grow with
    # those counts, and the factors must not.
    row_scales = _invert_entry_counts(np.diff(observed.indptr)) / row_weights
    column_scales = _invert_entry_counts(observed.column_counts) / column_weights
    left = u[:, :max_terms] * row_scales[:, None]
    right = v[:, :max_terms] * column_scales[:, None]
    return LowRank(left * s[:max_terms], right), signal_to_noise


def _normalize_per_component(vector: Array, labels: Array) -> Array:
    """Return the column `vector` with unit norm in each component. `labels` start at -1."""
    norms = np.sqrt(np.bincount(labels + 1, vector[:, 0] ** 2))
    return vector / np.maximum(norms, _CONTINUATION_MIN_NORM)[labels + 1, None]


def _find_term_per_component(
    observed: Observed, residuals: Array, components: Components, rng: Generator
) -> LowRank:
    """Return one rank-one term that fits `residuals` in every connected component.

    A singular vector would be nonzero in only one component.
    """
    v = rng.standard_normal((observed.shape[1], 1))
    for _ in range(_CONTINUATION_POWER_ITERATIONS):
        u = _normalize_per_component(multiply_sparse(observed, residuals, v), components.rows)
        v = _normalize_per_component(multiply_sparse_transposed(observed, residuals, u), components.cols)
    sampled_term = sample_product(observed, u, v)
    entry_labels = components.cols[observed.cols]
    inner_products = np.bincount(entry_labels, sampled_term * residuals)
    squared_norms = np.bincount(entry_labels, sampled_term * sampled_term)
    coefficients = inner_products / np.maximum(squared_norms, FLOAT64_MIN_DENOMINATOR)
    roots = np.sqrt(np.abs(coefficients))
    return LowRank(u * roots[components.rows, None], v * roots[components.cols, None])


def append_terms(
    observed: Observed, model: LowRank, residuals: Array, terms: LowRank, count: int | None = None
) -> LowRank:
    """Return `model` plus the multiple of `terms` that best fits its `residuals`.

    If `count` is given, only that many leading terms are used.
    """
    left = terms.left[:, :count]
    right = terms.right[:, :count]
    squared_norm, inner_product, _ = compute_pair_sums(sample_product(observed, left, right), residuals)
    step_size = inner_product / max(squared_norm, FLOAT64_MIN_DENOMINATOR)
    return LowRank(np.hstack([model.left, step_size * left]), np.hstack([model.right, right]))


def select_significant_terms(
    observed: Observed, residuals: Array, rank: int, max_terms: int, rng: Generator
) -> LowRank:
    """Return the terms of `residuals` that exceed the noise and are comparable to the largest.

    Up to `max_terms`, the result has at least one term, and at least a fixed fraction of the current `rank`.
    """
    terms, signal_to_noise = find_residual_terms(observed, residuals, max_terms, _CONTINUATION_PASSES, rng)
    threshold = max(_CONTINUATION_MIN_SIGNAL_TO_NOISE, (1 + signal_to_noise[0]) / 2)
    significant_count = int(np.sum(signal_to_noise > threshold))
    count = max(significant_count, rank // _CONTINUATION_GROWTH_DIVISOR, 1)
    return LowRank(terms.left[:, :count], terms.right[:, :count])


def iterate_with_rank_continuation(
    observed: Observed,
    start: LowRank | None,
    rng: Generator,
    *,
    steps: FixedRankSolver,
    rank: int,
    stall: float = _CONTINUATION_STALL_RATIO,
    terms: ResidualTermSelector = select_significant_terms,
) -> Iterator[Step[LowRank]]:
    """Yield the iterates of the fixed-rank solver `steps`, at ranks increasing from `start` to `rank`.

    A stage ends at a step below `stall` times the residual, and `terms` then selects the terms to add. Below
    `rank`, the run converges only by fitting the data exactly.
    """
    model = LowRank.zeros(observed.shape) if start is None else start.balance_factors(rank)
    components = find_components(observed)
    while model.rank < rank:
        residuals = compute_residual(observed, model.left, model.right)
        residual = sqrt(dot(residuals, residuals)) / observed.norm
        if residual < ROUNDING_RESIDUAL:
            yield Step(model.pad_with_zeros(rank), residual=residual, change=0.0, is_finished=True)
            return
        if components.count > 1:
            new_terms = _find_term_per_component(observed, residuals, components, rng)
        else:
            new_terms = terms(observed, residuals, model.rank, rank - model.rank, rng)
        model = append_terms(observed, model, residuals, new_terms)
        if model.rank < rank:
            model = yield from _iterate_intermediate_stage(steps(observed, model, rng), rank, stall)
    yield from steps(observed, model, rng)


def _iterate_intermediate_stage(
    steps: Iterator[Step[LowRank]], final_rank: int, stall_ratio: float
) -> abc.Generator[Step[LowRank], None, LowRank]:
    """Yield `steps`, padded to `final_rank`, until they stall. Return the last model without padding."""
    for step in islice(iterate_until_stalled(steps, stall_ratio), _CONTINUATION_MAX_STAGE_ITERATIONS):
        padded_model = step.model.pad_with_zeros(final_rank)
        yield replace(step, model=padded_model, stopping_measure=step.residual, can_stop=True)
    return step.model
