"""`rankfill export`: one algorithm as a standalone file."""
