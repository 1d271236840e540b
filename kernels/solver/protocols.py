"""The interface of every model, and the optional capabilities that some models add."""

from typing import Protocol, Self, runtime_checkable

from kernels.data.connectivity import Components
from kernels.data.observed import Observed
from kernels.runtime.array_types import Array


@runtime_checkable
class Model(Protocol):
    """A frozen dataclass of arrays that represents a whole matrix, image or tensor."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the represented array."""

    def predict(self, *indices: Array) -> Array:
        """Return the entries at `indices`: one flat array of valid indices for each axis."""

    def to_dense(self) -> Array:
        """Return all entries."""

    def apply_scale(self, factor: float) -> Self:
        """Return the model of the data multiplied by the positive `factor`."""

    def compute_magnitude(self) -> float:
        """Return the size of the largest entries, from which the driver detects divergence."""


@runtime_checkable
class SupportsStd(Model, Protocol):
    """A model with a predictive distribution."""

    def std(self, *indices: Array) -> Array:
        """Return the standard deviation of a new observation at each of `indices`."""


@runtime_checkable
class SupportsFoldIn(Model, Protocol):
    """A model that can estimate new rows without refitting."""

    def fold_in(self, rows: Observed, noise: float) -> Model:
        """Return the model of `rows`, whose entries have errors with standard deviation `noise`."""


@runtime_checkable
class SupportsUndeterminedFill(Model, Protocol):
    """A model that can assign values to the entries that the observed pattern does not determine."""

    def fill_undetermined(self, components: list[Components], /) -> Self:
        """Return the model with mean values there. `components` has one item per axis after the first."""


@runtime_checkable
class HasFactors(Model, Protocol):
    """A model of a matrix that is based on the product ``left @ right.T``."""

    @property
    def left(self) -> Array:
        """The row factor."""

    @property
    def right(self) -> Array:
        """The column factor."""


@runtime_checkable
class SupportsUnknownIds(Model, Protocol):
    """A model that can predict for a row or column id that is not in the training data."""

    @property
    def cold_start_model(self) -> HasFactors:
        """The factors, each with one more row that represents an unknown id."""
