"""Row-wise least squares, ALS sweeps, and Gauss-Newton and Wiberg steps."""
