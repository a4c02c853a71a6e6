"""Runs the `oci` backend with the real SDK, against the stand-in."""

import os

import pytest

from tests.harnesses import Harness


@pytest.fixture(scope="session")
def _oci(tmp_path_factory):
    from tests.standins.oci import Oci

    with Oci(tmp_path_factory.mktemp("oci")) as server:
        yield server


@pytest.fixture
def oracle(_oci, store, project, index, preload, monkeypatch):
    """Yields the stand-in for Data Science, Logging and Object Storage, and sets an API key for it."""
    preload("jupyter_dtrain.backends.oci.client", "jupyter_dtrain.storage.oci")
    monkeypatch.setenv("OCI_CLI_CONFIG_FILE", str(_oci.identity.config_file))
    monkeypatch.setenv("OCI_OBJECT_STORAGE_ENDPOINT", _oci.endpoint)
    yield _oci
    _oci.reset()


@pytest.fixture
def on_oci(oracle):
    def leftovers(job_id):
        return [each for each in (*oracle.objects(), *oracle.jobs, *oracle.runs) if job_id in str(each)]

    where = {"backend": "oci", "project": oracle.project, "endpoint": oracle.endpoint}
    return Harness(
        {**where, "staging": f"{oracle.uri}/{os.urandom(4).hex()}", "poll": 0.2},
        lose_next_reply=lambda: oracle.faults.lose_replies.append("create_job_run"),
        leftovers=leftovers,
        read_object=lambda name: (
            oracle.storage.folder_of(oracle.namespace, oracle.bucket) / name
        ).read_bytes(),
    )
