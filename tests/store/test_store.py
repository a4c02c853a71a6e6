"""The store under strain: damage, a full disk, and followers that die, freeze or are elsewhere."""

import json
import os
import shutil
import stat
import subprocess

import psutil
import pytest

import jupyter_dtrain as dtrain
from jupyter_dtrain.follower import supervisor
from jupyter_dtrain.locks import Lock
from tests.support.jobs import (
    COMMAND,
    Gate,
    command,
    follower_pid,
    kill_follower,
    processes_of,
    require,
    submit,
    until,
    write,
)

pytestmark = pytest.mark.usefixtures("project")


def test_it_is_private_and_versioned(store):
    folder = store.folder(submit("pass").wait().id).path
    assert {stat.S_IMODE(path.stat().st_mode) for path in (store.home, folder)} == {0o700}
    record = json.loads((folder / "job.json").read_text())
    (folder / "job.json").write_text(json.dumps(record | {"format": record["format"] + 1}))
    assert "made by a newer jupyter-dtrain" in command("status", folder.name, check=False).stderr


@pytest.mark.parametrize("file", ["job.json", "state.json"])
@pytest.mark.parametrize("content", [None, b"", b"[]", b'{"format": 1}', b"\0\xff"])
def test_a_damaged_job_is_named_and_harms_no_other(store, file, content):
    damaged, sound = submit("pass").wait(), submit("pass").wait()
    path = store.folder(damaged.id).path / file
    path.unlink() if content is None else path.write_bytes(content)

    with pytest.raises(dtrain.DTrainError, match=rf"is damaged: .*{file}.*dtrain delete {damaged.id}"):
        dtrain.get_job(damaged.id).wait()
    listed = command("list", "--json")
    assert [job["id"] for job in json.loads(listed.stdout)] == [sound.id]
    assert f"Job {damaged.id} is damaged" in listed.stderr
    dtrain.get_job(damaged.id).delete()
    assert store.ids() == [sound.id]


def test_damage_in_the_log_costs_only_that_part(store):
    job = submit("print('kept')").wait()
    [segment] = store.folder(job.id).paths.out.glob("events/*/*.jsonl")
    segment.write_bytes(b"\0\0garbage\n" + segment.read_bytes())
    assert job.logs() == "[node 0] [a part of this log is damaged on disk]\n[rank 0] kept\n"


def test_removing_a_running_jobs_folder_ends_its_processes(store):
    job = submit("print('up'); time.sleep(600)")
    until(job.logs)
    shutil.rmtree(store.folder(job.id).path, ignore_errors=True)
    until(lambda: not processes_of(job))


@pytest.fixture
def on_a_small_disk(tmp_path):
    """Runs a shell script with the job store on a 12 MB disk."""
    unshare = [
        require("unshare", "apt-get install util-linux"),
        "--mount",
        *["--map-root-user"] * bool(os.geteuid()),
    ]
    (tmp_path / "disk").mkdir()
    start = (
        f"mount -t tmpfs -o size=12m tmpfs {tmp_path}/disk || exit\n"
        f"export DTRAIN_HOME={tmp_path}/disk/store\n"
        f'dtrain() {{ {" ".join(COMMAND)} "$@"; }}\n'
    )
    if subprocess.run([*unshare, "sh", "-c", start], capture_output=True).returncode:
        pytest.skip("needs a private mount. Allow it with: sysctl kernel.unprivileged_userns_clone=1")
    return lambda script: subprocess.run(
        [*unshare, "sh", "-c", start + script], capture_output=True, text=True, stdin=subprocess.DEVNULL
    )


def test_a_full_disk_refuses_a_submit_and_harms_no_other_job(on_a_small_disk):
    write("train.py", "print('kept')")
    done = on_a_small_disk(
        """
        dtrain submit train.py --name first >/dev/null 2>&1
        cat /dev/zero > $DTRAIN_HOME/../filler 2>/dev/null
        dtrain submit train.py
        dtrain logs first && dtrain delete first && dtrain list
        """
    )
    assert "is full. Free some space" in done.stderr
    assert "Traceback" not in done.stderr
    assert done.stdout.startswith("[rank 0] kept\nDeleted job")
    assert done.stdout.endswith("There are no jobs yet.\n")


def test_a_job_that_fills_the_disk_fails_and_says_so(on_a_small_disk):
    write("train.py", "while True: print('x' * 1000)")
    done = on_a_small_disk("dtrain submit train.py --detach && dtrain wait >/dev/null; dtrain status --json")
    assert "No space left on device" in done.stderr
    assert '"state": "failed"' in done.stdout


def test_a_frozen_follower_is_replaced(store, project):
    gate = Gate(project)
    job = submit(gate.code)
    until(lambda: job.state == "running")
    (follower := psutil.Process(follower_pid(job.id))).suspend()
    until(lambda: follower.status() == psutil.STATUS_STOPPED)  # till then it may still beat
    os.utime(store.folder(job.id).heartbeat, (0, 0))
    gate.open()
    assert job.wait(timeout=60).state == "succeeded"


def test_a_follower_on_another_host_is_respected_while_it_beats(store):
    job = submit("time.sleep(600)")
    folder = store.folder(job.id)
    kill_follower(job.id)
    folder.heartbeat.write_text(json.dumps(json.loads(folder.heartbeat.read_text()) | {"host": "elsewhere"}))
    command("list")
    assert not folder.follower_lock().held()
    os.utime(folder.heartbeat, (0, 0))
    command("list")
    assert folder.follower_lock().held()


def test_only_so_many_followers_start_at_once(store):
    job = submit("time.sleep(600)")
    folder = store.folder(job.id)
    kill_follower(job.id)
    slots = [
        Lock(folder.path.parent / f".starting-{number}.lock") for number in range(supervisor._MOST_STARTING)
    ]
    assert all(slot.acquire() for slot in slots)
    command("list")
    assert not folder.follower_lock().held()
    for slot in slots:
        slot.close()
    job.cancel()
    assert job.state == "cancelled"


def test_a_wait_says_why_followers_keep_exiting(store):
    job = submit("time.sleep(600)")
    kill_follower(job.id)
    record = store.folder(job.id).path / "job.json"
    record.write_text(record.read_text().replace("jupyter_dtrain.backends.local", "uninstalled"))
    with pytest.raises(dtrain.DTrainError, match=r"can't be followed: .*No module named 'uninstalled'"):
        job.wait()


def test_deleting_a_damaged_job_ends_its_processes(store):
    job = submit("print('up'); time.sleep(600)")
    until(job.logs)
    kill_follower(job.id)
    store.folder(job.id).paths.launch.write_text("{")
    command("delete", job.id)
    until(lambda: not processes_of(job))
