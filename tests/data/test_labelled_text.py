import gzip
import json
import pickle
import tracemalloc
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paramreg.data.labelled_text import LabelledText
from paramreg.errors import ConfigError, DataError

ROWS = [
    ("Café “menu” editor", ("use::editing", "día")),
    ("A library, in C; fast", ("role::library",)),
    ("No tags at all", ()),
    ("{braces} are text", ("b", "a", "c")),
]
OBJECTS = "".join(
    json.dumps({"id": 7, "text": text, "labels": labels}, ensure_ascii=False) + "\n"
    for text, labels in ROWS
)
TEXTS = "".join(f"{text}\n" for text, _ in ROWS)
LABELS = "".join(",".join(labels) + "\n" for _, labels in ROWS)

SAVED_AS = {
    "clean": str.encode,
    "gzip": lambda text: gzip.compress(text.encode()),
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "decomposed": lambda text: unicodedata.normalize("NFD", text).encode(),
    "no final newline": lambda text: text.removesuffix("\n").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "stray spaces": lambda text: text.replace("\n", " \t\n  ").encode(),
}


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.mark.parametrize("form", SAVED_AS)
def test_both_formats_give_the_same_rows_however_they_were_saved(write, form):
    save = SAVED_AS[form]
    write("mes données.labels", save(LABELS))
    for path in write("rows", save(OBJECTS)), write("mes données.txt", save(TEXTS)):
        data = LabelledText.from_file(path)
        assert list(data) == ROWS
        assert data.__getitems__([3, 0, 3]) == [ROWS[3], ROWS[0], ROWS[3]]
        assert pickle.loads(pickle.dumps(data))[-1] == ROWS[-1]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\ufeff"))), st.booleans())
def test_offsets_hold_for_any_text(tmp_path_factory, texts, escaped):
    path = tmp_path_factory.mktemp("any") / "rows.jsonl"
    lines = [json.dumps({"text": text, "labels": []}, ensure_ascii=escaped) for text in texts]
    path.write_text("\n".join(lines), encoding="utf-8")
    found = [example.text for example in LabelledText.from_file(path)]
    assert found == [unicodedata.normalize("NFC", text.strip()) for text in texts]


@pytest.mark.parametrize(
    ("line", "options", "labels"),
    [
        ('{" Text": "t", "LABELS ": [" a ", "a", "", "b"]}', {}, ("a", "b")),
        ('{"text": "t", "labels": [3, 4.0]}', {}, ("3", "4")),
        ('{"text": "t", "labels": "a"}', {}, ("a",)),
        ('{"text": "t", "labels": ["a\xa0b", "a  b"]}', {}, ("a b",)),
        ('{"text": "t", "labels": "a b, c"}', {"label_separator": ","}, ("a b", "c")),
        ('{"body": "t", "tags": ["a"]}', {"text_key": "body", "labels_key": "tags"}, ("a",)),
        ('{"text": "t", "labels": null}', {"labelled": False}, ()),
    ],
)
def test_forms_of_an_object(write, line, options, labels):
    assert list(LabelledText.from_file(write("a.jsonl", line), **options)) == [("t", labels)]


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ('{"text": "cut', "not valid JSON"),
        ("Exported on Monday", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ('[{"text": "t", "labels": []}]', "not a JSON object"),
        ('{"txt": "t", "labels": []}', "no key 'text'; the keys are 'txt', 'labels'.*text_key"),
        ('{"text": "t"}', "no key 'labels'"),
        ('{"text": "t", "text": "u", "labels": []}', "appears 2 times"),
        ('{"text": null, "labels": []}', "must be a string, got null"),
        ('{"text": "t", "labels": null}', r"or \[\] for none"),
        ('{"text": "t", "labels": [true]}', "list of strings"),
        ('{"text": "t", "labels": {}}', "list of strings"),
        ('{"text": "t", "labels": "a,b"}', "one label or several"),
        (r'{"text": "\ud83d", "labels": []}', "surrogate"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_line_is_named_when_the_file_is_opened(write, line, problem):
    path = write("a.jsonl.gz", gzip.compress(f"{OBJECTS}\n{line}\n{OBJECTS}".encode()))
    with pytest.raises(DataError, match=rf"a\.jsonl\.gz, line 6: .*{problem}"):
        LabelledText.from_file(path)


def test_a_title_does_not_turn_objects_into_plain_text(write):
    with pytest.raises(DataError, match="line 1: not valid JSON"):
        LabelledText.from_file(write("a.txt", f"My rows\n{OBJECTS}"), labelled=False)


@pytest.mark.parametrize("name", ["a.labels.txt", "A.Labels", "a.labels.gz"])
@pytest.mark.parametrize("separator", [", ", ";", "\t", "|"])
def test_the_label_file_and_its_separator_are_found(write, name, separator):
    write(name, f"web server{separator}c\nweb server\n\n\n")
    data = LabelledText.from_file(write("a.txt.gz", gzip.compress(b"one\ntwo")))
    assert list(data) == [("one", ("web server", "c")), ("two", ("web server",))]


def test_the_label_file_and_its_separator_can_be_given(write):
    options = {"label_file": write("Y", "1 2\n"), "label_separator": " "}
    assert LabelledText.from_file(write("X", "one\n"), **options)[0] == ("one", ("1", "2"))
    with pytest.raises(ConfigError, match="label_separator must not be empty"):
        LabelledText.from_file(write("X", "one\n"), label_separator="")


@pytest.mark.parametrize(
    ("texts", "labels", "problem"),
    [
        ("Title\none\ntwo\n", "a\nb\n", r"a\.txt, line 3: .*a\.labels has only 2 lines"),
        ("one\ntwo\n", "\na\nb\n", r"a\.labels, line 3: .*a\.txt has only 2 lines"),
        ("\none\ntwo\n", "a\nb\n\n", r"a\.txt, line 1: blank.*misaligned"),
        ("one\ntwo\n", "a\nb c\n", r"a\.labels, line 2: the space.*label_separator"),
        ("one\ntwo\n", "a,b\nb;c\n", r"a\.labels, line 2: has ';', and line 1 has ','"),
        ("one\ntwo\n", 'a\n"b,c"\n', r"a\.labels, line 2: .*quotes or brackets"),
    ],
)
def test_doubtful_label_files_are_refused(write, texts, labels, problem):
    write("a.labels", labels)
    with pytest.raises(DataError, match=problem):
        LabelledText.from_file(write("a.txt", texts))


def test_plain_text_needs_one_label_file_unless_it_is_unlabelled(write):
    path = write("a.txt", TEXTS)
    assert list(LabelledText.from_file(path, labelled=False)) == [(text, ()) for text, _ in ROWS]
    with pytest.raises(DataError, match=r"belong in a\.labels"):
        LabelledText.from_file(path)
    write("a.labels", LABELS)
    write("a.labels.txt", LABELS)
    with pytest.raises(DataError, match="several label files"):
        LabelledText.from_file(path)


def test_a_table_is_not_taken_for_plain_text(write):
    with pytest.raises(DataError, match="is a table"):
        LabelledText.from_file(write("a.csv", "id,text\n1,one\n"), labelled=False)


def test_a_file_that_changes_is_noticed(write):
    data = LabelledText.from_file(write("a.txt", TEXTS), labelled=False)
    write("a.txt", "More\n" + TEXTS)
    with pytest.raises(DataError, match="changed while it was in use"):
        data[1]


def test_split_parts_the_rows_the_same_way_each_time(write):
    path = write("a.txt", "".join(f"{n}\n" for n in range(50)))
    data = LabelledText.from_file(path, labelled=False)
    rest, held = data.split(0.2)
    assert [int(example.text) for example in held] == [4, 9, 15, 27, 30, 34, 38, 43, 46, 47]
    assert sorted([*rest, *held]) == sorted(data)
    assert data.split(0.01) == (data, None)


def test_memory_holds_eight_bytes_a_row_and_no_text(write):
    def held(rows):
        path = write(f"{rows}.txt", ("word " * 100 + "\n") * rows)
        tracemalloc.start()
        data = LabelledText.from_file(path, labelled=False)
        now, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert len(data) == rows
        return now, peak

    for small, large in zip(held(2_000), held(12_000), strict=True):
        assert large - small < 12 * 10_000
