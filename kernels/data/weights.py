"""Alignment of the user's weights with the observed entries."""

from dataclasses import replace

import numpy as np
from scipy.sparse import issparse

from kernels.data.conversion import ObservedLike, observe_real
from kernels.data.observed import Observed
from kernels.runtime.array_types import Array


def align_entry_weights(observed: Observed, weights: ObservedLike | None) -> tuple[Array | None, float]:
    """Return the float32 weight of each entry of `observed`, divided by the mean weight, and that mean."""
    if weights is None:
        return None, 1.0
    shape = weights.shape if isinstance(weights, Observed) or issparse(weights) else np.shape(weights)
    if shape != observed.shape:
        raise ValueError(
            f"weights has shape {shape}, but the data has shape {observed.shape}. "
            "Pass weights in coordinate format as observe(weights, at=..., shape=...)."
        )
    observed_weights = observe_real(weights)
    if observed.labels and observed_weights.labels and not observed.labels.is_equal(observed_weights.labels):
        raise ValueError("weights must have the same row and column labels as the data, in the same order.")

    weight_indices = _compute_flat_indices(observed_weights)
    data_indices = _compute_flat_indices(observed)
    offsets = weight_indices.searchsorted(data_indices).clip(max=weight_indices.size - 1)
    values = observed_weights.values[offsets]
    invalid_mask = (weight_indices[offsets] != data_indices) | (values < 0)
    if invalid_mask.any():
        location = observed.describe_entry(int(invalid_mask.argmax()))
        raise ValueError(f"The weight at {location} is missing or negative.")
    mean = float(values.mean(dtype=float))
    if mean == 0:
        raise ValueError("The weights of all observed entries are zero.")
    return (values / mean).astype(np.float32), mean * observed_weights.scale


def _compute_flat_indices(observed: Observed) -> Array:
    """Return the index of each entry in the flattened dense array."""
    # The shallow copy caches the row indices, so the solver's result does not retain them.
    return np.ravel_multi_index(replace(observed).indices, observed.shape)
