"""Binds pulled variables between cells, and makes a cell that reads one wait for it.

A hook can't fail a cell, so the wait is a call that an AST transformer puts at the top of the cell.
"""

from __future__ import annotations

import ast
import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..errors import DTrainError, JobFailed

if TYPE_CHECKING:
    from ..jobs.handle import Handle

_UNBOUND, _ASSIGNED = object(), object()
_SETTLE = "get_ipython().magics_manager.registry['DTrainMagics'].pulls.settle(*{names!r})"


@dataclass(eq=False)
class Pending:
    handle: Handle
    names: dict[str, object]  # each with the value that it had at the submit
    cell: str | None = None  # the submitting cell's id, or else its text
    refresh_card: Callable[[], object] = lambda: None
    error: DTrainError | None = None  # for the first cell that reads one of the names that are left


class Pulls:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._pending: list[Pending] = []
        self._depth = 0  # of running cells; %%capture and %run run one inside another
        self._cell_key: str | None = None
        self._from_earlier_runs: list[Pending] = []  # of this cell
        self._checked = False
        self._assigned: list[tuple[Pending, set[str]]] = []
        self.cell_text = ""
        self._hooks = {
            "pre_execute": self._before_cell,
            "pre_run_cell": self._note_cell,
            "post_run_cell": self._note_assignments,
            "post_execute": self._after_cell,
        }

    def install(self) -> None:
        self._depth = 0
        self._shell.ast_transformers.append(self)
        for event, hook in self._hooks.items():
            self._shell.events.register(event, hook)

    def uninstall(self) -> None:
        self._shell.ast_transformers.remove(self)
        for event, hook in self._hooks.items():
            self._shell.events.unregister(event, hook)

    # For the verbs

    def expect(self, handle: Handle, names: Iterable[str], *, from_this_cell: bool = False) -> Pending:
        """Bind these names when the job ends. An earlier job's claim to them lapses."""
        from ..jobs import surroundings

        now = {name: self._value(name) for name in names}
        for earlier in self._pending:
            earlier.names = {name: value for name, value in earlier.names.items() if name not in now}
        can_run_again = from_this_cell and not (surroundings.in_kernel() and surroundings.headless())
        pending = Pending(handle, now, self._cell_key if can_run_again else None)
        self._pending = [each for each in (*self._pending, pending) if each.names]
        return pending

    def adopt(self, handle: Handle) -> Pending:
        """Expect those of a job's names that this kernel has no value for, or was expecting already."""
        own = self.pending_for(handle)
        free = [name for name in handle.folder.record.pull if self._value(name) is _UNBOUND]
        pending = self.expect(handle, [*free, *(name for name in own.names if not self._rebound(own, name))])
        pending.cell = own.cell
        return pending

    def pending_for(self, handle: Handle) -> Pending:
        return next((each for each in self._pending if each.handle.id == handle.id), Pending(handle, {}))

    @contextlib.contextmanager
    def finishing(self, pending: Pending) -> Iterator[None]:
        """Around a wait for the job: its values are bound at once, and an error is raised only here."""
        try:
            yield
        except JobFailed:
            self._forget(pending)
            raise
        self._receive(pending)
        self._raise_once(pending)

    def settle(self, *names: str) -> None:
        """Wait for the jobs that these names are to come from, and bind what they send."""
        from ..jobs.interrupts import interruptible

        for pending in [each for each in self._pending if each.names.keys() & set(names)]:
            handle = pending.handle
            if not pending.error and not handle.finished:
                awaited = ", ".join(f"`{name}`" for name in names if name in pending.names)
                notice = f"Waiting for {awaited} from job {handle.id}. Interrupt to stop waiting."
                with interruptible(handle), contextlib.suppress(DTrainError):  # met again below
                    print(notice, file=sys.stderr)
                    handle.await_end()
            self._receive(pending)
            if pending.names.keys() & set(names):
                self._raise_once(pending)

    # For IPython

    def visit(self, tree: Any) -> Any:
        if not self._pending or self._checked or not isinstance(tree, ast.Module):
            return tree
        self._checked = True
        from .reads import plainly_assigned, read_by, submits

        own = self._from_earlier_runs if submits(tree) else []
        others = [each for each in self._pending if each not in own]
        expected = {name for each in others for name in each.names if not self._rebound(each, name)}
        try:
            needed = expected and expected & read_by(tree, self._shell)
            self._assigned += [(each, plainly_assigned(tree)) for each in others]
        except Exception:  # IPython would unregister us for good; waiting is the safe guess
            needed = expected
        if needed:
            tree.body.insert(
                _after_future_imports(tree), ast.parse(_SETTLE.format(names=sorted(needed))).body[0]
            )
        return tree

    def _before_cell(self) -> None:
        self._depth += 1
        self._checked = False
        if self._depth == 1:
            self._cell_key, self._from_earlier_runs, self._assigned = None, [], []
            for pending in list(self._pending):
                if not pending.error and pending.handle.finished:
                    self._receive(pending)

    def _note_cell(self, info: Any) -> None:
        self.cell_text = info.raw_cell
        if self._depth <= 1:
            self._cell_key = info.cell_id or info.raw_cell
            self._from_earlier_runs = [each for each in self._pending if each.cell == self._cell_key]

    def _note_assignments(self, result: Any) -> None:
        # `best = None`, run again, binds the very same object, so identity alone would miss it.
        for pending, names in self._assigned if result and result.success else ():
            pending.names.update(dict.fromkeys(names & pending.names.keys(), _ASSIGNED))
        self._assigned = []

    def _after_cell(self) -> None:
        self._depth = max(0, self._depth - 1)

    # Binding

    def _receive(self, pending: Pending) -> None:
        if pending.error or not pending.names:
            return
        job_id = pending.handle.id
        try:
            pending.handle.await_end()
            pending.refresh_card()
            results = pending.handle.results(self._shell.user_ns)
        except DTrainError as error:
            lost = ", ".join(f"`{name}`" for name in pending.names)
            pending.error = type(error)(
                f"{error}\n\nSo {lost} did not come back. To go on regardless, run this cell again."
            )
            return
        for name in list(pending.names):
            if self._rebound(pending, name):
                hint = f"dtrain.get_job({job_id!r}).result({name!r})"
                print(
                    f"`{name}` was rebound after the submit, so it was left alone. The job's: {hint}",
                    file=sys.stderr,
                )
            elif name in results.values:
                self._shell.user_ns[name] = results.values[name]
            else:
                continue
            del pending.names[name]
        if pending.names:
            problems = [results.problems.get(name, f"`{name}` did not come back.") for name in pending.names]
            pending.error = DTrainError(f"Job {job_id} succeeded, but: " + "\n".join(problems))
        else:
            self._forget(pending)

    def _raise_once(self, pending: Pending) -> None:
        self._forget(pending)
        if pending.error:
            raise pending.error

    def _forget(self, pending: Pending) -> None:
        self._pending = [each for each in self._pending if each is not pending]

    def _rebound(self, pending: Pending, name: str) -> bool:
        return self._value(name) is not pending.names[name]

    def _value(self, name: str) -> object:
        return self._shell.user_ns.get(name, _UNBOUND)


def _after_future_imports(tree: ast.Module) -> int:
    futures = (
        index for index, node in enumerate(tree.body, 1) if getattr(node, "module", "") == "__future__"
    )
    return max(futures, default=0)
