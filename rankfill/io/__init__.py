"""File formats. This package calls no solver."""
