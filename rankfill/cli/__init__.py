"""The command line."""

from rankfill.cli.parser import main

__all__ = ["main"]
