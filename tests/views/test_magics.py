"""The magics, in real kernels."""

import json
import os
import signal
import sys

import pytest

import jupyter_dtrain as dtrain
from tests.support.jobs import Gate, follower_pid, processes_of, until, write

pytestmark = pytest.mark.slow


def test_loading_imports_no_framework_and_no_machinery(start_kernel):
    kernel = start_kernel(set_up="import sys; before = set(sys.modules)\n%load_ext jupyter_dtrain")
    loaded = kernel.value("sorted(set(sys.modules) - before)")
    assert {name.partition(".")[0] for name in loaded} <= {
        "IPython",
        "jupyter_dtrain",
        *sys.stdlib_module_names,
    }
    assert not any(
        f"jupyter_dtrain.{part}" in loaded for part in ("submission", "client", "follower", "status", "store")
    )


def test_the_cell_returns_and_its_card_stays_live(kernel, project):
    gate = Gate(project)
    cell = kernel.run(
        f"%%dtrain submit --procs 2 --as job\nprint('loss=0.31')\n{gate.code}\nprint('the end')"
    )
    assert cell.value is None
    kernel.read_until(lambda: "loss=0.31" in cell.card["text/plain"])
    assert kernel.value("job.state") == "running"
    gate.open()
    kernel.read_until(lambda: cell.card["text/plain"].startswith("✓ succeeded"))
    assert len(cell.displays) == 1
    assert "the end" in cell.card["text/html"]
    assert "the end" in kernel.run("job").card["text/html"]


def test_notebook_definitions_travel_there_and_back(kernel):
    kernel.run("import math\nscale = 3")
    kernel.run(
        "class Model:\n    def __init__(self): self.weight = 1\ndef step(m): m.weight *= math.sqrt(scale**2)"
    )
    kernel.run("model = Model()")
    kernel.run("%%dtrain submit --pull model --wait\nstep(model)")
    assert kernel.value("(type(model) is Model, model.weight)") == (True, 3)


def test_a_failure_is_one_traceback_in_cells_and_lines(kernel):
    kernel.run("def load(batch):\n    return 1 / batch")
    cell = kernel.attempt(
        "# train\n%%dtrain submit --procs 2 \\\n  --wait\n"
        "import time\nload(1 - dtrain.rank())\ntime.sleep(600)"
    )
    assert "rank 1 failed in cell 2, line 2: ZeroDivisionError" in cell.error
    assert "Cell 3, line 5\n    load(1 - dtrain.rank())" in cell.error
    assert "Cell 2, line 2, in load\n    return 1 / batch" in cell.error
    assert "jupyter_dtrain" not in cell.error
    assert (cell.error + cell.card["text/plain"]).count("Traceback") == 1


def test_mistakes_are_refused_before_launch(kernel):
    for cell, said in [
        ("%%dtrain submit --proc 2\npass", ["--proc is not a flag", "Did you mean --procs?"]),
        ("%%dtrain submit --procs {prcs}\npass", ["{prcs} can't be expanded"]),
        ("%%dtrain submit\nx = 1\nif x\n    pass", ["line 3", "if x"]),
        ("%%dtrain submit\nx = 1\nprint(epochz)", ["line 3", "epochz"]),
        ("%%dtrain submit --pull modle\nmodel = 1", ["modle"]),
        ("%%dtrain submit", ["There is nothing to run"]),
        ("%%dtrain\npass", ["A verb is missing"]),
        ("%%dtrain list\npass", ["list takes no cell"]),
    ]:
        error = kernel.error_of(cell)
        assert all(part in error for part in said), (cell, error)
        assert "jupyter_dtrain" not in error, cell
        assert dtrain.list_jobs() == [], cell


def test_a_second_run_attaches_unless_something_has_changed(kernel):
    cell = "%%dtrain submit --as job\nimport time; time.sleep(seconds)"
    kernel.run("seconds = 600")
    kernel.run(cell, "cell")
    first = kernel.value("job.id")
    assert f"attaches to job {first}" in kernel.run(cell, "cell").stderr
    assert kernel.value("job.id") == first

    kernel.run(cell.replace("--as", "--new --as"), "cell")
    kernel.run("seconds = 601")
    assert first in kernel.run(cell, "cell").card["text/plain"]
    assert len(dtrain.list_jobs()) == 3


def test_a_headless_kernel_always_launches(start_kernel):
    kernel = start_kernel(headless=True)
    for _ in range(2):
        kernel.run("%%dtrain submit --detach\nimport time; time.sleep(600)")
    assert len(dtrain.list_jobs()) == 2


@pytest.mark.parametrize(
    ("headless", "said", "state"), [(False, "%dtrain cancel", "running"), (True, "cancelled", "cancelled")]
)
def test_interrupting_a_wait(start_kernel, headless, said, state):
    kernel = start_kernel(headless=headless)
    cell = kernel.start("%%dtrain submit --wait\nimport time; print('under way'); time.sleep(600)")
    kernel.read_until(lambda: cell.displays and "under way" in cell.card["text/plain"])
    kernel.interrupt()
    kernel.read_until(lambda: cell.done)
    assert said in cell.error
    assert dtrain.get_job().state == state


@pytest.mark.parametrize("follower_too", [False, True])
def test_a_job_outlives_its_kernel(start_kernel, project, follower_too):
    gate, first = Gate(project), start_kernel()
    first.run("class Result:\n    def double(self): return 2 * self.value")
    first.run(
        "%%dtrain submit --procs 2 --pull result\n"
        "import sys\ndef say(i): sys.stdout.write(f'{i}\\n')\n"  # one write, so never torn
        f"for i in range(500): say(i)\n{gate.code}\nfor i in range(500, 1000): say(i)\n"
        "result = Result(); result.value = 21"
    )
    job = dtrain.get_job()
    until(lambda: "499" in job.logs())
    first.kill()
    if follower_too:
        os.kill(follower_pid(job.id), signal.SIGKILL)
    gate.open()
    until(lambda: not processes_of(job))

    second = start_kernel()
    second.run("%dtrain attach")
    assert second.value("result.double()") == 42
    expected = sorted(f"[rank {rank}] {i}" for rank in (0, 1) for i in range(1000))
    assert sorted(second.run("%dtrain logs").stdout.splitlines()) == expected


def test_twenty_jobs_at_once_from_four_kernels(start_kernel, project):
    gate, kernels = Gate(project), [start_kernel() for _ in range(4)]
    body = (
        "import os, socket\n"
        "address = (os.environ['MASTER_ADDR'], int(os.environ['MASTER_PORT']))\n"
        "server = dtrain.is_primary() and socket.create_server(address)\n"
        f"open('mine', 'w').write(str(number)); print('up')\n{gate.code}\n"
        "answer = (int(open('mine').read()), address[1])"
    )
    for index, kernel in enumerate(kernels):
        for number in range(5 * index, 5 * index + 5):
            kernel.start(f"number = {number}")
            kernel.start(f"%%dtrain submit --nodes 2 --framework torch --name j$number --pull answer\n{body}")
    until(lambda: sum(job.logs().count("up") for job in dtrain.list_jobs()) == 40)
    gate.open()
    numbers, ports = zip(
        *(dtrain.get_job(f"j{number}").result("answer") for number in range(20)), strict=True
    )
    assert numbers == tuple(range(20))
    assert len(set(ports)) == 20


def test_settings_by_config_and_spec(kernel):
    write("dtrain.toml", "[defaults]\nprocs = 4")

    def shape(flags=""):
        return kernel.run(f"%%dtrain submit --dry-run {flags}\npass").stdout

    assert kernel.run("%config DTrain.procs = 3").stderr == ""
    assert kernel.run("%config DTrain.python = None").stderr == ""
    assert "1 node × 3 procs" in shape()
    kernel.run("wide = dtrain.JobSpec(pools=[dtrain.Pool('worker', replicas=2)], procs=2)")
    assert "3 nodes × 2 procs" in shape("--spec wide")
    assert "3 nodes × 1 proc" in shape("--spec {wide} --procs 1")
    kernel.run("%config DTrain.procs = None")
    assert "1 node × 4 procs" in shape()
    assert "not recognized by `DTrain`" in kernel.run("%config DTrain.prcos = 3").stderr


def test_the_line_magic_runs_scripts_and_functions(kernel):
    write("train.py", "import sys; given = sys.argv[1:]")
    kernel.run("job = %dtrain submit train.py --pull given -- --lr {1 / 2}")
    assert kernel.value("given") == ["--lr", "0.5"]
    kernel.run("def train(): return dtrain.world_size()")
    kernel.run("for n in (2,):\n    job = %dtrain submit train --procs {n}")
    assert kernel.value("job.result()") == 2
    assert json.loads(kernel.run("%dtrain status job --json").stdout)["name"] == "train"


def test_a_flood_of_logs_is_cut_short_in_a_notebook(kernel):
    kernel.run("%%dtrain submit --wait\nfor i in range(200_000): print(i)")
    printed = kernel.run("%dtrain logs").stdout
    assert len(printed) < 500_000
    assert "are left out here" in printed
    assert printed.endswith("[rank 0] 199999\n")


def test_completion_and_help(kernel):
    write("dtrain.toml", "[profiles.large]")
    kernel.run("model = 1\n%dtrain submit -m this --name idioms --wait")  # no id starts with an i
    for typed, completed in {
        "%dtrain su": ["%dtrain submit"],
        "%%dtrain submit --pro": [f"%%dtrain submit --{name}" for name in ("procs", "profile", "project")],
        "%%dtrain submit --env-f": ["%%dtrain submit --env-file"],
        "%%dtrain submit --framework t": [
            f"%%dtrain submit --framework {name}" for name in ("tensorflow", "torch")
        ],
        "%%dtrain submit --profile=l": ["%%dtrain submit --profile=large"],
        "%%dtrain submit \\\n --pull x,mod": ["%%dtrain submit \\\n --pull x,model"],
        "%dtrain logs id": ["%dtrain logs idioms"],
    }.items():
        assert sorted(kernel.complete(typed)) == completed
    assert "%%dtrain submit\nprint" in kernel.complete("%%dtrain submit\nprin")
    assert "--procs N" in kernel.run("%%dtrain submit --help").stdout
    assert "download" in kernel.run("%dtrain").stdout


def test_the_extension_reloads_and_unloads(kernel):
    hooks = "sum(map(len, get_ipython().events.callbacks.values())) + len(get_ipython().ast_transformers)"
    loaded = kernel.value(hooks)
    kernel.run("%reload_ext jupyter_dtrain")
    assert kernel.value(hooks) == loaded
    kernel.run("%unload_ext jupyter_dtrain")
    assert kernel.value(hooks) < loaded
    assert kernel.value("get_ipython().find_cell_magic('dtrain')") is None
    assert kernel.value("get_ipython().find_line_magic('%dtrain')") is None


def test_a_first_line_that_lacks_its_verb_or_is_not_first(kernel):
    assert "start it with %%dtrain submit" in kernel.error_of("%%dtrain --procs 2\npass")
    assert "must come first in its cell" in kernel.error_of("x = 1\n%%dtrain submit --procs {x}\npass")


def test_an_empty_expansion_does_not_delete_the_latest_job(kernel):
    kernel.run("%%dtrain submit --wait --as job\npass")
    for words in ("{[]}", "{None}", "--older-than {None}"):
        assert "Say which job to delete" in kernel.error_of(f"%dtrain delete {words}")
    assert kernel.value("job.state") == "succeeded"
