"""Jobs on three backends, while kernels, followers, agents and ranks are killed and the APIs are cut.

SOAK_JOBS sets how many, and SOAK_SEED the seed. That fixes the jobs, their faults and the delays, though not
what each process has got to by then. With neither, this is the short form.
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

from jupyter_dtrain.backends.vertex.options import ID_LABEL
from tests.backends.conftest import _stand_in, google, vertex  # noqa: F401 (fixtures)
from tests.harnesses.ray import TOKEN
from tests.soak import checks, notes, victims
from tests.soak.ordeal import Desk, Ordeal, Services
from tests.soak.scenarios import KINDS, scenarios

JOBS = int(os.environ.get("SOAK_JOBS") or 10)
SEED = int(os.environ.get("SOAK_SEED") or (random.randrange(10**6) if os.environ.get("SOAK_JOBS") else 1))
AT_ONCE = 4
SECONDS_TO_CLEAR_UP = 60


class Backends:
    """What the stand-in and the cluster know, asked past all cuts."""

    def __init__(self, cloud, cluster):
        self._cloud, self._cluster = cloud, cluster

    def launches(self, job):
        given = [each["labels"][ID_LABEL] for each in self._cloud.jobs]
        given += [each["submission_id"] or "" for each in self._cluster.dashboard.jobs()]
        return [each for each in given if job.id in each]

    def lines(self, job):
        pieces = [name for name in self._cloud.objects() if job.id in name and name.endswith(".jsonl")]
        return notes.lines_in("".join(self._cloud.get(name).decode() for name in pieces))

    def at_work(self):
        return [
            *(each for each in self._cloud.jobs if "endTime" not in each),
            *(each for each in self._cluster.dashboard.jobs() if each["status"] in ("PENDING", "RUNNING")),
            *(each for each in self._of_ray("actors") if each["state"] != "DEAD"),
            *(each for each in self._of_ray("placement_groups") if each["state"] != "REMOVED"),
        ]

    def _of_ray(self, kind):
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
    services, backends = Services(ray_ingress, cloud), Backends(cloud, shared_ray)
    others = backends.at_work()  # the cluster is shared with other tests
    ordeals = [Ordeal(each, flags[each.backend], tmp_path, store, services) for each in scenarios(SEED, JOBS)]
    waiting, problems, started = queue.SimpleQueue(), [], time.monotonic()
    for ordeal in (*ordeals, *[None] * AT_ONCE):
        waiting.put(ordeal)
    print(f"\nSoak: {JOBS} jobs, SOAK_SEED={SEED}")

    @contextlib.contextmanager
    def noting(ordeal):
        try:
            yield
        except Exception:
            where = ordeal.job and store.folder(ordeal.job.id).path
            problems.append(f"{ordeal.scenario}\n{where}, {ordeal.struck}\n{traceback.format_exc(limit=-2)}")

    def work():
        with contextlib.closing(Desk(project)) as own, contextlib.closing(Desk(project, True)) as headless:
            for ordeal in iter(waiting.get, None):
                with noting(ordeal):
                    ordeal.run(headless if ordeal.scenario.fate == "abandon" else own)
                    print(
                        f"  {ordeal.name} on {ordeal.scenario.backend}: {ordeal.job.state}",
                        dict(ordeal.struck),
                    )

    with ThreadPoolExecutor(AT_ONCE) as users:
        for user in [users.submit(work) for _ in range(AT_ONCE)]:
            user.result()

    recorded = [ordeal for ordeal in ordeals if ordeal.job]

    def left():
        processes = victims.naming(str(tmp_path / "soak-"), *(ordeal.job.id for ordeal in recorded))
        return [*processes, *(each for each in backends.at_work() if each not in others)]

    deadline = time.monotonic() + SECONDS_TO_CLEAR_UP
    while (leftovers := left()) and time.monotonic() < deadline:
        time.sleep(0.5)
    problems += [f"left behind: {each}" for each in leftovers]

    # Only now, so that a second launch or a late line has had time to show.
    states = Counter()
    for ordeal in recorded:
        with noting(ordeal):
            snapshot = store.folder(ordeal.job.id).snapshot()
            states.update([str(snapshot.state), *["retried"] * len(snapshot.attempts)])
            assert snapshot.state.finished, f"it never ended: {snapshot.activity}"
            checks.check_state(ordeal, snapshot)
            checks.check_launches(ordeal, snapshot, backends.launches(ordeal.job))
            checks.check_log(ordeal, snapshot, backends.lines(ordeal.job))

    struck = sum((ordeal.struck for ordeal in ordeals), Counter())
    print(f"Soak: {JOBS} jobs in {time.monotonic() - started:.0f} s, SOAK_SEED={SEED}: {dict(states)}")
    print("Faults:", ", ".join(f"{kind} {struck[kind]}" for kind in KINDS))
    problems += [f"no fault of the kind `{kind}` has struck" for kind in KINDS if not struck[kind]]
    if problems:
        pytest.fail("\n\n".join([f"With SOAK_SEED={SEED} SOAK_JOBS={JOBS}:", *problems]), pytrace=False)
