import pytest

from tests.support.mesh import Mesh


@pytest.fixture(scope="package")
def running_spare_mesh(tiny):
    flags = ["--prefill", 2, "--decode", 2, "--routers", 2, "--remote-prefill", "always"]
    with Mesh(tiny(), *flags, "--max-batch-tokens", 64, "--kv-blocks", 1024) as mesh:
        yield mesh


@pytest.fixture
def spare(running_spare_mesh):
    """A mesh with two of everything, which `serve` must restore after each test, with no block in use."""
    running_spare_mesh.wait_until_whole(4, 2)
    yield running_spare_mesh
    running_spare_mesh.wait_until_whole(4, 2)
    running_spare_mesh.assert_clean()
