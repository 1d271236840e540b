"""Early stopping of a search over models, based on their validation errors."""

from dataclasses import dataclass, field
from math import inf

# A model is an improvement if its validation error is below this fraction of the best error. Empirical.
EARLY_STOPPING_IMPROVEMENT_RATIO = 0.995


@dataclass
class EarlyStopping[ModelT]:
    """The best model of a search, and the number of consecutive models that failed to improve on it.

    Parameters
    ----------
    best_model : object
        The result of the search until `record_error` replaces it.
    max_failures : int
        Value of `failure_count` at which `should_stop` becomes True.
    keep_marginal_improvements : bool, default False
        If True, a model whose error is below `best_error` by too little to be an improvement
        still replaces `best_model`. It counts as a failure in either case.
    """

    best_model: ModelT
    max_failures: int
    keep_marginal_improvements: bool = False
    best_error: float = field(default=inf, init=False)
    failure_count: int = field(default=0, init=False)

    @property
    def should_stop(self) -> bool:
        """Whether `failure_count` has reached `max_failures`."""
        return self.failure_count >= self.max_failures

    def record_error(self, model: ModelT, error: float, failure_weight: int = 1) -> None:
        """Record the validation `error` of `model`.

        An improvement resets `failure_count`. Any other result adds `failure_weight` to it.
        """
        is_improvement = error < EARLY_STOPPING_IMPROVEMENT_RATIO * self.best_error
        if is_improvement:
            self.failure_count = 0
        else:
            self.failure_count += failure_weight
        if is_improvement or (self.keep_marginal_improvements and error < self.best_error):
            self.best_model = model
            self.best_error = error
