"""The entry point of ``python -m rankfill``."""

from rankfill.cli.parser import main

if __name__ == "__main__":
    main()
