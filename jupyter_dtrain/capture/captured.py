"""Defines `capture`, which collects and checks all that a program needs, ready to be written as a bundle."""

from __future__ import annotations

import ast
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from ..errors import Refused
from ..runtime.changes.shipped import Shipped
from ..runtime.graph.archive import ArchiveLayout
from ..runtime.graph.introspection import module_vars
from ..runtime.libraries.worlds.shape import JobShape
from ..runtime.protocol import output_paths
from ..runtime.protocol.manifest import VALUES
from . import validation
from .code.ast_helpers import imports_in
from .collector import Collector
from .effects.prediction import Effects, effects_of
from .entry_points import CELL_FILE, EntryPoint, follow
from .env_vars.selection import VariableSelection
from .env_vars.trackers import open_runs
from .files.selection import looks_like_credentials
from .findings import PassedVariable
from .kernel import per_process_state
from .kernel.settings import GENERATORS, KernelSettings, Setting
from .libraries.calls import LibraryCall, has_library, library_calls
from .libraries.earlier_cells import set_up_in_kernel
from .programs import Options, Program
from .rank_signs import ignores_ranks, rank_signs, starts_alike
from .receipt import Receipt
from .sweeps.grid import Grid
from .tokens import list_originals

_NEVER_RETURNED = ("/dev/", "/proc/", "/sys/", "/gcs/", "~/.")  # devices, Vertex buckets, caches


@dataclass(frozen=True)
class Captured:
    """Holds a job's contents. Large values are not copied, so write the bundle before another cell runs."""

    packages: frozenset[str]  # top-level import names, apart from the user's own modules
    references: frozenset[str]  # dotted library names that the code and values use, with their prefixes
    warnings: tuple[str, ...]
    receipt: Receipt
    passed: tuple[PassedVariable, ...]  # environment variables that are never stored

    manifest: Mapping[str, Any]
    cells: Mapping[str, str]  # text by path in the bundle
    values: ArchiveLayout | None
    definitions: tuple[Any, ...]  # by token
    originals: Mapping[int, Any]  # every object in the values, by token
    shipped: Shipped | None
    variables: Mapping[str, Any]  # the kernel's variables that travel
    effects: Effects
    seeded: tuple[str, ...]  # the libraries whose global generators the notebook or the cell seeds
    entropy: tuple[Setting, ...]  # the state of the generators that were never seeded
    set_orders: list[list[int]] | None
    files: Mapping[str, Path]  # by path under `files/`
    folders: tuple[str, ...]

    per_process_values: tuple[per_process_state.PerProcessValue, ...]
    library_calls: tuple[LibraryCall, ...]
    words_in_code: frozenset[str]  # attribute names and strings
    rank_sign: str  # what shows that the code knows about ranks, as in "reads RANK", or ""
    grid: Grid

    def paths_written_outside(self, data: Iterable[str]) -> tuple[str, ...]:
        """Returns the paths outside the job's folder, and outside its `data`, that the code may write."""
        outside = (path for path in self.effects.paths if path.startswith(("/", "~/")))
        excluded = (*data, *self.manifest["literals"], *_NEVER_RETURNED)
        kept = (path for path in outside if not path.startswith(excluded))
        return tuple(sorted(path for path in kept if not looks_like_credentials(path)))

    def check(
        self,
        world_size: int,
        framework: str | None,
        gpus: bool,
        distributed: bool = False,
        shape: JobShape | None = None,
    ) -> tuple[str, ...]:
        """Refuses values that are wrong for this kind of job, and returns warnings for doubtful values.

        `shape` is given if training libraries are to join the job's ranks.
        """
        findings = per_process_state.evaluate(
            self.per_process_values, world_size, framework, gpus, distributed
        )
        if shape and world_size > 1:
            findings.problems += [each for call in self.library_calls for each in call.problems(shape)]
        Refused.raise_for(findings.problems)
        if framework == "torch" and world_size > 1 and not distributed:
            findings.warnings += per_process_state.distribution_warnings(
                self.references | self.words_in_code, world_size, self.rank_sign
            )
        return tuple(findings.warnings)


def capture(program: Program, options: Options, namespace: dict[str, Any]) -> Captured:
    """Captures a program without changing the kernel. Raises `Refused` with every problem found."""
    entry = follow(program, options, namespace)
    collector, code = entry.collector, _code(entry)
    collector.import_after_early_patches()
    findings, history, files = collector.findings, collector.history, collector.files
    validation.check_code(code.values(), collector)
    names = validation.check_values(collector)
    if not options.include:
        validation.warn_of_listings(collector)
    process, random = _process_state(entry, options, names)
    validation.check_files(collector)

    values = ArchiveLayout({VALUES: collector.values.dump(names)}) if names else None
    receipt = Receipt.of(collector, values.sizes if values else {}, process)
    if receipt.size > options.max_size:
        findings.problems.append(receipt.size_refusal(options.max_size))
    Refused.raise_for(findings.problems)

    originals, shipped = list_originals(collector, names, values) if values else ({}, None)
    given = {*process["argv"][1:], *process["env"].values()}
    effects, path = effects_of(entry, originals.values(), given), _import_path(entry)
    root = os.path.commonpath([files.cwd, *path, *files.folders, *{file.parent for file in files.sizes}])
    in_bundle = partial(os.path.relpath, start=root)
    references = frozenset(prefix for name in collector.references for prefix in _prefixes(name))
    needed = {name: collector.value_of(name) for name in names if name not in collector.optional}
    watched, words = collector.sender.watched.values(), collector.words_in_code
    signs = list(rank_signs(collector))
    return Captured(
        packages=frozenset({*collector.modules.packages, *_named_by_strings(references, words)}),
        references=references,
        warnings=tuple(dict.fromkeys(findings.warnings)),
        receipt=receipt,
        passed=tuple(findings.passed),
        manifest={
            "program": entry.description | ({"file": in_bundle(entry.script)} if entry.script else {}),
            "pull": entry.pull,
            "max_size": options.max_size,
            "may_delete": sorted(name for name in entry.deleted if collector.has(name) and name not in names),
            "may_set": sorted(effects.settings) if collector.live else [],
            "own_modules": sorted(collector.own_modules) if collector.live else [],
            "literals": files.literals,
            "with_literals": sorted(map(in_bundle, files.with_literals & files.sizes.keys())),
            "names_output": output_paths.is_named([*files.named, *collector.sender.rebased.values()]),
            "outputs_in_env": output_paths.given_in(process["env"].values()),
            "outputs_in_argv": output_paths.given_in(process["argv"]),
            "cwd": in_bundle(files.cwd),
            "path": list(map(in_bundle, path)),
            "starts_alike": starts_alike(signs, collector.words_in_code),
            "ignores_ranks": ignores_ranks(signs, collector.words_in_code),
            "commands_train": has_library(collector.packages_of_commands),
            "preload": _preloads(entry),
            "modules": list(collector.loaded),
            "submodules": _submodules(collector, references) if collector.live else [],
            "labels": {file: label for file, (_, label) in code.items()},
            **process,
        },
        cells={file: text for file, (text, _) in code.items()},
        values=values,
        definitions=tuple(definition for _, definition in collector.sender.tokens.values()),
        originals=originals,
        shipped=shipped,
        variables={name: namespace[name] for name in names if name in namespace},
        effects=effects,
        seeded=GENERATORS if effects.seeds else tuple(state[0] for state, seeded in random if seeded),
        entropy=tuple(state for state, seeded in random if not seeded),
        set_orders=collector.sender.sets.orders,
        files={in_bundle(file): file for file in sorted(files.sizes)},
        folders=tuple(sorted(map(in_bundle, {files.cwd, *files.folders}))),
        library_calls=tuple(library_calls(entry, [axis.name for axis in options.sweep])),
        per_process_values=(
            *set_up_in_kernel(watched, needed, history, collector.namespace),
            *per_process_state.per_process_objects(watched, needed, history),
            *per_process_state.lost_episodes(watched, needed, words),
            *per_process_state.per_process_variables(needed, history, collector.namespace),
        ),
        words_in_code=frozenset(words),
        rank_sign=next(iter(signs), ""),
        grid=entry.grid,
    )


def _named_by_strings(references: Set[str], words_in_code: Set[str]) -> list[str]:
    """Returns the packages that a library imports because of a string: "dask" makes joblib import Dask."""
    choosers = (".parallel_backend", ".parallel_config", ".Parallel")
    chooses_backend = any(name.endswith(choosers) for name in references)
    return ["distributed"] if chooses_backend and "dask" in words_in_code else []


def _code(entry: EntryPoint) -> dict[str, tuple[str, str]]:
    """Returns the text and label of each code file, by its path in the bundle."""
    code = {each.file: (each.text, each.label) for each in entry.collector.sender.definitions.values()}
    code |= {file: (text, label) for file, text, label in entry.texts}
    return code | ({CELL_FILE: (entry.body.text, entry.body.label)} if entry.body else {})


def _process_state(
    entry: EntryPoint, options: Options, names: list[str]
) -> tuple[dict[str, Any], list[tuple[Setting, bool]]]:
    """Returns the manifest's arguments, variables and settings, and the random generators' state."""
    collector, history = entry.collector, entry.collector.history
    env = VariableSelection(collector, options).select()
    argv = [entry.name, *options.args]
    state: dict[str, Any] = {"argv": argv, "env": env, "early_settings": [], "settings": []}
    if not collector.library_changes:
        return state, []

    settings = KernelSettings(history, collector.namespace, collector.library_changes.carries)
    random = list(settings.generators())
    validation.warn_of_differences(names, collector, settings)
    arguments = options.args or settings.arguments()
    validation.check_arguments(settings.arguments(), collector)
    late = [*settings.late(), *open_runs(collector), *(setting for setting, seeded in random if seeded)]
    state |= {"argv": [entry.name, *arguments], "early_settings": settings.early(), "settings": late}
    return state, random


def _import_path(entry: EntryPoint) -> list[Path]:
    """Returns the job's `sys.path`: a script's folder first, and the rest in the kernel's order."""
    first = entry.path if entry.script else []
    return list(dict.fromkeys([*first, *entry.collector.modules.path(), *entry.path]))


def _submodules(collector: Collector, references: frozenset[str]) -> list[str]:
    """Returns the submodules that the code reaches through a parent whose import may not load them."""
    in_use = {*collector.modules.packages, *collector.modules.locations}
    submodules = (name for name in references if "." in name)
    reached = {name for name in submodules if name.rpartition(".")[2] in collector.words_in_code}
    names = (reached | collector.history.submodules) & sys.modules.keys()
    return sorted(name for name in names if name.partition(".")[0] in in_use and _is_attribute(name))


def _is_attribute(module: str) -> bool:
    parent, _, name = module.rpartition(".")
    return module_vars(parent).get(name) is sys.modules[module]


def _prefixes(dotted: str) -> Iterator[str]:
    return accumulate(dotted.split("."), lambda start, part: f"{start}.{part}")


def _preloads(entry: EntryPoint) -> list[str]:
    """Returns the libraries that a rank can safely import ahead of the job's code, to start sooner."""
    packages = entry.collector.modules.packages
    if "torch" not in packages or "tensorflow" in packages:  # for these two, the order of import matters
        return []
    if entry.collector.live and "torch" in sys.modules:
        return ["torch"]
    return ["torch"] if entry.tree and _first_library(entry.tree) == "torch" else []


def _first_library(tree: ast.Module) -> str | None:
    """Returns the first third-party package that is imported, unless another statement comes before."""
    for statement in tree.body:
        packages = [module.partition(".")[0] for _, _, module in imports_in([statement])]
        if not (packages or (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant))):
            break
        if libraries := [name for name in packages if name not in sys.stdlib_module_names]:
            return libraries[0]
    return None
