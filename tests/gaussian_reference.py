"""A reference implementation of Gaussian conditioning, which shares no code with the kernels."""

import numpy as np


def compute_conditional_gaussian(row, mean, covariance):
    """Return the mean and the covariance of the NaN entries of `row`, given its other entries."""
    missing = np.isnan(row)
    known = ~missing
    cross_covariance = covariance[np.ix_(known, missing)]
    gain = np.linalg.solve(covariance[np.ix_(known, known)], cross_covariance).T
    conditional_mean = mean[missing] + gain @ (row - mean)[known]
    conditional_covariance = covariance[np.ix_(missing, missing)] - gain @ cross_covariance
    return conditional_mean, conditional_covariance
