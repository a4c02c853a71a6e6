"""Tests what a rank gets: variables, arguments, --setup, helpers and its share of the cores."""

import os
import socket
import subprocess
import sys

import pytest

import jupyter_dtrain as dtrain
from jupyter_dtrain.runtime.protocol.environment import looks_secret
from jupyter_dtrain.runtime.system.machine import usable_cores
from tests.support.jobs import failure_of, submit, write

pytestmark = pytest.mark.usefixtures("project")


def test_framework_none_gives_processes_that_know_their_rank():
    code = """
        from jupyter_dtrain import rank, local_rank, world_size, is_primary
        print(rank(), local_rank(), world_size(), is_primary(), os.environ["RANK"])
        """
    job = submit(code, nodes=2, procs=2).wait()
    assert [job.logs(rank) for rank in range(4)] == [f"{r} {r % 2} 4 {r == 0} {r}\n" for r in range(4)]


def test_ranks_share_the_cores_unless_told_otherwise(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    code = "print(os.environ['OMP_NUM_THREADS'])"
    assert submit(code, procs=2).wait().logs(0) == f"{max(1, usable_cores() // 2)}\n"
    assert submit(code, procs=2, env={"OMP_NUM_THREADS": 7}).wait().logs(0) == "7\n"


def test_all_ranks_see_a_set_in_the_same_order():
    job = submit("print(*{str(number) for number in range(50)})", nodes=2, procs=2).wait()
    assert len({job.logs(rank) for rank in range(4)}) == 1


@pytest.mark.parametrize(
    "name",
    ["GOOGLE_APPLICATION_CREDENTIALS", "AZURE_CONFIG_DIR", "OCI_CLI_CONFIG_FILE", "REQUESTS_CA_BUNDLE"],
)
def test_a_variable_that_names_this_machines_credentials_stays_behind(monkeypatch, name):
    monkeypatch.setenv(name, "/keys/mine.json")
    assert f"${name} (describes this machine" in submit("pass", dry_run=True)


def test_arguments_stay_text():
    arguments = ["--lr", 0.1, "two words", "$(touch x); `y`"]
    assert submit("given = sys.argv[1:]", *arguments, pull="given").result("given") == list(
        map(str, arguments)
    )


def test_env_beats_env_file():
    write(".env", "A=file\nB=file")
    assert (
        submit("print(os.environ['A'], os.environ['B'])", env="B=flag", env_file=".env").wait().logs(0)
        == "file flag\n"
    )


def test_a_files_variables_reach_the_job_unstored_and_the_kernels_socket_does_not(store, monkeypatch):
    variables = {"EPOCHS": "31415926", "EMPTY": "", "HF_AUTH": "hf_" + "Zq7R" * 9}
    write(".env", "".join(f"{name}={value}\n" for name, value in variables.items()))
    write("more.env", "LOGIN=pQ4xT9bLm2Vz8KcR5nWd")
    with socket.create_server(("127.0.0.1", 0)) as server:
        for name, value in {**variables, "SERVICE": f"tcp-localhost-{server.getsockname()[1]}"}.items():
            monkeypatch.setenv(name, value)
        code = "print(*map(os.getenv, ['HF_AUTH', 'LOGIN', 'EMPTY', 'SERVICE']), os.environ['EPOCHS'][::-1])"
        plan, job = (submit(code, env_file="more.env", dry_run=dry_run) for dry_run in (True, False))
        assert job.wait().logs(0) == "*** ***  None 62951413\n"
    stored = b"".join(path.read_bytes() for path in store.home.rglob("*") if path.is_file()) + plan.encode()
    assert not [each for each in (b"31415926", b"Zq7R", b"pQ4xT9") if each in stored]
    assert submit("print(os.environ['EPOCHS'])").wait().logs(0) == "31415926\n"


def test_setup_runs_once_a_node_before_its_ranks():
    job = submit(
        "print(open('ready').read())", nodes=2, procs=2, setup="printf $DTRAIN_NODE >> ready; echo done"
    ).wait()
    assert [job.logs(rank) for rank in range(4)] == ["0\n", "0\n", "1\n", "1\n"]
    assert "[node 1] done\n" in job.logs()


def test_a_failed_setup_starts_no_rank():
    job = submit("print('ran')", nodes=2, setup="echo why; exit $DTRAIN_NODE")
    assert failure_of(job).startswith("--setup failed on node 1, code 1")
    assert "[node 1] why" in job.logs()
    assert "ran" not in job.logs()


def test_a_job_never_writes_over_the_users_files(project):
    write("notes.txt", "mine")
    job = submit("open('notes.txt', 'a').write(' changed'); open('../above.txt', 'w').close()").wait()
    assert (project / "notes.txt").read_text() == "mine"
    assert not (project.parent / "above.txt").exists()
    assert job.artifacts() == ["_parent/above.txt", "notes.txt"]


def test_python_chooses_the_ranks_interpreter(project):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", project.parent / "env"], check=True)
    assert submit("print(sys.prefix)", python="../env").wait().logs(0) == f"{project.parent / 'env'}\n"
    write("python", f'#!/bin/sh\nWRAPPED=yes exec {sys.executable} "$@"')
    (project / "python").chmod(0o755)
    assert submit("print(os.environ['WRAPPED'])", python="./python").wait().logs(0) == "yes\n"


def test_helpers_outside_a_job_are_rank_0_of_1(capsys):
    assert (dtrain.rank(), dtrain.local_rank(), dtrain.world_size(), dtrain.is_primary()) == (0, 0, 1, True)
    dtrain.log(step=2, loss=0.25)
    assert capsys.readouterr().out == "step=2 loss=0.25\n"
    assert dtrain.checkpoint_dir().parent == dtrain.output_dir()
    assert os.path.isdir(dtrain.checkpoint_dir())


def test_log_refuses_what_is_not_a_number():
    with pytest.raises(dtrain.DTrainError, match="`loss` is a list"):
        dtrain.log(loss=[1, 2])


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        ("HF_TOKEN", "hf_abcdef", True),
        ("wandb_api_key", "0123456789", True),
        ("DATABASE_URL", "postgres://me:hunter2@db/x", True),
        ("HF_AUTH", "hf_" + "Zq7R" * 9, True),
        ("PIP_INDEX_URL", "https://me:hunter2@index/simple", True),
        ("TOKENIZERS_PARALLELISM", "false", False),
        ("MAX_TOKENS", "512", False),
        ("SORT_KEY", "id", False),
        ("S3_KEY", "data/2024/train.csv", False),
        ("PAD_TOKEN", "<|pad|>", False),
        ("COSMOS_PRIMARY_KEY", "5d41402abc4b2a76", True),
        ("SIGNING_KEY", "swordfish", True),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/keys/sa.json", False),
    ],
)
def test_looks_secret(name, value, secret):
    assert looks_secret(name, value) is secret
