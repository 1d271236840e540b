"""Benchmarks of completion methods on the caller's data, and their plots."""
