"""Jobs on a running Ray cluster, against the same work through Ray's own client and Ray Train."""

import os
import shlex
import sys
import time
from collections.abc import Callable
from statistics import median

from tests.support.ray import ray_cluster

from .common import kernel, report, scratch, seconds

ROUNDS = int(os.environ.get("ROUNDS", "5"))

ALL_REDUCE = "total = torch.ones(1); torch.distributed.all_reduce(total); assert total.item() == 2"
WITH_DTRAIN = f"import torch\ntorch.distributed.init_process_group('gloo')\n{ALL_REDUCE}"
WITH_RAY_TRAIN = f"""
import tempfile, torch
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

def loop():
    {ALL_REDUCE}

with tempfile.TemporaryDirectory() as folder:
    where = RunConfig(storage_path=folder)
    TorchTrainer(loop, scaling_config=ScalingConfig(num_workers=2), run_config=where).fit()
"""


def through_rays_client(client, code: str) -> None:
    name = client.submit_job(entrypoint=shlex.join([sys.executable, "-c", code]))
    while not (state := client.get_job_status(name)).is_terminal():
        time.sleep(0.05)
    logs = client.get_job_logs(name)
    assert state == "SUCCEEDED", logs


def compare(subject: str, ours: Callable, theirs: Callable, baseline: str, target: float) -> bool:
    """In turns, after one round that warms both."""
    rounds = [(seconds(ours), seconds(theirs)) for _ in range(ROUNDS + 1)][1:]
    own, other = (median(each) for each in zip(*rounds, strict=True))
    figures = f"{own:.2f} s = {own / other:.2f} × {baseline} ({other:.2f} s)"
    return report(subject, figures, f"≤ {target} ×", own / other <= target)


def main() -> int:
    from ray.job_submission import JobSubmissionClient

    for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):  # Ray's client would go there instead
        os.environ.pop(name, None)
    with ray_cluster({"cpus": 2}, {"cpus": 2}) as cluster, scratch(), kernel() as run:
        client = JobSubmissionClient(cluster.url)
        submit = f"%%dtrain submit --backend ray --address {cluster.url} --wait --new"
        run("%load_ext jupyter_dtrain")
        return [
            compare(
                "a trivial job on Ray",
                lambda: run(f"{submit}\nprint(1)"),
                lambda: through_rays_client(client, "print(1)"),
                "a bare Ray job",
                1.5,
            ),
            compare(
                "a two-rank all-reduce on Ray",
                lambda: run(f"{submit} --nodes 2\n{WITH_DTRAIN}"),
                lambda: through_rays_client(client, WITH_RAY_TRAIN),
                "TorchTrainer",
                1.0,
            ),
        ].count(False)


if __name__ == "__main__":
    sys.exit(main())
