"""Tests which environment variables travel, and which of them are stored."""

import pytest

from jupyter_dtrain.capture.env_vars.library_variables import read_by_libraries

TOKEN = "hf_" + "Zq7RbT2mKx9LwV4cNp8HdY3sFg6JaE5uBo"
WEBHOOK = "https://hooks.slack.com/services/T0001/B0002/" + "Xk29fjQ0aLm3ZpR7tYw1CvB8"
SECRETS = {
    "HF_AUTH": TOKEN,
    "NOTIFY": WEBHOOK,
    "DATA_URL": "https://b.s3.amazonaws.com/d.csv?X-Amz-Signature=5d41402abc4b2a76b9719d911017c592",
    "PIP_EXTRA_INDEX_URL": "https://ci:s3cr3t-9@pypi.corp.test/simple",
    "LOGIN": "pQ4xT9bLm2Vz8KcR5nWd",
    "HUB_TOKEN": "swordfish-0123",
}
SETTINGS = {"EPOCHS": "31415926", "LR_HEAD": "0.271828", "TEAM": "plain words of ours", "NCCL_DEBUG": "TRACE"}
FILE = "".join(f"{name}='{value}'\n" for name, value in (SECRETS | SETTINGS).items())


@pytest.fixture
def loaded(notebook):
    notebook.write({".env": FILE})
    notebook.run("import os\nfrom dotenv import load_dotenv\nload_dotenv('.env')")
    return notebook


def passed(job):
    return {each.name for each in job.passed}


def test_a_dotenv_file_may_be_utf16(notebook):
    (notebook.folder / ".env").write_text("EPOCHS=3\n", encoding="utf-16")
    notebook.run("import os\nfrom dotenv import load_dotenv")
    assert notebook.answer("load_dotenv(encoding='utf-16')\nanswer = os.getenv('EPOCHS')") == "3"


def test_a_dotenv_file_that_is_not_unicode_is_refused_only_if_the_job_loads_it(notebook):
    (notebook.folder / ".env").write_text("EPOCHS=3 # 5 €\n", encoding="cp1252")
    notebook.run("import os\nfrom dotenv import load_dotenv")
    assert notebook.answer("answer = 1") == 1
    refusal = notebook.refusal("load_dotenv(encoding='cp1252')\nprint(os.getenv('EPOCHS'))")
    assert ".env" in refusal
    assert "Save the file as UTF-8" in refusal


def test_a_variable_from_a_file_travels_only_if_the_job_may_read_it(loaded):
    loaded.write(
        {
            "helper.py": "from os import getenv as setting\ndef team(): return setting('TEAM')",
            "run.sh": "echo ${EPOCHS}",
            "conf.yaml": "team: ${oc.env:TEAM,nobody}",
        }
    )
    loaded.run("def need(name): return os.environ[name]", "def epochs(): return os.getenv('EPOCHS')")
    expected = {
        "print(1)": set(),
        "os.environ['TEAM'] = 'other'": set(),
        "epochs()": {"EPOCHS"},
        "import helper": {"TEAM"},
        "!python helper.py": {"TEAM"},
        "!echo $TEAM": {"TEAM"},
        "open('run.sh'), open('conf.yaml')": {"EPOCHS", "TEAM"},
        "part = 'HEAD'\nos.environ[f'LR_{part}']": {"LR_HEAD"},
        "os.environ['HUB_TOKEN'], os.getenv('NOTIFY')": {"HUB_TOKEN", "NOTIFY"},
        "need('LOGIN')": {"LOGIN", "PIP_EXTRA_INDEX_URL", *SETTINGS},
        "dict(os.environ)": {"PIP_EXTRA_INDEX_URL", *SETTINGS},
        "!./unknown": {"PIP_EXTRA_INDEX_URL", *SETTINGS},
        "import numpy": {"PIP_EXTRA_INDEX_URL", "NCCL_DEBUG"},
    }
    jobs = {body: loaded.pack(body) for body in expected}
    assert {body: passed(job) for body, job in jobs.items()} == expected
    assert not jobs["print(1)"].warnings
    assert "add --secret HF_AUTH" in " ".join(jobs["dict(os.environ)"].warnings)
    everything = jobs["need('LOGIN')"]
    assert {each.name for each in everything.passed if each.is_secret} == {"LOGIN", "PIP_EXTRA_INDEX_URL"}
    assert {each.name for each in everything.passed if each.is_required} == {"LOGIN"}
    for job in (jobs["print(1)"], everything):
        stored = b"".join(data for name, data in job.contents().items() if not name.startswith("lib/"))
        said = "\n".join([*job.receipt.lines(), *job.warnings]).encode()
        assert not [value for value in (SECRETS | SETTINGS).values() if value.encode() in stored + said]


def test_settings_classes_and_setup_commands_read_variables_too(loaded):
    loaded.run(
        "from pydantic_settings import BaseSettings\nclass S(BaseSettings):\n    epochs: int\n    login: str"
    )
    assert loaded.answer("s = S(); answer = s.epochs, len(s.login); del s") == (31415926, 20)
    assert "TEAM" in passed(loaded.pack("pass", commands=["echo $TEAM"]))


def test_a_copy_of_a_files_secret_is_refused_and_one_of_its_settings_is_not(loaded):
    loaded.run("config = {'who': os.environ['LOGIN']}\nepochs = os.environ['EPOCHS']")
    assert "`config['who']` holds the secret LOGIN" in loaded.refusal("config")
    assert loaded.answer("answer = epochs") == "31415926"


def test_a_job_that_loads_the_file_itself_gets_what_it_reads(notebook):
    code = (
        "import os, dotenv\ndotenv.load_dotenv()\nanswer = os.environ['EPOCHS'], len(os.environ['HUB_TOKEN'])"
    )
    notebook.write({".env": FILE, "train.py": code})
    job = notebook.pack(("Script", "'train.py'"), pull=["answer"])
    assert not job.holds("swordfish") and job.run().answer() == ("31415926", 14)
    notebook.write({".env": "APP_EPOCHS=7\nOTHER_EPOCHS=8"})
    notebook.run(
        "from pydantic_settings import BaseSettings\nclass S(BaseSettings):\n    epochs: int = 1\n"
        "    model_config = {'env_file': '.env', 'env_prefix': 'APP_'}"
    )
    job = notebook.pack("answer = S().epochs", pull=["answer"])
    assert passed(job) == {"APP_EPOCHS"} and job.run().answer() == 7
    assert "will find no .env" in notebook.pack("import dotenv; dotenv.dotenv_values()").warnings[0]


def test_what_a_cell_sets_by_name_is_stored_unless_it_is_secret(loaded):
    loaded.run(
        "os.environ.update({'A': '1'}, B='2')\n%env C=3",
        "for name, value in {'D': '4'}.items(): os.environ[name] = value",
        f"os.environ.setdefault('TEAM', 'no')\nos.environ['HOOK'] = {WEBHOOK.replace('T0001', 'T0003')!r}",
        "getpass = lambda: 'some words'\nos.environ['TYPED'] = getpass()\nos.environ['MY_TOKEN'] = 'hush'",
    )
    job = loaded.pack("os.getenv('MY_TOKEN')")
    assert job.manifest["env"] == {"A": "1", "B": "2", "C": "3", "D": "4"}
    assert {each.name: each.is_secret for each in job.passed} == {"HOOK": True, "TYPED": True}
    assert "add --secret MY_TOKEN" in job.warnings[0]


def test_libraries_read_by_name_by_prefix_through_what_they_need_and_in_native_code(tmp_path, monkeypatch):
    site = tmp_path / "site-packages"
    files = {
        "outer/__init__.py": "import inner",
        "outer-1.dist-info/METADATA": "Name: outer\nVersion: 1\nRequires-Dist: inner>=1",
        "outer-1.dist-info/RECORD": "outer/__init__.py,,",
        "inner.py": "import os\nos.getenv('PLAIN_ONE'), os.environ.get('WORD'), f'BUILT_{x}', 'DEBUG'",
        "inner-1.dist-info/METADATA": "Name: inner\nVersion: 1",
        "inner-1.dist-info/RECORD": "inner.py,,",
    }
    for name, text in files.items():
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).write_text(text)
    monkeypatch.syspath_prepend(site)
    read = {"PLAIN_ONE", "WORD", "BUILT_LATER", "OUTER_MODE", "OMP_NUM_THREADS", "TZ"}
    assert read_by_libraries({*read, "DEBUG", "PLAIN_TWO"}, {"outer"}) == read
    assert read_by_libraries({*read, "DEBUG"}, {"os"}) == {"TZ"}
    assert read_by_libraries({"NPY_ENABLE_CPU_FEATURES", "TEAM_NAME"}, {"numpy"}) == {
        "NPY_ENABLE_CPU_FEATURES"
    }


TRACKER = """
import os, socket
def start():
    global servers
    servers = socket.create_server(("127.0.0.1", 0)), socket.socket(socket.AF_UNIX)
    servers[1].bind(SOCKET)
    port = servers[0].getsockname()[1]
    os.environ.update(T_TCP=f"3-tcp-localhost-{port}", T_UNIX=f"3-unix-{SOCKET}", T_PID=str(os.getpid()))
    os.environ.update(T_SEED=str(os.getpid()), T_URL=f"http://localhost:{port}", WANDB_SERVICE="3-1-any")
"""


def test_what_leads_to_the_kernels_process_stays_behind(notebook, tmp_path_factory):
    notebook.write({"tracker.py": f"SOCKET = {str(tmp_path_factory.mktemp('s') / 's')!r}" + TRACKER})
    notebook.run("import os, tracker\ntracker.start()")
    job = notebook.pack("dict(os.environ)")
    assert passed(job) == {"T_SEED", "T_URL"} and not job.manifest["env"]
    assert job.warnings == (
        "$T_URL leads to a server that this kernel started. Other machines can't reach it.",
    )


# As the real ones do: MLflow keeps the experiment in a variable and the open run in memory.
MLFLOW = """
import os, types
run = None
def get_tracking_uri(): return os.getenv("MLFLOW_TRACKING_URI", "sqlite:///" + os.path.abspath("mlflow.db"))
def is_tracking_uri_set(): return "MLFLOW_TRACKING_URI" in os.environ
def set_tracking_uri(uri): os.environ["MLFLOW_TRACKING_URI"] = uri
def set_experiment(name): os.environ["MLFLOW_EXPERIMENT_ID"] = str(experiments().index(name))
def experiments(): return open(get_tracking_uri().removeprefix("sqlite:///")).read().split()
def experiment(): return experiments()[int(os.environ["MLFLOW_EXPERIMENT_ID"])]
def active_run(): return run
def start_run(run_id):
    global run
    run = types.SimpleNamespace(info=types.SimpleNamespace(run_id=run_id))
"""
WANDB = "run = None\ndef init():\n    global run\n    run = 1\ndef log(row): pass"


def test_a_trackers_store_and_open_run_travel_or_are_refused(notebook, tmp_path, monkeypatch):
    (site := tmp_path / "site-packages").mkdir()
    (site / "mlflow.py").write_text(MLFLOW)
    (site / "wandb.py").write_text(WANDB)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=":")
    notebook.write({"mlflow.db": "first mine", "runs/other.db": "other"})
    notebook.run(f"import os, sys\nsys.path.append({str(site)!r})\nimport mlflow, wandb")
    notebook.run("mlflow.set_experiment('mine')\nmlflow.start_run('r1')\nwandb.init()")
    body = "answer = mlflow.experiment(), mlflow.active_run().info.run_id"
    assert notebook.answer(body) == ("mine", "r1")
    notebook.run("mlflow.set_tracking_uri('sqlite:///' + os.path.abspath('runs/other.db'))")
    notebook.run("mlflow.set_experiment('other')")
    assert notebook.answer(body) == ("other", "r1")
    assert "Move wandb.init() into this cell" in notebook.refusal("wandb.log({})")
    notebook.pack("wandb.init(); wandb.log({})")
