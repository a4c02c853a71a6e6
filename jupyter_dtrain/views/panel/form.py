"""Assembles the panel's widgets into one form, which is also the live spec that `--as` binds."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import ipywidgets as widgets

from ... import backends
from ...client.backend_config import config_files
from ...errors import DTrainError, Refused
from ...spec import JobSpec
from ...spec.flags import Flag, flags_of
from ...spec.layers import LiveSpec
from . import markup
from .draft import Draft
from .fields import Field, Fold, Menu, box, button, close, labelled
from .machine_picker import Choice
from .pools import PoolCard
from .profiles import save_profile
from .review import Review, review

_IN_FRONT = ("framework", "staging")


class Form(LiveSpec):
    def __init__(self, start: dict[str, Any], namespace: dict[str, Any]) -> None:
        self.start = start
        self._draft = Draft(namespace, start.get("backend", ""), start.get("profile", ""))
        self._review = Review()
        self._cards: dict[str, PoolCard] = {}
        self._fields: list[Field] = []
        self._folds: list[Fold] = []

        self._backend = Menu("Backend", lambda name: self._choose(self._draft.choose_backend, name))
        self._profile = Menu("Profile", lambda name: self._choose(self._draft.choose_profile, name))
        self._role = Menu("Role", lambda role: None)
        self._add = button("Add pool", self._add_pool)
        self._name = widgets.Text(self._draft.profile, placeholder="NAME", **labelled("Save as profile"))
        self._summary, self._request, self._error, self._saved = (widgets.HTML() for _ in range(4))
        self._top, self._pools, self._settings = box("grid"), box("stack"), box("stack")
        self._choosers = box("field", self._backend.widget), box("field", self._profile.widget)
        self.widget = box(
            "stack",
            widgets.HTML(markup.style()).add_class("dtrain-panel-unseen"),
            self._top,
            self._error,
            self._pools,
            box("row", self._role.widget, self._add),
            self._settings,
            box("verdict", self._summary, Fold("the request", lambda: [self._request]).widget),
            box("row", self._name, button("Save", self._save)),
            self._saved,
        ).add_class("dtrain-panel")
        self._rebuild()

    def current(self) -> JobSpec:
        self.refresh()
        if problems := self._review.problems:
            raise Refused("--spec: the panel shows what to fix first. " + " ".join(problems))
        return self._draft.spec()

    def __repr__(self) -> str:
        return f"<live spec: {review(self._draft).line or 'not valid yet'}>"

    def refresh(self) -> None:
        if self._draft.reload_settings():
            self._rebuild()
            return
        self._review = review(self._draft)
        self._summary.value = markup.summary(self._review, self.start.get("name"))
        self._request.value = markup.request(self._review)
        self._error.value = self._saved.value = ""
        for card in self._cards.values():
            card.show(self._review)
        for field in self._fields:
            field.show_problems(self._review.problems)
        self._backend.show(Choice({name: name for name in backends.installed()}, self._draft.backend))
        default = not self._draft.profile and self._draft.inherited.control.profile
        profiles = {"": f"Default: {default}" if default else "None"} | {name: name for name in _profiles()}
        self._profile.show(Choice(profiles, self._draft.profile))

    def _choose(self, choose: Callable[[str], None], name: str) -> None:
        profile = self._draft.profile
        try:
            choose(name)
        except DTrainError as error:
            self.refresh()
            self._error.value = markup.message(str(error), wrong=True)
            return
        if self._draft.profile != profile:
            self._name.value = self._draft.profile
        self._rebuild()

    def _rebuild(self) -> None:
        """Rebuilds everything but the two dropdowns on top, one of which has the focus."""
        draft, old = self._draft, (*self._top.children[2:], *self._pools.children, *self._settings.children)
        self._cards, self._fields = {}, []
        front = [each for each in draft.job_fields() if each.name in _IN_FRONT]
        rest = [each for each in draft.job_fields() if each.name not in _IN_FRONT]
        opened = [fold.opened for fold in self._folds] or [False, False]
        self._folds = [
            Fold(f"the {draft.backend} backend's settings", self._option_widgets, opened=opened[0]),
            Fold("the job's other settings", lambda: self._widgets(rest), opened=opened[1]),
        ]
        self._top.children = (*self._choosers, *self._widgets(front, plain_label=True))
        self._settings.children = [fold.widget for fold in self._folds]
        self._show_pools()
        for widget in old:
            close(widget)

    def _widgets(self, flags: Iterable[Flag], *, plain_label: bool = False) -> list[Any]:
        fields = [
            Field(self._draft, each, self.refresh, label=each.name.title() if plain_label else "")
            for each in flags
        ]
        for field in fields:
            field.show_problems(self._review.problems)
        self._fields += fields
        return [field.widget for field in fields]

    def _option_widgets(self) -> list[Any]:
        credentials = [
            widgets.HTML(markup.hint(f"--{each.name} is secret, so it has no field. Set ${each.credential}."))
            for each in flags_of(self._draft.inherited.backend.Options).values()
            if each.credential
        ]
        return [*self._widgets(self._draft.option_fields()), *credentials]

    def _show_pools(self) -> None:
        self._cards = {role: self._cards.get(role) or self._card(role) for role in self._draft.roles()}
        self._pools.children = [card.widget for card in self._cards.values()]
        spare = self._draft.spare_roles()
        self._role.show(Choice({role: role for role in spare}, spare[0] if spare else ""))
        self._add.disabled = not spare
        self.refresh()

    def _card(self, role: str) -> PoolCard:
        def remove() -> None:
            self._draft.remove_pool(role)
            self._show_pools()
            self._role.widget.focus()
            close(card.widget)

        card = PoolCard(self._draft, role, self.refresh, remove)
        return card

    def _add_pool(self) -> None:
        if self._role.widget.value:
            self._draft.add_pool(self._role.widget.value)
            self._show_pools()

    def _save(self) -> None:
        self.refresh()
        try:
            done = save_profile(self._draft, self._name.value)
        except DTrainError as error:
            self._saved.value = markup.message(str(error), wrong=True)
        else:
            self._rebuild()
            self._saved.value = markup.message(done)


def _profiles() -> list[str]:
    try:
        return list(config_files().profiles)
    except Refused:  # `review` reports the error
        return []
