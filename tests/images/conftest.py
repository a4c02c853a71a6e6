import os
import shutil
import subprocess

import pytest

from jupyter_dtrain.images import publishing
from jupyter_dtrain.runtime.protocol.launch import Packages
from tests.standins.registry import isolated_environment, push_base, push_python_base, registry
from tests.support.jobs import require, write


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    (tmp_path / "user").mkdir()
    for name, value in isolated_environment(tmp_path / "user").items():
        monkeypatch.setenv(name, value)
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith("PIP_"):
            monkeypatch.delenv(name)
    yield
    shutil.rmtree(tmp_path / "user", ignore_errors=True)  # images are large


@pytest.fixture(scope="session")
def host():
    with registry() as host:
        yield host


@pytest.fixture
def repository(host):
    return f"{host}/jobs/{os.urandom(4).hex()}"


@pytest.fixture
def base(repository):
    return push_base(f"{repository}-base:1")


@pytest.fixture(scope="session")
def python_base(host, tmp_path_factory):
    require("buildah", "apt-get install buildah")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in isolated_environment(tmp_path_factory.mktemp("user")).items():
            patch.setenv(name, value)
        return push_python_base(f"{host}/python:tests")


@pytest.fixture
def bundle(tmp_path):
    for name in ("manifest.json", "cells/cell.py", "lib/__main__.py", "files/helper.py"):
        write(tmp_path / "bundle" / name, f"# {name}")
    return tmp_path / "bundle"


@pytest.fixture
def publish(bundle, repository, tmp_path):
    def publish(base, asked=(), **options):
        options = {"repository": repository, "cache": tmp_path / "cache", **options}
        return publishing.publish(bundle, Packages(asked=asked), base=base, **options)

    return publish


@pytest.fixture
def buildah():
    program = require("buildah", "apt-get install buildah")

    def run(*arguments):
        done = subprocess.run([program, *arguments], capture_output=True, text=True, stdin=subprocess.DEVNULL)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run


@pytest.fixture
def install_program(tmp_path, monkeypatch):
    """Puts a script first on the PATH."""
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    return lambda name, text: write(tmp_path / "bin" / name, text).chmod(0o755)


@pytest.fixture
def no_engine(install_program, monkeypatch):
    monkeypatch.delenv("DTRAIN_ENGINE")
    for name in ("docker", "podman", "buildah"):
        install_program(name, "#!/bin/sh\necho 'out of order' >&2; exit 1")
