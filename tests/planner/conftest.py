import pytest

from tests.support.shapes import write_shape


@pytest.fixture(scope="session")
def shape(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    return lambda name: str(write_shape(folder, name))
