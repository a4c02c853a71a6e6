"""Checks what was collected for things that can't travel, must not, or would behave differently in a job."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

from ..runtime.graph.value_paths import Secrets, path_of, path_to
from . import secret_search
from .code.mentions import HERE
from .collector import Collector
from .files import config_files
from .kernel.settings import KernelSettings

_SETTINGS = (*config_files.SUFFIXES, ".properties", ".sh")
_MAX_SETTINGS_SIZE = 256 << 10  # a larger file is data
_MAX_NOTE_SIZE = 1 << 10  # bytes; a text file this small may hold just a token, or a few variables
_MAX_SETTINGS_FILES = 200  # in one folder; more are a dataset's annotations
_FIX = "Put it in an environment variable, read that from os.environ inside the job, and add --secret NAME."


def check_code(texts: Iterable[tuple[str, str]], collector: Collector) -> None:
    """Refuses code that holds a secret. `texts` are pairs of source and label."""
    for text, label in texts:
        if secret := collector.secrets.in_text(text):
            lines = enumerate(text.split("\n"), start=1)
            places = (f"{label}, line {number}" for number, line in lines if collector.secrets.in_text(line))
            collector.findings.problems.append(
                f"The code in {next(places, label)} holds the value of the secret {secret}. {_fix(secret)}"
            )
        elif found := secret_search.in_text(text, is_python=True):
            collector.findings.problems.append(
                f"The code in {label}, line {found.place}, holds {found.kind}, "
                f"which would be stored with the job. {_FIX}"
            )


def check_arguments(words: Iterable[str], collector: Collector) -> None:
    """Refuses a secret among the words that the notebook put into `sys.argv`."""
    line = " ".join(words)
    if secret := collector.secrets.in_text(line):
        collector.findings.problems.append(f"sys.argv holds the value of the secret {secret}. {_fix(secret)}")
    elif found := secret_search.in_text(line):
        collector.findings.problems.append(
            f"sys.argv holds {found.kind}, which would be stored with the job. {_FIX}"
        )


def check_files(collector: Collector) -> None:
    """Refuses the modules and configuration files that hold a secret. An unused module stays behind."""
    files = collector.files
    code = (_read(file) for file in files.sizes if file.suffix == ".py")
    for file, text in (*code, *texts_of_settings(files.sizes)):
        if file in files.credentials:
            continue
        found = secret_search.in_text(text, is_python=file.suffix == ".py")
        if found and file.suffix == ".py" and file not in collector.code_files:
            del files.sizes[file]
            collector.findings.held_back.append(f"{files.shown(file)} (holds {found.kind})")
            collector.findings.warnings.append(
                f"{files.shown(file)} stays behind, because line {found.place} holds {found.kind}, and the "
                "job does not seem to import it."
            )
        elif found and not (file.suffix == ".json" and secret_search.is_table(text)):
            collector.findings.problems.append(
                f"{files.shown(file)}, line {found.place}, holds {found.kind}, which would be stored with "
                f"the job. {_FIX} If the job can do without the file, add --exclude {files.shown(file)}."
            )


def texts_of_settings(sizes: Mapping[Path, int]) -> Iterator[tuple[Path, str]]:
    """Yields the configuration files, shell scripts and short notes in `sizes`, each with its text."""
    by_folder: dict[tuple[Path, str], list[Path]] = {}
    for file, size in sizes.items():
        is_note = file.suffix in ("", ".txt") and size <= _MAX_NOTE_SIZE
        if is_note or (file.suffix.lower() in _SETTINGS and size <= _MAX_SETTINGS_SIZE):
            by_folder.setdefault((file.parent, file.suffix), []).append(file)
    yield from (
        _read(file) for files in by_folder.values() if len(files) <= _MAX_SETTINGS_FILES for file in files
    )


def _read(file: Path) -> tuple[Path, str]:
    """Returns a file with its text. NUL bytes are removed, so that ASCII in a UTF-16 file shows."""
    with suppress(OSError):  # `write_bundle` reports an unreadable file
        return file, file.read_bytes().replace(b"\0", b"").decode(errors="replace")
    return file, ""


def check_values(collector: Collector) -> list[str]:
    """Returns the names of the values that can travel. Each other value is refused, unless it is optional."""
    names, findings = [], collector.findings
    for name in collector.values.entries:
        faults, shown = list(_faults(name, collector)), name.strip("<>")
        reason = f" ({collector.why(name)})" if name in collector.namespace else ""
        if not faults:
            names.append(name)
        elif name not in collector.optional:
            findings.problems += [f"{what}, and can't travel{reason}. {fix}" for what, fix in faults]
        else:
            findings.held_back.append(f"{shown} ({faults[0][0]})")
            if collector.optional[name]:
                findings.warnings.append(f"{faults[0][0]}, so `{shown}` stays behind{reason}.")
    return names


def warn_of_differences(names: Iterable[str], collector: Collector, settings: KernelSettings) -> None:
    findings = collector.findings
    if collector.looks_up_names and not collector.values.entries:
        findings.warnings.append("The code looks variables up by name, unseen. Name them with --capture.")
    for call, cell in settings.left_behind(collector.modules.packages):
        what = f"{call}()" + (f" in cell {cell}" if cell else "")
        findings.held_back.append(f"the effect of {what}")
        findings.warnings.append(
            f"{what} set up the kernel only. If the job needs it, repeat it in this cell."
        )
    for name in names:
        if caveat := _caveat(collector.values.entries[name].value):
            findings.warnings.append(f"`{name}` {caveat}")


def warn_of_listings(collector: Collector) -> None:
    """Warns if the code may list the notebook's folder, the only named folder that does not travel whole."""

    def is_here(path: object) -> bool:
        is_path = isinstance(path, str | PurePath) and path != ""
        return is_path and os.path.normpath(str(path)) in (HERE, collector.sender.workdir)

    for name, why in collector.listed.items():
        # An attribute or a parameter may hold any string that travels.
        candidates = [collector.namespace[name]] if collector.has(name) else collector.sender.texts
        if name == HERE or any(map(is_here, candidates)):
            collector.findings.warnings.append(
                f"The code may list the notebook's folder ({why}), and the job's holds only the files that "
                "are named. Add the others with --include."
            )


def _faults(name: str, collector: Collector) -> Iterator[tuple[str, str]]:
    entry = collector.values.entries[name]
    value, shown = collector.value_of(name), name.strip("<>")
    for culprit, fault in entry.record.faults:
        yield f"`{path_of(shown, value, culprit)}` is {fault.what}", fault.fix
    if secret := collector.secrets.name_in(entry.record):
        path = path_to(shown, value, collector.secrets.is_in)
        yield f"`{path}` holds the secret {secret}", _fix(secret)
        return
    for kind, text, path in secret_search.in_value(shown, value):
        # A secret counts only if it was pickled. A shared string may be in an earlier value's record.
        secrets = Secrets({kind: text})
        if any(secrets.name_in(each.record) for each in (entry, *collector.values.entries.values())):
            yield f"`{path}` looks secret, like {kind}", _FIX
            return


def _caveat(value: Any) -> str | None:
    cls = type(value)
    is_cached_function = cls.__name__ == "_lru_cache_wrapper" and value.__module__ == "__main__"
    if is_cached_function and value.cache_info().currsize:
        return "travels without its cache, so the job will compute those results again."
    if cls.__module__ == "torch" and getattr(value, "grad_fn", None) is not None:
        return (
            "travels without its autograd graph. If gradients should flow through it, compute it in the cell."
        )
    return None


def _fix(secret: str) -> str:
    return f'Read os.environ["{secret}"] inside the cell instead, and add --secret {secret}.'
