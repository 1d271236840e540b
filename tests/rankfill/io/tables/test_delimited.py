"""A filled text file differs from its input only in the missing fields."""

import re

import pytest

from tests.file_support import COMPLETE_CSV, INCOMPLETE_CSV, encode_content, fill_content


def convert_to_decimal_comma(text):
    return text.replace(",", ";").replace(".", ",")


DIALECTS = {
    "plain": str,
    "semicolons": convert_to_decimal_comma,
    "tabs": lambda text: text.replace(",", "\t"),
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n").rstrip(),
    "cp1252": lambda text: text.replace("site", "Zürich").encode("cp1252"),
    "utf16": lambda text: text.replace(",", "\t").encode("utf-16"),
    "quotes": lambda text: re.sub(r"site (\d)", r'"a, ""\1""\n=b"', text).replace("005", '"005"'),
    "declared delimiter": lambda text: "sep=;\n" + convert_to_decimal_comma(text),
    "title and total": lambda text: f"Readings,,,,\nYear,2024\n\n{text}Total,,60,,\n\nSource: the lab\n",
    "units": lambda text: text.replace("c\n", "c\n,,m,kg,s\n", 1),
    "no header": lambda text: text.split("\n", 1)[1],
    "years": lambda text: text.replace("a,b,c", "2001,2002,2003"),
    "separator rows": lambda text: text.replace("009", ",,,,\n\n009"),
    "formatted numbers": lambda text: text.replace("1501.5", '"1,501.50"').replace(",-2\n", ", −2e0 \n"),
}


@pytest.mark.parametrize("convert", DIALECTS.values(), ids=DIALECTS)
def test_only_missing_fields_change(convert):
    output_path = fill_content(convert(INCOMPLETE_CSV))
    assert output_path.read_bytes() == encode_content(convert(COMPLETE_CSV))
