"""The kernel's objects as they went into a job, kept so that its changes can be applied to them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ...capture import Captured
from ...runtime.changes.baseline import Baseline, Token
from ...runtime.changes.summary import Summary
from ...runtime.graph.reach import is_constant, walk
from ...runtime.loader import VALUES
from ...runtime.settings import generator_states


class Originals:
    def __init__(self, captured: Captured, bundle: Path) -> None:
        shipped = captured.shipped
        self.variables = {name: value for name, value in captured.variables.items() if not is_constant(value)}
        self._in_use = dict(self.variables)
        self.generators = {state[0]: state for state in generator_states()}
        self.baseline = Baseline(captured.originals, shipped.fixed if shipped else ())
        self.baseline.take(shipped.elements(bundle / VALUES) if shipped else {})
        for name in captured.manifest["own_modules"]:
            self.baseline.take_module(name)

    def held_by(self, names: Collection[str]) -> set[Token]:
        values = (self.variables[name] for name in names if name in self.variables)
        tokens = self.baseline.tokens
        return {tokens[key] for key in walk(values, self.baseline.modules) if key in tokens}

    def tokens_of(self, summary: Summary, key: str) -> set[Token]:
        group = summary.groups[key]
        known = (token for token in (*group.tokens, *group.replaced) if token in self.baseline.objects)
        return set(map(self.baseline.own_token, known))

    def changed_here(self, summary: Summary, groups: Collection[str]) -> list[str]:
        """Returns the groups that belong to a variable which has been changed in the kernel too."""
        # A dataset may fill a cache when it is looked at, and that must not cost its holder the job's work.
        unchanged = self.held_by(self.variables.keys() - set(summary.changed)) if groups else set()
        holders = {name for key in groups for name in summary.groups[key].holders}
        held = {name: self.held_by([name]) - unchanged for name in holders}
        own = {key: self.tokens_of(summary, key) for key in groups}
        changed = self.baseline.changes(set().union(*held.values(), *own.values())).tokens
        touched = {name for name in holders if held[name] & changed}
        return [
            key for key in groups if own[key] & changed or touched.intersection(summary.groups[key].holders)
        ]

    def note_bound(self, namespace: Mapping[str, Any], names: Collection[str]) -> None:
        """The job's own rebinding of a variable is no sign that the user has let go of its objects."""
        self._in_use = {
            name: namespace.get(name) if name in names else value for name, value in self._in_use.items()
        }

    def are_still_in_use(self, namespace: Mapping[str, Any], holders: Collection[str]) -> bool:
        """Whether the user still has them. `holders` are the variables that the job changed in place."""
        return all(
            namespace.get(name) is value or (name not in holders and namespace.get(name) is not None)
            for name, value in self._in_use.items()
        )
