"""Sweeps in the list of jobs, and their own routes."""

import dataclasses

import pytest

from jupyter_dtrain.card import MIME_TYPE
from jupyter_dtrain.snapshot import State, Trial
from tests.support.server import add_finished_job

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("server")]


def add_trial(store, number, state):
    folder = add_finished_job(store, 5 + number / 1e6, f"grid-{number}", state)
    trial = Trial("sweepabc", "grid", number, 3, (("lr", f"0.{number}1"),))
    folder.save(dataclasses.replace(folder.snapshot(), trial=trial))
    folder.create(dataclasses.replace(folder.record, trial=trial), folder.launch)
    return folder


def test_a_sweep_is_one_row_that_matches_when_one_of_its_trials_does(api):
    for moment, name in ((1, "before"), (9, "after")):
        add_finished_job(api.store, moment, name)
    trials = [
        add_trial(api.store, *each) for each in enumerate([State.SUCCEEDED, State.FAILED, State.SUCCEEDED])
    ]

    def names(**query):
        return [row["name"] for row in api.json("jobs", **query)["jobs"]]

    page = api.json("jobs", group="sweeps", offset=1, limit=1)
    [row] = page["jobs"]
    assert (page["total"], api.json("jobs")["total"]) == (3, 5)
    assert (row["id"], row["state"], row["counts"]) == ("sweepabc", "failed", {"succeeded": 2, "failed": 1})
    for query in ({"state": "failed"}, {"search": "lr=0.11"}):
        assert [each["matching"] for each in api.json("jobs", group="sweeps", **query)["jobs"]] == [1]
        assert names(sweep="sweepabc", **query) == ["grid-1"]

    sweep = api.json("sweeps/sweepabc")
    assert [job["trial"]["values"] for job in sweep["trials"]] == [{"lr": f"0.{each}1"} for each in range(3)]
    assert api.json("sweeps/sweepabc/card")[MIME_TYPE]["snapshot"]["state"] == "failed"

    (trials[2].path / "state.json").write_text("{")
    assert names(sweep="sweepabc") == ["grid-0", "grid-1", "grid-2"]
    assert api.ask("sweeps/sweepabc", "DELETE").status_code == 204
    assert names(group="sweeps") == ["after", "before"]
    assert [api.ask(f"sweeps/{each}").status_code for each in ("sweepabc", "..%2Fjobs")] == [404, 404]
