"""The iteration driver, its steps and results, and generic optimization methods."""
