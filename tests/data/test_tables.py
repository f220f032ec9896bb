import csv
import gzip
import io

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paramreg.data import tables
from paramreg.data.cells import DecimalMarks, category, read_numbers
from paramreg.data.tables import read_pieces, read_table
from paramreg.errors import DataError

CLEAN = 'home_town,hours,note\nGenève,1234.5,a\n"Paris, TX",,b\nOslo,-2,c\n'
TOWNS, HOURS = ["genève", "paris, tx", "oslo"], [1234.5, np.nan, -2]

SAVED_AS = {
    "clean": CLEAN,
    "tabs": "home_town\thours\tnote\nGenève\t1234.5\ta\nParis, TX\t\tb\nOslo\t-2\tc",
    "european": "sep=;\nhome_town;hours;note\nGenève;1.234,5;a\nParis, TX;n/a;b\nOslo;-2,0;c\n",
    "spaced thousands": 'home_town,hours\nGenève,"1\xa0234,5"\n"Paris, TX",?\nOslo,\u22122\n',
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "exponent": CLEAN.replace("1234.5", "1.2345E+03"),
    "title": f'Hours, by town\n"unclosed; quote\n\n,,\n{CLEAN}',
    "title that is a column's name": f"hours\n{CLEAN}",
    "empty rows": CLEAN.replace("\n", "\n\n  \n,,\n"),
    "header typed freely": CLEAN.replace("home_town,hours", " Home Town ,HOURS"),
    "header cell on two lines": CLEAN.replace("note", '"long\nnote"'),
    "spaces": 'home_town, hours\n Genève , 1234.5\n "Paris,\xa0TX", \nOSLO., -2\n',
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "trailing delimiters below the header": CLEAN.replace("\n", ",\n").replace("note,", "note"),
    "header repeated": CLEAN.replace("Oslo", "home_town,hours,note\nOslo"),
    "decomposed accents": CLEAN.replace("è", "e\u0300"),
    "totals": f"{CLEAN},,\nGrand Total,1232.5,\n",
    "other order": 'id,hours,home_town\n1,1234.5,Genève\n2,NaN,"Paris, TX"\n3,-2,Oslo\n',
}


@pytest.fixture
def save(tmp_path):
    def write(text):
        path = tmp_path / "table.csv"
        path.write_text(text, encoding="utf-8")
        return path

    return write


def towns_and_hours(path):
    table = read_table(path, ["home_town", "hours"])
    towns = table.columns["home_town"]
    hours = read_numbers(table, ["hours"])["hours"]
    return [category(towns.cells[code]) for code in towns.codes], hours


@pytest.mark.parametrize("form", SAVED_AS)
def test_every_saved_form_gives_the_clean_values(save, form):
    towns, hours = towns_and_hours(save(SAVED_AS[form]))
    assert towns == TOWNS
    np.testing.assert_array_equal(hours, HOURS)


def test_gzipped_unicode_text_from_excel(tmp_path):
    path = tmp_path / "table.txt.gz"
    path.write_bytes(gzip.compress(SAVED_AS["tabs"].replace("\n", "\r\n").encode("utf-16")))
    assert towns_and_hours(path)[0] == TOWNS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("home_town,hours\n\n", "no rows below it"),
        ("Oslo,2\nBern,3\n", "has no header.*Line 1 has 'Oslo', '2'"),
        ("home_town,huors\nOslo,2\n", "line 1: no column 'hours'. Did you mean 'huors'"),
        ("home_town,Hours,HOURS\nOslo,1,2\n", "columns 2 and 3 could both be 'hours'"),
        (CLEAN + "Bern,1,5,d\n", "line 5: expected 3 cells, got 4"),
        (CLEAN + "Bern,1,5,\n", "line 5: expected 3 cells, got 4"),
        ("home_town,hours\nBern,1,5\n", "line 2: expected 2 cells, got 3"),
        ("home_town,hours\n1,Bern,\n2,Oslo,5\n", "line 3: expected 2 cells, got 3.*a name"),
        ('home_town,hours\nBern,1\n",2\nOslo,3\n",4\n', "lines 3 to 5 look like 3 rows.*ditto"),
        ('hours\thome_town\n1\t"Big\n2\tOslo\n3\tPipe 5"\n', "lines 2 to 4 look like 3 rows"),
        (CLEAN + "Bern,1\n", "line 5: expected 3 cells, got 2"),
        (CLEAN + '"Bern,1,d\nRome,2,e\n', "line 5: a quote is unclosed"),
        (CLEAN + '"Bern,1,d\n"Rome",2,e\n', "line 5: a quote is unclosed"),
        (CLEAN + '"Two\nlines",1,d\nBern,about 3,e\n', "line 7, column 'hours': 'about 3' is not"),
        (CLEAN + 'Bern,"1,5",d\n', "line 5.*'1,5' does not fit this column's decimal point"),
        *[
            (f"{CLEAN}Bern,{cell},d\n", "line 5.*not a finite number")
            for cell in ["inf", "1e999", "#DIV/0!", "1_000", "10²", "12 34", "1.2.3", ".", "5%"]
        ],
    ],
)
def test_faults_are_reported_with_their_place(save, text, message):
    with pytest.raises(DataError, match=f"table.csv.*{message}"):
        towns_and_hours(save(text))


@pytest.mark.parametrize(
    ("text", "decimal", "expected"),
    [
        ("a,b\n1.234,7", None, 1.234),
        ("a\tb\n1.234\t7", None, 1.234),
        ("a;b\n1.234;7", None, None),
        ("a;b\n1,234;7", None, None),
        ('a,b\n"1,234",7', None, None),
        ("a;b\n1.234;7", "point", 1.234),
        ("a;b\n1.234;7", "comma", 1234),
        ("a;b\n1.234;0,5", None, 1234),
        ("a;b\n1,234;0,5", None, 1.234),
        ("a;b\n1,234;0.5", None, 1234),
        ("a;b\n1,234;7\n0,125;8", None, 1.234),
        ("a;b\n1,234;7\n1,000,000;8", None, 1234),
    ],
)
def test_the_decimal_mark_is_proven_or_asked_for(save, text, decimal, expected):
    table = read_table(save(text), ["a", "b"])
    if expected is None:
        with pytest.raises(DataError, match=r"line 2, column 'a'.*could be.*task\.decimal"):
            read_numbers(table, ["a", "b"], decimal)
    else:
        assert read_numbers(table, ["a", "b"], decimal)["a"][0] == expected


def test_a_row_of_units_is_not_taken_for_missing_values(save):
    with pytest.raises(DataError, match="line 2: the first row has no value"):
        read_table(save("a,b,c,d\n-,,-,kg\n1,2,3,4"), ["a", "b", "c"])


@pytest.mark.parametrize(
    ("text", "names", "message"),
    [
        ('a,b\n"x,1\ny",2\n', "ab", "lines 2 to 3 look like 2 rows"),
        ("a,b\nx,1\ny,2\nTotal,4\n", "ab", "line 4 starts with 'Total', and is read as data"),
        ("a,b\nx,1\ny,2\nSubtotal,3\nz,4\n", "ab", "line 4 starts with 'Subtotal'"),
        ("a,A,b\n1,2,3\n", "ab", "columns 'a' and 'A', and only 'a' is read"),
        ("A,b\n1,2\n", "aA", "'a' and 'A' are both read from the column 'A'"),
        ("a,b\n1,x,\n2,x,\n", "ab", "'1' is read as 'a'. If the first cell is a row label"),
        ("a,b\n1,2\n,\n3,4\n", "ab", "line 3 is empty.*--keep"),
        ("a\n1\n\n3\n", "a", "line 3 is empty"),
    ],
)
def test_a_doubt_is_named(save, text, names, message):
    with pytest.warns(UserWarning, match=message):
        list(read_pieces(save(text), list(names), warn_of_gaps=True))


@pytest.mark.filterwarnings("error")
def test_a_file_that_leaves_no_doubt_brings_no_warning(save):
    path = save('a,A\n\n"two\nlines",1\ntotal recall,2\n\n\n')
    (table,) = read_pieces(path, ["a", "A"], warn_of_gaps=True)
    assert [column.cells for column in table.columns.values()] == [
        ["two\nlines", "total recall"],
        ["1", "2"],
    ]


def test_the_last_piece_of_a_file_can_decide_its_decimal_mark(save, monkeypatch):
    monkeypatch.setattr(tables, "_CELLS_IN_A_PIECE", 1)
    marks = DecimalMarks(["a"])
    pieces = list(read_pieces(save("a;b\n" + "1.234;7\n" * 600 + "0,5;7"), ["a"]))
    readings = [marks.read(piece)["a"] for piece in pieces]
    assert np.concatenate([piece.lines for piece in pieces]).tolist() == list(range(2, 603))
    assert [piece[marks.settle()["a"]].tolist() for piece in readings] == [
        [1234],
        [1234],
        [1234, 0.5],
    ]


@pytest.fixture
def parquet(tmp_path):
    def write(**columns):
        table = pyarrow.table(columns)
        pyarrow.parquet.write_table(table, tmp_path / "table.data", row_group_size=2)
        return tmp_path / "table.data"

    return write


@pytest.mark.parametrize(
    "hours",
    [
        pyarrow.array(HOURS, pyarrow.float32()),
        pyarrow.array([1234.5, None, -2]),
        pyarrow.array([1234.5, None, -2]).cast(pyarrow.decimal128(9, 2)),
        pyarrow.array(["1,234.5", "n/a", "-2"]),
    ],
)
def test_parquet_gives_the_clean_values(parquet, hours):
    names = pyarrow.array(["Genève", " Paris, TX", "Oslo"]).dictionary_encode()
    towns, found = towns_and_hours(parquet(**{"Home Town": names}, hours=hours, x=[{"a": 1}] * 3))
    assert towns == TOWNS
    np.testing.assert_array_equal(found, HOURS)


MOMENTS = ["2024-03-01 10:20:30", "2024-03-01 10:20:30.250", "2024-03-02"]


@pytest.mark.parametrize(
    ("values", "kind", "texts"),
    [
        ([10000000001.0, 1e-7, 1e22], pyarrow.float64(), ["10000000001.0", "1e-07", "1e+22"]),
        *((MOMENTS, pyarrow.timestamp(unit), MOMENTS) for unit in ("ms", "us", "ns")),
        (["2024-03-01T10:20:30Z"], pyarrow.timestamp("ns", "UTC"), ["2024-03-01 10:20:30+00:00"]),
        (["2024-03-01T10:20:30"], pyarrow.timestamp("ms"), ["2024-03-01T10:20:30.000"]),
    ],
)
def test_parquet_gives_the_categories_of_the_same_table_as_text(parquet, values, kind, texts):
    column = read_table(parquet(a=pyarrow.array(values).cast(kind)), ["a"]).columns["a"]
    found = [category(column.cells[code]) for code in column.codes]
    assert found == list(map(category, texts))
    assert len(set(found)) == len(texts)


def test_a_null_in_a_parquet_list_leaves_the_other_items(parquet):
    words = [["good", None, "x"], None, [None], ["y"], []]
    ids = [[10000000001.0, np.nan], [], [2.5], None, [None, 3.0]]
    path = parquet(words=words, ids=ids)
    for table in (read_table(path, ["words", "ids"]), *read_pieces(path, ["words", "ids"])):
        words, ids = (
            [c.cells[code].split("\x1f") for code in c.codes] for c in table.columns.values()
        )
        assert words == [["good", "x"], [""], [""], ["y"], [""]]
        assert [category(items[0]) for items in ids] == ["10000000001", "", "2.5", "", "3"]


def test_parquet_cells_are_spelt_as_in_text(parquet):
    columns = {"a": [3.0, np.nan], "b": [True, None], "c": [[1, 2], []], "d": [None, None]}
    table = read_table(parquet(**columns), list(columns))
    cells = [[column.cells[code] for code in column.codes] for column in table.columns.values()]
    assert cells == [["3", ""], ["true", ""], ["1\x1f2", ""], ["", ""]]
    np.testing.assert_array_equal(read_numbers(table, ["b"])["b"], [1, np.nan])


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"huors": [1, 2]}, "no column 'hours'. Did you mean 'huors'"),
        ({"hours": [1, np.inf]}, "row 2, column 'hours': 'inf' is not a finite number"),
        ({"hours": [{"a": 1}] * 2}, "column 'hours': expected numbers, text or lists"),
    ],
)
def test_faults_in_parquet_are_reported(parquet, columns, message):
    path = parquet(home_town=["a", "b"], **columns)
    with pytest.raises(DataError, match=message):
        towns_and_hours(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(DataError, match="damaged or cut short"):
        towns_and_hours(path)


def test_categories_share_a_spelling():
    assert category("13.0") == category(" 13") != category("13.5")
    assert len({category(cell) for cell in ["22", "2²", "2₂", "1½", "11\u20442"]}) == 5
    assert category("m²") == category("M2")
    assert category("?") == category("") != category("NA")
    assert category("aB", match_case=True) != category("Ab", match_case=True)


@pytest.mark.filterwarnings("ignore:.*look like")
@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    rows=st.lists(
        st.tuples(st.text('ab,;\t|"\n é'), st.floats(allow_nan=False, allow_infinity=False)),
        min_size=1,
    ),
    delimiter=st.sampled_from(",\t;|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_the_csv_module_writes_comes_back(tmp_path_factory, rows, delimiter, quoting):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows([("word", "number"), *rows])
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(text.getvalue().encode())
    table = read_table(path, ["word", "number"])
    words = table.columns["word"]
    assert [words.cells[code] for code in words.codes] == [word.strip() for word, _ in rows]
    assert list(read_numbers(table, ["number"], "point")["number"]) == [value for _, value in rows]
