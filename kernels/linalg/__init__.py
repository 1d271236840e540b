"""Sparse products on the observed entries, tall and small dense matrices, and reductions."""
