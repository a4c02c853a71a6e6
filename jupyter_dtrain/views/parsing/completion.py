"""Completes a magic's line: verbs, flags, their usual values, variables and jobs."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable
from typing import Any

from IPython.core.completer import CompletionContext, SimpleCompletion, context_matcher

_LINE = re.compile(r"(?:^|[\s=])%%?dtrain[ \t](.*)\Z")


@context_matcher(priority=100, identifier="jupyter_dtrain")  # type: ignore[untyped-decorator]
def complete(request: CompletionContext) -> Any:
    earlier = request.full_text.split("\n")[: request.cursor_line]
    found = _LINE.search("\n".join([*earlier, request.text_until_cursor]).replace("\\\n", " "))
    if not found:
        return {"completions": []}
    *before, word = re.split(r"\s+", found[1].lstrip())
    if word.startswith("--") and "=" in word:
        flag, _, word = word.partition("=")
        before.append(flag)
    word = word.rpartition(",")[2]
    # IPython replaces `request.token`, which may start earlier or later than `word`.
    shift = len(request.token) - len(word)
    texts = [
        request.token[:shift] + each if shift > 0 else each[-shift:]
        for each in _candidates(before, word)
        if each.startswith(word)
    ]
    return {
        "completions": [SimpleCompletion(text, type="keyword") for text in texts],
        "suppress": bool(texts),
    }


def _candidates(before: list[str], word: str) -> Iterable[str]:
    from ...errors import DTrainError
    from .grammar import CLUSTER_ACTIONS, VERBS

    if not before:
        return VERBS
    if before[0] not in VERBS or "--" in before:
        return ()
    if before == ["cluster"] and not word.startswith("-"):
        return CLUSTER_ACTIONS
    verb = VERBS[before[0]]
    flag = verb.lookup(before[-1]) if before[-1].startswith("-") else None
    with contextlib.suppress(DTrainError):
        if flag and flag.kind != "switch":
            return flag.choices or _values(flag.name, flag.kind == "names")
        if word.startswith("-") or (not word and "JOB" not in verb.words):
            return [f"--{name}" for name in (*verb.all_flags(), "help")]
        if "JOB" in verb.words:
            return _jobs()
    return ()


def _values(flag: str, takes_variables: bool) -> Iterable[str]:
    from ... import backends, context
    from ...client.backend_config import config_files

    if takes_variables:
        hidden = context.shell().user_ns_hidden
        return sorted(name for name in context.namespace() if name[0] != "_" and name not in hidden)
    if flag == "backend":
        return backends.installed()
    return config_files().profiles if flag == "profile" else ()


def _jobs() -> Iterable[str]:
    from ...store.store import JobStore
    from ...store.sweep_folder import all_in

    jobs, sweeps = JobStore().newest_first(), all_in(JobStore())
    names = [*(each.record.name for each in sweeps), *(each.record.name for each in jobs)]
    return dict.fromkeys(["last", *(each.id for each in sweeps), *(each.id for each in jobs), *names])
