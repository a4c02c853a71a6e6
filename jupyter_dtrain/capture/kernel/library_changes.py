"""Chooses the changes to libraries that a job needs, and builds a patch that repeats each change."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Collection, Container, Iterator, Mapping, Set
from contextlib import suppress
from fnmatch import fnmatchcase
from types import FunctionType, ModuleType
from typing import Any

from ...runtime.graph import patches, source
from ...runtime.graph.introspection import found_by_name, importable
from ...runtime.graph.reduction import RECEIVER, Early, Invoke, look_up
from ...runtime.graph.walking import SCALARS
from ..code.history import ANY_ATTRIBUTE, History
from ..findings import Patch
from ..seen import Seen
from .library_state import LibrarySlot, LibraryState
from .settings import CARRIED_CALLS, REGISTERS

_SETTER = re.compile(r"(set|use|enable|disable)_\w+")
_PROCESS_STATE = ("sys.", "os.environ")


class LibraryChanges:
    def __init__(
        self,
        history: History,
        namespace: Mapping[str, Any],
        own: Mapping[str, ModuleType],
        problems: list[str],
    ) -> None:
        """Reads the cells and `own`, the user's loaded modules, since both may have changed libraries."""
        self._history, self._namespace, self._own, self._problems = history, namespace, own, problems
        self._notebook = str(namespace.get("__name__", "__main__"))
        self._scripts = [(history, namespace), *((History.of_module(it), vars(it)) for it in own.values())]
        self._own_packages = {name.partition(".")[0] for name in own}
        self._imported = {name for each, _ in self._scripts for name in each.packages} - self._own_packages
        self._keys = [key for each, scope in self._scripts for key in each.registered_keys(scope)]
        unused = {name for name in history.unused_imports() if _is_installed(name, self._own_packages)}
        self._plug_ins = {
            name for name in (sys.modules if unused else ()) if name.partition(".")[0] in unused
        }
        self._patched_keys = {(id(it.in_dict), key) for it in _mocks("in_dict") for key in it.values}
        called = list(_functions_called(history, namespace))
        self._called = {function.__globals__.get("__name__", "") for _, function in called} - own.keys()
        self._state = LibraryState({self._notebook, *own}, self._is_named)
        self._used: set[str] = set()  # the packages that the job uses, which have been searched
        self._waiting: list[LibrarySlot] = []  # slots whose key is a class that does not travel yet
        self._early: set[str | None] = set()  # stores that a later import may depend on
        self._seen = Seen()
        set_globals = dict(_globals_set(called))
        self._setters = set(set_globals.values())
        self.stores = {
            **dict.fromkeys(set_globals, ()),
            **history.module_stores(namespace),
            **dict.fromkeys(_mocked_names(), ()),
        }
        self.module_entries = dict(_module_entries(history))
        self._changed: set[str] = set()
        self.imports: dict[str, None] = {}  # libraries that the job must import for their effect

    def carries(self, call: str) -> bool:
        """Returns whether the patches include the effect of a call such as `gymnasium.register`."""
        library, function = call.partition(".")[0], call.rpartition(".")[2]
        return call in self._setters or (library in self._changed and bool(REGISTERS.fullmatch(function)))

    def is_replaced(self, value: Any) -> bool:
        """Returns whether a patch has replaced this library class or built-in function."""
        module, name = getattr(value, "__module__", None), value.__qualname__
        origin = importable(module)
        if origin is None or (now := vars(origin).get(name, value)) is value:
            return False
        return f"{module}.{name}" in self.stores or self._state.wraps_a_definition(now)

    def has_taken_its_name(self, value: object) -> bool:
        """Returns whether `value` wraps a user's function and has the name of the function it replaced."""
        if type(value) is not FunctionType or value.__module__ in self._own:
            return False
        return found_by_name(value) and self._state.wraps_a_definition(value)

    def new_patches(
        self, packages: Set[str], shipped: Collection[str], travelling: Container[int], words: Container[str]
    ) -> Iterator[Patch]:
        """Yields any new patches for the job's packages, modules, definitions (by id) and words."""
        self._search(packages)
        imported = {*packages, *(name.partition(".")[0] for name in shipped)} - sys.stdlib_module_names
        self._early = self._history.stores_before(imported, self._namespace)
        yield from self._patches_for_stores(self.stores, self._history, "assigned in a cell")
        for (history, scope), name in zip(self._scripts[1:], self._own, strict=True):
            if name not in shipped:  # importing a shipped module repeats its assignments
                yield from self._patches_for_stores(
                    history.module_stores(scope), history, f"assigned in {name}"
                )
            elif self._seen.is_new(("dispatchers", name)):
                self._waiting += self._state.dispatchers_in(self._own[name])
        slots, self._waiting = self._waiting, []
        for slot in slots:
            if all(id(cls) in travelling for cls in self._notebook_classes_in(slot.key)):
                yield from self._patches_for_slot(slot, words)
            else:
                self._waiting.append(slot)
        yield from self._operators(words)
        for name, module in self.module_entries.items():
            if self._seen.is_new(("module", name)):
                call = Early(patches.put_module, RECEIVER, name, module)
                yield Patch(f"sys.modules[{name!r}]", call, module, "put there in a cell")

    def _search(self, packages: Set[str]) -> None:
        """Searches the libraries that the notebook has imported, and that the job uses, even indirectly."""
        pending = sorted({*packages, "builtins"} - self._used)
        for package in pending:
            if package in self._used:
                continue
            self._used.add(package)
            if package not in sys.modules:  # the package is not loaded, so its imports are unknown
                pending += sorted(() if package in sys.stdlib_module_names else self._imported)
                continue
            imports = self._state.imports_of(package)
            pending += sorted(imports & self._imported)
            others = self._called if package in sys.stdlib_module_names else self._called | self._plug_ins
            other_authors = {name for name in others if name.partition(".")[0] not in imports | {package}}
            if (
                other_authors
                or self._own
                or self._keys
                or self._patched_keys
                or self._history.has_definitions
            ):
                self._waiting += self._state.slots_in(package, other_authors)

    def _patches_for_slot(self, slot: LibrarySlot, words: Container[str]) -> Iterator[Patch]:
        package = slot.author.partition(".")[0]
        if slot.author in self._plug_ins:
            self.imports[package] = None
            return
        last, value = slot.path[-1], slot.value
        is_named = isinstance(value, FunctionType | type) and found_by_name(value)
        is_patch = last.kind == "attribute" and isinstance(slot.holder, type | ModuleType)
        if slot.author in self._called and (is_named or not is_patch):
            return  # an import stored the value, not a set-up call such as `tqdm.pandas()`
        if slot.author in self._own and last.kind == "member" and not is_named:
            return  # the module's import adds the member again, so a patch would duplicate it
        if self._seen.is_new((id(slot.holder), last.key if last.kind != "member" else id(value))):
            self._changed |= {slot.module.partition(".")[0], package}
            call = Invoke(patches.put, RECEIVER, slot.shown, slot.module, list(slot.path), value)
            certain = slot.author == "" or slot.key in words or (is_patch and slot.author == self._notebook)
            yield Patch(slot.shown, call, value, "held by the library", certain)

    def _patches_for_stores(
        self, stores: Mapping[str, tuple[Any, ...]], history: History, why: str
    ) -> Iterator[Patch]:
        """Yields patches for lines such as `cudnn.benchmark = True`, with the present values."""
        for dotted, keys in stores.items():
            package = dotted.partition(".")[0]
            is_used = package in self._used and package not in self._own_packages
            if is_used and not dotted.startswith(_PROCESS_STATE) and self._seen.is_new(dotted):
                with suppress(Exception):  # the line may never have run
                    found = list(self._patches_for(dotted, keys, history, why))
                    self._changed |= {package} if found else set()
                    yield from found

    def _patches_for(self, dotted: str, keys: tuple[Any, ...], history: History, why: str) -> Iterator[Patch]:
        if dotted.endswith("[]"):
            module, path = _split(dotted.removesuffix("[]"))
            table = look_up(module, path)
            if ... in keys and type(table) in (dict, list, set):
                holder, _, name = path.rpartition(".")
                call = Invoke(patches.refill, RECEIVER, module, holder, name, contents := table.copy())
                yield Patch(f"{module}.{path}", call, contents, why)
                return
            for key in (key for key in keys if key is not ... and self._seen.is_new((id(table), key))):
                is_stored = isinstance(table, dict) and dict.__contains__(table, key)
                value = dict.__getitem__(table, key) if is_stored else table[key]  # indexing may add the key
                call = Invoke(patches.set_item, RECEIVER, module, path, key, value)
                yield Patch(f"{module}.{path}[{key!r}]", call, value, why)
            return
        parent, _, name = dotted.rpartition(".")
        module, holder = _split(parent)
        owner = look_up(module, holder)
        names = sorted(history.words & vars(owner).keys()) if name == ANY_ATTRIBUTE else [name]
        for name in (name for name in names if self._seen.is_new((id(owner), name))):
            if not hasattr(owner, name) and dotted in history.deleted(self._namespace):
                yield Patch(dotted, Invoke(patches.unbind, RECEIVER, module, holder, name), None, why)
                continue
            value = vars(owner)[name] if isinstance(owner, type) else getattr(owner, name)
            is_own = type(value) is FunctionType and value.__globals__ is getattr(owner, "__dict__", None)
            if is_own and value.__code__.co_name == name:  # the function was never replaced, or was restored
                continue
            kind = Early if dotted in self._early else Invoke
            call = kind(patches.rebind, RECEIVER, module, holder, name, value)
            yield Patch(f"{parent}.{name}", call, value, why)

    def _operators(self, words: Container[str]) -> Iterator[Patch]:
        """Yields patches for torch's custom operators that the code calls as `torch.ops.space.name`."""
        defined = getattr(sys.modules.get("torch._library.custom_ops"), "OPDEFS", {})
        for name, operator in list(defined.items()) if "ops" in words else ():
            is_the_users = self._state.wraps_a_definition(operator._init_fn)
            if is_the_users and operator._name in words and self._seen.is_new(("operator", name)):
                yield Patch(f"operator {name}", Invoke(id, operator), operator, "called through torch.ops")
        declared = getattr(sys.modules.get("torch.library"), "_defs", ()) if "ops" in words else ()
        for name in sorted(set(declared) - set(defined)):
            space, _, operator = name.partition("::")
            is_the_notebooks = not self._history.words.isdisjoint((name, space))
            is_called = space in words and operator in words
            if is_the_notebooks and is_called and self._seen.is_new(("operator", name)):
                self._problems.append(
                    f"The operator {name} was made with torch.library.define, and only torch's dispatcher "
                    "holds its code. Make it with @torch.library.custom_op, or inside this cell."
                )

    def _is_named(self, package: str, table: object, key: object) -> bool:
        if type(key) is not str:
            return False
        if self._patched_keys and (id(table), key) in self._patched_keys:
            return True
        return bool(self._keys) and any(it == package and fnmatchcase(key, each) for it, each in self._keys)

    def _notebook_classes_in(self, key: object) -> list[object]:
        parts = key if type(key) is tuple else (key,)
        return [part for part in parts if isinstance(part, type) and part.__module__ == self._notebook]


def _module_entries(history: History) -> Iterator[tuple[str, object]]:
    """Yields the aliases and stubs that cells put into `sys.modules`, which any import or pickle may need."""
    for name in sorted(history.words & sys.modules.keys() - {"__main__"}) if history.edits_modules else ():
        module = sys.modules[name]
        about = vars(module) if issubclass(type(module), ModuleType) else {}
        if not (about.get("__name__") == name and about.get("__spec__") and importable(name)):
            yield name, module


def _functions_called(history: History, namespace: Mapping[str, Any]) -> Iterator[tuple[str, FunctionType]]:
    for name, statement in history.library_calls(namespace):
        with suppress(Exception):  # the line may never have run
            found: Any = look_up(*_split(name)) if statement.at_top else None
            if type(function := inspect.unwrap(getattr(found, "__func__", found))) is FunctionType:
                yield name, function


def _globals_set(called: list[tuple[str, FunctionType]]) -> Iterator[tuple[str, str]]:
    """Yields the plain globals that a library's setter assigns, each with the call's name."""
    for call, function in called:
        scope, written = function.__globals__, source.global_names(function.__code__).written
        is_setter = _SETTER.fullmatch(function.__name__) and not CARRIED_CALLS.fullmatch(call)
        if is_setter and all(type(scope.get(name)) in SCALARS for name in written):
            yield from ((f"{scope['__name__']}.{name}", call) for name in written)


def _is_installed(package: str, own: Container[str]) -> bool:
    return package in sys.modules and package not in own and package not in sys.stdlib_module_names


def _split(dotted: str) -> tuple[str, str]:
    """Splits a dotted name into its deepest loaded module and the path within that."""
    module, *path = dotted.split(".")
    while path and (inner := sys.modules.get(f"{module}.{path[0]}")) and look_up(module, path[0]) is inner:
        module += f".{path.pop(0)}"
    return module, ".".join(path)


def _mocks(attribute: str) -> list[Any]:
    """Returns the active `unittest.mock` patches that have this attribute."""
    started = getattr(getattr(sys.modules.get("unittest.mock"), "_patch", None), "_active_patches", ())
    return [patch for patch in started if hasattr(patch, attribute)]


def _mocked_names() -> Iterator[str]:
    for first in _mocks("attribute"):
        for patch in (first, *first.additional_patchers):
            target = getattr(patch, "target", None)
            if named := getattr(patch.getter, "args", None):
                yield f"{named[0]}.{patch.attribute}"
            elif isinstance(target, ModuleType):
                yield f"{target.__name__}.{patch.attribute}"
            elif isinstance(target, type) and found_by_name(target):
                yield f"{target.__module__}.{target.__qualname__}.{patch.attribute}"
