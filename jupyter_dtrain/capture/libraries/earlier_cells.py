"""Lists the lines of earlier cells that must move into a job's cell, since a library set them up here."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from types import FunctionType
from typing import Any

from ...runtime.graph import source
from ...runtime.graph.introspection import is_kind, kinds_of
from ...runtime.graph.value_paths import chain_to
from ..code.ast_helpers import called_name, dotted_name, magics_in, names_in, stored_names
from ..code.history import History
from ..code.statements import mutations_in
from ..kernel.per_process_state import CHOOSES_DEVICE, PREPARED, PerProcessValue
from .calls import library_of

# A module's link to its last trainer is harmless, since the next trainer replaces it.
_LINKS_BACK = {"LightningModule", "LightningDataModule"}
_LINKS = ("._trainer", ".trainer", "._fabric", "._fabric_optimizers")
_DOES_WORK = re.compile("train|fit|test|validate|push_to_hub|backward|step|print")
_PREPARES = re.compile(r"(prepare|setup)(_\w+)?")
_MOST_SHOWN = 70  # characters of a line


@dataclass(eq=False)
class _Line:
    """Describes a statement at the top level of a cell."""

    cell: int
    offset: int  # the number of lines above the code in its cell
    node: ast.stmt
    reads: set[str]
    binds: set[str]
    changes: set[str]

    def __str__(self) -> str:
        first, last = self.node.lineno + self.offset, (self.node.end_lineno or 0) + self.offset
        place = f"lines {first}-{last}" if last > first else f"line {first}"
        text = ast.unparse(self.node)
        shown = text.partition("\n")[0][:_MOST_SHOWN]
        return f"    {f'cell {self.cell}, ' * bool(self.cell)}{place}: {shown}{'…' * (shown != text)}"


def set_up_in_kernel(
    watched: Iterable[tuple[Any, str]],
    values: Mapping[str, Any],
    history: History,
    namespace: Mapping[str, Any],
) -> Iterator[PerProcessValue]:
    """Yields one finding for all of `values` that hold a library's object, with every line to move."""
    held = _held(watched, values)
    if not held:
        return
    (path, first), *others = held.values()
    name = type(first).__name__
    what = f"{'an' if name[0] in 'AEIOU' else 'a'} {name} that was set up for the kernel's one process"
    if others:
        what += f", as {'were' if others[1:] else 'was'} " + ", ".join(f"`{path}`" for path, _ in others)
    lines = _lines(history, namespace, in_jobs=False)
    is_from_job = not all(any(name in line.binds for line in lines) for name in held)
    if is_from_job:
        lines = _lines(history, namespace, in_jobs=True)
    moved, left = _to_move(lines, held.keys(), values, history, namespace)
    details = ["", *map(str, moved)] if moved else []
    if moved and is_from_job:
        details += ["Copy the lines of an earlier job, rather than move them."]
    elif left:
        details += ["These lines use those objects too. Delete them, or put them after this cell."]
        details += map(str, left)
    origin = (
        "these lines, in this order," if moved[1:] else "this line" if moved else "the line that makes it"
    )
    chose_cpu = any(is_kind(type(it), CHOOSES_DEVICE) and _on_cpu(it) for _, it in held.values())
    yield PerProcessValue(path, what, origin, for_many=True, for_gpus=chose_cpu, details="\n".join(details))


def _held(watched: Iterable[tuple[Any, str]], values: Mapping[str, Any]) -> dict[str, tuple[str, Any]]:
    """Returns, by variable, the path to the outermost object that a library set up, and that object."""
    held = {name: (name, value) for name, value in values.items() if _is_set_up(value)}
    for holder in dict.fromkeys(holder for value, holder in watched if _is_set_up(value)):
        skipped: set[int] = set()
        while holder in values and holder not in held:
            if not (chain := chain_to(values[holder], _is_set_up, skipped)):
                break
            links = (part for (_, owner), (step, part) in pairwise(chain) if _is_link(owner, step))
            if (link := next(links, None)) is not None:
                skipped.add(id(link))
            else:
                held[holder] = holder.strip("<>") + "".join(step for step, _ in chain), chain[-1][1]
    # The objects that chose a device come first, since the others are made from them.
    return dict(sorted(held.items(), key=lambda item: not is_kind(type(item[1][1]), CHOOSES_DEVICE)))


def _is_set_up(value: object) -> bool:
    return is_kind(type(value), CHOOSES_DEVICE) or is_kind(type(value), PREPARED)


def _is_link(owner: object, step: str) -> bool:
    return step in _LINKS and any(kind.partition(".")[2] in _LINKS_BACK for kind in kinds_of(type(owner)))


def _on_cpu(value: Any) -> bool:
    holder = getattr(value, "args", None) or getattr(value, "strategy", value)
    return str(getattr(holder, "device", None) or getattr(holder, "root_device", "cpu")) == "cpu"


def _lines(history: History, namespace: Mapping[str, Any], in_jobs: bool) -> list[_Line]:
    """Returns the statements of the cells in the order that they ran, and of submitted ones if `in_jobs`."""
    lines = []
    for index, (written, cell) in enumerate(history.texts.items(), 1):
        bodies = [body for name, _, body in magics_in(source.parse(written)) if name == "dtrain" and body]
        text = bodies[0] if bodies and in_jobs and index < len(history.texts) else written
        tree, offset = source.parse(text), history.lines_above(text, cell)
        for node in tree.body:
            if not isinstance(node, (*source.SCOPES, ast.Import, ast.ImportFrom)):
                changes = {change.holder for change in mutations_in(node, {}) if change.holder}
                binds = set(stored_names(source.nodes_in_scope(ast.Module([node], []))))
                reads = _with_globals(names_in([node]), namespace)
                lines.append(_Line(cell, offset, node, reads, binds, changes))
    return lines


def _with_globals(names: set[str], namespace: Mapping[str, Any]) -> set[str]:
    """Returns the names, with the globals that the notebook's functions among them read."""
    pending = list(names)
    for name in pending:
        function = namespace.get(name)
        if type(function) is FunctionType and function.__globals__ is namespace:
            pending += [each for each in source.global_names(function.__code__).read if each not in pending]
    return set(pending)


def _to_move(
    lines: Sequence[_Line],
    held: Iterable[str],
    values: Mapping[str, Any],
    history: History,
    namespace: Mapping[str, Any],
) -> tuple[list[_Line], list[_Line]]:
    """Returns the lines that the job needs, and the others that could no longer run without them."""
    last = {name: line for line in lines for name in line.binds}
    made = {last[name] for name in last if name in held or _is_set_up(namespace.get(name))}

    # Forwards: the lines that set a library up, or use what such a line has made.
    origins: dict[_Line, dict[str, _Line]] = {}  # for each line, the line that bound each name it reads
    bound: dict[str, _Line] = {}
    dependent: set[_Line] = set()
    for line in lines:
        origins[line] = {name: bound[name] for name in line.reads if name in bound}
        if (
            line in made
            or not dependent.isdisjoint(origins[line].values())
            or _constructs(line, history, namespace)
        ):
            dependent.add(line)
        bound |= dict.fromkeys(line.binds, line)

    # Backwards: of those, the ones that lead to the job's values, or change one of the objects on the way.
    moved: set[_Line] = set()
    needed = {(name, last[name]) for name in values if name in last}
    remade: set[_Line] = set()
    count = None
    while count != (count := len(moved)):
        for line in reversed(lines):
            makes = any((name, line) in needed for name in line.binds)
            changed = {
                each
                for name, each in origins[line].items()
                if name in line.changes and (name, each) in needed
            }
            is_setting = bool(changed) and not _does_work(line)
            if (makes and line in dependent | remade) or (
                is_setting and (line in dependent or changed & remade)
            ):
                moved.add(line)
                needed |= origins[line].items()
                # After `x = prepare(x)`, the kernel no longer has the first `x`, so the job must make it too.
                replaced = (
                    name for name in line.binds & origins[line].keys() if _is_replaced(name, line, namespace)
                )
                remade |= {origins[line][name] for name in replaced}
    gone = set(moved)
    for line in lines:
        if line in dependent and any(it in gone and it in dependent for it in origins[line].values()):
            gone.add(line)
    return [line for line in lines if line in moved], [line for line in lines if line in gone - moved]


def _constructs(line: _Line, history: History, namespace: Mapping[str, Any]) -> bool:
    names = (dotted_name(node.func) or "" for node in ast.walk(line.node) if isinstance(node, ast.Call))
    return any(library_of(history.resolve(name, namespace) or "") for name in names)


def _does_work(line: _Line) -> bool:
    calls = (node for node in ast.walk(line.node) if isinstance(node, ast.Call))
    return any(_DOES_WORK.fullmatch(called_name(call)) for call in calls)


def _is_replaced(name: str, line: _Line, namespace: Mapping[str, Any]) -> bool:
    """Tells whether the line gave the name another object. Accelerate gives one process its model back."""
    calls = (node for node in ast.walk(line.node) if isinstance(node, ast.Call))
    is_module = is_kind(type(namespace.get(name)), {"torch.Module"}) and not _is_set_up(namespace.get(name))
    return not (is_module and any(_PREPARES.fullmatch(called_name(call)) for call in calls))
