"""Conditioning of multivariate Gaussians on observed entries."""
