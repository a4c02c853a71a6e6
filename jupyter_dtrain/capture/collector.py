"""Collects all that a program needs: values refer to code, and code to modules, files and more values."""

from __future__ import annotations

import ast
import copy
import os
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from fnmatch import filter as matching
from functools import partial
from itertools import pairwise
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from ..runtime.graph import patches, source
from ..runtime.graph.introspection import full_name, importable
from ..runtime.graph.load_order import ValueSet
from ..runtime.graph.reduction import Early, Invoke, look_up
from .code.ast_helpers import local_names, string_constants
from .code.expressions import variables_in
from .code.history import History
from .code.mentions import WORD, Mentions, mentions_in
from .files.dotenv_files import entries_near
from .files.modules import LocalModule, Modules, loaded_local_modules
from .files.named_modules import modules_named
from .files.selection import Files
from .findings import Findings, Patch
from .kernel.environment import secrets_in_kernel
from .kernel.library_changes import LibraryChanges
from .kernel.library_options import changed_options
from .kernel.module_state import ModuleState
from .programs import Options
from .seen import Seen
from .sender import KernelSender

_IPYTHON_NAMES = {"In", "Out", "_ih", "_oh", "_dh", "exit", "quit", "get_ipython"}
_PICKLE_SUFFIXES = (".pkl", ".pickle", ".pt", ".pth", ".ckpt", ".joblib", ".npy", ".bin", ".sav")
_MAX_PICKLE_READ = 1 << 22
_IMPORT_BY_NAME = {
    *("importlib.import_module", "importlib.util.find_spec", "pydoc.locate", "pkgutil.resolve_name"),
    "runpy.run_module",
}
_RUN_FILES = {
    "importlib.util.spec_from_file_location",
    "importlib.machinery.SourceFileLoader",
    "runpy.run_path",
}


class Collector:
    """Holds the values, code, modules and files found so far, and adds what each of them needs."""

    def __init__(
        self, options: Options, namespace: dict[str, Any], live: bool, search_first: Sequence[Path] = ()
    ) -> None:
        """Starts an empty collection. Unless `live`, the kernel's modules and their state are ignored."""
        self.namespace, self.live = namespace, live
        self.findings, self.history = Findings(), History.of(namespace)
        self.dotenv_entries = entries_near(self.history.texts)
        self.secrets = secrets_in_kernel(options.secrets, self.dotenv_entries, self.history, namespace)
        self.trees: list[tuple[ast.AST, Path]] = []  # all the code that travels, each with its file's folder
        self.modules, self.files = Modules(search_first), Files(options, self.secrets, self.findings, live)
        self.sender = KernelSender(namespace, self.history, self.files.is_excluded)
        self.values = ValueSet(self.sender)
        self.references: set[str] = set()
        self.words_in_code: set[str] = set()  # attribute names and strings
        self.listed: dict[str, str] = {}  # each folder that the code lists, with the place of the call
        self.own_modules: dict[str, Path] = {}  # the local modules that travel, with their files
        self.code_files: set[Path] = set()  # the files that the job runs or imports, not whole packages
        self.scripts: list[Path] = []  # the scripts that the code runs as commands, and their modules
        self.packages_of_commands: set[str] = set()  # what the scripts that run as child processes import
        self.loaded: dict[str, None] = {}  # local modules that the job must import before it starts
        self.optional: dict[str, bool] = {}  # values that may be dropped, and whether to warn if so
        self.patched: dict[str, object] = {}  # the value that each patch carries
        self.looks_up_names = False
        self.guessed: set[str] = set()  # variable names found in strings, which the job may need
        self.swept = [axis.name for axis in options.sweep]  # globals that each trial sets itself
        self.library_changes: LibraryChanges | None = None
        self._words: dict[str, None] = {}  # strings in the notebook's code
        self._seen = Seen()
        self._seen_names = Seen()
        self._states: dict[str, ModuleState] = {}
        if live:
            own = {module.__name__: module for module in loaded_local_modules()}
            changes = LibraryChanges(self.history, namespace, own, self.findings.problems)
            self.library_changes = changes
            self.sender.is_replaced, self.modules.provided = changes.is_replaced, changes.module_entries
            self._refer_to_imported_objects(own.values(), changes.stores)

    def has(self, name: str) -> bool:
        """Returns whether `name` is one of the user's variables that the job gets from the kernel."""
        if name in self.swept:
            return False
        if name not in self.namespace or name in _IPYTHON_NAMES or name[:2] == name[-2:] == "__":
            return False
        return name != "open" or getattr(self.namespace[name], "__wrapped__", None) is not open

    def add_name(self, name: str, why: str, skip: Container[str] = ()) -> None:
        if self.has(name):
            self.add_value(name, self.namespace[name], why, skip)

    def add_value(self, name: str, value: object, why: str, skip: Container[str] = ()) -> None:
        self.values.add(name, value, (why,), lambda read: self.has(read) and read not in skip)

    def add_guess(self, name: str, why: str) -> None:
        """Adds a variable that the code may need. A value that can't travel causes only a warning."""
        self.guessed.add(name)
        if self.has(name) and name not in self.values.entries:
            self.optional[name] = True
            self.add_name(name, why)

    def add_notebook_code(self, tree: ast.AST, place: str) -> None:
        """Adds what notebook code mentions. `place` is for messages, with `{}` for the line."""
        mentions = mentions_in(tree, self._library_names, value_of=self.namespace.get)
        self._add_code(tree, mentions, place)
        self._words.update(dict.fromkeys(mentions.texts))
        self.listed |= {name: place.format(line) for name, line in mentions.listed.items() if name}
        self.looks_up_names |= mentions.looks_up_names
        for name, line in mentions.names_in_texts.items():
            self.add_guess(name, place.format(line))
        for module in mentions.imports:
            if module.startswith("__main__."):
                self.add_guess(module.partition(".")[2], "an import from __main__")

    def add_file_of_code(self, file: Path, package: str = "") -> None:
        name = self.files.shown(file).replace("{", "{{").replace("}", "}}")
        tree = source.parse(file.read_bytes())
        self.code_files.add(file)
        self._add_code(tree, mentions_in(tree, package=package), name + ", line {}", file)

    def add_command(self, words: Sequence[str], why: str) -> set[str]:
        """Follows the script or the module that a command runs, and returns the packages that it imports."""
        packages: set[str] = set()
        for before, word in pairwise(["", *words]):
            is_script = word.endswith(".py") and os.path.isfile(word)
            if not (is_script or before == "-m") or not self._seen.is_new(("command", word)):
                continue
            # The command's process has its own path and modules, but its files join the same bundle.
            other, file = copy.copy(self), Path(os.path.abspath(word))
            other.modules = Modules([file.parent if is_script else self.files.cwd])
            other.own_modules, other._states, other._seen_names = {}, {}, Seen()
            if is_script:
                other.add_file_of_code(file)
            elif all(map(str.isidentifier, word.split("."))) and other.modules.locate(word.split(".")[0]):
                other.add_import(f"{word}.__main__", why)
            other._follow_module_names()
            packages |= other.modules.packages
            self.scripts += [*[file] * is_script, *other.own_modules.values()]
        self.modules.packages |= packages
        return packages

    def add_import(self, dotted: str, why: str) -> None:
        for module in list(self.modules.add(dotted)):
            self._add_local_module(module, why)
        for location in self.modules.locations.get(dotted.partition(".")[0], ()):
            if self._seen.is_new(location):
                self.files.add_code(location, why)

    def follow_all(self) -> None:
        """Adds the dependencies of everything collected so far, until nothing new is found."""
        progress = None
        while progress != (progress := (len(self.values.entries), len(self._seen))):
            for node, name in list(self.sender.code.items()):
                if self._seen.is_new(node):
                    self.add_notebook_code(node, name)
            for module, holder in list(self.sender.modules.items()):
                if self._seen.is_new(("module", module)):
                    self.add_import(module, holder)
            self._follow_values()
            self._follow_pickles()
            self._follow_subclasses()
            if self.library_changes:
                self._follow_library_changes(self.library_changes)
                self._follow_options()
        self.references.update(self._classes_of_values())

    def unshadowed_references(self) -> set[str]:
        """Returns `references`, less those that take the code's own variable for one of the kernel's."""
        found = set(self._classes_of_values())
        for tree, _ in self.trees:
            defined = (
                node.name for node in ast.walk(tree) if isinstance(node, ast.ClassDef | ast.FunctionDef)
            )
            own = {*local_names(tree), *defined} - self.values.entries.keys()
            found |= mentions_in(tree, partial(self._library_names, ignored=own)).references
        return found & self.references

    def _classes_of_values(self) -> Iterable[str]:
        return (full_name(cls) for cls in self.sender.classes if importable(cls.__module__))

    def import_after_early_patches(self) -> None:
        """Moves the imports of `loaded` after the patches that they may depend on."""
        if self.loaded and any(type(entry.value) is Early for entry in self.values.entries.values()):
            self.add_value("<imports>", Early(patches.import_all, list(self.loaded)), "after the patches")
            self.loaded = {}

    def value_of(self, name: str) -> object:
        """Returns the collected value of `name`. For a patch, returns the value that the patch stores."""
        return self.patched.get(name, self.values.entries[name].value)

    def why(self, name: str) -> str:
        entry = self.values.entries.get(name)
        return " ← ".join((name.strip("<>"), *entry.why)) if entry else name

    def _refer_to_imported_objects(self, own: Iterable[ModuleType], stores: Container[str]) -> None:
        """Sends objects that belong to a module as references, so that they aren't copied."""
        for module in own:
            with suppress(OSError):
                self._states[module.__name__] = ModuleState(module, stores)
        for owner, state in self._states.items():
            for value, reference in state.owned:
                if id(value) not in self.sender.stand_ins:
                    self.sender.refer(value, reference, owner, is_users=True)
        for name in self.history.origins:
            origin, value = self.history.origin(name, self.namespace), self.namespace.get(name)
            from_library = origin and importable(origin[0]) and origin[0] not in self._states
            if origin and from_library and _has_identity(value) and id(value) not in self.sender.stand_ins:
                self.sender.refer(value, Invoke(look_up, *origin), origin[0], is_users=False)

    def _library_names(self, name: str, ignored: Container[str] = ()) -> list[str]:
        if name in ignored:
            return []
        value = self.namespace.get(name)
        if issubclass(type(value), ModuleType):
            return [value.__name__]  # type: ignore[union-attr]
        definition: Any = value if issubclass(type(value), type | FunctionType) else type(value)
        bases = definition.__mro__ if isinstance(definition, type) else [definition]
        names = [full_name(base) for base in bases if base.__module__ not in ("__main__", "builtins")]
        origin = self.history.resolve(name, self.namespace)
        return [origin, *names] if origin else names

    def _add_code(self, tree: ast.AST, mentions: Mentions, place: str, file: Path | None = None) -> None:
        folder = file.parent if file else None
        self.trees.append((tree, folder or self.files.cwd))
        for text in string_constants(tree):
            self.files.rebase(text, inside=file)
        self.references |= mentions.references
        self.words_in_code.update(mentions.attributes, mentions.texts)
        for text in mentions.import_folders:
            self.modules.search_also([base / text for base in (folder, self.files.cwd) if base])
        for module in mentions.imports:
            self.add_import(module, place.partition(", line")[0].replace("line {}", "the cell"))
        for command, line in mentions.commands.items():
            words = command.replace('"', " ").replace("'", " ").split()
            self.packages_of_commands |= self.add_command(words, place.format(line))
        for text, line in mentions.paths.items():
            self.files.mention(text, place.format(line))
            if folder:
                self.files.mention(text, place.format(line), folder)

    def _add_local_module(self, module: LocalModule, why: str) -> None:
        self.own_modules[module.name] = module.file
        self.add_file_of_code(module.file, module.package)
        state = self._states.get(module.name)
        if state is None:
            return
        self.loaded[module.name] = None
        if state.was_edited():
            self.findings.warnings.append(
                f"{self.files.shown(module.file)} was edited after the kernel imported it, and the job gets "
                f"the file as it is now. To run the same code here: importlib.reload({module.name})."
            )
        for patch in state.changes:
            self._add_patch(patch)

    def _add_patch(self, patch: Patch) -> None:
        name = f"<{patch.name}>"
        self.patched[name], self.optional[name] = patch.value, patch.certain
        self.add_value(name, patch.call, patch.why)

    def _follow_values(self) -> None:
        for name, entry in self.values.entries.items():
            if type(entry.value) is str:
                self.sender.texts.setdefault(entry.value, name)
        reasons = {holder: self.why(holder) for holder in set(self.sender.texts.values())}
        for text, holder in self.sender.texts.items():
            self.files.mention(self.sender.rebased.get(text, text), reasons[holder])
        texts = [*self._words, *self.sender.texts]
        if self.looks_up_names:
            for name in self._names_in(texts):
                self.add_guess(name, "named in a string")
        if self.live:
            texts += [*self.files.names, *self.files.formulas]
            for name in variables_in(texts, self._packages(), self.words_in_code, self.namespace):
                self.add_guess(name, "named in a string")
        self._follow_module_names()

    def _follow_module_names(self) -> None:
        """Adds the modules that only strings name, in code, values, arguments or configuration files."""
        imports_any = not _IMPORT_BY_NAME.isdisjoint(self.references)
        instantiates = imports_any or "hydra" in self._packages()
        for text, why in list(self.files.names.items()):
            may_be_module = imports_any or not text.isidentifier()
            if may_be_module and self._seen_names.is_new((text, imports_any, instantiates)):
                for module in modules_named(text, self.modules, instantiates):
                    self.add_import(module, f"{text} ← {why}")
        for file in list(self.files.sizes) if _RUN_FILES & self.references else ():
            if file.suffix == ".py" and self._seen_names.is_new(file):
                self.add_file_of_code(file)

    def _packages(self) -> set[str]:
        return {name.partition(".")[0] for name in self.references} | self.modules.packages

    def _names_in(self, texts: Iterable[str]) -> Iterable[str]:
        for text in texts:
            yield from WORD.findall(text)
            if "*" in text and text.replace("*", "").isidentifier():  # as from f"model_{number}"
                yield from sorted(name for name in matching(self.namespace, text) if not name.startswith("_"))

    def _follow_pickles(self) -> None:
        """Adds the notebook's classes that shipped pickle files name, since the code may not mention them."""
        for file in list(self.files.sizes) if self.live else ():
            if file.suffix in _PICKLE_SUFFIXES and self._seen.is_new(file):
                with file.open("rb") as opened:
                    start = opened.read(1024)
                    start += opened.read(_MAX_PICKLE_READ) if b"NUMPY" not in start or b"|O" in start else b""
                for name, value in list(self.namespace.items()) if b"__main__" in start else ():
                    is_ours = issubclass(type(value), type | FunctionType) and value.__module__ == "__main__"
                    if is_ours and name.encode() in start:
                        self.add_guess(name, self.files.shown(file))

    def _follow_subclasses(self) -> None:
        """Adds the classes that the code may find only through `__subclasses__`."""
        for _, base in list(self.sender.tokens.values()) if "__subclasses__" in self.words_in_code else ():
            if isinstance(base, type) and self._seen.is_new(base):
                subclasses: list[type] = type.__subclasses__(base)
                self.add_value(f"<subclasses of {base.__name__}>", subclasses, "__subclasses__")

    def _follow_library_changes(self, changes: LibraryChanges) -> None:
        packages, definitions = self.modules.packages, self.sender.tokens
        for patch in changes.new_patches(packages, self.own_modules, definitions, self.words_in_code):
            self.sender.patches.update([id(patch.value)] * changes.has_taken_its_name(patch.value))
            self._add_patch(patch)
        for package in changes.imports:
            self.add_import(package, "its import changes another library")
            self.loaded.update(dict.fromkeys(self.history.imports_from(package)))

    def _follow_options(self) -> None:
        if self._seen.is_new(("options", len(self.modules.packages))):
            for patch in changed_options(self.modules.packages, self.history.loggers):
                self._add_patch(patch)


def _has_identity(value: object) -> bool:
    """Returns whether a value must be sent by reference, not copied. Classes and functions go by name."""
    is_built_in = type(value).__module__ == "builtins"
    return type(value) in (dict, list, set, object) if is_built_in else not issubclass(type(value), type)
