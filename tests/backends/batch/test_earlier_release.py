"""Tests cloud jobs that finished under release 3b5259a. Running ones are in ../test_upgrade.py."""

import pytest

import jupyter_dtrain as dtrain
from tests.support.jobs import write

pytestmark = [pytest.mark.slow, pytest.mark.not_preloaded]

GROUPED = [pytest.param(f"on_{name}", marks=pytest.mark.xdist_group(name)) for name in ("oci", "azure")]


@pytest.mark.parametrize("cloud", ["vertex", *GROUPED], indirect=True)
def test_its_notes_are_enough_to_delete_a_finished_job(cloud, release, request):
    if cloud.flags["backend"] == "oci":
        cloud.flags["conda"] = "generalml_p311_cpu_x86_64_v3"  # Oracle has withdrawn the release's default
        request.getfixturevalue("oracle").faults.boot_volume = 1 << 30  # where the release worked
    job = dtrain.get_job(release.submit(write("train.py", "print('done')"), "--wait", **cloud.flags))
    assert (job.logs(0), bool(cloud.leftovers(job.id))) == ("done\n", True)
    job.delete()
    assert cloud.leftovers(job.id) == []
