"""What `mpiexec` runs in place of a rank, and in place of ssh. It is a script, and only tells the agent."""

from __future__ import annotations

import json
import os
import socket
import sys

LINE_VARIABLE = "PMI_FD"  # a descriptor: MPICH's line from a rank to its launcher


def main(address: str, role: str, *arguments: str) -> int:
    with socket.socket(socket.AF_UNIX) as agent:
        agent.connect(address)
        line = os.environ.get(LINE_VARIABLE)
        socket.send_fds(agent, [b"\n"], [int(line)] if line else [])
        said = {"role": role, "arguments": arguments, "env": dict(os.environ)}
        agent.sendall(json.dumps(said).encode() + b"\n")
        return 0 if agent.recv(1) else 1  # the answer means success


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
