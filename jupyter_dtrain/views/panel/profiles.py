"""Saves a draft to dtrain.toml as a profile: the profile that it started from, plus what was typed."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping, MutableMapping
from pathlib import Path
from typing import Any

from ... import backends, context
from ...client.backend_config import config_files
from ...errors import Refused
from ...runtime.protocol.environment import looks_secret
from ...spec import values
from ...spec.files import edit_toml
from ...spec.flags import Flag, find
from ...spec.layers import CONFIG_NAME, SUBMIT_FLAGS, Layer
from ...spec.pool import format_keys, parse_keys, pool
from .draft import Draft
from .review import review


def save_profile(draft: Draft, name: str) -> str:
    """Saves the draft, and restarts it from the saved profile. Returns a message for the user."""
    if not (name := name.strip()) or not name.isprintable() or len(name) > 100:
        raise Refused("Give the profile a name, on one line, of at most 100 characters.")
    if review(draft).problems:
        raise Refused("Nothing was saved. Fix what is listed above first.")
    files, origin = config_files(), draft.inherited.control.profile
    if name != origin and name in files.profiles:
        raise Refused(f"There is a profile {name} already. To change it, choose it under Profile first.")
    base = files.profile(origin) if origin else Layer({})
    path = base.folder / CONFIG_NAME if name == origin and base.folder else files.own
    flags, left_out = {**backends.all_flags(draft.backend), **SUBMIT_FLAGS}, list[str]()
    typed = {"backend": draft.backend} | {key: raw for key, raw in draft.flags().items() if key != "profile"}

    def edit(document: MutableMapping[str, Any]) -> None:
        in_place = name == origin
        table = document["profiles"][name] if in_place else _copy(base, flags, path.parent, left_out)
        for key, raw in typed.items():
            _put(table, flags, flags[key], _moved(flags[key], raw, Path(context.folder()), path.parent))
        if "profiles" not in document:
            document["profiles"] = {name: table}
        elif not in_place:
            document["profiles"][name] = table

    edit_toml(path, edit)
    draft.choose_profile(name)
    secrets = f" Left out, as secret: {', '.join(dict.fromkeys(left_out))}." if left_out else ""
    return f"Saved the profile {name} in {path}.{secrets}"


def _copy(base: Layer, flags: Mapping[str, Flag], folder: Path, left_out: list[str]) -> dict[str, Any]:
    table = {}
    for key, raw in copy.deepcopy(dict(base.values)).items():
        flag = find(flags, key)
        assert flag and base.folder
        if flag.credential:
            left_out.append(key)
        elif flag.name == "env":
            variables = flag.convert(raw)
            left_out += [name for name, value in variables.items() if looks_secret(name, value)]
            table[key] = [f"{name}={value}" for name, value in variables.items() if name not in left_out]
        else:
            table[key] = _moved(flag, raw, base.folder, folder)
    return table


def _moved(flag: Flag, raw: Any, old: Path, new: Path) -> Any:
    """Rewrites a flag's relative paths for a settings file in the folder `new` instead of `old`."""

    def move(path: str) -> str:
        stays = "://" in path or path.startswith(("/", "~"))
        return path if stays else os.path.relpath(old / path, new)

    if not flag.path or old == new:
        return raw
    if flag.kind == "mapping":
        return [f"{key}={move(source)}" for key, source in flag.convert(raw).items()]
    return [move(values.text(each)) for each in flag.items(raw)] if flag.repeats else move(values.text(raw))


def _put(table: MutableMapping[str, Any], flags: Mapping[str, Flag], flag: Flag, raw: Any) -> None:
    """Sets a flag in a TOML table. An existing value is edited in place, so that it keeps its comments."""
    key = next((key for key in table if find(flags, key) == flag), flag.name)
    if key not in table or not flag.adds:
        value = int(raw) if flag.metavar == "N" and str(raw).isdecimal() else raw
        if table.get(key) != value:
            table[key] = value
    elif flag.kind == "mapping" and isinstance(table[key], Mapping):
        table[key].update(flag.convert(raw))
    else:
        if not isinstance(table[key], list):
            table[key] = [table[key]]
        for item in raw:
            if flag.name == "pool":
                _refine(table[key], parse_keys(item))
            elif item not in table[key]:
                table[key].append(item)


def _refine(pools: list[Any], keys: dict[str, Any]) -> None:
    same = [index for index, each in enumerate(pools) if pool(each).role == keys["role"]]
    if not same:
        pools.append(keys if pools and isinstance(pools[0], Mapping) else format_keys(keys))
        return
    old = pools[same[-1]]
    merged = old if isinstance(old, MutableMapping) else parse_keys(str(old))
    merged.update({key: value for key, value in keys.items() if key != "role"})
    if merged is not old:
        pools[same[-1]] = format_keys(merged)
