"""`export`: what it writes, and that this runs with the notebook gone and jupyter-dtrain absent."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import jupyter_dtrain as dtrain
from jupyter_dtrain.capture import syntax_check
from jupyter_dtrain.runtime.system.network import ReservedPort
from tests.support.jobs import command, submit, write
from tests.support.pythons import find_python
from tests.support.wheels import make_environment

pytestmark = pytest.mark.usefixtures("project", "index")


@pytest.fixture
def bare(tmp_path):
    return make_environment(tmp_path / "bare")


def run(*words, **options):
    return subprocess.run(words, capture_output=True, text=True, **{"env": {}, **options})


def contents(folder):
    shutil.rmtree(Path(folder, "__pycache__"), ignore_errors=True)  # Python's, for __main__.py
    return {
        str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
    }


@pytest.mark.slow
@pytest.mark.parametrize("form", ["folder", "sdist", "docker"])
def test_two_kernels_export_the_same_bytes(start_kernel, form, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "1")  # a set's order is part of the notebook's state
    write("table.csv", "1,2")
    for name in ("first", "second"):
        os.utime("table.csv")
        kernel = start_kernel()
        kernel.run("import random\nclass Box: pass\nbox = Box(); box.words = {'a', 'b', 'c', 'd'}")
        for _ in range(1 if name == "first" else 2):
            kernel.run(
                f"%%dtrain export {name} --format {form}\nbox.words, open('table.csv'), random.random()"
            )
    assert contents("first") == contents("second") != {}
    assert os.getcwd().encode() not in b"".join(contents("first").values())


@pytest.mark.slow
def test_a_cell_runs_from_its_folder_alone(kernel, project, bare):
    kernel.run("import dataclasses\n@dataclasses.dataclass\nclass Model:\n    size: int")
    kernel.run("def grow(model):\n    model.size *= dtrain.world_size()\nmodel = Model(2)")
    kernel.run(
        "%%dtrain export ../job --backend vertex --nodes 2 --procs 2 --pull model --env A=1 -- word\n"
        "import os, sys\ngrow(model)\n"
        "os.write(1, f\"{os.environ['A']} {sys.argv[1]}\\n\".encode())\n"  # in one piece, or a stall tears it
        "open(f'out-{dtrain.rank()}', 'w').close()"
    )
    os.chdir("..")
    shutil.rmtree(project)
    before = contents("job")
    assert b"def grow(model):" in b"".join(text for name, text in before.items() if name.startswith("cells/"))

    done = run(bare, "-i", "job", input="print(model)")
    assert sorted(done.stdout.splitlines()) == [
        "Model(size=8)",
        *(f"[rank {rank}] 1 word" for rank in range(4)),
    ]
    assert sorted(os.listdir("dtrain-output")) == [f"out-{rank}" for rank in range(4)]
    assert contents("job") == before


def test_a_failure_is_its_exit_status(bare):
    command("export", "job", write("train.py", "x = 1\n1 / 0"), "--procs", "2")
    done = run(bare, "job")
    assert done.returncode == 1
    assert "failed in train.py, line 2: ZeroDivisionError" in done.stderr


def test_an_interrupt_stops_it(bare):
    command("export", "job", write("train.py", "import time; print('up'); time.sleep(600)"))
    running = subprocess.Popen([bare, "job"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    running.stdout.readline()
    running.send_signal(signal.SIGINT)
    assert running.communicate()[1] == "The job was stopped.\n"


def test_secrets_and_data_stay_outside(bare, monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "swordfish-0123")
    write("corpus/a.txt", "needle-" + "in-data")
    code = "import os; print(os.environ['HUB_TOKEN'], open('data/a.txt').read())"
    command("export", "job", write("train.py", code), "--secret", "HUB_TOKEN", "--data", "data=corpus")
    assert not any(b"swordfish" in text or b"needle" in text for text in contents("job").values())
    assert "This job needs HUB_TOKEN" in run(bare, "job").stderr
    os.rename("corpus", "moved")
    assert "finds no" in run(bare, "job", env={"HUB_TOKEN": "other"}).stderr
    assert (
        run(bare, "job", "--data", "data=moved", env={"HUB_TOKEN": "other"}).stdout
        == "[rank 0] *** needle-in-data\n"
    )


def test_an_export_takes_a_files_variables_from_where_it_runs(bare):
    variables = {"EPOCHS": "31415926", "TZ": "Asia/Kabul", "HF_AUTH": "hf_" + "Zq7R" * 9, "TEAM": "our words"}
    write(".env", "".join(f"{name}={value}\n" for name, value in variables.items()))
    code = "import os\nif 0: import dotenv; dotenv.load_dotenv()\nprint(os.getenv('EPOCHS'))"
    command("export", "job", write("train.py", code))
    assert not [each for each in variables.values() if each.encode() in b"".join(contents("job").values())]
    assert run(bare, "job", "--no-install").stderr.startswith("This job needs EPOCHS. Set that in the")
    done = run(bare, "job", "--no-install", env={"EPOCHS": "3"})
    assert "[rank 0] 3\n" in done.stdout and "The notebook had TZ, which this job may read" in done.stderr


def test_its_nodes_may_be_started_one_by_one(bare, request):
    command("export", "job", write("train.py", "print('here')"), "--nodes", "2")
    port = ReservedPort()
    request.addfinalizer(port.release)
    nodes = [
        subprocess.Popen(
            [bare, "job", "--node", node, "--leader", f"127.0.0.1:{port.number}"],
            env={"DTRAIN_TOKEN": "t"},
            stdout=subprocess.PIPE,
        )
        for node in "10"
    ]
    assert [node.communicate()[0] for node in nodes] == [b"[rank 1] here\n", b"[rank 0] here\n"]


@pytest.mark.slow
def test_the_sdist_installs_without_an_index(bare):
    write(".hidden/note", "kept")
    os.mkdir("logs")
    write("train.py", "print(open('.hidden/note').read()); open('logs/run.txt', 'w')")
    command("export", "dist", "train.py", "--format", "sdist", "--include", ".hidden")
    [sdist] = Path("dist").glob("*.tar.gz")
    subprocess.run([sys.executable, "-m", "pip", "--python", bare, "install", "-q", sdist], check=True)
    done = run(bare, "-m", "train_job", cwd="dist")
    assert (done.returncode, done.stdout) == (0, "[rank 0] kept\n")


def test_the_docker_context_installs_packages_before_it_copies_code(bare):
    for name in ("one", "two"):
        command("export", name, write("train.py", f"print({name!r})"), "--format", "docker")
    assert contents("one/environment") == contents("two/environment")
    steps = [
        line.split(" ", 1) for line in Path("two/Dockerfile").read_text().splitlines() if line[:1].isupper()
    ]
    assert [word for word, _ in steps] == [
        "ARG",
        "FROM",
        "ENV",
        "COPY",
        "RUN",
        "COPY",
        "WORKDIR",
        "ENTRYPOINT",
    ]
    for word, arguments in steps:
        if word in ("RUN", "ENTRYPOINT"):
            done = run(bare, *json.loads(arguments.replace("/opt/dtrain", "two"))[1:])
            assert done.returncode == 0, done.stderr
    assert done.stdout == "[rank 0] two\n"


def test_it_replaces_an_earlier_export_and_nothing_else():
    command("export", "job", write("old.py", "pass"))
    write("job/notes.txt", "mine")
    command("export", "job", write("new.py", "pass"))
    assert (os.listdir("job/files"), Path("job/notes.txt").read_text()) == (["new.py"], "mine")

    write("job/files/new.py", "edited")
    assert "has been edited" in command("export", "job", "old.py", check=False).stderr
    write("other/README.md", "mine")
    assert "README.md is in the way" in command("export", "other", "old.py", check=False).stderr
    assert (os.listdir("other"), Path("job/files/new.py").read_text()) == (["README.md"], "edited")
    assert dtrain.list_jobs() == []


@pytest.mark.parametrize("version", ["3.9", "3.13"])
def test_it_runs_on_other_pythons(version):
    code = r"import os, sys; os.write(1, b'%d.%d\n' % sys.version_info[:2])"  # both nodes write to one pipe
    command("export", "job", write("train.py", code), "--nodes", "2")
    assert f"[rank 1] {version}\n" in run(find_python(version), "job").stdout


def test_syntax_that_the_nodes_python_lacks_is_refused():
    with pytest.raises(dtrain.DTrainError, match=r"train.py, line 2: the nodes' Python 3.9 can't read this"):
        submit("match 1:\n    case _: pass", python=find_python("3.9"))


def test_syntax_is_judged_from_a_version_alone():
    assert [
        line for _, line, _ in syntax_check._faults("x", "\ntry: pass\nexcept* OSError: pass", (3, 10))
    ] == [3]
    text = "f'{d[\"k\"]}\\n'\nf'{d['k']}'\nf'''{\nd['k']}'''\nf'{\"\\n\".join(d)}'\n"
    code = f"from jupyter_dtrain.capture import syntax_check; print(*syntax_check._new_f_strings({text!r}))"
    assert run(find_python("3.13"), "-B", "-c", code, cwd=Path(dtrain.__file__).parents[1]).stdout == "2 5\n"
