"""Minimization of ‖A(X) - b‖² / 2 plus a fixed penalty on the singular values.

The three methods have the same fixed points: proximal gradient steps without and with momentum, and ALS
sweeps on the factors.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from math import inf
from typing import NamedTuple

import numpy as np
from numpy.linalg import norm
from numpy.random import Generator

from kernels.factorization.als_sweeps import ALSState
from kernels.linalg.reductions import compute_norm_and_distance
from kernels.matrix.model import LowRank
from kernels.matrix.partial_svd import SingularTriplets
from kernels.runtime.array_types import Array
from kernels.spectral.measurement_operators import SamplingOperator
from kernels.spectral.thresholding import Shrinkage

# The number of fixed-point iterations for the derivatives of the penalty. Empirical.
_PENALTY_DERIVATIVE_ITERATIONS = 5
# The smallest ridge of a term, relative to the threshold. With no ridge, a term that is zero on the observed
# columns of a row would leave that row undetermined. Empirical.
_PENALTY_MIN_RELATIVE_RIDGE = 1e-3


class PenaltyStageIterate(NamedTuple):
    """An estimate, with the norms of its residual and of its update, relative to the measurements."""

    model: LowRank
    residual: float
    change: float


@dataclass(frozen=True)
class SpectralPenalty:
    """The penalty λ (Σ σ^p + ε ‖X‖²), or a weighted variant.

    It removes singular values below the threshold τ = (λ p)^(1 / (2 - p)).

    Attributes
    ----------
    compute_weights : callable
        Maps the singular values of the gradient step, and those of the previous iterate, to the amounts to
        subtract from the former. All three are in units of τ, and the amounts must be nondecreasing.
    p : float
        The Schatten exponent.
    epsilon : float
        The weight ε, for X in the units of the data.
    """

    compute_weights: Callable[[Array, Array], Array]
    p: float = 1.0
    epsilon: float = 0.0


class PenaltyStageSolver:
    """The minimizers for one threshold `tau`, and the state that they reuse at the next threshold."""

    def __init__(
        self, operator: SamplingOperator, penalty: SpectralPenalty, start: LowRank, rng: Generator
    ) -> None:
        self._operator = operator
        self._penalty = penalty
        self._shrink = Shrinkage(start, rng)
        self._last_proximal_state: tuple[LowRank, Array] | None = None  # An iterate and its residuals.

    @cached_property
    def _als_state(self) -> ALSState:
        return ALSState(self._operator.observed)

    def _compute_elastic_weight(self, tau: float) -> float:
        """Return 2 λ ε, with λ = τ^(2 - p) / p for τ in the units of the data."""
        p = self._penalty.p
        epsilon_root = self._penalty.epsilon ** (1 / (2 - p))
        return 2 / p * (epsilon_root * self._operator.observed.scale * tau) ** (2 - p)

    def _take_proximal_step(self, point: LowRank, residuals: Array, previous: LowRank, tau: float) -> LowRank:
        """Shrink the gradient step from `point`, which has the given `residuals`.

        `previous` is the previous iterate, in SVD form. One warm-started subspace iteration is enough for the
        step to decrease the objective.
        """

        def compute_weights(singular_values: Array) -> Array:
            padded_values = np.r_[norm(previous.left, axis=0), np.zeros_like(singular_values)]
            previous_values = padded_values[: singular_values.size]
            return self._penalty.compute_weights(singular_values / tau, previous_values / tau)

        gradient_step = self._operator.add_adjoint(point, residuals)
        shrunk = self._shrink(gradient_step, tau, compute_weights, tolerance=inf)
        return LowRank(shrunk.left / (1 + self._compute_elastic_weight(tau)), shrunk.right)

    def compute_penalty_derivatives(self, singular_values: Array, tau: float) -> Array:
        """Return the derivative of the penalty at each of `singular_values`.

        It is the amount that a proximal step subtracts at a fixed point with these singular values.
        """
        elastic_amounts = self._compute_elastic_weight(tau) * singular_values / tau
        relative_values = singular_values / tau
        shrink_amounts = np.ones(singular_values.size)
        for _ in range(_PENALTY_DERIVATIVE_ITERATIONS):
            weights = self._penalty.compute_weights(relative_values + shrink_amounts, relative_values)
            shrink_amounts = weights + elastic_amounts
        return tau * shrink_amounts

    def run_proximal_steps(self, start: LowRank, tau: float, momentum: bool) -> Iterator[PenaltyStageIterate]:
        """Yield proximal gradient iterates, with Nesterov's momentum if `momentum` is True."""
        if not momentum and self._last_proximal_state and self._last_proximal_state[0] is start:
            # With one step per stage, recomputing these would cost an extra SVD at every step.
            model, residuals = self._last_proximal_state
        else:
            model = _to_svd_form(start)
            residuals = self._operator.compute_residual(model)
        previous_model = model
        previous_residuals = residuals
        for iteration in count():
            beta = iteration / (iteration + 3) if momentum else 0.0
            next_model = self._take_proximal_step(
                model.extrapolate_from(previous_model, beta),
                residuals + beta * (residuals - previous_residuals),
                model,
                tau,
            )
            previous_model = model
            previous_residuals = residuals
            model = next_model
            residuals = self._operator.compute_residual(model)
            self._last_proximal_state = model, residuals
            residual, change = compute_norm_and_distance(
                residuals, previous_residuals, self._operator.observed.norm
            )
            yield PenaltyStageIterate(model, residual, change)

    def run_factored_steps(self, start: LowRank, tau: float) -> Iterator[PenaltyStageIterate]:
        """Take one proximal step, which adds and removes terms, and then yield ALS sweeps.

        The ridge of each term is the derivative of the penalty at its singular value.
        """
        model = _to_svd_form(start)
        model = self._take_proximal_step(model, self._operator.compute_residual(model), model, tau)
        if model.rank == 0:
            residual = 1.0 if self._operator.values.any() else 0.0
            yield PenaltyStageIterate(model, residual, change=0.0)
            return
        roots = np.sqrt(norm(model.left, axis=0))
        self._als_state.reset_factors(LowRank(model.left / roots, model.right * roots))
        while True:
            derivatives = self.compute_penalty_derivatives(self._als_state.compute_term_norms(), tau)
            ridges = derivatives.clip(_PENALTY_MIN_RELATIVE_RIDGE * tau)
            residual, change = self._als_state.run_sweep(ridges)
            yield PenaltyStageIterate(self._als_state.get_model(), residual, change)


def _to_svd_form(model: LowRank) -> LowRank:
    """Return `model` with the factors U diag(s) and V."""
    return SingularTriplets(*model.svd()).to_low_rank(model.rank)
