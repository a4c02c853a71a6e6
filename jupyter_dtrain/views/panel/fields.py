"""Builds the widget for any flag, and the form's other small parts."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from html import escape
from typing import Any

import ipywidgets as widgets

from ...card import format_limit
from ...spec.flags import Flag
from ...spec.values import Range, format_size
from .draft import Draft
from .machine_picker import Choice

Changed = Callable[[], None]


def box(style: str, *children: Any) -> Any:
    return widgets.Box(children).add_class(f"dtrain-panel-{style}")


def heading(text: str) -> Any:
    return widgets.HTML(
        f'<div class="dtrain-panel-heading" role="heading" aria-level="3">{escape(text)}</div>'
    )


def button(label: str, action: Changed) -> Any:
    made = widgets.Button(description=label)
    made.on_click(lambda _: action())
    return made


def labelled(label: str, role: str = "") -> dict[str, Any]:
    """Returns a widget's label settings. The hidden role lets a screen reader tell pools' fields apart."""
    unseen = f'<span class="dtrain-panel-unseen">{escape(role)} </span>' if role else ""
    return {"description": unseen + escape(label), "description_allow_html": True}


def close(widget: Any) -> None:
    """Closes a widget and all its parts, which would otherwise live as long as the kernel."""
    for part in (*getattr(widget, "children", ()), *filter(None, [getattr(widget, "style", None)])):
        close(part)
    if hasattr(widget, "layout"):
        widget.layout.close()
    widget.close()


class Menu:
    """Wraps a dropdown, and reports only the changes that the user makes."""

    def __init__(self, label: str, picked: Callable[[str], None], role: str = "") -> None:
        self.widget = widgets.Dropdown(**labelled(label, role))
        self._showing = False

        def changed(change: Any) -> None:
            if not self._showing:
                picked(change.new)

        self.widget.observe(changed, "value")

    def show(self, choice: Choice) -> None:
        options = tuple((label, value) for value, label in choice.options.items())
        self._showing = True
        try:
            if self.widget.options != options:
                self.widget.options = options
            self.widget.value = choice.chosen
        finally:
            self._showing = False


class Field:
    """Edits one flag. Until something is typed, it shows the inherited value as a placeholder."""

    def __init__(self, draft: Draft, flag: Flag, changed: Changed, role: str = "", label: str = "") -> None:
        self._flag, self._role = flag, role
        self.input = _input(flag, draft.typed(flag, role), draft.fallback(flag, role), role, label)
        self._hint = widgets.HTML()
        # A dropdown already shows its choices, so keep only the "Default:" part of its help.
        is_list = isinstance(self.input, widgets.Dropdown)
        self._help = "".join(flag.help.partition("Default:")[1:]) if is_list else flag.help
        self.widget = box("field", self.input, self._hint)
        self.show_problems(())

        def typed(change: Any) -> None:
            draft.set(flag, change.new, role)
            changed()

        self.input.observe(typed, "value")

    def show_problems(self, problems: Sequence[str]) -> None:
        starts = (f"--{self._flag.name} ", f"--{self._flag.name}:")
        own = [] if self._role else [each for each in problems if each.startswith(starts)]
        style, text = ("dtrain-panel-wrong", f"✕ {own[0]}") if own else ("dtrain-panel-hint", self._help)
        self._hint.value = f'<div class="{style}">{escape(text)}</div>'


class Fold:
    """Hides content, and builds it when first opened. An `Accordion` can't be opened by keyboard."""

    def __init__(self, title: str, make: Callable[[], Sequence[Any]], *, opened: bool = False) -> None:
        self._title, self._make = title, make
        self._button, self._content = button("", self.toggle).add_class("dtrain-panel-fold"), box("grid")
        self.widget = box("stack", self._button, self._content)
        self._show(opened)

    def toggle(self) -> None:
        self._show(not self.opened)

    def _show(self, opened: bool) -> None:
        self.opened = opened
        self._content.children = self._content.children or (self._make() if opened else ())
        self._content.layout.display = None if opened else "none"
        self._button.description = f"{'Hide' if opened else 'Show'} {self._title}"
        self._button.icon = "caret-down" if opened else "caret-right"


def _input(flag: Flag, typed: Any, fallback: Any, role: str, label: str) -> Any:
    named = labelled(label or f"--{flag.name}", role)
    if flag.kind == "switch":
        return widgets.Checkbox(bool(fallback if typed is None else typed), indent=False, **named)
    shown = _shown(flag, fallback)
    if flag.choices and not role:  # the choices of a pool's flags are only suggestions
        options = [
            (f"Default: {shown}" if shown else "Default", ""),
            *((each, each) for each in flag.choices),
        ]
        return widgets.Dropdown(options=options, value=typed or "", **named)
    if flag.repeats:
        return widgets.Textarea(typed or "", placeholder=shown or f"{flag.metavar}, one a line", **named)
    # A backend may run the --python interpreter, so never pass on a half-typed path.
    live = flag.name != "python"
    return widgets.Text(typed or "", placeholder=shown or flag.metavar, continuous_update=live, **named)


def _shown(flag: Flag, value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, Mapping | tuple):  # only a mapping's keys: its values may be secret
        return ", ".join(map(str, value))
    if flag.private:
        return "As in the settings"
    if flag.metavar.startswith("SIZE"):
        amounts = dict.fromkeys((value.request, value.limit)) if isinstance(value, Range) else [value]
        return ":".join(map(format_size, amounts))
    return format_limit(value) if flag.metavar == "DURATION" else str(value)
