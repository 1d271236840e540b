"""The names under which `save` stores classes and their fields.

A stored name never changes. After renaming a class or an attribute, change only the Python side of its row:
the class, or the value in ``{stored field name: attribute name}``. A new field needs a default in its class,
since older files lack it.
"""

from typing import NamedTuple

from kernels.data.labels import Labels
from kernels.data.observed import Observed
from kernels.distance.model import Points
from kernels.factorization.nonnegative_model import NonnegativeLowRank
from kernels.gaussian.model import Gaussian
from kernels.image.model import Pixels
from kernels.matrix.complex_embedding import ComplexLowRank
from kernels.matrix.model import LowRank, SymmetricLowRank
from kernels.matrix.robust_model import RobustLowRank
from kernels.recommender.model import Preferences, Ratings, SampledRatings
from kernels.semidefinite.model import Regressions
from kernels.solver.dense_model import Dense
from kernels.solver.result import Completion
from kernels.spectral.measurement_operators import LinearMeasurements
from kernels.tensor.cp import CP
from kernels.tensor.dense_model import DenseTensor
from kernels.tensor.train_model import TensorTrain
from kernels.tensor.tucker_model import Tucker
from rankfill.auto.ensemble import Blend, EnsembleMember
from rankfill.auto.entry_residuals import NoiseModel
from rankfill.auto.predictor_range import PredictorRange
from rankfill.auto.report import Report
from rankfill.auto.result import AutoCompletion
from rankfill.auto.training_rows import FactorPrior
from rankfill.preprocessing.scaling import ColumnScaler


class StoredClass(NamedTuple):
    """A dataclass, its name in a file, and its attribute name for each stored field name.

    `optional_fields` are the stored names that older files lack. They are not stored while they have their
    default value, so such a file is saved again with the same names.
    """

    stored_name: str
    python_class: type
    attributes: dict[str, str]
    optional_fields: tuple[str, ...] = ()


_FACTOR_FIELDS = {"left": "left", "right": "right"}
_RATINGS_FIELDS = {
    "left": "left",
    "right": "right",
    "bounds": "bounds",
    "centre": "prior_mean",
    "spread": "prior_covariance_root",
    "noise": "noise_std",
}
_COMPLETION_FIELDS = {
    "model": "model",
    "converged": "converged",
    "history": "history",
    "observed": "observed",
}
_OBSERVED_FIELDS = {
    "shape": "shape",
    "starts": "indptr",
    "rest": "trailing_indices",
    "values": "values",
    "scale": "scale",
    "labels": "labels",
    "unscaled": "original_values",
}

# The models that solvers return, which `save` also accepts on their own.
STORED_MODELS = (
    StoredClass(
        "Blend",
        Blend,
        {
            "parts": "members",
            "weights": "weights",
            "kinds": "row_groups",
            "bounds": "bounds",
            "errors": "column_errors",
            "periods": "periods",
            "scale": "scale",
            "predictor_range": "predictor_range",
            "leverage_mask": "leverage_mask",
            "noise": "noise",
        },
        optional_fields=("predictor_range", "leverage_mask", "noise"),
    ),
    StoredClass("ComplexLowRank", ComplexLowRank, _FACTOR_FIELDS),
    StoredClass("CP", CP, {"factors": "factors"}),
    StoredClass("Dense", Dense, {"values": "values"}),
    StoredClass("DenseTensor", DenseTensor, {"values": "values"}),
    StoredClass(
        "Gaussian",
        Gaussian,
        {
            "values": "values",
            "known": "known",
            "mean": "mean",
            "deviations": "deviations",
            "correlation": "correlation",
            "reference": "reference",
            "own": "reference_indices",
            "neighbours": "neighbor_count",
        },
    ),
    StoredClass("LowRank", LowRank, _FACTOR_FIELDS),
    StoredClass("NonnegativeLowRank", NonnegativeLowRank, _FACTOR_FIELDS),
    StoredClass("Pixels", Pixels, {"values": "values"}),
    StoredClass("Points", Points, {"points": "points", "squared": "squared", "loose": "loose"}),
    StoredClass(
        "Preferences", Preferences, {"left": "left", "right": "right", "alpha": "alpha", "ridge": "ridge"}
    ),
    StoredClass("Ratings", Ratings, _RATINGS_FIELDS),
    StoredClass(
        "Regressions",
        Regressions,
        {
            "deviations": "deviations",
            "order": "order",
            "starts": "indptr",
            "cols": "cols",
            "values": "values",
            "coefficients": "coefficients",
        },
    ),
    StoredClass(
        "RobustLowRank",
        RobustLowRank,
        _FACTOR_FIELDS
        | {
            "outlier_rows": "outlier_rows",
            "outlier_cols": "outlier_cols",
            "outlier_residuals": "outlier_residuals",
        },
    ),
    StoredClass(
        "SampledRatings",
        SampledRatings,
        _RATINGS_FIELDS | {"left_draws": "left_draws", "right_draws": "right_draws"},
    ),
    StoredClass("SymmetricLowRank", SymmetricLowRank, _FACTOR_FIELDS),
    StoredClass("TensorTrain", TensorTrain, {"cores": "cores"}),
    StoredClass("Tucker", Tucker, {"core": "core", "factors": "factors"}),
)
STORED_CLASSES = (
    *STORED_MODELS,
    StoredClass(
        "AutoCompletion",
        AutoCompletion,
        _COMPLETION_FIELDS | {"report": "report", "frame": "frame", "places": "numeric_column_indices"},
    ),
    StoredClass("Completion", Completion, _COMPLETION_FIELDS),
    StoredClass(
        "Labels", Labels, {"rows": "rows", "cols": "cols", "frame_type": "frame_type", "ids": "has_ids"}
    ),
    StoredClass("Measured", LinearMeasurements, _OBSERVED_FIELDS | {"measurements": "measurements"}),
    StoredClass("Observed", Observed, _OBSERVED_FIELDS),
    StoredClass(
        "Part",
        EnsembleMember,
        {"model": "model", "units": "scaler", "noise": "noise_std", "order": "row_order"},
    ),
    StoredClass(
        "Report",
        Report,
        {
            "chosen": "chosen",
            "error": "error",
            "mean_error": "mean_error",
            "scaled_error": "scaled_error",
            "scaled_mean_error": "scaled_mean_error",
            "column_errors": "column_errors",
            "candidates": "candidates",
            "held_out": "held_out",
            "outliers": "outliers",
        },
        optional_fields=("outliers",),
    ),
    StoredClass(
        "NoiseModel", NoiseModel, {"stds": "stds", "centers": "centers", "relative_std": "relative_std"}
    ),
    StoredClass("PredictorRange", PredictorRange, {"centers": "centers", "stds": "stds", "radii": "radii"}),
    StoredClass("Units", ColumnScaler, {"centre": "center", "unit": "scale", "roots": "sqrt_mask"}),
    StoredClass(
        "FactorPrior", FactorPrior, {"right": "right", "mean": "mean", "covariance_root": "covariance_root"}
    ),
)

MODELS = tuple(entry.python_class for entry in STORED_MODELS)
SCHEMA_BY_NAME = {entry.stored_name: entry for entry in STORED_CLASSES}
SCHEMA_BY_CLASS = {entry.python_class: entry for entry in STORED_CLASSES}
