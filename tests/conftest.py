import os
import runpy
import sys
from pathlib import Path

import pytest

from jupyter_dtrain.capture.files import modules
from jupyter_dtrain.client import lookup
from jupyter_dtrain.runtime.protocol.environment import looks_secret
from jupyter_dtrain.runtime.protocol.launch import JOB_VARIABLE
from jupyter_dtrain.runtime.system.machine import usable_cores
from jupyter_dtrain.runtime.system.reaper import kill_marked
from jupyter_dtrain.store.store import JobStore
from tests.standins.registry import isolated_environment
from tests.support.kernel import Kernel

pytest_plugins = [
    f"tests.harnesses.{path.stem}" for path in Path(__file__).parent.glob("harnesses/[a-z]*.py")
]

GUARD = Path(__file__).parent / "guard"
USERS_SETTINGS = (
    *("DTRAIN_", "RAY_", "DASK_", "KUBE", "CF_SDK_"),
    *("GOOGLE_", "GCLOUD_", "CLOUDSDK_", "CLOUD_ML_", "AWS_", "AZURE_", "OCI_"),
)


def pytest_addoption(parser):
    parser.addoption("--live", metavar="BACKEND", help="Run the contract on a real service, at your cost.")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Returns one more than there are cores, since a test often waits for a time limit or a poll."""
    return int(os.environ.get("PYTEST_XDIST_AUTO_NUM_WORKERS") or usable_cores() + 1)


def pytest_collection_modifyitems(config, items):
    if config.getoption("live"):  # no other test may run without the guard
        items[:] = [item for item in items if item.path.name == "test_contract.py"]


def pytest_configure(config):
    if config.getoption("live"):
        return
    runpy.run_path(str(GUARD / "sitecustomize.py"))
    for name, value in list(os.environ.items()):
        if looks_secret(name, value) or name.startswith(USERS_SETTINGS):
            del os.environ[name]
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every process would compile the package
    os.environ.update(
        PYTHONPATH=str(GUARD),
        KUBECONFIG=os.devnull,
        RAY_USAGE_STATS_ENABLED="0",
        NO_GCE_CHECK="true",
        AWS_EC2_METADATA_DISABLED="true",
        HF_HUB_OFFLINE="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        # Idle threads would spin in every process that imports NumPy or torch.
        OPENBLAS_NUM_THREADS="1",
        OMP_WAIT_POLICY="passive",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item, nextitem):
    """Tears down an xdist group's clusters after its last test, since even idle they would use a core."""
    group = item.get_closest_marker("xdist_group")
    in_groups = hasattr(item.config, "workerinput")  # without xdist, the groups' tests take turns
    if in_groups and group and nextitem and nextitem.get_closest_marker("xdist_group") != group:
        return item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
    return None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if os.environ.get("CI") and not item.get_closest_marker("gpu"):
        _fail_if_skipped(report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    if os.environ.get("CI"):
        _fail_if_skipped(report)
    return report


def _fail_if_skipped(report):
    if report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"CI may skip nothing but GPU tests: {report.longrepr[2]}"


@pytest.fixture(autouse=True)
def store(tmp_path_factory, monkeypatch, pytestconfig):
    """Gives each test its own job store and settings, and kills the test's jobs afterwards."""
    home = tmp_path_factory.mktemp("home")
    for name in ("DTRAIN_HOME", "DTRAIN_CACHE", "JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(home / name.lower()))
    logins = {
        name: str(home / name.lower()) for name in ("CLOUDSDK_CONFIG", "AZURE_CONFIG_DIR", "OCI_CONFIG_FILE")
    }
    for name, value in {**logins, **isolated_environment(home)}.items():
        # HOME is where the model cache and other Pythons are.
        if name != "HOME" and not pytestconfig.getoption("live"):
            monkeypatch.setenv(name, value)
    monkeypatch.setenv("DTRAIN_STOP_GRACE", "0.5")
    monkeypatch.setattr(lookup, "submitted_here", [])
    store = JobStore()
    yield store
    for job_id in store.ids():
        if not store.folder(job_id).finished:
            store.folder(job_id).request_cancel()
            kill_marked(f"{JOB_VARIABLE}={job_id}")


@pytest.fixture(autouse=True)
def tests_are_not_the_users_modules():
    """Keeps a capture in this process from taking one test's patches of a library for the user's own."""
    modules._installed.update(name for name in list(sys.modules) if name.partition(".")[0] == "tests")


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Returns the user's folder, which is also the working folder."""
    folder = tmp_path / "project"
    folder.mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def index(tmp_path, monkeypatch):
    """Returns an empty folder, and makes it the only place where pip finds packages."""
    (tmp_path / "index").mkdir()
    for name, value in {"NO_INDEX": "1", "FIND_LINKS": tmp_path / "index", "CONFIG_FILE": os.devnull}.items():
        monkeypatch.setenv(f"PIP_{name}", str(value))
    monkeypatch.delenv("PIP_CONSTRAINT", raising=False)
    return tmp_path / "index"


@pytest.fixture
def start_kernel(project):
    started = []

    def start(**options):
        started.append(Kernel(project, **options))
        return started[-1]

    yield start
    for kernel in started:
        kernel.close()


@pytest.fixture
def kernel(start_kernel):
    return start_kernel()
