"""The panel without its widgets."""

import json

import pytest
from IPython.core.inputtransformer2 import TransformerManager

from jupyter_dtrain.errors import Refused
from jupyter_dtrain.spec import JobSpec, Pool
from jupyter_dtrain.spec.layers import Layer
from jupyter_dtrain.submission.config import make_config
from jupyter_dtrain.views.panel.machine_picker import MachinePicker
from jupyter_dtrain.views.panel.review import review
from jupyter_dtrain.views.parsing import arguments, cell_text, words
from jupyter_dtrain.views.parsing.grammar import VERBS

WIDE = """
[profiles.wide]
backend = "vertex"
staging = "gs://bucket"
nodes = 4
machine = "a2-highgpu-2g"
"""


@pytest.fixture
def vertex(draft):
    return draft(backend="vertex").type(staging="gs://bucket")


def config_of(line):
    """Parses a line as IPython and the magic do."""
    manager, calls = TransformerManager(), []
    manager.cleanup_transforms.append(cell_text.tidy)
    shell = type("Shell", (), {"run_cell_magic": lambda _, *call: calls.append(call)})
    exec(manager.transform_cell(f"{line}\npass\n"), {"get_ipython": shell})
    [(_, typed, body)], problems = calls, []
    assert body == "pass\n"
    given = arguments.parse(words.split(typed, {}, problems)[1:], VERBS["submit"].lookup, problems)
    assert not given.unknown and not given.words
    return make_config(Layer(given.flags), (), {}, problems)


def flags_in(draft):
    found = review(draft)
    assert not found.problems
    assert config_of(found.line).pools == found.pools
    return found.line.removeprefix("%%dtrain submit").strip()


def test_alike_pools_are_written_as_shape_flags_and_others_as_pools(draft):
    job = draft()
    assert flags_in(job) == ""
    job.type("primary", procs="2").add_pool("worker")
    assert flags_in(job.type("worker", replicas="3")) == "--nodes 4 --procs 2"
    assert review(job).totals == {"Nodes": 4, "GPUs": 0, "World size": 8}
    assert flags_in(job.type("worker", procs="")) == "--pool primary:procs=2 --pool worker:replicas=3"
    assert review(job).totals["World size"] == 5
    job.remove_pool("worker")
    job.add_pool("evaluator")
    assert flags_in(job) == "--procs 2 --pool evaluator:replicas=1"
    assert job.spare_roles() == ["worker", "parameter-server"]


@pytest.mark.parametrize(
    "text",
    [
        "a b",
        'it\'s "so"',
        "$HOME {x} {{",
        "x # y",
        "why?",
        "C:\\dir\\",
        "--flag",
        "-- x",
        "--",
        "“é”",
        "'#' \\",
    ],
)
def test_the_line_reads_back_as_what_was_typed(draft, text):
    job = draft().type(env=f"A={text}\n\nB=2", setup=text, name=text)
    spec = config_of(review(job).line).spec
    assert (spec.env, spec.setup, spec.name) == ({"A": text, "B": "2"}, (text,), text)
    assert spec == job.spec()


def test_problems_are_the_flags_own_and_come_together(draft):
    job = draft(backend="vertex").type(timeout="soon", region="europe-west4-a").type("primary", disk="1G")
    with pytest.raises(Refused) as refusal:
        config_of("%%dtrain submit --backend vertex --disk 1G --region europe-west4-a --timeout soon")
    assert list(review(job).problems) == refusal.value.problems
    assert len(refusal.value.problems) == 4


def test_what_a_line_cannot_or_must_not_hold_is_a_problem(draft):
    job = draft(backend="codeflare").type("primary", machine="a,spot").type(env="HF_TOKEN=hunter2-hunter2")
    found = review(job.type(image="a\u2028b"))
    assert "--pool primary: machine can't hold a comma." in found.problems
    assert "--image: expected one line." in found.problems
    assert "HF_TOKEN looks like a secret" in str(found) and "hunter2" not in str(found)


def test_vertex_takes_every_listed_machine_as_it_is(vertex):
    backend, spec = vertex.inherited.backend, JobSpec(staging="gs://bucket")
    for role in backend.roles:
        assert backend.catalogue(role)
        for offer in backend.catalogue(role):
            pool = Pool(role, machine=offer.machine, accelerator=offer.accelerator or "none")
            others = [] if role == "primary" else [Pool("primary")]
            filled = backend.fill_in(spec, [*others, pool])[-1]
            assert (filled.machine, filled.accelerator) == (offer.machine, offer.accelerator)


def test_each_list_narrows_the_next(vertex):
    picker = MachinePicker(vertex, "primary")
    picker.pick_accelerator("T4")
    assert list(picker.counts().options) == ["1", "2", "4"]
    assert "n1-standard-64" not in picker.machines().options
    picker.pick_count("4")
    picker.pick_machine("n1-standard-64")
    assert flags_in(vertex).startswith("--backend vertex --machine n1-standard-64 --accelerator T4:4")
    picker.pick_accelerator("H200")
    assert (picker.counts().chosen, picker.machines().chosen) == ("8", "")
    assert list(picker.machines().options) == ["", "a3-ultragpu-8g"]
    for kind in picker.accelerators().options:
        picker.pick_accelerator(kind)
        assert not review(vertex).problems
    picker.pick_accelerator("TPU-V5E")
    picker.pick_count("16")
    assert review(vertex).totals == {"Nodes": 4, "TPUs": 16, "World size": 4}


def test_totals_warnings_and_the_request_follow_the_pools(vertex, store):
    MachinePicker(vertex, "primary").pick_accelerator("A100")
    MachinePicker(vertex, "primary").pick_count("2")
    vertex.add_pool("worker")
    vertex.add_pool("reduction-server")
    assert list(MachinePicker(vertex, "reduction-server").accelerators().options) == [""]
    found = review(vertex.type("worker", replicas="2").type(pull="model"))
    assert found.totals == {"Nodes": 4, "GPUs": 6, "World size": 6}
    assert any("too little bandwidth" in warning for warning in found.warnings)
    pools = json.loads(found.request)["customJob"]["jobSpec"]["workerPoolSpecs"]
    assert [pool["machineSpec"]["machineType"] for pool in pools] == [*["a2-highgpu-2g"] * 2, "n1-highcpu-16"]
    assert review(vertex.type(framework="tensorflow")).totals["World size"] == 3
    assert not store.ids()


def test_a_profile_shows_through_and_can_be_overridden(draft, project):
    (project / "dtrain.toml").write_text(WIDE)
    job = draft(profile="wide")
    picker = MachinePicker(job, "worker")
    assert (job.backend, job.roles(), flags_in(job)) == ("vertex", ["primary", "worker"], "--profile wide")
    assert (picker.accelerators().chosen, picker.counts().chosen) == ("A100", "2")
    for kind in [*picker.accelerators().options, ""]:
        picker.pick_accelerator(kind)
        taken = review(job).pools[1].accelerator
        assert (taken.type if taken else "") == kind
    job.remove_pool("worker")
    assert flags_in(job) == "--profile wide --nodes 1"
    assert (job.spec().nodes, job.spec().machine) == (1, "a2-highgpu-2g")


def test_what_a_backend_does_not_support_is_hidden_and_comes_back(vertex):
    vertex.type(region="europe-west4").type("primary", spot=True, accelerator="T4", machine="n1-standard-8")
    vertex.choose_backend("dask")
    assert [each.name for each in vertex.pool_fields("primary")] == ["procs", "accelerator"]
    assert flags_in(vertex.type(staging="")) == "--backend dask --accelerator T4"
    vertex.choose_backend("vertex")
    assert "--accelerator T4 --spot --region europe-west4" in flags_in(vertex.type(staging="gs://bucket"))


def test_a_switch_that_is_on_by_default_can_be_turned_off(draft):
    assert flags_in(draft().type(distribute=True)) == ""
    assert flags_in(draft().type(distribute=False)) == "--distribute=false"


def test_a_backend_from_another_package_gets_its_fields(draft, faulty, remote):
    job = draft(backend="faulty")
    assert [each.name for each in job.option_fields()] == ["remote"]
    assert [each.name for each in job.pool_fields("worker")] == ["procs", "replicas"]
    assert not MachinePicker(job, "primary").machine_types
    assert review(job).problems[0].startswith("The faulty backend can't plan this job: TypeError")
    assert flags_in(job.type(remote=str(remote))) == f"--backend faulty --remote {remote}"
    assert str(remote) in review(job).request
