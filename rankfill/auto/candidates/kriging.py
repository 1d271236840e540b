"""Kriging of a tensor with a separable covariance, which is estimated from an initial completion."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from kernels.data.observed import Observed
from kernels.gaussian.conditional_mean import minimize_over_missing
from kernels.linalg.tall_matrices import compute_gram_eigenvectors
from kernels.runtime.array_types import Array
from kernels.solver.dense_model import Dense
from kernels.tensor.mode_products import apply_mode_products
from rankfill.auto.ensemble import EnsembleMember

# The eigenvectors of a longer axis would dominate the run time. Empirical.
_MAX_AXIS_LENGTH = 2000
# Added to the relative eigenvalues of each axis, and to the variances, to keep them positive. Empirical.
_MIN_RELATIVE_EIGENVALUE = 1e-9
_MIN_VARIANCE = 1e-12
# The signal variance is this multiple of the median ratio of squared coefficient to spectrum. Empirical.
_SIGNAL_VARIANCE_FACTOR = 2
# Iteration limit of the conjugate gradient method. Empirical.
_MAX_ITERATIONS = 30


def generate_kriging_members(
    training: Observed, initial: EnsembleMember, exponents: Sequence[float]
) -> Iterator[EnsembleMember]:
    """Yield the conditional mean under a Kronecker product of one covariance per axis, plus white noise.

    The covariances are those of the `initial` estimate, raised to each of `exponents` in turn. If an axis is
    too long, every member is `initial`.
    """
    if max(training.shape) > _MAX_AXIS_LENGTH:
        for _ in exponents:
            yield initial
        return
    values, observed_mask = initial.scaler.transform(training).to_dense_with_mask()
    missing_indices = np.flatnonzero(~observed_mask)
    tensor = np.where(observed_mask, values, initial.model.to_dense())
    mean = tensor.mean()
    tensor = (tensor - mean).astype(np.float32)
    bases, eigenvalues = _decompose_covariance(tensor)
    squared_coefficients = apply_mode_products(tensor, bases).ravel() ** 2
    noise_variance = np.median(squared_coefficients)
    inverse_bases = [basis.T for basis in bases]

    def apply_precision(precisions: Array, operand: Array) -> Array:
        return apply_mode_products(apply_mode_products(operand, bases).ravel() * precisions, inverse_bases)

    for exponent in exponents:
        spectrum = eigenvalues**exponent
        signal_variance = _SIGNAL_VARIANCE_FACTOR * np.median(squared_coefficients / spectrum)
        precisions = 1 / (signal_variance * spectrum + noise_variance + _MIN_VARIANCE)
        operator = partial(apply_precision, precisions.astype(np.float32))
        estimate = minimize_over_missing(tensor, missing_indices, operator, _MAX_ITERATIONS)
        yield EnsembleMember(Dense(estimate + mean), initial.scaler)


def _decompose_covariance(tensor: Array) -> tuple[list[Array], Array]:
    """Return the eigenvectors of each axis of `tensor`, and the Kronecker product of relative eigenvalues."""
    bases = []
    product = np.ones(1)
    for axis, length in enumerate(tensor.shape):
        fibers = np.moveaxis(tensor, axis, -1).reshape(-1, length).astype(float)
        eigenvalues, basis = compute_gram_eigenvectors(fibers)
        del fibers  # Frees a float64 copy of the tensor before the next one is allocated.
        bases.append(basis.astype(np.float32))
        relative_eigenvalues = eigenvalues.clip(0)
        if eigenvalues[0] != 0:
            relative_eigenvalues = relative_eigenvalues / eigenvalues[0]
        product = np.outer(product, relative_eigenvalues + _MIN_RELATIVE_EIGENVALUE).ravel()
    return bases, product
