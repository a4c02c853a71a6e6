"""Checks what every backend must do. Two nodes throughout, so that its agents have to find each other.

CodeFlare runs a job as Ray does, and Vertex's packagings differ only in how the bundle travels. So those run
only the cases that name them in `also_on`.
"""

import base64
import json
import re
import shlex

import pytest

import jupyter_dtrain as dtrain
from jupyter_dtrain.client import lookup
from tests.support.jobs import Gate, command, failure_of, kill_follower, processes_of, submit, until, write
from tests.support.tutorials import IN_FLOAT64, assert_same_with_the_line, cells_of, shares_of

pytestmark = pytest.mark.slow

VARIANTS = ("codeflare", "vertex_sdist", "vertex_image")


@pytest.fixture
def run(backend):
    return lambda code, **flags: submit(code, nodes=2, **backend.flags, **flags)


@pytest.mark.also_on("codeflare")
def test_two_nodes_share_an_ordinary_cell_and_give_the_kernels_results(backend, start_kernel, project):
    kernel, cells = start_kernel(), cells_of("lstm")
    kernel.run(IN_FLOAT64)
    write("model.pt", "yesterday's")
    cells = [
        cell.replace("elapsed =", "__import__('os').mkdir(f'empty-{start}')\nelapsed =") for cell in cells
    ]
    flags = shlex.join(f"--{key.replace('_', '-')}={value}" for key, value in backend.flags.items())
    job = assert_same_with_the_line(kernel, cells, flags)
    assert shares_of(job) == [("model", True, [3, 3]), ("model", False, [3, 2])]
    assert (job.state, job.error, len(list(project.glob("empty-*")))) == ("succeeded", None, 2)


@pytest.mark.also_on(*VARIANTS)
@pytest.mark.not_preloaded
def test_all_output_arrives_though_the_follower_is_killed_and_delete_leaves_none(
    run, backend, project, store, monkeypatch
):
    monkeypatch.setenv("HUB_TOKEN", "swordfish-0123")
    gate = backend.gate(project)
    job = run(
        f"""
        rank, token = dtrain.rank(), os.environ["HUB_TOKEN"]
        print(token, token[::-1])
        {gate.code}
        for i in range(20_000):
            print(i, "é", file=sys.stderr if i % 3 else sys.stdout)
        dtrain.log(step=3, loss=rank + 0.5)
        mine = {{"rank": rank}}
        open("same.txt", "w").write("same")
        open("differs.txt", "w").write(str(rank))
        (dtrain.output_dir() / f"shard-{{rank}}").write_text("shard")
        """,
        secret="HUB_TOKEN",
        pull="mine",
    )
    until(lambda: job.logs().count("hsifdrows") == 2)
    assert_unreadable("swordfish-0123", backend.contents(job.id))
    assert bool(staged_secrets(backend, job)) == bool(backend.read_object)
    kill_follower(job.id)
    gate.open()
    if backend.read_object:  # the nodes see to that, with no follower
        until(lambda: not staged_secrets(backend, job))
    printed = command("wait", job.id).stdout  # another process, which starts a follower of its own

    expected = ["*** 3210-hsifdrows", *(f"{i} é" for i in range(20_000))]
    assert len(printed.splitlines()) == 2 * len(expected)
    for rank in (0, 1):
        assert job.logs(rank).split("\n") == [*expected, ""]
        assert lines_of(rank, printed) == lines_of(rank, job.logs()) == expected

    assert job.result() == {"mine": {"rank": 0}}
    assert job.result("mine", rank="all") == [{"rank": 0}, {"rank": 1}]
    metrics = sorted((row["rank"], row["step"], row["loss"]) for row in job.metrics())
    assert metrics == [(0, 3, 0.5), (1, 3, 1.5)]

    assert job.artifacts() == ["differs.node1.txt", "differs.txt", "same.txt", "shard-0", "shard-1"]
    folder = job.download(project / "got")
    assert [(folder / name).read_text() for name in ("differs.txt", "differs.node1.txt")] == ["0", "1"]

    assert_unreadable("swordfish-0123", backend.contents(job.id))
    job.delete()
    assert dtrain.list_jobs() == []
    assert list(store.home.rglob(f"*{job.id}*")) == []
    assert backend.leftovers(job.id) == []


def assert_unreadable(secret, contents):
    """In base64 a text has three forms, by where it starts."""
    value = secret.encode()
    forms = [value, value.hex().encode(), *(base64.b64encode(value[start:][:9]) for start in range(3))]
    assert [content[:200] for content in contents if any(form in content for form in forms)] == []


def staged_secrets(backend, job):
    held = backend.leftovers(job.id) if backend.read_object else []
    return [each for each in held if isinstance(each, str) and "dtrain/secrets/" in each]


def lines_of(rank, log):
    tag = f"[rank {rank}] "
    return [line.removeprefix(tag) for line in log.splitlines() if line.startswith(tag)]


def test_a_failure_stops_the_other_ranks_and_is_named(run):
    job = run(
        """
        if dtrain.rank() == 1:
            raise ValueError("bad batch")
        time.sleep(600)
        """
    )
    error = failure_of(job)
    assert error.startswith("rank 1 failed in train.py, line 3: ValueError: bad batch")
    assert 'raise ValueError("bad batch")' in error
    until(lambda: not processes_of(job))


def test_cancel(run, store):
    job = run("steps = 7; print('up'); time.sleep(600)")
    until(lambda: job.logs().count("up") == 2)
    job.cancel()
    assert (job.state, job.error) == ("cancelled", None)
    assert lookup.find(store, job.id).results({}, ["steps"]).values == {"steps": 7}
    with pytest.raises(dtrain.JobFailed, match="was cancelled"):
        job.wait()
    until(lambda: not processes_of(job))


def test_cancel_straight_after_the_submit(run, backend):
    job = run("time.sleep(600)")
    job.cancel()
    assert (job.state, staged_secrets(backend, job)) == ("cancelled", [])
    until(lambda: not processes_of(job))


def test_timeout(run):
    job = run("time.sleep(600)", timeout="1s")
    assert "its timeout of 1 s" in failure_of(job)
    until(lambda: not processes_of(job))


@pytest.mark.also_on("codeflare")
def test_a_lost_reply_never_runs_the_job_twice(run, backend, project, store):
    backend.lose_next_reply()
    gate, starts = Gate(project), project.parent / "starts"
    job = run(f"open({str(starts)!r}, 'a').write('x')\n{gate.code}")
    until(lambda: starts.exists() and starts.read_text() == "xx")
    # As if the follower had died between sending the job and noting that it had.
    kill_follower(job.id)
    store.folder(job.id).sent.unlink(missing_ok=True)
    gate.open()
    job.wait()
    assert starts.read_text() == "xx"


@pytest.mark.also_on("codeflare")
def test_another_machine_lists_follows_and_cancels(run, backend, project, monkeypatch, tmp_path):
    gate = backend.gate(project)
    job = run(f"print('before')\n{gate.code}\nprint('after'); time.sleep(600)", name="far")
    until(lambda: job.logs().count("before") == 2)
    where = [f"--{key.replace('_', '-')}={backend.flags[key]}" for key in backend.where]
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("DTRAIN_HOME", str(tmp_path / "another machine"))
        listed = {each["id"]: each for each in json.loads(command("list", "--json", *where).stdout)}
        if not backend.shared:
            assert listed == {}
            return
        assert (listed[job.id]["name"], listed[job.id]["state"]) == ("far", "running")
        assert json.loads(command("status", job.id, "--json", *where).stdout)["state"] == "running"
        gate.open()
        until(lambda: dtrain.get_job(job.id).logs(1) == "before\nafter\n")
        command("cancel", job.id)
    until(lambda: job.state == "cancelled")


@pytest.mark.also_on(*VARIANTS)
@pytest.mark.parametrize("flag", [{"disk": "200G"}, {"spot": True}, {"secret": "HUB_TOKEN=hub"}], ids=str)
def test_no_flag_is_dropped_in_silence(run, flag):
    """It changes the request, or is refused, or the job says that it was ignored."""

    def dry_run(**flags):
        described = run("pass", dry_run=True, **flags)
        return re.sub(r"\b[a-z][a-z0-9]{7}\b", "", described[described.index("What travels") :])

    try:
        assert dry_run(**flag) != dry_run()
    except dtrain.DTrainError as refusal:
        assert f"--{next(iter(flag))}" in str(refusal)


@pytest.mark.also_on(*VARIANTS)
def test_a_job_shows_its_stacks_loses_a_node_and_resumes(run, backend, project):
    gate = backend.gate(project)
    job = run(
        f"""
        def await_disaster():
            {gate.code}

        saved = dtrain.checkpoint_dir() / "epoch"
        attempt = dtrain.rank(), saved.exists()
        print("found", saved.exists() and saved.read_text())
        if not saved.exists():
            with dtrain.checkpoint():
                if dtrain.is_primary():
                    saved.write_text("7")
            print("committed")
            await_disaster()
            if not dtrain.is_primary():
                os.kill(os.getppid(), 9)
            time.sleep(600)
        """,
        retries=1,
        pull="attempt",
    )
    until(lambda: job.logs().count("committed") == 2)
    stacks = command("stacks", job.id, check=backend.has_stacks)
    assert ("await_disaster" if backend.has_stacks else "can't reach") in stacks.stdout + stacks.stderr
    gate.open()
    job.wait()
    for rank in (0, 1):
        assert re.findall("found .*", job.logs(rank)) == ["found False", "found 7"]
    assert "checkpoints/epoch" in job.artifacts()
    assert job.result("attempt", rank="all") == [(0, True), (1, True)]
    assert staged_secrets(backend, job) == []
    until(lambda: not processes_of(job))
    job.delete()
    assert backend.leftovers(job.id) == backend.leftovers(f"{job.id}-2") == []


TASK = """
        import shapes

        def work():
            node = int(os.environ["DTRAIN_NODE"])
            print("working on", node)
            (dtrain.output_dir() / f"part-{node}").write_text("done")
            return shapes.area(node + 2)
"""
DRIVERS = {
    "ray": """
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as On
        ray.init()
        tasks = [ray.remote(scheduling_strategy=On(node["NodeID"], False))(work) for node in ray.nodes()]
        areas = sorted(ray.get([task.remote() for task in tasks]))
    """,
    "dask": """
        from dask.distributed import Client
        client = Client(f"{os.environ['SCHEDULER_IP']}:{os.environ['SCHEDULER_PORT']}")
        areas = sorted(client.run(work).values())
    """,
}


@pytest.mark.parametrize("engine", DRIVERS)
@pytest.mark.timeout(600)
def test_a_clouds_nodes_form_an_engines_cluster(cloud, engine):
    write("shapes.py", "def area(side): return side * side")
    job = submit(TASK + DRIVERS[engine], nodes=2, procs=1, pull="areas", **cloud.flags)
    assert job.result("areas") == [4, 9]
    printed = sorted(line for line in job.logs().splitlines() if "working on" in line)
    assert printed == [f"[node {node}] working on {node}" for node in (0, 1)]
    assert sorted(job.artifacts()) == ["part-0", "part-1"]


def test_a_misspelt_mount_is_refused_before_the_cloud_has_a_job(cloud):
    staging = cloud.flags.get("staging", "az://azureml-blobstore@labstore")
    job = submit("print(os.listdir('images'))", mount=f"images={staging}/misspelt", **cloud.flags)
    assert re.search(r"nothing at \S+/misspelt for images.\s+Check --mount", failure_of(job))
    assert cloud.leftovers(job.id) == []


def test_a_clouds_nodes_form_one_mpi_world(cloud):
    code = "from mpi4py import MPI\ntotal = MPI.COMM_WORLD.allreduce(dtrain.rank() + 1)"
    assert submit(code, nodes=2, pull="total", **cloud.flags).result("total") == 3
