"""VM sizes, the subscription's quota, and compute clusters."""

import re

from .protocol import require

# CPUs, GPUs, and the cores that the subscription may use of the size's family.
SIZES = {
    "standard_ds3_v2": (4, 0, 24),
    "standard_d2s_v3": (2, 0, 24),
    "standard_d4s_v3": (4, 0, 24),
    "standard_d8s_v3": (8, 0, 24),
    "standard_nc4as_t4_v3": (4, 1, 128),
    "standard_nc64as_t4_v3": (64, 4, 128),
    "standard_nc24ads_a100_v4": (24, 1, 0),
    "standard_nd96asr_v4": (96, 8, 0),
}


def check_size(size):
    unknown = f"The specified value {size} for property VMSize is not a supported VM size."
    require(str(size).lower() in SIZES, unknown, "InvalidPropertyValue")


def lack_of_quota(size, nodes):
    cpus, _, quota = SIZES[size.lower()]
    if cpus * nodes > quota:
        return f"The subscription has a vCPU quota of {quota} for {size}, and {cpus * nodes} are needed."
    return None


class Computes:
    def __init__(self):
        self.all = {}

    def put(self, name, body):
        named = re.fullmatch(r"[a-zA-Z][a-zA-Z0-9-]{1,30}[a-zA-Z0-9]", name)
        require(named, "A cluster's name has 3 to 32 letters, digits and hyphens, and starts with a letter.")
        require(body.get("location"), "The location property is required.", "LocationRequired")
        require(body["properties"]["computeType"] == "AmlCompute", "That type is not in this stand-in.")
        wanted = {"vmPriority": "Dedicated", **body["properties"]["properties"]}
        check_size(wanted.get("vmSize"))
        wanted["vmSize"] = wanted["vmSize"].upper()  # as Azure gives it back
        scale = wanted["scaleSettings"]
        require(
            0 <= scale.setdefault("minNodeCount", 0) <= scale["maxNodeCount"], "The node counts are invalid."
        )
        idle = scale.setdefault("nodeIdleTimeBeforeScaleDown", "PT2M")
        require(re.fullmatch(r"P[\dDTHMS.]+", idle), f"{idle} is not an ISO 8601 duration.")
        lack = lack_of_quota(wanted["vmSize"], max(1, scale["minNodeCount"]))
        require(not lack, lack, "ClusterMinNodesExceedCoreQuota")
        if name in self.all:
            for key in ("vmSize", "vmPriority"):
                same = self.settings(name)[key] == wanted[key]
                require(same, f"A cluster's {key} can't be changed.", "PropertyChangeNotAllowed")
        self.all[name] = {**body, "properties": {**body["properties"], "properties": wanted}}

    def settings(self, name):
        require(name in self.all, f"The compute {name} was not found.", "ResourceNotFound", 404)
        return self.all[name]["properties"]["properties"]

    def get(self, name, runs):
        count = len(self.nodes(name, runs))
        counts = {"currentNodeCount": count, "targetNodeCount": count, "allocationState": "Steady"}
        properties = {
            **self.all[name]["properties"],
            "provisioningState": "Succeeded",
            "createdOn": "2026-01-01T00:00:00Z",
            "properties": self.settings(name) | counts,
        }
        return {**self.all[name], "properties": properties}

    def nodes(self, name, runs):
        busy = [run.name for run in runs if run.cluster == name and run.active for _ in range(run.nodes)]
        idle = [None] * (self.settings(name)["scaleSettings"]["minNodeCount"] - len(busy))
        return [
            {
                "nodeId": f"tvmps_{number:08x}_d",
                "privateIpAddress": f"10.0.0.{4 + number}",
                "port": 50000 + number,
                "nodeState": "running" if job else "idle",
                **({"runId": job} if job else {}),
            }
            for number, job in enumerate(busy + idle)
        ]
