"""How each kind of program takes a swept name. One that would not change the trials is refused."""

from __future__ import annotations

import ast
import dataclasses
import inspect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ..runtime.graph import source
from .baking import Baked, Bakes, root_of
from .collector import Collector
from .findings import suggest
from .flow import Flow
from .grid import GLOBAL, KEYWORD, PARAMETER, Grid
from .names import names_read
from .programs import Call, Options

if TYPE_CHECKING:
    from .body import Body
    from .notebooks import Prepared

_SAME = "so every trial would be the same"
_MOST_NAMED = 5


def of_cell(body: Body, flow: Flow, collector: Collector, options: Options) -> Grid:
    read = names_read(body.tree, collector.namespace)
    maybe_read = {*collector.sender.wanted, *collector.guessed}
    for name in collector.swept:
        if name in read or name in options.capture or (name in maybe_read and name not in flow.bound):
            _check_captured(name, collector, body.tree, flow.assigned, "this cell")
        elif name in flow.assigned:
            collector.findings.problems.append(_overwritten(name, body.tree))
        elif not collector.looks_up_names:
            _refuse_unread(name, "the cell", read, collector)
    return _grid(options, dict.fromkeys(collector.swept, GLOBAL), collector.namespace, collector)


def keywords_of(call: Call, names: Iterable[str]) -> dict[str, inspect.Parameter]:
    """The swept names that are the function's parameters. Any other is a global."""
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
            elif tree and not {name, "locals", "vars"} & _loaded(tree.body):
                problems.append(f"--sweep {name}: {where} never reads `{name}`, {_SAME}. Use it there.")
        elif name in collector.sender.wanted or name in options.capture or collector.looks_up_names:
            ways[name] = GLOBAL
        elif not _takes(call, name):
            _refuse_unread(name, where, {*collector.sender.wanted, *_parameter_names(tree)}, collector)
            continue
        _check_captured(name, collector, tree, set(), where, (call.function, *call.args))
    return _grid(options, ways, examples, collector)


def of_file(tree: ast.Module | None, label: str, collector: Collector, options: Options) -> Grid:
    """A script gets an option that it declares, or else a global that it reads and never sets."""
    flow, ways = Flow(tree or ast.Module([], [])), {}
    for name in (axis.name for axis in options.sweep):
        spellings = (f"--{name}", f"--{name.replace('_', '-')}")
        ways[name] = next((each for each in spellings if each in collector.signs), spellings[0])
        if any(argument.partition("=")[0] in spellings for argument in options.args):
            collector.findings.problems.append(f"--sweep {name}: it is also given after --. Leave that out.")
        elif tree is None or ways[name] in collector.signs or name in options.capture:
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


def of_notebook(prepared: Prepared, label: str, collector: Collector, options: Options) -> Grid:
    earlier = [node for _, tree in prepared.before for node in tree.body]
    later = ast.Module(prepared.tree.body[len(earlier) + len(prepared.parameters) :], [])
    flow, examples = Flow(later), dict(_literals(earlier))
    read = {each.name for each in flow.reads}
    # Functions from before the parameters read them when they are called.
    functions = [each for node in earlier for each in ast.walk(node) if isinstance(each, source.FUNCTIONS)]
    maybe_read = {*(word.strip("${}") for word in prepared.words), *_loaded(functions)}
    for name in (axis.name for axis in options.sweep):
        bakes = Bakes(name)
        for cell, tree in prepared.before:
            bakes.read(tree.body, cell)
        if stale := {each: baked for each, baked in bakes.values.items() if each in read}:
            _report_baked(name, stale, later, set(), "a cell below the parameters", collector)
        elif name in read or name in options.capture:
            continue
        elif name in flow.assigned:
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
    if stale := _captured_bakes(name, collector, ()):  # the likelier mistake, and the one to mend
        _report_baked(name, stale, None, set(), "this cell" if where == "the cell" else where, collector)
        return
    fix = (
        suggest(name, read)
        or f" Use it there. If it is read in a way that doesn't show, add --capture {name}."
    )
    collector.findings.problems.append(f"--sweep {name}: {where} never reads `{name}`, {_SAME}.{fix}")


def _captured_bakes(name: str, collector: Collector, passed: Sequence[Any]) -> dict[str, Baked]:
    bakes, namespace = Bakes(name), collector.namespace
    for text, cell in collector.history.texts.items():
        with suppress(RecursionError):
            bakes.read(source.parse(text).body, f"cell {cell}" if cell else "")
    # Equal small numbers are one object, so they can't be told apart.
    identities = {id(value) for value in passed if not isinstance(value, int | str | None)}
    return {
        each: baked
        for each, baked in bakes.values.items()
        if each in collector.survey.entries or (each in namespace and id(namespace[each]) in identities)
    }


def _check_captured(
    name: str, collector: Collector, code: Any, assigned: set[str], home: str, passed: Sequence[Any] = ()
) -> None:
    stale = _captured_bakes(name, collector, passed)
    if name not in collector.swept:  # a keyword, which takes the place of its own default
        stale = {each: baked for each, baked in stale.items() if collector.namespace.get(each) is not passed[0]}
    unsure = {each for each in stale if each in collector.optional and each in assigned}
    _report_baked(name, stale, code, {*unsure, *collector.sender.written}, home, collector)


def _report_baked(
    name: str, stale: dict[str, Baked], code: Any, maybe_remade: set[str], home: str, collector: Collector
) -> None:
    trees = [code, *(place.node for place in collector.sender.functions.values())] if code else []
    nodes = [node for tree in trees for node in ast.walk(tree)]
    for value, baked in list(stale.items())[:_MOST_NAMED]:
        if baked.is_default and _is_always_given(value, name, nodes):
            continue
        how = f"through `{baked.through}`" if baked.through else "as a default" * baked.is_default
        made = f"`{value}` was made from `{name}` in {baked.place}{how and ', '}{how}"
        lines = f"the lines that make `{baked.through}` and `{value}`" if baked.through else "that line"
        fix = f"Move {'that definition' if baked.is_default else lines} into {home}."
        if value in maybe_remade or _is_updated(value, name, nodes):
            collector.findings.warnings.append(
                f"--sweep {name}: {made}. Unless the job sets that anew, the old value remains."
            )
        else:
            collector.findings.problems.append(
                f"--sweep {name}: {made}, so it would be the same in every trial. {fix}"
            )


def _is_always_given(function: str, name: str, nodes: Sequence[ast.AST]) -> bool:
    """Whether each call passes the swept value, so that the default doesn't count."""
    calls = [
        each for each in nodes if isinstance(each, ast.Call) and getattr(each.func, "id", "") == function
    ]
    return bool(calls) and all(name in _loaded([*call.args, *call.keywords]) for call in calls)


def _is_updated(value: str, name: str, nodes: Sequence[ast.AST]) -> bool:
    """Whether the code puts the swept value into it, as by `group["lr"] = lr`."""
    loops = (each for each in nodes if isinstance(each, ast.For) and root_of(each.iter) == value)
    parts = {value, *(root_of(loop.target) for loop in loops)}
    for node in nodes:
        match node:
            case ast.Assign([ast.Attribute() | ast.Subscript() as target], given):
                if root_of(target) in parts and name in _loaded([given]):
                    return True
            case ast.Call(ast.Attribute(owner, method)) if method.startswith(("set", "update", "assign")):
                if root_of(owner) in parts and name in _loaded([*node.args, *node.keywords]):
                    return True
            case ast.Call(function, _, keywords) if ast.unparse(function).endswith("replace"):
                if value in _loaded([node]) and name in _loaded(keywords):
                    return True
    return False


def _loaded(nodes: Any) -> set[str]:
    trees = nodes if isinstance(nodes, list) else [nodes]
    names = (each for tree in trees for each in ast.walk(tree) if isinstance(each, ast.Name))
    return {each.id for each in names if isinstance(each.ctx, ast.Load)}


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


def _literals(statements: Iterable[ast.stmt]) -> Iterator[tuple[str, Any]]:
    for node in statements:
        match node:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                with suppress(ValueError, TypeError):
                    yield name, ast.literal_eval(value)
