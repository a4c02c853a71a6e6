"""Decides whether DDP may search for unused parameters, which are fine in one process and an error in DDP."""

from __future__ import annotations

from typing import Any

from ...graph.introspection import is_users

_SWITCHES = ("gradient_checkpointing", "activation_checkpointing", "grad_checkpointing")
_FUNCTIONS = {"checkpoint", "checkpoint_sequential"}  # of `torch.utils.checkpoint`


def can_search(model: Any) -> bool:
    """Returns False if the model recomputes activations, which may hide the parameters that it uses."""
    parts = list(model.modules()) if hasattr(model, "modules") else []
    if any(vars(part).get(name) is True for part in parts for name in _SWITCHES):
        return False
    classes = filter(is_users, {cls for part in parts for cls in type(part).__mro__})
    codes = (getattr(member, "__code__", None) for cls in classes for member in vars(cls).values())
    return not any(_is_reentrant(code) for code in codes if code)


def _is_reentrant(code: Any) -> bool:
    """Tells whether the function seems to call `checkpoint` without `use_reentrant=False`."""
    keywords = {name for each in code.co_consts if type(each) is tuple for name in each}
    turns_off = "use_reentrant" in keywords and not any(each is True for each in code.co_consts)
    return not (turns_off or _FUNCTIONS.isdisjoint(code.co_names))
