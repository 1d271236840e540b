"""Interpolation, seasonality and smoothing along a time axis."""
