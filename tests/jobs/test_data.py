"""--data and --mount for local paths, and the flags that choose what travels."""

import pytest

import jupyter_dtrain as dtrain
from tests.support.jobs import submit, write

pytestmark = pytest.mark.usefixtures("project")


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
    ],
)
def test_mistakes(data, said):
    with pytest.raises(dtrain.DTrainError, match=said):
        submit("pass", data=data)


def test_include_and_exclude():
    for name in ("assets/a.txt", "assets/b.log"):
        write(name, "")
    code = "print(os.listdir('stessa'[::-1]))"
    assert submit(code, include="assets", exclude="*.log").wait().logs(0) == "['a.txt']\n"


def test_a_job_over_its_size_is_refused_with_its_largest_items():
    write("big.bin", "x" * 5000)
    with pytest.raises(dtrain.DTrainError, match=r"(?s)big\.bin.*--data"):
        submit("open('big.bin')", max_size="4k")
