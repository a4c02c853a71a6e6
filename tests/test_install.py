"""Tests the package as users get it: built, installed and run outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

import hatch_build
from tests.support.installing import CHECKOUT, copy_checkout, install, link_node_modules, run
from tests.support.jobs import write

pytestmark = pytest.mark.slow

EXTENSION = "share/jupyter/labextensions/jupyter-dtrain"
SERVER_CONFIG = "etc/jupyter/jupyter_server_config.d/jupyter_dtrain.json"


@pytest.fixture
def source(tmp_path):
    return copy_checkout(tmp_path / "source")


@pytest.fixture
def without_node(tmp_path):
    """Returns environment variables whose PATH has nothing but Git."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "git").symlink_to(shutil.which("git"))
    return os.environ | {"PATH": str(tmp_path / "bin")}


def check_that_a_cell_runs(environment, start_kernel):
    kernel = start_kernel(python=environment / "bin" / "python")
    assert kernel.value("dtrain.__file__").startswith(str(environment))
    kernel.run("def total(): return 21 * dtrain.world_size()")
    kernel.run("%%dtrain submit --procs 2 --pull answer\nanswer = total()")
    assert kernel.value("answer") == 42
    assert run(environment / "bin" / "dtrain", "submit", write("train.py", "print('hi')")) == "[rank 0] hi\n"


def output_of_loading_twice(python, **variables):
    code = "shell = __import__('IPython').InteractiveShell.instance()"
    code += "; shell.run_line_magic('reload_ext', 'jupyter_dtrain')" * 2
    outside = {name: value for name, value in os.environ.items() if name != "JPY_SESSION_NAME"}
    return run(python, "-c", code, env=outside | variables)


def test_a_wheel_from_the_sdist_has_the_extension_and_needs_no_node(
    source, tmp_path, start_kernel, without_node
):
    link_node_modules(source)
    run(sys.executable, "-m", "build", "--no-isolation", "--sdist", "--outdir", tmp_path / "dist", source)
    shutil.rmtree(source)
    [sdist] = tmp_path.glob("dist/*.tar.gz")
    shutil.unpack_archive(sdist, tmp_path / "unpacked", filter="data")
    [unpacked] = tmp_path.glob("unpacked/*")
    assert not (unpacked / "node_modules").exists()
    run(sys.executable, "-m", "build", "--no-isolation", "--wheel", unpacked, env=without_node)
    [wheel] = unpacked.glob("dist/*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert "jupyter_dtrain/py.typed" in names
    assert not any(name.startswith(("tests", "jupyter_dtrain/labextension")) for name in names)

    environment = tmp_path / "env"
    python = install(wheel, environment)
    manifest = json.loads((environment / EXTENSION / "package.json").read_text())
    assert (environment / EXTENSION / manifest["jupyterlab"]["_build"]["load"]).is_file()
    assert wheel.name.startswith(f"jupyter_dtrain-{manifest['version']}-")
    enabled = json.loads((environment / SERVER_CONFIG).read_text())["ServerApp"]["jpserver_extensions"]
    assert enabled == {"jupyter_dtrain": True}
    check_that_a_cell_runs(environment, start_kernel)
    assert output_of_loading_twice(python, JPY_SESSION_NAME="train.ipynb") == ""
    assert f"the extension is in {environment / EXTENSION}" in run(environment / "bin" / "dtrain", "doctor")


def test_a_git_url_without_node_gives_the_magics_and_says_what_is_missing(
    source, tmp_path, start_kernel, without_node
):
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], [*author, "commit", "-m", "All"]):
        run("git", *words, cwd=source, env={"PATH": os.environ["PATH"]})
    environment = tmp_path / "env"
    python = install(f"git+file://{source}", environment, env=without_node)
    assert not (environment / EXTENSION).exists()
    check_that_a_cell_runs(environment, start_kernel)

    missing = "extension was not built: Node.js and npm are not on the PATH"
    assert output_of_loading_twice(python, JPY_SESSION_NAME="train.ipynb").count(missing) == 1
    assert output_of_loading_twice(python) == ""
    doctor = subprocess.run([environment / "bin" / "dtrain", "doctor"], capture_output=True, text=True)
    assert doctor.returncode == 1 and missing in doctor.stdout


@pytest.mark.parametrize(
    ("node", "obstacle"), [("v20.18.3", "Node.js v20.18.3 is too old"), ("v24.1.0", "`npm ci")]
)
def test_a_node_that_cannot_build_stops_only_a_build_that_requires_it(
    source, tmp_path, without_node, node, obstacle
):
    for program, script in {"node": f"echo {node}", "npm": "exit 1"}.items():
        write(tmp_path / "bin" / program, f"#!/bin/sh\n{script}\n").chmod(0o755)
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel"]
    required = without_node | {hatch_build.REQUIRE_VARIABLE: "1"}
    refused = subprocess.run(build, cwd=source, env=required, capture_output=True, text=True)
    assert refused.returncode and obstacle in refused.stderr

    run(*build, cwd=source, env=without_node)
    [wheel] = source.glob("dist/*.whl")
    assert obstacle in zipfile.ZipFile(wheel).read(hatch_build.EXCUSE).decode()


def test_the_lock_file_names_no_registry():
    locked = json.loads((CHECKOUT / "package-lock.json").read_text())["packages"]
    assert [path for path, package in locked.items() if "resolved" in package] == []
