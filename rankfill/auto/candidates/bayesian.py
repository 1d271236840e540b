"""The Bayesian candidate for sparse, noisy matrices."""

from numpy.random import Generator

from algorithms.bayesian_ratings import bayesian_ratings
from kernels.data.observed import Observed
from rankfill.auto.candidates.base import CandidateKey, KeyedMembers, UntunedFamily
from rankfill.auto.ensemble import EnsembleMember
from rankfill.preprocessing.scaling import fit_column_scaler

_BAYESIAN_KEY = CandidateKey("bayesian", "ratings", "bayesian_ratings")

# Number of Gibbs samples. Empirical.
_SAMPLE_COUNT = 64


class BayesianFamily(UntunedFamily):
    """`bayesian_ratings` on standardized columns."""

    def fit_members(self, training: Observed, rng: Generator) -> KeyedMembers:
        scaler = fit_column_scaler(training)
        seed = int(rng.integers(2**32))
        fit = bayesian_ratings(
            scaler.transform_for_solver(training), samples=_SAMPLE_COUNT, seed=seed, progress=False
        )
        yield _BAYESIAN_KEY, EnsembleMember(fit.model, scaler)
