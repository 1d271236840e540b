"""Fill in the missing entries of matrices, tensors and images."""

from importlib import import_module
from typing import Any

from kernels import __name__ as _kernels_package

__version__ = "0.5.0"

# The wheel has algorithms/ and kernels/ inside this package, and a checkout has them beside it.
_RELOCATION_PREFIX = _kernels_package.removesuffix("kernels")

# The defining module of each public name. __init__.pyi has the same names, for type checkers.
_PUBLIC_MODULES = {
    "als": "algorithms.als",
    "auto_rank_riemannian": "algorithms.auto_rank_riemannian",
    "bayesian_ratings": "algorithms.bayesian_ratings",
    "biased_als": "algorithms.biased_als",
    "cp_wopt": "algorithms.cp_wopt",
    "edm": "algorithms.edm",
    "estimate_rank": "algorithms.estimate_rank",
    "fbcp": "algorithms.fbcp",
    "gauss_newton": "algorithms.gauss_newton",
    "gaussian_em": "algorithms.gaussian_em",
    "gradient_descent": "algorithms.gradient_descent",
    "halrtc": "algorithms.halrtc",
    "ialm": "algorithms.ialm",
    "implicit_als": "algorithms.implicit_als",
    "lrtc_tnn": "algorithms.lrtc_tnn",
    "max_det": "algorithms.max_det",
    "men": "algorithms.men",
    "men_sp": "algorithms.men_sp",
    "min_rank_psd": "algorithms.min_rank_psd",
    "nonlocal_gaussian": "algorithms.nonlocal_gaussian",
    "nonlocal_riemannian": "algorithms.nonlocal_riemannian",
    "NonnegativeLowRank": "kernels.factorization.nonnegative_model",
    "nonnegative": "algorithms.nonnegative",
    "optspace": "algorithms.optspace",
    "riemannian_cg": "algorithms.riemannian_cg",
    "robust_als": "algorithms.robust_als",
    "robust_pca": "algorithms.robust_pca",
    "RobustLowRank": "kernels.matrix.robust_model",
    "soft_impute": "algorithms.soft_impute",
    "soft_impute_path": "algorithms.soft_impute",
    "stdc": "algorithms.stdc",
    "svp": "algorithms.svp",
    "svt": "algorithms.svt",
    "symmetric_low_rank": "algorithms.symmetric_low_rank",
    "tnnr": "algorithms.tnnr",
    "totally_nonnegative": "algorithms.totally_nonnegative",
    "tsvd_nuclear": "algorithms.tsvd_nuclear",
    "tt_als": "algorithms.tt_als",
    "tt_core_nuclear": "algorithms.tt_core_nuclear",
    "tt_sgd": "algorithms.tt_sgd",
    "tt_wopt": "algorithms.tt_wopt",
    "tucker": "algorithms.tucker",
    "variable_projection": "algorithms.variable_projection",
    "Completion": "kernels.solver.result",
    "SolverOptions": "kernels.solver.driver",
    "CP": "kernels.tensor.cp",
    "Dense": "kernels.solver.dense_model",
    "DenseTensor": "kernels.tensor.dense_model",
    "Points": "kernels.distance.model",
    "ConvergenceWarning": "kernels.solver.exceptions",
    "UndeterminedWarning": "kernels.solver.exceptions",
    "OutlierWarning": "rankfill.preprocessing.outliers",
    "ComplexLowRank": "kernels.matrix.complex_embedding",
    "Gaussian": "kernels.gaussian.model",
    "LowRank": "kernels.matrix.model",
    "Observed": "kernels.data.observed",
    "observe": "kernels.data.conversion",
    "Pixels": "kernels.image.model",
    "Preferences": "kernels.recommender.model",
    "Ratings": "kernels.recommender.model",
    "SampledRatings": "kernels.recommender.model",
    "Regressions": "kernels.semidefinite.model",
    "NoCompletionError": "kernels.semidefinite.feasibility",
    "SymmetricLowRank": "kernels.matrix.model",
    "TensorTrain": "kernels.tensor.train_model",
    "Tucker": "kernels.tensor.tucker_model",
    "AutoCompletion": "rankfill.auto.result",
    "complete": "rankfill.auto.completion",
    "Blend": "rankfill.auto.ensemble",
    "compare_methods": "rankfill.comparison.benchmark",
    "trace_convergence": "rankfill.comparison.benchmark",
    "plot_convergence": "rankfill.comparison.plots",
    "plot_phase_transition": "rankfill.comparison.plots",
    "diagnose": "rankfill.diagnostics",
    "incoherence": "rankfill.diagnostics",
    "Scene": "rankfill.applications.structure_from_motion",
    "affine_sfm": "rankfill.applications.structure_from_motion",
    "LowRankImputer": "rankfill.estimators.imputer",
    "inpaint": "rankfill.inpainting.dispatch",
    "recommend": "rankfill.applications.recommendation",
    "Report": "rankfill.auto.report",
    "load": "rankfill.serialization.npz",
    "save": "rankfill.serialization.npz",
}
__all__ = sorted(_PUBLIC_MODULES.keys() - {"LowRankImputer"})  # It requires scikit-learn.


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that a call loads only what it needs."""
    if name not in _PUBLIC_MODULES:
        raise AttributeError(f"module 'rankfill' has no attribute {name!r}")
    module_name = _PUBLIC_MODULES[name]
    if not module_name.startswith("rankfill."):
        module_name = _RELOCATION_PREFIX + module_name
    value = getattr(import_module(module_name), name)
    globals()[name] = value  # Later lookups bypass this function.
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
