"""Removes what a job has left on the Ray head. `entrypoint` runs this script as a Ray job."""

from __future__ import annotations

import json
import os
import shutil
from pathlib import Path


def main() -> None:
    from ray._raylet import GcsClient

    home = Path.cwd()  # SESSION/runtime_resources/working_dir_files/PACKAGE
    request, logs = json.loads((home / "request.json").read_bytes()), home.parents[2] / "logs"
    job_id = request["job_id"]
    client = GcsClient(address=os.environ["RAY_ADDRESS"])
    for package in (f"_ray_pkg_dtrain{job_id}", home.name):
        client.internal_kv_del(f"gcs://{package}".encode(), True, None)
    client.internal_kv_del(f"{job_id}/".encode(), True, b"dtrain")
    for folder in (logs / "dtrain" / job_id, *home.parent.glob(f"_ray_pkg_dtrain{job_id}*"), home):
        shutil.rmtree(folder, ignore_errors=True)
    for package in (f"_ray_pkg_dtrain{job_id}*", home.name):
        for lock in home.parent.glob(f"{package}.zip.lock"):
            lock.unlink()
    for name in (f"dtrain-{job_id}", request["own_name"]):
        for log in (*logs.glob(f"job-driver-{name}.log*"), *logs.glob(f"jobs/supervisor-{name}.log*")):
            log.unlink()


if __name__ == "__main__":
    main()
