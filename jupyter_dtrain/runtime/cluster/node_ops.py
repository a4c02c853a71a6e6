"""What is done on one machine of the cluster. Each function takes the station's name, and keeps no state.

The engine is sent this file as text, so it may import only the standard library of Python 3.9.
Run as a script, it is the keeper: it waits for the agent, and ends it once nobody asks for reports.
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
from typing import Any

_REPORT_BYTES = 16 << 20
_OWN_FILE = "bundle/lib/jupyter_dtrain/runtime/cluster/node_ops.py"


def receive(name: str, offset: int, data: bytes) -> None:
    """A part of the luggage."""
    if not offset:
        _folder(name).mkdir(mode=0o700)  # never one that someone else has made
    with open(_folder(name) / "luggage", "ab") as file:
        file.truncate(offset)
        file.write(data)


def start(name: str, node: int, host: str, leader: str, env: dict[str, str], lease: float) -> int:
    """Node 0 is given no `leader`, and returns the port on which it listens."""
    folder = _folder(name)
    _unpack(folder)
    places = ["--launch", folder / "launch.json", "--out", folder / "out", "--folder", folder / "node"]
    agent = [sys.executable, folder / "bundle" / "lib", "agent", "--guest", "--node", node, *places]
    (folder / "lease").touch()
    with contextlib.ExitStack() as stack:
        handed, port = [], 0
        if not leader:
            listener = stack.enter_context(_listen(host))
            handed, port = [listener.fileno()], listener.getsockname()[1]
        agent += ["--leader", leader or f"{host}:{port}", *(f"--listener={each}" for each in handed)]
        order = json.dumps([str(folder), lease, os.getpid(), handed, list(map(str, agent))])
        log = stack.enter_context(open(folder / "log", "wb"))
        keeper = subprocess.Popen(
            [sys.executable, "-I", "-S", str(folder / _OWN_FILE), order],
            env={**os.environ, **env},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=handed,
            start_new_session=True,
        )
    threading.Thread(target=_await_keeper, args=[keeper, folder], daemon=True).start()
    return port


def report(name: str, sent: dict[str, int]) -> tuple[list[tuple[str, int, int, bytes]], str | None]:
    """Slices (path, offset, mode, bytes) beyond those `sent`. After the last, also how the agent ended.

    The offset -1 says that a checkpoint's file has been cleared away.
    """
    folder = _folder(name)
    os.utime(folder / "lease")
    ending = (folder / "ending").read_text(errors="replace") if (folder / "ending").exists() else None
    paths = sorted(folder.glob("out/events/*/*.jsonl"))
    sealed = _sealed(folder / "out", sent)
    paths += sealed
    if ending is not None:
        paths += [path for top in ("results", "artifacts") for path in _files_under(folder / "out" / top)]
    cleared = sent.keys() - {str(path.relative_to(folder / "out")) for path in sealed}
    slices = [(known, -1, 0, b"") for known in cleared if known.startswith("checkpoints/")]
    room = _REPORT_BYTES
    for path in paths:
        known = str(path.relative_to(folder / "out"))
        try:
            if sent.get(known) == (facts := path.stat()).st_size:
                continue
            file = open(path, "rb")  # noqa: SIM115
        except FileNotFoundError:  # cleared away just now
            continue
        with file:
            file.seek(sent.get(known, 0))
            data = file.read(room)
            room -= len(data) + 1000  # so that the number of files is bounded too
            if known.startswith("events/"):  # half a line may yet be taken back
                data += file.readline()
                data = data[: data.rfind(b"\n") + 1]
        if data or not facts.st_size:
            slices.append((known, sent.get(known, 0), stat.S_IMODE(facts.st_mode), data))
        if room <= 0:
            return slices, None
    return slices, ending


def stop(name: str, force: bool) -> None:
    (_folder(name) / "out").mkdir(exist_ok=True)
    (_folder(name) / ("kill" if force else "out/stop")).touch()


def ask(name: str, request: str) -> None:
    """For the ranks' stacks."""
    (_folder(name) / "out" / "asks").mkdir(parents=True, exist_ok=True)
    (_folder(name) / "out" / "asks" / request).touch()


def clear(name: str) -> None:
    """Ends the agent too, if it still runs."""
    _remove(_folder(name))


def _folder(name: str) -> Path:
    return Path(os.environ.get("DTRAIN_SCRATCH") or tempfile.gettempdir(), name)


def _unpack(folder: Path) -> None:
    with tarfile.open(folder / "luggage") as archive:
        trusted: Any = {"filter": "fully_trusted"} if hasattr(tarfile, "data_filter") else {}
        archive.extractall(folder, **trusted)  # it holds the code that is about to run
    (folder / "luggage").unlink()
    launch = json.loads((folder / "launch.json").read_bytes())
    for number, source in enumerate(launch["data"].values()):
        if (packed := folder / "data" / str(number)).exists():
            source.update(origin=str(packed), copied=False)
    (folder / "launch.json").write_text(json.dumps(launch))


def _listen(host: str) -> socket.socket:
    try:
        return socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError:  # the others know this machine by an address that is not its own
        return socket.create_server(("", 0))


def _files_under(top: Path) -> list[Path]:
    """A link to a file counts as that file."""
    found = (Path(parent, each) for parent, _, names in os.walk(top) for each in names)
    return sorted(path for path in found if path.is_file())


def _sealed(out: Path, sent: dict[str, int]) -> list[Path]:
    """Checkpoints, with each part after its files. The agent gets a receipt for a part that has arrived."""
    parts = sorted(out.glob("checkpoints/*/*.json"))
    for part in parts:
        with contextlib.suppress(FileNotFoundError):
            if sent.get(str(part.relative_to(out))) == part.stat().st_size:
                (out / "receipts").mkdir(exist_ok=True)
                (out / "receipts" / part.name).touch()
    for receipt in out.glob("receipts/*"):
        if all(part.name != receipt.name for part in parts):
            receipt.unlink()
    return [*sorted(out.glob("checkpoints/*/files/*")), *parts]


def _await_keeper(keeper: subprocess.Popen[bytes], folder: Path) -> None:
    if keeper.wait():
        _note_ending(folder, "lost the process that watched over it")


def _note_ending(folder: Path, how: str) -> None:
    with contextlib.suppress(OSError):
        said = (folder / "log").read_text(errors="replace")[-2000:].strip()
        (folder / "ending.draft").write_text(f"{how}\n{said}".strip() if how else "")
        (folder / "ending.draft").replace(folder / "ending")


def _remove(folder: Path) -> None:
    for parent, folders, _ in os.walk(folder):  # a job may leave read-only ones
        for each in folders:
            with contextlib.suppress(OSError):
                if not os.path.islink(os.path.join(parent, each)):
                    os.chmod(os.path.join(parent, each), stat.S_IRWXU)
    shutil.rmtree(folder, ignore_errors=True)


def _keep(place: str, lease: float, parent: int, handed: list[int], command: list[str]) -> None:
    folder, agent = Path(place), subprocess.Popen(command, pass_fds=handed)
    for descriptor in handed:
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
            if (folder / "kill").exists():
                agent.kill()
            time.sleep(0.1)
    agent.kill()
    agent.wait()
    _remove(folder)


if __name__ == "__main__":
    _keep(*json.loads(sys.argv[1]))
