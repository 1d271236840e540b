"""The families of candidates that `complete` evaluates."""
