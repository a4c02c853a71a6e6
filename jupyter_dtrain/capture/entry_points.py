"""Starts the capture of each kind of program: what it reads, what it may assign, and how a rank runs it."""

from __future__ import annotations
import __future__

import ast
import builtins
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..errors import Refused
from ..runtime.graph import source
from ..runtime.protocol import output_paths
from ..runtime.protocol.manifest import CALL, RETURNED
from ..spec.values import suggest_name
from .code.body import Body, describe_syntax_error
from .code.flow import Flow, Read
from .collector import Collector
from .programs import Call, Cell, Module, Notebook, Options, Program, Script
from .sweeps import binding
from .sweeps.grid import Grid

CELL_FILE = "cells/cell.py"
_SUPPLIED = {"display", "get_ipython", "exit", "quit", "_exit_code", "__builtins__", "__annotations__"}


@dataclass
class EntryPoint:
    """Describes how a rank runs a program, and holds the collector of the program's dependencies."""

    collector: Collector
    description: dict[str, Any]  # tells a rank's loader how to run the program
    name: str  # for sys.argv[0]
    pull: list[str]
    body: Body | None = None
    script: Path | None = None
    texts: list[tuple[str, str, str]] = field(default_factory=list)  # extra `cells/` files: path, text, label
    path: list[Path] = field(default_factory=lambda: [Path.cwd()])  # what Python puts first on sys.path
    parts: list[tuple[str, ast.Module]] = field(default_factory=list)  # the code that runs, by cell or file
    package: str = ""  # of a module that runs
    grid: Grid = field(default_factory=Grid)
    assigned: set[str] = field(default_factory=set)  # the variables that a cell may assign
    deleted: set[str] = field(default_factory=set)

    @property
    def tree(self) -> ast.Module | None:
        """Returns the syntax tree of a cell or a script, and None for any other program."""
        if self.body:
            return self.body.tree
        return source.parse(self.script.read_bytes()) if self.script else None


def follow(program: Program, options: Options, namespace: dict[str, Any]) -> EntryPoint:
    match program:
        case Cell():
            entry = _cell(program, options, namespace)
        case Call():
            entry = _call(program, options, namespace)
        case Script():
            entry = _script(program, options, namespace)
        case Module():
            entry = _module(program, options, namespace)
        case Notebook():
            entry = _notebook(program, options)
    entry.collector.follow_all()  # the arguments and a sweep's values may name more files and modules
    return entry


def _cell(cell: Cell, options: Options, namespace: dict[str, Any]) -> EntryPoint:
    body, collector = Body.of(cell), Collector(options, namespace, live=True)
    flow = Flow(body.tree)
    reads = flow.first_reads()
    for read in reads:
        collector.add_name(read.name, f"line {read.line}", read.bound)
    for name in options.pull:
        if name not in flow.bound:
            collector.add_name(name, "--pull", flow.bound)
    collector.add_notebook_code(body.tree, "line {}")
    _add_named(collector, options)
    collector.follow_all()
    # The kernel's functions may call the cell's, at any time after their def.
    while called := sorted(flow.deferred.keys() & collector.sender.wanted):
        for read in (read for name in called for read in flow.deferred.pop(name)):
            if read.name not in read.bound:
                collector.add_name(read.name, f"line {read.line}", read.bound)
        collector.follow_all()

    surely_read = {read.name for read in reads if read.certain}
    collector.optional.update(dict.fromkeys(flow.assigned - surely_read - set(options.capture), True))
    if not (collector.looks_up_names or flow.imports_unknown_names):
        _report_undefined(reads, flow, body, collector)
        known = {*flow.assigned, *collector.sender.written, *collector.values.entries, *collector.swept}
        _report_unbound(options.pull, known, "the cell", collector)
    flags = collector.history.future_flags & __future__.annotations.compiler_flag
    description = {"kind": "cell", "file": CELL_FILE, "flags": flags, "shows_value": body.shows_value}
    grid = binding.of_cell(body, flow, collector, options) if options.sweep else Grid()
    entry = EntryPoint(collector, description, "cell.py", list(options.pull), body=body, grid=grid)
    entry.parts = [(body.label, body.tree)]
    entry.assigned, entry.deleted = flow.assigned, set(_deleted_in(body.tree))
    return entry


def _deleted_in(tree: ast.AST) -> Iterator[str]:
    for node in source.nodes_in_scope(tree):
        match node:
            case ast.Name(name, ast.Del()) | ast.ExceptHandler(name=str(name)):
                yield name


def _call(call: Call, options: Options, namespace: dict[str, Any]) -> EntryPoint:
    collector = Collector(options, namespace, live=True)
    for keyword in binding.keywords_of(call, collector.swept) if options.sweep else ():
        collector.swept.remove(keyword)
    collector.add_value(CALL, (call.function, tuple(call.args)), "the call")
    collector.patched[CALL] = call  # so that a message can name `call.args[0]`
    for name in options.pull:
        collector.add_name(name, "--pull")
    _add_named(collector, options)
    collector.follow_all()
    if not collector.looks_up_names:
        known = {RETURNED, *collector.sender.written, *collector.swept, *filter(collector.has, options.pull)}
        _report_unbound(options.pull, known, "the function", collector)
    file = namespace.get("__file__") if "__file__" in collector.sender.wanted else None
    description = {"kind": "call", "file": file and os.path.relpath(file)}
    name = getattr(call.function, "__name__", type(call.function).__name__)
    grid = binding.of_call(call, collector, options) if options.sweep else Grid()
    pull = list(dict.fromkeys([RETURNED, *options.pull]))
    return EntryPoint(collector, description, name, pull, grid=grid)


def _script(script: Script, options: Options, namespace: dict[str, Any]) -> EntryPoint:
    path = Path(os.path.abspath(os.path.expanduser(script.path)))
    if not path.is_file():
        near = suggest_name(path.name, (file.name for file in path.parent.glob("*.py")))
        raise Refused(f"There is no script {os.fspath(script.path)} in {Path.cwd()}.{near}")
    collector = Collector(options, namespace, live=False, search_first=[path.parent])
    collector.files.add_code(path, "the script")
    grid = _add_main_file(path, "", collector, options)
    description, pull = {"kind": "script"}, list(options.pull)
    entry = EntryPoint(collector, description, path.name, pull, script=path, path=[path.parent], grid=grid)
    entry.parts = [(collector.files.shown(path), source.parse(path.read_bytes()))]
    return entry


def _module(module: Module, options: Options, namespace: dict[str, Any]) -> EntryPoint:
    collector, name = Collector(options, namespace, live=False, search_first=[Path.cwd()]), module.name
    if not all(map(str.isidentifier, name.split("."))):
        raise Refused(f"-m {name}: that is not the name of a module. To run a file, leave out -m.")
    top = name.partition(".")[0]
    entry = EntryPoint(collector, {"kind": "module", "name": name}, name, list(options.pull))
    for dotted in (name, f"{name}.__main__"):
        collector.add_import(dotted, "-m")
    main = collector.modules.file_of(f"{name}.__main__") or collector.modules.file_of(name)
    if main and main.stem != "__init__":
        entry.package = name if main.stem == "__main__" else name.rpartition(".")[0]
        entry.grid = _add_main_file(main, entry.package, collector, options)
        entry.parts = [(collector.files.shown(main), source.parse(main.read_bytes()))]
    elif top in collector.modules.locations:
        raise Refused(
            f"-m {name}: there is no such module in {top}, nor a package of that name with a __main__.py."
        )
    else:
        collector.references.add(name)
        entry.grid = binding.of_file(None, name, collector, options)
        _add_arguments(collector, options)
        if top != "__main__" and find_spec(top) is None:
            collector.findings.warnings.append(
                f"-m {name}: there is no {top} here. The nodes need it, as by --pip."
            )
    return entry


def _notebook(notebook: Notebook, options: Options) -> EntryPoint:
    from .code.notebooks import prepare

    path = Path(notebook.path)
    collector = Collector(options, {}, live=False, search_first=[Path.cwd()])
    Refused.raise_for(
        f"--sweep {name}: it is also given as a parameter. Leave that out."
        for name in collector.swept
        if name in notebook.parameters
    )
    prepared = prepare(path, {**notebook.parameters, **dict.fromkeys(collector.swept)})
    collector.findings.warnings += prepared.warnings
    collector.add_import("IPython", path.name)
    collector.add_notebook_code(prepared.tree, path.name.replace("{", "{{").replace("}", "}}"))
    for word in prepared.words:
        collector.files.mention(word, path.name)
    collector.add_command(list(prepared.words), path.name)  # also follows a script that %run names
    _add_arguments(collector, options)
    flow = Flow(prepared.tree)
    if not (flow.imports_unknown_names or collector.looks_up_names or "run" in prepared.words):
        _report_unbound(options.pull, flow.assigned, path.name, collector)
    description = {"kind": "notebook", "name": path.name, "files": [file for file, _, _ in prepared.texts]}
    grid = binding.of_notebook(prepared, path.name, collector, options) if options.sweep else Grid()
    entry = EntryPoint(collector, description, path.name, list(options.pull), texts=prepared.texts, grid=grid)
    entry.parts = [(f"{path.name}, {label}", tree) for label, tree in prepared.cells]
    return entry


def _add_main_file(path: Path, package: str, collector: Collector, options: Options) -> Grid:
    label = collector.files.shown(path)
    try:
        text = path.read_bytes()
        tree = source.parse(text)
        source.compile_quietly(tree if tree.body else text, label)  # `parse` hides a syntax error
    except SyntaxError as error:
        raise Refused(describe_syntax_error(error, label, (error.text or "").rstrip("\n"))) from None
    except (OSError, ValueError) as error:
        raise Refused(f"{label} can't be read as Python: {error}") from None
    collector.add_file_of_code(path, package)
    _add_arguments(collector, options)
    flow = Flow(tree)
    if not (flow.imports_unknown_names or {"globals", "exec"} & {read.name for read in flow.reads}):
        _report_unbound(options.pull, flow.assigned, label, collector)
    return binding.of_file(tree, label, collector, options) if options.sweep else Grid()


def _add_named(collector: Collector, options: Options) -> None:
    for name in options.capture:
        if not collector.has(name) and name not in (axis.name for axis in options.sweep):
            near = suggest_name(name, collector.namespace)
            collector.findings.problems.append(f"--capture {name}: the kernel has no such variable.{near}")
        collector.add_name(name, "--capture")
    _add_arguments(collector, options)


def _add_arguments(collector: Collector, options: Options) -> None:
    for path in options.include:
        collector.files.include(path)
    for argument in options.args:
        collector.files.mention(output_paths.as_relative(argument.rpartition("=")[2]), "an argument")
        if secret := collector.secrets.in_text(argument):
            collector.findings.problems.append(
                f"An argument after -- holds the value of the secret {secret}. "
                f'Read os.environ["{secret}"] in the job instead, and add --secret {secret}.'
            )


def _report_undefined(reads: Iterable[Read], flow: Flow, body: Body, collector: Collector) -> None:
    for read in reads:
        name = read.name
        is_supplied = name in _SUPPLIED or name in collector.swept or hasattr(builtins, name)
        if is_supplied or collector.has(name) or name in collector.sender.written:
            continue
        if read.certain or (read.exposed and name not in flow.assigned):
            near = suggest_name(name, [*collector.namespace, *(flow.assigned - {name}), *vars(builtins)])
            line = body.text.split("\n")[read.line - 1].strip()
            fix = near or " Run the cell that defines it first."
            if name in collector.namespace:
                fix = " It is the kernel's own. Put what you need from it in a variable, in an earlier cell."
            message = f"{body.label.capitalize()}, line {read.line}: `{name}` is not defined.{fix}"
            if read.certain:
                collector.findings.problems.append(f"{message}\n    {line}")
            else:
                collector.findings.warnings.append(message)


def _report_unbound(pull: Iterable[str], known: set[str], where: str, collector: Collector) -> None:
    for name in pull:
        if name not in known:
            near = suggest_name(name, known) or " Make it a global variable."
            collector.findings.problems.append(f"--pull {name}: nothing in {where} assigns `{name}`.{near}")
