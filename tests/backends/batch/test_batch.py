"""Tests the parts of a batch backend that need no platform: secrets, data checks and arriving files."""

import json
import os
import random
import subprocess
import sys

import pytest

from jupyter_dtrain.backends import AttemptPaths
from jupyter_dtrain.backends.batch import missing_files
from jupyter_dtrain.backends.batch.attempt import stage_secrets
from jupyter_dtrain.backends.batch.bootstrap import Bootstrap, fault_in
from jupyter_dtrain.backends.batch.data_checks import check_data
from jupyter_dtrain.backends.batch.encryption import decrypt, encrypt, new_key
from jupyter_dtrain.backends.staging import Staging
from jupyter_dtrain.errors import Refused
from jupyter_dtrain.runtime.output.store import PathStore
from jupyter_dtrain.runtime.output.uploader import OutputUploader
from jupyter_dtrain.runtime.protocol.agent_args import Sync
from jupyter_dtrain.runtime.protocol.events import EventWriter
from jupyter_dtrain.runtime.protocol.launch import Launch, Node, Source
from tests.support.jobs import write


def test_secrets_of_any_kind_come_back_only_with_their_key():
    chance = random.Random(13)
    for count in (0, 1, 12, 200):
        values = {
            f"my.var{number}": "".join(chance.choices('a "\n$(é\udcff', k=chance.randrange(300)))
            for number in range(count)
        }
        content = encrypt(values, key := new_key())
        assert decrypt(content, key) == values
        assert b"my.var" not in content
        assert content[64:] != encrypt(values, key)[64:]
        for damaged in [(content, new_key()), (content, ""), (content[:-1], key), (b"", key)]:
            with pytest.raises(ValueError, match="does not fit"):
                decrypt(*damaged)
    assert len(encrypt({"A": "short"}, key)) == len(encrypt({"A": "long" * 50}, key))


@pytest.fixture
def paths(tmp_path):
    return AttemptPaths(
        "job", *(tmp_path / name for name in ("bundle", "launch.json", "out", "private", "cache"))
    )


@pytest.fixture
def staging(google):
    return Staging(f"gs://{google.bucket}", "job")


def test_a_second_submit_keeps_the_key_and_the_token_that_the_platform_may_have(paths, staging):
    variables, content = stage_secrets(paths, staging, {"HUB": "swordfish"}), staging.secrets.read()
    assert (stage_secrets(paths, staging, {"HUB": "swordfish"}), staging.secrets.read()) == (
        variables,
        content,
    )
    assert decrypt(content, variables["DTRAIN_KEY"]).keys() == {"HUB", "DTRAIN_TOKEN"}


class MountedJob:
    """A job in a folder that stands for mounted staging. Its agent runs the code that a test gives it."""

    def __init__(self, root):
        self.root, self.job, self.secrets, self.key = root, root / "jobs/a", root / "secrets/a", new_key()
        write(root / "uses/a", json.dumps({"blobs": {}, "data": {}}))
        write(root / "start.py", Bootstrap().as_script().decode())
        write(self.secrets, "").write_bytes(encrypt({"HUB": "swordfish"}, self.key))

    def run(self, agent="print(os.environ['HUB'])", retries=0, data=()):
        write(self.root / "bundle/lib/__main__.py", f"import os, pathlib\n{agent}")
        launch = Launch("a", "none", (Node(),), retries=retries, data=dict(data))
        write(self.job / "launch.json", launch.to_json())
        words = ["--job", self.job, "--every", "1", "--bundle", self.root / "bundle"]
        command, env = (
            [sys.executable, self.root / "start.py", *words],
            {**os.environ, "DTRAIN_KEY": self.key},
        )
        return subprocess.run(command, env=env, capture_output=True, text=True)

    def leaving(self, *names):
        """Returns an agent's code that writes those files into its mirror."""
        paths = [str(self.job / "out" / name) for name in names]
        return "\n".join(
            f"os.makedirs(os.path.dirname({path!r}), exist_ok=True); pathlib.Path({path!r}).write_text('0')"
            for path in paths
        )


@pytest.fixture
def mounted(tmp_path):
    return MountedJob(tmp_path)


def test_secrets_stay_for_a_node_that_may_be_restarted_and_go_when_it_has_ended(mounted):
    mounted.run(f"{mounted.leaving('streams/0-0-0')}\nos.kill(os.getpid(), 9)")
    assert mounted.run(f"print(os.environ['HUB'])\n{mounted.leaving('ended/0')}").stdout == "swordfish\n"
    assert not mounted.secrets.exists()
    again = mounted.run()
    assert (again.returncode, again.stdout) == (0, "")


@pytest.mark.parametrize(("left", "retries"), [("streams/0-0-0", 1), ("stop", 0)])
def test_secrets_go_once_no_restart_could_use_them(mounted, left, retries):
    mounted.run(mounted.leaving(left), retries=retries)
    assert not mounted.secrets.exists()


@pytest.mark.parametrize("copied", [False, True], ids=["mount", "data"])
def test_a_node_that_finds_no_data_fails_and_removes_the_secrets(mounted, tmp_path, copied):
    if copied:
        (tmp_path / "misspelt/marked").mkdir(parents=True)
    done = mounted.run(data={"images": Source(str(tmp_path / "misspelt"), copied)})
    assert fault_in([done.stderr]).startswith(f"there is nothing at {tmp_path}/misspelt for images\nCheck --")
    assert ((tmp_path / "misspelt").exists(), mounted.secrets.exists()) == (copied, False)
    late = mounted.run()
    assert (late.returncode, late.stdout, fault_in([late.stderr])) == (1, "", None)


def test_all_sources_that_name_nothing_are_refused_at_once(google):
    for name, text in {"sets/images/a.png": "a", "sets/marked/": "", "sets/blank.txt": ""}.items():
        google.put(name, text)

    def check(**sources):
        check_data(sources, lambda origin: f"gs://{google.bucket}/sets/{origin}")

    check(
        a=Source("images"), b=Source("marked"), c=Source("new", is_output=True), d=Source("blank.txt", True)
    )
    with pytest.raises(Refused) as refusal:
        check(a=Source("imagse"), b=Source("marked", copied=True), c=Source("image"))
    misspelt, empty, cut_short = refusal.value.problems
    assert "sets/imagse for a.\nCheck --mount. Did you mean `images`?" in misspelt
    assert empty.endswith("sets/marked for b.\nCheck --data.")
    assert f"dtrain upload FILE gs://{google.bucket}/sets/image/" in cut_short


def test_a_nodes_last_event_tells_what_has_yet_to_arrive(paths, staging, tmp_path):
    write(paths.launch, Launch("job", "none", (Node(), Node("worker"))).to_json())
    out, mount = tmp_path / "node", tmp_path / "mount"
    events, mirror = EventWriter(out, 0), OutputUploader(out, PathStore(mount, mounted=True), 0, 1, Sync(60))
    for weights in ("epoch 1", "epoch 2"):
        os.utime(write(out / "artifacts/0/work/model", weights), (0, int(weights[-1])))
        mirror.send_files()
    events.write("node", state="ended", succeeded=True, files=mirror.sent_files())
    mirror.finish(0)

    def lacking_after(uploads, succeeded=False):
        for name, content in uploads.items():
            (staging.out / name).write(content or (mount / name).read_bytes())
        staging.fetch_events(paths.out)
        return missing_files.fetch_files(paths, staging, succeeded)

    model, log = "artifacts/0/work/model", ["the end of its log"]
    assert lacking_after({"streams/0-0-0": b"\n"}) == {}  # as if both nodes were lost
    assert lacking_after({}, succeeded=True) == {0: log, 1: log}
    assert lacking_after({"ended/0": None}) == {0: log}
    assert lacking_after({"events/0-0-0/000000.jsonl": None}) == {0: [model]}
    assert lacking_after({model: b"epoch 1"}) == {0: [model]}
    assert lacking_after({model: None}) == {}
    assert (paths.out / model).read_text() == "epoch 2"
