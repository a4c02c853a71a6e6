"""Lists a folder while other processes change it."""

import fnmatch
import os
from pathlib import Path


def paths_under(folder, pattern="*"):
    """Works like `rglob`, but does not raise if a folder is removed during the walk."""
    return [
        Path(parent, name)
        for parent, folders, files in os.walk(folder)
        for name in fnmatch.filter([*folders, *files], pattern)
    ]
