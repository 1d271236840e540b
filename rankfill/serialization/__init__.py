"""`save` and `load`, and the names that their files store."""
