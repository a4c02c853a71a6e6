"""Runs the release that defines format version 1, so that tests can open what it really writes.

The archive is the output of `git archive 3b5259a jupyter_dtrain | xz`.
"""

import contextlib
import json
import os
import shutil
from pathlib import Path

import pytest

from tests.support.jobs import command

ARCHIVE = Path(__file__).parents[1] / "formats" / "3b5259a.tar.xz"


class Release:
    def __init__(self, folder):
        self._folder = folder

    @contextlib.contextmanager
    def installed(self):
        """Makes the processes that start within the block import the release instead of today's package."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYTHONPATH", str(self._folder), prepend=os.pathsep)
            yield

    def command(self, *words):
        with self.installed():
            return command(*words)

    def submit(self, script, *words, **flags):
        """Submits a script, and returns the id of the job or sweep."""
        name = f"old-{os.urandom(4).hex()}"
        given = [f"--{key.replace('_', '-')}={value}" for key, value in flags.items()]
        self.command("submit", f"--name={name}", *given, *words, str(script))
        return json.loads(self.command("status", name, "--json").stdout)["id"]


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    shutil.unpack_archive(ARCHIVE, folder, filter="data")
    return Release(folder)
