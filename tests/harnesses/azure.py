"""Runs the `azure` backend with the real SDKs, against the stand-in."""

import pytest

from tests.harnesses import Harness


@pytest.fixture(scope="session")
def azure_server(tmp_path_factory):
    from tests.standins.azure import Azure

    with Azure(tmp_path_factory.mktemp("azure")) as server:
        yield server


@pytest.fixture
def azure(azure_server, monkeypatch):
    """Yields the stand-in. Its stores take the workspace's signatures, since no key is set."""
    for name, value in azure_server.variables.items():
        monkeypatch.setenv(name, value)
    yield azure_server
    azure_server.reset()


@pytest.fixture
def azure_key(azure, monkeypatch):
    """Sets the account's key, for containers and shares that the workspace does not know."""
    for name, value in azure.key_variables.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def on_azure(azure, project, index, preload):
    preload("jupyter_dtrain.backends.azure.client", "azure.ai.ml", "azure.identity")
    return Harness(
        {
            "backend": "azure",
            "subscription": azure.subscription,
            "resource_group": azure.group,
            "workspace": azure.workspace,
            "endpoint": azure.endpoint,
            "token_file": str(azure.token_file),
            "poll": 0.2,
        },
        lose_next_reply=lambda: setattr(azure, "lose_job_replies", 1),
        leftovers=azure.leftovers,
        read_object=lambda name: (azure.container(azure.default_container) / name).read_bytes(),
    )
