"""Compares what jupyter-dtrain reports about a job with what the job and the backend recorded."""

from collections import Counter

from tests.soak import ground_truth


def check_state(driver, snapshot):
    """Checks that the final state and the number of attempts follow from what was done to the job."""
    scenario, runs = driver.scenario, ground_truth.runs_in(driver.notes)
    kills = driver.injected["agent"] + driver.injected["rank"]
    last_endings = list({run.rank: run.ending for run in runs}.values())
    raised = any(run.ending == "raised" for run in runs)
    exhausted = kills > scenario.retries == len(snapshot.attempts)
    is_justified = {
        "succeeded": last_endings == ["done"] * scenario.nodes,
        "failed": (raised and "as planned" in str(snapshot.failure)) or exhausted,
        "cancelled": driver.cancelled,
    }
    assert is_justified[snapshot.state], (
        f"it is {snapshot.state}, after {snapshot.attempts}: {snapshot.failure}\n{runs}"
    )
    assert len(snapshot.attempts) <= min(kills, scenario.retries), f"needless attempts: {snapshot.attempts}"


def check_launches(driver, snapshot, on_backend):
    """Checks that no attempt ran twice. `on_backend` holds the ids that the backend got for this job."""
    attempts = len(snapshot.attempts) + 1
    starts = Counter(run.rank for run in ground_truth.runs_in(driver.notes))
    assert max(starts.values(), default=0) <= attempts, f"ranks started {starts} in {attempts} attempts"
    assert len(set(on_backend)) == len(on_backend) <= attempts, f"it was launched as {on_backend}"


def check_log(driver, snapshot, in_bucket):
    """Checks that no line is lost or repeated. `in_bucket` holds the lines that reached staging."""
    lines = ground_truth.lines_in(driver.job.logs())
    runs = ground_truth.runs_in(driver.notes)
    assert {name for name, _ in lines} <= {run.name for run in runs}, "it has another job's lines"
    nothing_killed = not (driver.injected["agent"] or driver.injected["rank"])
    for run in runs:
        numbers = [number for name, number in lines if name == run.name]
        assert numbers == list(range(len(numbers))), f"lines of {run} are lost or repeated: {numbers}"
        is_final_run = (
            snapshot.state == "succeeded" and run == [each for each in runs if each.rank == run.rank][-1]
        )
        if is_final_run or (nothing_killed and run.ending):
            assert len(numbers) == run.lines, f"{len(numbers)} lines have arrived of {run}"
    for earlier in (*driver.seen, in_bucket):
        assert len(set(earlier)) == len(earlier), "a reader has seen a line twice"
        assert set(earlier) <= set(lines), f"lines have been lost: {sorted(set(earlier) - set(lines))}"
    tail = ground_truth.lines_in("\n".join(line.text for line in snapshot.tail))
    assert len(set(tail)) == len(tail) and set(tail) <= set(lines), "the card's lines are not the log's"
    assert snapshot.log_lines >= len(lines), f"the card counts {snapshot.log_lines} of {len(lines)} lines"
