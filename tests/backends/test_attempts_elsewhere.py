"""A job with several attempts, as another machine sees it."""

import contextlib
import json
import re

import pytest

import jupyter_dtrain as dtrain
from tests.support.jobs import Gate, command, submit, until

pytestmark = pytest.mark.slow


def test_another_machine_sees_one_job_launches_nothing_and_can_resume_it(
    vertex, google, project, monkeypatch, tmp_path
):
    @contextlib.contextmanager
    def machine(name):
        with monkeypatch.context() as patch:
            patch.setenv("DTRAIN_HOME", str(tmp_path / name))
            yield

    disaster = Gate(project)
    code = f"""
        saved = dtrain.checkpoint_dir() / "step"
        print("found", saved.exists() and saved.read_text())
        if not saved.exists():
            with dtrain.checkpoint():
                saved.write_text("7")
            {disaster.code}
            os.kill(os.getppid(), 15)
            time.sleep(600)
        """
    job = submit(code, retries=1, **vertex.flags)
    where = [f"--{key}={vertex.flags[key]}" for key in ("backend", "project", "region", "endpoint")]
    until(job.logs)
    with machine("early"):
        command("status", job.id, *where)
        seen_live = dtrain.get_job(job.id)
    until(lambda: any(re.search(r"checkpoints/0-0/\d+\.json$", name) for name in google.objects()))
    disaster.open()
    assert seen_live.wait().logs() == job.wait().logs()
    assert "── attempt 2 of 2" in job.logs() and len(google.jobs) == 2

    with machine("late"):
        [listed] = [
            each for each in json.loads(command("list", "--json", *where).stdout) if job.id in each["id"]
        ]
        assert (listed["id"], listed["state"]) == (job.id, "succeeded")
        resumed = submit(code, resume=job.id, **vertex.flags)
        assert resumed.wait().logs(0) == "found 7\n"
        dtrain.get_job(job.id).delete()
        [still_used] = vertex.leftovers(job.id)  # the resumed job refers to it
        assert f"{job.id}-2/out/checkpoints/1-0/files/" in still_used
        resumed.delete()
    assert vertex.leftovers(job.id) == []
