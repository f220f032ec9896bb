import gzip
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from paramreg.data import decoding
from paramreg.data.decoding import read_chunks, read_lines, read_text, seekable_utf8
from paramreg.errors import DataError

TEXT = "name,note\nZoë,„groß“\n\nRené,«\xa0café\xa0» 5 €\n"

SAVED_AS = {
    "utf-8": TEXT.encode(),
    "marked": TEXT.encode("utf-8-sig"),
    "joined": b"".join(line.encode("utf-8-sig") for line in TEXT.splitlines(keepends=True)),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "utf-16": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be marked": ("\ufeff" + TEXT).encode("utf-16-be"),
    "utf-16-le unmarked": TEXT.encode("utf-16-le"),
    "utf-16-be unmarked": TEXT.encode("utf-16-be"),
    "utf-32": TEXT.encode("utf-32"),
    "windows-1252": TEXT.encode("cp1252"),
}


@pytest.fixture
def save(tmp_path, monkeypatch):
    monkeypatch.setenv("PARAMREG_CACHE", str(tmp_path / "cache"))

    def write(content):
        path = tmp_path / "mes données.txt"
        path.write_bytes(content)
        return path

    return write


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize("chunk", [3, 4096])
def test_every_saved_form_gives_the_same_text(save, monkeypatch, form, pack, chunk):
    monkeypatch.setattr(decoding, "_CHUNK", chunk)
    path = save(pack(SAVED_AS[form]))
    assert read_text(path) == TEXT
    assert list(read_lines(path)) == TEXT.splitlines()
    assert seekable_utf8(path).read_bytes() == TEXT.encode()


def test_only_line_feeds_and_returns_end_a_line(save):
    assert list(read_lines(save("a\u2028b\x0cc\nlast".encode()))) == ["a\u2028b\x0cc", "last"]
    assert list(read_lines(save(b""))) == []


def test_the_encoding_is_judged_from_the_whole_file(save):
    text = "plain\n" * 100_000 + "café\n"
    assert read_text(save(text.encode("cp1252"))) == text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("é\nb\n".encode() + "é\n".encode("cp1252"), "line 3: not UTF-8, though other parts"),
        ("日本語\n日本".encode()[:-1], "line 2: not UTF-8, though other parts"),
        (("a\n" + "привет").encode("cp1251"), "line 2: not UTF-8, and the file does not look like"),
        ("a\n".encode("utf-8-sig") + b"\xe9\n", "line 2: not valid UTF-8"),
        ("a\nb".encode("utf-16")[:-1], "line 2: not valid UTF-16"),
        (b"PK\x03\x04\x14\x00\x00\x00\x08\x00", "not a text file"),
        (b"a\n" * 5000 + b"\0\0\0", "line 5001: holds a zero byte"),
        (gzip.compress(b"text\n" * 100)[:-10], "damaged or cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("read", [read_text, seekable_utf8])
def test_doubtful_bytes_are_refused_with_the_cause(save, tmp_path, content, message, read):
    with pytest.raises(DataError, match=f"mes données.txt.*{message}"):
        read(save(content))
    assert not list(tmp_path.glob("cache/*/*"))


def test_paths_that_are_not_files_are_explained(save, tmp_path):
    save(b"")
    os.mkfifo(tmp_path / "pipe")
    for name, message in [("mes donnees.txt", "Did you mean"), (".", "folder"), ("pipe", "pipe")]:
        with pytest.raises(DataError, match=message):
            read_text(tmp_path / name)


def test_limits_count_unpacked_text(save, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_LINE_LENGTH", 2**18)
    path = save(gzip.compress(b"short\n" + b"x" * (2**18 + 1)))
    with pytest.raises(DataError, match="line 2: longer than the limit"):
        list(read_lines(path))
    with pytest.raises(DataError, match="limit of 10,000 bytes"):
        read_text(path, max_bytes=10_000)
    assert sum(map(len, read_chunks(path))) == 2**18 + 7


def test_a_clean_file_is_not_copied(save, tmp_path):
    path = save(TEXT.encode())
    assert seekable_utf8(path) == path
    assert not (tmp_path / "cache").exists()


def test_a_copy_is_made_once_and_follows_the_content(save):
    first = seekable_utf8(save(b"one\r\n"))
    inode = first.stat().st_ino
    assert seekable_utf8(save(b"two\r\n")).read_text() == "two\n"
    assert seekable_utf8(save(b"one\r\n")).stat().st_ino == inode


def test_writers_that_race_all_get_the_whole_text(save, tmp_path):
    path = save(gzip.compress(TEXT.encode() * 20_000))
    with ThreadPoolExecutor(4) as pool:
        copies = set(pool.map(lambda _: seekable_utf8(path).read_bytes(), range(4)))
    assert copies == {TEXT.encode() * 20_000}
    assert len(list(tmp_path.glob("cache/*/*"))) == 1


def test_an_unusable_cache_names_the_remedy(save, tmp_path):
    (tmp_path / "cache").write_text("in the way")
    with pytest.raises(DataError, match="Set PARAMREG_CACHE"):
        seekable_utf8(save(b"one\r\n"))


@pytest.mark.parametrize(
    ("word", "encoding"),
    [
        *[(word, "gbk") for word in ("北京", "上海", "男", "是")],
        *[(word, "cp1251") for word in ("Да", "Нет", "Москва")],
        ("Да", "koi8_r"),
        ("서울", "euc_kr"),
        ("はい", "shift_jis"),
        ("大阪", "shift_jis"),
        ("λάθος", "cp1253"),
        ("שלום", "cp1255"),
    ],
)
def test_other_code_pages_are_refused_however_rare_their_words(save, word, encoding):
    for rows in (f"{word},1\n", f"{word},1\n" * 30, f"{word},1\n" + "Oslo,0\n" * 500):
        with pytest.raises(DataError, match=r"line 2: not UTF-8.*Save the file as UTF-8"):
            read_text(save(f"city,y\n{rows}".encode(encoding)))


@pytest.mark.parametrize(
    "cells",
    [
        "élève,été",
        "à,é",
        "£5,20°",
        "ação,maçã",
        "¿Qué?,¡Sí!",
        "sää,ÉTÉ",
        "“à”,5\xa0€",
        "þú ert Þórður frá Ísafirði,Reykjavík",
    ],
)
def test_short_western_text_is_read_as_windows_1252(save, cells):
    assert read_text(save(f"a,b\n{cells}\n".encode("cp1252"))) == f"a,b\n{cells}\n"
