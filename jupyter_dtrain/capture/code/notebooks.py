"""Prepares a notebook file as a program: injects parameters as papermill does, and reads all its cells."""

from __future__ import annotations

import ast
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import Refused
from ...runtime.graph.source import compile_quietly
from .ast_helpers import magics_in
from .body import describe_syntax_error
from .flow import Flow

NOTEBOOK_FILE = "cells/notebook.ipynb"
_MAX_SIZE = 256 << 20
_INJECTED = "injected-parameters"
_RUN_THEIR_BODY = ("time", "capture", "prun")
# Every rank runs the whole notebook, so a cell that would have submitted a job simply runs.
_OUR_MAGICS = re.compile(
    r"^([ \t]*)(%(re)?load_ext +jupyter_dtrain|(\w+ *= *)?%%?dtrain\b|%config +DTrain\b)(.*\\\n)*.*",
    re.MULTILINE,
)


@dataclass(frozen=True)
class PreparedNotebook:
    texts: list[tuple[str, str, str]]  # path in the bundle, text and label: the notebook, then each code cell
    tree: ast.Module
    words: list[str]  # words in magics and shell commands, which may name files
    warnings: list[str]
    parameters: Mapping[str, Any]
    before: list[tuple[str, ast.Module]]  # the code above the injected cell, with its cell's label
    cells: list[tuple[str, ast.Module]]  # all the code, in the same form

    def with_parameters(self, changed: Mapping[str, Any]) -> dict[str, str]:
        """Returns the files that differ if the injected cell has these values, by path in the bundle."""
        document = json.loads(self.texts[0][1])
        code = [cell for cell in document["cells"] if cell["cell_type"] == "code"]
        index = next(index for index, cell in enumerate(code) if _INJECTED in _tags(cell))
        source = code[index]["source"] = _assignments({**self.parameters, **changed})
        return {NOTEBOOK_FILE: _as_json(document), self.texts[1 + index][0]: source}


def prepare(path: Path, parameters: Mapping[str, Any]) -> PreparedNotebook:
    document, warnings = _read(path), list[str]()
    cells = document["cells"]
    if parameters:
        warnings += _inject(cells, parameters, document["nbformat_minor"])
    document["metadata"].pop("widgets", None)

    texts, trees, words, problems = [], [], [], []
    before, injected = [], False
    for number, cell in enumerate((each for each in cells if each["cell_type"] == "code"), 1):
        cell.update(outputs=[], execution_count=None)
        source, label = _OUR_MAGICS.sub(_as_pass, cell["source"]), f"cell {number}"
        injected |= _INJECTED in _tags(cell)
        texts.append((f"cells/cell_{number}.ipy", source, label))
        if "%%dtrain" in cell["source"]:
            warnings.append(
                f"Cell {number} of {path.name} runs on this job's ranks, whatever its %%dtrain says."
            )
        try:
            for tree in _trees(source):
                trees.append((label, tree))
                before += [] if injected else [(label, tree)]
                for magic in magics_in(tree):
                    words += re.split(r"""[\s'"=]+""", " ".join(magic))
        except SyntaxError as error:
            if "raises-exception" not in _tags(cell):
                line = (error.text or "").rstrip()
                problems.append(f"{path.name}: {describe_syntax_error(error, label, line)}")
    Refused.raise_for(problems)
    whole = (NOTEBOOK_FILE, _as_json(document), path.name)
    joined = ast.Module([statement for _, tree in trees for statement in tree.body], [])
    return PreparedNotebook([whole, *texts], joined, words, warnings, parameters, before, trees)


def _as_json(document: Any) -> str:
    return json.dumps(document, indent=1, ensure_ascii=True) + "\n"


def _read(path: Path) -> Any:
    import nbformat

    try:
        if os.path.getsize(path) > _MAX_SIZE:
            raise Refused(f"{path} is over 256 MiB. Clear its outputs, and save it again.")
        document = nbformat.convert(nbformat.reader.reads(path.read_text(encoding="utf-8-sig")), 4)
        language = document.metadata.get("kernelspec", {}).get("language") or "python"
        for cell in document.cells:
            _ = cell.metadata.get("tags"), cell.source + ""
            if cell.cell_type not in ("code", "markdown", "raw"):  # a cell of an unknown type may hold code
                raise ValueError(f"a cell has the unknown type {cell.cell_type!r}")
    except Refused:
        raise
    except Exception as error:
        cause = str(error).partition("\n")[0][:100]
        raise Refused(
            f"{path} can't be read as a notebook ({cause}). Open it in Jupyter, and save it."
        ) from None
    if not language.lower().startswith("python"):
        raise Refused(f"{path} is a notebook in {language}, and a job runs only Python.")
    return document


def _inject(cells: list[Any], parameters: Mapping[str, Any], minor_version: int) -> Iterator[str]:
    """Puts the parameters in place of an injected cell, after the `parameters` cell, or at the top."""
    injected = {"cell_type": "code", "metadata": {"tags": [_INJECTED]}, "source": _assignments(parameters)}
    if minor_version >= 5:
        injected["id"] = _INJECTED
    earlier, defaults = (
        next((index for index, cell in enumerate(cells) if tag in _tags(cell)), None)
        for tag in (_INJECTED, "parameters")
    )
    if defaults is None:
        yield "No cell has the tag `parameters`, so they are set at the top. Any cell may overwrite them."
    else:
        try:
            known = {name for tree in _trees(cells[defaults]["source"]) for name in Flow(tree).assigned}
        except SyntaxError:  # `prepare` reports the syntax errors of all cells
            known = set(parameters)
        if unknown := [name for name in parameters if name not in known]:
            yield f"The parameters cell has no {', '.join(unknown)}. It has: {', '.join(sorted(known))}."
    if earlier is None:
        cells.insert(0 if defaults is None else defaults + 1, injected)
    else:
        cells[earlier] = injected


def _assignments(parameters: Mapping[str, Any]) -> str:
    lines = (f"{name} = {_literal(name, value)}\n" for name, value in parameters.items())
    return "# Parameters\n" + "".join(lines)


def _literal(name: str, value: Any) -> str:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(value, float):
        return repr(float(value)) if value - value == 0 else f"float({str(value)!r})"
    try:
        if str(name).isidentifier() and ast.literal_eval(repr(value)) == value:
            return repr(value)
    except (ValueError, SyntaxError, RecursionError, MemoryError):
        pass
    raise Refused(
        f"-p {name}: a parameter is a number, text, None, or a list or dict of those. Convert it first."
    )


def _trees(source: str) -> Iterator[ast.Module]:
    """Yields the cell as Python, and then the code that its magics run."""
    from IPython.core.inputtransformer2 import TransformerManager

    try:
        tree = compile_quietly(TransformerManager().transform_cell(source), "<cell>", ast.PyCF_ONLY_AST)
    except (ValueError, RecursionError, MemoryError) as error:
        raise SyntaxError(str(error)) from None
    yield tree
    for name, line, body in magics_in(tree):
        if name in _RUN_THEIR_BODY:
            yield from _trees(body or line)


def _as_pass(magic: re.Match[str]) -> str:
    return f"{magic[1]}pass" + "\n" * magic[0].count("\n")


def _tags(cell: Any) -> list[str]:
    return list(cell["metadata"].get("tags") or ())
