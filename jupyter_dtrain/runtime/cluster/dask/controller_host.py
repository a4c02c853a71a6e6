"""Starts a job's controller from the scheduler, and passes its calls on to the workers. Sent as text.

This way the controller needs no certificate and no import of Dask, and no job outlives its scheduler.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import pickle
import socket
import subprocess
import sys
from typing import Any

from .job_folder import SchedulerJobFolder
from .reservation import NoRoom, Reservation, WorkerLost
from .rpc import module

# A bundle of format 1 is run by its own controller. See `backends.migration`.
_FORMAT_1_SOURCES = "bundle/lib/jupyter_dtrain/runtime/guest/*.py"
SIZE_BYTES = 8  # the size of the length prefix before each pickled message
_CONTROLLER = (
    "import sys; sys.path.insert(0, sys.argv[1] + '/bundle/lib'); "
    "from jupyter_dtrain.runtime.cluster.dask.controller import main; main(*sys.argv[1:])"
)


def frame(message: Any) -> bytes:
    data = pickle.dumps(message)
    return len(data).to_bytes(SIZE_BYTES, "big") + data


async def run_job(
    scheduler: Any, folder: SchedulerJobFolder, request: dict[str, Any], env: dict[str, str]
) -> None:
    """Runs the job's controller until it ends, for whatever reason, and then releases the job's workers."""
    if sources := {path.stem: path.read_text("utf-8") for path in folder.path.glob(_FORMAT_1_SOURCES)}:
        folder.archive.rename(folder.path / "luggage")
        old_folder = module(sources, "dask_depot").Depot(folder.path)
        await module(sources, "dask_stewardship").see_through(
            scheduler, old_folder, request["id"], request, env
        )
        return
    reservation = Reservation(scheduler, request)
    try:
        with reservation:
            code = await _run_controller(folder, reservation, (request, env))
        last_line = "".join((folder.path / "log").read_text(errors="replace").strip().splitlines()[-1:])
        how = f"was killed by signal {-code}" if code < 0 else f"failed: {last_line}"
        if code:
            logging.getLogger("distributed.scheduler").warning(
                "The controller of job %s %s", request["id"], how
            )
    except Exception as error:
        how = f"failed: {error}"
    folder.end("failed", f"the process that runs the job from the scheduler's machine {how}")


async def _run_controller(folder: SchedulerJobFolder, reservation: Reservation, first_message: Any) -> int:
    ours, theirs = socket.socketpair()
    reader, writer = await asyncio.open_connection(sock=ours)
    with contextlib.closing(writer):
        with theirs, open(folder.path / "log", "wb") as log:
            controller = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _CONTROLLER, folder.path],
                stdin=theirs.fileno(),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        writer.write(frame(first_message))
        calls = set()
        with contextlib.suppress(EOFError, OSError):
            while True:
                size = int.from_bytes(await reader.readexactly(SIZE_BYTES), "big")
                call = asyncio.ensure_future(
                    _serve(reservation, writer, *pickle.loads(await reader.readexactly(size)))
                )
                calls.add(call)  # the event loop holds tasks only weakly
                call.add_done_callback(calls.discard)
    return await asyncio.to_thread(controller.wait)


async def _serve(
    reservation: Reservation,
    writer: asyncio.StreamWriter,
    number: int,
    method: str,
    arguments: tuple[Any, ...],
) -> None:
    try:
        kind, value = "", await getattr(reservation, method)(*arguments)
    except Exception as error:
        kind = (
            "lost" if isinstance(error, WorkerLost) else "no room" if isinstance(error, NoRoom) else "error"
        )
        value = str(error)
    writer.write(frame((number, kind, value)))
