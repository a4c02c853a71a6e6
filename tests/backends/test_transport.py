"""Real jobs whose checkpoints pass by reference, and whose output goes through a cluster's head."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import tarfile

import pytest

import jupyter_dtrain as dtrain
from jupyter_dtrain import storage
from tests.harnesses.ray import Ingress
from tests.standins.s3 import BUCKET, s3_server
from tests.support.dask import DaskCluster
from tests.support.folders import paths_under
from tests.support.jobs import Gate, command, failure_of, kill_follower, submit, until, write
from tests.support.ray import RayCluster

pytestmark = pytest.mark.slow

RAY, DASK = (pytest.param(f"on_{name}", marks=pytest.mark.xdist_group(name)) for name in ("ray", "dask"))
SIZE = 2 << 20
WEIGHTS = bytes([7]) * SIZE
TRAINING = f"""
    saved = dtrain.checkpoint_dir() / "weights"
    print("found", saved.exists() and saved.read_bytes().count(7))
    if not saved.exists():
        with dtrain.checkpoint():
            saved.write_bytes(bytes([7]) * {SIZE})
        print("committed")
        {{then}}
        time.sleep(600)
"""
PREEMPTED = TRAINING.format(then="os.kill(os.getppid(), 9)")


@pytest.fixture
def bucket(monkeypatch):
    with s3_server() as variables:
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        yield f"s3://{BUCKET}/staging"


@pytest.fixture
def head_folder(backend, request):
    """Returns a function that finds a job's folder on the cluster's head."""
    cluster = request.getfixturevalue("shared_ray" if backend.flags["backend"] == "ray" else "dask_cluster")

    def find(attempt_id):
        archives = paths_under(cluster.folder, "job.tar")
        return next(path.parent for path in archives if path.parent.name.endswith(attempt_id))

    return find


def found_by(job):
    return re.findall(r"found (\w+)", job.wait().logs(0))


def came_by_reference(folder):
    """The controller adds such files after all that the submitting machine has packed."""
    with tarfile.open(folder / "job.tar") as archive:
        return archive.getnames()[-1].startswith("bundle/checkpoints/files/")


def references_in(staging, attempt_id):
    return list(json.loads((storage.Location(staging) / "dtrain/uses" / attempt_id).read())["blobs"].values())


def test_on_a_cloud_a_checkpoint_is_never_uploaded_again_and_stays_while_it_is_needed(
    vertex, project, monkeypatch, tmp_path
):
    staging = vertex.flags["staging"]
    # After SIGKILL, a cloud node's last lines may never be uploaded.
    first = submit(TRAINING.format(then="os.kill(os.getppid(), 15)"), retries=1, **vertex.flags)
    assert found_by(first) == ["False", str(SIZE)]
    [key] = references_in(staging, f"{first.id}-2")
    assert key.startswith(f"jobs/{first.id}/out/checkpoints/")

    second = submit(PREEMPTED, resume=first.id, **vertex.flags)
    assert found_by(second) == [str(SIZE)]
    assert not (storage.Location(staging) / "dtrain/blobs").exists()
    [key] = references_in(staging, second.id)
    first.delete()
    assert [name for name in storage.Location(staging).sizes() if first.id in name] == [f"dtrain/{key}"]

    with monkeypatch.context() as patch:
        patch.setenv("DTRAIN_HOME", str(tmp_path / "another machine"))
        third = submit(PREEMPTED, resume=second.id, **vertex.flags)
        assert found_by(third) == [str(SIZE)]
        third.delete()
    second.delete()
    assert storage.Location(staging).sizes() == {}


@pytest.mark.parametrize("backend", [RAY, DASK], indirect=True)
def test_a_checkpoint_on_the_head_passes_by_reference_or_else_is_sent_again(backend, head_folder):
    first = submit(PREEMPTED, retries=1, **backend.flags)
    assert found_by(first) == ["False", str(SIZE)]
    assert came_by_reference(head_folder(f"{first.id}-2"))
    second = submit(PREEMPTED, resume=first.id, **backend.flags)
    assert found_by(second) == [str(SIZE)] and came_by_reference(head_folder(second.id))

    for attempt_id in (first.id, f"{first.id}-2"):  # as a `delete` does that is under way
        shutil.rmtree(head_folder(attempt_id))
    third = submit(PREEMPTED, resume=first.id, new=True, **backend.flags)
    assert found_by(third) == [str(SIZE)] and not came_by_reference(head_folder(third.id))


@pytest.mark.parametrize("backend", ["vertex", RAY, DASK], indirect=True)
def test_a_staged_checkpoint_comes_to_this_machine_only_as_the_job_ends(backend, bucket, project, store):
    gate = Gate(project)
    job = submit(f"{PREEMPTED}    {gate.code}", retries=1, **{"staging": bucket, **backend.flags})
    until(lambda: f"found {SIZE}" in job.logs() or job.error)
    assert list(paths_under(store.folder(job.id).path, hashlib.sha256(WEIGHTS).hexdigest())) == []
    kill_follower(job.id)
    job.cancel()
    assert (job.download(project / "got") / "checkpoints/weights").read_bytes() == WEIGHTS

    job = submit(TRAINING.format(then="raise KeyError"), retries=1, **{"staging": bucket, **backend.flags})
    assert "KeyError" in failure_of(job)  # which is not retried
    assert (job.download(project / "failed") / "checkpoints/weights").read_bytes() == WEIGHTS


@pytest.mark.xdist_group("azure")
def test_a_cancel_between_attempts_keeps_the_checkpoint(on_azure, project, monkeypatch):
    gate = on_azure.gate(project)
    monkeypatch.setenv("API_KEY", "only the first follower has this")
    code = f"    print('up')\n    {gate.code}{PREEMPTED}"
    job = submit(code, retries=1, secret="API_KEY", **on_azure.flags)
    until(job.logs)
    kill_follower(job.id)
    monkeypatch.delenv("API_KEY")
    gate.open()
    until(lambda: "needs API_KEY" in command("status", job.id, check=False).stdout)
    job.cancel()  # staging takes only the workspace's signatures, which this follower has yet to ask for
    assert (job.download(project / "got") / "checkpoints/weights").read_bytes() == WEIGHTS


@contextlib.contextmanager
def replaceable_dask(tmp_path):
    """Yields a cluster's flags, and a function that puts a new cluster in its place."""
    with DaskCluster(tmp_path / "old", tls=False) as old, DaskCluster(tmp_path / "new", tls=False) as new:

        def use(cluster):
            write("scheduler.json", json.dumps({"address": cluster.add_worker("a").wait().address}))

        use(old)
        yield (
            {"backend": "dask", "scheduler_file": "scheduler.json"},
            lambda: old.kill("scheduler") or use(new),
        )


@contextlib.contextmanager
def replaceable_ray(tmp_path):
    old, new = RayCluster(), RayCluster()
    with contextlib.ExitStack() as stack, Ingress(old.dashboard_port) as ingress:

        def use(cluster):
            stack.callback(cluster.stop)
            cluster.start_head().wait()
            ingress.target = cluster.dashboard_port

        use(old)
        yield {"backend": "ray", "address": ingress.url, "poll": 0.5}, lambda: old.stop() or use(new)


@pytest.mark.parametrize("cluster", [replaceable_dask, replaceable_ray])
def test_with_staging_a_checkpoint_outlives_the_head(cluster, project, bucket, tmp_path):
    committed, gate = tmp_path / "committed", Gate(project)
    code = TRAINING.format(then=f"open({str(committed)!r}, 'w').close()")
    with cluster(tmp_path) as (flags, replace_head):
        job = submit(f"    print('up')\n    {gate.code}{code}", retries=1, staging=bucket, **flags)
        until(job.logs)
        kill_follower(job.id)
        gate.open()
        until(committed.exists)
        replace_head()
        assert found_by(job)[-1] == str(SIZE)
        [key] = references_in(bucket, f"{job.id}-2")
        assert key.startswith(f"jobs/{job.id}/out/checkpoints/")
        job.delete()
    assert storage.Location(bucket).sizes() == {}


@pytest.mark.parametrize("backend", [RAY, DASK], indirect=True)
def test_files_of_any_name_size_and_mode_come_through_the_head(backend, project):
    files = {"empty": 0, "a [1]*?.txt": 40_000, "large": 17 << 20, os.fsdecode(b"caf\xe9"): 40_000}
    files |= {f"many/{number}": number for number in range(300)}
    code = f"""
        os.mkdir(folder := dtrain.output_dir() / "many")
        for name, size in {files!r}.items():
            (folder.parent / name).write_bytes(b"x" * size)
        os.chmod(folder.parent / "large", 0o755)
    """
    job = submit(code, **backend.flags).wait()
    got = job.download(project / "got")
    assert {name: (got / name).stat().st_size for name in job.artifacts()} == files
    assert [bool((got / name).stat().st_mode & 0o100) for name in ("large", "empty")] == [True, False]


@pytest.mark.xdist_group("dask")
def test_the_last_lines_of_a_killed_agent_arrive(on_dask):
    code = """
        import glob
        time.sleep(8)  # by now events are sent at intervals
        print("the last line")
        logs = glob.glob(f"{dtrain.output_dir()}/../../out/events/*/*.jsonl")
        while "the last line" not in open(logs[0]).read():
            pass
        os.kill(os.getppid(), 9)
    """
    job = submit(code, **on_dask.flags)
    assert "was killed by signal 9" in failure_of(job)
    assert job.logs(0) == "the last line\n"


@pytest.mark.xdist_group("dask")
def test_an_adopted_job_whose_keep_ran_out_is_not_taken_for_interrupted(
    on_dask, dask_cluster, project, monkeypatch, tmp_path
):
    gate = Gate(project)
    job = submit(f"print('up')\n{gate.code}", keep="0.1s", **on_dask.flags)
    until(job.logs)
    monkeypatch.setenv("DTRAIN_HOME", str(tmp_path / "another machine"))
    command("status", job.id, *dask_cluster.words)
    adopted = dtrain.get_job(job.id)
    until(adopted.logs)
    kill_follower(job.id)
    gate.open()
    until(lambda: not on_dask.leftovers(job.id))
    error = failure_of(adopted)
    assert "no longer knows the job" in error
    [outcome] = (tmp_path / "another machine").rglob("outcome.json")
    assert not json.loads(outcome.read_bytes())["interrupted"]
