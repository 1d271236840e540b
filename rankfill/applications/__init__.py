"""Structure from motion and recommendation."""
