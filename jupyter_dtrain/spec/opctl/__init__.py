"""Translates a job file of Oracle's `ads opctl` into flags and a program. See docs/how-to/opctl.md."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...errors import Refused
from .. import values
from ..job import JobSpec
from ..pool import MOST_NODES
from . import infrastructure
from .document import Section, read_yaml
from .project import OpctlProject

_FRAMEWORKS = {"dask": "dask", "pytorch": "torch", "tensorflow": "tensorflow", "horovod": "mpi", "ray": "ray"}
_WORKER_PROCESSES = re.compile(r"--n(?:workers|procs)[= ](\d+)")


class JobFile:
    """Translates a job file. `given` holds the command's flags by field name, which override the file."""

    def __init__(self, path: Path, given: Mapping[str, Any]) -> None:
        self._path, self._given, self._project = path, given, OpctlProject(path)
        self._problems: list[str] = []
        self._warnings: list[str] = []
        content = read_yaml(path)
        top = Section(content, "", self._problems)
        if not isinstance(content, dict) or (top.take("kind") or "").lower() != "distributed":
            raise Refused(
                f"{path} is not a job file of `ads opctl` with `kind: distributed` at its top. "
                "Other settings go in a TOML file."
            )
        top.take("apiVersion")
        spec = top.section("spec")
        machines, cluster, runtime = map(spec.section, ("infrastructure", "cluster", "runtime"))
        for part, kind in ((machines, "infrastructure"), (runtime, "python")):
            part.take("kind", values.one_of([kind]))
        for part in (machines, cluster, runtime):
            part.take("apiVersion")
        machines.take("type", _data_science_job)
        self._kind = cluster.require("kind", values.one_of(_FRAMEWORKS))
        self._fetched = runtime.take("type")  # "git" or "remote" if opctl would fetch the code

        self._read_cluster(cluster.section("spec"))
        self._read_runtime(runtime.section("spec"))
        self._read_machines(machines.section("spec"))
        self.problems = [f"{path}: {each}" for each in self._problems]
        self._warnings += top.unread()

    def program(self) -> tuple[Path, list[str]]:
        """Returns the script and its arguments."""
        Refused.raise_for(self.problems)
        if self._fetched:
            raise Refused(
                f"{self._path}: spec.runtime.type {self._fetched} is not supported, since code is sent from "
                "this machine. Fetch the code, then take `type` out or name the script on the command line."
            )
        if not self._entry_point:
            raise Refused(
                f"{self._path}: spec.runtime.spec.entryPoint is missing. Add it, or name the script on the "
                "command line."
            )
        return self._project.script(self._entry_point), self._arguments

    def settings(self, problems: list[str]) -> tuple[dict[str, Any], list[str]]:
        """Returns the file's settings as flags, and a warning for each setting that has no effect."""
        problems += self.problems
        backend, warnings = self._given.get("backend", "oci"), list(self._warnings)
        work_dir = self._given.get("staging", self._work_dir)
        try:
            syncing = infrastructure.syncing({**self._env, **self._given.get("env", {})}, work_dir)
        except ValueError:
            problems.append(f"{self._path}: SYNC_ARTIFACTS: expected 1 or 0.")
            syncing = {}

        flags = {"backend": "oci", "framework": _FRAMEWORKS.get(self._kind), "name": self._name}
        flags |= {"nodes": self._workers + 1, "procs": self._procs}
        env = {"OCI__CLUSTER_TYPE": (self._kind or "").upper(), "OCI__WORKER_COUNT": self._worker_count()}
        servers = {"role": "parameter-server", "replicas": self._servers}
        if backend == "oci":
            flags |= {**self._location, **self._shape, **syncing, "staging": self._work_dir}
            flags["image"] = self._image_uri(problems)
            env |= {"OCI__WORK_DIR": work_dir} if work_dir else {}
            servers |= {key: self._given.get(key, value) for key, value in self._shape.items()}
            servers |= {key: self._given[key] for key in self._given.keys() & {"machine", "accelerator"}}
            if syncing and not (syncing["sync-to"] or self._given.get("sync_to")):
                problems.append(
                    f"{self._path}: SYNC_ARTIFACTS needs a workDir such as oci://BUCKET@NAMESPACE/PREFIX, "
                    "for its namespace. Add one, or give --sync-to."
                )
        else:
            warnings += self._left_out(backend, bool(syncing))
        flags |= {"env": env | self._env, "pool": [servers] if self._servers else None}
        return flags, [f"{self._path.name}: {each}" for each in warnings]

    def _read_cluster(self, cluster: Section) -> None:
        self._name = cluster.take("name", _title)
        self._work_dir = cluster.take("workDir")
        if cluster.take("ephemeral", values.switch) is False:
            self._warnings.append(f"{cluster.name('ephemeral')} is false, but the cluster ends with its job.")
        main, worker, ps = roles = [cluster.section(key) for key in ("main", "worker", "ps")]
        if (_replicas(main) or 1) > 1:
            self._warnings.append(f"{main.name('replicas')} has no effect: a job has one main node.")
        self._workers, self._servers = _replicas(worker), _replicas(ps)

        images = {part.name("image"): image for part in (cluster, *roles) if (image := part.take("image"))}
        self._image: str | None = next(iter(images.values()), None)
        self._warnings += [
            f"{key} has no effect: as under opctl, one image runs every node."
            for key, image in images.items()
            if image != self._image
        ]

        self._procs: str | None = None
        configs = [part.section("config") for part in (cluster, *roles)]
        for config in configs:
            self._read_start_options(config)
        self._env = _variables(configs[0])
        self._role_variables = [(config.name("env"), _variables(config)) for config in configs[1:]]

    def _read_start_options(self, config: Section) -> None:
        options = " ".join(config.take("startOptions", _words) or [])
        if self._kind == "dask" and (count := _WORKER_PROCESSES.search(options)):
            self._procs, options = count[1], _WORKER_PROCESSES.sub("", options)
        if options.strip():
            names = [word.partition("=")[0] for word in options.split() if word.startswith("-")]
            self._warnings.append(
                f"{config.name('startOptions')} has no effect: {' '.join(names) or options}."
            )

    def _read_runtime(self, runtime: Section) -> None:
        self._entry_point: str | None = runtime.take("entryPoint")
        self._arguments = [word for key in ("args", "kwargs") for word in runtime.take(key, _words) or []]
        self._env |= _variables(runtime)
        shared: dict[str, str] = {}
        for key, variables in self._role_variables:
            if variables:
                self._warnings.append(f"{key} is set on every node, not only those: {', '.join(variables)}.")
            self._problems += [
                f"{key} gives {name} a second value, but all nodes get the same variables. Keep one, "
                "or choose with --env."
                for name, value in variables.items()
                if shared.setdefault(name, value) != value and name not in self._given.get("env", {})
            ]
        self._env |= shared

    def _read_machines(self, machines: Section) -> None:
        display_name = machines.take("displayName", _title)
        self._name = self._name or display_name
        self._location = infrastructure.location(machines)
        self._shape = infrastructure.shape(machines, self._given)

    def _worker_count(self) -> int:
        spec = JobSpec(nodes=self._given.get("nodes", self._workers + 1), pool=self._given.get("pools"))
        return sum(pool.replicas for pool in spec.resolved_pools() if pool.role == "worker")

    def _image_uri(self, problems: list[str]) -> str | None:
        if not self._image or self._given.keys() & {"image", "conda"}:
            return None
        try:
            return self._project.image(self._image) if self._image.startswith("@") else self._image
        except Refused as error:
            problems += error.problems
            return None

    def _left_out(self, backend: str, syncs: bool) -> list[str]:
        image = self._image and "image" not in self._given
        written = {
            "infrastructure": any({**self._location, **self._shape}.values()),
            "workDir": self._work_dir,
            "SYNC_ARTIFACTS": syncs,
            f"image {self._image}": image,
        }
        left_out = ", ".join(name for name, value in written.items() if value)
        advice = " --image runs the job in an image." if image else ""
        warning = f"the {backend} backend leaves out what is meant for OCI: {left_out}.{advice}"
        return [warning] if left_out else []


def _data_science_job(value: Any) -> None:
    if values.text(value).lower() != "datasciencejob":
        raise ValueError("only dataScienceJob is supported.")


def _title(value: Any) -> str:
    """Converts an OCI display name, which allows more characters, to a valid job name."""
    return values.job_name("".join(filter(str.isprintable, " ".join(values.text(value).split())))[:100])


def _replicas(role: Section) -> int:
    """Returns a role's number of nodes. A role that appears without `replicas` has one."""
    count: int | None = role.take("replicas", values.whole_number(0, MOST_NODES - 1))
    return int(role.written) if count is None else count


def _variables(section: Section) -> dict[str, str]:
    pairs = [(each.require("name", _name), each.take("value", _scalar)) for each in section.sections("env")]
    return {name: value or "" for name, value in pairs if name}


def _name(value: Any) -> str:
    return values.assignment((values.text(value), ""))[0]


def _scalar(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("expected text or a number. Put a value that has brackets or a colon in quotes.")
    return value


def _words(value: Any) -> list[str]:
    """Splits text or a list into words. opctl joins a list into one line, so an item may hold several."""
    items = value if isinstance(value, list) else [value]
    line = " ".join(_scalar(item) for item in items if item is not None)
    try:
        return shlex.split(line)
    except ValueError as error:
        raise ValueError(f"{str(error).lower()}. It is split into words as a shell would.") from None
