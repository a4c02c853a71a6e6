import re
import shutil
from pathlib import Path

import pytest

import jupyter_dtrain as dtrain
from jupyter_dtrain.errors import Refused
from jupyter_dtrain.spec.layers import Layer
from jupyter_dtrain.spec.opctl import JobFile
from jupyter_dtrain.submission.config import make_config
from jupyter_dtrain.submission.programs import program_of_spec
from tests.support.jobs import command, write
from tests.support.notebooks import EXAMPLES, papermill

JOB = """\
kind: distributed
apiVersion: v1.0
spec:
  infrastructure:
    kind: infrastructure
    type: dataScienceJob
    apiVersion: v1.0
    spec:
      projectId: ocid1.datascienceproject.oc1..sums
      compartmentId: ocid1.compartment.oc1..sums
      logGroupId: ocid1.loggroup.oc1..sums
      logId: ocid1.log.oc1..sums
      subnetId: ocid1.subnet.oc1..sums
      displayName: sums
      shapeName: VM.Standard.E4.Flex
      shapeConfigDetails:
        ocpus: 2
        memoryInGBs: 24
      blockStorageSize: 60
  cluster:
    kind: DASK
    apiVersion: v1.0
    spec:
      name: Sums of squares
      image: iad.ocir.io/acme/sums:3
      workDir: oci://work@acme/sums/1
      main:
        config:
      worker:
        config:
        replicas: 2
  runtime:
    kind: python
    apiVersion: v1.0
    spec:
      entryPoint: sums.py
      args:
      kwargs: --power 2
      env:
        - name: TERMS
          value: 10
        - name: SYNC_ARTIFACTS
          value: 1
        - name: WORKSPACE
          value: kept
        - name: WORKSPACE_PREFIX
          value: squares
"""
SUMS = """
import os, sys
from dask.distributed import Client

client = Client(f"{os.environ['SCHEDULER_IP']}:{os.environ['SCHEDULER_PORT']}")
client.wait_for_workers(int(os.environ["OCI__WORKER_COUNT"]))
terms = range(int(os.environ["TERMS"]))
total = sum(client.gather(client.map(pow, terms, [int(sys.argv[2])] * len(terms))))
print(f"{total} from {len(client.nthreads())} workers")
with open(os.environ["OCI__SYNC_DIR"] + "/total.txt", "w") as file:
    file.write(str(total))
"""
WORKERS = "        config:\n        replicas: 2\n"


@pytest.fixture(autouse=True)
def files(project):
    write("train.yaml", JOB)
    write("sums.py", SUMS)


def edit(*changes):
    text = Path("train.yaml").read_text()
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    Path("train.yaml").write_text(text)


def config_of(**flags):
    return make_config(Layer({"spec": "train.yaml", **flags}), (), {}, [])


def program(*arguments):
    script, words = program_of_spec(Layer({"spec": "train.yaml"}), arguments, {}, {})
    return str(script.path), words


def refusal(**flags):
    with pytest.raises(Refused) as raised:
        dtrain.submit(spec="train.yaml", dry_run=True, **flags)
    return str(raised.value)


def test_the_file_translates_to_equivalent_flags():
    flags = {
        "backend": "oci",
        "project": "ocid1.datascienceproject.oc1..sums",
        "compartment": "ocid1.compartment.oc1..sums",
        "log-group": "ocid1.loggroup.oc1..sums",
        "log": "ocid1.log.oc1..sums",
        "subnet": "ocid1.subnet.oc1..sums",
        "name": "Sums of squares",
        "framework": "dask",
        "nodes": 3,
        "machine": "VM.Standard.E4.Flex",
        "cpus": 2,
        "memory": "24G",
        "disk": "60G",
        "image": "iad.ocir.io/acme/sums:3",
        "staging": "oci://work@acme/sums/1",
        "sync-to": "oci://kept@acme/squares",
        "env": [
            *("TERMS=10", "SYNC_ARTIFACTS=1", "WORKSPACE=kept", "WORKSPACE_PREFIX=squares"),
            *("OCI__CLUSTER_TYPE=DASK", "OCI__WORKER_COUNT=2", "OCI__WORK_DIR=oci://work@acme/sums/1"),
        ],
    }
    assert config_of().spec == config_of(spec=None, **flags).spec
    assert config_of().warnings == ()
    assert program() == ("sums.py", ["--power", "2"])


def test_a_dry_run_prints_the_job_and_its_run(store):
    printed = command("submit", "--spec", "train.yaml", "--dry-run").stdout
    assert re.search(r"arguments +--power 2\n", printed)
    assert re.search(r'"job": \{.*"ocid1.subnet.oc1..sums".*"jobRun": \{', printed, re.DOTALL)
    assert not list(store.ids())


def test_flags_outrank_the_file_and_the_file_outranks_defaults():
    write("dtrain.toml", '[defaults]\nbackend = "local"\ndisk = "900G"\ntimeout = "1h"\nspec = "train.yaml"')
    given = config_of(spec=None, nodes=5, env={"TERMS": 3, "WORKSPACE": "other"}, staging="oci://b@ns/x")
    assert (given.spec.backend, given.spec.disk, given.spec.timeout) == ("oci", 60 << 30, 3600)
    assert [given.spec.env[name] for name in ("TERMS", "OCI__WORKER_COUNT")] == ["3", "4"]
    assert given.spec.options["sync_to"] == "oci://other@ns/squares"
    assert config_of(machine="VM.Standard2.4").spec.cpus is None
    assert config_of(machine="VM.Standard3.Flex").spec.cpus.request == 2
    assert config_of(conda="generalml_p311_cpu_x86_64_v1").spec.image is None
    assert program("--power", 3) == ("sums.py", ["--power", "3"])
    assert "arguments" not in dtrain.submit(write("other.py", "pass"), dry_run=True).partition("\n\n")[0]


def test_where_outputs_are_synced():
    assert "sync_to" not in config_of(env={"SYNC_ARTIFACTS": 0}).spec.options
    edit("name: WORKSPACE\n          value: kept", "name: SYNC_SLEEP\n          value: 5")
    assert [config_of().spec.options[key] for key in ("sync_to", "sync_every")] == [
        "oci://work@acme/sums/1",
        5,
    ]
    edit("oci://work@acme/sums/1", "")
    assert "SYNC_ARTIFACTS needs a workDir" in refusal()


def test_an_image_and_the_code_are_found_through_config_ini():
    edit("iad.ocir.io/acme/sums:3", '"@image"', "sums.py", "/code/main.py")
    assert re.search("no config.ini beside it. Give --image.*", refusal())
    assert re.search("entryPoint /code/main.py .* there is no .*project/main.py", refusal())
    assert config_of(image="iad.ocir.io/acme/mine:1").spec.image == "iad.ocir.io/acme/mine:1"
    assert config_of(backend="local").spec.image is None

    write("src/main.py", "pass")
    ini = "[main]\ntag = v_2\nregistry = iad.ocir.io/acme/built\nsource_folder = src\n; a note\n"
    Path("config.ini").write_text(ini, encoding="utf-8-sig", newline="\r\n")
    assert (config_of().spec.image, program()[0]) == ("iad.ocir.io/acme/built:v_2", "src/main.py")


def test_parameter_servers_mounts_tags_and_each_roles_settings():
    edit(
        *("DASK", "TENSORFLOW", "blockStorageSize: 60", "block_storage_size: 70"),
        "displayName: sums",
        "freeformTags: {team: 7}\n      storageMount: [{src: oci://sets@acme/a, dest: sets}]",
        WORKERS,
        "        config: {env: [{name: ONLY, value: here}]}\n      ps:\n        replicas: 2\n",
    )
    given = config_of()
    assert [(pool.role, pool.replicas, pool.disk >> 30, pool.cpus.request) for pool in given.pools] == [
        ("primary", 1, 70, 2),
        ("worker", 1, 70, 2),
        ("parameter-server", 2, 70, 2),
    ]
    assert given.spec.mount == {"/mnt/sets": "oci://sets@acme/a"}
    assert (given.spec.options["tag"], given.spec.env["ONLY"]) == ({"team": "7"}, "here")
    assert given.warnings == (
        "train.yaml: spec.cluster.spec.worker.config.env is set on every node, not only those: ONLY.",
    )


def test_whatever_has_no_effect_is_named():
    edit(
        *("displayName: sums", "definedTags: {a: {b: c}}", "value: 10", "value: 10\n          note: ten"),
        *("name: Sums of squares", "ephemeral: False", "kind: distributed", "kind: distributed\nowner: me"),
        WORKERS,
        "        config: {startOptions: [--nworkers 3, --nthreads 2]}\n"
        "        replica: 2\n        image: b\n",
    )
    assert config_of().spec.procs == 3
    assert sorted(each.removeprefix("train.yaml: ") for each in config_of().warnings) == [
        "owner is not supported, so it has no effect.",
        "spec.cluster.spec.ephemeral is false, but the cluster ends with its job.",
        "spec.cluster.spec.worker.config.startOptions has no effect: --nthreads.",
        "spec.cluster.spec.worker.image has no effect: as under opctl, one image runs every node.",
        "spec.cluster.spec.worker.replica is not supported, so it has no effect. Did you mean replicas?",
        "spec.infrastructure.spec.definedTags is not supported, so it has no effect.",
        "spec.runtime.spec.env[0].note is not supported, so it has no effect.",
    ]
    assert "definedTags" in dtrain.submit(spec="train.yaml", dry_run=True, backend="local")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_as_windows_saves_it(encoding):
    plain = config_of().spec
    Path("train.yaml").write_text(f"---\n{JOB}---\n", encoding=encoding, newline="\r\n")
    assert config_of().spec == plain


@pytest.mark.parametrize("typed", ["1.10", "007", "no", "1e3", "12:30", "2026-01-31", "=", ""])
def test_a_value_arrives_as_it_was_typed(typed):
    edit("value: 10", f"value: {typed}", " args:", f" args:\n        - {typed}\n        - --to 'a b'")
    assert config_of(backend="local").spec.env["TERMS"] == typed
    assert program()[1] == [*typed.split(), "--to", "a b", "--power", "2"]


def test_any_title_makes_a_name():
    edit("Sums of squares", "Sums\xa0of\u200d é" + "x" * 200)
    assert config_of(backend="local").spec.name == "Sums of é" + "x" * 91


def test_anchors_and_merges():
    edit(
        "      main:\n        config:",
        "      main: &role\n        replicas: 1",
        WORKERS,
        "        <<: *role\n",
    )
    assert (config_of().spec.nodes, config_of().warnings) == (2, ())


MULTIPLIED = "a0: &a0 {x: y}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40))
MISTAKES = [
    ("replicas: 2", "replicas: two", "spec.cluster.spec.worker.replicas: expected a whole number"),
    ("replicas: 2", "replicas: 2\n        replicas: 3", "line 32: `replicas` is given twice"),
    ("DASK", "spark", "spec.cluster.kind: expected one of dask, pytorch"),
    ("    kind: DASK\n", "", "spec.cluster.kind is missing"),
    ("memoryInGBs: 24", "memoryInGBs: lots", "memoryInGBs: expected a number of gigabytes"),
    ("iad.ocir.io/acme/sums:3", "@image", 'line 25: .* as in image: "@image"'),
    ("      workDir", "\tworkDir", "line 26: .* Indent with spaces"),
    ("replicas: 2", "replicas:\xa02", "line 31: a no-break space"),
    ("--power 2", "--title it's", "kwargs: no closing quotation"),
    ("name: TERMS", "name: TWO WORDS", r"env\[0\].name: expected NAME"),
    ("value: 10", "value: [1, 2]", r"env\[0\].value: expected text or a number"),
    ("value: 10", "value: \x07", r"line 41: YAML can't hold U\+0007"),
    ("value: 10", "value: !!python/name:os.sep ''", "line 41: could not determine a constructor"),
    ("value: 1\n", "value: maybe\n", "SYNC_ARTIFACTS: expected 1 or 0"),
    ("entryPoint: sums.py", "entryPoint:", "entryPoint is missing"),
    ("kind: python", "type: git", "spec.runtime.type git is not supported"),
    ("dataScienceJob", "dataFlow", "only dataScienceJob is supported"),
    ("kind: distributed", "kind: job", "not a job file of `ads opctl` with `kind: distributed`"),
    (JOB, "", "not a job file"),
    (JOB, f"{JOB}---\n{JOB}", "holds 2 YAML documents"),
    (JOB, MULTIPLIED, "once its aliases are written out"),
    (JOB, "a: &a [*a]", "once its aliases are written out"),
    (JOB, "- " * 5000, "nested too deeply"),
    (JOB, JOB + "#" * 200_000, "over 128 KiB"),
]


@pytest.mark.parametrize(("old", "new", "said"), MISTAKES, ids=[each[2] for each in MISTAKES])
def test_a_mistake_is_named_once(old, new, said):
    edit(old, new)
    assert len(re.findall(f"train.yaml.*{said}", refusal())) == 1
    assert "things need fixing" not in refusal()


def test_the_file_in_place_of_a_script():
    assert "Give it as --spec train.yaml" in command("submit", "train.yaml", check=False).stderr


def test_the_same_file_is_a_real_dask_cluster_here():
    done = command("submit", "--spec", "train.yaml", "--backend", "local", "--procs", "1")
    assert "285 from 3 workers" in done.stdout
    left_out = "infrastructure, workDir, SYNC_ARTIFACTS, image iad.ocir.io/acme/sums:3"
    assert left_out in " ".join(done.stderr.split())
    dtrain.get_job().download("got")
    assert Path("got/total.txt").read_text() == "285"


def test_other_kinds_of_cluster_have_the_sync_folder_too():
    edit("DASK", "tensorflow", "replicas: 2", "replicas: 0")
    write("sums.py", "import os\nopen(os.environ['OCI__SYNC_DIR'] + '/kept', 'w').close()")
    with pytest.warns(UserWarning, match="leaves out what is meant for OCI"):
        job = dtrain.submit(spec="train.yaml", backend="local", framework="none")
    job.wait().download("got")
    assert Path("got/kept").exists()


@pytest.mark.xdist_group("oci")
def test_on_oci_the_outputs_reach_the_workspace(oracle):
    oracle.storage.add_bucket("kept")
    ids = [oracle.project, oracle.compartment, oracle.log_group, oracle.log, oracle.subnet]
    for placeholder, real in zip(re.findall(r"ocid1\S+", JOB), ids, strict=True):
        edit(placeholder, real)
    edit("oci://work@acme", oracle.uri, "replicas: 2", "replicas: 1")
    job = dtrain.submit(spec="train.yaml", endpoint=oracle.endpoint, poll=0.2, procs=1).wait()
    assert "285 from 2 workers" in job.logs()
    assert oracle.storage.read(oracle.namespace, "kept", f"squares/{job.id}/total.txt") == b"285"
    assert [run["displayName"] for run in oracle.runs] == ["Sums of squares"]


@pytest.mark.xdist_group("oci")
@pytest.mark.example
def test_the_example(on_oci):
    write(
        "dtrain.toml",
        "[defaults]\nprocs = 1\n" + "".join(f'{key} = "{value}"\n' for key, value in on_oci.flags.items()),
    )
    shutil.copy(EXAMPLES / "07-oci-grid-search.ipynb", "in.ipynb")
    code, outputs = papermill("-p", "nodes", "2", "-p", "cpus", "1")
    assert code == 0, outputs[-1]
    printed = "".join(output.get("text", "") for output in outputs)
    assert "Tried 8 settings" in printed
    assert float(re.search(r"held-out digits: ([\d.]+)%", printed)[1]) >= 93
    assert Path("forest/forest.joblib").exists()


def test_without_a_work_folder_no_variable_names_one(project):
    path = write(project / "bare.yaml", JOB.replace("oci://work@acme/sums/1", ""))
    assert "OCI__WORK_DIR" not in JobFile(path, {}).settings([])[0]["env"]
