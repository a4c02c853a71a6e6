"""Offers a pool's accelerator, count and machine as three lists in which every choice is valid."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

from ...backends import MachineType
from ...backends.base import SupportsCatalogue
from ...spec import Pool
from ...spec.accelerator import Accelerator
from ...spec.flags import flags_of
from .draft import Draft

ACCELERATOR, MACHINE = flags_of(Pool)["accelerator"], flags_of(Pool)["machine"]


@dataclass(frozen=True)
class Choice:
    options: dict[str, str]  # labels by value
    chosen: str

    def __post_init__(self) -> None:
        # Always list the chosen value, since settings may name one that the catalogue lacks.
        self.options.setdefault(self.chosen, self.chosen)


class MachinePicker:
    """Chooses a machine type. The accelerator narrows the counts, and the two together narrow the types."""

    def __init__(self, draft: Draft, role: str) -> None:
        self._draft, self._role = draft, role
        backend = draft.inherited.backend
        self.machine_types = backend.catalogue(role) if isinstance(backend, SupportsCatalogue) else ()

    def accelerators(self) -> Choice:
        kinds = {each.accelerator.type if each.accelerator else "" for each in self.machine_types}
        ordered = sorted(kinds, key=lambda kind: (kind.startswith("TPU"), kind))
        chosen = self._accelerator()
        return Choice({kind: kind or "None" for kind in ordered}, chosen.type if chosen else "")

    def counts(self) -> Choice:
        if not (chosen := self._accelerator()):
            return Choice({"0": "0"}, "0")
        return Choice({str(count): str(count) for count in self._counts(chosen.type)}, str(chosen.count))

    def machines(self) -> Choice:
        # A flag can replace the machine that the settings name, but can't unset it.
        automatic = {} if self._draft.fallback(MACHINE, self._role) else {"": "Automatic"}
        fitting = {
            each.machine: f"{each.machine} ({each.size})" if each.size else each.machine
            for each in self._machines_with(self._accelerator())
        }
        return Choice(automatic | fitting, self._machine())

    def pick_accelerator(self, kind: str) -> None:
        count = int(self.counts().chosen)
        nearest = min(self._counts(kind), key=lambda offered: abs(offered - count), default=count)
        self._pick(Accelerator(kind, nearest) if kind else None)

    def pick_count(self, count: str) -> None:
        self._pick(Accelerator(self.accelerators().chosen, int(count)))

    def pick_machine(self, machine: str) -> None:
        same = machine == self._draft.fallback(MACHINE, self._role)
        self._draft.set(MACHINE, "" if same else machine, self._role)

    def _pick(self, accelerator: Accelerator | None) -> None:
        same = accelerator == _unless_none(self._draft.fallback(ACCELERATOR, self._role))
        self._draft.set(ACCELERATOR, "" if same else str(accelerator or "none"), self._role)
        fitting = [each.machine for each in self._machines_with(accelerator)]
        if fitting and self._machine() not in ("", *fitting):
            fallback = self._draft.fallback(MACHINE, self._role) or ""
            self.pick_machine(fallback if fallback in ("", *fitting) else fitting[0])

    def _machine(self) -> str:
        return str(self._draft.typed(MACHINE, self._role) or self._draft.fallback(MACHINE, self._role) or "")

    def _accelerator(self) -> Accelerator | None:
        given = self._draft.fallback(ACCELERATOR, self._role)
        with contextlib.suppress(ValueError):  # the text may be for another backend; `review` reports errors
            given = ACCELERATOR.convert(self._draft.typed(ACCELERATOR, self._role) or "")
        if given:
            return _unless_none(given)
        machine = self._machine()  # a machine type may imply its accelerator
        return next((each.accelerator for each in self.machine_types if each.machine == machine), None)

    def _machines_with(self, accelerator: Accelerator | None) -> list[MachineType]:
        return [each for each in self.machine_types if each.accelerator == accelerator]

    def _counts(self, kind: str) -> list[int]:
        offered = (each.accelerator for each in self.machine_types)
        return sorted({each.count for each in offered if each and each.type == kind})


def _unless_none(accelerator: Accelerator | None) -> Accelerator | None:
    return accelerator if accelerator and accelerator.count else None
