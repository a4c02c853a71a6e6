import subprocess
import sys

import pytest

from jupyter_dtrain.images import problem_with
from jupyter_dtrain.images.reference import Reference
from jupyter_dtrain.storage.hosts import is_loopback

DIGEST = "sha256:" + "a" * 64


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("python", "docker.io/library/python:latest"),
        ("python:3.11-slim", "docker.io/library/python:3.11-slim"),
        ("pytorch/pytorch:2", "docker.io/pytorch/pytorch:2"),
        ("index.docker.io/python:3", "docker.io/library/python:3"),
        ("localhost/a", "localhost/a:latest"),
        ("[::1]:5000/a/b_c:v1", "[::1]:5000/a/b_c:v1"),
        (f"us-docker.pkg.dev/p/r/a.py310:v1@{DIGEST}", f"us-docker.pkg.dev/p/r/a.py310@{DIGEST}"),
    ],
)
def test_names_mean_what_they_mean_to_docker(typed, meant):
    assert str(Reference.parse(typed)) == meant


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("https://ghcr.io/a/b", "Write ghcr.io/a/b"),
        ("ghcr.io/Team/a", "lower-case"),
        ("", "lower-case"),
        ("ghcr.io/a/../b", "lower-case"),
        ("--help", "lower-case"),
        ("python\nRUN true", "lower-case"),
        ("python:", "a tag"),
        ("python:3\n", "a tag"),
        ("python@sha256:abc", "a digest"),
        ("host:99999/a", "host"),
    ],
)
def test_a_bad_name_gets_advice(typed, advice):
    assert advice in problem_with(typed)


def test_a_repository_has_no_version():
    assert problem_with("localhost:5000/a", repository=True) is None
    assert "alone, ghcr.io/a/b" in problem_with("ghcr.io/a/b:v1", repository=True)


def test_only_this_machine_counts_as_loopback():
    assert all(map(is_loopback, ["localhost", "localhost:5000", "127.0.0.2:1", "[::1]", "[::1]:5000"]))
    assert not any(map(is_loopback, ["localhost.example.com", "127.0.0.1.example.com", "10.0.0.1:5000"]))


def test_checking_a_name_loads_no_network_library():
    code = "import sys, jupyter_dtrain.images as i; i.problem_with('a'); print('requests' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
