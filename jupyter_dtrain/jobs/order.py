"""Turns flags and settings into an order: all of a job but its code, checked against its backend."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import backends
from ..backends import Backend
from ..capture.requirements import Requirements
from ..errors import DTrainError, Refused
from ..runtime.launch import Limits
from ..spec import Control, JobSpec, Pool, layers
from ..spec.flags import convert_all, find, flags_of, spelled
from ..spec.values import positive_duration
from . import variables
from .variables import Variables

_LIMIT_VARIABLES = {
    "stop_grace": "DTRAIN_STOP_GRACE",
    "heartbeat": "DTRAIN_HEARTBEAT_LIMIT",
    "roll_call": "DTRAIN_ROLL_CALL_LIMIT",
}


@dataclass(frozen=True)
class Order:
    spec: JobSpec
    control: Control
    arguments: tuple[str, ...]  # the program's own
    backend_class: str
    backend: Backend[Any]
    options: dict[str, Any]
    pools: tuple[Pool, ...]
    variables: Variables
    requirements: Requirements  # those that were asked for
    data: dict[str, str]
    limits: Limits
    notes: tuple[str, ...]


def config_files() -> layers.ConfigFiles:
    from jupyter_core.paths import jupyter_config_dir

    return layers.ConfigFiles(Path.cwd(), Path(jupyter_config_dir()))


def make_order(
    flags: layers.Layer,
    arguments: Sequence[str],
    config: Mapping[str, Any],
    namespace: Mapping[str, Any],
    problems: list[str],
) -> Order:
    """Raises `Refused` with all that is wrong, the `problems` found so far included."""
    try:
        resolved = layers.resolve(flags, config, config_files(), namespace, backends.all_flags, problems)
        backend_class = backends.reference_to(resolved.spec.backend)
        backend = backends.load(backend_class)
    except DTrainError as error:
        Refused.raise_for([*problems, str(error)])
        raise
    spec = resolved.spec

    own_flags = flags_of(backend.Options)
    options = {key: value for key, value in spec.options.items() if find(own_flags, key)}
    foreign = [key for key in spec.options if key not in options and key not in resolved.ambient_options]
    converted = convert_all(own_flags, options, problems)
    pools = spec.resolved_pools()
    unhonoured = [*(f"--{spelled(key)}" for key in foreign), *_unhonoured(spec, pools, backend)]
    notes = []
    if unhonoured and backend.ignores_the_rest:
        notes.append(f"The {spec.backend} backend ignored {', '.join(unhonoured)}.")
    else:
        problems += [f"The {spec.backend} backend can't honour {each}. Leave it out." for each in unhonoured]

    gathered = variables.gather(spec, "secret reference" in backend.honours, problems)
    variables.refuse_secrets_in({"An argument": " ".join(arguments)}, gathered, problems)
    requirements = _requirements(spec, problems)
    variables.refuse_secrets_in({"A requirement": " ".join(requirements.lines)}, gathered, problems)
    data, limits = _data(spec, problems), _limits(problems)
    Refused.raise_for(problems)
    return Order(
        spec=spec,
        control=resolved.control,
        arguments=tuple(arguments),
        backend_class=backend_class,
        backend=backend(backend.Options(**converted)),
        options=converted,
        pools=tuple(pool for pool in pools if pool.role in backend.roles),
        variables=gathered,
        requirements=requirements,
        data=data,
        limits=limits,
        notes=(*notes, *gathered.notes),
    )


def _unhonoured(spec: JobSpec, pools: Sequence[Pool], backend: type[Backend[Any]]) -> list[str]:
    ignored = set(backend.OPTIONAL) - backend.honours
    found = [f"--{spelled(key)}" for key, value in spec.given().items() if value and key in ignored]
    for pool in pools:
        if pool.role not in backend.roles:
            found.append(f"--pool {pool.role}")
            continue
        keys = [key for key, value in pool.given().items() if value and key in ignored - spec.given().keys()]
        found += [f"{key} in --pool {pool.role}" for key in keys]
    if "secret reference" not in backend.honours:
        found += [f"the reference in --secret {name}" for name, reference in spec.secret.items() if reference]
    return list(dict.fromkeys(found))


def _requirements(spec: JobSpec, problems: list[str]) -> Requirements:
    if not spec.pip and not spec.requirements:
        return Requirements()
    from ..capture.requirement_files import read_asked

    return read_asked(spec.pip, spec.requirements, problems)


def _data(spec: JobSpec, problems: list[str]) -> dict[str, str]:
    found = {}
    for flag, places in (("--data", spec.data), ("--mount", spec.mount)):
        for path, source in places.items():
            if not os.path.exists(source):
                problems.append(f"{flag} {path}: there is no {source} on this machine. Check the path.")
            elif os.path.isabs(path) and os.path.realpath(path) != os.path.realpath(source):
                problems.append(
                    f"{flag} {path}: a job here can't make an absolute path. Give a relative one."
                )
            elif path.startswith("../" * 3):
                problems.append(f"{flag} {path}: that is outside the job's folder. Give a path inside it.")
            else:
                found[path] = os.path.abspath(source)
    problems += [
        f"--data and --mount: {inner} is inside {outer}, which would be written to. Put them side by side."
        for inner, outer in itertools.permutations(found, 2)
        if Path(inner).is_relative_to(outer)
    ]
    return found


def _limits(problems: list[str]) -> Limits:
    limits = Limits()
    for field, name in _LIMIT_VARIABLES.items():
        try:
            if os.environ.get(name):
                limits = dataclasses.replace(limits, **{field: positive_duration(os.environ[name])})
        except ValueError as error:
            problems.append(f"{name}={os.environ[name]}: {error}")
    return limits
