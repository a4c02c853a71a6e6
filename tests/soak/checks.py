"""Holds what jupyter-dtrain says of a job against what the job, the soak and the backends know."""

from collections import Counter

from tests.soak import notes


def check_state(ordeal, snapshot):
    scenario, runs = ordeal.scenario, notes.runs_in(ordeal.notes)
    kills = ordeal.struck["agent"] + ordeal.struck["rank"]
    last_endings = list({run.rank: run.ending for run in runs}.values())
    raised = any(run.ending == "raised" for run in runs)
    exhausted = kills > scenario.retries == len(snapshot.attempts)
    true = {
        "succeeded": last_endings == ["done"] * scenario.nodes,
        "failed": (raised and "as planned" in str(snapshot.failure)) or exhausted,
        "cancelled": ordeal.cancelled,
    }
    assert true[snapshot.state], (
        f"it is {snapshot.state}, after {snapshot.attempts}: {snapshot.failure}\n{runs}"
    )
    assert len(snapshot.attempts) <= min(kills, scenario.retries), f"needless attempts: {snapshot.attempts}"


def check_launches(ordeal, snapshot, on_backend):
    """`on_backend` has the id of each job that the backend was given for this one."""
    attempts = len(snapshot.attempts) + 1
    starts = Counter(run.rank for run in notes.runs_in(ordeal.notes))
    assert max(starts.values(), default=0) <= attempts, f"ranks started {starts} in {attempts} attempts"
    assert len(set(on_backend)) == len(on_backend) <= attempts, f"it was launched as {on_backend}"


def check_log(ordeal, snapshot, in_bucket):
    """`in_bucket` has the lines that the nodes got into the backend's storage."""
    lines = notes.lines_in(ordeal.job.logs())
    runs = notes.runs_in(ordeal.notes)
    assert {name for name, _ in lines} <= {run.name for run in runs}, "it has another job's lines"
    unharmed = not (ordeal.struck["agent"] or ordeal.struck["rank"])
    for run in runs:
        numbers = [number for name, number in lines if name == run.name]
        assert numbers == list(range(len(numbers))), f"lines of {run} are lost or repeated: {numbers}"
        counted = (
            snapshot.state == "succeeded" and run == [each for each in runs if each.rank == run.rank][-1]
        )
        if counted or (unharmed and run.ending):
            assert len(numbers) == run.lines, f"{len(numbers)} lines have arrived of {run}"
    for earlier in (*ordeal.seen, in_bucket):
        assert len(set(earlier)) == len(earlier), "a reader has seen a line twice"
        assert set(earlier) <= set(lines), f"lines have been lost: {sorted(set(earlier) - set(lines))}"
    tail = notes.lines_in("\n".join(line.text for line in snapshot.tail))
    assert len(set(tail)) == len(tail) and set(tail) <= set(lines), "the card's lines are not the log's"
    assert snapshot.log_lines >= len(lines), f"the card counts {snapshot.log_lines} of {len(lines)} lines"
