"""Sphinx configuration of the API reference. The build needs no network access."""

import rankfill

project = "rankfill"
release = rankfill.__version__

extensions = ["sphinx.ext.autodoc", "sphinx.ext.autosummary", "numpydoc"]
templates_path = ["templates"]
exclude_patterns = ["templates"]
default_role = "py:obj"
html_show_copyright = False

autodoc_typehints = "none"  # The docstrings state the types.
numpydoc_show_class_members = False  # templates/autosummary/class.rst documents the members.

# `__all__` omits LowRankImputer, which needs scikit-learn.
_public_names = sorted(rankfill._PUBLIC_MODULES)  # type: ignore[attr-defined]
autosummary_context = {
    "function_names": [name for name in _public_names if name[0].islower()],
    "class_names": [name for name in _public_names if name[0].isupper()],
}
