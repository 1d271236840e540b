"""`complete`: holdout sampling, candidate search, the weighted ensemble and its report."""
