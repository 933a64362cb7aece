import pytest
from other_machines import write_junk


@pytest.fixture(scope="session")
def junk(tmp_path_factory):
    path = write_junk(tmp_path_factory.mktemp("ram") / "junk")
    yield path
    path.unlink()
