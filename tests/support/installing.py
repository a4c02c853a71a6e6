"""Builds the package from a copy of the checkout and installs it elsewhere, as a user would."""

import importlib.metadata
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import hatch_build
from tests.support.jobs import require

CHECKOUT = Path(__file__).parents[2]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_checkout(source):
    """Copies the checkout's files to `source`, including uncommitted changes."""
    git = require("git", "apt-get install git")
    for name in run(git, "ls-files", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT).splitlines():
        if (CHECKOUT / name).is_file():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, source / name)
    return source


def link_node_modules(source):
    """Links the checkout's node_modules into `source`, since tests have no network for `npm ci`."""
    if problem := hatch_build.node_problem():
        pytest.skip(f"The JupyterLab extension can't be built: {problem}")
    if not hatch_build.has_current_packages(CHECKOUT):
        pytest.skip("node_modules is missing or out of date. Install it with: npm ci")
    (source / "node_modules").symlink_to(CHECKOUT / "node_modules")


def copy_built_extension(source):
    """Copies the checkout's build of the JupyterLab extension if it is current. Returns whether it is."""
    built = CHECKOUT / hatch_build.BUILT
    inputs = [*CHECKOUT.glob("package*.json"), *CHECKOUT.glob("labextension/*.json")]
    inputs += [path for name in ("src", "style") for path in (CHECKOUT / "labextension" / name).rglob("*")]
    manifest = built / "package.json"
    if not manifest.exists() or any(path.stat().st_mtime > manifest.stat().st_mtime for path in inputs):
        return False
    shutil.copytree(built, source / hatch_build.BUILT)
    # With this file the build takes the source for an sdist's, whose extension is already built.
    (source / "PKG-INFO").write_text(importlib.metadata.distribution("jupyter-dtrain").read_text("METADATA"))
    return True


def install(requirement, environment, *flags, **options):
    """Installs the requirement into a new environment, and returns that environment's Python."""
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    [packages] = environment.glob("lib/*/site-packages")
    # The dependencies come from the tests' own environment. Its editable install is not picked up.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python = environment / "bin" / "python"
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed", "--no-compile"]
    run(python, "-m", "pip", "install", *offline, *flags, requirement, **options)
    return python
