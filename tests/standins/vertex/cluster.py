"""A job's addresses, and the variables that Vertex AI sets in each replica."""

import json

from jupyter_dtrain.runtime.system.network import ReservedPort

from .protocol import PROJECT_NUMBER, REGION

TF_TYPES = ("chief", "worker", "ps", "evaluator")


class Cluster:
    def __init__(self, job_id, spec):
        self.job_id, self.spec, pools = job_id, spec, spec["workerPoolSpecs"]
        self._ports = []
        self.addresses = {
            number: [f"127.0.0.1:{self._reserve()}" for _ in range(int(pool["replicaCount"]))]
            for number, pool in enumerate(pools)
            if pool
        }
        self.tasks = [(pool, index) for pool, hosts in self.addresses.items() for index in range(len(hosts))]
        self.open_port = self._reserve()

    def variables(self, pool, index):
        package = self.spec["workerPoolSpecs"][pool].get("pythonPackageSpec", {})
        job = {
            "python_module": package.get("pythonModule", ""),
            "package_uris": package.get("packageUris", []),
            "job_args": package.get("args", []),
        }
        described = {"environment": "cloud", "job": json.dumps(job, separators=(",", ":"))}
        cluster = {f"workerpool{number}": hosts for number, hosts in self.addresses.items()}
        task = {"type": f"workerpool{pool}", "index": index}
        variables = {
            "CLUSTER_SPEC": json.dumps(
                {"cluster": cluster, "task": task, "open_ports": [self.open_port], **described}
            ),
            "CLOUD_ML_PROJECT_ID": PROJECT_NUMBER,
            "CLOUD_ML_JOB_ID": self.job_id,
            "CLOUD_ML_REGION": REGION,
        }
        if base := self.spec.get("baseOutputDirectory", {}).get("outputUriPrefix"):
            folders = {"MODEL": "model", "CHECKPOINT": "checkpoints", "TENSORBOARD_LOG": "logs"}
            variables |= {f"AIP_{key}_DIR": f"{base.rstrip('/')}/{name}/" for key, name in folders.items()}
        if len(self.tasks) > 1:
            host, port = self.addresses[0][0].split(":")
            cluster = {TF_TYPES[number]: hosts for number, hosts in self.addresses.items() if number < 3}
            task = {"type": TF_TYPES[pool], "index": index}
            variables |= {
                "TF_CONFIG": json.dumps({"cluster": cluster, "task": task, **described}),
                # These count machines, whatever their role and however many GPUs they have.
                "RANK": str(self.tasks.index((pool, index))),
                "WORLD_SIZE": str(len(self.tasks)),
                "MASTER_ADDR": host,
                "MASTER_PORT": port,
            }
        return variables

    def release(self):
        for port in self._ports:
            port.release()

    def _reserve(self):
        self._ports.append(ReservedPort())
        return self._ports[-1].number
