"""Finds metrics in what training code prints, so that a job has curves with no change to that code."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ..escapes import uncoloured

LONGEST_LINE = 1000  # characters; a longer line is data, not a report of progress

_NUMBER = r"[-+]?(?:(?:\d++(?:\.\d++)?|\.\d++)(?:e[-+]?\d++)?|nan|inf)"
_QUALIFIER = (
    r"train|training|val|valid|validation|test|eval|dev|avg|average|mean|best|final|total|learning|grad"
)
_PAIR = re.compile(
    rf"""
    (?<![\w./@?&-])
    (?P<name> (?:(?:{_QUALIFIER})[ ]){{0,2}} [a-z_][\w/@.-]{{0,59}}+ )
    (?P<sign> ['"]?[ ]?=[ ]*+ | ['"]?[ ]?:[ ]*+ | [ ]++ ) ['"]?
    (?P<value> {_NUMBER} )
    (?! [\w/] | [.:-]\d | ,\d{{3}}\b )  # not the start of a size, ratio, version, time, date or 1,000
    """,
    re.VERBOSE,
)
# Matches one number as torch, JAX, NumPy and TensorFlow print it, such as `tensor(0.5)`.
_WRAPPED = re.compile(
    rf"\b(?:tensor|array|(?:np|tf)\.\w++)\((\[)?(?P<value>{_NUMBER})\.?(?(1)\])(?=[,)])(?:[^()]|\(\))*+\)"
)
# Matches text that holds no metrics: URLs, and calls such as `Dropout(p=0.5)` in a printed model or in code.
_NOT_A_REPORT = re.compile(r"(?<=\w)\((?:[^()]|\([^()]*+\))*+\)?|://\S*+")
_STEP = re.compile(r"(?<![\w/])(global[_ ]step|step|iter|iteration|epoch)['\"]?[ :=\[#]++(\d++(?:\.\d++)?)")

_FAMILIAR = re.compile(
    r"loss|(?<![a-z])(?:acc|accuracy|auc|bleu|f1|lr|mae|mse|perplexity|ppl|precision|recall|reward|rmse|score)"
    r"(?![a-z])"
)
_NOISE = re.compile(
    r"(?:^|[_ /.-])(?:step|iter|iteration|epoch|batch|rank|node|worker|pid|port|line|id|seed|size|device|cuda"
    r"|gpu|version|python|torch|tensorflow|time|timestamp|timeout|runtime|elapsed|eta|took|duration|flos"
    r"|v_num|code|errno|info|debug|warning)s?$|[a-z]error$|warning$|\.(?:py|cc|cpp|h|cu)$"
)


def printed_metrics(text: str) -> Iterator[tuple[float | None, dict[str, float]]]:
    """Yields, for each line that reports metrics, its step (or None) and its values by lower-case name."""
    for raw in text.splitlines():
        if len(raw.strip("\b")) > LONGEST_LINE:
            continue
        line = (raw if raw.isprintable() else uncoloured(raw.expandtabs(1))).lower()
        if "(" in line or "://" in line:
            line = _NOT_A_REPORT.sub(" ", _WRAPPED.sub(r"\g<value>", line))
        values = {
            name: float(value) for name, sign, value in _PAIR.findall(line) if _is_metric(name, sign, value)
        }
        if values:
            yield _step(line), values


def is_familiar(name: str) -> bool:
    """Returns whether training commonly reports this name, as it does `val_loss` or `top1/acc`."""
    return bool(_FAMILIAR.search(name.lower()))


def _is_metric(name: str, sign: str, value: str) -> bool:
    """Returns whether two of these hold: a familiar name, a `=` or `:`, and a value that is no integer."""
    familiar = is_familiar(name)
    if familiar:  # Lightning reports `loss_step` and `loss_epoch`
        name = name.removesuffix("_step").removesuffix("_epoch")
    evidence = familiar + bool(sign.strip()) + (not value.lstrip("+-").isdigit())
    return evidence >= 2 and not _NOISE.search(name)


def _step(line: str) -> float | None:
    found = dict(_STEP.findall(line))
    finest = min(found, key=lambda unit: (not unit.startswith("global"), unit == "epoch"), default=None)
    return None if finest is None else float(found[finest])
