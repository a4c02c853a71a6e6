"""What makes a submit the same job as an earlier one."""

import os

import pytest

from jupyter_dtrain import capture
from jupyter_dtrain.context import Origin
from jupyter_dtrain.spec import JobSpec
from jupyter_dtrain.spec.layers import Layer
from jupyter_dtrain.storage import Location
from jupyter_dtrain.submission import stored_data
from jupyter_dtrain.submission.config import make_config
from jupyter_dtrain.submission.fingerprint import fingerprint_of
from jupyter_dtrain.submission.plan import make_plan
from tests.standins.s3 import BUCKET, s3_server
from tests.support.jobs import until, write

pytestmark = pytest.mark.usefixtures("project")

VERTEX = {"backend": "vertex", "project": "acme", "region": "us-central1", "staging": "gs://acme/runs"}
IMAGE = {
    **VERTEX,
    "image_repo": "us-docker.pkg.dev/acme/jobs/train",
    "service_account": "a@acme.iam.gserviceaccount.com",
}


@pytest.fixture
def fingerprint(store, project):
    def fingerprint(**flags):
        config = make_config(Layer({**flags, "dry_run": True}), (), {}, [])
        plan = make_plan(store, capture.Script(write("train.py", "pass")), config, Origin(str(project)), {})
        return fingerprint_of(plan, "the bundle's digest")

    return fingerprint


@pytest.mark.parametrize(
    "flags",
    [
        {},
        VERTEX,
        {"backend": "oci", "project": "ocid1.datascienceproject.oc1.iad.a", "staging": "oci://runs@acme/a"},
        {
            "backend": "azure",
            "subscription": "00000000-0000-0000-0000-000000000000",
            "resource_group": "g",
            "workspace": "lab",
        },
        {"backend": "ray", "address": "http://127.0.0.1:8265"},
        {"backend": "dask", "address": "tcp://127.0.0.1:8786"},
        {"backend": "codeflare", "namespace": "team"},
    ],
    ids=lambda flags: flags.get("backend", "local"),
)
def test_an_unchanged_submit_is_the_same_job_on_every_backend(fingerprint, flags):
    assert fingerprint(nodes=2, **flags) == fingerprint(nodes=2, wait=True, as_="job", **flags)


def test_every_setting_counts(fingerprint):
    write("Dockerfile", "FROM ubuntu")
    changes = [
        {},
        {"staging": "gs://acme/other"},
        {"package": "image"},
        {"package": "image", "image_repo": "us-docker.pkg.dev/acme/jobs/other"},
        {"dockerfile": "Dockerfile"},
        {"secret": "HUB=projects/acme/secrets/hub/versions/1"},
        {"secret": "HUB=projects/acme/secrets/hub/versions/2"},
    ]
    assert len({fingerprint(**IMAGE | change) for change in changes}) == len(changes)


@pytest.mark.parametrize("flags", [{}, IMAGE], ids=["local", "vertex"])
@pytest.mark.parametrize("file", ["sets/deep/train.csv", "sets/new.csv", "env/Dockerfile", "env/setup.sh"])
def test_the_files_that_settings_name_count_by_content(fingerprint, flags, file):
    def lay_out():
        write("sets/deep/train.csv", "1")
        write("env/Dockerfile", "FROM ubuntu\nCOPY setup.sh /\n")
        write("env/setup.sh", "")
        return fingerprint(data="sets", dockerfile="env/Dockerfile", **flags)

    before = lay_out()
    assert lay_out() == before
    write(file, "2")
    assert fingerprint(data="sets", dockerfile="env/Dockerfile", **flags) != before


def test_a_file_too_large_to_read_counts_by_its_size_and_time(fingerprint):
    os.truncate(write("big.bin", ""), 1 << 40)
    before = fingerprint(data="big.bin")
    os.utime("big.bin", (0, 0))
    assert fingerprint(data="big.bin") != before


@pytest.mark.slow
def test_data_in_a_store_counts_by_its_listing(tmp_path, monkeypatch):
    spec = JobSpec(data=f"sets=s3://{BUCKET}/sets")
    with s3_server() as variables:
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        (file := Location(f"s3://{BUCKET}/sets/train.csv")).write(b"1")
        stored_data.record_listing(spec, tmp_path)
        until((tmp_path / "data-listing").exists)
        assert stored_data.has_changed(spec, tmp_path) is False
        file.write(b"2")
        assert stored_data.has_changed(spec, tmp_path) is True
