import functools
import gc
import os
import sys
from contextlib import ExitStack, closing
from importlib.util import find_spec
from pathlib import Path

import hypothesis
import pytest
import torch
import transformers

from kvbaton.common.sandbox.pool import Sandbox
from kvbaton.common.sandbox.process import ForkedWorkers
from tests.support.mesh import Mesh, Process, free_port, prompt_generator
from tests.support.tiny import write_adapter, write_model

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
os.environ["PATH"] += f":{sys.prefix}/tools/bin"  # from `make tools`
transformers.logging.disable_progress_bar()
torch.set_num_threads(1)  # its threads spin, and are slow beside the other jobs of `make test`
collect_ignore = []
if torch.cuda.is_available():
    os.environ["KVBATON_DEVICE"] = "cpu"  # only the meshes of tests/cuda ask for the GPU
else:
    os.environ["TRITON_INTERPRET"] = "1"
    collect_ignore.append("cuda")
if find_spec("torch_xla"):
    os.environ.update(PJRT_DEVICE="CPU", JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")
else:
    collect_ignore.append("xla")


def pytest_collection_finish():
    gc.freeze()  # so that no collection walks the objects of torch and transformers


@pytest.fixture(autouse=True, scope="session")
def _own_state_folder(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True)
def _own_prompts(request):
    """A test's prompts are the same, whichever tests ran before it."""
    prompt_generator.seed(request.node.nodeid)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(kind) is the folder of a random model."""

    @functools.cache
    def make(kind="llama3", **overrides):
        return write_model(tmp_path_factory.mktemp(kind), kind, **overrides)

    return make


@pytest.fixture
def adapter(tmp_path_factory):
    """adapter(model) is the folder of a random LoRA adapter for it."""
    return lambda model, **options: write_adapter(tmp_path_factory.mktemp("lora"), model, **options)


@pytest.fixture(scope="session")
def shared_mesh(tiny):
    flags = ["--remote-prefill", "always", "--max-batch-tokens", 64, "--kv-blocks", 512]
    flags += ["--liveness-timeout", 60]  # tests freeze a group to hold a request in one phase
    with Mesh(tiny(), *flags) as mesh:
        yield mesh


@pytest.fixture
def mesh(shared_mesh):
    """One prefill and one decode group, which every test must leave clean."""
    yield shared_mesh
    shared_mesh.assert_clean()


@pytest.fixture
def redis_url(tmp_path):
    port = free_port()
    flags = ["--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", tmp_path]
    with Process(*flags, command=["redis-server"]) as redis:
        redis.wait_for("Ready to accept")
        yield f"redis://127.0.0.1:{port}"


@pytest.fixture
async def open_sandbox(monkeypatch):
    """open_sandbox(build) is a real sandbox, which can run the functions of tests/support/sandboxed.py."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    with ExitStack() as stack:
        yield lambda build: stack.enter_context(closing(Sandbox(ForkedWorkers(build))))
