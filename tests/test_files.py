import pytest

from paramreg.files import cache_folder, replacing


def test_environment_variables_move_the_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("PARAMREG_CACHE", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_folder() == tmp_path / "paramreg"
    monkeypatch.setenv("PARAMREG_CACHE", str(tmp_path / "data"))
    assert cache_folder() == tmp_path / "data"


def test_two_writers_do_not_meet_and_a_failure_changes_nothing(tmp_path):
    path = tmp_path / "new" / "file"
    with replacing(path) as first, replacing(path) as second:
        first.write_text("last to finish")
        second.write_text("first to finish")
    with pytest.raises(KeyError), replacing(path) as partial:
        partial.write_text("half")
        raise KeyError
    assert list(path.parent.iterdir()) == [path] and path.read_text() == "last to finish"


def test_the_only_writer_clears_what_a_killed_one_left_and_replaces_folders(tmp_path):
    for name in ("folder", ".folder.partial"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "old").touch()
    with replacing(tmp_path / "folder", only_writer=True) as partial:
        partial.mkdir()
        (partial / "new").touch()
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["folder", "new"]


def test_a_file_never_replaces_a_folder(tmp_path):
    (tmp_path / "folder").mkdir()
    with pytest.raises(OSError), replacing(tmp_path / "folder") as partial:
        partial.touch()
    assert (tmp_path / "folder").is_dir()
