"""Builds the widgets for one pool."""

from __future__ import annotations

from collections.abc import Callable
from html import escape
from typing import Any

import ipywidgets as widgets

from .draft import Draft
from .fields import Changed, Field, Fold, Menu, box, button, heading
from .machine_picker import MachinePicker
from .review import Review

_IN_FRONT = ("replicas", "accelerator", "machine", "procs")
_LABELS = {"replicas": "Nodes", "procs": "Processes", "cpus": "Cores"}


class PoolCard:
    def __init__(self, draft: Draft, role: str, changed: Changed, remove: Changed) -> None:
        self._role, self._changed = role, changed
        self._picker = MachinePicker(draft, role)
        self._menus: list[tuple[Menu, Callable[[], Any]]] = []
        flags = {each.name: each for each in draft.pool_fields(role)}

        def field(name: str) -> Any:
            made = Field(draft, flags[name], changed, role, _LABELS.get(name, name.capitalize())).widget
            return made.add_class("dtrain-panel-wide") if name == "procs" else made

        front = []
        for name in (name for name in _IN_FRONT if name in flags):
            front += (self._lists(name) if self._picker.machine_types else []) or [field(name)]
        rest = [name for name in flags if name not in _IN_FRONT]
        self._outcome = widgets.HTML()
        buttons = [] if role == "primary" else [button(f"Remove {role}", remove)]
        bar = box("bar", heading(role.replace("-", " ").capitalize()), self._outcome, *buttons)
        folds = [Fold(f"more for {role}", lambda: list(map(field, rest))).widget] if rest else []
        self.widget = box("pool", bar, box("grid", *front), *folds)

    def show(self, review: Review) -> None:
        for menu, choice in self._menus:
            menu.show(choice())
        filled = next((pool for pool in review.pools if pool.role == self._role), None)
        parts = [filled.machine, filled.accelerator, filled.topology] if filled else []
        node = ", ".join(str(part) for part in parts if part and str(part) != "none")
        text = f"{filled.replicas} × {node}" if filled and node else ""
        self._outcome.value = f'<div class="dtrain-panel-hint">{escape(text)}</div>'

    def _lists(self, name: str) -> list[Any]:
        picker = self._picker
        if name == "accelerator":
            return [
                self._list("Accelerator", picker.accelerators, picker.pick_accelerator),
                self._list("Count", picker.counts, picker.pick_count),
            ]
        if name == "machine":
            return [
                self._list("Machine", picker.machines, picker.pick_machine).add_class("dtrain-panel-wide")
            ]
        return []

    def _list(self, label: str, choice: Callable[[], Any], pick: Callable[[str], None]) -> Any:
        def picked(value: str) -> None:
            pick(value)
            self._changed()

        menu = Menu(label, picked, self._role)
        self._menus.append((menu, choice))
        return box("field", menu.widget)
