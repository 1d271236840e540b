"""Arguments and error handling of ``rankfill fill``."""

from pathlib import Path

import pytest

from rankfill.cli import fill
from tests.file_support import INCOMPLETE_CSV, fill_content, fill_path, read_directory

ERROR_CASES = {
    "text": (INCOMPLETE_CSV.replace("4504.5", "oops"), [], "line 6, column 'b', got 'oops'"),
    "infinity": (INCOMPLETE_CSV.replace("1501.5", "inf"), [], "line 2, column 'b', got 'inf'"),
    "extra field": (INCOMPLETE_CSV.replace("4504.5", "4,504.5"), [], "line 6 has more cells"),
    "unclosed quote": (INCOMPLETE_CSV.replace("site 1", '"site 1', 1), [], "unclosed quote at line 3"),
    "ambiguous decimal mark": ("a\tb\n1,234\t1\n950\t\n2,100\t3\n", [], "'1,234' at line 2.*--decimal"),
    "empty file": ("", [], "empty"),
    "unknown column": (INCOMPLETE_CSV, ["--keep", "z"], "no column 'z'"),
    "text as time": (INCOMPLETE_CSV, ["--time", "site"], "--time column 'site' must contain"),
    "invalid bound": (INCOMPLETE_CSV, ["--bounds", "low", "1"], "bound must be a number"),
    "bounds of text": (INCOMPLETE_CSV, ["--bounds-of", "site", "0", "1"], "numeric column.*'site'"),
    "output is input": (INCOMPLETE_CSV, ["-o", "in.csv"], "is an input"),
    "flags is output": (INCOMPLETE_CSV, ["--flags", "out.csv"], "different files"),
    "array output": (INCOMPLETE_CSV, ["-o", "out.npy"], "must end in"),
}


@pytest.mark.parametrize(("content", "options", "message"), ERROR_CASES.values(), ids=ERROR_CASES)
def test_error_is_one_line_and_changes_no_file(content, options, message):
    Path("out.csv").write_text("previous")
    with pytest.raises(SystemExit, match=f"^rankfill: [^\n]*{message}[^\n]*$"):
        fill_content(content, *options)
    assert read_directory() == {"in.csv": content.encode(), "out.csv": b"previous"}


@pytest.mark.parametrize("name", ["in.xlsx", "in.parquet", "in.npy", "in.mat", "in.mtx"])
def test_error_names_corrupt_file(name):
    with pytest.raises(SystemExit, match=f"^rankfill: {name}"):
        fill_content(b"PK not what it says" * 20, input_name=name)


def test_negative_jobs_is_forwarded(monkeypatch):
    requests = []

    def record_request(request):
        requests.append(request)
        return ""

    monkeypatch.setattr(fill, "fill_file", record_request)
    fill_path("in.csv", "--jobs", "-2")
    assert requests[0].search_options["jobs"] == -2


@pytest.mark.filterwarnings("always::rankfill.OutlierWarning")
def test_sentinels_are_reported_and_unchanged(capsys):
    rows = [f"{x},{3 * x}" for x in range(1, 31)]
    rows[4:7] = ["5,-9999", "6,", "7,-9999"]
    fill_content("\n".join(["x,y", *rows]), output_name="out.csv")
    output = capsys.readouterr()
    assert "Excluded 2 outliers" in output.out
    assert "-9999 (2 entries)" in output.err
    filled = [float(line.split(",")[1]) for line in Path("out.csv").read_text().splitlines()[5:8]]
    assert filled == pytest.approx([-9999, 18, -9999], abs=0.1)
