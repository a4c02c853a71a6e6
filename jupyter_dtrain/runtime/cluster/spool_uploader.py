"""Copies a depot to an object store as it grows, so that a job's output outlives its cluster."""

from __future__ import annotations

import os
import select
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from ... import storage
from ..protocol.launch import Packages
from ..setup import data, packages
from . import batches

_TRIES = 10


class SpoolUploader:
    """A process of its own, since the store's driver may have to be installed first."""

    def __init__(self, bundle: Path, depot: Path, uri: str, env: Mapping[str, str]) -> None:
        self._process = subprocess.Popen(
            [sys.executable, str(bundle / "lib"), "courier", str(depot), uri],
            env={**os.environ, **env},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
        )

    def finish(self) -> str:
        """Once the depot is complete. Returns why it could not be saved, if it could not."""
        said = self._process.communicate()[1].decode(errors="replace").strip().splitlines()
        return "".join(said[-1:]) or "the copy was killed" if self._process.returncode else ""


def main(bundle: Path, depot: Path, uri: str) -> None:
    os.environ.update(data.take_lent_credentials())
    try:
        _find_driver(bundle, storage.scheme_of(uri).driver)
        _copy(depot, storage.Location(uri))
    except (storage.StorageError, packages.InstallError) as error:
        sys.exit(" ".join(str(error).split()))


def _find_driver(bundle: Path, driver: str) -> None:
    if not storage.is_installed(driver):
        python, _ = packages.provide(Packages(asked=(driver,)), bundle)
        if python != sys.executable:
            os.execv(python, [python, *sys.argv])


def _copy(depot: Path, target: storage.Location) -> None:
    number, complete = 0, False
    while True:
        while (path := depot / batches.name_of(number)).exists():
            _persist(target / path.name, path.read_bytes())
            number += 1
        if complete:
            return
        complete = bool(select.select([sys.stdin], [], [], 0.2)[0])  # the steward has closed the pipe


def _persist(location: storage.Location, content: bytes) -> None:
    for attempt in range(_TRIES):
        try:
            location.write(content)
            return
        except storage.StorageError as error:
            if error.permanent or attempt == _TRIES - 1:
                raise
            time.sleep(2**attempt / 2)
