"""Tests that an attempt gets one job whatever is lost, also with the notes that release 3b5259a wrote."""

from dataclasses import replace

import pytest

from jupyter_dtrain.backends.batch.attempt import BatchAttempt
from jupyter_dtrain.backends.batch.client import ApiError, BatchClient, PlatformJob, Submission
from jupyter_dtrain.backends.batch.create_once import JobCreator
from jupyter_dtrain.errors import DTrainError, Refused
from jupyter_dtrain.snapshot import State
from tests.backends.batch.attempts import context_in


class Platform(BatchClient):
    """Keeps its jobs in memory. `error` is raised after a job is made, and `hidden` keeps them unlisted."""

    platform = "Test"

    def __init__(self, *jobs, **traits):
        self.jobs, self.error, self.hidden = {job.name: job for job in jobs}, None, False
        vars(self).update(traits)

    def create(self, attempt, submission):
        name = str(len(self.jobs))
        self.jobs[name] = PlatformJob(name, State.PENDING, created_at=len(self.jobs))
        if self.error:
            raise self.error
        return name

    def find(self, attempt):
        return [] if self.hidden else list(self.jobs.values())

    def cancel(self, name):
        self.jobs[name] = replace(self.jobs[name], state=State.CANCELLED)

    def delete(self, attempt, names):
        for name in names:
            del self.jobs[name]


def after_a_failed_create(platform, context):
    with pytest.raises(type(platform.error)):
        JobCreator(platform, context).create(Submission({}))
    platform.error = None
    return JobCreator(platform, context)


@pytest.mark.parametrize("error", [ApiError("lost"), ApiError("gateway", 504), ConnectionError("reset")])
def test_a_lost_reply_is_waited_out_and_a_late_duplicate_is_cancelled(tmp_path, error):
    platform, context = Platform(error=error, hidden=True), context_in(tmp_path)
    with pytest.raises(DTrainError, match="Test's reply was lost"):
        after_a_failed_create(platform, context).find()
    later = JobCreator(platform, replace(context, poll_seconds=0))
    assert later.find() is None
    later.create(Submission({}))
    platform.hidden = False
    assert later.find().name == "1"
    assert [job.state for job in platform.jobs.values()] == [State.CANCELLED, State.PENDING]
    assert later.names() == ["0", "1"]


@pytest.mark.parametrize(
    "traits",
    [
        {"error": ApiError("slow down", 429)},
        {"error": Refused("no quota")},
        {"error": ApiError("lost"), "ignores_repeats": True},
    ],
)
def test_there_is_no_wait_where_a_second_create_is_safe(tmp_path, traits):
    assert after_a_failed_create(Platform(hidden=True, **traits), context_in(tmp_path)).find() is None


def test_a_job_counts_as_deleted_only_once_it_has_had_time_to_appear(tmp_path):
    platform, context = Platform(hidden=True), context_in(tmp_path)
    JobCreator(platform, context).create(Submission({}))
    with pytest.raises(ApiError):
        JobCreator(platform, context).find()
    status = BatchAttempt(platform, replace(context, poll_seconds=0)).status()
    assert (status.finished, status.error, status.interrupted) == (True, "the job was deleted on Test", False)


EARLIER_NOTES = {  # each after a create whose reply was lost; Azure's never held a name
    "vertex": ("name", {"creates": [1.0]}),
    "oci": ("run", {"compartment": "ours", "name": "train", "job": "definition", "in_doubt": True}),
    "azure": ("name", {"sent": True, "staging": "az://store@account"}),
}


@pytest.mark.parametrize(("name_note", "notes"), EARLIER_NOTES.values(), ids=EARLIER_NOTES)
def test_a_job_that_the_earlier_release_may_have_created_is_found_cancelled_and_deleted(
    tmp_path, name_note, notes
):
    platform = Platform(PlatformJob("old", State.RUNNING), name_note=name_note)

    def attempt(folder):
        return BatchAttempt(platform, context_in(tmp_path / folder, **notes))

    assert not attempt("followed").status().finished
    attempt("cancelled").cancel(force=True)
    attempt("released").release()  # it has run, so it stays until it is deleted
    assert platform.jobs["old"].state == State.CANCELLED
    attempt("deleted").delete()
    assert platform.jobs == {}
