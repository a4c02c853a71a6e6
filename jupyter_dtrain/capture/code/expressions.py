"""Finds the variables that a library will look up when it evaluates a string: a formula, a query or SQL."""

from __future__ import annotations

import keyword
import re
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any

from ...runtime.graph.introspection import is_kind

_READ_FORMULAS = {"statsmodels", "linearmodels", "bambi", "pyfixest", "lifelines", "glum", "formulae"}
_READ_EXPRESSIONS = {"patsy", "formulaic", "numexpr", "cProfile", "profile"}
_READ_SQL = {"duckdb", "_duckdb", "pandasql", "polars"}
_COLUMNS = {"numpy.ndarray", "pandas.Series", "pandas.Categorical"}

_VARIABLE = re.compile(r"(?<![\w.])[^\W\d]\w*")
_QUOTED = re.compile(r"""(?<!Q\()(['"]).*?\1|`.*?`""")
_TWO_WORDS = re.compile(r"(\w+)[ \t]+(?=(\w+))")
_PATH = re.compile(r"[^\s()]*\.\w{1,8}|~?/.*|.*://.*")
_TABLE = re.compile(r"""(?:\b(?:from|join|pivot|summarize|describe)\s+|,\s*)["']?(\w+)""", re.IGNORECASE)
_IS_SQL = re.compile(
    r"\s*\(?(select|with|from|create|insert|copy|\w*pivot|summarize|describe)\s", re.IGNORECASE
)
_IN_MAIN = re.compile(r"__main__(?:[.:](\w+)| import ([\w, ]+))")


def variables_in(
    texts: Iterable[str], packages: Set[str], methods: Set[str], namespace: Mapping[str, Any]
) -> Iterator[str]:
    """Yields the names that these strings may stand for, in code that uses these packages and methods."""
    texts = list(texts)
    whole = "\n".join(texts)
    for attribute, imported in _IN_MAIN.findall(whole):
        yield from _VARIABLE.findall(attribute or imported)
    if {"query", "eval"} & methods:
        yield from re.findall(r"@(\w+)", whole)
    if packages & _READ_SQL:
        yield from (name for text in texts if _IS_SQL.match(text) for name in _TABLE.findall(text))
    # A formula may be built from separate terms, so all strings are searched.
    has_formula = packages & _READ_FORMULAS and ("~" in whole or "lifelines" in packages)
    for text in texts if has_formula or packages & _READ_EXPRESSIONS else ():
        code = _QUOTED.sub("", text)
        if text.isidentifier():
            yield from [text] if is_kind(type(namespace.get(text)), _COLUMNS) else []
        elif _is_expression(code):
            yield from _VARIABLE.findall(code)


def _is_expression(text: str) -> bool:
    is_prose = any(not any(map(keyword.iskeyword, pair)) for pair in _TWO_WORDS.findall(text))
    return not is_prose and not _PATH.fullmatch(text) and bool(re.search(r"[-~+*/(\[:<>=&|]", text))
