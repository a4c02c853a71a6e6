"""Runs jobs on three backends, while kernels, followers, agents and ranks are killed and the APIs fail.

SOAK_JOBS sets the number of jobs. SOAK_SEED fixes the jobs, their faults and the delays, but not how far each
process has got when a fault hits. With neither variable, this is a short run of ten jobs.
"""

import contextlib
import json
import os
import queue
import random
import time
import traceback
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from jupyter_dtrain.backends.batch.options import ID_TAG
from tests.backends.conftest import _stand_in, google, vertex  # noqa: F401 (fixtures)
from tests.harnesses.ray import TOKEN
from tests.soak import checks, ground_truth, processes
from tests.soak.job_driver import ApiFaults, JobDriver, UserKernel
from tests.soak.scenarios import KINDS, scenarios

JOBS = int(os.environ.get("SOAK_JOBS") or 10)
SEED = int(os.environ.get("SOAK_SEED") or (random.randrange(10**6) if os.environ.get("SOAK_JOBS") else 1))
CONCURRENCY = 4
CLEANUP_SECONDS = 60


class BackendInspector:
    """Asks the Vertex stand-in and the Ray cluster directly, so that no injected outage applies."""

    def __init__(self, cloud, cluster):
        self._cloud, self._cluster = cloud, cluster

    def launches(self, job):
        given = [each["labels"][ID_TAG] for each in self._cloud.jobs]
        given += [each["submission_id"] or "" for each in self._cluster.dashboard.jobs()]
        return [each for each in given if job.id in each]

    def lines(self, job):
        pieces = [name for name in self._cloud.objects() if job.id in name and name.endswith(".jsonl")]
        return ground_truth.lines_in("".join(self._cloud.get(name).decode() for name in pieces))

    def active(self):
        return [
            *(each for each in self._cloud.jobs if "endTime" not in each),
            *(each for each in self._cluster.dashboard.jobs() if each["status"] in ("PENDING", "RUNNING")),
            *(each for each in self._list_on_ray("actors") if each["state"] != "DEAD"),
            *(each for each in self._list_on_ray("placement_groups") if each["state"] != "REMOVED"),
        ]

    def _list_on_ray(self, kind):
        url = f"{self._cluster.url}/api/v0/{kind}?limit=10000"
        request = urllib.request.Request(url, headers={"Authorization": f"Bearer {TOKEN}"})
        with urllib.request.urlopen(request) as reply:
            return json.load(reply)["data"]["result"]["result"]


@pytest.mark.slow
@pytest.mark.not_preloaded  # it finds the followers to kill by their command lines
@pytest.mark.xdist_group("ray")
@pytest.mark.timeout(600 + 30 * JOBS)
def test_every_job_ends_in_its_true_state(request, on_ray, ray_ingress, shared_ray, project, store, tmp_path):
    request.getfixturevalue("caplog").set_level("CRITICAL", "gcp_storage_emulator.storage")  # logs each 404
    flags = {"local": {}, "ray": on_ray.flags, "vertex": request.getfixturevalue("vertex").flags}
    cloud = request.getfixturevalue("google")
    cloud.faults.create_quota = cloud.faults.log_quota = 10**6
    api_faults, backends = ApiFaults(ray_ingress, cloud), BackendInspector(cloud, shared_ray)
    of_other_tests = backends.active()  # the cluster is shared
    drivers = [
        JobDriver(each, flags[each.backend], tmp_path, store, api_faults) for each in scenarios(SEED, JOBS)
    ]
    waiting, problems, started = queue.SimpleQueue(), [], time.monotonic()
    for driver in (*drivers, *[None] * CONCURRENCY):
        waiting.put(driver)
    print(f"\nSoak: {JOBS} jobs, SOAK_SEED={SEED}")

    @contextlib.contextmanager
    def recording_problems(driver):
        try:
            yield
        except Exception:
            where = driver.job and store.folder(driver.job.id).path
            problems.append(
                f"{driver.scenario}\n{where}, {driver.injected}\n{traceback.format_exc(limit=-2)}"
            )

    def work():
        with (
            contextlib.closing(UserKernel(project)) as own,
            contextlib.closing(UserKernel(project, headless=True)) as headless,
        ):
            for driver in iter(waiting.get, None):
                with recording_problems(driver):
                    driver.run(headless if driver.scenario.ending == "abandon" else own)
                    print(
                        f"  {driver.name} on {driver.scenario.backend}: {driver.job.state}",
                        dict(driver.injected),
                    )

    with ThreadPoolExecutor(CONCURRENCY) as users:
        for user in [users.submit(work) for _ in range(CONCURRENCY)]:
            user.result()

    recorded = [driver for driver in drivers if driver.job]

    def find_leftovers():
        running = processes.mentioning(str(tmp_path / "soak-"), *(driver.job.id for driver in recorded))
        return [*running, *(each for each in backends.active() if each not in of_other_tests)]

    deadline = time.monotonic() + CLEANUP_SECONDS
    while (leftovers := find_leftovers()) and time.monotonic() < deadline:
        time.sleep(0.5)
    problems += [f"left behind: {each}" for each in leftovers]

    # The checks come last, so that a second launch or a late line has had time to appear.
    states = Counter()
    for driver in recorded:
        with recording_problems(driver):
            snapshot = store.folder(driver.job.id).snapshot()
            states.update([str(snapshot.state), *["retried"] * len(snapshot.attempts)])
            assert snapshot.state.finished, f"it never ended: {snapshot.activity}"
            checks.check_state(driver, snapshot)
            checks.check_launches(driver, snapshot, backends.launches(driver.job))
            checks.check_log(driver, snapshot, backends.lines(driver.job))

    injected = sum((driver.injected for driver in drivers), Counter())
    print(f"Soak: {JOBS} jobs in {time.monotonic() - started:.0f} s, SOAK_SEED={SEED}: {dict(states)}")
    print("Faults:", ", ".join(f"{kind} {injected[kind]}" for kind in KINDS))
    problems += [f"no fault of the kind `{kind}` was injected" for kind in KINDS if not injected[kind]]
    if problems:
        pytest.fail("\n\n".join([f"With SOAK_SEED={SEED} SOAK_JOBS={JOBS}:", *problems]), pytrace=False)
