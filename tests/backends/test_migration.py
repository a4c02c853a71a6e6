"""What Ray and Dask jobs of release 3b5259a have staged can be read, resumed from and deleted.

`formats/ray-dask-1` is the --staging of two jobs of that release. The Ray job's archive was packed again by
that release, without the paths of its machine and without most of the runtime.
"""

import shutil
from pathlib import Path

import pytest

from jupyter_dtrain.backends import AttemptPaths
from jupyter_dtrain.backends.cluster import ClusterOutput, fetch_staged_job, is_staged
from jupyter_dtrain.backends.dask.staged import staging_of
from jupyter_dtrain.backends.staging import Staging
from jupyter_dtrain.runtime.checkpoints.records import unpack
from jupyter_dtrain.runtime.checkpoints.restoring import restore
from jupyter_dtrain.runtime.protocol.events import EventReader
from jupyter_dtrain.runtime.system.files import files_under
from tests.support.jobs import write

RAY_JOB, DASK_JOB = "faj9dggs", "z3yew2h7"


@pytest.fixture
def staged(tmp_path):
    return shutil.copytree(Path(__file__).parents[1] / "formats/ray-dask-1", tmp_path / "staged")


def paths_of(job_id, folder):
    return AttemptPaths(job_id, *(folder / name for name in ("bundle", "launch.json", "out", "private", "c")))


def assert_whole(paths, ranks):
    lines = [event["text"] for event in EventReader(paths.out).read() if event["kind"] == "log"]
    assert sorted(lines) == [f"rank {rank} {step}\n" for rank in range(ranks) for step in ("began", "ended")]
    for rank in range(ranks):
        assert (paths.out / f"artifacts/{rank}/output/part-{rank}").read_text() == "done"
    assert restore(paths.out, paths.private / "packed")
    unpack(paths.private / "packed", paths.private / "resumed")
    assert (paths.private / "resumed/epoch").read_text() == "7"


def test_a_ray_job_is_adopted_from_staging_alone(staged, tmp_path):
    paths, staging = paths_of(RAY_JOB, tmp_path / "job"), Staging(str(staged / "ray"), RAY_JOB)
    assert is_staged(staging)
    fetch_staged_job(staging, paths)
    assert paths.launch.exists() and (paths.bundle / "files/train.py").exists()
    status = ClusterOutput(paths, staging).status_from_staging()
    assert (status.finished, status.error, status.cancelled) == (True, "", False)
    assert_whole(paths, ranks=1)
    staging.remove()
    assert list(files_under(staged / "ray")) == []


def test_a_dask_job_goes_on_from_where_its_old_follower_was(staged, tmp_path):
    paths, place = paths_of(DASK_JOB, tmp_path / "job"), staged / f"dask/dtrain/jobs/{DASK_JOB}/depot"
    write(paths.bundle / "lib/jupyter_dtrain/runtime/guest/__init__.py", "")
    staging, later = staging_of(paths, {"staging": str(place)}), place / "000007.parcel"
    later.rename(tmp_path / "held back")
    output = ClusterOutput(paths, staging)
    assert output.status_from_staging(controller_is_gone=False) is None
    assert output.begun and not output.status.finished

    (place / "000000.parcel").unlink()  # it is never read again
    later.write_bytes((tmp_path / "held back").read_bytes()[:-1])
    with pytest.raises(ValueError, match="were sent"):
        output.status_from_staging(controller_is_gone=False)
    (tmp_path / "held back").replace(later)
    assert output.status_from_staging(controller_is_gone=False).finished
    assert_whole(paths, ranks=2)
    staging.remove()
    assert list(files_under(staged / "dask")) == []
