"""Looks over what was collected, for what can't travel, must not, or would behave differently in the job."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Any

from ..runtime.environment import looks_secret
from ..runtime.graph.blame import path_of
from .code import HERE
from .collector import Collector
from .settings import Settings

_LOOKS_ISSUED = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+/=.:-]{20,}")


def screen_code(texts: Iterable[tuple[str, str]], collector: Collector) -> None:
    """`texts` are pairs of source and label."""
    for text, label in texts:
        if secret := collector.secrets.in_text(text):
            lines = enumerate(text.split("\n"), start=1)
            places = (f"{label}, line {number}" for number, line in lines if collector.secrets.in_text(line))
            collector.findings.problems.append(
                f"The code in {next(places, label)} holds the value of the secret {secret}. {_fix(secret)}"
            )


def screen_values(collector: Collector) -> list[str]:
    """The names that can travel. Any other is a reason to refuse, unless the job may do without it."""
    names, findings = [], collector.findings
    for name in collector.survey.entries:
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


def warn_of_differences(names: Iterable[str], collector: Collector, settings: Settings) -> None:
    findings = collector.findings
    if collector.looks_up_names and not collector.survey.entries:
        findings.warnings.append("The code looks variables up by name, unseen. Name them with --capture.")
    for call, cell in settings.left_behind(collector.modules.packages, collector.signs):
        what = f"{call}()" + (f" in cell {cell}" if cell else "")
        findings.held_back.append(f"the effect of {what}")
        findings.warnings.append(
            f"{what} set up the kernel only. If the job needs it, repeat it in this cell."
        )
    for name in names:
        if doubt := _doubt(name, collector.survey.entries[name].value, name in collector.iterated):
            findings.warnings.append(f"`{name}` {doubt}")


def warn_of_listings(collector: Collector) -> None:
    """Any other folder travels whole, by being named."""

    def is_here(path: object) -> bool:
        is_path = isinstance(path, str | PurePath) and path != ""
        return is_path and os.path.normpath(str(path)) in (HERE, collector.sender.home)

    for name, why in collector.listed.items():
        # Behind an attribute or a parameter may be any string that travels.
        candidates = [collector.namespace[name]] if collector.has(name) else collector.sender.texts
        if name == HERE or any(map(is_here, candidates)):
            collector.findings.warnings.append(
                f"The code may list the notebook's folder ({why}), and the job's holds only the files that "
                "are named. Add the others with --include."
            )


def _faults(name: str, collector: Collector) -> Iterator[tuple[str, str]]:
    entry = collector.survey.entries[name]
    value, shown = collector.value_of(name), name.strip("<>")
    for culprit, fault in entry.record.faults:
        yield f"`{path_of(shown, value, culprit)}` is {fault.what}", fault.fix
    if found := collector.secrets.in_record(entry.record, shown, value):
        secret, path = found
        yield f"`{path}` holds the secret {secret}", _fix(secret)
    elif name in collector.patched and _may_be_secret(shown.rpartition(".")[2], value):
        yield f"`{shown}` looks secret", ""


def _doubt(name: str, value: Any, is_iterated: bool) -> str | None:
    cls = type(value)
    if _may_be_secret(name, value):
        return "looks secret, and is stored with the job. Read it from os.environ instead, and add --secret."
    if cls in (set, frozenset) and is_iterated and not _keeps_its_order(value):
        return (
            "is a set, so its order will differ in the job and between ranks. If that matters, use sorted()."
        )
    if (
        cls.__name__ == "_lru_cache_wrapper"
        and value.__module__ == "__main__"
        and value.cache_info().currsize
    ):
        return "travels without its cache, so the job will compute those results again."
    if cls.__module__ == "torch" and getattr(value, "grad_fn", None) is not None:
        return (
            "travels without its autograd graph. If gradients should flow through it, compute it in the cell."
        )
    return None


def _may_be_secret(name: str, value: object) -> bool:
    return type(value) is str and looks_secret(name, value) and bool(_LOOKS_ISSUED.fullmatch(value))


def _keeps_its_order(items: Any) -> bool:
    in_order = list(items)
    return len(items) < 2 or (set(map(type, items)) <= {int, float} and list(set(in_order)) == in_order)


def _fix(secret: str) -> str:
    return f'Read os.environ["{secret}"] inside the cell instead, and add --secret {secret}.'
