"""Keeps a job's own cluster alive: KubeRay removes it when this script ends. Sent as text; Python 3.9."""

import sys
import time
from typing import Any

SAVED = (0, 1)  # the exit codes of a job whose output has reached its staging


def watch(client: Any, name: str, arrival: float, grace: float, staged: bool) -> bool:
    """Waits for the job's end and the grace period. Returns whether it succeeded, which the RayJob keeps."""
    seen_at = time.monotonic()
    while time.monotonic() - seen_at < arrival:
        try:
            job = client.get_job_info(name)
        except (RuntimeError, OSError):  # the job has not arrived yet, or the dashboard is busy
            time.sleep(1)
            continue
        if job.status.is_terminal():
            time.sleep(0 if staged and job.driver_exit_code in SAVED else grace)
            return bool(job.status == "SUCCEEDED")
        seen_at = time.monotonic()
        time.sleep(1)
    return False


if __name__ == "__main__":
    from ray.job_submission import JobSubmissionClient

    name, arrival, grace, staged = sys.argv[1:]
    sys.exit(not watch(JobSubmissionClient(), name, float(arrival), float(grace), staged == "1"))
