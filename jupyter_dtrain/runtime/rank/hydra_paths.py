"""Has Hydra look for a cell's `config_path` in the notebook's folder, as it does under Jupyter."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

MODULE = "hydra._internal.utils"


def search_from(home: str, cells: Path, utils: Any) -> None:
    """Wraps that module. Hydra would start from the caller's file, which in a job is among the `cells`."""
    original = utils.compute_search_path_dir

    def compute_search_path_dir(calling_file: str | None, *args: Any, **options: Any) -> Any:
        if calling_file and Path(calling_file).parent == cells:
            calling_file = os.path.join(home, "notebook.ipynb")
        return original(calling_file, *args, **options)

    utils.compute_search_path_dir = compute_search_path_dir
