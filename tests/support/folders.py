"""Listing a folder that others are changing."""

import fnmatch
import os
from pathlib import Path


def paths_under(folder, pattern="*"):
    """As `rglob`, which raises when a folder is removed while it looks."""
    return [
        Path(parent, name)
        for parent, folders, files in os.walk(folder)
        for name in fnmatch.filter([*folders, *files], pattern)
    ]
