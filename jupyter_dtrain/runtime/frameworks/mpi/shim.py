"""Runs as a script under `mpiexec`, in place of a rank or of ssh, and passes its input to the agent."""

from __future__ import annotations

import json
import os
import socket
import sys

PMI_FD_VARIABLE = "PMI_FD"  # the descriptor of MPICH's connection from a rank to its launcher


def main(address: str, role: str, *arguments: str) -> int:
    with socket.socket(socket.AF_UNIX) as agent:
        agent.connect(address)
        descriptor = os.environ.get(PMI_FD_VARIABLE)
        socket.send_fds(agent, [b"\n"], [int(descriptor)] if descriptor else [])
        request = {"role": role, "arguments": arguments, "env": dict(os.environ)}
        agent.sendall(json.dumps(request).encode() + b"\n")
        return 0 if agent.recv(1) else 1  # any answer means success


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
