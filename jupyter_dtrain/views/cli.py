"""Implements the `dtrain` command, and maps errors to its exit status."""

from __future__ import annotations

import io
import os
import signal
import sys
from collections.abc import Sequence

from .. import __version__
from ..errors import DTrainError, Refused
from . import dispatch
from .session import Session

FAILED, REFUSED = 1, 2


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else list(argv)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # the locale may not be UTF-8
    try:
        if words == ["--version"]:
            print(f"jupyter-dtrain {__version__}")
        else:
            dispatch.run(Session(), words, problems=[])
        sys.stdout.flush()
    except DTrainError as error:
        print(f"dtrain: {error}", file=sys.stderr)
        return REFUSED if isinstance(error, Refused) else FAILED
    except KeyboardInterrupt as interrupt:
        print(f"\n{interrupt}".rstrip(), file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `dtrain logs | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:  # as when the log is sent to a full disk
        print(f"dtrain: {error}", file=sys.stderr)
        return FAILED
    return 0
