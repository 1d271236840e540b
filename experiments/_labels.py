"""The names of methods and columns in legends and typeset tables. CSV files keep the identifiers."""

from collections.abc import Hashable

METHOD_LABELS = {
    "als": "ALS",
    "auto_rank_riemannian": "Rank-adaptive Riemannian",
    "bayesian_ratings": "Bayesian factorization",
    "biased_als": "ALS with biases",
    "biharmonic": "Biharmonic",
    "cp_wopt": "CP-WOPT",
    "fbcp": "FBCP",
    "fsr_fast": "FSR (fast)",
    "gauss_newton": "Gauss-Newton",
    "gaussian_em": "Gaussian EM",
    "gradient_descent": "Gradient descent",
    "halrtc": "HaLRTC",
    "ialm": "IALM",
    "implicit_als": "Implicit ALS",
    "interpolation": "Interpolation",
    "lrtc_tnn": "LRTC-TNN",
    "men": "MEN",
    "men_sp": "MEN-Sp",
    "nonlocal_gaussian": "Nonlocal Gaussian",
    "nonlocal_riemannian": "Nonlocal Riemannian",
    "optspace": "OptSpace",
    "popularity": "Popularity",
    "riemannian_cg": "Riemannian CG",
    "robust_als": "Robust ALS",
    "robust_pca": "Robust PCA",
    "soft_impute": "Soft-Impute",
    "stdc": "STDC",
    "svp": "SVP",
    "svt": "SVT",
    "telea": "Telea",
    "tnnr": "TNNR",
    "tsvd_nuclear": "t-SVD nuclear norm",
    "tt_als": "TT-ALS",
    "tt_core_nuclear": "TT core nuclear norm",
    "tt_sgd": "TT-SGD",
    "tt_wopt": "TT-WOPT",
    "tucker": "Tucker",
    "variable_projection": "Variable projection",
}
# Other columns are labeled by their identifier, capitalized and with spaces.
COLUMN_LABELS = {
    "condition": "Condition number",
    "degrees": "RMS error (degrees)",
    "gigabytes": "Memory (GB)",
    "mape": "MAPE",
    "median_seconds": "Median time (s)",
    "mu0": "Incoherence μ₀",
    "ndcg_at_10": "NDCG@10",
    "precision_at_10": "Precision@10",
    "psnr": "PSNR (dB)",
    "psnr_saturated": "Saturated PSNR (dB)",
    "rate": "Sampling rate",
    "recall_at_10": "Recall@10",
    "recovered": "Recovery rate",
    "rms": "RMS",
    "rmse": "RMSE",
    "rse": "RSE",
    "seconds": "Time (s)",
    "ssim": "SSIM",
}


def get_method_label(method: Hashable) -> str:
    """Return the published name of `method`, which may end in ``_plain``. An unknown name is unchanged."""
    name = str(method)
    base_name = name.removesuffix("_plain")
    if base_name not in METHOD_LABELS:
        return name
    return METHOD_LABELS[base_name] + ("" if name == base_name else " (plain)")


def get_column_label(column: Hashable) -> str:
    """Return the heading or axis label of `column`, which may also be the name of a method."""
    name = str(column)
    if name in COLUMN_LABELS:
        return COLUMN_LABELS[name]
    if name.removeprefix("printed_") in COLUMN_LABELS:
        return f"{COLUMN_LABELS[name.removeprefix('printed_')]}, printed"
    if get_method_label(name) != name:
        return get_method_label(name)
    return name[:1].upper() + name[1:].replace("_", " ")
