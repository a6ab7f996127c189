import pytest
from hypothesis import settings

from vlops.orchestration.init import init_project

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture
def project(tmp_path):
    return init_project(tmp_path / "shop")
