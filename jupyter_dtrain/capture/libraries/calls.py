"""Finds the calls that set a training library up, with the arguments that are known before the job runs.

A call counts only if it is sure to run, and an argument only if its value is sure. A rank checks the rest.
"""

from __future__ import annotations

import ast
import inspect
import re
from collections import ChainMap
from collections.abc import Container, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from ...runtime.graph import source
from ...runtime.graph.introspection import full_name, is_users
from ...runtime.libraries.worlds import arguments as rules
from ...runtime.libraries.worlds.shape import JobShape
from ..code.ast_helpers import declared_global, imports_in, local_names, stored_names, unpacked
from ..code.statements import mutations_by, mutations_in
from ..entry_points import EntryPoint
from ..programs import Call

_LIGHTNING = r"(lightning|pytorch_lightning|lightning_fabric)\.(\w+\.)*"
_CONSTRUCTORS = {
    rules.LIGHTNING: re.compile(rf"{_LIGHTNING}(Trainer|Fabric)"),
    rules.ACCELERATE: re.compile(r"accelerate\.(\w+\.)*(Accelerator|PartialState)"),
    rules.TRANSFORMERS: re.compile(r"\w*transformers\.(\w+\.)*\w*TrainingArguments|trl\.(\w+\.)*\w+Config"),
}
_STRATEGY = re.compile(rf"{_LIGHTNING}(\w+Strategy)")
_PACKAGE = re.compile(r"\w*(lightning|accelerate|transformers|trl)\w*")
_PLAIN = (bool, int, float, str, type(None))
_MAX_DEPTH = 6  # calls
_MAX_CALLS = 2000
_UNKNOWN: Any = object()


@dataclass
class LibraryCall:
    place: str
    library: str
    arguments: dict[str, Any]
    methods: set[str] = field(default_factory=set)  # those that the code goes on to call

    def problems(self, shape: JobShape) -> list[str]:
        only_evaluates = self.methods and self.methods <= {"test", "validate", "predict"}
        if only_evaluates and rules.is_for_one_process(self.arguments, shape):
            return []
        return [f"{self.place}: {each}" for each in rules.problems(self.library, self.arguments, shape)]


class _Imported(NamedTuple):
    name: str  # dotted


class _Scope(NamedTuple):
    label: str  # a cell or a file
    names: MutableMapping[str, Any]
    package: str = ""


class _Function(NamedTuple):
    node: ast.FunctionDef
    scope: _Scope


def library_of(dotted: str) -> str | None:
    """Returns the library that the class of this name sets up, if any."""
    return next((library for library, names in _CONSTRUCTORS.items() if names.fullmatch(dotted)), None)


def has_library(packages: Iterable[str]) -> bool:
    return any(map(_PACKAGE.fullmatch, packages))


def library_calls(entry: EntryPoint, swept: Container[str]) -> list[LibraryCall]:
    return _Reader(entry, swept).read() if has_library(entry.collector.modules.packages) else []


def _forget_data(module: _Scope) -> None:
    code = (_Imported, _Function)
    module.names.update({name: _UNKNOWN for name, value in module.names.items() if type(value) not in code})


class _Reader:
    """Follows the code in order, with the values that it can be sure of. It runs none of the user's code."""

    def __init__(self, entry: EntryPoint, swept: Container[str]) -> None:
        self._entry, self._collector, self._swept = entry, entry.collector, swept
        self._globals = {name for tree, _ in self._collector.trees for name in declared_global(tree)}
        self._changed: dict[int, object] = {}  # objects that the code may have changed in place
        self._modules: dict[str, _Scope] = {}
        self._found: list[LibraryCall] = []
        self._depth = self._calls = 0
        kernel = self._collector.namespace if self._collector.live else {}
        self._main: ChainMap[str, Any] = ChainMap({"__name__": "__main__"}, kernel)

    def read(self) -> list[LibraryCall]:
        for label, tree in self._entry.parts:
            self._run(tree.body, _Scope(label, self._main, self._entry.package))
        for call in self._collector.patched.values():
            if isinstance(call, Call):
                self._call(self._known(call.function), list(call.args), {})
        return self._found

    def _run(self, statements: Iterable[ast.stmt], scope: _Scope) -> Any:
        """Reads the statements until one may leave the block. Returns None if none does, or else a result."""
        for statement in statements:
            if isinstance(statement, ast.Return):
                value = self._value(statement.value, scope)
                return _UNKNOWN if value is None else value
            if (result := self._step(statement, scope)) is not None:
                return result
        return None

    def _step(self, statement: ast.stmt, scope: _Scope) -> Any:
        match statement:
            case ast.Import() | ast.ImportFrom():
                for name, dotted, _ in imports_in([statement], scope.package):
                    scope.names[name] = self._import(dotted)
            case ast.FunctionDef(name):
                scope.names[name] = _UNKNOWN if statement.decorator_list else _Function(statement, scope)
            case ast.ClassDef(name):
                scope.names[name] = _UNKNOWN
            case ast.Assign() | ast.AnnAssign() | ast.Expr() if statement.value:
                self._assign(statement, statement.value, scope)
            case ast.If(test, body, orelse) if type(taken := self._value(test, scope)) in _PLAIN:
                return self._run(body if taken else orelse, scope)
            case ast.With(body=body) | ast.For(body=body) | ast.Try(body=body):
                is_loop = isinstance(statement, ast.For)
                self._forget([statement] if is_loop else getattr(statement, "items", []), scope)
                count, result = len(self._found), self._run(body, scope)
                if getattr(statement, "handlers", None):  # the code may be ready for the call to fail
                    del self._found[count:]
                self._forget([statement], scope)
                return None if result is None else _UNKNOWN
            case _:
                self._forget([statement], scope)
                jumps = (ast.Return, ast.Continue, ast.Break)
                leaves = isinstance(statement, ast.Raise) or any(
                    type(it) in jumps for it in ast.walk(statement)
                )
                return _UNKNOWN if leaves else None
        return None

    def _assign(self, statement: Any, node: ast.expr, scope: _Scope) -> None:
        value = self._value(node, scope)
        is_followed = isinstance(node, ast.Call) and type(self._callee(node, scope)) is _Function
        for change in () if is_followed else mutations_by(statement, {}):
            self._note_change(change.holder, scope)
        for target in getattr(statement, "targets", None) or [getattr(statement, "target", None)]:
            parts = [(name, part) for name, part in unpacked(target, node) if name]
            values = [
                self._value(part, scope) if type(part) is ast.Constant else _UNKNOWN for _, part in parts
            ]
            for (name, _), each in zip(parts, [value] if type(target) is ast.Name else values, strict=True):
                scope.names.update(dict.fromkeys(stored_names(ast.walk(name)), each))

    def _forget(self, nodes: Iterable[ast.AST], scope: _Scope) -> None:
        """Makes all that the code may assign or change unknown."""
        for node in nodes:
            for change in mutations_in(node, {}):
                self._note_change(change.holder, scope)
            scope.names.update(dict.fromkeys(stored_names(ast.walk(node)), _UNKNOWN))

    def _note_change(self, name: str | None, scope: _Scope) -> None:
        value = scope.names.get(name or "")
        if type(value) is _Imported:
            modules = (each for key, each in self._modules.items() if f"{key}.".startswith(f"{value.name}."))
            for module in modules:
                _forget_data(module)
        elif type(value) not in (*_PLAIN, _Function, LibraryCall, ModuleType):
            self._changed[id(value)] = value

    def _value(self, node: ast.expr | None, scope: _Scope) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name) if name not in self._swept and name not in self._globals:
                found = self._known(scope.names.get(name, _Imported(name)))
                may_be_set_unseen = self._collector.looks_up_names and name != "__name__"  # as by `exec`
                return _UNKNOWN if may_be_set_unseen and type(found) in _PLAIN else found
            case ast.UnaryOp(ast.USub(), ast.Constant(int(number))):
                return -number
            case ast.List(items) | ast.Tuple(items) if not any(type(it) is ast.Starred for it in items):
                return [self._value(item, scope) for item in items]
            case ast.Dict(keys, values) if all(type(key) is ast.Constant for key in keys):
                pairs = zip(keys, values, strict=True)
                return {self._value(key, scope): self._value(value, scope) for key, value in pairs}
            case ast.Compare(left, [ast.Eq()], [ast.Constant(right)]):
                known = self._value(left, scope)
                return known == right if type(known) in _PLAIN else _UNKNOWN
            case ast.Attribute(owner, name):
                return self._attribute(self._value(owner, scope), name)
            case ast.Subscript(owner, ast.Constant(key)):
                table = self._value(owner, scope)
                return self._known(table.get(key, _UNKNOWN)) if type(table) is dict else _UNKNOWN
            case ast.Call():
                return self._value_of_call(node, scope)
        return _UNKNOWN

    def _known(self, value: Any) -> Any:
        """Returns a value in the form that this class works with."""
        cls = type(value)
        if id(value) in self._changed:
            return _UNKNOWN
        if issubclass(cls, ModuleType):
            return _Imported(value.__name__)
        if issubclass(cls, type) and not is_users(value):
            return _Imported(full_name(value))
        is_own = cls is FunctionType and value.__module__ in ("__main__", *self._collector.own_modules)
        if is_own and (place := source.find(value.__code__)) and type(place.node) is ast.FunctionDef:
            label = self._collector.history.label(value.__code__.co_filename, place.text)
            names = self._main if value.__globals__ is self._collector.namespace else value.__globals__
            closure = dict.fromkeys(value.__code__.co_freevars, _UNKNOWN)
            return _Function(place.node, _Scope(label, ChainMap(closure, names)))
        return value

    def _import(self, dotted: str) -> Any:
        module, _, name = dotted.rpartition(".")
        self._module(dotted)
        return self._attribute(_Imported(module), name) if module else _Imported(dotted)

    def _module(self, name: str) -> _Scope | None:
        """Returns the scope of one of the user's modules, which is read on first use."""
        if name not in self._modules and (file := self._collector.own_modules.get(name)):
            package = name if file.stem == "__init__" else name.rpartition(".")[0]
            scope = self._modules[name] = _Scope(
                self._collector.files.shown(file), {"__name__": name}, package
            )
            self._run(source.parse(file.read_bytes()).body, scope)
            if self._collector.live:  # the kernel may have changed the module's settings
                _forget_data(scope)
        return self._modules.get(name)

    def _attribute(self, owner: Any, name: str) -> Any:
        if type(owner) is LibraryCall:
            owner.methods.add(name)
        elif type(owner) is _Imported:
            module, imported = self._module(owner.name), _Imported(f"{owner.name}.{name}")
            return self._known(module.names.get(name, imported)) if module else imported
        elif owner is not _UNKNOWN:
            found = inspect.getattr_static(owner, name, _UNKNOWN)
            return _UNKNOWN if hasattr(type(found), "__get__") else self._known(found)
        return _UNKNOWN

    def _callee(self, call: ast.Call, scope: _Scope) -> Any:
        has_calls = any(isinstance(part, ast.Call) for part in ast.walk(call.func))
        return _UNKNOWN if has_calls else self._value(call.func, scope)

    def _value_of_call(self, call: ast.Call, scope: _Scope) -> Any:
        callee = self._value(call.func, scope)
        args = [self._value(each, scope) for each in call.args]
        keywords: dict[str, Any] = {}
        is_whole = not any(type(each) is ast.Starred for each in call.args)
        for keyword in call.keywords:
            value = self._value(keyword.value, scope)
            is_whole &= bool(keyword.arg) or type(value) is dict
            keywords |= {keyword.arg: value} if keyword.arg else value if type(value) is dict else {}
        if type(callee) is not _Imported:
            return self._call(callee, args if is_whole else None, keywords)
        if callee.name in ("dict", "builtins.dict") and is_whole and not args:
            return keywords
        if strategy := _STRATEGY.fullmatch(callee.name):
            method = keywords.get("start_method")
            return rules.Strategy(strategy[3], method if type(method) is str else "popen")
        if library := library_of(callee.name):
            label = scope.label.capitalize() if scope.label.startswith("cell") else scope.label
            found = LibraryCall(f"{label}, line {call.lineno}", library, dict(self._sure(keywords)))
            self._found.append(found)
            return found
        return _UNKNOWN

    def _sure(self, keywords: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        for name, value in keywords.items():
            is_list = type(value) is list and id(value) not in self._changed
            if all(type(each) in (*_PLAIN, rules.Strategy) for each in (value if is_list else [value])):
                yield name, value
            elif name == "strategy" and _STRATEGY.fullmatch(full_name(type(value))):
                yield name, rules.Strategy.of(value)

    def _call(self, function: Any, args: list[Any] | None, keywords: dict[str, Any]) -> Any:
        """Reads a function of the user's, and returns its result. `args` is None if some can't be placed."""
        self._calls += 1
        if type(function) is not _Function or self._depth > _MAX_DEPTH or self._calls > _MAX_CALLS:
            return _UNKNOWN
        node, parameters = function.node, function.node.args
        names = [each.arg for each in (*parameters.posonlyargs, *parameters.args)]
        defaults = [
            *zip(reversed(names), reversed(parameters.defaults), strict=False),
            *zip((each.arg for each in parameters.kwonlyargs), parameters.kw_defaults, strict=True),
        ]
        local = dict.fromkeys(local_names(node), _UNKNOWN)
        if args is not None:
            local |= {name: default.value for name, default in defaults if type(default) is ast.Constant}
            local |= dict(zip(names, args, strict=False))
        declared = {*names, *(each.arg for each in parameters.kwonlyargs)}
        local |= {name: value for name, value in keywords.items() if name in declared}
        self._depth += 1
        result = self._run(node.body, function.scope._replace(names=ChainMap(local, function.scope.names)))
        self._depth -= 1
        return _UNKNOWN if result is None else result
