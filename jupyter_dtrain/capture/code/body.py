"""Turns the submitted cell into plain Python, line for line."""

from __future__ import annotations

import ast
import re
import textwrap
from dataclasses import dataclass

from ...errors import Refused
from ...runtime.graph.source import compile_quietly
from ...runtime.rank.ipython_stub import LINE_MAGICS
from ..programs import Cell

_MAGIC = re.compile(r"(\s*)((?:[\w.\[\], ]+=\s*)?)(!!?|%%?)(.*)", re.DOTALL)
_ADVICE = {
    **dict.fromkeys(["pip", "conda", "mamba", "uv"], "Name the packages with --pip instead."),
    "run": "Submit the script itself, with `%dtrain submit SCRIPT`.",
}


@dataclass(frozen=True)
class Body:
    """Holds a cell as plain Python, with its magics rewritten."""

    text: str  # padded so that line numbers match the user's cell
    tree: ast.Module
    label: str
    shows_value: bool  # whether the value of a final expression is displayed

    @classmethod
    def of(cls, cell: Cell) -> Body:
        label = "cell" if cell.number is None else f"cell {cell.number}"
        source = re.sub(r"\r\n?", "\n", cell.source)
        lines = [""] * (cell.first_line - 1) + _without_margin(source).rstrip("\n").split("\n")
        problems = []
        while True:
            text = "\n".join(lines) + "\n"
            try:
                tree = compile_quietly(text, f"<{label}>", ast.PyCF_ONLY_AST)
                compile_quietly(tree, f"<{label}>")
                break
            except SyntaxError as error:
                index = min(error.lineno or 1, len(lines)) - 1
                if not _MAGIC.match(lines[index]):
                    problems.append(describe_syntax_error(error, label, lines[index]))
                    break
                if problem := _rewrite_magic(lines, index):
                    problems.append(f"{label.capitalize()}, line {index + 1}: {problem}")
            except (ValueError, RecursionError, MemoryError) as error:
                raise Refused(f"{label.capitalize()} can't be compiled: {error}") from None
        Refused.raise_for(problems)
        return cls(text, tree, label, shows_value=not re.search(r";\s*(#.*)?\s*\Z", text))


def describe_syntax_error(error: SyntaxError, label: str, line: str) -> str:
    indent = len(line) - len(line.lstrip())
    caret = " " * max(0, min((error.offset or 1) - 1, len(line)) - indent) + "^"
    place = label.capitalize() if label.startswith("cell ") or label == "cell" else label
    heading = f"{place}, line {error.lineno}: {type(error).__name__}: {error.msg}"
    return f"{heading}\n    {line.strip()}\n    {caret}"


def _without_margin(source: str) -> str:
    """Removes a whole cell's indentation, which IPython allows."""
    code = [line for line in source.split("\n") if line.strip() and not line.lstrip().startswith("#")]
    margin = code[0][: len(code[0]) - len(code[0].lstrip(" \t"))] if code else ""
    return re.sub(f"(?m)^{margin}", "", source) if margin else source


def _rewrite_magic(lines: list[str], index: int) -> str | None:
    """Replaces a magic by a call to the job's IPython stub. Returns a problem if the stub lacks the magic."""
    command = lines[index]
    for following in range(index + 1, len(lines)):
        if not command.endswith("\\"):
            break
        command, lines[following] = f"{command[:-1]} {lines[following].strip()}", ""
    indent, target, escape, rest = _MAGIC.match(command).groups()  # type: ignore[union-attr]
    name, _, line = (part.strip() for part in rest.strip().partition(" "))

    if escape.startswith("!"):
        method = "getoutput" if target or escape == "!!" else "system"
        python = f"{target}get_ipython().{method}({rest!r})"
    elif (escape, name) == ("%%", "time"):
        python = "get_ipython().time_cell()"
    elif escape == "%" and name == "time":
        python = _timed(target, line)
    elif escape == "%" and name in LINE_MAGICS:
        python = f"{target}get_ipython().run_line_magic({name!r}, {line!r})"
    else:
        lines[index] = f"{indent}pass"
        advice = _ADVICE.get(name, "Use it in another cell.")
        return f"{escape}{name} needs IPython, which a job doesn't have. {advice}"
    lines[index] = indent + python
    return None


def _timed(target: str, code: str) -> str:
    try:
        expression = ast.unparse(ast.parse(textwrap.dedent(code), mode="eval"))
    except SyntaxError:
        return f"with get_ipython().timed(): {code}"
    if re.search(r"\b(await|yield|super)\b|:=", expression):  # these keywords mean something else in a lambda
        return f"with get_ipython().timed(): {target}{code}"
    return f"{target}get_ipython().time(lambda: ({expression}))"
