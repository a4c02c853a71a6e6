"""Guesses from a cell's code whether it draws from, or seeds, the global random generators."""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Collection

from ...capture.code.ast_helpers import dotted_name
from ...capture.kernel.settings import GENERATORS
from ...runtime.graph.introspection import kinds_of
from .reach import CellReach

_DRAWS = re.compile(
    r"\w*(rand|shuffle|permutation|rng_state)\w*|(re?)?sample|choices?|integers|[gs]et_?state|dropout\w*"
    r"|(trunc_|xavier_|kaiming_)?(normal|uniform)_?|gauss|bernoulli_?|(multi|bi)nomial|poisson|exponential_?"
)
_IN_A_RANDOM_MODULE = re.compile(r"(.*\.)?random\.(?!default_rng|seed)[a-z]\w*")
_ITERATIONS = (ast.For, ast.comprehension, ast.Starred, ast.Assign)
_DRAWS_FROM = {
    "numpy.random": re.compile(r"fit(_transform|_predict)?|train_test_split|cross_val\w+|make_\w+|rvs"),
    "torch": re.compile(r"generate|reset_parameters|from_pretrained|DataLoader|(Transformer|Multihead)\w*"),
}
_SEEDS = {
    "random": re.compile(r"random\.seed"),
    "numpy.random": re.compile(r"(np|numpy)\.random\.seed"),
    "torch": re.compile(r"(torch\.(random\.)?)?manual_seed"),
}
_SEEDS_ALL = re.compile(r"(.*\.)?(set_(random_)?seeds?|seed_(everything|all))")


def seeded_by(reach: CellReach) -> set[str]:
    """Returns the libraries whose generators the cell is certain to seed."""
    calls = (each.value for each in reach.code.body if isinstance(each, ast.Expr))
    names = [dotted_name(call.func) or "" for call in calls if isinstance(call, ast.Call)]
    if any(map(_SEEDS_ALL.fullmatch, names)):
        return set(GENERATORS)
    return {library for library, pattern in _SEEDS.items() if any(map(pattern.fullmatch, names))}


def draws_from(reach: CellReach, libraries: Collection[str]) -> bool:
    if not libraries:
        return False
    nodes = list(ast.walk(reach.code))
    calls = [node.func for node in nodes if isinstance(node, ast.Call) and not _has_own_generator(node)]
    if any(_IN_A_RANDOM_MODULE.fullmatch(dotted_name(each) or "") for each in calls):
        return True
    classes = (reach.namespace.get(each.id) for each in calls if isinstance(each, ast.Name))
    makes_a_module = any(isinstance(each, type) and "torch.Module" in kinds_of(each) for each in classes)
    words = {getattr(each, "attr", getattr(each, "id", "")) for each in calls}
    may_iterate = words - {"len", "print"} or any(isinstance(node, _ITERATIONS) for node in nodes)
    # An instance's constructor is reachable but has run already, so it counts only if the cell calls it.
    functions = (
        code
        for code in reach.functions
        if code.co_name != "__init__" or code.co_qualname.removesuffix(".__init__") in words
    )
    words |= {name for code in functions for name in code.co_names}
    patterns = [_DRAWS, *(_DRAWS_FROM[library] for library in libraries if library in _DRAWS_FROM)]
    if any(pattern.fullmatch(word) for pattern in patterns for word in words):
        return True
    layers = getattr(sys.modules.get("torch.nn"), "__dict__", {})
    makes_a_layer = any(hasattr(layers.get(word), "reset_parameters") for word in words)
    uses_a_loader = bool(may_iterate) and any("torch.DataLoader" in kinds_of(cls) for cls in reach.classes)
    return "torch" in libraries and (makes_a_module or makes_a_layer or uses_a_loader)


def _has_own_generator(call: ast.Call) -> bool:
    given = (each.value for each in call.keywords if each.arg in ("random_state", "generator"))
    return any(ast.unparse(each) != "None" for each in given)
