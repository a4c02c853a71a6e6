"""--data and --mount, and the flags that choose what travels."""

import os
import subprocess
from pathlib import Path

import pytest

import jupyter_dtrain as dtrain
from jupyter_dtrain.backends import NodePython
from jupyter_dtrain.backends.local import LocalBackend
from jupyter_dtrain.capture.files.requirements import Requirements
from jupyter_dtrain.runtime.protocol.launch import Source
from jupyter_dtrain.storage import Location
from jupyter_dtrain.submission.packages import add_drivers
from tests.standins.gcs import gcs_server
from tests.standins.s3 import SECRET, s3_server
from tests.support.jobs import command, events, failure_of, submit, write
from tests.support.wheels import make_environment

pytestmark = pytest.mark.usefixtures("project")


@pytest.fixture(scope="module")
def servers():
    with gcs_server() as gcs, s3_server() as s3:
        yield gcs | s3


@pytest.fixture
def stores(servers, monkeypatch):
    for name, value in servers.items():
        monkeypatch.setenv(name, value)
    for scheme in ("gs", "s3"):
        Location(f"{scheme}://bucket/corpus/a.txt").write(b"words")


@pytest.fixture
def as_if_remote(monkeypatch):
    """Acts like a backend whose nodes see each source as a path, and may make absolute paths."""
    monkeypatch.setattr(LocalBackend, "ignores_unsupported", False)
    monkeypatch.setattr(LocalBackend, "place_data", lambda _, path, source, mount: Source(source, not mount))


@pytest.mark.parametrize("flag", ["data", "mount"])
def test_it_is_used_in_place_and_is_neither_shipped_nor_kept(flag, project, store):
    write(project.parent / "corpus/a.txt", "words")
    write("sets/big/b.txt", "x" * 5000)
    code = "print(open('in/text/a.txt').read(), os.path.realpath('sets/big/b.txt'))"
    job = submit(code, nodes=2, max_size="4k", **{flag: ["in/text=../corpus", "sets/big"]}).wait()
    assert job.logs(1) == f"words {project / 'sets/big/b.txt'}\n"
    assert job.artifacts() == []
    job.delete()
    assert (project / "sets/big/b.txt").exists()


@pytest.mark.parametrize(
    ("data", "said"),
    [
        ("x=gone", "there is no gone"),
        (".=..", "expected PATH=SOURCE"),
        (["a=..", "a/b=.."], "a/b is inside a"),
        ("../../../../x=..", "outside the job's folder"),
        ("x=ftp://host/x", "--data x: ftp:// is not a known kind of store"),
    ],
)
def test_mistakes(data, said):
    with pytest.raises(dtrain.DTrainError, match=said):
        submit("pass", data=data)


def test_an_absolute_path_that_can_not_be_made_here_is_a_note(project, store):
    job = submit("pass", data=f"/nowhere/x={project}").wait()
    assert store.folder(job.id).record.notes[0].startswith("Ignored --data /nowhere/x")


@pytest.mark.usefixtures("as_if_remote")
def test_a_mounted_bucket_is_copied_or_linked(tmp_path):
    write(tmp_path / "gcs/set/deep/a.txt", "words")
    made = tmp_path / "container/data"
    code = "print(open(sys.argv[1] + '/deep/a.txt').read()); open('copy/deep/a.txt', 'w')"
    job = submit(code, str(made), data=f"copy={tmp_path}/gcs/set", mount=f"{made}={tmp_path}/gcs/set").wait()
    assert job.logs(0) == (made / "deep/a.txt").read_text() + "\n" == "words\n"
    assert job.artifacts() == ["copy/deep/a.txt"]


@pytest.mark.slow
@pytest.mark.usefixtures("stores")
@pytest.mark.parametrize("scheme", ["gs", "s3"])
def test_a_uri_is_copied_once_a_node_before_setup_and_writes_reach_only_the_artifacts(scheme, store):
    code = "print(open('in/a.txt').read()); open(f'in/{dtrain.rank()}', 'w')"
    spoil = "cat in/a.txt && printf spoilt > in/a.txt"
    job = submit(code, nodes=2, procs=2, data=f"in={scheme}://bucket/corpus", setup=spoil).wait()
    assert (job.logs().count("words"), job.logs().count("spoilt")) == (2, 4)
    assert sorted(each["node"] for each in events(job, "node") if each["state"] == "copying") == [0, 1]
    assert job.artifacts() == [f"in/{rank}" for rank in range(4)]
    assert list(store.folder(job.id).path.rglob("a.txt")) == []
    assert [each.read_text() for each in Path(os.environ["DTRAIN_CACHE"]).rglob("a.txt")] == ["words"]


@pytest.mark.slow
@pytest.mark.usefixtures("stores")
def test_the_kernels_credentials_serve_the_copy_and_nothing_else(store):
    code = "print(open('a.txt').read(), [value for value in os.environ.values() if 'dummy-' in value])"
    job = submit(code, mount="a.txt=s3://bucket/corpus/a.txt").wait()  # moto refuses anonymous reads
    assert store.folder(job.id).record.notes[0].endswith("can't be mounted here, so it is copied.")
    assert job.logs(0) == "words []\n"
    stored = [path for path in store.folder(job.id).path.rglob("*") if path.is_file()]
    assert [path for path in stored if SECRET.encode() in path.read_bytes()] == []


@pytest.mark.slow
@pytest.mark.usefixtures("stores")
def test_a_uri_with_nothing_there_fails_the_job():
    assert "There is nothing at s3://bucket/typo" in failure_of(submit("pass", data="in=s3://bucket/typo"))


@pytest.mark.slow
@pytest.mark.usefixtures("stores", "index")
def test_an_export_fetches_when_it_runs_and_after_its_driver_has_come(tmp_path):
    python = make_environment(tmp_path / "bare")
    [packages] = (tmp_path / "bare").glob("lib/*/site-packages")
    install = f"test ! -e in && echo {Path(pytest.__file__).parents[1]} > {packages}/drivers.pth"
    script = write("train.py", "print(open('in/a.txt').read())")
    command("export", "job", script, "--data", "in=s3://bucket/later", "--setup", install)
    assert Path("job/requirements.txt").read_text() == "s3fs\n"
    Location("s3://bucket/later/a.txt").write(b"written later")
    assert subprocess.check_output([python, "job", "--no-install"], text=True) == "[rank 0] written later\n"


@pytest.mark.parametrize(
    ("asked", "is_kernels", "lines"),
    [([], False, ["s3fs"]), ([], True, []), (["s3fs==2026.1"], False, ["s3fs==2026.1"])],
)
def test_nodes_get_the_driver_that_they_need(asked, is_kernels, lines):
    requirements = Requirements(lines=list(asked))
    data = {"a": Source("s3://bucket/a", copied=True), "b": Source("/gcs/bucket/b", copied=True)}
    add_drivers(requirements, data, NodePython(is_kernels=is_kernels))
    assert requirements.lines == lines


def test_include_and_exclude():
    for name in ("assets/a.txt", "assets/b.log"):
        write(name, "")
    code = "print(os.listdir('stessa'[::-1]))"
    assert submit(code, include="assets", exclude="*.log").wait().logs(0) == "['a.txt']\n"


def test_a_job_over_its_size_is_refused_with_its_largest_items():
    write("big.bin", "x" * 5000)
    with pytest.raises(dtrain.DTrainError, match=r"(?s)big\.bin.*--data"):
        submit("open('big.bin')", max_size="4k")
