import importlib
import pickle
import pkgutil
import sys

import pytest

from paramreg._compat.importer import MovedNameFinder
from paramreg._compat.moved import MOVED


@pytest.mark.parametrize(("old", "new"), MOVED.items())
def test_every_old_path_gives_what_the_new_one_does(old, new):
    if ":" in old:
        assert pkgutil.resolve_name(old) is pkgutil.resolve_name(new)
    else:
        before, now = importlib.import_module(old), importlib.import_module(new)
        names = [name for name in vars(now) if not name.startswith("__")]
        assert all(hasattr(before, name) for name in names)


def test_a_line_in_the_table_is_enough_for_import_and_pickle(tmp_path, monkeypatch):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop" / "__init__.py").touch()
    (tmp_path / "shop" / "new.py").write_text("class Cart: ...\nclass Till: ...")
    (tmp_path / "shop" / "kept.py").write_text("def __getattr__(name): raise AttributeError('own')")
    moved = {"shop.gone": "shop.new", "shop.gone:Basket": "shop.new:Cart"}
    moved["shop.kept:Register"] = "shop.new:Till"
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", [MovedNameFinder(moved), *sys.meta_path])
    from shop import kept, new
    from shop.gone import Basket, Till

    assert (Basket, Till) == (new.Cart, new.Till)
    assert pickle.loads(b"cshop.kept\nRegister\n.") is new.Till
    with pytest.raises(AttributeError, match="own"):
        _ = kept.other
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("shop.other")
