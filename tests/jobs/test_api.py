import os
import subprocess
import sys

import pytest

import jupyter_dtrain as dtrain
from jupyter_dtrain.jobs import inference, lookup
from tests.support.jobs import submit, write

pytestmark = pytest.mark.usefixtures("project")


def test_a_function_from_a_plain_script():
    write(
        "main.py",
        """
        import dataclasses
        import jupyter_dtrain as dtrain

        @dataclasses.dataclass
        class Outcome:
            value: int

        def train(start):
            return Outcome(start + dtrain.world_size())

        if __name__ == "__main__":
            job = dtrain.submit(train, 40, spec=dtrain.JobSpec(procs=2))
            print(job.name, job.result() == Outcome(42), dtrain.list_jobs() == [job])
        """,
    )
    assert subprocess.check_output([sys.executable, "main.py"], text=True) == "train True True\n"


def test_wait_may_time_out_and_the_job_goes_on():
    job = submit("time.sleep(600)")
    with pytest.raises(TimeoutError, match="It goes on") as raised:
        job.wait(timeout=0.1)
    assert isinstance(raised.value, dtrain.DTrainError)
    assert job.state in ("pending", "running")
    assert job.artifacts() == []


def test_submit_may_wait_and_raise():
    with pytest.raises(dtrain.JobFailed, match="ZeroDivisionError"):
        submit("1 / 0", wait=True)


def test_asking_for_what_a_job_does_not_have():
    job = submit("x = 1", pull="x").wait()
    with pytest.raises(dtrain.DTrainError, match=r"did not keep `y`\. It pulled x\."):
        job.result("y")
    with pytest.raises(dtrain.DTrainError, match="no rank 1"):
        job.logs(1)
    job.delete()
    with pytest.raises(dtrain.DTrainError, match="has been deleted"):
        job.wait()


def test_jobs_are_found_by_id_prefix_name_and_recency(monkeypatch):
    older, newer = submit("pass", name="same"), submit("pass", name="same")
    assert [dtrain.get_job(ref) for ref in (older.id, older.id[:6], "same", "last")] == [
        older,
        older,
        newer,
        newer,
    ]
    monkeypatch.setattr(lookup, "submitted_here", [older.id])
    assert dtrain.get_job() == older
    monkeypatch.setattr(lookup, "submitted_here", [])
    assert dtrain.get_job() == newer
    monkeypatch.chdir("..")
    with pytest.raises(dtrain.DTrainError, match="No job has been submitted from this folder"):
        dtrain.get_job()
    with pytest.raises(dtrain.DTrainError, match="Did you mean same"):
        dtrain.get_job("samme")


def test_download_overwrites_nothing_and_may_be_repeated(project):
    job = submit("for name in 'ab': (dtrain.output_dir() / name).write_text('new')").wait()
    write("got/a", "mine")
    for _ in range(2):
        job.download("got")
    assert {path.name: path.read_text() for path in (project / "got").iterdir()} == {
        "a": "mine",
        f"a.{job.id}": "new",
        "b": "new",
    }


def test_a_file_on_one_node_and_a_folder_or_link_on_another_are_all_kept():
    job = submit(
        """
        if dtrain.rank() == 0:
            open("out", "w").close()
            os.symlink("..", "link")
        else:
            for folder in ("out", "link"):
                os.mkdir(folder)
                open(f"{folder}/file", "w").close()
        """,
        nodes=2,
    )
    assert job.wait().artifacts() == ["link", "link.node1/file", "out", "out.node1/file"]


def test_a_secret_stays_behind_unless_it_is_named(monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "swordfish-0123")
    assert submit("print('HUB_TOKEN' in os.environ)").wait().logs(0) == "False\n"


@pytest.mark.parametrize("flag", ["setup", "name", "env"])
def test_a_secret_in_a_stored_flag_is_refused(monkeypatch, flag):
    monkeypatch.setenv("HUB_TOKEN", "swordfish-0123")
    with pytest.raises(dtrain.DTrainError, match="Pass --secret HUB_TOKEN") as refusal:
        submit("pass", **{flag: f"LOGIN={os.environ['HUB_TOKEN']}"})
    assert "swordfish" not in str(refusal.value)


def test_a_secret_that_is_not_set_is_refused():
    with pytest.raises(dtrain.DTrainError, match="--secret HUB_TOKEN: that variable is not set"):
        submit("pass", secret="HUB_TOKEN")


@pytest.mark.parametrize(
    ("packages", "references", "framework"),
    [
        ("numpy sklearn", "", "none"),
        ("transformers", "", "torch"),
        ("lightning", "", "torch"),
        ("torch tensorflow", "", "torch"),
        ("torch tensorflow", "tensorflow.distribute.MirroredStrategy", "tensorflow"),
        ("jax torch", "torch.utils.data.DataLoader", "jax"),
        ("keras", "", "tensorflow"),
    ],
)
def test_framework_inference(packages, references, framework):
    assert inference.framework_of(set(packages.split()), set(references.split())) == framework
