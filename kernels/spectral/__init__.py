"""Weighted singular value shrinkage and regularization paths."""
