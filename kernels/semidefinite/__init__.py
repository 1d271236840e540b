"""Chordal graphs, regressions on cliques, and infeasibility certificates."""
