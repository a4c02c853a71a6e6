"""Jobs and clusters on the stand-in for Azure, through Microsoft's own SDKs."""

import json
import os
import subprocess

import pytest

from tests.support.jobs import Gate, command, failure_of, submit, until, write

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("azure")]


@pytest.fixture
def run(on_azure):
    return lambda code, *arguments, **flags: submit(code, *arguments, **{**on_azure.flags, **flags})


@pytest.fixture
def where(on_azure):
    return [f"--{flag.replace('_', '-')}={value}" for flag, value in on_azure.flags.items()]


@pytest.fixture
def refusal(where):
    def said(*words):
        done = command(*words[:1], *where, *words[1:], check=False)
        assert done.returncode
        assert "Traceback" not in done.stderr
        return done.stdout + done.stderr

    return said


def sent(azure, job):
    return azure.runs[f"dtrain-{job.id}"].properties


def unique(name):
    return f"{name}-{os.urandom(3).hex()}"


def test_a_serverless_job_from_config_json_outlives_its_signatures(azure, project, store, index, monkeypatch):
    names = {"subscription_id": azure.subscription, "resource_group": "research", "workspace_name": "lab"}
    write(project.parent / ".azureml/config.json", json.dumps(names))
    write("config.json", '{"hidden_size": 8}')  # a model's
    for words in (["init", "-q"], ["remote", "add", "origin", "https://git.example/private.git"]):
        subprocess.run(["git", *words], check=True)
    awkward = """two words "quoted" $HOME `id` ${{outputs.staging}} \\ é\nand a line"""
    monkeypatch.setenv("HUB_TOKEN", f"{awkward} secret")
    gate = Gate(project)
    azure.ml.jobs.released.clear()
    job = submit(
        "print('before', dtrain.world_size())\n"
        f"{gate.code}\n"
        "print('after')\n"
        "seen = [*sys.argv[1:], os.environ['PLAIN'], os.environ['HUB_TOKEN'][::-1]]",
        awkward,
        backend="azure",
        endpoint=azure.endpoint,
        token_file=str(azure.token_file),
        poll=0.2,
        nodes=2,
        procs=2,
        machine="Standard_D8s_v3",
        spot=True,
        experiment="trials",
        env={"PLAIN": awkward},
        secret="HUB_TOKEN",
        pull="seen",
    )
    until(lambda: store.folder(job.id).snapshot().activity == "queued")
    assert job.state == "pending"
    azure.ml.jobs.released.set()
    until(lambda: job.logs().count("before") == 4)
    azure.blobs.let_an_hour_pass()
    until(lambda: "AuthenticationFailed" in azure.blobs.refused)
    gate.open()

    assert job.result("seen") == [awkward, awkward, f"{awkward} secret"[::-1]]
    assert [job.logs(rank) for rank in range(4)] == ["before 4\nafter\n"] * 4
    asked = sent(azure, job)
    assert (asked.get("computeId"), asked["experimentName"]) == (None, "trials")
    assert (asked["resources"]["instanceType"], asked["resources"]["instanceCount"]) == ("Standard_D8s_v3", 2)
    assert asked["queueSettings"]["jobTier"] == "Spot"
    assert "private.git" not in json.dumps(asked)
    stored = [path for path in azure.blobs.root.rglob("*") if path.is_file()]
    assert not any(b"line secret" in path.read_bytes() for path in stored)


def test_a_clusters_life(run, azure, where, refusal, project):
    def cluster(*words):
        return command("cluster", *words, *where).stdout

    shape = ["--machine=Standard_D8s_v3", "--min-nodes=1", "--max-nodes=2", "--idle-time=10m", "--spot"]
    assert "Cluster trainers is ready" in cluster("up", "trainers", *shape)
    settings = azure.ml.computes.settings("trainers")
    scale = settings["scaleSettings"]
    assert (settings["vmSize"], settings["vmPriority"]) == ("STANDARD_D8S_V3", "LowPriority")
    assert (scale["minNodeCount"], scale["maxNodeCount"]) == (1, 2)
    assert scale["nodeIdleTimeBeforeScaleDown"] in ("PT10M", "PT10M0S", "PT600S")
    assert "1 to 2 × Standard_D8s_v3, low priority" in cluster("list")
    assert "the job asks for 3" in failure_of(run("pass", cluster="trainers", nodes=3))

    gate = Gate(project)
    job = run(f"print('up')\n{gate.code}", cluster="trainers", nodes=2)
    until(lambda: job.logs().count("up") == 2)
    nodes = json.loads(cluster("status", "trainers", "--json"))["nodes"]
    assert [line.split()[1:] for line in nodes] == [
        ["running", address, f"dtrain-{job.id}"] for address in ("10.0.0.4", "10.0.0.5")
    ]
    gate.open()
    assert sent(azure, job.wait())["computeId"].endswith("/computes/trainers")

    azure.ml.computes.all["theirs"] = {**azure.ml.computes.all["trainers"], "tags": {}}
    assert "was not made by jupyter-dtrain" in refusal("cluster", "down", "theirs")
    assert cluster("down", "trainers") == "Cluster trainers is down.\n"
    assert list(azure.ml.computes.all) == ["theirs"]
    assert "There is no cluster trainers" in refusal("cluster", "status", "trainers")


def test_a_cluster_without_quota_is_not_left_behind(azure, refusal):
    said = refusal("cluster", "up", "big", "--machine=Standard_NC24ads_A100_v4", "--min-nodes=1")
    assert "There is too little quota" in said
    assert azure.ml.computes.all == {}


@pytest.mark.usefixtures("azure_key")
def test_data_and_mounts_from_containers_and_shares(run, azure):
    sets, nfs, staging = (
        azure.container(unique("sets")),
        azure.share(unique("nfs")),
        azure.container("staged"),
    )
    write(sets / "a b/one.txt", "blob")
    write(nfs / "in/two.txt", "share")
    write(nfs / "out/old.txt", "mounted")
    write("local/three.txt", "uploaded")
    job = run(
        """
        names = ("a/one.txt", "b/two.txt", "out/old.txt", "local/three.txt", "prepared")
        print(*(open(name).read() for name in names))
        open("a/one.txt", "w").write("changed")
        open(f"out/from-{dtrain.rank()}", "w").write("kept")
        open(f"new/from-{dtrain.rank()}", "w").write("kept")
        """,
        nodes=2,
        data=[f"a=az://{sets.name}@labstore/a b", f"b=azfile://{nfs.name}/in", "local"],
        mount=[f"out=azfile://{nfs.name}@labstore/out", f"new=azfile://{nfs.name}@labstore/not/yet"],
        staging="az://staged@labstore/team",
        setup="cp a/one.txt prepared",
    ).wait()
    assert job.logs(0) == job.logs(1) == "blob share mounted uploaded blob\n"
    assert (sets / "a b/one.txt").read_text() == "blob"
    assert sorted(os.listdir(nfs / "out")) == ["from-0", "from-1", "old.txt"]
    assert sorted(os.listdir(nfs / "not/yet")) == ["from-0", "from-1"]
    assert [each["mode"] for each in sent(azure, job)["inputs"].values()] == ["ReadOnlyMount"]
    added = [each for name, each in azure.ml.datastores.all.items() if name.startswith("dtrain_")]
    assert sorted((each["datastoreType"], each["credentials"]["credentialsType"]) for each in added) == [
        ("AzureBlob", "None"),
        ("AzureBlob", "None"),
        ("AzureFile", "AccountKey"),
    ]
    assert sent(azure, job)["identity"]["clientId"] == azure.ml.jobs.identities[0]
    assert (staging / "team/dtrain/jobs" / job.id).is_dir()


def test_an_image_is_built_pushed_and_run_as_the_user(run, azure, base_image, project):
    from azure.identity import ClientSecretCredential

    entra = azure.entra
    principal = ClientSecretCredential(
        entra.tenant,
        entra.client_id,
        entra.client_secret,
        authority=azure.endpoint,
        disable_instance_discovery=True,
    )
    token = write(project.parent / "token", principal.get_token("https://ml.azure.com/.default").token)
    repository = f"{base_image.partition('/')[0]}/azure"
    flags = {"package": "image", "image": base_image, "image_repo": repository}
    job = run("print('from the image')", token_file=str(token), identity="user", **flags).wait()
    assert job.logs(0) == "from the image\n"
    (environment,) = azure.ml.environments.values()
    assert environment["image"].startswith(repository)
    assert "@sha256:" in environment["image"]
    assert sent(azure, job)["identity"]["identityType"] == "UserIdentity"


@pytest.mark.parametrize(
    ("token", "flags", "said"),
    [
        ({"seconds": -60}, {}, ["did not accept the credentials", "has expired", "az login"]),
        ({"role": "Reader"}, {}, ["AzureML Data Scientist"]),
        ({}, {"machine": "Standard_Z9_v9"}, ["does not offer that VM size", "Standard_Z9_v9"]),
        ({}, {"data": "a=az://azureml-blobstore@labstore/misspelt"}, ["There is nothing at", "misspelt"]),
        ({}, {"mount": "a=azfile://unknown@labstore"}, ["no datastore for", "AZURE_STORAGE_KEY"]),
    ],
    ids=["expired token", "too few rights", "unknown size", "missing data", "share without a key"],
)
def test_a_failed_submit_names_its_cause_and_leaves_nothing(run, azure, request, project, token, flags, said):
    if "role" in token:  # a reader is lent no signature
        request.getfixturevalue("azure_key")
    file = write(project.parent / "token", azure.entra.token(azure.endpoint, **token))
    job = run("pass", token_file=str(file), **flags)
    error = failure_of(job)
    assert all(part in error for part in said), error
    assert file.read_text() not in error
    assert (azure.runs, azure.ml.computes.all) == ({}, {})
    assert azure.leftovers(job.id) == []


def test_a_serverless_job_cannot_be_the_workspaces_system_assigned_identity(run, azure):
    azure.ml.jobs.identities.clear()
    assert "no user-assigned identity" in failure_of(job := run("pass", identity="managed"))
    assert azure.leftovers(job.id) == []


def test_a_job_that_may_have_been_taken_keeps_its_staging(run, azure, store):
    azure.lose_job_replies, azure.deny_job_calls = 1, True
    job = run("print('ran')")
    until(lambda: "has lapsed" in store.folder(job.id).snapshot().activity)
    azure.deny_job_calls = False
    assert job.wait().logs(0) == "ran\n"


def test_a_job_that_gets_no_quota_says_so(run):
    error = failure_of(run("pass", machine="Standard_NC24ads_A100_v4"))
    assert "There is too little quota" in error
    assert "vCPU quota of 0" in error


def test_a_node_that_cannot_start_is_explained_from_its_log(run):
    error = failure_of(run("pass", nodes=2, python="/absent/python"))
    assert "the container could not start" in error
    assert "/absent/python: No such file" in error


@pytest.mark.usefixtures("azure_key")
def test_doctor_prints_the_commands_that_create_what_is_missing(azure, where, refusal):
    printed = command("doctor", *where).stdout
    assert all(f"✓ azure: {subject}" in printed for subject in ("credentials", "workspace", "staging"))
    assert azure.leftovers("doctor") == []
    assert "az group create --name nowhere" in refusal("doctor", "--resource-group=nowhere")
    assert "az ml workspace create --name other" in refusal("doctor", "--workspace=other")
    stores = ["--staging=az://absent@labstore", "--mount=a=azfile://gone", "--data=b=az://sets@nobody"]
    printed = refusal("doctor", *stores)
    assert "az storage container create --name absent --account-name labstore" in printed
    assert "az storage share-rm create --name gone --storage-account labstore" in printed
    assert "az storage account create --name nobody --resource-group research" in printed


def test_a_kernel_loads_no_sdk_and_the_sdk_sends_no_telemetry(on_azure, azure, where, kernel):
    kernel.run(f"%%dtrain submit --wait --pull answer {' '.join(where)}\nanswer = 6 * 7")
    assert kernel.value("(answer, 'azure.core' in __import__('sys').modules)") == (42, False)
    # Only in a kernel would the SDK turn it on.
    kernel.run(f"""
        from jupyter_dtrain.backends.azure.api import Api, Scope
        with Api(Scope.at({azure.ml.id!r}), {azure.endpoint!r}, {str(azure.token_file)!r}).sdk() as client:
            client.datastores.get_default()
        from opentelemetry import trace
        from azure.ai.ml._telemetry.logging_handler import in_jupyter_notebook
        """)
    assert kernel.value("(in_jupyter_notebook(), type(trace.get_tracer_provider()).__name__)") == (
        True,
        "ProxyTracerProvider",
    )
