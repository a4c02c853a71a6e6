"""What is known without an account or a network: the request for each shape, refusals and warnings."""

import ctypes.util
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from jupyter_dtrain.backends.azure import AzureBackend, bootstrap, errors
from jupyter_dtrain.backends.azure.client import serverless_identity
from jupyter_dtrain.backends.azure.options import AzureOptions, Scope
from jupyter_dtrain.errors import Refused
from jupyter_dtrain.spec import JobSpec, Pool
from jupyter_dtrain.storage import StorageError
from jupyter_dtrain.storage.azure_access import Container
from jupyter_dtrain.views.cli import main
from tests.support.jobs import write
from tests.support.plans import assert_golden, request_in

pytestmark = pytest.mark.usefixtures("project")

SUBSCRIPTION = "00000000-0000-0000-0000-000000000001"
WHERE = f"--backend azure --subscription {SUBSCRIPTION} --resource-group research --workspace vision"
SUBMIT = "submit train.py"
SHAPES = {
    "serverless": SUBMIT,
    "spot-gpus": f"{SUBMIT} --framework torch --nodes 3 --accelerator T4:4 --spot --timeout 2h",
    "on-a-cluster": f"{SUBMIT} --framework mpi --nodes 2 --procs 4 --cluster big --python '/my env/python'",
    "stores": (
        f"{SUBMIT} --staging az://jobs@acct/team --data 'a=az://sets@acct/a b' --data b=az://sets@acct/b "
        "--mount nfs=azfile://nfs@acct --identity user"
    ),
    "image": f"{SUBMIT} --package image --image-repo my.azurecr.io/job --secret HUB_TOKEN --experiment net",
    "cluster": "cluster up trainers --accelerator A100:8 --min-nodes 1 --max-nodes 4 --idle-time 10m --spot",
}


@pytest.fixture
def dry_run(capsys, monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "swordfish-0123")
    write("train.py", "pass")

    def run(words, where=WHERE):
        main([*shlex.split(f"{words} {where}"), "--dry-run"])
        return "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("shape", SHAPES)
def test_the_request_for_each_shape(dry_run, shape):
    request = request_in(dry_run(SHAPES[shape]))
    job_id = request["job"]["tags"]["dtrain-id"] if "job" in request else None
    assert_golden(Path(__file__).with_name("requests") / f"{shape}.json", request, job_id)


def test_a_dry_run_needs_no_workspace_and_imports_no_sdk(dry_run):
    code = "import sys; from jupyter_dtrain.views.cli import main; main(sys.argv[1:]); print(*sys.modules)"
    words = [*SUBMIT.split(), "--dry-run", "--backend", "azure", "--mount", "nfs=azfile://nfs@acct"]
    printed = subprocess.check_output([sys.executable, "-c", code, *words], text=True)
    loaded = printed.splitlines()[-1].split()
    assert "/workspaces/<workspace>" in printed
    assert "jupyter_dtrain.backends.azure.request" in loaded
    assert {"azure.ai.ml", "azure.core", "azure.identity", "requests"}.isdisjoint(loaded)


def test_a_submit_needs_a_workspace(dry_run, capsys):
    assert main([*SUBMIT.split(), "--backend", "azure", "--workspace", "vision"])
    assert "Add --subscription, --resource-group, or put" in capsys.readouterr().err


def test_the_workspace_comes_from_the_nearest_config_that_is_one(dry_run, monkeypatch):
    config = {"subscription_id": SUBSCRIPTION, "resource_group": "lab", "workspace_name": "speech"}
    write(".azureml/config.json", "\ufeff" + json.dumps(config))
    write("model/config.json", '{"hidden_size": 8}')
    monkeypatch.chdir("model")
    assert AzureOptions().scope() == Scope(SUBSCRIPTION, "lab", "speech")
    assert AzureOptions(workspace="other").scope() == Scope(SUBSCRIPTION, "lab", "other")
    place = AzureBackend(AzureOptions(max_nodes=4)).cluster_options({"max_nodes": 4})
    assert place == {"subscription": SUBSCRIPTION, "resource_group": "lab", "workspace": "speech"}
    write("config.json", json.dumps(config | {"resource_group": "a/b"}))
    assert "config.json: resource_group: expected" in dry_run("submit ../train.py", "--backend azure")
    assert "is missing, or is not" in dry_run(
        "submit ../train.py", "--backend azure --workspace-config no.json"
    )


@pytest.mark.parametrize(
    ("flags", "size", "shape"),
    [
        ("--accelerator gpu", "Standard_NC4as_T4_v3", "1 node × 1 proc"),
        ("--accelerator gpu:2", "Standard_NC48ads_A100_v4", "1 node × 2 procs"),
        ("--accelerator T4 --memory 60G", "Standard_NC16as_T4_v3", "1 node × 1 proc"),
        ("--cpus 20", "Standard_F32s_v2", "1 node × 1 proc"),
        ("--machine standard_nd96asr_v4 --nodes 2", "Standard_ND96asr_v4", "2 nodes × 8 procs"),
        ("--machine Standard_NC9_v9 --accelerator gpu:3", "Standard_NC9_v9", "1 node × 3 procs"),
    ],
)
def test_the_size_and_the_ranks_follow_from_the_flags(dry_run, flags, size, shape):
    printed = dry_run(f"{SUBMIT} {flags}")
    assert request_in(printed)["job"]["resources"]["instance_type"] == size
    assert f"shape      {shape}\n" in printed
    assert ("is not in our table" in printed) == size.endswith("v9")


def test_every_offer_of_the_panel_is_accepted_as_it_is():
    backend = AzureBackend(AzureOptions())
    pools = [
        Pool("primary", machine=each.machine, accelerator=each.accelerator)
        for each in backend.catalogue("primary")
    ]
    assert len(pools) > 20
    assert [backend.fill_in(JobSpec(), [pool])[0] for pool in pools] == pools


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (f"{SUBMIT} --disk 200G", "--disk"),
        (f"{SUBMIT} --secret KEY=vault-key", "the reference in --secret KEY"),
        (f"{SUBMIT} --package sdist", "Azure runs a bundle or an image"),
        (f"{SUBMIT} --accelerator A100:3", "no VM size that we know has A100:3. Choose from T4:1"),
        (f"{SUBMIT} --machine n1-standard-4", "n1-standard-4 is no VM size"),
        (f"{SUBMIT} --machine Standard_D4s_v3 --accelerator T4", "has 4 cores, 16 GiB and no GPU"),
        (f"{SUBMIT} --memory 9T", "Ask for less"),
        (f"{SUBMIT} --nodes 2 --pool primary:accelerator=T4", "all nodes of a job have one VM size"),
        (f"{SUBMIT} --staging gs://bucket", "on Azure it is a blob container"),
        (f"{SUBMIT} --staging az://jobs", "az://jobs names no storage account"),
        (f"{SUBMIT} --staging 'az://jobs@acct/a b'", "keep its folders' names"),
        (f"{SUBMIT} --data a=az://My_Sets@acct/a", "A container's name has 3 to 63"),
        (f"{SUBMIT} --python '/${{{{inputs.a}}}}'", "a path without braces"),
        (f"{SUBMIT} --endpoint http://127.0.0.1:1", "expected an https:// address"),
        (f"{SUBMIT} --token-file nowhere", "/nowhere. Check the path"),
        ("cluster up 1st", "with a letter first"),
        ("cluster up trainers --min-nodes 3 --max-nodes 2", "--min-nodes 3 is more than --max-nodes 2"),
    ],
)
def test_what_azure_cannot_do_is_refused(dry_run, words, said):
    printed = dry_run(words)
    assert said in printed
    assert "Request to" not in printed


def test_a_key_goes_only_to_its_own_account(monkeypatch):
    settings = "AccountName=mine;AccountKey=bXlrZXk=;EndpointSuffix=core.usgovcloudapi.net"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", settings)
    own, other = Container.of("azfile://nfs/a"), Container.of("az://sets@theirs.dfs.core.windows.net/a")
    assert (own.key(), own.endpoint) == ("bXlrZXk=", "https://mine.file.core.usgovcloudapi.net")
    assert (other.key(), other.endpoint) == (None, "https://theirs.blob.core.windows.net")
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", "AccountName=mine;AccountKey=bXlrZXk")
    with pytest.raises(StorageError, match="The key for mine is cut short"):
        own.key()


@pytest.mark.parametrize(
    ("cloud", "suffix"),
    [
        ("AzureCloud", "core.windows.net"),
        ("AzureChinaCloud", "core.chinacloudapi.cn"),
        ("AzureUSGovernment", "core.usgovcloudapi.net"),
    ],
)
def test_a_store_is_in_the_workspaces_cloud(monkeypatch, cloud, suffix):
    monkeypatch.setenv("AZUREML_CURRENT_CLOUD", cloud)
    assert Container.of("az://sets@mine").endpoint == f"https://mine.blob.{suffix}"


def test_a_serverless_job_gets_only_an_identity_that_was_assigned_to_its_workspace():
    def chosen(clients, asked=None):
        identity = {"userAssignedIdentities": {f"/ids/{each}": {"clientId": each} for each in clients}}
        workspace = {"identity": identity, "properties": {"primaryUserAssignedIdentity": "/IDs/b"}}
        return serverless_identity(workspace, asked, "az://sets@acct")["client_id"]

    assert (chosen("ab"), chosen("ab", {"type": "managed", "client_id": "A"})) == ("b", "a")
    with pytest.raises(Refused, match=r"--identity c is not assigned(?s:.*)one of b, a"):
        chosen("ab", {"type": "managed", "client_id": "c"})
    with pytest.raises(Refused, match=r"needs one to open az://sets@acct(?s:.*)--identity user"):
        chosen("")


def test_nodes_with_infiniband_install_its_library_or_say_that_they_use_tcp(project, monkeypatch):
    def printed(apt_status):
        write("bin/apt-get", f'#!/bin/sh\necho "$@" >&2; exit {apt_status}\n').chmod(0o755)
        options = {"env": {"PATH": str(project / "bin")}, "stderr": subprocess.STDOUT, "text": True}
        return "".join(
            subprocess.check_output(each, shell=True, **options)
            for each in bootstrap.AzureBootstrap().setup_commands()
        )

    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(bootstrap, "_INFINIBAND", "devices")
    monkeypatch.setattr(ctypes.util, "find_library", lambda name: None)
    assert printed(0) == ""
    os.mkdir("devices")
    assert printed(0).endswith("libibverbs1 ibverbs-providers\n")
    assert "NCCL will use TCP" in printed(100)
    monkeypatch.setattr(ctypes.util, "find_library", lambda name: f"lib{name}.so.1")
    assert printed(0) == ""


def test_a_node_finds_data_in_the_mount_of_its_own_store():
    node = bootstrap.AzureBootstrap()
    node.args.store = [("/az/sets@acct", "/mnt/0"), ("/az/sets@acct2", "/mnt/1")]
    origins = ["/az/sets@acct2/a b/c", "/az/sets@acct", "s3://sets/a"]
    assert [node.mounted(origin) for origin in origins] == ["/mnt/1/a b/c", "/mnt/0", "s3://sets/a"]


@pytest.mark.parametrize(
    ("message", "log", "said"),
    [
        (
            "The vCPU count exceeds the remaining quota",
            [],
            "az ml compute list-usage --workspace-name vision",
        ),
        ("Process exited with status code 127", ["bash: python3: command not found"], "give --python PATH"),
        ("ScriptExecution.StreamAccess.Authentication", [], "a store could not be mounted"),
        ("Failed to pull Docker image my/own", [], "Check --image"),
        ("", ["dtrain: a node could not use staging: denied"], "a node could not use staging: denied\nCheck"),
        ("It broke", ["the last line"], "Azure says: It broke\nThe end of its log:\nthe last line"),
    ],
)
def test_a_failed_start_is_explained(message, log, said):
    assert said in errors.failure(message, log, Scope(SUBSCRIPTION, "research", "vision"))
