"""Installs of the working tree into an empty environment, run from a folder with packages named like ours."""

import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.mesh import EXACT, Mesh, fresh_prompt
from tests.support.tiny import BOS, END_OF_TURN, assert_parity

pytestmark = pytest.mark.timeout(900)
ROOT = Path(__file__).parents[2]
# The other tests run the optimized kernels. These only need them built, and -O0 is three times as fast.
QUICK_COMPILER = 'exec cc "$@" -O0'
OLD_COMPILER = f'case "$*" in *-mavx*|*USE_NEON*) exit 1 ;; *) {QUICK_COMPILER} ;; esac'


def sh(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    copy = tmp_path_factory.mktemp("repository")
    for name in sh("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split(
        "\0"
    ):
        if name and (ROOT / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name, follow_symlinks=False)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Copy"]):
        sh("git", *command, cwd=copy)
    return copy


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    """It borrows torch, with its CUDA libraries if it has any. pip resolves all else from our metadata."""
    sh(sys.executable, "-m", "venv", "--without-pip", folder := tmp_path_factory.mktemp("venv"))
    (packages,) = folder.glob("lib/*/site-packages")
    for package in metadata.distributions():
        if re.fullmatch("torch|nvidia-.*|cuda-.*", package.name):
            for top in {path.parts[0] for path in package.files} - {"..", "__pycache__"}:
                if not (packages / top).exists():
                    (packages / top).symlink_to(package.locate_file(top))
    return folder


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o700)
    return path


def install(venv, requirement, compiler="cc"):
    pip = ["env", f"CC={compiler}", sys.executable, "-m", "pip", "--python", venv / "bin/python"]
    sh(*pip, "uninstall", "--yes", "kvbaton")
    sh(*pip, "install", "--no-compile", requirement)


def serve_across_a_hand_off(venv, model, folder):
    for name in ("common", "router", "engine", "kvbaton"):
        (folder / name).mkdir(parents=True)
        (folder / name / "__init__.py").write_text("raise RuntimeError('the wrong package')")
    with Mesh(model, command=[venv / "bin/kvbaton"], cwd=folder) as mesh:
        prompt = fresh_prompt(40)
        assert_parity(model, prompt, mesh.client.generate(prompt, max_tokens=5, **EXACT).choices[0])
        assert mesh.received()
        # These reach the libraries whose newest versions may be held back in the tests' own environment.
        chat = [{"role": "user", "content": "é<eot>"}]
        assert mesh.client.tokenize(chat) == [BOS, *"user: é<eot>".encode(), END_OF_TURN, *b"assistant:"]
        _, reply = mesh.post("chat/completions", {"messages": chat, "guided_choice": ["Grüße"]})
        assert reply["choices"][0]["message"]["content"] == "Grüße"
        return mesh.group("decode")["kernels"], mesh.output


def test_every_dependency_has_a_lowest_version_and_a_cap():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [
        listed for name, listed in project["optional-dependencies"].items() if name not in ("test", "dev")
    ]
    for requirement in (
        Requirement(text) for listed in (project["dependencies"], *extras) for text in listed
    ):
        operators = {specifier.operator for specifier in requirement.specifier}
        assert requirement.name == "kvbaton" or operators in ({">=", "<"}, {"=="}), requirement


@pytest.mark.slow
def test_a_wheel_built_from_the_sdist(tiny, repository, venv, tmp_path):
    compiler = script(tmp_path / "quick-cc", QUICK_COMPILER)
    sh("env", f"CC={compiler}", sys.executable, "-m", "build", "--outdir", tmp_path, repository)
    (wheel,) = tmp_path.glob("*.whl")
    assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(wheel).namelist()} == {"kvbaton"}
    assert "kvbaton/bench/texts/held-out.toml" in zipfile.ZipFile(wheel).namelist()
    install(venv, wheel)
    kernels, _ = serve_across_a_hand_off(venv, tiny(), tmp_path / "app")
    assert kernels.startswith("native")
    assert "libtorch" not in sh("ldd", *venv.glob("lib/*/site-packages/kvbaton/**/_portable*.so"))


@pytest.mark.slow
def test_a_git_url_with_a_compiler_that_builds_only_the_portable_kernels(tiny, repository, venv, tmp_path):
    install(venv, f"git+file://{repository}", script(tmp_path / "old-cc", OLD_COMPILER))
    assert serve_across_a_hand_off(venv, tiny(), tmp_path / "app")[0] == "native portable"


@pytest.mark.slow
def test_without_a_compiler_torch_serves_and_start_up_says_so(tiny, repository, venv, tmp_path):
    install(venv, repository, "/no/compiler")
    kernels, output = serve_across_a_hand_off(venv, tiny(), tmp_path / "app")
    assert kernels == "torch"
    assert "native kernels were not built" in output


WITHOUT_METADATA = """
from importlib import metadata

find = metadata.Distribution.from_name
metadata.Distribution.from_name = lambda name: find("not-installed" if name == "kvbaton" else name)

import kvbaton.cli.selftest
from kvbaton.engine.distributed.install import describe_install
from kvbaton.engine.worker import disk_tier

print(describe_install()["version"], disk_tier.VERSION)
"""


@pytest.mark.slow
def test_a_checkout_that_was_never_installed_knows_its_version():
    assert sh(sys.executable, "-c", WITHOUT_METADATA, cwd=ROOT).split() == [metadata.version("kvbaton")] * 2
