"""Finds what a job file refers to: opctl's config.ini, and the code that opctl would copy into its image."""

from __future__ import annotations

import configparser
import os
from pathlib import Path

from ...errors import Refused
from ..files import read_text

_CODE_IN_IMAGE = "/code/"


class OpctlProject:
    def __init__(self, job_file: Path) -> None:
        self._file = job_file
        self._folders = list(dict.fromkeys([job_file.parent, Path().absolute()]))
        self._ini = next((path for up in self._folders if os.path.isfile(path := up / "config.ini")), None)

    def image(self, alias: str) -> str:
        """Resolves an `@` alias. As in opctl, every alias means the image that was built last."""
        settings = self._settings()
        if settings.get("registry") and settings.get("tag"):
            return f"{settings['registry']}:{settings['tag']}"
        lack = f"{self._ini} lacks them" if self._ini else "there is no config.ini beside it"
        raise Refused(
            f"{self._file}: the image {alias} stands for the registry and tag under [main] in opctl's "
            f"config.ini, but {lack}. Give --image URI."
        )

    def script(self, entry_point: str) -> Path:
        source = self._settings().get("source_folder")
        folders = [self._ini.parent / source, *self._folders] if self._ini and source else self._folders
        paths = dict.fromkeys(folder / entry_point.removeprefix(_CODE_IN_IMAGE) for folder in folders)
        if found := next(filter(os.path.isfile, paths), None):
            return found
        raise Refused(
            f"{self._file}: the entryPoint {entry_point} is sent from this machine, and there is no "
            f"{' or '.join(map(str, paths))}. Put it there, or name the script on the command line."
        )

    def _settings(self) -> dict[str, str]:
        if not self._ini:
            return {}
        ini = configparser.ConfigParser(
            allow_no_value=True, interpolation=None, inline_comment_prefixes=("#", ";")
        )
        try:
            # Strip each line, or an indented one would continue the value above it.
            ini.read_file(map(str.strip, read_text(self._ini).split("\n")), self._ini.name)
        except configparser.Error as error:
            cause = error.message.partition("\n")[0].rstrip(".")
            raise Refused(f"{self._ini}: {cause}. Write `key = value` once each, under [main].") from None
        main = next((ini[name] for name in ini if name.strip().lower() == "main"), dict[str, str]())
        return {key: value.strip("\"'") for key, value in main.items() if value}
