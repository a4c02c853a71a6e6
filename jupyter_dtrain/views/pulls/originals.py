"""Keeps the kernel's objects that went into a job, so that the job's changes can be applied to them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ...capture import Captured
from ...capture.effects.prediction import is_input
from ...runtime.changes.baseline import Baseline, Token
from ...runtime.changes.library_settings import generator_states
from ...runtime.changes.process_settings import ProcessSettings
from ...runtime.changes.summary import Summary
from ...runtime.graph.reducers.mapped_files import file_of
from ...runtime.graph.walking import is_constant, walk
from ...runtime.protocol.manifest import VALUES


class Conflicts(NamedTuple):
    groups: list[str]
    minor: set[Token]  # changed inputs, which are skipped without blocking their variables


class Originals:
    def __init__(self, captured: Captured, bundle: Path) -> None:
        shipped = captured.shipped
        self.variables = {name: value for name, value in captured.variables.items() if not is_constant(value)}
        self._in_use, self._foreseen = dict(self.variables), set(captured.effects.objects)
        self.generators = {state[0]: state for state in generator_states()}
        self.settings = ProcessSettings(captured.effects.settings)
        self.baseline = Baseline(captured.originals, shipped.fixed if shipped else ())
        self.baseline.take(shipped.elements(bundle / VALUES) if shipped else {})
        memories = self.baseline.memories
        without_elements = memories.keys() & (shipped.compacted if shipped else ())
        self.baseline.in_files = {token for token in without_elements if file_of(memories[token].value)}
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

    def conflicts(self, summary: Summary, groups: Collection[str]) -> Conflicts:
        """Finds the groups that the job changed and whose variables the kernel has changed too."""
        if not groups:
            return Conflicts([], set())
        # Merely using a dataset or a tokenizer may change it. That must not block the job's other changes.
        inputs = walk(each for each in self.baseline.objects.values() if is_input(each))
        minor = {
            self.baseline.tokens[key] for key in inputs.keys() & self.baseline.tokens.keys() - self._foreseen
        }
        others = minor | self.held_by(self.variables.keys() - set(summary.changed))
        held = {name: self.held_by([name]) - others for name in summary.variables_of(groups)}
        own = {key: self.tokens_of(summary, key) for key in groups}
        changed = self.baseline.changes(set().union(*held.values(), *own.values())).tokens
        touched = {name for name in held if held[name] & changed}
        serious = (
            key for key in groups if own[key] & changed - minor or touched & {*summary.groups[key].holders}
        )
        return Conflicts(list(serious), changed & minor)

    def note_bound(self, namespace: Mapping[str, Any], names: Collection[str]) -> None:
        """Records variables that a pull rebound, so that they don't count as dropped by the user."""
        self._in_use = {
            name: namespace.get(name) if name in names else value for name, value in self._in_use.items()
        }

    def are_still_in_use(self, namespace: Mapping[str, Any], holders: Collection[str]) -> bool:
        """Returns whether the variables are still bound, and those in `holders` to the same objects."""
        return all(
            namespace.get(name) is value or (name not in holders and namespace.get(name) is not None)
            for name, value in self._in_use.items()
        )
