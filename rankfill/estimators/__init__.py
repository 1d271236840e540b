"""scikit-learn adapters."""
