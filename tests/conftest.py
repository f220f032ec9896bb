from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    """Look up reference vectors and data kept beside the checkout, or skip without them."""

    def find(relative):
        path = SHARED / relative
        if not path.exists():
            pytest.skip(f"../shared/{relative} is not beside this checkout")
        return path

    return find


@pytest.fixture(scope="session", autouse=True)
def _private_data_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PARAMREG_CACHE", str(tmp_path_factory.mktemp("data_cache")))
        yield
