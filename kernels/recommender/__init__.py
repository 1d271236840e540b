"""Rating models, their row updates, and top-k search."""
