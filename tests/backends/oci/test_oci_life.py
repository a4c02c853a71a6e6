"""Jobs on the stand-in for OCI, through Oracle's own SDK, while it misbehaves."""

import json
import re

import pytest

import jupyter_dtrain as dtrain
from tests.standins.oci.protocol import ApiError, new_ocid
from tests.standins.oci.rules import groups_of
from tests.support.jobs import Gate, command, failure_of, kill_follower, status, submit, until, write

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("oci")]


@pytest.fixture
def run(on_oci):
    return lambda code, *arguments, **flags: submit(code, *arguments, **{**on_oci.flags, **flags})


def groups(oracle):
    [job] = oracle.jobs
    return groups_of(job)


def states(oracle):
    return [each["lifecycleState"] for each in oracle.runs]


def secrets_of(oracle, job):
    return [name for name in oracle.objects() if name.endswith(f"dtrain/secrets/{job.id}")]


def test_settings_text_and_data_arrive(run, oracle, monkeypatch):
    awkward = """two words "quoted" 'too' $(HOME) $HOME `id` \\ é\nand a line"""
    monkeypatch.setenv("HUB_TOKEN", f"{awkward} secret")
    oracle.put("sets/a/one.txt", "copied")
    oracle.put("sets/b/two.txt", "mounted")
    write("local/three.txt", "uploaded")
    job = run(
        """
        print(*(open(name).read() for name in ("a/one.txt", "b/two.txt", "local/three.txt")))
        open("a/one.txt", "w").write("changed")
        open("new/four.txt", "w").write("kept")
        seen = [*sys.argv[1:], os.environ["PLAIN"], os.environ["HUB_TOKEN"][::-1]]
        places = [os.getcwd(), __import__("tempfile").gettempdir(), os.environ["XDG_CACHE_HOME"]]
        assert all("/home/datascience/" in place for place in places), places
        assert not {"DTRAIN_KEY", "DTRAIN_TOKEN"} & os.environ.keys()
        """,
        awkward,
        env={"PLAIN": awkward},
        secret="HUB_TOKEN",
        pull="seen",
        data=[f"a={oracle.uri}/sets/a", "local"],
        mount=[f"b={oracle.uri}/sets/b", f"new={oracle.uri}/not/yet"],
        machine="VM.Standard3.Flex",
        cpus=3,
        memory="48G",
        disk="200G",
        subnet=oracle.subnet,
        log_group=oracle.log_group,
        log=oracle.log,
        conda="pytorch28_p312_gpu_x86_64_v1",
    )
    assert job.result("seen") == [awkward, awkward, f"{awkward} secret"[::-1]]
    assert (job.logs(0), job.artifacts()) == ("copied mounted uploaded\n", ["a/one.txt"])
    assert (oracle.get("sets/a/one.txt"), oracle.get("not/yet/four.txt")) == ("copied", "kept")
    [group] = groups(oracle)
    assert group["jobInfrastructureConfigurationDetails"] == {
        "jobInfrastructureType": "STANDALONE",
        "subnetId": oracle.subnet,
        "shapeName": "VM.Standard3.Flex",
        "blockStorageSizeInGBs": 200,
        "jobShapeConfigDetails": {"ocpus": 3, "memoryInGBs": 48},
    }
    assert (
        group["jobConfigurationDetails"]["environmentVariables"]["CONDA_ENV_SLUG"]
        == "pytorch28_p312_gpu_x86_64_v1"
    )
    assert oracle.runs[0]["logDetails"]["logId"] == oracle.log
    assert {kind for _, kind in oracle.calls} == {"api_key"}
    assert "search_logs" not in dict(oracle.calls)


def test_a_session_token_and_a_published_conda_pack(run, oracle):
    oracle.put("packs/mine", "an environment")
    job = run("print('ran')", auth="session-token", oci_profile="SESSION", conda=f"{oracle.uri}/packs/mine")
    assert job.wait().logs(0) == "ran\n"
    variables = groups(oracle)[0]["jobConfigurationDetails"]["environmentVariables"]
    assert (variables["CONDA_ENV_TYPE"], variables["CONDA_ENV_OBJECT_NAME"]) == ("published", "packs/mine")
    job.delete()
    assert {kind for _, kind in oracle.calls} == {"security_token"}


def test_a_resource_principal_and_a_baked_image(run, oracle, base_image, monkeypatch):
    for name, value in oracle.identity.resource_principal().items():
        monkeypatch.setenv(name, value)
    repository = f"{base_image.partition('/')[0]}/jobs"
    flags = {"package": "image", "image": base_image, "image_repo": repository}
    job = run("print(dtrain.rank())", nodes=2, auth="resource-principal", subnet=oracle.subnet, **flags)
    assert job.wait().logs(1) == "1\n"
    assert groups(oracle)[0]["jobEnvironmentConfigurationDetails"]["image"].startswith(repository)
    assert {kind for _, kind in oracle.calls} == {"resource_principal"}


def test_a_running_dask_cluster_shows_its_scheduler_and_syncs_its_outputs(run, oracle, project):
    gate = Gate(project)
    job = run(
        f"""
        (dtrain.output_dir() / "early.txt").write_text(os.environ["SCHEDULER_PORT"])
        {gate.code}
        (dtrain.output_dir() / "late.txt").write_text("at the end")
        """,
        framework="dask",
        nodes=2,
        procs=1,
        sync_to=f"{oracle.uri}/synced",
        sync_every="1s",
    )
    early = f"synced/{job.id}/early.txt"
    until(lambda: early in oracle.objects("synced/") or job.state == "failed")
    port = oracle.get(early)
    until(lambda: f":{port}" in json.dumps(status(job)))
    shown = command("status", job.id).stdout
    assert all(fact in shown for fact in (f":{port}", "VM.Standard.E4.Flex", oracle.runs[0]["id"])), shown
    gate.open()
    assert job.wait().artifacts() == ["early.txt", "late.txt"]
    assert oracle.get(f"synced/{job.id}/late.txt") == "at the end"


def test_a_lost_reply_to_each_create_makes_one_job_and_one_run(run, oracle):
    oracle.faults.lose_replies += ["create_job", "create_job_artifact", "create_job_run"]
    assert run("print('once')").wait().logs() == "[rank 0] once\n"
    assert (oracle.faults.lose_replies, len(oracle.science.jobs), states(oracle)) == ([], 1, ["SUCCEEDED"])


def test_cancel_reaches_a_queued_run(run, oracle):
    oracle.faults.queued = True
    job = run("pass")
    until(lambda: states(oracle) == ["ACCEPTED"])
    assert job.state == "pending"
    assert len(secrets_of(oracle, job)) == 1
    job.cancel()
    assert (job.state, states(oracle), secrets_of(oracle, job)) == ("cancelled", ["CANCELED"], [])


@pytest.mark.not_preloaded
def test_any_machines_list_removes_the_secrets_that_an_ended_job_has_left(
    run, oracle, on_oci, monkeypatch, tmp_path
):
    oracle.faults.queued = True
    job = run("pass")
    until(lambda: states(oracle) == ["ACCEPTED"])
    kill_follower(job.id)
    where = [f"--{key}={on_oci.flags[key]}" for key in on_oci.where]
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("DTRAIN_HOME", str(tmp_path / "another machine"))
        command("list", *where)
        assert len(secrets_of(oracle, job)) == 1
        oracle.science.runs[oracle.runs[0]["id"]].cancel()  # as in the console
        until(lambda: states(oracle) == ["CANCELED"])
        command("list", *where)
    assert secrets_of(oracle, job) == []


def test_a_job_ends_only_once_its_mount_has_uploaded_its_files(run, oracle, store):
    oracle.storage.unsent = r"/late\.txt$"
    job = run("open('late.txt', 'w').write('whole')", poll=0.5)
    until(lambda: "still lacks artifacts/0/work/late.txt" in store.folder(job.id).snapshot().activity)
    oracle.storage.unsent = None
    assert job.wait().artifacts() == ["late.txt"]


def test_a_job_whose_files_never_arrive_has_not_succeeded(run, oracle):
    oracle.storage.unsent = r"/lost\.txt$"
    job = run("open('lost.txt', 'w').write('whole'); open('kept.txt', 'w').write('whole')", poll=0.02)
    assert re.search(r"never reached oci://\S+: artifacts/0/work/lost.txt \(node 0\)\n", failure_of(job))
    assert job.artifacts() == ["kept.txt"]


def test_pools_of_two_shapes_become_node_groups(run, oracle):
    job = run("print(dtrain.rank())", nodes=1, pool="evaluator:machine=VM.Standard2.4").wait()
    assert [group["jobInfrastructureConfigurationDetails"]["shapeName"] for group in groups(oracle)] == [
        "VM.Standard.E4.Flex",
        "VM.Standard2.4",
    ]
    assert job.logs(0) == "0\n"


def test_a_lost_node_fails_the_job(run, oracle):
    job = run("print('up'); time.sleep(600)", nodes=2)
    until(lambda: job.logs().count("up") == 2)
    oracle.science.runs[oracle.runs[0]["id"]].lose_node(1)
    error = failure_of(job)
    assert "node 1" in error or "137" in error, error


def test_a_node_that_cannot_start_says_why_without_a_log(run, oracle):
    error = failure_of(run("pass", nodes=2, python="/no-such-python"))
    assert "could not run /no-such-python" in error and "--python" in error, error
    assert states(oracle) in (["FAILED"], ["CANCELED"])


def test_a_late_log_explains_a_node_that_never_started(run, oracle, base_image):
    oracle.faults.log_delay = 2
    error = failure_of(run("pass", log_group=oracle.log_group, image=base_image, python="/no-such-python"))
    assert "no-such-python" in error.partition("The end of its log:")[2], error


REFUSED_ARTIFACT = {"create_job_artifact": ApiError(400, "InvalidParameter", "The artifact is unwelcome.")}
REFUSALS = {
    "wrong key": ({}, {"oci_profile": "WRONG_KEY"}, ["credentials", "fingerprint"]),
    "expired session": ({}, {"auth": "session-token", "oci_profile": "EXPIRED"}, ["oci session"]),
    "unknown shape": ({}, {"machine": "VM.Standard9.4"}, ["VM.Standard9.4", "VM.Standard2.4"]),
    "no quota": ({"node_limit": 1}, {"nodes": 2}, ["limit", "ds-standard-core-count"]),
    "another's project": ({}, {"project": new_ocid("datascienceproject")}, ["project"]),
    "another's subnet": ({}, {"subnet": new_ocid("subnet"), "nodes": 2}, ["each OCID"]),
    "no bucket": ({}, {"staging": "oci://absent@standin"}, ["no bucket absent"]),
    "no data": ({}, {"data": "x=oci://bucket@standin/absent"}, ["nothing at oci://bucket@standin/absent"]),
    "refused artifact": ({"refuse": REFUSED_ARTIFACT}, {}, ["The artifact is unwelcome."]),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_a_failed_submit_names_its_cause_and_leaves_nothing(run, oracle, on_oci, case):
    faults, flags, said = REFUSALS[case]
    vars(oracle.faults).update(faults)
    error = failure_of(job := run("pass", **flags))
    assert all(part in error for part in said), error
    assert (oracle.jobs, oracle.runs, on_oci.leftovers(job.id)) == ([], [], [])


def test_a_lack_of_machines_is_named(run, oracle):
    oracle.faults.no_capacity = True
    assert "Out of host capacity" in failure_of(run("pass"))


def test_a_malformed_ocid_is_refused_before_any_call(run, oracle):
    with pytest.raises(dtrain.DTrainError, match=r"subnet .*malformed OCID.*ocid1\.subnet"):
        run("pass", subnet="ocid.subnet")
    assert oracle.calls == []


def test_doctor(on_oci):
    where = [f"--{flag}={value}" for flag, value in on_oci.flags.items()]
    printed = command("doctor", *where).stdout
    assert all(f"✓ oci: {subject}" in printed for subject in ("credentials", "project", "bucket")), printed
    assert "✗ oci: " in command("doctor", *where, "--oci-profile=WRONG_KEY", check=False).stdout
    printed = command("doctor", *where, "--staging=oci://absent@standin", check=False).stdout
    assert "oci os bucket create" in printed


def test_a_conflict_that_lasts_fails_the_job(run, oracle):
    oracle.faults.refuse["create_job_run"] = ApiError(409, "Conflict", "The project is being moved.")
    job = run("pass", poll=0.02)
    assert "The project is being moved" in failure_of(job)
    assert [name for name in oracle.objects() if job.id in name] == []
    assert [each["lifecycleState"] for each in oracle.jobs] in ([], ["DELETED"])
