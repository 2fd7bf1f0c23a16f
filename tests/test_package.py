"""The package works outside the checkout. Its dependencies are those of the running Python, so nothing is fetched."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def pip(command, *arguments):
    options = "--quiet", "--no-deps", "--no-index", "--no-build-isolation"
    subprocess.run([sys.executable, "-m", "pip", command, *options, *arguments], check=True)


def wheel(folder):
    pip("wheel", "--wheel-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


def git_url(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a clone")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_demo_trains_from_an_installed_package(tmp_path, source):
    pip("install", "--target", site := tmp_path / "site", source(tmp_path))
    environment = {**os.environ, "PYTHONPATH": str(site)}

    def output(*command):
        return subprocess.check_output([sys.executable, *command], cwd=tmp_path, env=environment, text=True)

    assert output("-c", "from nnjax.config import RECIPES; print(RECIPES)").strip() == str(site / "nnjax/recipes")
    assert {path.name for path in (ROOT / "configs").iterdir()} == {p.name for p in (site / "nnjax/recipes").iterdir()}
    assert len(list(site.glob("*/py.typed"))) == 2
    assert output(site / "bin/nnjax", "--version").startswith("nnjax 0.")
    smaller = "train.steps=2", "data.validation_fraction=0.001"
    assert "step 2/2" in output(site / "bin/nnjax", "train", "demo", *smaller)
