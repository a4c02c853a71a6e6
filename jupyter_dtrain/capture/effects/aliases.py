"""Works out which of the kernel's objects each expression in a job's code may stand for.

The analysis ignores statement order and treats a container as its items too, so it may find extra objects.
"""

from __future__ import annotations

import ast
import inspect
import sys
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from ...runtime.changes.in_place.tensors import memory_of
from ...runtime.graph.introspection import kinds_of, module_vars
from ...runtime.graph.source import FUNCTIONS, bound_name
from ...runtime.graph.walking import is_constant
from ..code.ast_helpers import arguments_of, called_name, imports_in, local_names
from ..code.paths import text_of
from ..code.statements import assignments_by

Objects = dict[int, Any]  # by id

# Calls whose value is, holds or shares memory with their receiver or arguments.
_PASS_THROUGH = {
    *("view", "view_as", "reshape", "ravel", "flatten", "squeeze", "unsqueeze", "transpose", "permute"),
    *("narrow", "chunk", "split", "unbind", "numpy", "detach", "contiguous", "to", "cpu", "cuda", "float"),
    *("double", "asarray", "as_tensor", "from_numpy", "to_numpy", "get", "pop", "setdefault", "items"),
    *("values", "zip", "enumerate", "iter", "next", "reversed", "sorted", "list", "tuple", "dict"),
    *("getattr", "vars", "tqdm", "min", "max", "chain", "islice", "SimpleNamespace", "deque", "partial"),
}
_MAX_ROUNDS = 8
_MAX_ITEMS = 1000  # a larger container is not searched for an attribute
_MAX_TEXTS = 16  # the most strings that are tracked for one variable


class CodeScope(NamedTuple):
    """Describes a cell, a script, or a function together with the functions inside it."""

    node: Any
    namespace: Mapping[str, Any]
    local: frozenset[str] = frozenset()
    owner: str = ""  # the class, for a method

    def key(self, name: str) -> object:
        return id(self.node if name in self.local else self.namespace), name


def scopes_in(node: Any, namespace: Mapping[str, Any], owner: str = "") -> Iterator[CodeScope]:
    """Yields a scope for `node` if it is a function, or else for each outermost function inside it."""
    if isinstance(node, FUNCTIONS):
        yield CodeScope(node, namespace, local_names(node), owner)
        return
    for child in ast.iter_child_nodes(node):
        yield from scopes_in(child, namespace, node.name if isinstance(node, ast.ClassDef) else "")


def nodes_of(scope: CodeScope) -> Iterator[ast.AST]:
    pending = [scope.node]
    while pending:
        yield (node := pending.pop())
        inner = ast.iter_child_nodes(node)
        is_function = isinstance(scope.node, FUNCTIONS)
        pending += inner if is_function else (each for each in inner if not isinstance(each, FUNCTIONS))


class Aliases:
    """Follows assignments and calls, to tell which objects an expression may evaluate to."""

    def __init__(
        self, scopes: Iterable[CodeScope], instances: Mapping[str, list[Any]], own_modules: Container[str]
    ) -> None:
        """Analyses `scopes`. `instances` lists the objects that travel, by each of their class names."""
        self.nodes = [(node, scope) for scope in scopes for node in nodes_of(scope)]
        self._own_modules = own_modules
        self._bound: defaultdict[object, Objects] = defaultdict(dict)
        self._functions: defaultdict[str, list[tuple[Any, CodeScope]]] = defaultdict(list)
        for node, scope in self.nodes:
            if isinstance(node, FUNCTIONS):
                self._define(node, scope, instances)
        for _ in range(_MAX_ROUNDS):
            known = sum(map(len, self._bound.values()))
            for node, scope in self.nodes:
                self._follow(node, scope)
            if known == sum(map(len, self._bound.values())):
                break

    def objects(self, node: ast.AST | None, scope: CodeScope) -> Objects:
        match node:
            case ast.Name(name):
                is_global = name not in scope.local and name in scope.namespace
                return self._bound[scope.key(name)] | _by_id([scope.namespace[name]] if is_global else [])
            case ast.Attribute(value, name):
                owners = self.objects(value, scope).values()
                held = (part for each in owners for part in self._attribute(each, name))
                return self._bound[name] | _by_id(held)
            case ast.Subscript(value, ast.Constant(key)):
                owners = self.objects(value, scope).values()
                return _by_id(each.get(key, each) if type(each) is dict else each for each in owners)
            case ast.Subscript(value) | ast.Starred(value) | ast.NamedExpr(_, value) | ast.Await(value):
                return self.objects(value, scope)
            case ast.ListComp(value) | ast.SetComp(value) | ast.GeneratorExp(value) | ast.DictComp(_, value):
                return self.objects(value, scope)
            case (
                ast.List(parts)
                | ast.Tuple(parts)
                | ast.Set(parts)
                | ast.Dict(_, parts)
                | ast.BoolOp(_, parts)
            ):
                return self.all_of(parts, scope)
            case ast.IfExp(_, one, other):
                return self.all_of([one, other], scope)
            case ast.Call():
                return self._returned(node, scope) | self._built_texts(node, scope)
            case ast.Constant() | ast.JoinedStr() | ast.BinOp():
                return self._built_texts(node, scope)
        return {}

    def all_of(self, nodes: Iterable[ast.AST | None], scope: CodeScope) -> Objects:
        return {key: value for node in nodes for key, value in self.objects(node, scope).items()}

    def texts(self, node: ast.AST | None, scope: CodeScope) -> list[str]:
        """Returns the strings and paths that an expression may be, with `*` for each unknown part."""
        return [str(each) for each in self.objects(node, scope).values() if _is_text(each)][:_MAX_TEXTS]

    def defines(self, function: str) -> bool:
        return function in self._functions

    def _define(self, node: Any, scope: CodeScope, instances: Mapping[str, list[Any]]) -> None:
        name, arguments = getattr(node, "name", "<lambda>"), node.args
        self._functions[name].append((node, scope))
        if scope.owner and node is scope.node and arguments.args:
            if name == "__init__":
                self._functions[scope.owner].append((node, scope))
            else:
                self._bind(scope.key(arguments.args[0].arg), _by_id(instances.get(scope.owner, ())))

    def _follow(self, node: ast.AST, scope: CodeScope) -> None:
        for target, assigned, _ in assignments_by(node):
            if isinstance(target, ast.Name):
                self._bind(scope.key(target.id), self.objects(assigned, scope))
            elif isinstance(target, ast.Attribute):  # keyed by the attribute's name, whichever object has it
                self._bind(target.attr, self.objects(assigned, scope))
        match node:
            case ast.Return(value) | ast.Yield(value) | ast.Lambda(_, value):
                self._bind(scope.node, self.objects(value, scope))
            case ast.arguments(args=parameters, defaults=defaults):
                for parameter, default in zip(reversed(parameters), reversed(defaults), strict=False):
                    self._bind(scope.key(parameter.arg), self.objects(default, scope))
            case ast.ImportFrom(str(module), names) if module in self._own_modules:
                offered = module_vars(module)
                for alias in names:
                    self._bind(scope.key(bound_name(alias)), _by_id([offered.get(alias.name)]))
            case ast.Import():
                for name, module, _ in imports_in([node]):
                    self._bind(scope.key(name), _by_id([sys.modules.get(module)]))
            case ast.Call():
                for function, inner in self._callees(node, scope):
                    self._pass_arguments(node, scope, function, inner)

    def _bind(self, key: object, objects: Objects) -> None:
        known = self._bound[key]
        has_enough = sum(map(_is_text, known.values())) >= _MAX_TEXTS
        known.update({key: each for key, each in objects.items() if not (has_enough and _is_text(each))})

    def _callees(self, call: ast.Call, scope: CodeScope) -> list[tuple[Any, CodeScope]]:
        names = {called_name(call)}
        for callee in self.objects(call.func, scope).values() if isinstance(call.func, ast.Name) else ():
            is_function = type(callee) in (FunctionType, MethodType)
            names.update([callee.__name__] if is_function else ["__call__", "<lambda>"] * callable(callee))
        return [each for name in names for each in self._functions.get(name, ())]

    def _pass_arguments(self, call: ast.Call, scope: CodeScope, function: Any, inner: CodeScope) -> None:
        names = [each.arg for each in (*function.args.posonlyargs, *function.args.args)]
        names = names[1:] if inner.owner and names[:1] in (["self"], ["cls"]) else names
        rest = [each.arg for each in (function.args.vararg, function.args.kwarg) if each]
        for index, argument in enumerate(call.args):
            is_starred = isinstance(argument, ast.Starred)
            for name in names[index:] + rest if is_starred else names[index : index + 1] or rest:
                self._bind(inner.key(name), self.objects(argument, scope))
        for keyword in call.keywords:
            for name in [keyword.arg] if keyword.arg in inner.local else rest:
                self._bind(inner.key(name or ""), self.objects(keyword.value, scope))

    def _returned(self, call: ast.Call, scope: CodeScope) -> Objects:
        found: Objects = {}
        for _, inner in self._callees(call, scope):
            found |= self._bound[inner.node]
        if called_name(call) in _PASS_THROUGH:
            parts = [getattr(call.func, "value", None), *arguments_of(call)]
            passed = self.all_of(parts, scope)
            found |= {key: each for key, each in passed.items() if type(each) is not ModuleType}
        return found

    def _built_texts(self, node: ast.AST, scope: CodeScope) -> Objects:
        choices: dict[ast.AST, list[str]] = {}

        def choose(part: ast.AST, turn: int) -> str | None:
            if part not in choices:
                choices[part] = self.texts(part, scope)
            return choices[part][turn % len(choices[part])] if choices[part] else None

        texts = [text_of(node, guess=lambda part: choose(part, 0))]
        for turn in range(1, max(map(len, choices.values()), default=0)):
            texts.append(text_of(node, guess=lambda part, turn=turn: choose(part, turn)))  # type: ignore[misc]
        return _by_id(sys.intern(text) for text in texts if text)

    def _attribute(self, owner: Any, name: str) -> Iterator[Any]:
        cls = type(owner)
        if issubclass(cls, ModuleType):
            yield vars(owner).get(name) if owner.__name__ in self._own_modules else None
        elif cls in (list, tuple, dict):
            items = list(owner.values() if cls is dict else owner) if len(owner) <= _MAX_ITEMS else None
            flat = (each for each in items or () if type(each) not in (list, tuple, dict))
            held = (part for each in flat for part in self._attribute(each, name))
            yield from [owner] if items is None else held
        elif memory_of(owner) or "pandas.NDFrame" in kinds_of(cls):  # `data`, `T` or `loc` shares its memory
            yield owner
        elif not is_constant(owner):
            with suppress(AttributeError):
                found = inspect.getattr_static(owner, name)
                yield from getattr(owner, "__dict__", {}).values() if isinstance(found, property) else [found]


def _is_text(value: object) -> bool:
    return type(value) is str or issubclass(type(value), PurePath)


def _by_id(values: Iterable[Any]) -> Objects:
    return {id(value): value for value in values if _is_text(value) or not is_constant(value)}
