"""Merges settings by precedence: flags, --spec, --profile, %config, then [defaults] of each dtrain.toml."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import Refused
from . import grid, precedence
from .files import read_toml
from .flags import Flag, convert_all, find, flags_of
from .job import Control, JobSpec
from .values import suggest

if TYPE_CHECKING:
    from .opctl import JobFile

CONFIG_NAME = "dtrain.toml"
SUBMIT_FLAGS = {name: each for name, each in flags_of(JobSpec, Control).items() if name != "options"}
ONLY_FOR_A_LAUNCH = ("retries", "rehearse", "resume", "sweep", "max-parallel")


@dataclass(frozen=True)
class Layer:
    """Holds the unparsed settings from one source, such as the command line or a profile."""

    values: Mapping[str, Any]
    where: str = ""  # names the source at the start of an error message
    form: str = "--{}"  # how a key is spelled in this source
    folder: Path | None = None  # relative paths start here
    warnings: Sequence[str] = ()  # one for each setting in the source that is ignored


@dataclass(frozen=True)
class Resolved:
    """Holds the parsed and merged settings of all layers."""

    spec: JobSpec
    control: Control
    ambient_options: frozenset[str]  # keys of `spec.options` that only %config or [defaults] set
    warnings: tuple[str, ...]


class LiveSpec(ABC):
    """Stands for a spec that can change, such as the panel's. `--spec` reads it again at each submit."""

    @abstractmethod
    def current(self) -> JobSpec:
        """Returns the present spec. Raises `Refused` if it is not a valid job."""


class ConfigFiles:
    """Reads the nearest dtrain.toml at or above a folder, and then the user's own."""

    def __init__(self, folder: Path, user_folder: Path) -> None:
        nearest = next(
            (path for up in (folder, *folder.parents) if os.path.isfile(path := up / CONFIG_NAME)), None
        )
        self.own = nearest or folder / CONFIG_NAME  # the project's file, which may not exist yet
        found = dict.fromkeys([nearest, user_folder / CONFIG_NAME])
        self.paths = [path for path in found if path and os.path.isfile(path)]
        self.defaults: list[Layer] = []
        self.profiles: dict[str, Layer] = {}
        for path in self.paths:
            self._read(path)

    def _read(self, path: Path) -> None:
        content = read_toml(path)
        profiles = content.get("profiles", {})
        for key in content.keys() - {"defaults", "profiles"}:
            close = suggest(key, ["defaults", "profiles"], "[{}]")
            fix = close or " Put it under [defaults] or [profiles.NAME]."
            raise Refused(f"{path}: `{key}` is out of place.{fix}")
        if not isinstance(profiles, dict):
            raise Refused(f"{path}: write each profile as a table, headed [profiles.NAME].")
        self.defaults.append(_table(path, "defaults", content.get("defaults", {})))
        for name, table in profiles.items():
            self.profiles.setdefault(name, _table(path, f"profiles.{name}", table))

    def profile(self, name: str) -> Layer:
        if name not in self.profiles:
            close = suggest(name, self.profiles)
            known = f" The profiles are: {', '.join(self.profiles)}." if self.profiles else ""
            home = self.paths[0] if self.paths else f"a {CONFIG_NAME} beside the notebook"
            raise Refused(
                f"--profile {name}: no such profile.{close or known} Add [profiles.{name}] to {home}."
            )
        return self.profiles[name]


def resolve(
    given: Layer,
    config: Mapping[str, Any],
    files: ConfigFiles,
    namespace: Mapping[str, Any],
    backend_flags: Callable[[str | None], Mapping[str, Flag]],
    problems: list[str],
    names_in: precedence.NamesIn = lambda env_file: (),
) -> Resolved:
    """Merges all layers. Invalid settings are left out and added to `problems`, to be reported together."""
    ambient, chosen = _ambient(config, files), []
    loaders = {"spec": lambda spec: _spec_layer(spec, given, namespace, problems), "profile": files.profile}
    for key, load in loaders.items():
        try:
            chosen += [] if (choice := _pick(key, [given, *ambient])) is None else [load(choice)]
        except Refused as error:
            problems.append(str(error))
    problems += [
        f"{layer.where}`{key}` has no effect there. Give it as --{key}, or under [defaults]."
        for layer in chosen
        for key in loaders
        if layer.values.get(key) is not None
    ]
    backend = _pick("backend", [given, *chosen, *ambient])

    def convert(layer: Layer) -> dict[str, Any]:
        # Finding the backends takes a while, so do it only if some key is not a common flag.
        plain = all(find(SUBMIT_FLAGS, key) for key in layer.values)
        return _convert(
            layer, SUBMIT_FLAGS if plain else {**backend_flags(backend), **SUBMIT_FLAGS}, problems
        )

    explicit = [convert(layer) for layer in (given, *chosen)]
    merged = precedence.merge([*explicit, *map(convert, ambient)], names_in, problems)
    merged["sweep"] = sum(merged.get("sweep", ()), ())  # one --sweep may give several names
    control = Control(
        **{each.field: merged.pop(each.field) for each in flags_of(Control).values() if each.field in merged}
    )
    if control.wait and control.detach:
        problems.append("--wait and --detach are opposites. Give one of them.")
    problems += grid.problems_with(control.sweep)
    options = {key: merged.pop(key) for key in list(merged) if not find(SUBMIT_FLAGS, key)}
    return Resolved(
        JobSpec(**merged, options=options or None),
        control,
        frozenset(options.keys() - {key for layer in explicit for key in layer}),
        tuple(warning for layer in chosen for warning in layer.warnings),
    )


def job_file(
    given: Layer, config: Mapping[str, Any], files: ConfigFiles, namespace: Mapping[str, Any]
) -> JobFile | None:
    """Returns the opctl job file that --spec names, if any. Such a file also names the program to run."""
    spec = _pick("spec", [given, *_ambient(config, files)])
    return _job_file(namespace.get(spec, spec) if isinstance(spec, str) else spec, given)


def is_job_file(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and os.fspath(value).lower().endswith((".yaml", ".yml"))


def _job_file(value: Any, given: Layer) -> JobFile | None:
    if not is_job_file(value):
        return None
    from .opctl import JobFile

    others = {key: each for key, each in given.values.items() if each and not find(SUBMIT_FLAGS, key)}
    flags = convert_all(SUBMIT_FLAGS, {key: given.values[key] for key in given.values.keys() - others}, [])
    flags |= {key.replace("-", "_"): each for key, each in others.items()}
    return JobFile(Path(value).expanduser().absolute(), flags)


def _ambient(config: Mapping[str, Any], files: ConfigFiles) -> list[Layer]:
    """Returns the layers that apply without being asked for: %config and each [defaults] table."""
    return [Layer(config, "%config ", "DTrain.{}"), *files.defaults]


def _pick(key: str, layers: Sequence[Layer]) -> Any:
    given = (layer.values[key] for layer in layers if layer.values.get(key) is not None)
    return convert_all(SUBMIT_FLAGS, {key: next(given, None)}, []).get(key)


def _table(path: Path, heading: str, table: Any) -> Layer:
    if not isinstance(table, dict):
        raise Refused(f"{path}: `{heading}` should be a table. Put its settings under a line [{heading}].")
    return Layer(table, f"{path}, [{heading}]: ", "{}", path.parent)


def _spec_layer(spec: Any, given: Layer, namespace: Mapping[str, Any], problems: list[str]) -> Layer:
    value = namespace.get(spec, spec) if isinstance(spec, str) else spec
    if isinstance(value, LiveSpec):
        value = value.current()
    if isinstance(value, JobSpec):
        fields = value.given()
        return Layer({**fields.pop("options", {}), **fields}, "--spec: ", "{}")
    if isinstance(value, Mapping):
        return Layer(value, "--spec: ", "{}")
    if file := _job_file(value, given):
        flags, warnings = file.settings(problems)
        return Layer(flags, f"{value}: ", "{}", warnings=warnings)
    if not isinstance(value, str | os.PathLike):
        raise Refused(f"--spec takes a JobSpec, a TOML file or an opctl file, not a {type(value).__name__}.")
    path = Path(value).expanduser().absolute()
    if not os.path.isfile(path):
        raise Refused(f"--spec {value}: no variable or file has that name. Give a JobSpec or a TOML file.")
    return Layer(read_toml(path), f"{path}: ", "{}", path.parent)


def _convert(layer: Layer, flags: Mapping[str, Flag], problems: list[str]) -> dict[str, Any]:
    converted = convert_all(flags, layer.values, problems, layer.form, layer.where)
    for each in flags.values():
        if each.path and each.field in converted:
            converted[each.field] = _anchor(converted[each.field], layer.folder)
    return converted


def _anchor(paths: Any, folder: Path | None) -> Any:
    """Resolves relative paths against `folder`. URIs stay as they are."""
    if isinstance(paths, Mapping):
        return {key: _anchor(path, folder) for key, path in paths.items()}
    if isinstance(paths, tuple):
        return tuple(_anchor(path, folder) for path in paths)
    return paths if "://" in paths else os.path.join(folder or "", os.path.expanduser(paths))
