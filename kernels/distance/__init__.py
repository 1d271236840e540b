"""Trilateration, stress minimization and rigidity for distance matrices."""
