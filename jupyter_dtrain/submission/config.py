"""Resolves flags and settings into a `JobConfig`, and checks them against the chosen backend."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..backends import Backend
from ..backends.base import OPTIONAL_FLAGS
from ..capture.files.requirements import Requirements
from ..client.backend_config import BackendConfig, make_backend_config
from ..errors import Refused
from ..runtime.protocol.launch import Limits, Source
from ..runtime.system.log_masking import Masker
from ..spec import Control, JobSpec, Pool, layers
from ..spec.flags import spelled
from ..spec.layers import ONLY_FOR_A_LAUNCH
from ..spec.values import positive_duration
from . import data, env_vars
from .env_vars import Variables

_LIMIT_VARIABLES = {
    "stop_grace": "DTRAIN_STOP_GRACE",
    "heartbeat": "DTRAIN_HEARTBEAT_LIMIT",
    "rendezvous": "DTRAIN_ROLL_CALL_LIMIT",
    "stall": "DTRAIN_STALL_LIMIT",
    "usage": "DTRAIN_USAGE_INTERVAL",
}


@dataclass(frozen=True)
class JobConfig(BackendConfig):
    """Holds everything about a job except its code."""

    arguments: tuple[str, ...]  # the program's command line
    pools: tuple[Pool, ...]
    variables: Variables
    requirements: Requirements  # from --pip and --requirements
    data: dict[str, Source]
    limits: Limits
    notes: tuple[str, ...]


def make_config(
    flags: layers.Layer, arguments: Sequence[str], namespace: Mapping[str, Any], problems: list[str]
) -> JobConfig:
    """Returns the job's config. Raises `Refused` with every problem, including those in `problems`."""
    base = make_backend_config(flags, namespace, problems)
    spec, backend, notes = base.spec, base.backend, list[str]()
    pools = spec.resolved_pools()
    unsupported = [*(f"--{spelled(key)}" for key in base.foreign), *_unsupported(spec, pools, type(backend))]
    if unsupported and backend.ignores_unsupported:
        notes.append(f"The {spec.backend} backend ignored {', '.join(unsupported)}.")
    else:
        problems += [f"The {spec.backend} backend can't honour {each}. Leave it out." for each in unsupported]
    try:
        pools = backend.fill_in(spec, [pool for pool in pools if pool.role in backend.roles])
    except Refused as error:
        problems += error.problems

    variables = env_vars.gather(spec, "secret reference" in backend.supported_flags, problems)
    requirements = _requirements(spec, problems)
    stored = {
        "An argument": arguments,
        "A requirement": requirements.lines,
        "--secret": variables.references.values(),
        "--sweep": [str(value) for axis in base.control.sweep for value in axis.given],
    }
    env_vars.refuse_secrets_in(
        {where: " ".join(texts) for where, texts in stored.items()}, variables, problems
    )
    sources, limits = data.gather(spec, backend, problems, notes), _limits(problems)
    if len(spec.pull) > max(1, len(spec.pulled)):
        problems.append(f"--pull {','.join(spec.pull)}: give names, or all, or none, and not a mixture.")
    # Errors quote the user's words, which may hold a secret, and a notebook saves its errors.
    Refused.raise_for(map(Masker(env_vars.known_secrets(variables).values()).mask, problems))
    return JobConfig(
        **vars(base),
        arguments=tuple(arguments),
        pools=pools,
        variables=variables,
        requirements=requirements,
        data=sources,
        limits=limits,
        notes=(*notes, *variables.notes, *_sweep_notes(base, flags)),
    )


def _sweep_notes(base: BackendConfig, flags: layers.Layer) -> Iterator[str]:
    control, pull = base.control, base.spec.pulled
    if control.sweep and pull:
        yield (
            "A sweep binds no pulled variable, since each trial has its own. "
            f'Choose one, as in {control.as_ or "sweep"}.best("loss").result("{pull[0]}").'
        )
    if not control.sweep and any(spelled(key) == "max-parallel" for key in flags.values):
        yield "--max-parallel has no effect without --sweep."


def for_no_launch(config: JobConfig, verb: str) -> JobConfig:
    """Drops the settings that only a launch uses. `verb` has no flags for them, but a profile or spec may."""
    given = {**vars(config.control), "retries": config.spec.retries}
    left_out = [f"--{name}" for name in ONLY_FOR_A_LAUNCH if given[name.replace("-", "_")]]
    if not left_out:
        return config
    return dataclasses.replace(
        config,
        spec=config.spec.replace(retries=None),
        control=Control(dry_run=config.control.dry_run),
        warnings=(*config.warnings, f"{verb} launches nothing, so it left out {', '.join(left_out)}."),
    )


def _unsupported(spec: JobSpec, pools: Sequence[Pool], backend: type[Backend[Any]]) -> list[str]:
    ignored = OPTIONAL_FLAGS - backend.supported_flags
    found = [f"--{spelled(key)}" for key, value in spec.given().items() if value and key in ignored]
    for pool in pools:
        if pool.role not in backend.roles:
            found.append(f"--pool {pool.role}")
            continue
        keys = [key for key, value in pool.given().items() if value and key in ignored - spec.given().keys()]
        found += [f"{key} in --pool {pool.role}" for key in keys]
    if "secret reference" not in backend.supported_flags:
        found += [f"the reference in --secret {name}" for name, reference in spec.secret.items() if reference]
    return list(dict.fromkeys(found))


def _requirements(spec: JobSpec, problems: list[str]) -> Requirements:
    if not spec.pip and not spec.requirements:
        return Requirements()
    from ..capture.files.requirement_files import read_requirements

    return read_requirements(spec.pip, spec.requirements, problems)


def _limits(problems: list[str]) -> Limits:
    limits = Limits()
    for field, name in _LIMIT_VARIABLES.items():
        try:
            if os.environ.get(name):
                limits = dataclasses.replace(limits, **{field: positive_duration(os.environ[name])})
        except ValueError as error:
            problems.append(f"{name}={os.environ[name]}: {error}")
    return limits
