import os
import re
import signal
import subprocess
import sys
import threading
import time

import pytest

import jupyter_dtrain as dtrain
from jupyter_dtrain import context
from jupyter_dtrain.client import lookup
from jupyter_dtrain.submission import frameworks
from tests.support.jobs import submit, until, write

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


@pytest.mark.parametrize("headless", [False, True])
def test_an_interrupted_wait_says_what_became_of_the_job(monkeypatch, headless):
    monkeypatch.setattr(context, "headless", lambda: headless)
    sleep = time.sleep

    def interrupt(seconds):
        is_ours = threading.current_thread() is threading.main_thread()  # stand-ins have threads that sleep
        return signal.raise_signal(signal.SIGINT) if is_ours else sleep(seconds)

    with monkeypatch.context() as patch:
        patch.setattr("time.sleep", interrupt)
        with pytest.raises(KeyboardInterrupt, match="was cancelled" if headless else "goes on. To stop it"):
            submit("time.sleep(600)", wait=True)
    assert until(lambda: dtrain.get_job().state == ("cancelled" if headless else "running"))


def test_submit_may_wait_and_raise():
    with pytest.raises(dtrain.JobFailed, match="ZeroDivisionError"):
        submit("1 / 0", wait=True)


def test_asking_for_what_a_job_does_not_have():
    job = submit("x = 1", pull="x").wait()
    with pytest.raises(dtrain.DTrainError, match=r"did not keep `y`\. It has: dtrain, os, sys, time, x\."):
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


def test_download_moves_a_different_file_aside_and_may_be_repeated(project):
    job = submit("for name in 'ab': (dtrain.output_dir() / name).write_text('new')").wait()
    write("got/a", "mine")
    with pytest.warns(UserWarning, match=f"got/a was a different file, which is now got/a.before-{job.id}"):
        job.download("got")
    job.download("got")
    assert {path.name: path.read_text() for path in (project / "got").iterdir()} == {
        "a": "new",
        f"a.before-{job.id}": "mine",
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


@pytest.mark.parametrize("flag", ["setup", "name", "env", "image", "exclude", "python"])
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
    assert frameworks.framework_of(set(packages.split()), set(references.split())) == framework


@pytest.mark.parametrize("call", ["dtrain.get_job('none')", "dtrain.submit(int, 'x').result()"])
def test_a_script_sees_none_of_our_frames(call):
    write("main.py", f"import jupyter_dtrain as dtrain\n{call}")
    said = subprocess.run([sys.executable, "main.py"], capture_output=True, text=True).stderr
    assert re.findall(r'File ".*/(.+)", line (\d+)', said) == [("main.py", "2")]


@pytest.mark.parametrize("value", ["hf_NotInTheEnvironment01", "AKIA0123"])
def test_a_secret_given_in_place_of_its_name_is_not_repeated(monkeypatch, value):
    monkeypatch.setenv("ACCESS_KEY", "AKIA0123")
    with pytest.raises(dtrain.DTrainError, match="and not its value") as refusal:
        submit("pass", secret=value)
    assert value not in str(refusal.value)


def test_a_displayed_spec_shows_no_variables_value():
    assert repr(dtrain.JobSpec(nodes=2, env={"HF_TOKEN": "x"})) == "JobSpec(nodes=2, env={'HF_TOKEN': '***'})"


def test_a_metric_does_not_replace_the_rank_or_time_of_its_report():
    (row,) = submit("dtrain.log(3, rank=8, time=0.5)").wait().metrics()
    assert (row["rank"], row["step"], row["rank_"], row["time_"]) == (0, 3, 8, 0.5)


def test_files_in_a_read_only_folder_are_kept():
    job = submit("os.mkdir('copy'); open('copy/file', 'w').close(); os.chmod('copy', 0o555)")
    assert job.wait().artifacts() == ["copy/file"]


def test_absolute_links_between_artifacts_still_lead_there():
    job = submit(
        """
        weights = dtrain.checkpoint_dir() / "epoch-9"
        weights.write_text("nine")
        (dtrain.checkpoint_dir() / "latest").symlink_to(weights)
        os.mkdir("runs")
        os.symlink(weights, "runs/best")
        """
    )
    got = job.wait().download("got")
    assert [(got / name).read_text() for name in ("checkpoints/latest", "runs/best")] == ["nine", "nine"]


def test_a_refusal_does_not_quote_a_secret(monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "swordfish-0123")
    with pytest.raises(dtrain.DTrainError, match=r"procs \*\*\*: expected"):
        submit("pass", procs=os.environ["HUB_TOKEN"])


def test_the_result_of_a_rank_that_exits_abruptly():
    with pytest.raises(dtrain.DTrainError, match="exited before it had saved"):
        submit("x = 1; os._exit(0)", pull="x").result("x")
