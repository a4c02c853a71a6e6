"""Resolves flags and settings far enough to choose a backend, which is all that most verbs need."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import backends, context
from ..backends import Backend
from ..errors import DTrainError, Refused
from ..spec import Control, JobSpec, layers
from ..spec.files import read_dotenv
from ..spec.flags import convert_all, find, flags_of
from ..store import credentials


@dataclass(frozen=True)
class BackendConfig:
    spec: JobSpec
    control: Control
    backend_class: str
    backend: Backend[Any]
    options: dict[str, Any]  # without credentials
    foreign: tuple[str, ...]  # options that were given, but are another backend's
    warnings: tuple[str, ...]


def config_files() -> layers.ConfigFiles:
    from jupyter_core.paths import jupyter_config_dir

    return layers.ConfigFiles(Path(context.folder()), Path(jupyter_config_dir()))


def make_backend_config(
    flags: layers.Layer, namespace: Mapping[str, Any], problems: list[str]
) -> BackendConfig:
    """Resolves the settings and adds to `problems`. Raises `Refused` only if no backend can be chosen."""
    try:
        config, files = context.ipython_config(), config_files()
        resolved = layers.resolve(flags, config, files, namespace, backends.all_flags, problems, _names_in)
        backend_class = backends.reference_to(resolved.spec.backend)
        backend = backends.load(backend_class)
    except DTrainError as error:
        Refused.raise_for([*problems, str(error)])
        raise
    spec, backend_flags = resolved.spec, flags_of(backend.Options)
    given = {key: value for key, value in spec.options.items() if find(backend_flags, key)}
    foreign = [key for key in spec.options if key not in given and key not in resolved.ambient_options]
    options = convert_all(backend_flags, given, problems)
    options = credentials.set_aside(backend_class, options)
    secrets = credentials.available(backend_class, options)
    chosen = backends.create(backend_class, options, secrets)
    return BackendConfig(
        spec, resolved.control, backend_class, chosen, options, tuple(foreign), resolved.warnings
    )


def _names_in(env_file: str) -> list[str]:
    try:
        return [each.key for each in read_dotenv(Path(env_file)) if each.key]
    except Refused:  # reported later, when the file's values are read
        return []
