"""Turns a worker pool's spec into the commands and environment of one replica, on this host."""

import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from .images import KEPT, pull
from .system import GIB, install_programs

# What keeps a test's processes on this machine and out of the user's folders.
PASSED_THROUGH = ("PYTHONPATH", "PIP_", "DTRAIN_CACHE", "NO_GCE_CHECK", "AWS_EC2_METADATA_", "HF_HUB_")
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


@dataclass
class Container:
    commands: list[list[str]]
    environment: dict[str, str]
    folder: Path


def host_variables():
    return {name: value for name, value in os.environ.items() if name.startswith(PASSED_THROUGH)}


def expand(text, variables):
    """Expands $(NAME) as Kubernetes does: $$ is one dollar, and an unknown name stays as it is."""
    return re.sub(
        r"\$\$|\$\(([^)]*)\)",
        lambda match: "$" if match[0] == "$$" else variables.get(match[1], match[0]),
        text,
    )


def prepare(pool, root, storage, platform, host, online):
    """Returns a replica's container. `platform` has Vertex's variables, and `host` the stand-in's own."""
    for name in ("home", "tmp"):
        (root / name).mkdir(parents=True)
    task = pool.get("containerSpec") or pool["pythonPackageSpec"]
    image = pull(task.get("imageUri") or task["executorImageUri"], root)
    system = install_programs(root, pool["machineSpec"]["machineType"], online)

    def relocate(text):
        text = re.sub(r"(?<![\w./~-])/gcs/", lambda _: f"{storage.mount}/", text)
        text = text.replace(GIB, str(root / "gib"))
        if image is None:
            return text
        return re.sub(rf"(?<![\w./~-])/{KEPT}(?![\w.-])", lambda _: str(root / KEPT), text)

    # References see only the variables that come before them, and never the image's.
    variables = dict(platform)
    for each in task.get("env", []):
        variables[each["name"]] = expand(relocate(each["value"]), variables)
    command, arguments = (
        [expand(relocate(word), variables) for word in task.get(key, [])] for key in ("command", "args")
    )
    defaults = {
        key: [relocate(word) for word in (image or {}).get(key) or []] for key in ("Env", "Entrypoint", "Cmd")
    }
    environment = {"HOME": str(root / "home"), "TMPDIR": str(root / "tmp"), "LANG": "C.UTF-8", **host}
    environment |= dict(each.split("=", 1) for each in defaults["Env"]) | variables

    programs = [os.path.dirname(sys.executable), str(system), environment.get("PATH", SYSTEM_PATH)]
    libraries = [host.get("PYTHONPATH"), environment.get("PYTHONPATH")]  # a job can't displace the guard
    if "pythonModule" in task:
        commands = [
            _installer(task["packageUris"], root, storage),
            ["python3", "-m", task["pythonModule"], *arguments],
        ]
        libraries.append(str(root / "site"))
    elif command:
        commands = [command + arguments]
    else:
        commands = [defaults["Entrypoint"] + (arguments or defaults["Cmd"])]
    for name, parts in {"PATH": programs, "PYTHONPATH": libraries}.items():
        environment[name] = os.pathsep.join(dict.fromkeys(filter(None, parts)))

    folder = Path(relocate((image or {}).get("WorkingDir") or "/"))
    folder = folder if folder.is_relative_to(root) else root / "home"
    folder.mkdir(parents=True, exist_ok=True)
    return Container(commands, environment, folder)


def _installer(uris, root, storage):
    files = [root / "tmp" / uri.rpartition("/")[2] for uri in uris]
    for uri, path in zip(uris, files, strict=True):
        path.write_bytes(storage.read(uri))
    options = ["--no-index", "--no-cache-dir", "--disable-pip-version-check", "--target", str(root / "site")]
    return ["python3", "-m", "pip", "install", *options, *map(str, files)]
