"""Walks a cell in order, to learn which globals it may read before it has assigned them."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ...runtime.graph import source
from ...runtime.graph.introspection import module_vars
from .ast_helpers import called_name

_EXITS = ("exit", "quit", "_exit")


class Read(NamedTuple):
    """Describes one read of a global that the cell may not have assigned yet."""

    name: str
    line: int
    bound: frozenset[str]  # the names that the cell has certainly assigned before this read
    certain: bool = False  # the read happens in every run, before the cell can have assigned the name
    exposed: bool = False  # the read is outside any function or `try`


class Flow(ast.NodeVisitor):
    """Holds the globals that a cell reads and assigns, found by visiting its statements in order."""

    def __init__(self, tree: ast.Module) -> None:
        self.reads: list[Read] = []
        self.bound: frozenset[str] = frozenset()  # the names that are certainly assigned so far
        self.assigned: set[str] = set()  # the names that may be assigned so far
        self.deferred: dict[str, list[Read]] = {}  # what each function or class reads when it is used
        self.imports_unknown_names = False
        self._certain = self._exposed = True
        self._may_have_exited = False
        self._local: set[str] | None = None  # the local names, while inside a comprehension or class
        self._block(tree.body)
        for name in self.deferred:
            self._use(name, set())

    def first_reads(self) -> list[Read]:
        """Returns one read per name. Reads may share code, so `bound` omits names unbound at later reads."""
        merged: dict[str, Read] = {}
        for read in self.reads:
            first = merged.setdefault(read.name, read)
            chosen = read if read.certain and not first.certain else first
            bound, exposed = first.bound & read.bound, first.exposed or read.exposed
            merged[read.name] = chosen._replace(bound=bound, exposed=exposed)
        reads = list(merged.values())
        for index in reversed(range(len(reads) - 1)):
            reads[index] = reads[index]._replace(bound=reads[index].bound & reads[index + 1].bound)
        return reads

    def _block(self, nodes: Iterable[ast.AST | None]) -> None:
        for node in filter(None, nodes):
            self.visit(node)

    def _read(self, name: str, line: int) -> None:
        if name in (self._local or ()):
            return
        if name not in self.bound:
            certain = self._certain and not self._may_have_exited and name not in self.assigned
            self.reads.append(Read(name, line, self.bound, certain, self._exposed))
        self._use(name, set())

    def _use(self, name: str, seen: set[str]) -> None:
        seen.add(name)
        for read in self.deferred.get(name, ()):
            if read.name not in self.bound:
                self.reads.append(read._replace(bound=self.bound))
            if read.name not in seen:
                self._use(read.name, seen)

    def _bind(self, name: str | None) -> None:
        if name and self._local is not None:
            self._local.add(name)
        elif name:
            self.bound |= {name}
            self.assigned.add(name)

    @contextmanager
    def _maybe(self, guarded: bool = False) -> Iterator[None]:
        """Wraps the visit of code that may be skipped or may stop partway."""
        before = self.bound, self._certain, self._exposed
        self._certain, self._exposed = False, self._exposed and not guarded
        yield
        self.bound, self._certain, self._exposed = self.bound & before[0], *before[1:]

    def _one_of(self, *branches: list[Any], guarded: bool = False) -> None:
        outcomes = []
        for branch in branches:
            with self._maybe(guarded):
                self._block(branch)
                if not (branch and isinstance(branch[-1], ast.Raise)):
                    outcomes.append(self.bound)
        if outcomes:
            self.bound = frozenset.intersection(*outcomes)

    @contextmanager
    def _scope(self) -> Iterator[None]:
        outer, self._local = self._local, set(self._local or ())
        yield
        self._local = outer

    def _inner_reads(self, node: Any) -> list[Read]:
        """Returns the globals that the code inside a function or class reads, whenever it runs."""
        statement = ast.copy_location(ast.Expr(node), node) if isinstance(node, ast.Lambda) else node
        code = source.compile_quietly(ast.Module([statement], []), "<cell>")
        found = [source.global_names(inner) for inner in source.inner_code(code)]
        self.assigned.update(name for names in found for name in names.written)
        uses = [each for each in ast.walk(node) if isinstance(each, ast.Name)]
        lines = {each.id: each.lineno for each in reversed(uses)}
        read = (name for names in found for name in names.read)
        return [Read(name, lines.get(name, node.lineno), self.bound) for name in read]

    def _define(self, node: Any) -> None:
        self._bind(node.name)
        if self._local is None:
            self.deferred.setdefault(node.name, []).extend(self._inner_reads(node))
            if node.decorator_list:
                self._use(node.name, set())

    def visit_Name(self, node: ast.Name) -> None:
        if isinstance(node.ctx, ast.Store):
            self._bind(node.id)
        else:
            self._read(node.id, node.lineno)

    def visit_Assign(self, node: ast.Assign) -> None:
        self._block([node.value, *node.targets])

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        if isinstance(node.target, ast.Name):
            self._read(node.target.id, node.lineno)
        self._block([node.value, node.target])

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        self._block([node.value, node.target] if node.value else [])
        self._one_of([node.annotation], [], guarded=True)

    def visit_NamedExpr(self, node: ast.NamedExpr) -> None:
        self._block([node.value, node.target])
        self.assigned.add(node.target.id)

    def visit_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            self._bind(source.bound_name(alias))

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        names = list(map(source.bound_name, node.names))
        if names == ["*"]:
            exported = module_vars(node.module or "")
            names = list(exported.get("__all__", (name for name in exported if not name.startswith("_"))))
            self.imports_unknown_names |= not exported
        self.bound = self.bound.union(names)
        self.assigned.update(names)

    def visit_FunctionDef(self, node: Any) -> None:
        self._block([*node.decorator_list, *node.args.defaults, *node.args.kw_defaults])
        annotations = [each.annotation for each in ast.walk(node.args) if isinstance(each, ast.arg)]
        self._one_of([*annotations, node.returns], [], guarded=True)
        self._define(node)

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        self._block(node.decorator_list)
        with self._scope():
            for parameter in getattr(node, "type_params", ()):
                self._bind(parameter.name)
            self._block([*node.bases, *node.keywords])
            self._one_of(node.body, [], guarded=True)
        self._define(node)

    def visit_TypeAlias(self, node: Any) -> None:
        self.visit(node.name)
        self._one_of([node.value], [], guarded=True)

    def visit_Lambda(self, node: ast.Lambda) -> None:
        self._block([*node.args.defaults, *node.args.kw_defaults])
        with self._maybe(guarded=True):
            for read in self._inner_reads(node):
                self._read(read.name, read.line)

    def _visit_comprehension_of(self, node: Any) -> None:
        first, *others = node.generators
        self.visit(first.iter)
        with self._scope(), self._maybe():
            self._block([first.target, *first.ifs])
            for clause in others:
                self._block([clause.iter, clause.target, *clause.ifs])
            self._block([node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt])

    visit_ListComp = visit_SetComp = visit_DictComp = visit_GeneratorExp = _visit_comprehension_of

    def visit_If(self, node: ast.If) -> None:
        self.visit(node.test)
        self._one_of(node.body, node.orelse)

    def visit_IfExp(self, node: ast.IfExp) -> None:
        self.visit(node.test)
        self._one_of([node.body], [node.orelse])

    def visit_BoolOp(self, node: ast.BoolOp) -> None:
        self.visit(node.values[0])
        self._one_of(node.values[1:], [])

    def visit_Compare(self, node: ast.Compare) -> None:
        self._block([node.left, node.comparators[0]])
        self._one_of(node.comparators[1:], [])

    def visit_Dict(self, node: ast.Dict) -> None:
        self._block(part for pair in zip(node.keys, node.values, strict=True) for part in pair)

    def visit_Assert(self, node: ast.Assert) -> None:
        self.visit(node.test)
        self._one_of([node.msg], [])

    def visit_For(self, node: Any) -> None:
        self.visit(node.iter)
        self._one_of([node.target, *node.body], [])
        self._one_of(node.orelse, [])

    visit_AsyncFor = visit_For

    def visit_While(self, node: ast.While) -> None:
        self.visit(node.test)
        self._one_of(node.body, [])
        self._one_of(node.orelse, [])

    def visit_With(self, node: Any) -> None:
        self._block(node.items)
        managers = " ".join(ast.unparse(item.context_expr) for item in node.items)
        if "suppress" in managers or "aises" in managers:
            self._one_of(node.body, [], guarded=True)
        else:
            self._block(node.body)

    visit_AsyncWith = visit_With

    def visit_Try(self, node: Any) -> None:
        before = self.bound
        handlers = [[each.type, ast.Name(each.name, ast.Store()), *each.body] for each in node.handlers]
        self._one_of([*node.body, *node.orelse], *handlers, guarded=bool(handlers))
        after, self.bound = self.bound, before
        self._block(node.finalbody)
        self.bound |= after

    visit_TryStar = visit_Try

    def visit_Match(self, node: ast.Match) -> None:
        self.visit(node.subject)
        self._one_of(*([case.pattern, case.guard, *case.body] for case in node.cases), [])

    def _visit_capture_pattern(self, node: Any) -> None:
        self.generic_visit(node)
        self._bind(node.rest if isinstance(node, ast.MatchMapping) else node.name)

    visit_MatchAs = visit_MatchStar = visit_MatchMapping = _visit_capture_pattern

    def visit_Raise(self, node: ast.Raise) -> None:
        self.generic_visit(node)
        self._may_have_exited = True

    def visit_Call(self, node: ast.Call) -> None:
        self.generic_visit(node)
        self._may_have_exited |= called_name(node) in _EXITS
