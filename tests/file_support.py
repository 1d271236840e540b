"""A small table and helper functions for the tests of the command line and the file formats."""

from pathlib import Path

from rankfill.cli import main

# The numeric columns a, b and c are 1, 500.5 and -2 times these values, so the table has rank 1.
BASE_VALUES = [3, 1, 4, 1.5, 9, 2.5, 6, 5, 3.5, 8, 9.5, 7]
HEADER = ["id", "site", "a", "b", "c"]
ROWS = [
    [f"{index + 5:03}", f"site {index % 3}", f"{value:g}", f"{500.5 * value:g}", f"{-2 * value:g}"]
    for index, value in enumerate(BASE_VALUES)
]
COMPLETE_CSV = "".join(",".join(row) + "\n" for row in [HEADER, *ROWS])
# The missing values are 6 in column a, 2002 in column b and -19 in column c.
INCOMPLETE_CSV = (
    COMPLETE_CSV.replace("0,6,3003", "0,,3003").replace("4,2002,", "4,,").replace(",-19\n", ",\n")
)


def encode_content(content):
    return content.encode() if isinstance(content, str) else content


def fill_path(input_name, *options, output_name=None):
    """Run ``rankfill fill`` and return the output path, which by default has the suffix of the input."""
    if output_name is None:
        output_name = "out" + Path(input_name).suffix
    main(["fill", input_name, "-o", output_name, *options])
    return Path(output_name)


def fill_content(content, *options, input_name="in.csv", output_name=None):
    """Write the text or bytes `content` to `input_name`, and call `fill_path`."""
    Path(input_name).write_bytes(encode_content(content))
    return fill_path(input_name, *options, output_name=output_name)


def read_directory():
    """Map the name of each file in the working directory to its bytes."""
    return {path.name: path.read_bytes() for path in Path().iterdir()}
