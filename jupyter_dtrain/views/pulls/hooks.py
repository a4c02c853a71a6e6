"""Brings jobs' changes into the kernel between cells, and makes a cell that needs them wait.

A hook can't fail a cell, so the wait is a call that an AST transformer puts at the top of the cell.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ...errors import DTrainError, JobFailed
from ...wording import listed

if TYPE_CHECKING:
    from ...capture import Captured
    from ...client.job_handle import JobHandle
    from .pending import PendingJob
    from .puller import Puller
    from .reach import CellReach

_PULLS = "get_ipython().magics_manager.registry['DTrainMagics'].pulls"
_WAIT_FOR_NEEDED, _WAIT_FOR_ALL = f"{_PULLS}.wait_for_needed()", f"{_PULLS}.wait_for_all()"
_KEPT = "Its variables and files are kept as they then were. To bring them: %dtrain pull {}"
_RUN_AGAIN = "This cell needs what did not come back. To go on regardless, run it again."


class Pulls:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._pending: list[PendingJob] = []
        self._depth = 0  # how many cells are running; %%capture and %run nest them
        self._cell_key: str | None = None
        self._from_earlier_runs: list[PendingJob] = []  # jobs that earlier runs of this cell submitted
        self._tree: ast.Module | None = None  # the running cell's syntax tree, set by `visit`
        self._hidden: dict[str, Any] = {}
        self._has_submitted = False
        self.cell_text = ""
        self._hooks = {
            "pre_execute": self._before_cell,
            "pre_run_cell": self._note_cell,
            "post_execute": self._after_cell,
        }

    def install(self) -> None:
        self._depth = 0
        self._shell.ast_transformers.append(self)
        for event, hook in self._hooks.items():
            self._shell.events.register(event, hook)

    def uninstall(self) -> None:
        self._unhide()
        self._shell.ast_transformers.remove(self)
        for event, hook in self._hooks.items():
            self._shell.events.unregister(event, hook)

    @functools.cached_property
    def _puller(self) -> Puller:
        from .puller import Puller

        self._has_submitted = True
        return Puller(self._shell.user_ns)

    # Called by the %dtrain verbs

    def expect(self, handle: JobHandle, captured: Captured) -> PendingJob | None:
        """Registers a job that this cell has submitted, so that its changes are applied when it ends."""
        from ... import context
        from .originals import Originals
        from .pending import PendingJob

        if (known := self.pending_for(handle)) and known.originals:
            return known
        self._forget(known)
        record, originals = handle.folder.record, Originals(captured, handle.folder.paths.bundle)
        self._puller.keep(handle, originals)
        if not (record.round_trip or record.pull):
            return None
        pending = PendingJob(handle, self._shell.user_ns, captured.effects, originals, captured.seeded)
        pending.cell = None if context.in_kernel() and context.headless() else self._cell_key
        pending.claim()
        for earlier in list(self._pending):
            if earlier in self._from_earlier_runs:
                earlier.give_way_to(pending)
                self._forget(earlier)
            else:
                earlier.note_overlap(pending)
        self._pending.append(pending)
        return pending

    def adopt(self, handle: JobHandle) -> PendingJob | None:
        """Registers a job from another kernel, unless it is known. Only missing variables will be bound."""
        from ...capture.effects.prediction import Effects
        from .pending import PendingJob

        record = handle.folder.record
        returns_variables = record.round_trip or record.pull
        if returns_variables and not self.pending_for(handle) and not self._puller.has_bound(handle):
            self._pending.append(PendingJob(handle, self._shell.user_ns, Effects(), None))
            self._pending[-1].claim()
        return self.pending_for(handle)

    def pending_for(self, handle: JobHandle) -> PendingJob | None:
        return next((each for each in self._pending if each.handle.id == handle.id), None)

    def finish(self, pending: PendingJob) -> None:
        """Applies an ended job's changes now, so that an error is raised here and not in a later cell."""
        self._receive(pending, advice="")
        self._raise_once(pending)

    def pull(self, handle: JobHandle, names: Sequence[str]) -> str:
        """Binds a job's variables now, replacing the kernel's. Returns the message for the user."""
        self._wait(handle, [f"`{name}`" for name in names] or ["its variables"])
        self._unhide()
        pending = self.pending_for(handle)
        if pending and names and not pending.error and handle.snapshot(figures=False).state == "succeeded":
            self._receive(pending)
        self._forget(pending)
        bound, message = self._puller.pull(handle, names, pending.originals if pending else None)
        for other in self._pending:
            other.note_assigned(bound.names)
        if pending:
            pending.refresh_card()
        return message

    def wait_for_needed(self) -> None:
        """Waits for the jobs that the running cell needs, and applies their changes."""
        from ...runtime.changes.unavailable import refuse
        from .guards import unavailable_read
        from .reach import CellReach

        tree, namespace = self._tree, self._shell.user_ns
        assert tree
        for pending in self._awaited():
            pending.import_for(CellReach(tree, self._shell))
        while needed := self._needed(reach := CellReach(tree, self._shell)):
            pending, needs = needed
            if not pending.error:
                with contextlib.suppress(DTrainError):  # `_receive` meets the same error
                    self._wait(pending.handle, needs)
                self._receive(pending)
            if pending.error and pending.needed_for(reach):
                self._raise_once(pending)
        self._puller.guards.check(reach)
        if name := unavailable_read(tree, namespace):
            refuse(namespace[name])
        self._let_run(reach)

    def wait_for_all(self) -> None:
        for pending in [each for each in self._pending if not each.error]:
            self._wait(pending.handle, ["its changes"])
            self.finish(pending)

    # Called by IPython

    def visit(self, tree: Any) -> Any:
        """Inserts a call at the top of a cell that may have to wait. IPython calls this for each cell."""
        if not self._has_submitted or self._tree is not None or not isinstance(tree, ast.Module):
            return tree
        self._tree = ast.Module(list(tree.body), [])
        try:
            call = _WAIT_FOR_NEEDED if self._may_have_to_wait(self._tree) else ""
        except Exception:  # IPython unregisters a transformer that raises; waiting is the safe guess
            call = _WAIT_FOR_ALL
        tree.body[_after_future_imports(tree) : 0] = ast.parse(call).body
        return tree

    def _may_have_to_wait(self, tree: ast.Module) -> bool:
        from .guards import unavailable_read
        from .reach import CellReach

        guards = self._puller.guards
        if unavailable_read(tree, self._shell.user_ns):
            return True
        if not (self._pending or guards):
            return False
        reach = CellReach(tree, self._shell)
        if (
            any(each.has_imports_for(reach) for each in self._awaited())
            or self._needed(reach)
            or guards.applies_to(reach)
        ):
            return True
        self._let_run(reach)
        return False

    def _before_cell(self) -> None:
        self._unhide()
        self._depth += 1
        self._tree = None
        if self._depth == 1:
            self._cell_key, self._from_earlier_runs = None, []
            for pending in list(self._pending):
                if not pending.error and pending.handle.finished:
                    self._receive(pending)

    def _note_cell(self, info: Any) -> None:
        self.cell_text = info.raw_cell
        if self._depth <= 1:
            self._cell_key = info.cell_id or info.raw_cell
            self._from_earlier_runs = [each for each in self._pending if each.cell == self._cell_key]

    def _after_cell(self) -> None:
        self._depth = max(0, self._depth - 1)
        self._unhide()
        if self._has_submitted:
            self._puller.tidy()

    # Deciding whether a cell must wait

    def _awaited(self) -> list[PendingJob]:
        """Returns the jobs that the running cell may wait for. A resubmit skips its own earlier run."""
        from .reads import submits

        own = self._from_earlier_runs if self._tree and submits(self._tree) else []
        return [each for each in self._pending if each not in own]

    def _needed(self, reach: CellReach) -> tuple[PendingJob, list[str]] | None:
        """Returns the latest job that the cell needs, and why. Its values may replace an earlier job's."""
        needs = ((each, each.needed_for(reach)) for each in reversed(self._awaited()))
        return next((pair for pair in needs if pair[1]), None)

    def _let_run(self, reach: CellReach) -> None:
        """Hides the variables that the cell may assign, so that even a repeated `i = 0` is detected."""
        from ...capture.code.names import names_assigned

        assert self._tree
        namespace, assigned = self._shell.user_ns, names_assigned(self._tree) - reach.names
        for pending in self._awaited():
            pending.let_run(reach)
            self._hidden |= {
                name: namespace.pop(name) for name in assigned & pending.names if name in namespace
            }

    def _unhide(self) -> None:
        namespace, hidden, self._hidden = self._shell.user_ns, self._hidden, {}
        for pending in self._pending if hidden else ():
            pending.note_assigned(hidden.keys() & namespace.keys())
        namespace.update({name: value for name, value in hidden.items() if name not in namespace})

    # Waiting for a job and receiving its changes

    def _wait(self, handle: JobHandle, needs: list[str]) -> None:
        if not handle.finished:
            with handle.interruptible():
                message = f"Waiting for {listed(needs)} from job {handle.id}. Interrupt to stop waiting."
                print(message, file=sys.stderr)
                handle.await_end()

    def _receive(self, pending: PendingJob, advice: str = _RUN_AGAIN) -> None:
        if pending.error:
            return
        handle = pending.handle
        self._unhide()
        try:
            handle.await_end()
            handle.raise_unless_succeeded()
            bound = self._puller.receive(pending)
        except Exception as error:  # an uncaught error would be shown before every cell
            kept = _KEPT.format(handle.id) if isinstance(error, JobFailed) and handle.has_results else ""
            kind = JobFailed if isinstance(error, JobFailed) else DTrainError
            unforeseen = f"The results of job {handle.id} can't be bound: {error!r}"
            pending.error = kind(str(error) if isinstance(error, DTrainError) else unforeseen)
            for note in filter(None, [kept, advice]):
                pending.error.add_note(note)
            return
        finally:
            with contextlib.suppress(DTrainError):  # the job has been deleted
                pending.refresh_card()
        for other in self._pending:
            is_later = handle.folder.record.submitted_at > other.handle.folder.record.submitted_at
            other.note_bound(bound.names, by_a_later_job=is_later)
        if problems := {name: why for name, why in bound.problems.items() if name in pending.asked}:
            pending.narrow_to(problems)
            pending.error = DTrainError(f"Job {handle.id} succeeded, but: " + "\n".join(problems.values()))
        else:
            self._forget(pending)

    def _raise_once(self, pending: PendingJob) -> None:
        self._forget(pending)
        if pending.error:
            raise pending.error

    def _forget(self, pending: PendingJob | None) -> None:
        self._pending = [each for each in self._pending if each is not pending]


def _after_future_imports(tree: ast.Module) -> int:
    futures = (
        index for index, node in enumerate(tree.body, 1) if getattr(node, "module", "") == "__future__"
    )
    return max(futures, default=0)
