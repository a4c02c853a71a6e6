"""Builds the `--help` text from the grammar."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable

from ... import backends
from ...spec.flags import Flag, flags_of
from .grammar import VERBS

_WIDTH, _COLUMN = 100, 30
_GROUPS = (
    "flags",
    "what",
    "where",
    "shape",
    "how",
    "what travels",
    "environment",
    "data",
    "results",
    "control",
)
_JOB = "JOB is an id, a unique prefix or a name. Left out, or as `last`, it is the latest job."
_EXPANSION = (
    "{expression} and $name expand in each word, except inside single quotes. None drops its flag, a list "
    "gives several words, and a switch takes =true or =false. A long line continues with \\."
)


def overview(command: str) -> str:
    rows = _rows((name, verb.summary) for name, verb in VERBS.items())
    more = f"`{command} VERB --help` lists a verb's flags."
    return "\n\n".join([f"Usage: {command} VERB [flags]", rows, f"{_JOB}\n{more}"])


def for_verb(command: str, name: str) -> str:
    verb, in_notebook = VERBS[name], command.startswith("%")
    usage = f"Usage: {command} {name} {'[flags] ' * bool(verb.flags)}{verb.words}".rstrip()
    if in_notebook and verb.takes_program:
        usage += f"\n      %{command} {name} [flags] [-- ARGS], as the first line of a cell"
    groups = grouped(verb.flags.values())
    on_jobs = verb.backend_flags and not verb.takes_program
    if verb.backend_flags and not on_jobs:
        for backend_name, backend in backends.loadable().items():
            groups[f"with --backend {backend_name}"] = list(flags_of(backend.Options).values())
    sections = [
        f"{group.capitalize()}:\n{_rows((spelling(flag), flag.help) for flag in flags)}"
        for group, flags in groups.items()
        if flags
    ]
    notes = [_JOB] if "JOB" in verb.words else [textwrap.fill(_EXPANSION, _WIDTH)] if in_notebook else []
    if on_jobs:
        notes.append(f"It takes each backend's own flags too, as `{command} submit --help` lists them.")
    return "\n\n".join([usage, verb.summary, *sections, *notes])


def grouped(flags: Iterable[Flag]) -> dict[str, list[Flag]]:
    groups: dict[str, list[Flag]] = {group: [] for group in _GROUPS}
    for flag in flags:
        groups[flag.group or "flags"].append(flag)
    return {group: members for group, members in groups.items() if members}


def spelling(flag: Flag) -> str:
    return f"{f'-{flag.short}, ' if flag.short else ''}--{flag.name} {flag.metavar}".rstrip()


def _rows(rows: Iterable[tuple[str, str]]) -> str:
    listed = list(rows)
    column = min(_COLUMN, max(len(term) for term, _ in listed)) + 4
    return "\n".join(
        textwrap.fill(
            text, _WIDTH, initial_indent=f"  {term}  ".ljust(column), subsequent_indent=" " * column
        )
        for term, text in listed
    )
