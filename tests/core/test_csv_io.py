import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from histotune.core.csv_io import encode_csv, parse_number, read_csv
from histotune.core.errors import InputError

CLEAN = "dataset,A,B\none,0.9981,0.5\ntwo,1,0.125\n"
FORMS = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": 'dataset,A,B\none,"0,9981","0,5"\ntwo,1,"0,125"\n',
    "percentages": "dataset;A;B\none;99,81 %;50%\ntwo;100%;12,5%\n",
    "title": "Results, May\n\n" + CLEAN,
    "padded title": "Results,,\n,,\n" + CLEAN,
    "title with as many commas": "Results, by us, May\n" + CLEAN.replace(",", ";").replace(".", ","),
    "Excel's hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "empty rows": CLEAN.replace("\n", "\n,,\n\n"),
    "empty margins": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
}


@pytest.mark.parametrize("form", FORMS)
def test_spreadsheet_dialects_parse_identically(form):
    table = read_csv(FORMS[form].encode(), "t.csv")
    assert table.header == ["dataset", "A", "B"]
    assert [row[0] for row in table.rows] == ["one", "two"]
    assert table.parse_numbers([1, 2]) == [[0.9981, 0.5], [1, 0.125]]


def test_rows_are_padded_and_have_line_numbers():
    table = read_csv(b'Title\npath,label,note\n\n001,NA,"two\nlines"\n002,x\n', "t.csv")
    assert table.rows == [["001", "NA", "two\nlines"], ["002", "x", ""]]
    assert table.line_numbers == [4, 6]


def test_is_header_distinguishes_header_from_title():
    table = read_csv(b"Tiles,May\npath,label\na,b\n", "t.csv", is_header=lambda cells: "path" in cells)
    assert (table.header, table.rows) == (["path", "label"], [["a", "b"]])
    assert read_csv(b"x;y\na;b\n", "t.csv", is_header=lambda cells: False).header == ["x", "y"]


def test_columns_are_found_by_the_first_name_that_fits():
    table = read_csv(b"Slide,Patient ID,x,X\n", "t.csv")
    assert table.find_column("patient_id", "slide") == 1
    assert table.find_column("group") is None
    with pytest.raises(InputError, match="more than one column named 'x'"):
        table.find_column("x")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("utf-16"), "not a CSV file in UTF-8"),
        (CLEAN.encode("utf-16-le"), "not a CSV file in UTF-8"),
        ("a,b\ntumör,1\n".encode("cp1252"), "not a CSV file in UTF-8"),
        (b"\n,,\n", "is empty"),
        (b'a,b\nx,1\n"y,2\nz,3\n', "line 3: a cell does not end"),
        (b"a,b\nx,1\ny,2\nz,0,5\n", "line 4 has 3 cells, but the header has 2"),
        (b"a,b\nx,1\ny,n/a\n", "line 3, column 'b' must be a number, but holds 'n/a'"),
        (b"a,b\nx,1\ny,\nz,1\n", "line 3, column 'b' must be a number, but is empty"),
        (b'a,b\nx,"1,234"\ny,2\n', "line 2, column 'b' holds '1,234', which may be"),
        (b"a;b\nx;0,5\ny;1.234\n", "line 3, column 'b' holds '1.234', which may be"),
        (b"a,b\nx,98%\ny,97\n", "line 3, column 'b' holds '97', but other cells are percentages"),
    ],
)
def test_malformed_or_ambiguous_table_raises(content, message):
    with pytest.raises(InputError, match=message):
        read_csv(content, "t.csv").parse_numbers([1])


def test_rows_wider_than_the_header_never_become_the_header():
    with pytest.raises(InputError, match="line 2 has 3 cells"):
        read_csv(b"path,label\na,b,c\nd,e,f\n", "t.csv", is_header=lambda cells: "path" in cells)


def test_semicolon_delimiter_implies_decimal_comma():
    assert read_csv(b"a;b\nx;99,810\n", "t.csv").parse_numbers([1]) == [[99.81]]


@pytest.mark.parametrize("text", ["nan", "inf", "1e999", "1_000", "1.2.3", "1,2.3", "%", ""])
def test_only_finite_numbers_are_numbers(text):
    assert parse_number(text) is None


def test_formulas_are_written_as_text_and_numbers_as_numbers():
    written = encode_csv(["=h", "b"], [["=1+1", -0.5], ["@x", None], ["-y", 3], [" +z", "it's"]])
    assert list(csv.reader(io.StringIO(written.decode()))) == [
        ["'=h", "b"],
        ["'=1+1", "-0.5"],
        ["'@x", ""],
        ["'-y", "3"],
        ["' +z", "it's"],
    ]


texts = st.text("=+-@'\",;\t\r\n aö<%", min_size=1, max_size=6).map(str.strip).filter(bool)


@given(st.lists(st.tuples(texts, texts, st.floats(allow_nan=False, allow_infinity=False)), max_size=6))
def test_encoding_round_trips(rows):
    table = read_csv(encode_csv(["a", "b", "c"], rows), "t.csv")
    assert [(a, b, index) for (a, b, _), (index,) in zip(table.rows, table.parse_numbers([2]), strict=True)] == rows


def test_lone_carriage_return_does_not_start_a_row():
    assert read_csv(encode_csv(["a", "b"], [["x\r=1", "y"]]), "t.csv").rows == [["x\r=1", "y"]]
