"""Collects a job's environment variables from --env, --env-file and --secret, and separates the secrets."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from .. import backends
from ..capture.findings import PassedVariable
from ..capture.secret_search import in_text
from ..errors import Refused
from ..runtime.protocol.environment import hides_a_secret, looks_secret
from ..spec import JobSpec
from ..spec.files import read_dotenv
from ..spec.flags import spelled
from ..spec.values import assignment

_SHORTEST_SEARCHED_SECRET = 6  # characters; a shorter secret occurs in other text by chance
_LONGEST_PLAIN_WORD = 16
_LONGEST_VALUE = 120_000  # characters; Linux starts no process that has a longer variable


@dataclass
class Variables:
    env: dict[str, str] = field(default_factory=dict)
    secrets: dict[str, str] = field(default_factory=dict, repr=False)
    references: dict[str, str] = field(default_factory=dict)  # references into the backend's secret store
    notes: list[str] = field(default_factory=list)
    unmasked: tuple[str, ...] = ()  # names in `secrets` that are not stored, but may appear in logs
    optional: tuple[str, ...] = ()  # names in `secrets` without which an export still runs
    refused: dict[str, str] = field(default_factory=dict, repr=False)  # secrets that were found in flags

    def with_passed(self, passed: Iterable[PassedVariable]) -> Variables:
        """Returns a copy that also has the environment variables that capture chose to pass to the job."""
        passed = list(passed)
        return replace(
            self,
            secrets=self.secrets | {each.name: each.value for each in passed},
            unmasked=tuple(each.name for each in passed if not each.is_secret),
            optional=tuple(each.name for each in passed if not each.is_required),
        )


def gather(spec: JobSpec, takes_references: bool, problems: list[str]) -> Variables:
    found = Variables()
    for path in spec.env_file:
        found.env.update(_read_env_file(Path(path), problems))
    from_files = found.env.keys() - spec.env.keys()
    found.env.update(spec.env)
    for name, reference in spec.secret.items():
        value = found.env.pop(name, os.environ.get(name))
        if reference and takes_references:
            found.references[name] = reference
        elif value:
            found.secrets[name] = value
        elif reference:
            found.notes.append(
                f"{name} is not set here, so the job runs without that secret. "
                f"To pass one, set it first: os.environ[{name!r}] = getpass()"
            )
        elif _is_a_value(name):
            problems.append("--secret takes the name of a variable, such as HF_TOKEN, and not its value.")
        else:
            problems.append(
                f"--secret {name}: that variable is not set. Set it first: os.environ[{name!r}] = getpass()"
            )
    for name, value in list(found.env.items()):
        if not (hides_a_secret if name in from_files else looks_secret)(name, value):
            continue
        found.secrets[name] = found.env.pop(name)
        found.notes.append(
            f"{name} looks like a secret, so it travels as one: never stored, and masked in logs."
        )
    for name, value in {**found.env, **found.secrets}.items():
        if len(value) > _LONGEST_VALUE:
            problems.append(f"{name} is too long for an environment variable. Put its content in a file.")
    given = {**spec.given(), **spec.options}
    credentials = (
        {each.field for each in backends.all_flags().values() if each.credential} if spec.options else ()
    )
    unstored = {"env", "secret", "options", *credentials}
    stored = {f"--{spelled(key)}": _texts(given[key]) for key in given.keys() - unstored}
    refuse_secrets_in(stored | {f"--env {name}": text for name, text in found.env.items()}, found, problems)
    return found


def _is_a_value(name: str) -> bool:
    """Returns whether `name` looks like a secret's value, as in `--secret $HF_TOKEN`. Never quote one."""
    is_random = len(name) >= _LONGEST_PLAIN_WORD and not name.isupper()
    return is_random or name in os.environ.values()


def refuse_secrets_in(texts: dict[str, str], variables: Variables, problems: list[str]) -> None:
    """Adds a problem for each of the `texts` that holds a secret, since they are stored with the job."""
    known = {name: value for name, value in known_secrets(variables).items() if name not in variables.refused}
    for where, text in texts.items():
        if name := next((name for name, value in known.items() if value in text), None):
            problems.append(
                f"{where} holds the value of the secret {name}, which would be stored with the job. "
                f"Pass --secret {name}, and read that variable in the job."
            )
        elif found := in_text(text):
            variables.refused[where] = found.value
            problems.append(
                f"{where} holds {found.kind}, which would be stored with the job. "
                "Put it in an environment variable, pass --secret NAME, and read that variable in the job."
            )


def known_secrets(variables: Variables) -> dict[str, str]:
    here = {name: value for name, value in os.environ.items() if looks_secret(name, value)}
    known = here | variables.secrets | variables.refused
    return {name: value for name, value in known.items() if len(value) >= _SHORTEST_SEARCHED_SECRET}


def _texts(value: object) -> str:
    return " ".join(map(str, value)) if isinstance(value, tuple) else str(value)


def _read_env_file(path: Path, problems: list[str]) -> dict[str, str]:
    try:
        bindings = read_dotenv(path)
    except Refused as error:
        problems.append(f"--env-file: {error}")
        return {}
    found = {}
    for binding in bindings:
        if binding.key is None and not binding.error:
            continue
        try:
            name, value = assignment(
                "" if binding.error or binding.value is None else (binding.key, binding.value)
            )
            found[name] = value
        except ValueError as error:  # the line itself is never shown: it may hold a secret
            written = binding.original.string
            line = binding.original.line + written[: len(written) - len(written.lstrip())].count("\n")
            problems.append(f"{path}, line {line}: {error} Close any quote that the value opens.")
    return found
