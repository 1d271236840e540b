"""The mean-filling candidate."""

from dataclasses import replace

import numpy as np
from numpy.random import Generator

from kernels.data.observed import Observed
from kernels.matrix.model import LowRank
from kernels.tensor.train_model import TensorTrain
from rankfill.auto.candidates.base import CandidateKey, KeyedMembers, UntunedFamily
from rankfill.auto.ensemble import EnsembleMember
from rankfill.preprocessing.scaling import ColumnScaler

MEAN_KEY = CandidateKey("mean", "mean", "mean")


def fit_mean_member(observed: Observed) -> EnsembleMember:
    """Return a member that predicts the column means of a matrix, or the overall mean of a tensor."""
    scaler = ColumnScaler.make_identity(observed.shape[1])
    if len(observed.shape) == 2:
        column_means = observed.column_moments[0]
        return EnsembleMember(LowRank.zeros(observed.shape), replace(scaler, center=column_means))
    zero_tensor = TensorTrain(tuple(np.zeros((1, length, 1)) for length in observed.shape))
    center = scaler.center + observed.values.mean(dtype=float)
    return EnsembleMember(zero_tensor, replace(scaler, center=center))


class MeanFamily(UntunedFamily):
    """Mean filling. It is the baseline of every search, and as an ensemble member it provides shrinkage."""

    def fit_members(self, training: Observed, rng: Generator) -> KeyedMembers:
        yield MEAN_KEY, fit_mean_member(training)
