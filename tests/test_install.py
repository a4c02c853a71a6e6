"""The package as users get it, used outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from tests.support.jobs import require, write

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[1]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """A copy of the checkout's files, changes included."""
    git = require("git", "apt-get install git")
    for name in run(git, "ls-files", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT).splitlines():
        if (CHECKOUT / name).is_file():
            (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, tmp_path / "source" / name)
    return tmp_path / "source"


def install_and_run_a_cell(requirement, environment, start_kernel):
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    [packages] = environment.glob("lib/*/site-packages")
    # The dependencies are borrowed, since tests have no network. The checkout is not among them.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python = environment / "bin" / "python"
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    run(python, "-m", "pip", "install", *offline, requirement)

    kernel = start_kernel(python=python)
    assert kernel.value("dtrain.__file__").startswith(str(packages))
    kernel.run("def total(): return 21 * dtrain.world_size()")
    kernel.run("%%dtrain submit --procs 2 --pull answer\nanswer = total()")
    assert kernel.value("answer") == 42
    assert run(environment / "bin" / "dtrain", "submit", write("train.py", "print('hi')")) == "[rank 0] hi\n"


def test_a_wheel(source, tmp_path, start_kernel):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", source)
    shutil.rmtree(source)
    [wheel] = tmp_path.glob("dist/*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert "jupyter_dtrain/py.typed" in names
    assert not any(name.startswith("tests") for name in names)
    install_and_run_a_cell(wheel, tmp_path / "env", start_kernel)


def test_a_git_url(source, tmp_path, start_kernel):
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], [*author, "commit", "-m", "All"]):
        run("git", *words, cwd=source, env={"PATH": os.environ["PATH"]})
    install_and_run_a_cell(f"git+file://{source}", tmp_path / "env", start_kernel)
