"""Jobs on the stand-in for Vertex, through Google's own SDK, while it misbehaves."""

import json
import os
import re
from unittest import mock

import pytest

import jupyter_dtrain as dtrain
from jupyter_dtrain import storage
from jupyter_dtrain.card import render_html
from tests.support.jobs import Gate, command, failure_of, kill_follower, submit, until, write

pytestmark = pytest.mark.slow

PREBUILT = "us-docker.pkg.dev/vertex-ai/training/ray-cpu.2-47.py311:latest"
ACCOUNT = "trainer@mine.iam.gserviceaccount.com"


@pytest.fixture
def run(vertex):
    return lambda code, *arguments, **flags: submit(code, *arguments, **{**vertex.flags, **flags})


@pytest.fixture
def where(vertex):
    return [f"--{flag}={value}" for flag, value in vertex.flags.items()]


@pytest.fixture
def activity(store):
    return lambda job: store.folder(job.id).snapshot().activity


def state_on_vertex(google):
    return [job["state"].removeprefix("JOB_STATE_") for job in google.jobs]


def test_the_queue_and_the_nodes_are_shown_with_a_link(run, google, activity, store):
    google.faults.stay_queued, google.faults.hold_replicas = True, {"workerpool0-0", "workerpool1-2"}
    job = run("print(dtrain.rank(), os.environ['WORLD_SIZE'])", nodes=4, procs=2)
    until(lambda: activity(job) == "queued")
    google.faults.stay_queued = False
    until(lambda: activity(job) == "2 of 4 nodes up")
    assert job.state == "pending"
    google.faults.hold_replicas.clear()
    assert job.wait().logs(7) == "7 8\n"
    number = google.jobs[0]["name"].rpartition("/")[2]
    link = f'/agent-platform/locations/{google.region}/training/{number}?project={google.project}"'
    assert link in render_html(store.folder(job.id).snapshot())
    assert google.log_calls == []


def test_the_primary_waits_for_the_others_to_finish_writing(run):
    job = run("time.sleep(2 * dtrain.rank()); open(f'from-{dtrain.rank()}', 'w').write('x')", nodes=2).wait()
    assert job.artifacts() == ["from-0", "from-1"]


@pytest.mark.parametrize(
    "packaging",
    [{}, {"package": "sdist"}, {"package": "sdist", "image": PREBUILT}],
    ids=["bundle", "sdist", "sdist in a prebuilt image"],
)
def test_text_arrives_unchanged(run, google, monkeypatch, packaging):
    awkward = """two words "quoted" 'too' $(HOME) $$(HOME) $HOME `id` \\ é\nand a line"""
    monkeypatch.setenv("HUB_TOKEN", f"{awkward} secret")
    google.secrets[f"projects/{google.project_number}/secrets/api-key/versions/latest"] = f"{awkward} kept"
    code = (
        "seen = [*sys.argv[1:], os.environ['PLAIN'], os.environ['HUB_TOKEN'][::-1], os.environ['KEY'][::-1]]"
    )
    flags = {
        "env": {"PLAIN": awkward},
        "secret": ["HUB_TOKEN", "KEY=api-key"],
        "service_account": ACCOUNT,
        **packaging,
        "pull": "seen",
    }
    seen = run(code, awkward, "", "--x", **flags).result("seen")
    assert seen == [awkward, "", "--x", awkward, f"{awkward} secret"[::-1], f"{awkward} kept"[::-1]]
    assert not any(
        b"line secret" in google.get(name) or b"line kept" in google.get(name) for name in google.objects()
    )


def test_the_request_is_the_one_that_the_dry_run_prints(run, google):
    flags = {"nodes": 2, "accelerator": "T4:2", "pool": "reduction-server:replicas=2", "label": "team=vision"}
    planned = json.loads(run("pass", dry_run=True, **flags).partition("vertex backend")[2])["customJob"]
    job = run(
        "os.system('dpkg-query -W google-reduction-server'); print('', dtrain.world_size())", **flags
    ).wait()
    planned = json.loads(json.dumps(planned).replace(planned["labels"]["dtrain-id"], job.id))
    for pool in planned["jobSpec"]["workerPoolSpecs"][:2]:
        pool["containerSpec"]["env"] = [{"name": "DTRAIN_KEY", "value": mock.ANY}]
    assert {key: google.jobs[0][key] for key in planned} == planned
    assert job.logs(3) == "install ok installed 4\n"  # reducers are no ranks


def test_a_machine_with_rdma_gets_its_variables_for_nccl_unless_they_are_given(run):
    code = "print(os.environ['NCCL_NET'], os.environ['NCCL_CROSS_NIC'])"
    assert run(code, accelerator="H200:8", procs=1, env="NCCL_CROSS_NIC=2").wait().logs(0) == "gIB 2\n"


def test_a_bucket_outside_the_region_is_refused_before_the_upload(run, google, where):
    google.add_bucket("everywhere", "us")
    error = failure_of(run("pass", staging="gs://everywhere"))
    assert "is in us, and Vertex needs one in the job's region" in error and "--location us-central1" in error
    assert list((google.mount / "everywhere").iterdir()) == []
    assert "✗ vertex: bucket" in command("doctor", *where, "--staging=gs://everywhere", check=False).stdout


def test_data_is_copied_or_mounted_or_uploaded(run, google):
    google.put("sets/a/one.txt", "copied")
    google.put("sets/b/two.txt", "mounted")
    write("local/three.txt", "uploaded")
    sets = f"gs://{google.bucket}/sets"
    code = """
        print(*(open(name).read() for name in ("a/one.txt", "b/two.txt", "local/three.txt")))
        open("a/one.txt", "w").write("changed")
        open("new/four.txt", "w").write("kept")
        """
    job = run(code, data=[f"a={sets}/a", "local"], mount=[f"b={sets}/b", f"new={sets}/not/yet"]).wait()
    assert (job.logs(0), job.artifacts()) == ("copied mounted uploaded\n", ["a/one.txt"])
    assert (google.get("sets/a/one.txt"), google.get("sets/not/yet/four.txt")) == (b"copied", b"kept")


def test_large_files_are_uploaded_once_and_freed_with_their_last_job(run, google, vertex):
    write("big.bin", "").write_bytes(os.urandom(2 << 20))
    prefix = vertex.flags["staging"].split("/", 3)[3]
    jobs = [run(f"print({number}, len(open('big.bin', 'rb').read()))").wait() for number in (1, 2)]
    assert jobs[1].logs(0) == f"2 {2 << 20}\n"
    for job in jobs:
        assert [len(google.get(name)) > 1 << 20 for name in google.objects(prefix)].count(True) == 1
        job.delete()
    assert (google.objects(prefix), google.jobs) == ([], [])


def test_a_bundle_that_cannot_load_is_never_launched(kernel, google, where):
    kernel.run("class Brittle:\n    def __setstate__(self, state): raise RuntimeError('no reload')")
    kernel.run("thing = Brittle(); thing.size = 1")
    error = kernel.error_of(f"%%dtrain submit --wait {' '.join(where)}\nprint(thing)")
    assert "could not be loaded in cell 2, line 2: RuntimeError: no reload" in error
    assert (google.jobs, kernel.value("'google.auth' in __import__('sys').modules")) == ([], False)


@pytest.mark.parametrize("list_lag", [0, 2, 8], ids=["listed at once", "listed soon", "listed too late"])
def test_a_lost_reply_never_makes_two_jobs_that_run(run, google, activity, list_lag):
    google.faults.lose_create_replies, google.faults.list_lag, google.faults.stay_queued = 1, list_lag, True
    job = run("print('once')")
    until(lambda: activity(job) == "queued")  # so the follower has one, and sends no other
    until(lambda: state_on_vertex(google) in (["QUEUED"], ["CANCELLED", "QUEUED"]))
    google.faults.stay_queued = False
    assert job.wait().logs() == "[rank 0] once\n"
    assert state_on_vertex(google) in (["SUCCEEDED"], ["CANCELLED", "SUCCEEDED"][: 2 * (list_lag > 5)])
    job.delete()
    assert google.jobs == []


def test_rate_limits_and_hiccups_at_create_are_ridden_out(run, google):
    google.faults.fail_next = [429, 503, 429]
    run("pass").wait()
    assert state_on_vertex(google) == ["SUCCEEDED"]


@pytest.mark.parametrize("status", [503, 401, 404])
def test_an_outage_fails_no_job_and_loses_no_line(run, google, activity, project, status):
    gate = Gate(project)
    job = run(f"print('before')\n{gate.code}\nfor i in range(5000): print(i)")
    until(job.logs)
    google.faults.outage = status
    until(lambda: activity(job).startswith("lost contact"))
    gate.open()
    until(lambda: state_on_vertex(google) == ["SUCCEEDED"])
    kill_follower(job.id)
    until(lambda: "4999" in job.logs())
    assert job.state == "running"
    google.faults.outage = None
    assert job.wait().logs(0).split() == ["before", *map(str, range(5000))]


@pytest.mark.parametrize(
    ("fault", "flags", "said"),
    [
        (
            "quota",
            {"accelerator": "L4"},
            ["custom_model_training_nvidia_l4_gpus", "us-central1", "iam-admin/quotas"],
        ),
        ("permission_denied", {}, ["aiplatform.customJobs.create", "roles/aiplatform.user"]),
        (
            "permission_denied",
            {"service_account": "a@b.iam.gserviceaccount.com"},
            ["roles/iam.serviceAccountUser"],
        ),
        ("api_disabled", {}, ["gcloud services enable aiplatform.googleapis.com"]),
        ("stockout", {}, ["no such machines free", "--flex-start"]),
        ("start_error", {}, ["could not start", "--python"]),
        (
            None,
            {"secret": "KEY=missing", "service_account": ACCOUNT},
            ["secrets/missing/versions/latest could not be read", "secretAccessor"],
        ),
        (
            None,
            {"staging": "gs://no-such-bucket"},
            ["buckets create gs://no-such-bucket --location us-central1"],
        ),
        (
            "no_internet",
            {"accelerator": "T4", "pool": "reduction-server"},
            ["google-reduction-server could not be installed", "--image"],
        ),
    ],
)
def test_each_error_says_what_to_do(run, google, fault, flags, said):
    google.faults.log_delay = 0
    if fault:
        setattr(google.faults, fault, 4 if fault == "stockout" else True)
    error = failure_of(run("pass", **flags))
    assert all(part in error for part in said), error


def test_out_of_memory_is_named_and_not_its_peers_loss(run, google):
    job = run("print('up'); time.sleep(600)", nodes=2)
    until(lambda: job.logs().count("up") == 2)
    google.out_of_memory("workerpool1-0")
    assert failure_of(job).startswith("a node ran out of memory")


def test_a_spent_log_quota_costs_only_the_log(run, google):
    google.faults.start_error, google.faults.log_quota = True, 0
    assert "could not start" in failure_of(run("pass"))


@pytest.mark.parametrize("how", ["killed", "told to end", "preempted"])
def test_a_restarted_lone_node_starts_again_and_no_line_is_lost(run, google, project, store, how):
    gate, google.faults.stop_grace = Gate(project), 120
    job = run(f"print('start')\n{gate.code}\nprint('end')", spot=how == "preempted")
    until(lambda: job.logs(0) == "start\n")
    if how == "preempted":
        google.preempt("workerpool0-0")
        until(lambda: job.logs(0).count("start\n") == 2 or job.error)
    else:
        google.restart("workerpool0-0", sigterm=how == "told to end")
    gate.open()
    assert job.wait().logs(0).split() == ["start", "start", "end"]
    assert "restarted node 0" in store.folder(job.id).snapshot().warnings[0]


def test_a_restart_of_one_node_of_several_fails_the_job(run, google):
    job = run("print('up'); time.sleep(600)", nodes=2)
    until(lambda: job.logs().count("up") == 2)
    google.faults.hold_replicas = {"workerpool1-0"}  # or either node may be the first to exit, and be quoted
    google.restart("workerpool1-0")
    assert "node 1 was lost" in failure_of(job)


def test_several_nodes_that_are_preempted_do_not_run_the_cell_again(run, google):
    job = run("print('up'); time.sleep(600)", nodes=2, spot=True)
    until(lambda: job.logs().count("up") == 2)
    google.preempt("workerpool0-0")
    assert "--retries" in failure_of(job)
    until(lambda: "endTime" in google.jobs[0])
    assert job.logs().count("] up") == 2


def test_spot_machines_that_are_lacking_or_taken_back_cost_an_attempt_each(
    run, google, where, tmp_path, monkeypatch
):
    google.faults.stockout, google.faults.stop_grace = 7, 120
    monkeypatch.setenv("DTRAIN_STOP_GRACE", "60")
    job = run(
        """
        import signal

        saved, shared = dtrain.checkpoint_dir() / "step", os.environ["AIP_CHECKPOINT_DIR"]
        if saved.exists():
            print("resumed at", saved.read_text(), os.listdir(shared))
        else:
            open(f"{shared}/early", "w").close()
            signal.signal(signal.SIGTERM, lambda *_: (saved.write_text("41"), sys.exit()))
            print("training")
            time.sleep(600)
        """,
        spot=True,
        retries=2,
    )
    until(lambda: "training\n" in job.logs())
    google.preempt("workerpool0-0")
    assert "resumed at 41 ['early']" in job.wait().logs()
    assert sorted(state_on_vertex(google)) == ["FAILED", "FAILED", "SUCCEEDED"]
    assert all(each["jobSpec"]["scheduling"]["disableRetries"] for each in google.jobs)
    monkeypatch.setenv("DTRAIN_HOME", str(tmp_path / "another machine"))
    listed = json.loads(command("list", "--json", *where).stdout)
    assert [(each["id"], each["state"]) for each in listed] == [(job.id, "succeeded")]


def test_with_retries_only_the_follower_restarts_a_node(run, google, project):
    gate = Gate(project)
    job = run(f"print('start')\n{gate.code}", retries=1)
    until(lambda: job.logs(0) == "start\n")
    google.restart("workerpool0-0")
    gate.open()
    assert job.wait().logs(0).splitlines().count("start") == 2
    assert sorted(state_on_vertex(google)) == ["FAILED", "SUCCEEDED"]


def test_a_job_whose_staging_is_unreadable_is_still_listed(
    run, google, where, activity, tmp_path, monkeypatch
):
    google.faults.stay_queued = True
    job = run("pass", name="far")
    until(lambda: activity(job) == "queued")
    google.faults.storage_outage = 403
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("DTRAIN_HOME", str(tmp_path / "another machine"))
        assert re.search(f"{job.id} +far .*staging unreadable", command("list", *where).stdout)
        assert "can't be read" in command("status", job.id, *where, check=False).stderr
    google.faults.storage_outage = None
    job.cancel()


@pytest.mark.parametrize("queued", [True, False])
def test_cancel_reaches_vertex_and_keeps_the_files(run, google, activity, queued):
    google.faults.stay_queued = queued
    job = run("open('checkpoint', 'w').write('x'); print('up'); time.sleep(600)")
    until(lambda: activity(job) == "queued" if queued else job.logs())
    job.cancel()
    assert (job.state, state_on_vertex(google)) == ("cancelled", ["CANCELLED"])
    assert job.artifacts() == ([] if queued else ["checkpoint"])


def test_another_machines_record_does_not_choose_the_store(run, google, vertex, where, store, monkeypatch):
    job = run("pass").wait()
    staged = storage.Location(vertex.flags["staging"]) / f"dtrain/jobs/{job.id}/job.json"
    record = json.loads(staged.read())
    record["request"]["_staging"] = "elsewhere://bucket"
    staged.write(json.dumps(record).encode())
    monkeypatch.setenv("DTRAIN_HOME", str(store.home.with_name("another machine")))
    assert json.loads(command("status", job.id, "--json", *where).stdout)["state"] == "succeeded"


def test_deleting_a_damaged_job_cancels_it_on_vertex(run, google, activity, store):
    google.faults.stay_queued = True
    job = run("pass")
    until(lambda: activity(job) == "queued")
    kill_follower(job.id)
    store.folder(job.id).paths.launch.write_text("")
    dtrain.get_job(job.id).delete()
    until(lambda: state_on_vertex(google) == ["CANCELLED"])


def test_a_new_follower_lets_a_cancelled_job_save_its_files(run, google, project, store):
    gate = Gate(project)
    code = f"""
        import signal
        def save(*_):
            print('saving')
            {gate.code}
            open('checkpoint', 'w').write('x'); sys.exit()
        signal.signal(signal.SIGTERM, save); print('up'); time.sleep(600)
        """
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DTRAIN_STOP_GRACE", "120")
        job = run(code)
    until(job.logs)
    kill_follower(job.id)
    store.folder(job.id).request_cancel()
    until(lambda: "saving" in job.logs())
    assert state_on_vertex(google) == ["RUNNING"]
    gate.open()
    job.cancel()
    assert (job.state, job.artifacts()) == ("cancelled", ["checkpoint"])


def test_cancel_stops_the_machines_although_the_bucket_is_denied(run, google):
    job = run("print('up'); time.sleep(600)")
    until(job.logs)
    google.faults.storage_outage = 403
    job.cancel()
    assert (job.state, state_on_vertex(google)) == ("cancelled", ["CANCELLED"])


def test_cancel_outlasts_an_outage(run, google, activity, store):
    google.faults.stay_queued = True
    job = run("pass")
    until(lambda: activity(job) == "queued")
    google.faults.outage = 503
    store.folder(job.id).request_cancel()
    until(lambda: activity(job).startswith("lost contact"))
    google.faults.outage = None
    until(lambda: job.state == "cancelled")
    assert state_on_vertex(google) == ["CANCELLED"]


@pytest.mark.parametrize("cancelled", [True, False])
def test_an_upload_that_is_cut_off_is_resumed_or_cancelled(run, google, activity, cancelled):
    google.faults.storage_outage = 503
    job = run("print('once')")
    until(lambda: "can't be reached" in activity(job))
    kill_follower(job.id)
    if cancelled:
        job.cancel()
        assert (job.state, google.jobs) == ("cancelled", [])
    else:
        google.faults.storage_outage = None
        assert (job.wait().logs(0), state_on_vertex(google)) == ("once\n", ["SUCCEEDED"])


@pytest.mark.parametrize("mended", [True, False])
def test_an_ended_job_waits_for_a_denied_bucket_until_it_is_cancelled(run, google, activity, project, mended):
    gate = Gate(project)
    job = run(f"print('before')\n{gate.code}\nprint('after')")
    until(lambda: job.logs(0) == "before\n")
    google.faults.storage_outage = 403
    gate.open()
    until(lambda: f"dtrain cancel {job.id}" in activity(job))
    if mended:
        google.faults.storage_outage = None
        assert job.wait().logs(0) == "before\nafter\n"
    else:
        job.cancel()
        assert (job.state, job.logs(0)) == ("cancelled", "before\n")


@pytest.mark.parametrize("denied", [True, False], ids=["denied", "no bucket"])
def test_a_job_that_was_never_staged_can_be_deleted(run, google, denied):
    google.faults.storage_outage = 403 if denied else None
    job = run("pass", staging="gs://no-such-bucket")
    assert "could not be launched" in failure_of(job)
    job.delete()
    assert dtrain.list_jobs() == []


@pytest.mark.parametrize("source", ["stand-in-bucket/misspelt", "no-such-bucket/set"])
def test_missing_data_is_found_out_before_the_launch(run, google, source):
    assert f"There is nothing at gs://{source} for set." in failure_of(run("pass", data=f"set=gs://{source}"))
    assert google.jobs == []


def test_another_machine_lists_attaches_and_cancels(run, where, project, start_kernel, monkeypatch, tmp_path):
    gate = Gate(project)
    first = start_kernel()
    first.run("class Model:\n    def score(self): return self.weight * 2")
    body = f"{gate.code}\nmodel = Model(); model.weight = 21"
    first.run(f"%%dtrain submit {' '.join(where)} --name far --pull model\n{body}")
    endless = run("time.sleep(600)")
    until(lambda: [job.state for job in dtrain.list_jobs()] == ["running", "running"])

    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("DTRAIN_HOME", str(tmp_path / "another machine"))
        assert command("list", "--json").stdout == "[]\n"
        listed = json.loads(command("list", "--json", *where).stdout)
        assert [(job["name"], job["state"]) for job in listed] == [("train", "running"), ("far", "running")]
        second = start_kernel()
        second.run(f"%dtrain attach far {' '.join(where)}")
        command("cancel", endless.id, *where)
        gate.open()
        assert second.value("model.score()") == 42
    until(lambda: endless.state == "cancelled")


def test_another_machine_is_told_why_an_ended_job_does_not_arrive(run, google, where, monkeypatch, tmp_path):
    job = run("pass").wait()
    [launch] = [name for name in google.objects() if name.endswith(f"{job.id}/launch.json")]
    for clashing in ("aip/model/a", "aip/model/a/b"):
        google.put(launch.removesuffix("launch.json") + clashing, "x")
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("DTRAIN_HOME", str(tmp_path / "another machine"))
        assert "need the same path" in command("status", job.id, "--json", *where).stdout
        kill_follower(job.id)


def test_register_and_delete_with_the_model(run, google):
    job = run(
        "open(os.environ['AIP_MODEL_DIR'] + 'saved_model.pb', 'w').write('x')", label="team=vision"
    ).wait()
    assert job.artifacts() == ["model/saved_model.pb"]
    assert command("register", job.id).stdout == command("register", job.id).stdout
    [model] = google.models
    assert model["artifactUri"].endswith(f"{job.id}/aip/model")
    assert ("tf2-cpu" in model["containerSpec"]["imageUri"], model["labels"]["team"]) == (True, "vision")
    assert "Deleted the model" in command("delete", job.id, "--model").stdout
    assert google.models == []


def test_register_asks_for_what_it_cannot_guess(run, google):
    job = run("os.mkdir('best'); open('best/weights.pt', 'w').write('x')").wait()
    assert "choose with --path among: best" in command("register", job.id, check=False).stderr
    assert "--serving-image" in command("register", job.id, "--path", "best", check=False).stderr
    command("register", job.id, "--path", "best", "--serving-image", "my/server", "--model-name", "mine")
    assert [(model["displayName"], model["artifactUri"][-9:]) for model in google.models] == [
        ("mine", "work/best")
    ]
    command("delete", job.id)
    assert len(google.models) == 1


def test_code_for_vertex_runs_locally_too(where):
    write("train.py", "import os; open(os.environ['AIP_MODEL_DIR'] + 'weights', 'w').close()")
    command("submit", "train.py", *where, "--backend", "local")
    job = dtrain.get_job()
    assert job.artifacts() == ["model/weights"]
    assert "no model registry" in command("register", job.id, check=False).stderr


def test_doctor(google, where):
    printed = command("doctor", *where).stdout
    assert all(f"✓ vertex: {subject}" in printed for subject in ("credentials", "API", "region", "bucket"))
    assert "✗ vertex: region" in command("doctor", *where, "--region", "mars-north1", check=False).stdout
    google.faults.api_disabled = True
    printed = command("doctor", *where, "--staging", "gs://no-such-bucket", check=False).stdout
    assert "gcloud services enable" in printed
    assert "gcloud storage buckets create" in printed


def test_a_named_image_is_referred_to_by_digest(run, google, base_image):
    run("pass", image=base_image).wait()
    assert "/base@sha256:" in google.jobs[0]["jobSpec"]["workerPoolSpecs"][0]["containerSpec"][
        "imageUri"
    ].replace(":latest", "")
