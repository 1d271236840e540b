"""Tensor trains, CP decompositions and unfoldings."""
