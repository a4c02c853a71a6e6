"""In the scheduler: starts a job's steward, and passes its calls on to the workers. Travels as text.

So the steward needs neither a certificate nor an import of Dask, and no job outlives its scheduler.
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
from .reservation import Gone, NoRoom, Reservation

SIZE_BYTES = 8  # before each message, which is a pickle
_STEWARD = (
    "import sys; sys.path.insert(0, sys.argv[1] + '/bundle/lib'); "
    "from jupyter_dtrain.runtime.cluster.dask.controller import main; main(*sys.argv[1:])"
)


def frame(message: Any) -> bytes:
    data = pickle.dumps(message)
    return len(data).to_bytes(SIZE_BYTES, "big") + data


async def see_through(
    scheduler: Any, depot: SchedulerJobFolder, job_id: str, order: dict[str, Any], env: dict[str, str]
) -> None:
    """Returns once the steward has ended, however that came about, and the cluster is rid of the job."""
    booking = Reservation(scheduler, job_id, order)
    try:
        with booking:
            code = await _run_steward(depot, booking, (env, order["staging"]))
        said = "".join((depot.folder / "log").read_text(errors="replace").strip().splitlines()[-1:])
        how = f"was killed by signal {-code}" if code < 0 else f"failed: {said}"
        if code:
            logging.getLogger("distributed.scheduler").warning("The steward of job %s %s", job_id, how)
    except Exception as error:
        how = f"failed: {error}"
    depot.end("failed", f"the process that runs the job from the scheduler's machine {how}")


async def _run_steward(depot: SchedulerJobFolder, booking: Reservation, greeting: Any) -> int:
    ours, theirs = socket.socketpair()
    reader, writer = await asyncio.open_connection(sock=ours)
    with contextlib.closing(writer):
        with theirs, open(depot.folder / "log", "wb") as log:
            steward = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _STEWARD, depot.folder],
                stdin=theirs.fileno(),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        writer.write(frame(greeting))
        calls = set()
        with contextlib.suppress(EOFError, OSError):
            while True:
                size = int.from_bytes(await reader.readexactly(SIZE_BYTES), "big")
                call = asyncio.ensure_future(
                    _serve(booking, writer, *pickle.loads(await reader.readexactly(size)))
                )
                calls.add(call)  # the loop itself holds them only weakly
                call.add_done_callback(calls.discard)
    return await asyncio.to_thread(steward.wait)


async def _serve(
    booking: Reservation, writer: asyncio.StreamWriter, number: int, method: str, arguments: tuple[Any, ...]
) -> None:
    try:
        kind, value = "", await getattr(booking, method)(*arguments)
    except Exception as error:
        kind = "lost" if isinstance(error, Gone) else "no room" if isinstance(error, NoRoom) else "error"
        value = str(error)
    writer.write(frame((number, kind, value)))
