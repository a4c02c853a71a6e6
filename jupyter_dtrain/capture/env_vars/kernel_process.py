"""Finds the environment variables that lead back to the kernel's own process."""

from __future__ import annotations

import os
from contextlib import suppress

from ...runtime.protocol.environment import loopback_ports, points_to_process
from ..kernel.environment import changed_variables


def leads_to_kernel(name: str, value: str) -> bool:
    """Returns whether a library would use the variable to attach a job to this process or its helpers.

    A URL is not such a variable: it names a server that the user chose, and the job needs the same one.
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
    own = (
        candidates and candidates & changed_variables()
    )  # inherited ones, such as SSH_AUTH_SOCK, outlive the kernel
    return {name: value for name, value in os.environ.items() if name not in own}
