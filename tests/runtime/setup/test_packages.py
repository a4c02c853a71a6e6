"""Tests which packages a job asks for, and the environment that a node builds from them."""

import importlib.util
import json
import shutil
import subprocess
from importlib.metadata import version
from pathlib import Path

import pytest

import jupyter_dtrain as dtrain
from jupyter_dtrain.capture.files.requirement_files import read_requirements
from jupyter_dtrain.capture.files.requirements import Requirements, add_installed
from tests.support.jobs import command, failure_of, status, submit, write
from tests.support.wheels import build_wheel, make_environment

pytestmark = pytest.mark.usefixtures("project", "index")


def installed(*modules):
    found = Requirements()
    add_installed(found, set(modules))
    return found


def test_pins_are_the_kernels_versions_with_companions_and_without_suffixes():
    pins = installed("sklearn", "transformers", "json", "jupyter_dtrain", "nowhere").pins
    assert pins["scikit-learn"] == version("scikit-learn")
    assert pins["torch"] == version("torch").removesuffix("+cpu")
    assert {"accelerate", "numpy", "transformers"} < pins.keys()
    assert pins.keys().isdisjoint({"json", "jupyter-dtrain", "nowhere", "pandas"})


@pytest.mark.parametrize(
    ("origin", "listed"),
    [
        (
            {
                "url": "https://me:pw@git.test/x.git",
                "vcs_info": {"vcs": "git", "commit_id": "abc"},
                "subdirectory": "py",
            },
            ["widget @ git+https://git.test/x.git@abc#subdirectory=py"],
        ),
        (
            {"url": "https://files.test/w.whl?sig=1", "archive_info": {}},
            ["widget @ https://files.test/w.whl"],
        ),
        ({"url": "file:///src", "dir_info": {}}, ["./packages/0/widget-1.0-py3-none-any.whl"]),
        ({"url": "file:///src", "dir_info": {"editable": True}}, []),
    ],
)
def test_packages_that_came_from_elsewhere_than_an_index(tmp_path, monkeypatch, origin, listed):
    monkeypatch.syspath_prepend(tmp_path / "site")
    shutil.unpack_archive(build_wheel(tmp_path, "widget", "1.0"), tmp_path / "site", "zip")
    (tmp_path / "site/widget-1.0.dist-info/direct_url.json").write_text(json.dumps(origin))
    assert installed("widget").listed() == listed


def test_requirements_files_as_people_write_them():
    write("more/base.txt", "six\n-r ../requirements.txt\n-e ./lib[fast]")
    write("more/lib/pyproject.toml", "")
    text = "# all\nnumpy >= 2  # why\n\n-r more/base.txt\nx==1 \\\n  --hash=sha256:0\n--pre\ny; os_name=='nt'"
    Path("requirements.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    problems = []
    assert read_requirements(["z[a]"], "requirements.txt", problems).lines == [
        "numpy >= 2",
        "six",
        "./packages/0/lib[fast]",
        "x==1  --hash=sha256:0",
        "--pre",
        "y; os_name=='nt'",
        "z[a]",
    ]
    assert problems == []


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("numpy=2", "line 2: `numpy=2` is not a requirement"),
        ("./gone", "there is no"),
        ("-r gone.txt", "can't be read"),
        ("-i https://me:hunter2@index.test/simple", "pass --secret TOKEN"),
    ],
)
def test_bad_requirements_are_refused_by_line(line, said):
    with pytest.raises(dtrain.DTrainError) as refusal:
        submit("pass", requirements=write("requirements.txt", f"six\n{line}"))
    assert said in str(refusal.value)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.slow
def test_pip_builds_an_environment_once_and_leaves_the_kernels_alone(index):
    build_wheel(index, "widget", "1.0")
    build_wheel(index, "psutil", "0.1")
    code = "import widget, psutil, dotenv; print(widget.VERSION, psutil.VERSION)"
    first = submit(code, pip=["widget", "psutil==0.1"], nodes=2).wait()
    assert (first.logs(1), first.logs().count("Building")) == ("1.0 0.1\n", 1)
    assert submit(code, pip=["widget", "psutil==0.1"]).wait().logs() == "[rank 0] 1.0 0.1\n"
    assert importlib.util.find_spec("widget") is None
    assert version("psutil") != "0.1"


@pytest.mark.slow
def test_a_local_wheel_travels_and_a_changed_one_is_installed_anew(project):
    for number in (1, 2):
        wheel = build_wheel(project / "dist", "widget", "1.0", code=f"NUMBER = {number}")
        assert submit("import widget; print(widget.NUMBER)", pip=wheel).wait().logs(0) == f"{number}\n"


@pytest.mark.slow
def test_a_failed_install_fails_the_job_with_pips_error():
    assert "No matching distribution found for nowhere" in failure_of(submit("print('ran')", pip="nowhere"))


def test_the_environment_of_python_stays_as_it_is_and_a_difference_is_shown(tmp_path):
    job = submit(
        "try: import psutil\nexcept ImportError: pass", python=make_environment(tmp_path / "env")
    ).wait()
    assert status(job)["warnings"] == [f"The job has no psutil, where the kernel has {version('psutil')}."]


@pytest.mark.slow
def test_a_node_gets_the_kernels_versions_or_the_nearest_that_it_can_take(tmp_path, index):
    """The kernel has four packages. The node has a GPU build of one, and its index lacks two."""
    kernels = [build_wheel(index, name, "2.0") for name in ("exact", "newer", "torch")]
    private = build_wheel(tmp_path / "private", "private", "2.0")
    kernel = make_environment(tmp_path / "kernel", "exact", "newer", "torch", private, inherit=True)
    node = make_environment(tmp_path / "node", build_wheel(tmp_path, "torch", "1.0+cu121"))
    private.unlink()
    build_wheel(index, "numpy", version("numpy"))  # torch's companion
    for wheel in kernels[1:]:
        wheel.unlink()
    for name, number, python in [("exact", "3.0", ">=3"), ("newer", "2.0", ">=4"), ("newer", "1.5", ">=3")]:
        build_wheel(index, name, number, python=python)

    write(
        "train.py",
        "import exact, newer, private, torch\nprint(*(m.VERSION for m in (exact, newer, private, torch)))",
    )
    subprocess.run(
        [kernel, "-m", "jupyter_dtrain", "export", "job", "train.py", "--framework", "none"], check=True
    )
    printed = subprocess.check_output([node, "job"], text=True)
    assert printed.endswith("[rank 0] 2.0 1.5 2.0 1.0+cu121\n")
    assert "The job has newer 1.5, where the kernel has 2.0." in printed
    assert "The job has torch 1.0, where the kernel has 2.0." in printed


def test_pip_adds_to_the_list_and_requirements_replaces_it():
    write("train.py", "import psutil, dotenv")
    command("export", "added", "train.py", "--pip", "six", "--pip", "PSUtil<99")
    assert Path("added/requirements.txt").read_text().split() == [
        f"python-dotenv=={version('python-dotenv')}",
        "six",
        "PSUtil<99",
    ]
    command("export", "replaced", "train.py", "--requirements", write("requirements.txt", "six"))
    assert Path("replaced/requirements.txt").read_text() == "six\n"
