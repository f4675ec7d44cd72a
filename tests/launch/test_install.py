"""Installs of the working tree, run from a folder that has packages named like ours."""

import shutil
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.mesh import EXACT, Mesh, fresh_prompt
from tests.support.tiny import assert_parity

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
ROOT = Path(__file__).parents[2]


def sh(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def repository(tmp_path):
    copy = tmp_path / "repository"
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


def serve_from_install(tmp_path, model, requirement, before=()):
    """The new environment borrows the dependencies of this one, but not its editable kvbaton."""
    venv, folder = tmp_path / "venv", tmp_path / "app"
    sh(sys.executable, "-m", "venv", "--without-pip", venv)
    sh(
        *before,
        sys.executable,
        "-m",
        "pip",
        "--python",
        venv / "bin/python",
        "install",
        "--no-deps",
        requirement,
    )
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(site.getsitepackages()[0])
    for name in ("common", "router", "engine", "kvbaton"):
        (folder / name).mkdir(parents=True)
        (folder / name / "__init__.py").write_text("raise RuntimeError('the wrong package')")
    with Mesh(model, command=[venv / "bin/kvbaton"], cwd=folder) as mesh:
        assert_parity(
            model, prompt := fresh_prompt(40), mesh.client.generate(prompt, max_tokens=5, **EXACT).choices[0]
        )
        assert mesh.received()
        return mesh.group("decode"), mesh.output, packages


def test_a_wheel_built_from_the_sdist(tiny, repository, tmp_path):
    sh(sys.executable, "-m", "build", "--outdir", tmp_path, repository)
    (wheel,) = tmp_path.glob("*.whl")
    assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(wheel).namelist()} == {"kvbaton"}
    group, _, packages = serve_from_install(tmp_path, tiny(), wheel)
    assert group["kernels"].startswith("native")
    assert "torch" not in sh("ldd", *packages.rglob("_portable*.so"))


def test_a_git_url(tiny, repository, tmp_path):
    assert serve_from_install(tmp_path, tiny(), f"git+file://{repository}")[0]["kernels"].startswith("native")


def test_without_a_compiler_torch_serves_and_start_up_says_so(tiny, repository, tmp_path):
    group, output, _ = serve_from_install(tmp_path, tiny(), repository, before=["env", "CC=/no/compiler"])
    assert group["kernels"] == "torch"
    assert "native kernels were not built" in output
