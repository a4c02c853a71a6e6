"""Loads a bundle as a rank would, but runs no code. Many values pickle cleanly and fail only on loading."""

from __future__ import annotations

import json
import os
from pathlib import Path

from ..diagnostics.failures import FailureDescriber
from ..protocol.launch import Launch
from ..setup.workspace import Workspace
from ..system.log_masking import Masker
from .loader import Loader


def main(bundle: Path, launch_file: Path, scratch: Path) -> None:
    """Writes `verdict.json` in `scratch`: an empty object, or the failure."""
    launch, workspace, verdict = Launch.read(launch_file), Workspace(bundle, scratch), {}
    workspace.create()
    os.environ.update({**workspace.shipped_env, **launch.env})
    try:
        loader = Loader(bundle, workspace.root, rank=0)
        loader.prepare()
        loader.load()
    except BaseException as error:
        masker = Masker(os.environ.get(name, "") for name in launch.masked_names)
        verdict = FailureDescriber(bundle, workspace.root, masker).exception(0, error)
    (scratch / "verdict.json").write_text(json.dumps(verdict))
    os._exit(0)  # so that no exit handler or thread of the user's can delay the check
