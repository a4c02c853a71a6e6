"""Parses a command's words, and calls the function that implements its verb."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..errors import Refused
from ..spec.flags import convert_all
from ..spec.values import suggest
from .parsing import arguments, help
from .parsing.grammar import VERBS, WHERE
from .parsing.words import Word
from .session import Session

if TYPE_CHECKING:
    from ..capture import Cell

_ASKS_FOR_HELP = ("--help", "-h")
_MODULES = {  # the other verbs are in `commands.jobs`
    "build": "commands.packing",
    "cluster": "commands.cluster",
    "doctor": "commands.doctor",
    "export": "commands.packing",
    "panel": "panel",
    "submit": "commands.submit",
    "upload": "commands.transfer",
}
_CHECK_THEIR_OWN_FLAGS = {"build", "cluster", "doctor", "export", "submit"}  # once merged with the settings


def run(session: Session, words: Sequence[Word], problems: list[str], cell: Cell | None = None) -> Any:
    words = list(words)
    own = words[: words.index("--")] if "--" in words else words
    if own[:1] == ["help"]:
        own = words = [*words[1:], "--help"]
    if cell and (not own or (arguments.is_flag(own[0]) and own[0] not in _ASKS_FOR_HELP)):
        raise Refused("A verb is missing. To run this cell, start it with %%dtrain submit")
    if not own or own[0] in _ASKS_FOR_HELP:
        print(help.overview(session.command))
        return None
    name = own[0] if isinstance(own[0], str) else str(own[0].value)
    if name not in VERBS:
        close = suggest(name, VERBS) or f" The verbs are: {', '.join(VERBS)}."
        raise Refused(f"{session.command} has no verb `{name}`.{close}")
    if any(word in _ASKS_FOR_HELP for word in own):
        print(help.for_verb(session.command, name))
        return None

    verb = VERBS[name]
    command = arguments.parse(words[1:], verb.lookup, problems)
    command.cell = cell
    for typed in command.unknown:
        close = suggest(typed.lstrip("-–—"), verb.all_flags(), "--{}")
        if verb.takes_program and VERBS["submit"].lookup(typed):
            close = f" It is for submit, and {name} launches nothing. Leave it out."
        advice = " The program's own arguments go after --." * verb.takes_program
        problems.append(
            f"{typed} is not a flag of {name}." + (close or f" See {session.command} {name} --help.{advice}")
        )
    if cell and not verb.takes_program:
        problems.append(f"{name} takes no cell. Write it with one percent sign: %dtrain {name}")
    if (command.rest and not verb.takes_program) or (command.words and not verb.words):
        problems.append(f"{name} has no use for `{(command.rest or command.words)[0]}`.")

    if name not in _CHECK_THEIR_OWN_FLAGS:
        for_backend = [key for key in command.flags if key in WHERE or key not in verb.flags]
        where = {key: command.flags.pop(key) for key in for_backend if verb.backend_flags}
        command.flags = convert_all(verb.flags, command.flags, problems)
        if where:
            session.include_remote_jobs(where, problems)
        Refused.raise_for(problems)
    module = importlib.import_module(f"{__package__}.{_MODULES.get(name, 'commands.jobs')}")
    return getattr(module, f"run_{name}")(session, command)
