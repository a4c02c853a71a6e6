"""Applies a job's updates to the baseline's objects, all of them or none. `in_place` does the writing."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator, Mapping, Sequence

from ..graph.archive import FileSpan
from .baseline import Baseline, Token, Update
from .in_place import members, native_state
from .in_place.tensors import memory_of, move, overwrite_with


def apply_updates(baseline: Baseline, updates: Sequence[Update], elements: Mapping[Token, FileSpan]) -> None:
    """Sets each object to its baseline plus the job's changes. An error undoes all the changes."""
    # Skip arrays whose mapped file came back: it has all ranks' writes, and `elements` only rank 0's view.
    in_files = baseline.in_files & elements.keys()
    returned = {token for token in in_files if baseline.memories[token].has_changed()}
    memories = [(baseline.memory_of(token), elements[token]) for token in elements if token not in returned]
    for memory, stored in memories:  # check first, since overwriting can't be undone
        if not (memory and memory_of(memory.view)) or memory.content().size != stored.size:
            raise ValueError("an array has another size here than in the job")
        stored.check()
    with interrupts_deferred(), contextlib.ExitStack() as undo:
        # Where the job changed only the elements, the members are reset to the baseline too.
        everything = [*map(Update, elements.keys() - {each.token for each in updates}), *updates]
        for update in everything:
            if update.state is None:
                value = baseline.objects[update.token]
                undo.callback(members.write, value, members.read(value))
        for update in everything:  # all layouts first, since a gradient's must fit its tensor's
            if update.state is None and (memory := baseline.memory_of(update.token)):
                undo.callback(memory.set_layout, memory.new_layout())
                memory.set_layout(update.layout)
        for update in everything:
            _update(baseline, update, undo)
        for memory, stored in memories:
            assert memory
            memory.overwrite(stored)
        for update in updates:
            if update.elements:
                overwrite_with(baseline.objects[update.token], update.elements.join())
        undo.pop_all()
        for update in updates:
            tensor = baseline.objects[update.token]
            if type(update.layout).__name__ == "device" and update.layout.type != tensor.device.type:
                move(tensor, update.layout)


def _update(baseline: Baseline, update: Update, undo: contextlib.ExitStack) -> None:
    value = baseline.objects[update.token]
    if update.state is not None:
        undo.callback(native_state.put, value, native_state.split(value)[1])
        native_state.put(value, update.state)
        return
    before = baseline.members_of(update.token)
    wanted = members.edited(before, update.edits) if update.edits else before
    if wanted.fields.get("grad") is not None and baseline.memory_of(update.token):
        wanted = wanted._replace(fields={**wanted.fields, "grad": wanted.fields["grad"].to(value.device)})
    members.write(value, wanted)


@contextlib.contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Defers a keyboard interrupt until the end of the block."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received = []
    previous = signal.signal(signal.SIGINT, lambda number, frame: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
    if received:
        signal.raise_signal(signal.SIGINT)
