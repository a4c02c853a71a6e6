"""Builds the JupyterLab extension into the package. Without Node.js the package is built without it."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

BUILT = "jupyter_dtrain/labextension"
EXCUSE = f"{BUILT}/unbuilt.txt"
INSTALLED = "share/jupyter/labextensions/jupyter-dtrain"
NEEDED = "It needs Node.js 20.19, or 22.13 or newer."
REQUIRE_VARIABLE = "DTRAIN_REQUIRE_SIDEBAR"


class ExtensionHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        prebuilt = (root / "PKG-INFO").exists() and (root / BUILT / "package.json").exists()  # in an sdist
        (root / EXCUSE).unlink(missing_ok=True)
        if not prebuilt and (reason := node_problem() or build(root)):
            if os.environ.get(REQUIRE_VARIABLE):
                raise RuntimeError(f"The JupyterLab extension can't be built: {reason}")
            self.app.display_warning(f"Building without the JupyterLab extension: {reason}")
            # pip hides that warning, so the package says it again when it is used.
            (root / BUILT).mkdir(exist_ok=True)
            (root / EXCUSE).write_text(reason)
            build_data["artifacts"].append(EXCUSE)
        elif self.target_name == "wheel":
            build_data["shared_data"][BUILT] = INSTALLED
        else:
            build_data["artifacts"].append(BUILT)


def node_problem() -> str | None:
    if not (shutil.which("node") and shutil.which("npm")):
        return f"Node.js and npm are not on the PATH. {NEEDED}"
    found = subprocess.run(["node", "--version"], capture_output=True, text=True).stdout.strip()
    version = tuple(int(part) for part in found.removeprefix("v").split(".")[:2] if part.isdigit())
    if (20, 19) <= version < (21, 0) or version >= (22, 13):
        return None
    return f"Node.js {found} is too old. {NEEDED}" if version else "`node --version` failed."


def build(root: Path) -> str | None:
    # jupyter-builder is beside this Python, whose environment need not be active.
    path = os.pathsep.join([os.environ["PATH"], sysconfig.get_path("scripts")])
    try:
        if not has_current_packages(root):
            subprocess.run(["npm", "ci", "--no-audit", "--no-fund"], cwd=root, check=True)
        subprocess.run(["npm", "run", "build"], cwd=root, env=os.environ | {"PATH": path}, check=True)
    except subprocess.CalledProcessError as error:
        return f"`{' '.join(error.cmd)}` failed, as `pip install --verbose` shows."
    return None


def has_current_packages(root: Path) -> bool:
    """Whether node_modules is as the lock file says, in which case a build needs no network."""
    record = root / "node_modules" / ".package-lock.json"
    installed = json.loads(record.read_text())["packages"] if record.exists() else {}
    locked = json.loads((root / "package-lock.json").read_text())["packages"]
    return all(
        installed[path].get("version") == package.get("version")
        if path in installed
        else "optional" in package
        for path, package in locked.items()
        if path
    )
