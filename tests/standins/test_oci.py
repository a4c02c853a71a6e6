"""Tests that the stand-in refuses what OCI's documentation says is refused, or it would prove little."""

import io
import zipfile

import pytest

pytestmark = pytest.mark.xdist_group("oci")


@pytest.fixture
def client(oracle):
    import oci

    def connect(profile="DEFAULT"):
        config = oci.config.from_file(str(oracle.identity.config_file), profile)
        return oci.data_science.DataScienceClient(config, service_endpoint=oracle.endpoint)

    return connect


def job_for(oracle, variables=None, **machine):
    usual = {
        "jobInfrastructureType": "ME_STANDALONE",
        "shapeName": "VM.Standard2.1",
        "blockStorageSizeInGBs": 50,
    }
    return {
        "projectId": oracle.project,
        "compartmentId": oracle.compartment,
        "jobConfigurationDetails": {"jobType": "DEFAULT", "environmentVariables": variables or {}},
        "jobInfrastructureConfigurationDetails": usual | machine,
    }


def refusal_of(call, *arguments, **options):
    from oci.exceptions import ServiceError

    with pytest.raises(ServiceError) as raised:
        call(*arguments, **options)
    return f"{raised.value.code}: {raised.value.message}"


def test_signatures_and_limits_are_checked(oracle, client):
    assert "NotAuthenticated" in refusal_of(client("WRONG_KEY").create_job, job_for(oracle))
    for change, said in [
        ({"blockStorageSizeInGBs": 49}, "between 50"),
        ({"shapeName": "VM.Standard3.Flex"}, "must not be null"),
        ({"jobShapeConfigDetails": {"ocpus": 1, "memoryInGBs": 16}}, "only for flexible"),
        ({"variables": {"LONG": "x" * 20_000}}, "20000 characters"),
    ]:
        assert said in refusal_of(client().create_job, job_for(oracle, **change))
    assert oracle.jobs == []


def test_a_retry_token_stands_for_one_request(oracle, client):
    create = client().create_job
    assert len({create(job_for(oracle), opc_retry_token="one").data.id for _ in range(2)}) == 1
    assert "InvalidatedRetryToken" in refusal_of(create, job_for(oracle, {"A": "b"}), opc_retry_token="one")


def test_an_archive_has_one_folder_of_its_own_name_and_a_limit(oracle, client):
    def upload(member):
        with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
            archive.writestr(member, "")
        client().create_job_artifact(job, data.getvalue(), content_disposition="attachment; filename=job.zip")

    job = client().create_job(job_for(oracle)).data.id
    assert all("under one folder" in refusal_of(upload, member) for member in ("main.py", "other/main.py"))
    oracle.faults.artifact_limit = 10
    assert "TooLarge" in refusal_of(upload, "job/main.py")
