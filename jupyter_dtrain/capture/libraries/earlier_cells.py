"""Lists the lines of earlier cells that must move into a job's cell, since a library set them up here."""

from __future__ import annotations

import ast
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from types import FunctionType
from typing import Any

from ...runtime.graph import source
from ...runtime.graph.introspection import is_kind, kinds_of
from ...runtime.graph.value_paths import chain_to
from ..code.ast_helpers import called_name, dotted_callee, magics_in, names_in, stored_names
from ..code.history import History
from ..code.statements import mutations_in
from ..kernel.per_process_state import CHOOSES_DEVICE, PREPARED, PerProcessValue
from .calls import library_of

# A module's link to its last trainer is harmless, since the next trainer replaces it.
_LINKS_BACK = {"LightningModule", "LightningDataModule"}
_LINKS = ("._trainer", ".trainer", "._fabric", "._fabric_optimizers")
_DOES_WORK = re.compile("train|fit|test|validate|push_to_hub|backward|step|print")
_MOST_SHOWN = 70  # characters of a line


@dataclass(eq=False)
class _Line:
    """Describes a statement at the top level of a cell."""

    cell: int
    offset: int  # the number of lines above the code in its cell
    node: ast.stmt
    origins: dict[str, _Line]  # the line that last bound each name that this one reads
    binds: set[str]
    changes: set[str]  # the variables whose objects it may change in place

    @property
    def calls(self) -> list[ast.Call]:
        return [node for node in ast.walk(self.node) if isinstance(node, ast.Call)]

    @property
    def does_work(self) -> bool:
        """Tells whether the line trains or tests, which the job must not repeat."""
        return any(_DOES_WORK.fullmatch(called_name(call)) for call in self.calls)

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
    moved, left = _to_move(lines, set(_sources(lines, held, history, namespace)), values, namespace)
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
    lines: list[_Line] = []
    bound: dict[str, _Line] = {}
    for index, (written, cell) in enumerate(history.texts.items(), 1):
        bodies = [body for name, _, body in magics_in(source.parse(written)) if name == "dtrain" and body]
        text = bodies[0] if bodies and in_jobs and index < len(history.texts) else written
        tree, offset = source.parse(text), history.lines_above(text, cell)
        for node in tree.body:
            if not isinstance(node, (*source.SCOPES, ast.Import, ast.ImportFrom)):
                changes = {change.holder for change in mutations_in(node, {}) if change.holder}
                binds = _bound_by(node)
                reads = _with_globals(names_in([node]), namespace)
                origins = {name: bound[name] for name in reads if name in bound}
                lines.append(_Line(cell, offset, node, origins, binds, changes))
                bound |= dict.fromkeys(binds, lines[-1])
    return lines


def _bound_by(statement: ast.stmt) -> set[str]:
    nodes = list(source.nodes_in_scope(statement))
    targets = (each.target for each in nodes if isinstance(each, ast.comprehension))
    return set(stored_names(nodes)).difference(*(stored_names(ast.walk(each)) for each in targets))


def _with_globals(names: set[str], namespace: Mapping[str, Any]) -> set[str]:
    """Returns the names, with the globals that the notebook's functions among them read."""
    pending = list(names)
    for name in pending:
        function = namespace.get(name)
        if type(function) is FunctionType and function.__globals__ is namespace:
            pending += [each for each in source.global_names(function.__code__).read if each not in pending]
    return set(pending)


def _to_move(
    lines: Sequence[_Line], sources: set[_Line], wanted: Iterable[str], namespace: Mapping[str, Any]
) -> tuple[list[_Line], list[_Line]]:
    """Returns the lines that lead from `sources` to the `wanted` names, and the others that rely on them."""
    last = {name: line for line in lines for name in line.binds}
    needed = {(name, last[name]) for name in wanted if name in last}
    moved: set[_Line] = set()
    count = None
    while count != (count := len(moved)):
        dependent = _with_users(sources, lines)
        for line in (line for line in reversed(lines) if line in dependent):
            changed = {(name, line.origins.get(name)) for name in line.changes if not line.does_work}
            if needed & {*changed, *((name, line) for name in line.binds)}:
                moved.add(line)
                needed |= line.origins.items()
                # After `x = prepare(x)`, the kernel no longer has the first `x`, so the job must make it too.
                rebound = line.binds & line.origins.keys()
                sources = sources | {
                    line.origins[name] for name in rebound if not _is_model(namespace.get(name))
                }
    left = _with_users(moved, lines) - moved
    return [line for line in lines if line in moved], [line for line in lines if line in left]


def _with_users(first: set[_Line], lines: Iterable[_Line]) -> set[_Line]:
    """Returns the `first` lines, with those that read what they make, however indirectly."""
    found = set(first)
    for line in lines:
        if not found.isdisjoint(line.origins.values()):
            found.add(line)
    return found


def _sources(
    lines: Sequence[_Line], held: Container[str], history: History, namespace: Mapping[str, Any]
) -> Iterator[_Line]:
    """Yields the lines that set a library up, as their calls or the variables' present values show."""
    last = {name: line for line in lines for name in line.binds}
    yield from (line for name, line in last.items() if name in held or _is_set_up(namespace.get(name)))
    for line in lines:
        if any(library_of(history.resolve(dotted_callee(call), namespace) or "") for call in line.calls):
            yield line


def _is_model(value: object) -> bool:
    """Tells whether the value is a bare model, which `to` and Accelerate in one process return as it is."""
    return is_kind(type(value), {"torch.Module"}) and not _is_set_up(value)
