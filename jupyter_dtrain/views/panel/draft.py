"""Holds what has been chosen in the panel. Like flags, those choices override a profile and the defaults."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterable, Iterator
from typing import Any

from ... import backends
from ...backends.base import OPTIONAL_FLAGS
from ...client.backend_config import BackendConfig, config_files, make_backend_config
from ...errors import DTrainError
from ...spec import JobSpec, Pool, layers
from ...spec.flags import Flag, flags_of
from ...spec.pool import ROLES, Shape, format_keys

Typed = str | bool
Flags = dict[str, Typed | list[str]]  # values by flag name, as the magic's line would give them

_SHAPE = flags_of(Shape).keys() - {"image"}  # --image applies to more than the primary and workers


class Draft:
    inherited: BackendConfig  # the job as it would be with nothing typed

    def __init__(self, namespace: dict[str, Any], backend: str = "", profile: str = "") -> None:
        self.namespace = namespace
        self.choose_profile(profile, backend)

    def choose_profile(self, profile: str, backend: str = "") -> None:
        """Discards all choices, so that the profile shows as it is."""
        self.inherited = self._inherit(backend, profile)
        self.profile, self._backend = profile, backend
        self._settings: dict[str, Typed] = {}
        self._options: dict[str, dict[str, Typed]] = {}  # by backend, since --address differs for each
        self._pools: dict[str, dict[str, Typed]] = {}
        self._wanted: dict[str, bool] = {}  # by role: True if its pool was added, False if removed

    def choose_backend(self, backend: str) -> None:
        """Switches backend. Unsupported flags are hidden, but keep their values for other backends."""
        self.inherited = self._inherit(backend, self.profile)
        self._backend = backend
        for keys in self._pools.values():
            keys.pop("machine", None)

    def reload_settings(self) -> bool:
        """Reloads the settings. Returns whether they changed, as by `%config` or an edit to dtrain.toml."""
        old = self.inherited
        with contextlib.suppress(DTrainError):  # `review` reports the error
            self.inherited = self._inherit(self._backend, self.profile)
        return (old.spec, old.control.profile) != (self.inherited.spec, self.inherited.control.profile)

    def _inherit(self, backend: str, profile: str) -> BackendConfig:
        given = layers.Layer({"backend": backend or None, "profile": profile or None})
        if profile:
            config_files().profile(profile)
        # Discard the problems, since `review` reports them.
        return make_backend_config(given, self.namespace, [])

    @property
    def backend(self) -> str:
        return self.inherited.spec.backend

    def option_fields(self) -> list[Flag]:
        """Returns the backend's flags, except credentials, since a notebook can save its widgets' values."""
        return [each for each in flags_of(self.inherited.backend.Options).values() if not each.credential]

    def job_fields(self) -> list[Flag]:
        elsewhere = {"backend", "nodes", "pool", "options", *_SHAPE}
        return self._supported(each for each in flags_of(JobSpec).values() if each.name not in elsewhere)

    def pool_fields(self, role: str) -> list[Flag]:
        fixed = ("role", "replicas") if role == "primary" else ("role",)
        return self._supported(each for each in flags_of(Pool).values() if each.name not in fixed)

    def _supported(self, flags: Iterable[Flag]) -> list[Flag]:
        ignored = OPTIONAL_FLAGS - self.inherited.backend.supported_flags
        return [each for each in flags if each.field not in ignored]

    def typed(self, flag: Flag, role: str = "") -> Typed | None:
        """Returns what was typed for a flag of the job or, given a role, of that role's pool."""
        return self._holder(flag, role).get(flag.name)

    def fallback(self, flag: Flag, role: str = "") -> Any:
        """Returns the parsed value that applies while nothing is typed."""
        if role:
            return getattr(self._inherited_pool(role), flag.field)
        is_option = flag in self.option_fields()
        return getattr(self.inherited.backend.options if is_option else self.inherited.spec, flag.field)

    def set(self, flag: Flag, value: Typed, role: str = "") -> None:
        value = value.strip() if isinstance(value, str) else value
        if value == "" or (isinstance(value, bool) and value == bool(self.fallback(flag, role))):
            self._holder(flag, role).pop(flag.name, None)
        else:
            self._holder(flag, role)[flag.name] = value

    def _holder(self, flag: Flag, role: str) -> dict[str, Typed]:
        if role:
            return self._pools.setdefault(role, {})
        return self._options.setdefault(self.backend, {}) if flag in self.option_fields() else self._settings

    def roles(self) -> list[str]:
        inherited, possible = self._inherited_roles(), self.inherited.backend.roles
        return [role for role in ROLES if role in possible and self._wanted.get(role, role in inherited)]

    def spare_roles(self) -> list[str]:
        return [role for role in ROLES if role in self.inherited.backend.roles and role not in self.roles()]

    def add_pool(self, role: str) -> None:
        """Adds a pool. New workers start with the primary's settings."""
        self._pools[role] = dict(self._pools.get("primary", {})) if role == "worker" else {}
        self._wanted[role] = True

    def remove_pool(self, role: str) -> None:
        self._wanted[role] = False

    def _inherited_roles(self) -> frozenset[str]:
        return frozenset(each.role for each in self.inherited.spec.resolved_pools())

    def _inherited_pool(self, role: str) -> Pool:
        spec = self.inherited.spec
        if role not in self._inherited_roles():
            spec = spec.replace(pools=(*spec.pools, Pool(role, 1)))
        return next(each for each in spec.resolved_pools() if each.role == role)

    def flags(self) -> Flags:
        found: Flags = {"backend": self._backend, "profile": self.profile}
        found = {name: value for name, value in found.items() if value} | self._shape()
        for flag in (*self.option_fields(), *self.job_fields()):
            if (value := self.typed(flag)) is not None:
                lines = [line.strip() for line in str(value).splitlines() if line.strip()]
                found[flag.name] = lines if flag.repeats else value
        return found

    def unwritable(self) -> Iterator[str]:
        """Yields a problem for each value that a field accepts but a magic's line can't express."""
        for role, keys in self._pool_keys().items():
            for key in (key for key, value in keys.items() if "," in str(value)):
                yield f"--pool {role}: {key} can't hold a comma."
        for name, value in self.flags().items():
            items = value if isinstance(value, list) else [value]
            if any(len(str(each).splitlines()) > 1 for each in items):
                yield f"--{name}: expected one line."

    def spec(self) -> JobSpec:
        """Returns the profile merged with what was typed. Defaults are omitted, so they stay the weakest."""
        files = copy.copy(config_files())
        files.defaults = []
        given = layers.Layer({**self.flags(), "backend": self.backend})
        return layers.resolve(given, {}, files, {}, backends.all_flags, []).spec

    def _pool_keys(self) -> dict[str, dict[str, Typed]]:
        found: dict[str, dict[str, Typed]] = {}
        for role in ROLES:
            was_there = role in self._inherited_roles()
            if role in self.roles():
                typed = {each.name: self.typed(each, role) for each in self.pool_fields(role)}
                replicas = typed.pop("replicas", None) or (None if was_there else "1")
                keys = {"replicas": replicas, **typed}
                found[role] = {key: value for key, value in keys.items() if value is not None}
            elif was_there:
                found[role] = {"replicas": "0"}
        return found

    def _shape(self) -> Flags:
        """Returns the pools as shape flags if the primary and the workers are alike, or else as --pool."""
        pools, found = self._pool_keys(), Flags()
        primary, workers = pools.get("primary", {}), dict(pools.get("worker", {}))
        count = str(workers.pop("replicas", ""))
        alike = workers == primary or "worker" not in self.roles()
        countable = not count or (count.isdecimal() and len(count) < 4)
        if alike and countable and primary.keys() <= _SHAPE and not self.inherited.spec.pools:
            found = {"nodes": str(int(count) + 1)} if count else {}
            found |= primary
            pools = {role: keys for role, keys in pools.items() if role not in ("primary", "worker")}
        if rest := [format_keys({"role": role, **keys}) for role, keys in pools.items() if keys]:
            found["pool"] = rest
        return found
