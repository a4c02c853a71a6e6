"""Predicts which variables, objects and files a job may change, so that only cells that need them wait."""

from __future__ import annotations

import ast
import gc
import re
import sys
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from typing import Any

from ...runtime.changes.in_place.tensors import memory_of
from ...runtime.graph.introspection import found_by_name, is_kind, kinds_of, module_vars, per_class
from ...runtime.graph.source import SCOPES, bound_name, parse
from ...runtime.graph.walking import CONTAINERS, is_code, walk
from ..code.ast_helpers import called_name
from ..entry_points import EntryPoint
from .aliases import Aliases, CodeScope, Objects, nodes_of, scopes_in
from .changed_settings import tables_set
from .checkpoints import Resuming, predict_resuming
from .written_paths import (
    log_files,
    mapped_files,
    output_folders,
    paths_in_settings,
    paths_read,
    paths_written,
)

_ARRAY_METHODS = {"sort", "fill", "resize", "put", "partition", "setflags", "backward"}
_METHODS = {
    *_ARRAY_METHODS,
    *("append", "appendleft", "extend", "extendleft", "insert", "remove", "pop", "popleft", "popitem"),
    *("clear", "reverse", "rotate", "add", "discard", "update", "setdefault", "subtract", "move_to_end"),
    *("difference_update", "intersection_update", "set_epoch", "set_format", "set_transform"),
    *("add_tokens", "add_special_tokens", "__setitem__", "__setattr__"),
}
_FUNCTIONS = re.compile(
    r"shuffle|copyto|put(mask)?|fill_diagonal|at|heap\w+|insort\w*|(set|del)attr|next"
    r"|i?recv|i?bcast|(all_?)?(reduce|gather|scatter)(_object|_into_tensor)?|broadcast(_object_list)?",
    re.IGNORECASE,
)
# These packages' objects change only by explicit mutation. Other libraries' objects may change on any use.
_DATA_PACKAGES = {
    *("builtins", "collections", "types", "typing", "abc", "enum", "functools", "argparse", "weakref"),
    *("pandas", "polars", "xarray", "scipy", "PIL", "jax", "jaxlib", "datasets", "tokenizers"),
    *("torchvision", "omegaconf", "pydantic", "jupyter_dtrain"),
}
_INPUTS = {
    *("torch.Dataset", "torch.DataLoader", "torch.Sampler", "datasets.Dataset", "sklearn.Bunch"),
    *("transformers.PreTrainedTokenizerBase", "tokenizers.Tokenizer"),
}
_DATA_KINDS = {*_INPUTS, "numpy.ndarray", "torch.Tensor"}
_GENERATORS = {"numpy.Generator", "numpy.RandomState", "torch.Generator", "random.Random"}


@dataclass(frozen=True)
class Effects:
    """Describes what a job may change."""

    names: frozenset[str] = frozenset()  # variables that the job may assign or delete
    imports: Mapping[str, list[str]] = field(default_factory=dict)  # the `names` that only imports bind
    temporaries: frozenset[str] = frozenset()  # the `names` that a loop or `with` binds
    objects: Objects = field(default_factory=dict)  # objects that the job may change in place
    paths: frozenset[str] = frozenset()  # paths that the job may write (`*` is an unknown part), or `HERE`
    inputs: frozenset[str] = frozenset()  # paths that the job reads, assumed safe from unknown writes
    outputs: frozenset[str] = frozenset()  # --data and --mount paths that the job only writes to
    settings: Mapping[str, bool] = field(default_factory=dict)  # the result of `tables_set`
    has_unknown_names: bool = False  # the job may assign variables that its code does not name
    seeds: bool = False  # the job seeds a random generator itself
    resuming: Resuming = field(default_factory=Resuming)  # whether a retry finds a checkpoint


def effects_of(entry: EntryPoint, shipped: Iterable[Any], given: Set[str]) -> Effects:
    """Returns what the job may change. `given` holds its arguments and the values of its variables."""
    collector, sender, files = entry.collector, entry.collector.sender, entry.collector.files
    own, values = collector.own_modules.keys(), list(shipped)
    instances = defaultdict(list)
    for value in (*values, *walk(map(sys.modules.get, own), own).values()):
        for base in type(value).__mro__ if type(value) not in CONTAINERS else ():
            instances[base.__name__].append(value)
    functions = (each for each in instances["function"] if each.__code__ in sender.functions)
    cells = [cell for function in functions for cell in function.__closure__ or ()]
    aliases = Aliases(_scopes(entry), instances, own)
    objects = walk(_targets(aliases, own, cells), own, enters=lambda value: type(value) in CONTAINERS)
    variables = [collector.value_of(name) for name in collector.values.entries]
    stateful = [each for each in walk(variables, enters=_is_not_input).values() if _changes_by_use(each, own)]
    own_values = (each for each in values if type(each) not in CONTAINERS and id(each) not in sender.fixed)
    stateful += [each for each in own_values if _is_generator(type(each))]  # a dataset may hold a generator
    stateful_parts = walk(stateful, enters=lambda value: _is_not_input(value) and not is_code(value))
    objects |= {key: each for key, each in stateful_parts.items() if _is_state(each)}
    # A closure's containers have no global name to follow, so assume that they change.
    objects |= {id(each): each for each in gc.get_referents(*cells) if type(each) in (list, dict, set)}
    # An empty container is probably meant to be filled, perhaps by a library.
    objects |= {id(each): each for each in variables if type(each) in (list, dict, set) and not each}

    cell = entry.body.tree if entry.body else ast.Module([], [])
    paths = {*paths_written(aliases, files.named), *mapped_files(objects.values())}
    paths.update(paths_in_settings(stateful_parts.values()))
    if any("logging.FileHandler" in kinds_of(cls) for cls in sender.classes):
        paths.update(log_files())
    named = ((text, holder) for text, holder in sender.texts.items() if text in files.named)
    in_datasets = (text for text, holder in named if is_input(collector.namespace.get(holder)))
    return Effects(
        names=frozenset({*entry.assigned, *entry.deleted, *sender.written}),
        imports=_only_imported(cell, sender.written),
        temporaries=frozenset(_temporaries(cell)),
        objects=objects,
        paths=frozenset(paths),
        inputs=frozenset({*paths_read(aliases), *in_datasets}),
        outputs=output_folders(aliases, files.external_paths),
        settings=tables_set(node for node, _ in aliases.nodes),
        has_unknown_names=collector.looks_up_names,
        seeds=any(isinstance(node, ast.Call) and "seed" in called_name(node) for node, _ in aliases.nodes),
        resuming=predict_resuming(aliases, collector, instances, given),
    )


def _scopes(entry: EntryPoint) -> list[CodeScope]:
    """Returns the code that may run: the program, the notebook's functions, and the functions they name."""
    collector, namespace = entry.collector, entry.collector.namespace if entry.collector.live else {}
    scopes = [CodeScope(entry.tree, namespace), *scopes_in(entry.tree, namespace)] if entry.tree else []
    for script in (parse(file.read_bytes()) for file in collector.scripts):
        variables = {"__name__": "__main__"}
        scopes += [CodeScope(script, variables), *scopes_in(script, variables)]
    unused: list[CodeScope] = []
    for place in collector.sender.functions.values():
        owner: Any = next((each for each in place.enclosing[-1:] if isinstance(each, ast.ClassDef)), None)
        # A library may call any method of a callback, but only the special ones of a dataset.
        is_dataset = owner and any(getattr(each, "name", "") == "__getitem__" for each in owner.body)
        inner = scopes_in(place.node, namespace, owner.name if owner else "")
        (unused if is_dataset else scopes).extend(inner)
    for name, file in collector.own_modules.items():
        unused += scopes_in(parse(file.read_bytes()), module_vars(name))
    values = map(collector.value_of, collector.values.entries)
    named = {getattr(value, "__name__", "") for value in values if is_code(value)}
    newly_used = scopes
    while newly_used:
        named.update(_word(node) for scope in newly_used for node in nodes_of(scope))
        newly_used = [
            each for each in unused if (name := getattr(each.node, "name", "__")) in named or name[:2] == "__"
        ]
        unused = [each for each in unused if not any(each is other for other in newly_used)]
        scopes = [*scopes, *newly_used]
    return scopes


def _word(node: ast.AST) -> str:
    return str(getattr(node, "attr", None) or getattr(node, "id", None) or getattr(node, "name", ""))


def _targets(aliases: Aliases, own: Container[str], cells: list[Any]) -> Iterator[Any]:
    """Yields the objects that the code changes explicitly, by an assignment or a mutating call."""
    for node, scope in aliases.nodes:
        match node:
            case ast.Subscript(value, ctx=ast.Store() | ast.Del()) | ast.Attribute(
                value, ctx=ast.Store() | ast.Del()
            ):
                yield from aliases.objects(value, scope).values()
            case ast.AugAssign(target):
                yield from aliases.objects(target, scope).values()
            case ast.Global() if scope.namespace.get("__name__") in own:
                yield sys.modules[scope.namespace["__name__"]]
            case ast.Nonlocal():
                yield from cells
            case ast.Call():
                yield from _changed_by(node, aliases, scope)


def _changed_by(call: ast.Call, aliases: Aliases, scope: CodeScope) -> Iterator[Any]:
    name, keywords = called_name(call), {each.arg: each.value for each in call.keywords}
    owners = aliases.objects(getattr(call.func, "value", None), scope)
    receivers = [each for each in owners.values() if not is_code(each)]
    is_in_place = "inplace" in keywords or "copy" in keywords or (name[-1:] == "_" and name[-2:] != "__")
    for receiver in receivers:
        if is_in_place or name in (_ARRAY_METHODS if memory_of(receiver) else _METHODS):
            yield receiver
    if _FUNCTIONS.fullmatch(name) or (is_in_place and not receivers):
        yield from aliases.all_of(call.args[: 2 if name[0].isupper() else 1], scope).values()
    inputs = getattr(module_vars("numpy").get(name), "nin", len(call.args))
    yield from aliases.all_of([keywords.get("out"), *call.args[inputs:]], scope).values()


def is_input(value: object) -> bool:
    """Returns whether a value is a dataset, loader or tokenizer, which a cell may use while a job runs."""
    return type(value) not in CONTAINERS and _is_input_class(type(value))


def _is_not_input(value: object) -> bool:
    return not is_input(value)


def _is_state(value: object) -> bool:
    return _is_not_input(value) and not is_code(value) and type(value) not in (tuple, frozenset)


@per_class
def _is_input_class(cls: type) -> bool:
    return is_kind(cls, _INPUTS)


@per_class
def _is_generator(cls: type) -> bool:
    return is_kind(cls, _GENERATORS)


def _changes_by_use(value: Any, own: Container[str]) -> bool:
    cls = type(value)
    if cls in CONTAINERS:
        return False
    if "torch.Tensor" in kinds_of(cls):
        return bool(value.requires_grad)
    return hasattr(cls, "__next__") or any(module not in own for module in _stateful_modules(cls))


@per_class
def _stateful_modules(cls: type) -> list[str]:
    """Returns the modules of the base classes whose code may change an instance whenever it is used."""
    if is_kind(cls, _DATA_KINDS):
        return []
    foreign = (base for base in cls.__mro__ if str(base.__module__).partition(".")[0] not in _DATA_PACKAGES)
    return [base.__module__ for base in foreign if found_by_name(base)]


def _only_imported(cell: ast.Module, written: Container[str]) -> dict[str, list[str]]:
    """Returns the names that only top-level imports bind, each with those import statements."""
    imports = defaultdict(list)
    for statement in cell.body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            for alias in statement.names:
                module = getattr(statement, "module", "")
                alone = ast.Import([alias]) if module == "" else ast.ImportFrom(module, [alias], 0)
                imports[bound_name(alias)].append(ast.unparse(alone))
    nodes = list(nodes_of(CodeScope(cell, {})))
    stored = {node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)}
    stored |= {getattr(node, "name", "") for node in ast.walk(cell) if isinstance(node, SCOPES)}
    return {name: lines for name, lines in imports.items() if name not in stored and name not in written}


def _temporaries(cell: ast.Module) -> Iterator[str]:
    for node in ast.walk(cell):
        match node:
            case ast.For(target) | ast.withitem(_, ast.expr() as target):
                yield from (each.id for each in ast.walk(target) if isinstance(each, ast.Name))
