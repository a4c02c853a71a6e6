"""Defines the operations that a controller runs on one machine. Each takes the name of the node's folder.

The engine is sent this file as text, so it may import only the standard library of Python 3.9.
Run as a script, this file is the watchdog, which ends the agent once nobody asks for reports.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import socket
import stat
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from pathlib import Path
from typing import Optional

# Part of a relay request: the request's id, the object's name and size (None: remove it), and the next bytes.
Chunk = tuple[str, str, Optional[int], bytes]

PYTHON, FOLDER = "<python>", "<folder>"  # placeholders in an agent's command line
RELAY = "relay"  # the folder of the agent's requests

_REPORT_BYTES = 16 << 20
_OWN_FILE = "bundle/lib/jupyter_dtrain/runtime/cluster/node_ops.py"


def receive(name: str, offset: int, data: bytes) -> None:
    """Saves a part of the job's archive."""
    if not offset:
        _folder(name).mkdir(mode=0o700)  # fails if someone else has made the folder
    with open(_folder(name) / "job.tar", "ab") as file:
        file.truncate(offset)
        file.write(data)


def start(name: str, env: dict[str, str], command: list[str], host: str, leader: str, lease: float) -> int:
    """Starts the agent under a watchdog. Node 0 is given no `leader`, and returns the port that it uses."""
    folder = _folder(name)
    unpack(folder)
    agent = [word.replace(PYTHON, sys.executable).replace(FOLDER, str(folder)) for word in command]
    (folder / "lease").touch()
    with contextlib.ExitStack() as stack:
        inherited, port = [], 0
        if not leader:
            listener = stack.enter_context(_listen(host))
            inherited, port = [listener.fileno()], listener.getsockname()[1]
        agent += ["--leader", leader or f"{host}:{port}", *(f"--listener={each}" for each in inherited)]
        arguments = json.dumps([str(folder), lease, os.getpid(), inherited, agent])
        log = stack.enter_context(open(folder / "log", "wb"))
        watchdog = subprocess.Popen(
            [sys.executable, "-I", "-S", str(folder / _OWN_FILE), arguments],
            env={**os.environ, **env},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=inherited,
            start_new_session=True,
        )
    threading.Thread(target=_await_watchdog, args=[watchdog, folder], daemon=True).start()
    return port


def report(
    name: str, commands: list[str], confirmed: list[str], received: dict[str, int], wait: float
) -> tuple[list[Chunk], str | None]:
    """Hands the agent `commands`, ends its `confirmed` requests, and waits up to `wait` seconds for more.

    Returns the chunks not yet `received`, and how the agent failed: "" if it did not, None until the end.
    Repeating a call with the same arguments does no harm.
    """
    folder, started = _folder(name), time.monotonic()
    os.utime(folder / "lease")
    for command in commands:
        (folder / "out" / command).parent.mkdir(parents=True, exist_ok=True)
        (folder / "out" / command).touch()
    for request in confirmed:
        (folder / RELAY / f"{request}.json").unlink(missing_ok=True)
    while True:
        ending = (folder / "ending").read_text(errors="replace") if (folder / "ending").exists() else None
        if chunks := _next_chunks(folder / RELAY, received):
            return chunks, None
        if ending is not None or (waited := time.monotonic() - started) >= wait:
            return [], ending
        time.sleep(0.002 + waited / 8)


def read_events(name: str, stream: str, offset: int) -> bytes:
    """Returns the complete lines of an event stream, starting at byte `offset`."""
    rest = b""
    for segment in sorted(_folder(name).glob(f"out/events/{stream}/*.jsonl")):
        with open(segment, "rb") as file:
            file.seek(offset)
            rest += file.read()
        offset = max(0, offset - segment.stat().st_size)
    return rest[: rest.rfind(b"\n") + 1]


def clear(name: str) -> None:
    """Removes the node's folder, which makes the watchdog end the agent if it is still running."""
    _remove(_folder(name))


def unpack(folder: Path) -> None:
    """Unpacks the archive, and points the launch file at the data that came in it."""
    with tarfile.open(folder / "job.tar") as archive:
        archive.extraction_filter = lambda member, path: member  # trusted: we run its code anyway
        archive.extractall(folder)
    (folder / "job.tar").unlink()
    launch = json.loads((folder / "launch.json").read_bytes())
    for number, source in enumerate(launch["data"].values()):
        if (packed := folder / "data" / str(number)).exists():
            source.update(origin=str(packed), copied=False)
    (folder / "launch.json").write_text(json.dumps(launch))


def _folder(name: str) -> Path:
    return Path(os.environ.get("DTRAIN_SCRATCH") or tempfile.gettempdir(), name)


def _listen(host: str) -> socket.socket:
    try:
        return socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError:  # the other nodes reach this machine at an address that it can't bind
        return socket.create_server(("", 0))


def _next_chunks(relay: Path, received: dict[str, int]) -> list[Chunk]:
    """Returns at most one chunk for each request. Events come first, so that no large file delays them."""
    requests = [(path.stem, *json.loads(path.read_bytes())) for path in relay.glob("*.json")]
    chunks, room = [], _REPORT_BYTES
    for request, name, file in sorted(requests, key=lambda each: not each[1].startswith("events/")):
        size, offset, data = os.path.getsize(file) if file else None, received.get(request, 0), b""
        if room > 0 and (request not in received or offset < (size or 0)):
            if file:
                with open(file, "rb") as content:
                    content.seek(offset)
                    data = content.read(room)
            chunks.append((request, name, size, data))
            room -= len(data)
    return chunks


def _await_watchdog(watchdog: subprocess.Popen[bytes], folder: Path) -> None:
    if watchdog.wait():
        _note_ending(folder, "lost the process that watched over it")


def _note_ending(folder: Path, how: str) -> None:
    with contextlib.suppress(OSError):
        output = (folder / "log").read_text(errors="replace")[-2000:].strip()
        (folder / "ending.draft").write_text(f"{how}\n{output}".strip() if how else "")
        (folder / "ending.draft").replace(folder / "ending")


def _remove(folder: Path) -> None:
    for parent, folders, _ in os.walk(folder):  # a job may leave read-only folders
        for each in folders:
            with contextlib.suppress(OSError):
                if not os.path.islink(os.path.join(parent, each)):
                    os.chmod(os.path.join(parent, each), stat.S_IRWXU)
    shutil.rmtree(folder, ignore_errors=True)


def _watch(path: str, lease: float, parent: int, inherited: list[int], command: list[str]) -> None:
    """Runs the agent until its folder is removed, the engine's worker is gone, or the lease has run out."""
    folder, agent = Path(path), subprocess.Popen(command, pass_fds=inherited)
    for descriptor in inherited:
        os.close(descriptor)

    def await_agent() -> None:
        code = agent.wait()
        how = f"was killed by signal {-code}" if code < 0 else "ended without a word"
        _note_ending(folder, how if code else "")

    threading.Thread(target=await_agent, daemon=True).start()
    with contextlib.suppress(OSError):
        renewal, renewed_at = 0, time.monotonic()  # the wall clock may be set at any time
        while os.getppid() == parent and time.monotonic() - renewed_at < lease:
            if (latest := (folder / "lease").stat().st_mtime_ns) != renewal:
                renewal, renewed_at = latest, time.monotonic()
            if (folder / "out" / "kill").exists():
                agent.kill()
            time.sleep(0.1)
    agent.kill()
    agent.wait()
    _remove(folder)


if __name__ == "__main__":
    _watch(*json.loads(sys.argv[1]))
