"""`capture`: everything that a program needs, checked and ready to be written as a bundle."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from ..errors import Refused
from ..runtime.graph.archive import Layout
from ..runtime.graph.blame import path_of
from ..runtime.loader import VALUES
from ..spec.values import format_size
from . import checks
from .collector import Collector
from .entries import CELL_FILE, Entry, follow
from .environment import set_by_notebook
from .programs import Options, Program
from .receipt import Item, Receipt
from .settings import Setting, Settings


@dataclass(frozen=True)
class Captured:
    """Large values are not copied, so write the bundle before the kernel runs anything else."""

    packages: frozenset[str]  # top-level import names, apart from the user's own modules
    references: frozenset[
        str
    ]  # the dotted library names that the code and its values use, with their prefixes
    warnings: tuple[str, ...]
    receipt: Receipt

    manifest: Mapping[str, Any]
    cells: Mapping[str, str]  # text by path in the bundle
    values: Layout | None
    definitions: tuple[Any, ...]  # by token
    entropy: tuple[Setting, ...]
    files: Mapping[str, Path]  # by path under `files/`
    folders: tuple[str, ...]

    suspects: tuple[checks.Suspect, ...]
    signs: frozenset[str]

    def check(self, world_size: int, framework: str | None, gpus: bool) -> tuple[str, ...]:
        """Refuse state that would make a job of this shape silently wrong. Returns warnings for what only may."""
        findings = checks.judge(self.suspects, world_size, framework, gpus)
        Refused.raise_for(findings.problems)
        if framework == "torch" and world_size > 1:
            findings.warnings += checks.missing_cooperation(self.references | self.signs, world_size)
        return tuple(findings.warnings)


def capture(program: Program, options: Options, namespace: dict[str, Any]) -> Captured:
    """Raises `Refused` with every problem that can be seen before launch. The kernel is left as it was."""
    entry = follow(program, options, namespace)
    collector = entry.collector
    findings, history, files = collector.findings, collector.history, collector.files
    cells = _cells(entry)
    names = _names_that_travel(collector)
    env = set_by_notebook(history.variables, options.secrets, collector.secrets, findings)
    for name, value in env.items():
        files.mention(value, f"${name}")
    settings = Settings(history, namespace)
    early, late = (
        (settings.early(), [*settings.late(), *settings.generators(seeded=True)])
        if collector.live
        else ([], [])
    )
    if collector.live:
        _warn_of_the_unseen(collector, settings, options)

    records = collector.survey.dump(names) if not findings.problems else []
    values = Layout({VALUES: records}) if records else None
    receipt = Receipt(
        tuple(_items(collector, values, env, early + late)), tuple(dict.fromkeys(findings.held_back))
    )
    if receipt.size > options.max_size:
        findings.problems.append(_too_large(receipt, options.max_size))
    Refused.raise_for(findings.problems)

    path = list(
        dict.fromkeys([*entry.path[: entry.script is not None], *collector.modules.path(), *entry.path])
    )
    root = Path(
        os.path.commonpath([files.cwd, *path, *files.folders, *{file.parent for file in files.sizes}])
    )
    references = frozenset(prefix for name in collector.references for prefix in _prefixes(name))
    labels = {each.file: each.label for each in collector.sender.definitions.values()}
    manifest = {
        "program": entry.description
        | ({"file": os.path.relpath(entry.script, root)} if entry.script else {}),
        "argv": [entry.name, *options.args],
        "pull": entry.pull,
        "cwd": os.path.relpath(files.cwd, root),
        "path": [os.path.relpath(folder, root) for folder in path],
        "env": env,
        "imports": _imports(collector, references) if collector.live else [],
        "early_settings": early,
        "settings": late,
        "labels": labels | ({CELL_FILE: entry.body.label} if entry.body else {}),
    }
    shipped = {name: collector.survey.entries[name].value for name in names if name not in collector.optional}
    return Captured(
        packages=frozenset(collector.modules.packages),
        references=references,
        warnings=tuple(dict.fromkeys(findings.warnings)),
        receipt=receipt,
        manifest=manifest,
        cells=cells,
        values=values,
        definitions=tuple(definition for _, definition in collector.sender.tokens.values()),
        entropy=tuple(settings.generators(seeded=False)) if collector.live else (),
        files={str(file.relative_to(root)): file for file in sorted(files.sizes)},
        folders=tuple(sorted(os.path.relpath(folder, root) for folder in {files.cwd, *files.folders})),
        suspects=(
            *checks.suspect_objects(collector.sender.watched.values(), shipped, history),
            *checks.suspect_variables(shipped, history, namespace),
        ),
        signs=frozenset(collector.signs),
    )


def _cells(entry: Entry) -> dict[str, str]:
    texts = [(each.file, each.text, each.label) for each in entry.collector.sender.definitions.values()]
    if entry.body:
        texts.append((CELL_FILE, entry.body.text, entry.body.label))
    for _, text, label in texts:
        if secret := entry.collector.secrets.in_text(text):
            lines = enumerate(text.split("\n"), start=1)
            line = next(
                (f", line {number}" for number, each in lines if entry.collector.secrets.in_text(each)), ""
            )
            entry.collector.findings.problems.append(_holds_secret(f"The code in {label}{line}", secret))
    return {file: text for file, text, _ in texts}


def _names_that_travel(collector: Collector) -> list[str]:
    """Reports each value that can't. Where the job may not need it, that is no reason to refuse."""
    names = []
    for name, entry in collector.survey.entries.items():
        value, shown = collector.patched.get(name, entry.value), name.strip("<>")
        reason = f" ({collector.why(name)})" if name in collector.namespace else ""
        troubles = [
            (f"`{path_of(shown, value, culprit)}` is {fault.what}", fault.fix)
            for culprit, fault in entry.record.faults
        ]
        if found := collector.secrets.in_record(entry.record, shown, value):
            troubles.append((f"`{found[1]}` holds the secret {found[0]}", _secret_fix(found[0])))
        if not troubles:
            names.append(name)
        elif name not in collector.optional:
            collector.findings.problems += [
                f"{what}, and can't travel{reason}. {fix}" for what, fix in troubles
            ]
        else:
            collector.findings.held_back.append(f"{shown} ({troubles[0][0]})")
            if collector.optional[name]:
                collector.findings.warnings.append(f"{troubles[0][0]}, so `{shown}` stays behind{reason}.")
    return names


def _holds_secret(place: str, secret: str) -> str:
    return f"{place} holds the value of the secret {secret}. {_secret_fix(secret)}"


def _secret_fix(secret: str) -> str:
    return f'Read os.environ["{secret}"] inside the cell instead, and add --secret {secret}.'


def _warn_of_the_unseen(collector: Collector, settings: Settings, options: Options) -> None:
    warnings = collector.findings.warnings
    if collector.looks_up_names and not (
        collector.found_names or options.capture or collector.survey.entries
    ):
        warnings.append(
            "The code looks variables up by name, and none could be seen. Name them with --capture."
        )
    for call, cell in settings.left_behind(collector.modules.packages):
        where = f" in cell {cell}" if cell else ""
        collector.findings.held_back.append(f"the effect of {call}(){where}")
        warnings.append(
            f"{call}(){where} set up the kernel only. If the job needs it, repeat it in this cell."
        )
    for name, entry in collector.survey.entries.items():
        if type(entry.value).__module__ == "torch" and getattr(entry.value, "grad_fn", None) is not None:
            warnings.append(
                f"`{name}` travels without its autograd graph, so no gradient will flow back through it. "
                "If one should, compute it inside the cell."
            )


def _imports(collector: Collector, references: frozenset[str]) -> list[str]:
    """Submodules that the code reaches through their parent, which a fresh import of the parent may not load."""
    in_use = {*collector.modules.packages, *collector.modules.homes}
    reached = {name for name in references if "." in name and name.rpartition(".")[2] in collector.signs}
    names = (reached | collector.history.submodules) & sys.modules.keys()
    return [*collector.loaded, *sorted(name for name in names if name.partition(".")[0] in in_use)]


def _items(
    collector: Collector, values: Layout | None, env: Mapping[str, str], settings: list[Setting]
) -> Iterator[Item]:
    for name, size in values.sizes.items() if values else ():
        entry = collector.survey.entries[name]
        cls, why = type(entry.value), " ← ".join(entry.why)
        if issubclass(cls, ModuleType):
            yield Item("import", name)
        elif issubclass(cls, type | FunctionType):
            is_own = entry.value.__module__ == "__main__"
            yield (
                Item("function" if cls is FunctionType else "class", name, size, why)
                if is_own
                else Item("import", name)
            )
        else:
            yield Item("value", name.strip("<>"), size, why)
    for group in collector.files.groups:
        yield Item("module" if group.is_code else "file", group.name, group.size, group.why, group.files)
    yield from (Item("variable", f"${name}") for name in env)
    for library, kind, value in settings:
        yield Item("setting", f"{library}.{value[0]}" if kind == "call" else kind)


def _too_large(receipt: Receipt, limit: int) -> str:
    largest = "".join(f"\n  {item.line()}" for item in receipt.largest(5) if item.size * 100 >= receipt.size)
    return (
        f"At least {format_size(receipt.size)} would travel, and --max-size is {format_size(limit)}. The largest:{largest}\n"
        "Put large data in a file, give it to the nodes with --data PATH=URI and load it inside the cell; "
        "or leave files out with --exclude, or raise --max-size."
    )


def _prefixes(dotted: str) -> Iterator[str]:
    return accumulate(dotted.split("."), lambda start, part: f"{start}.{part}")
