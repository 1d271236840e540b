"""Image planes, patch groups and biharmonic interpolation."""
