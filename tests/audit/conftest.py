import pytest
from audit.histories import copy_of, new_shop, original


@pytest.fixture(scope="session")
def shop_once(tmp_path_factory):
    return new_shop(tmp_path_factory.mktemp("audited") / "shop")


@pytest.fixture
def shop(shop_once, tmp_path):
    return copy_of(shop_once, tmp_path)


@pytest.fixture
def photo(tmp_path):
    (tmp_path / "photo.png").write_bytes(original(0))
    return tmp_path / "photo.png"
