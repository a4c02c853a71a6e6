"""Whether a rank may import torch before all else, which is quicker, and no code of the user's could tell."""

from __future__ import annotations

import ast
import sys

from ..runtime.graph.source import parse
from .entry_points import EntryPoint


def preloads(entry: EntryPoint) -> list[str]:
    packages = entry.collector.modules.packages
    if "torch" not in packages or "tensorflow" in packages:  # those two mind which of them comes first
        return []
    if entry.collector.live and "torch" in sys.modules:
        return ["torch"]
    tree = entry.body.tree if entry.body else parse(entry.script.read_bytes()) if entry.script else None
    return ["torch"] if tree and _first_library(tree) == "torch" else []


def _first_library(tree: ast.Module) -> str | None:
    """Unless some other statement comes before its import."""
    for statement in tree.body:
        match statement:
            case ast.Import(aliases):
                names = [alias.name for alias in aliases]
            case ast.ImportFrom(str(module), _, 0):
                names = [module]
            case ast.Expr(ast.Constant()):
                continue
            case _:
                return None
        for top in (name.partition(".")[0] for name in names):
            if top not in sys.stdlib_module_names:
                return top
    return None
