"""Numerical guards that several packages share. They apply to data scaled to magnitudes below 2."""

# Lower limits of a denominator that can be zero. Each is near the smallest normal number of its dtype, so it
# changes no ordinary quotient.
FLOAT64_MIN_DENOMINATOR = 1e-300
FLOAT32_MIN_DENOMINATOR = 1e-30

# A relative residual below this value is float64 rounding error: it is about 50 times the machine epsilon.
ROUNDING_RESIDUAL = 1e-14
