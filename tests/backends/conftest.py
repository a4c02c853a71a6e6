"""Gives each backend a harness. To put a new one under the contract, add its fixture to `HARNESSES`."""

import contextlib
import os
import re
import tomllib
from pathlib import Path

import pytest

from jupyter_dtrain import backends
from tests.harnesses import Harness
from tests.standins.registry import isolated_environment, push_base, registry
from tests.standins.vertex import Vertex
from tests.support.folders import paths_under
from tests.support.jobs import write

GUIDE = Path(__file__).parents[2] / "docs/internals/writing-a-backend.md"


def _harness(name):
    """Returns the parameter for a backend. A group runs in one process, so its cluster is started once."""
    if name in ("oci", "azure", "ray", "codeflare", "dask"):
        return pytest.param(f"on_{name}", marks=pytest.mark.xdist_group(name))
    return name


CLOUDS = ["vertex", "oci", "azure"]
HARNESSES = ["local", "faulty", "example", *CLOUDS, "ray", "dask"]


def pytest_generate_tests(metafunc):
    more = [name for mark in metafunc.definition.iter_markers("also_on") for name in mark.args]
    for name, harnesses in {"backend": HARNESSES, "cloud": CLOUDS}.items():
        if name in metafunc.fixturenames and metafunc.definition.path.name == "test_contract.py":
            chosen = ["live"] if metafunc.config.getoption("live") else [*harnesses, *more]
            metafunc.parametrize(name, list(map(_harness, chosen)), indirect=True)


@pytest.fixture
def backend(request, project):
    return request.getfixturevalue(request.param)


@pytest.fixture
def cloud(request, project):
    return request.getfixturevalue(request.param)


@pytest.fixture
def local():
    return Harness({}, lose_next_reply=lambda: None, leftovers=lambda job_id: [], shared=False)


@pytest.fixture
def remote(tmp_path):
    (tmp_path / "remote").mkdir()
    return tmp_path / "remote"


@contextlib.contextmanager
def _installed(package, monkeypatch):
    """Makes the backend in that folder known here, and to the processes that start from here."""
    monkeypatch.syspath_prepend(package)
    monkeypatch.setenv("PYTHONPATH", str(package), prepend=os.pathsep)
    backends.installed.cache_clear()
    yield
    backends.installed.cache_clear()


@pytest.fixture
def faulty(project, remote, monkeypatch):
    with _installed(Path(__file__).parent / "faulty", monkeypatch):
        yield Harness(
            {"backend": "faulty", "remote": str(remote)},
            lose_next_reply=(remote / "lose-reply").touch,
            leftovers=lambda job_id: list(remote.glob(job_id)),
            shared=False,
            has_stacks=False,
        )


@pytest.fixture
def example(project, remote, tmp_path, monkeypatch):
    """Installs the guide's example backend, from the code and the entry point on the page."""

    def block(language):
        return re.search(f"(?s)```{language}\n(.*?)```", GUIDE.read_text())[1]

    def leftovers(job_id):
        staged = [str(path) for path in paths_under(remote / "staging") if path.is_file()]
        return [*(name for name in staged if job_id in name), *remote.glob(f"queue/{job_id}")]

    [(group, entries)] = tomllib.loads(block("toml"))["project"]["entry-points"].items()
    [(name, reference)] = entries.items()
    package = write(tmp_path / f"example/{reference.partition(':')[0]}.py", block("python")).parent
    write(package / "example-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: example\nVersion: 1\n")
    write(package / "example-1.dist-info/entry_points.txt", f"[{group}]\n{name} = {reference}\n")
    with _installed(package, monkeypatch):
        yield Harness(
            {"backend": name, "queue": str(remote / "queue"), "staging": str(remote / "staging")},
            lose_next_reply=lambda: None,
            leftovers=leftovers,
            read_object=lambda name: Path(name).read_bytes(),
        )


@pytest.fixture(scope="session")
def _stand_in(tmp_path_factory):
    with Vertex(tmp_path_factory.mktemp("vertex")) as server:
        yield server


@pytest.fixture
def google(_stand_in, project, index, preload, monkeypatch):
    """The stand-in for Vertex AI and Cloud Storage."""
    preload("jupyter_dtrain.backends.vertex.client", "jupyter_dtrain.storage.gcs", "google.cloud.logging_v2")
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", _stand_in.storage_endpoint)
    _stand_in.faults.api_quota = 10**6  # these tests poll far more often than a job would
    yield _stand_in
    _stand_in.reset()


@pytest.fixture
def vertex(google):
    where = {
        "backend": "vertex",
        "project": google.project,
        "region": google.region,
        "endpoint": google.endpoint,
    }
    return Harness(
        {**where, "staging": f"gs://{google.bucket}/{os.urandom(4).hex()}", "poll": 0.2},
        lose_next_reply=lambda: setattr(google.faults, "lose_create_replies", 1),
        leftovers=lambda job_id: [each for each in (*google.objects(), *google.jobs) if job_id in str(each)],
        read_object=google.get,
    )


@pytest.fixture
def vertex_sdist(vertex):
    vertex.flags["package"] = "sdist"
    return vertex


@pytest.fixture(scope="session")
def _registry():
    with registry() as host:
        yield host


@pytest.fixture
def base_image(_registry, tmp_path_factory, monkeypatch):
    for name, value in isolated_environment(tmp_path_factory.mktemp("images")).items():
        monkeypatch.setenv(name, value)
    return push_base(f"{_registry}/base:latest")


@pytest.fixture
def vertex_image(vertex, base_image):
    vertex.flags |= {
        "package": "image",
        "image": base_image,
        "image_repo": f"{base_image.partition('/')[0]}/jobs",
    }
    return vertex
