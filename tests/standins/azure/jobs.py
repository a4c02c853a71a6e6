"""Checks a command job against Azure's rules, and reports on it as a workspace does."""

import datetime
import re
import shutil
import threading
import uuid

from .computes import check_size, lack_of_quota
from .datastores import ARTIFACTS
from .protocol import require
from .runs import REFERENCE, Run

_MODES = {"inputs": ("ReadOnlyMount", "Download"), "outputs": ("ReadWriteMount",)}


class Jobs:
    def __init__(self, root, datastores, computes, environments):
        self._root, self._datastores, self._computes = root, datastores, computes
        self._environments, self.runs = environments, {}
        self.identities = [str(uuid.uuid4())]  # the client ids of the workspace's user-assigned ones
        self.released = threading.Event()  # while it is clear, jobs wait in the queue
        self.released.set()

    def put(self, name, properties):
        require(re.fullmatch(r"[a-zA-Z0-9][\w-]{0,254}", name), f"{name} is not a valid name for a job.")
        if name in self.runs:
            same = self.runs[name].properties["command"] == properties.get("command")
            require(same, f"The job {name} exists, and only its tags and description can be changed.")
            return
        require(properties.get("jobType") == "Command", "Only command jobs are in this stand-in.")
        require(properties.get("command"), "command is required.")
        experiment = properties.get("experimentName", "Default")
        require(re.fullmatch(r"[a-zA-Z0-9][\w-]{0,254}", experiment), "The experiment's name is not valid.")
        for key in ("tags", "environmentVariables"):
            strings = all(isinstance(value, str) for value in (properties.get(key) or {}).values())
            require(strings, f"The values of {key} must be strings.")
        kind = (properties.get("distribution") or {}).get("distributionType", "PyTorch")
        require(kind == "PyTorch", f"The distribution {kind} is not in this stand-in.")
        image, mounts = self._image(properties), self._mounts(properties)
        obstacle = lack_of_quota(*self._machines(properties))  # which shows only once nodes are asked for
        obstacle = obstacle or self._lack_of_identity(properties)
        folder, path = self._datastores.folder_of(_default_output(name))
        self.runs[name] = Run(
            name, properties, image, mounts, self._root / name, folder / path, obstacle, self.released
        )

    def run(self, name):
        require(name in self.runs, f"Job {name} not found.", status=404)
        return self.runs[name]

    def get(self, name):
        run = self.run(name)
        default = {"jobOutputType": "uri_folder", "uri": _default_output(name), "mode": "ReadWriteMount"}
        studio = {"jobServiceType": "Studio", "endpoint": f"https://ml.azure.com/runs/{name}?wsid=stand-in"}
        properties = {
            **run.properties,
            "status": run.shown_status(),
            "services": {"Studio": studio},
            "outputs": {**(run.properties.get("outputs") or {}), "default": default},
        }
        created = datetime.datetime.fromtimestamp(run.created, datetime.UTC).isoformat()
        return {"properties": properties, "systemData": {"createdAt": created, "createdBy": "tests"}}

    def details(self, name):
        run = self.run(name)
        error = {"error": {"error": {"code": "UserError", "message": run.error}}}
        return {"runId": name, "status": run.shown_status(), **(error if run.status == "Failed" else {})}

    def cancel(self, name):
        require(self.run(name).active, f"The job {name} has ended, and can't be cancelled.")
        self.run(name).cancel()

    def delete(self, name):
        if name in self.runs:
            require(not self.runs[name].active, f"The job {name} has not ended, and can't be deleted.")
            shutil.rmtree(self.runs.pop(name).artifacts, ignore_errors=True)

    def _image(self, properties):
        named = properties.get("environmentId") or ""
        key = tuple(named.split("/")[-3::2]) if "/" in named else tuple(named.split(":")[-2:])
        require(key in self._environments, f"No environment exists for {named}.")
        return self._environments[key]["image"]

    def _machines(self, properties):
        resources = properties.get("resources") or {}
        nodes, tier = (
            resources.get("instanceCount", 1),
            (properties.get("queueSettings") or {}).get("jobTier"),
        )
        require(nodes >= 1, "instanceCount must be at least 1.")
        require(re.fullmatch(r"\d+[bBkKmMgG]", resources.get("shmSize", "2g")), "shmSize is not valid.")
        require(tier in (None, "Null", "Spot", "Basic", "Standard", "Premium"), f"{tier} is not a job tier.")
        if not properties.get("computeId"):
            check_size(size := resources.get("instanceType", "Standard_DS3_v2"))
            return size, nodes
        name = properties["computeId"].rpartition("/")[2]
        require(name in self._computes.all, f"Unknown compute target '{name}'.")
        settings = self._computes.settings(name)
        most = settings["scaleSettings"]["maxNodeCount"]
        require(nodes <= most, f"Requested {nodes} nodes but the cluster has only {most} maximum nodes.")
        return settings["vmSize"], nodes

    def _lack_of_identity(self, properties):
        """Serverless compute has no system-assigned identity, and only a keyless store needs any."""
        identity = properties.get("identity") or {}
        if properties.get("computeId") or identity.get("identityType") == "UserIdentity":
            return None
        usable = [client for client in self.identities if identity.get("clientId") in (None, client)]
        uris = [
            each["uri"] for side in _MODES for each in (properties.get(side) or {}).values() if "uri" in each
        ]
        if not (identity and usable) and (identity or any(map(self._datastores.is_keyless, uris))):
            return "Failed to mount: the identity of the specified managed compute was not found."
        return None

    def _mounts(self, properties):
        mounts = {}
        for side, modes in _MODES.items():
            for name, each in (properties.get(side) or {}).items():
                require(re.fullmatch(r"[a-zA-Z_]\w*", name), f"{name} is not a valid name in {side}.")
                if each.get("jobInputType") != "literal":
                    require(each.get("mode", modes[0]) in modes, f"{each.get('mode')} is no mode for {side}.")
                    mounts[side, name] = self._datastores.folder_of(each.get("uri"))
        for side, name in REFERENCE.findall(properties["command"]):
            require(name in (properties.get(side) or {}), f"The command refers to the unknown {side}.{name}.")
        return mounts


def _default_output(name):
    return f"azureml://datastores/{ARTIFACTS}/paths/ExperimentRun/dcid.{name}"
