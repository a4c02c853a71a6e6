"""Finds the kernel's environment variables that are secret, have changed, or point to its process."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

from ...runtime.graph.value_paths import Secrets
from ...runtime.protocol.environment import hides_a_secret, looks_secret, loopback_ports, points_to_process
from ..code.env_reads import asks_for_a_secret, variables_set_in
from ..code.history import History

_MIN_GUESSED_LENGTH = 8


def secrets_in_kernel(
    named: Mapping[str, str],
    in_files: Iterable[tuple[str, str]],
    history: History,
    namespace: Mapping[str, Any],
) -> Secrets:
    """Returns the secrets named by flags, held in the environment or a .env file, or typed at a prompt."""
    prompted = {name for text in history.texts for name, asks in variables_set_in(text).items() if asks}
    guessed = {
        name: value for name, value in os.environ.items() if name in prompted or looks_secret(name, value)
    }
    for name, value in in_files:
        # A file that was never loaded may be a template, full of ordinary words.
        if hides_a_secret(name, value) and any(map(str.isdigit, value)):
            guessed.setdefault(name, value)
    for name, statement in history.assignments.items():
        typed = namespace.get(name)
        if type(typed) is str and typed not in guessed.values() and asks_for_a_secret(statement.node):
            guessed.setdefault(name.upper(), typed)
    long_enough = {name: value for name, value in guessed.items() if len(value) >= _MIN_GUESSED_LENGTH}
    return Secrets(long_enough | dict(named))


def changed_variables() -> set[str]:
    at_start = _at_start()
    return {name for name, value in os.environ.items() if at_start and value != at_start.get(name)}


@cache
def _at_start() -> dict[str, str]:
    """Returns the environment that the process started with, or {} if the system won't give it."""
    import psutil

    try:
        return psutil.Process().environ()
    except psutil.Error:
        return {}


def leads_to_kernel(name: str, value: str) -> bool:
    """Returns whether a library would use the variable to attach a job to this process or its helpers.

    An HTTP URL does not count: it names a server that the user chose, and the job needs the same server.
    """
    if points_to_process(name, value, os.getpid()):
        return True
    return not value.startswith(("http://", "https://")) and is_served_by_kernel(value)


def is_served_by_kernel(value: str) -> bool:
    """Returns whether the text has a local address on which this process, or a child of it, listens."""
    if not (ports := loopback_ports(value)):
        return False
    import psutil

    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.Error):
            listening = (each for each in process.net_connections() if each.status == psutil.CONN_LISTEN)
            if any(each.laddr.port in ports for each in listening):
                return True
    return False


def variables_for_another_process() -> dict[str, str]:
    """Returns the environment variables that a process that outlives the kernel may inherit."""
    candidates = {name for name, value in os.environ.items() if leads_to_kernel(name, value)}
    # Variables that the kernel inherited, such as SSH_AUTH_SOCK, stay valid after it exits.
    own = candidates and candidates & changed_variables()
    return {name: value for name, value in os.environ.items() if name not in own}
