import os
import time

from paramreg.data import cache
from paramreg.data.corpus import Corpus


def test_idle_copies_and_the_oldest_beyond_the_limit_are_evicted(tmp_path, monkeypatch):
    def add(name, idle_days=0):
        path = cache.cached_text(name, lambda: ["ten bytes!"])
        os.utime(path, (time.time() - idle_days * 86400,) * 2)

    def left():
        return {path.stem for path in tmp_path.glob("*/*")}

    monkeypatch.setenv("PARAMREG_CACHE", str(tmp_path))
    for name, days in {"today": 0, "yesterday": 1, "week": 7, "weeks": 20, "reused": 40}.items():
        add(name, days)
    cache.cached_text("reused", list)
    add("forgotten", 40)
    add("new")
    assert left() == {"today", "yesterday", "week", "weeks", "reused", "new"}
    monkeypatch.setattr(cache, "_MAX_BYTES", 50)
    cache.evict()
    assert left() == {"today", "yesterday", "week", "reused", "new"}
    monkeypatch.setattr(cache, "_MAX_BYTES", 0)
    cache.evict()
    assert left() == {"today", "yesterday", "reused", "new"}


def test_several_files_are_one_corpus(tmp_path):
    (tmp_path / "a").write_text("één\n", encoding="utf-16")
    (tmp_path / "b").write_text("two\n")
    assert Corpus.from_files([tmp_path / "a", tmp_path / "b"])[:] == "één\ntwo\n"
    assert Corpus.from_files([tmp_path / "b", tmp_path / "a"])[:] == "two\néén\n"
