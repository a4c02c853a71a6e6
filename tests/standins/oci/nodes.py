"""Turns a node group's configuration into the command and environment of one node, on this host."""

import os
import re
import shlex
import shutil
import sys

from ..vertex.containers import SYSTEM_PATH, Container
from ..vertex.images import KEPT, pull
from .rules import archive_stem

HOME = "home/datascience"  # where the block storage is
ACTIVE_CONDAS = {
    *("python_p310_any_x86_64_v2", "python_p311_any_x86_64_v3", "python_p312_any_x86_64_v2"),
    *("generalml_p311_cpu_x86_64_v3", "generalml_p312_cpu_x86_64_v1"),
    *("pytorch28_p312_gpu_x86_64_v1", "tensorflow220_p312_gpu_x86_64_v1"),
}
_PUBLISHED = ("CONDA_ENV_NAMESPACE", "CONDA_ENV_BUCKET", "CONDA_ENV_OBJECT_NAME")


def prepare(job, group, root, objects, platform):
    """Returns the node's container. `root` stands for its `/`, and `platform` has OCI's variables."""
    for name in (HOME, "tmp"):
        (root / name).mkdir(parents=True)
    moved = "|".join(map(re.escape, [HOME, KEPT, *_mount(job.body, root, objects)]))

    def relocate(text):
        return re.sub(rf"(?<![\w./~-])/({moved})(?![\w.-])", lambda match: str(root / match[1]), text)

    program = group["jobConfigurationDetails"]
    variables = {name: relocate(value) for name, value in program.get("environmentVariables", {}).items()}
    arguments = shlex.split(relocate(program.get("commandLineArguments", "")))
    folder = _unpack(job.artifact, root / HOME)
    environment = {"HOME": str(root / HOME), "TMPDIR": str(root / "tmp"), "LANG": "C.UTF-8"}
    if container := group.get("jobEnvironmentConfigurationDetails"):
        image = _pull(container, root)
        environment["HOME"] = str(root / "tmp")  # an image's own is on the boot volume
        environment |= dict(relocate(each).split("=", 1) for each in image.get("Env") or [])
        entrypoint = container.get("entrypoint") or image.get("Entrypoint") or []
        default = [] if container.get("entrypoint") else image.get("Cmd") or []
        command = [relocate(word) for word in entrypoint + (container.get("cmd") or default)] + arguments
    else:
        _check_conda(variables, objects)
        name = job.artifact[0]
        script = variables.get("JOB_RUN_ENTRYPOINT", "") if archive_stem(name) else name
        if not (folder / script).is_file():
            raise FileNotFoundError(f"JOB_RUN_ENTRYPOINT {script!r} is not in the artifact")
        command = ["bash" if script.endswith(".sh") else "python3", str(folder / script), *arguments]
    environment |= variables
    programs = [os.path.dirname(sys.executable), environment.get("PATH", SYSTEM_PATH)]
    libraries = [platform.get("PYTHONPATH"), environment.get("PYTHONPATH")]  # a job can't displace the guard
    environment |= platform
    for name, parts in {"PATH": programs, "PYTHONPATH": libraries}.items():
        environment[name] = os.pathsep.join(filter(None, parts))
    return Container([command], environment, folder)


def _mount(job, root, objects):
    for mount in job.get("jobStorageMountConfigurationDetailsList") or []:
        path = f"{mount.get('destinationPath', '/mnt').strip('/')}/{mount['destinationDirectoryName']}"
        source = objects.folder_of(mount["namespace"], mount["bucket"]) / mount.get("prefix", "").strip("/")
        source.mkdir(parents=True, exist_ok=True)
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).symlink_to(source)
        yield path.partition("/")[0] if path.startswith("mnt/") else path


def _unpack(artifact, home):
    if artifact is None:
        return home
    name, data = artifact
    (home / name).write_bytes(data)
    if not archive_stem(name):
        return home
    shutil.unpack_archive(home / name, home / "decompressed_artifact")
    return home / "decompressed_artifact"


def _pull(container, root):
    """The host stands for an image that is not in a loopback registry."""
    digest = container.get("imageDigest")
    return pull(container["image"] + (f"@{digest}" if digest else ""), root) or {}


def _check_conda(variables, objects):
    """The host's Python stands for any environment that a new tenancy is offered."""
    kind = variables.get("CONDA_ENV_TYPE")
    if kind == "published":
        objects.read(*(variables[name] for name in _PUBLISHED))
    elif kind and (kind != "service" or variables.get("CONDA_ENV_SLUG") not in ACTIVE_CONDAS):
        raise ValueError("the conda environment was not found")
