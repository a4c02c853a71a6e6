"""Prints a job's log. In a notebook it limits each batch, because the server drops a flood of output."""

from __future__ import annotations

import sys

from ... import context
from ...client.job_handle import JobHandle

_MOST_IN_A_NOTEBOOK = 200_000  # characters at once; Jupyter's limit is a million a second


class LogPrinter:
    def __init__(self, handle: JobHandle, rank: int | None = None, *, tracebacks: bool = True) -> None:
        self._job_id, self._reader = handle.id, handle.log_reader(rank, tracebacks=tracebacks)

    def print_new(self) -> None:
        if context.in_kernel():
            sys.stdout.write(self._tail_of_new())
        else:
            sys.stdout.writelines(self._reader.read())
        sys.stdout.flush()

    def _tail_of_new(self) -> str:
        kept, dropped = "", 0
        for piece in self._reader.read():
            kept += piece
            if len(kept) > 2 * _MOST_IN_A_NOTEBOOK:
                dropped, kept = dropped + len(kept) - _MOST_IN_A_NOTEBOOK, kept[-_MOST_IN_A_NOTEBOOK:]
        if not dropped:
            return kept
        partial_line, _, whole_lines = kept.partition("\n")
        return (
            f"[{dropped:,} characters are left out here. For all: dtrain.get_job({self._job_id!r}).logs(), "
            f"or !dtrain logs {self._job_id} > job.log]\n{whole_lines or partial_line}"
        )
