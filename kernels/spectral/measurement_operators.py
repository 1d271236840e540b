"""Linear measurements b = A(X) of a matrix: its observed entries, or the output of any linear operator."""

from dataclasses import dataclass, field
from functools import cached_property
from math import frexp, prod, sqrt
from typing import Any

import numpy as np
from scipy.sparse.linalg import aslinearoperator

from kernels.data.conversion import ObservedLike, observe_real
from kernels.data.observed import Observed
from kernels.data.validation import check_integer, check_real
from kernels.linalg.sparse_products import compute_residual
from kernels.matrix.model import LowRank
from kernels.matrix.partial_svd import DenseMatrix, LowRankPlusSparse, Operand
from kernels.runtime.array_types import Array

# The number of random sign vectors in the estimate of the trace of AᵀA. Empirical.
_OPERATOR_PROBE_COUNT = 8
# The relative tolerance of the check that rmatvec is the transpose of matvec. Empirical.
_OPERATOR_ADJOINT_TOLERANCE = 1e-3
# The number of power iterations for the largest eigenvalue of AᵀA, and the factor that compensates for their
# underestimate. Empirical.
_OPERATOR_POWER_ITERATIONS = 30
_OPERATOR_EIGENVALUE_MARGIN = 1.05


@dataclass(frozen=True, eq=False, kw_only=True)
class LinearMeasurements(Observed):
    """A matrix X with no observed entries, but with `measurements` of ``X.ravel()`` by a linear operator."""

    measurements: Array = field(repr=False)  # Scaled like `values`, for an operator of norm 1.

    @cached_property
    def norm(self) -> float:
        """The norm of the measurements, or 1 if they are all zero."""
        measurement_norm = float(np.linalg.norm(self.measurements))
        return measurement_norm if measurement_norm != 0 else 1.0


class SamplingOperator:
    """The operator A that selects the observed entries, with its measurements b.

    Attributes
    ----------
    observed : Observed
        The data, for the driver.
    values : ndarray
        The scaled measurements b.
    operator_norm : float
        The factor by which the user's operator is divided, so that the norm of A is at most 1.
    mean_eigenvalue : float
        The mean eigenvalue of AᵀA.
    """

    def __init__(self, observed: Observed) -> None:
        self.observed = observed
        self.values = observed.values
        self.operator_norm = 1.0
        self.mean_eigenvalue = observed.density

    def compute_residual(self, model: LowRank) -> Array:
        """Return b - A(model)."""
        return compute_residual(self.observed, model.left, model.right)

    def add_adjoint(self, model: LowRank, residuals: Array) -> Operand:
        """Return model + Aᵀ(residuals)."""
        return LowRankPlusSparse(model, self.observed, residuals)


class SensingOperator(SamplingOperator):
    """Any SciPy ``LinearOperator`` or matrix that acts on ``X.ravel()``, with its measurements `data`."""

    def __init__(self, operator: Any, data: ObservedLike, shape: tuple[int, ...]) -> None:
        self._operator = aslinearoperator(operator)
        measurements = check_real(data).astype(float)
        _check_operator_measurements(self._operator, measurements, shape)
        self.operator_norm, self.mean_eigenvalue = self._estimate_spectrum()

        # Scale by the power of two above an estimate of the largest root mean square of a row or column of X.
        max_measurement = np.abs(measurements).max() / self.operator_norm
        magnitude = max_measurement * sqrt(measurements.size / (self.mean_eigenvalue * min(shape)))
        _, exponent = frexp(magnitude)
        scale = 2.0**exponent
        self.values = measurements / scale / self.operator_norm
        self.observed = LinearMeasurements(
            shape=shape,
            indptr=np.zeros(shape[0] + 1, int),
            trailing_indices=(np.zeros(0, np.int32),),
            values=measurements[:0],
            scale=scale,
            measurements=self.values,
        )

    def _estimate_spectrum(self) -> tuple[float, float]:
        """Estimate `operator_norm` and `mean_eigenvalue` from random sign vectors, and check the adjoint."""
        operator = self._operator
        probes = np.random.default_rng(0).choice([-1.0, 1.0], (_OPERATOR_PROBE_COUNT, operator.shape[1]))
        images = np.array([operator.matvec(probe) for probe in probes], float)

        # Every product is divided by this, so that its square neither overflows nor underflows.
        scale = float(np.abs(images).max())
        if not 0 < scale < np.inf:
            raise ValueError(
                f"The output of operator must be finite and not all zero, got a largest magnitude of {scale}."
            )
        images /= scale
        vector = operator.rmatvec(images[0]) / scale
        if not np.isclose(vector @ probes[0], images[0] @ images[0], rtol=_OPERATOR_ADJOINT_TOLERANCE):
            raise ValueError("operator.rmatvec is not the transpose of operator.matvec.")

        for _ in range(_OPERATOR_POWER_ITERATIONS):
            vector = operator.rmatvec(operator.matvec(vector / np.linalg.norm(vector)) / scale) / scale
        max_eigenvalue = _OPERATOR_EIGENVALUE_MARGIN * float(np.linalg.norm(vector))
        mean_eigenvalue = float(np.sum(images**2)) / probes.size
        return scale * sqrt(max_eigenvalue), mean_eigenvalue / max_eigenvalue

    def compute_residual(self, model: LowRank) -> Array:
        """Return b - A(model)."""
        return self.values - self._operator.matvec(model.to_dense().ravel()) / self.operator_norm

    def add_adjoint(self, model: LowRank, residuals: Array) -> DenseMatrix:
        """Return model + Aᵀ(residuals)."""
        scaled_residuals = residuals / self.operator_norm
        return DenseMatrix(model.to_dense() + self._operator.rmatvec(scaled_residuals).reshape(model.shape))


def _check_operator_measurements(operator: Any, measurements: Array, shape: tuple[int, ...]) -> None:
    """Check that `operator` is real and maps a matrix of `shape` to the finite vector `measurements`."""
    if np.dtype(operator.dtype).kind == "c":
        raise TypeError(
            f"operator must be real, got dtype {operator.dtype}. Stack its real and imaginary parts."
        )
    expected_shape = (measurements.size, prod(shape))
    if measurements.ndim != 1 or measurements.size == 0 or operator.shape != expected_shape:
        raise ValueError(
            f"operator must map the {prod(shape)} entries of the matrix to data, a nonempty vector, "
            f"got operator.shape={operator.shape} and data.shape={measurements.shape}."
        )
    is_finite = np.isfinite(measurements)
    if not is_finite.all():
        index = is_finite.argmin()
        raise ValueError(f"data must be finite, got {measurements[index]} at index {index}.")


def make_measurement_operator(
    data: ObservedLike, operator: Any, shape: tuple[int, int] | None
) -> SamplingOperator:
    """Validate a solver's input: an incomplete matrix or, with `operator` and `shape`, its measurements."""
    if (operator is None) != (shape is None):
        missing_name = "operator" if operator is None else "shape"
        raise TypeError(f"operator and shape must be passed together, got {missing_name}=None.")
    if shape is None:
        return SamplingOperator(observe_real(data, ndim=2))
    if len(shape) != 2:
        raise ValueError(f"shape must have 2 axes, got {shape}.")
    lengths = tuple(check_integer(f"shape[{axis}]", length, 1) for axis, length in enumerate(shape))
    return SensingOperator(operator, data, lengths)
