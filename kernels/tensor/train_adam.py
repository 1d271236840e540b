"""Stochastic gradient steps on a tensor train, one entry at a time, with Adam (Kingma and Ba, 2015)."""

from math import sqrt

import numpy as np

from kernels.data.observed import Observed
from kernels.runtime.array_types import Array
from kernels.runtime.jit import kernel
from kernels.runtime.simd import load_scalar
from kernels.tensor.train_model import TensorTrain

# The decay rates of the two moment estimates, and the offset of the denominator: Adam's usual defaults.
_TT_ADAM_BETA1 = 0.9
_TT_ADAM_BETA2 = 0.999
_TT_ADAM_EPSILON = 1e-8
# The weight of a new gradient in each moment: 1 - beta, without the rounding error of that subtraction.
_TT_ADAM_FIRST_MOMENT_RATE = 0.1
_TT_ADAM_SECOND_MOMENT_RATE = 0.001
# Lower limit of a power of beta, which avoids slow subnormal numbers. It vanishes when subtracted from 1.
_TT_ADAM_MIN_BETA_POWER = 1e-30


@kernel
def _run_adam_steps(
    entry_slices: Array,
    values: Array,
    slice_offsets: Array,
    ranks: Array,
    state: Array,
    beta_powers: Array,
    learning_rate: float,
    weight_decays: Array,
) -> None:
    """Take one step for each of `values`. The loop is serial, since each step depends on the previous one.

    ``entry_slices[entry, axis]`` is the index of the core slice that the entry uses. The rows of `state` are
    the parameters and their two moments. `beta_powers` has ``beta1**t`` and ``beta2**t`` for each slice,
    where t is the step count of the slice. `weight_decays` has the ridge of one step for each axis.
    """
    order = entry_slices.shape[1]
    parameters = state[0]
    first_moments = state[1]
    second_moments = state[2]
    # Row k has the product of the entry's slices before axis k (left), or from axis k on (right).
    left = np.ones((order + 1, ranks.max()))
    right = np.ones((order + 1, ranks.max()))
    for entry in range(values.size):
        for axis in range(order - 1, -1, -1):
            offset = slice_offsets[entry_slices[entry, axis]]
            right_rank = ranks[axis + 1]
            for i in range(ranks[axis]):
                total = 0.0
                for j in range(right_rank):
                    total += load_scalar(parameters, offset + i * right_rank + j) * right[axis + 1, j]
                right[axis, i] = total
        prediction_error = right[0, 0] - values[entry]

        for axis in range(order):
            slice_index = entry_slices[entry, axis]
            right_rank = ranks[axis + 1]
            next_left = left[axis + 1]
            next_right = right[axis + 1]
            beta_powers[slice_index, 0] = max(
                _TT_ADAM_BETA1 * beta_powers[slice_index, 0], _TT_ADAM_MIN_BETA_POWER
            )
            beta_powers[slice_index, 1] = max(
                _TT_ADAM_BETA2 * beta_powers[slice_index, 1], _TT_ADAM_MIN_BETA_POWER
            )
            step_size = (
                learning_rate * sqrt(1 - beta_powers[slice_index, 1]) / (1 - beta_powers[slice_index, 0])
            )
            weight_decay = weight_decays[axis]
            next_left[:right_rank] = 0
            for i in range(ranks[axis]):
                offset = slice_offsets[slice_index] + i * right_rank
                left_value = left[axis, i]
                for j in range(right_rank):
                    k = np.uint64(offset + j)  # An unsigned index omits Numba's negative-index check.
                    gradient = prediction_error * left_value * next_right[j] + weight_decay * parameters[k]
                    next_left[j] += left_value * parameters[k]
                    first_moments[k] += _TT_ADAM_FIRST_MOMENT_RATE * (gradient - first_moments[k])
                    second_moments[k] += _TT_ADAM_SECOND_MOMENT_RATE * (
                        gradient * gradient - second_moments[k]
                    )
                    parameters[k] -= (
                        step_size * first_moments[k] / (sqrt(second_moments[k]) + _TT_ADAM_EPSILON)
                    )


class TTAdamOptimizer:
    """The concatenated core slices of a tensor train, with Adam's moments and a step count for each slice."""

    def __init__(self, observed: Observed, train: TensorTrain) -> None:
        self._observed = observed
        self._ranks = np.array(train.ranks)
        slice_sizes = np.repeat(self._ranks[:-1] * self._ranks[1:], train.shape)
        self._slice_offsets = np.r_[0, slice_sizes.cumsum()]
        self._beta_powers = np.ones((slice_sizes.size, 2))
        self._axis_offsets = np.cumsum([0, *train.shape])
        self._state = np.zeros((3, self._slice_offsets[-1]))
        self._state[0] = np.concatenate([core.transpose(1, 0, 2).ravel() for core in train.cores])

    def run_steps(self, entries: Array, learning_rate: float, weight_decay: float) -> TensorTrain:
        """Take one step for each of `entries`, which index the observed values, and return the train.

        The objective is the squared residual on all entries plus `weight_decay` times the squared parameters.
        """
        entry_indices = [index[entries] for index in self._observed.indices]
        entry_slices = np.column_stack(entry_indices) + self._axis_offsets[:-1]
        values = self._observed.values[entries].astype(float)
        # The penalty of a slice is divided by the mean number of entries that use a slice.
        weight_decays = weight_decay * np.array(self._observed.shape) / self._observed.size
        _run_adam_steps(
            entry_slices,
            values,
            self._slice_offsets,
            self._ranks,
            self._state,
            self._beta_powers,
            learning_rate,
            weight_decays,
        )
        return self._build_train()

    def _build_train(self) -> TensorTrain:
        """Return a copy of the parameters as a tensor train."""
        core_offsets = self._slice_offsets[self._axis_offsets[1:-1]]
        cores = []
        for axis, parameters in enumerate(np.split(self._state[0], core_offsets)):
            slices = parameters.reshape(-1, self._ranks[axis], self._ranks[axis + 1])
            cores.append(slices.transpose(1, 0, 2).copy())
        return TensorTrain(tuple(cores))
