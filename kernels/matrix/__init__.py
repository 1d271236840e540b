"""The low-rank matrix model, partial SVDs, manifold steps and rank estimation."""
