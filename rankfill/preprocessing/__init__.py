"""DataFrame columns, the time axis, angles, scaling and bounds."""
