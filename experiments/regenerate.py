"""Regenerate every figure and table, each script in a process of its own. Options are passed on to them."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from _script import build_parser

SCRIPTS = sorted(set(Path(__file__).parent.glob("[a-z]*.py")) - {Path(__file__)})


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--only", default="*", metavar="PATTERN", help="the scripts to run, such as 'tt_*'")
    arguments = parser.parse_args(argv)
    scripts = [path for path in SCRIPTS if path.match(f"{arguments.only}.py")]
    if not scripts:
        sys.exit(f"no script matches --only {arguments.only}")
    forwarded = [
        f"--{name}={vars(arguments)[name]}" for name in ("out", "jobs", "scheduler") if vars(arguments)[name]
    ]
    if arguments.quick:
        forwarded.append("--quick")
    failed = []
    for number, path in enumerate(scripts, 1):
        print(f"\n[{number}/{len(scripts)}] {path.stem}", flush=True)
        if subprocess.run([sys.executable, path, *forwarded]).returncode != 0:
            failed.append(path.stem)
    if failed:
        sys.exit(f"These scripts failed, see the errors above: {', '.join(failed)}")


if __name__ == "__main__":
    main()
