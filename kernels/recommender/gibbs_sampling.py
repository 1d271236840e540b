"""Half a sweep of Gibbs sampling: each row of one factor is drawn from its Gaussian posterior."""

from math import sqrt

import numpy as np

from kernels.data.compressed_rows import CSRMatrix
from kernels.factorization.row_least_squares import (
    ROW_RESIDUAL_BUFFER_SIZE,
    compute_row_descent,
    factorize_gram,
    solve_factorized_gram,
)
from kernels.linalg.row_accumulation import get_gram_shape
from kernels.linalg.vector_operations import add_multiple, fill_zeros
from kernels.runtime.array_types import Array
from kernels.runtime.parallel import parallel_kernel
from kernels.runtime.simd import load_scalar


@parallel_kernel
def sample_posterior_rows(
    row_start: int,
    row_stop: int,
    rows: CSRMatrix,
    fixed_factor: Array,
    rank: int,
    prior_precision: Array,
    means: Array,
    draws: Array,
) -> None:
    """Replace the prior `means` by the posterior means, and the white noise in `draws` by posterior draws.

    With σ the standard deviation of the rating noise, `draws` has standard deviation σ on input, and
    `prior_precision` is multiplied by σ².
    """
    width = draws.shape[1]
    gram = np.zeros(get_gram_shape(rank), draws.dtype)
    descent = np.zeros(width, draws.dtype)
    step = np.zeros(width, draws.dtype)
    residuals = np.empty(ROW_RESIDUAL_BUFFER_SIZE, draws.dtype)
    for i in range(row_start, row_stop):
        draw = draws[i]
        fill_zeros(gram)
        add_multiple(gram, 1, prior_precision)
        compute_row_descent(rows, i, fixed_factor, means[i], residuals, descent, rank, gram)
        factorize_gram(gram, rank)
        solve_factorized_gram(gram, rank, descent, step)
        add_multiple(means[i], 1, step)
        # Forward substitution alone gives white noise the inverse of the factorized matrix as its covariance.
        for k in range(rank):
            inner_product = np.float32(0)
            for j in range(k):
                inner_product += load_scalar(gram, k * width + j) * load_scalar(draw, j)
            draw[k] = sqrt(gram[k, k]) * draw[k] - gram[k, k] * inner_product
        add_multiple(draw, 1, means[i])
