import base64
import json
import os
from pathlib import Path

import pytest

from jupyter_dtrain.images import ImageError
from jupyter_dtrain.images.logins import find_login
from jupyter_dtrain.images.publishing import pin
from jupyter_dtrain.images.reference import Reference
from tests.images.front import front
from tests.standins.registry import (
    PASSWORD,
    REFRESH_TOKEN,
    USER,
    log_in,
    push_base,
    registry,
    write_docker_config,
)
from tests.support.jobs import write


@pytest.fixture(scope="module", params=["basic", "token"])
def private(request):
    with registry(request.param) as host:
        yield host


def entry(password):
    return {"auth": base64.b64encode(f"{USER}:{password}".encode()).decode()}


def secret_for(image):
    login = find_login(Reference.parse(image))
    return login and login.secret


def test_dockers_login_pushes_and_mounts_the_base(publish, private, repository):
    large = push_base(f"{repository}-base", contents=os.urandom(1 << 20))
    with front(private) as relay:
        log_in(relay.host)
        base = publish(large, repository=f"{relay.host}/bases/large")
        relay.uploaded = 0
        image = publish(base, repository=f"{relay.host}/jobs/mounted")
        assert relay.uploaded < 100_000
        assert pin(f"{relay.host}/jobs/mounted:job-{image.partition('@sha256:')[2][:16]}") == image


def test_the_callback_comes_before_the_users_files(publish, base, private):
    log_in(private, password="stale")
    credentials = {private: (USER, PASSWORD)}.get
    assert publish(base, repository=f"{private}/jobs/a", credentials=credentials).startswith(private)


@pytest.mark.parametrize(("password", "who"), [(None, "anyone without a login"), ("wrong", "config.json")])
def test_a_denial_says_whose_and_how_to_log_in(publish, base, private, password, who):
    if password:
        log_in(private, password=password)
    with pytest.raises(ImageError, match=f"{who} push to .* docker login {private}") as caught:
        publish(base, repository=f"{private}/jobs/b")
    assert caught.value.permanent and "wrong" not in str(caught.value)


def test_tokens_are_had_anonymously_and_for_a_refresh_token(publish, base):
    with registry("token") as host:
        log_in(host)
        base = publish(base, repository=f"{host}/public/base")
        write_docker_config()
        assert "@sha256:" in publish(base)
        write_docker_config(auths={host: {"identitytoken": REFRESH_TOKEN}})
        assert publish(base, repository=f"{host}/jobs/a").startswith(host)


def test_a_hosts_helper_comes_before_the_store_and_the_file(install_program):
    answer = """#!/bin/sh\nprintf '{"Username": "u", "Secret": "%s for %s"}' NAME "$(cat)" """
    for name in ("own", "store"):
        install_program(f"docker-credential-{name}", answer.replace("NAME", name))
    write_docker_config(
        credHelpers={"a.example": "own", "b.example": "absent"},
        credsStore="store",
        auths={"a.example": entry("file"), "b.example": entry("file")},
    )
    assert secret_for("a.example/x") == "own for a.example"
    assert secret_for("python") == "store for https://index.docker.io/v1/"
    assert secret_for("b.example/x") == "file"


def test_podmans_file_is_read_by_its_longest_match(monkeypatch):
    monkeypatch.delenv("REGISTRY_AUTH_FILE")
    auths = {"quay.example": entry("all"), "quay.example/team": entry("team"), "docker.io": entry("hub")}
    write(Path(os.environ["XDG_RUNTIME_DIR"], "containers", "auth.json"), json.dumps({"auths": auths}))
    images = ["quay.example/team/a", "quay.example/teams/a", "python", "quay.example.org/a"]
    assert list(map(secret_for, images)) == ["team", "all", "hub", None]


@pytest.mark.parametrize("text", ["{", "[1]", '{"auths": {"a.example": {"auth": "a"}}}', '{"auths": 3}'])
def test_a_damaged_file_is_named(text):
    write(Path(os.environ["DOCKER_CONFIG"], "config.json"), text)
    with pytest.raises(ImageError, match=r"config\.json is not a valid credential file"):
        secret_for("a.example/x")
