"""Decides how each kind of program receives a swept name, and refuses a name that would have no effect."""

from __future__ import annotations

import ast
import dataclasses
import inspect
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ...runtime.graph import source
from ...spec.values import suggest_name
from ..code.ast_helpers import literals_in, names_in
from ..code.body import Body
from ..code.flow import Flow
from ..code.names import names_read
from ..collector import Collector
from ..programs import Call, Options
from .checks import check_captured, report_stale, stale_values
from .dependencies import DependencyTracker
from .grid import GLOBAL, KEYWORD, PARAMETER, Grid

if TYPE_CHECKING:
    from ..code.notebooks import PreparedNotebook

_SAME = "so every trial would be the same"


def of_cell(body: Body, flow: Flow, collector: Collector, options: Options) -> Grid:
    read = names_read(body.tree, collector.namespace)
    maybe_read = {*collector.sender.wanted, *collector.guessed}
    for name in collector.swept:
        unseen = (name in maybe_read or collector.looks_up_names) and name not in flow.bound
        if name in read or name in options.capture or unseen:
            check_captured(name, collector, body.tree, flow.assigned, "this cell")
        elif name in flow.assigned:
            collector.findings.problems.append(_overwritten(name, body.tree))
        else:
            _refuse_unread(name, "the cell", read, collector)
    return _grid(options, dict.fromkeys(collector.swept, GLOBAL), collector.namespace, collector)


def keywords_of(call: Call, names: Iterable[str]) -> dict[str, inspect.Parameter]:
    """Returns the swept names that are the function's parameters. The other swept names are globals."""
    try:
        parameters = inspect.signature(call.function).parameters
    except (TypeError, ValueError):
        return {}
    return {name: parameters[name] for name in names if name in parameters}


def of_call(call: Call, collector: Collector, options: Options) -> Grid:
    names, problems = [axis.name for axis in options.sweep], collector.findings.problems
    keywords, where = keywords_of(call, names), f"{getattr(call.function, '__name__', 'the function')}()"
    ways, examples = dict.fromkeys(names, KEYWORD), dict(collector.namespace)
    tree = next((each.node for code, each in collector.sender.functions.items() if _runs(call, code)), None)
    for name in names:
        if name in keywords:
            examples[name] = keywords[name].default
            if not _takes(call, name):
                problems.append(
                    f"--sweep {name}: {where} takes `{name}` by position here. "
                    "Leave it out of the arguments, and let it be a keyword."
                )
            elif tree and not {name, "locals", "vars"} & names_in(source.body_of(tree)):
                problems.append(f"--sweep {name}: {where} never reads `{name}`, {_SAME}. Use it there.")
        elif name in collector.sender.wanted or name in options.capture or collector.looks_up_names:
            ways[name] = GLOBAL
        elif not _takes(call, name):
            _refuse_unread(name, where, {*collector.sender.wanted, *_parameter_names(tree)}, collector)
            continue
        check_captured(name, collector, tree, set(), where, (call.function, *call.args))
    return _grid(options, ways, examples, collector)


def of_file(tree: ast.Module | None, label: str, collector: Collector, options: Options) -> Grid:
    """Binds each name to an option that the script declares, or a global that it reads and never sets."""
    flow, ways = Flow(tree or ast.Module([], [])), {}
    for name in (axis.name for axis in options.sweep):
        spellings = (f"--{name}", f"--{name.replace('_', '-')}")
        ways[name] = next((each for each in spellings if each in collector.words_in_code), spellings[0])
        if any(argument.partition("=")[0] in spellings for argument in options.args):
            collector.findings.problems.append(f"--sweep {name}: it is also given after --. Leave that out.")
        elif tree is None or ways[name] in collector.words_in_code or name in options.capture:
            continue
        elif any(read.name == name for read in flow.reads):
            ways[name] = GLOBAL
        else:
            cause = f"sets `{name}` itself" if name in flow.assigned else f"never reads `{name}`"
            collector.findings.problems.append(
                f"--sweep {name}: {label} {cause} and shows no option --{name}, {_SAME}. "
                f"Give it that option, as with argparse. If it has one already, add --capture {name}."
            )
    return _grid(options, ways, {}, collector)


def of_notebook(prepared: PreparedNotebook, label: str, collector: Collector, options: Options) -> Grid:
    earlier = [node for _, tree in prepared.before for node in tree.body]
    later = ast.Module(prepared.tree.body[len(earlier) + len(prepared.parameters) :], [])
    flow, examples = Flow(later), dict(literals_in(earlier))
    read = {each.name for each in flow.reads}
    # Functions defined above the parameters cell read the parameters when they are called.
    functions = [each for node in earlier for each in ast.walk(node) if isinstance(each, source.FUNCTIONS)]
    maybe_read = {*(word.strip("${}") for word in prepared.words), *names_in(functions)}
    for name in (axis.name for axis in options.sweep):
        tracker = DependencyTracker(name, examples)
        for cell, tree in prepared.before:
            tracker.read(tree.body, cell)
        stale = {each: origin for each, origin in tracker.values.items() if each in read}
        report_stale(name, stale, later, set(), "a cell below the parameters", collector)
        if name in read or name in options.capture or any(origin.certain for origin in stale.values()):
            continue
        if name in flow.assigned:
            collector.findings.problems.append(
                f"--sweep {name}: {label} sets `{name}` before it reads it, {_SAME}. "
                "Set it only in a cell with the tag `parameters`."
            )
        elif name not in maybe_read and not collector.looks_up_names:
            _refuse_unread(name, label, read, collector)
    grid = _grid(options, {axis.name: PARAMETER for axis in options.sweep}, examples, collector)
    return dataclasses.replace(grid, rewritten=prepared.with_parameters)


def _grid(options: Options, ways: dict[str, str], examples: dict[str, Any], collector: Collector) -> Grid:
    grid = Grid.of(options.sweep, ways, examples)
    for name, text in {each for point in grid.points for each in point.items() if isinstance(each[1], str)}:
        collector.files.mention(text, f"--sweep {name}")
    return grid


def _overwritten(name: str, tree: ast.Module) -> str:
    stores = (each for each in ast.walk(tree) if isinstance(each, ast.Name) and each.id == name)
    line = min((each.lineno for each in stores if isinstance(each.ctx, ast.Store)), default=None)
    fix = f"Remove that from line {line}." if line else "Sweep another name."
    return f"--sweep {name}: the cell sets `{name}` before it reads it, {_SAME}. {fix}"


def _refuse_unread(name: str, where: str, read: Iterable[str], collector: Collector) -> None:
    stale = stale_values(name, collector, ())
    report_stale(name, stale, None, set(), "this cell" if where == "the cell" else where, collector)
    if any(origin.certain for origin in stale.values()):  # `report_stale` reported this likelier mistake
        return
    hint = f" Use it there. If it is read in a way that doesn't show, add --capture {name}."
    fix = suggest_name(name, read) or hint
    collector.findings.problems.append(f"--sweep {name}: {where} never reads `{name}`, {_SAME}.{fix}")


def _takes(call: Call, keyword: str) -> bool:
    try:
        inspect.signature(call.function).bind_partial(*call.args, **{keyword: None})
    except (TypeError, ValueError):
        return False
    return True


def _runs(call: Call, code: Any) -> bool:
    return code is getattr(inspect.unwrap(call.function), "__code__", None)


def _parameter_names(function: Any) -> list[str]:
    return [each.arg for each in ast.walk(function.args) if isinstance(each, ast.arg)] if function else []
