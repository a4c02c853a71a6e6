"""Chooses the environment variables that travel, and whether each is stored in the bundle or passed."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase

from ...runtime.graph.reducers.generated import annotations_of
from ...runtime.graph.value_paths import Secrets
from ...runtime.protocol.environment import (
    belongs_to_kernel,
    belongs_to_machine,
    hides_a_secret,
    is_network_setting,
    is_plainly_secret,
    looks_secret,
    set_by_library,
)
from ...storage.schemes import SCHEMES
from ..code.env_reads import Reads, variables_set_in
from ..collector import Collector
from ..files import dotenv_files
from ..findings import PassedVariable
from ..kernel.environment import changed_variables, is_served_by_kernel, leads_to_kernel
from ..programs import Options
from ..validation import texts_of_settings
from . import trackers
from .library_variables import read_by_libraries

# Libraries set these variables for the kernel's process group or cluster, which the job does not join.
_CLUSTER_VARIABLES = re.compile(
    r"((LOCAL|NODE|GROUP)_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TF_CONFIG"
    r"|RAY_(ADDRESS|API_SERVER_ADDRESS|AUTH_MODE)|DASK_SCHEDULER_ADDRESS"
)
_MIN_PATTERN_LENGTH = 3  # known characters that a computed name needs, to count as named


class VariableSelection:
    def __init__(self, collector: Collector, options: Options) -> None:
        self._collector, self._options, self._findings = collector, options, collector.findings
        self._cells = list(collector.history.texts)
        # Maps each variable to whether a cell took its value from a password prompt or a secret store.
        self._set_by_cells = {
            name: asks for text in self._cells for name, asks in variables_set_in(text).items()
        }
        self._in_files = set(collector.dotenv_entries)
        self._values = dict(os.environ)
        self._load_the_jobs_files()

    def select(self) -> dict[str, str]:
        """Returns the variables that cells set by name, for the bundle. The others go into the findings."""
        by_cell, others = self._candidates()
        reads = self._reads() if by_cell or others else Reads()
        named = {name for name in by_cell | others if self._is_named(name, reads)}
        by_cell = {name for name in by_cell if name in named or not belongs_to_kernel(name)}
        others = {name for name in others - named if self._is_from_file(name) or not set_by_library(name)}
        reasons = dict.fromkeys(self._read_indirectly(others, reads), "the job may read it")
        reasons |= dict.fromkeys(by_cell, "set in a cell") | dict.fromkeys(named, "the code reads it")
        if unread := sorted(filter(self._is_from_file, others - reasons.keys())):
            self._findings.held_back.append(f"${', $'.join(unread)} (not read by the job)")

        uses_mlflow = "mlflow" in self._collector.modules.packages or "MLFLOW_EXPERIMENT_ID" in reasons
        stored = trackers.mlflow_store(self._collector) if uses_mlflow else {}
        for name in sorted(reasons.keys() - stored.keys()):
            value, is_secret = self._values[name], self._is_secret(name, name in by_cell)
            if is_secret and not self._may_pass_secret(name, name in named, name in by_cell):
                self._hold_back(name)
                continue
            if name in by_cell and not is_secret:
                stored[name] = value
            else:
                is_required = name in named and name not in reads.own and _is_surely_read(name, reads)
                passed = PassedVariable(name, value, is_secret, is_required, reasons[name])
                self._findings.passed.append(passed)
            if not is_secret:
                self._collector.files.mention(value, f"${name}")
            if is_served_by_kernel(value):
                self._findings.warnings.append(
                    f"${name} leads to a server that this kernel started. Other machines can't reach it."
                )
        return stored

    def _candidates(self) -> tuple[set[str], set[str]]:
        """Returns the variables that cells set by name, and the kernel's other new or changed variables."""
        names = {*changed_variables(), *filter(self._is_from_file, self._values), *self._set_by_cells}
        names = (names & self._values.keys()) - {*self._options.secrets, *self._options.given_variables}
        for name in sorted(filter(belongs_to_machine, names)):
            self._findings.held_back.append(f"${name} (describes this machine; --env sets it)")
            names.remove(name)
        by_cell = set(filter(self._is_set_by_cell, names))
        return by_cell, {name for name in names - by_cell if not self._is_kernels(name)}

    def _load_the_jobs_files(self) -> None:
        """Adds what the job's own `load_dotenv` calls would set, since a .env file stays behind."""
        collector = self._collector
        loads = [load for tree, folder in collector.trees for load in dotenv_files.loads_in(tree, folder)]
        if "pydantic_settings" in collector.modules.packages:
            loads += dotenv_files.loads_named_by([*collector.words_in_code, *collector.sender.texts])
        for file, overrides in loads:
            if file in collector.files.sizes:
                continue
            entries = dotenv_files.entries_of(file, self._findings.problems)
            self._in_files |= entries.items()
            self._values = self._values | entries if overrides else entries | self._values
        has_file = any(file.name.startswith(".env") for file in collector.files.sizes)
        if "dotenv.dotenv_values" in collector.references and not has_file:
            self._findings.warnings.append(
                "dotenv_values() will find no .env file in the job. Use load_dotenv() and os.environ."
            )

    def _is_from_file(self, name: str) -> bool:
        return (name, self._values[name]) in self._in_files

    def _is_secret(self, name: str, by_cell: bool) -> bool:
        value, test = self._values[name], looks_secret if by_cell else hides_a_secret
        was_prompted = self._set_by_cells.get(name)
        return bool(test(name, value) or was_prompted or self._collector.secrets.in_text(value))

    def _is_set_by_cell(self, name: str) -> bool:
        """Returns whether a cell set the variable, other than by copying its value from a .env file."""
        value = self._values[name]
        is_copied = self._is_from_file(name) and not any(value in text for text in self._cells)
        return name in self._set_by_cells and not is_copied

    def _is_kernels(self, name: str) -> bool:
        value = self._values[name]
        if belongs_to_kernel(name):
            return True
        is_users = self._is_from_file(name) and not name.startswith(("RAY_", "DASK_"))
        return not is_users and bool(_CLUSTER_VARIABLES.fullmatch(name) or leads_to_kernel(name, value))

    def _reads(self) -> Reads:
        collector, reads = self._collector, Reads()
        for tree, _ in collector.trees:
            reads.add_code(tree)
        files = (text for _, text in texts_of_settings(collector.files.sizes))
        for text in (*collector.sender.texts, *self._options.args, *files):
            reads.add_text(text)
        for command in self._options.commands:
            reads.add_command(command)
        for _, definition in collector.sender.tokens.values():
            with suppress(Exception):  # reading annotations may evaluate them, which can raise anything
                reads.fields.update(annotations_of(definition) if isinstance(definition, type) else ())
        return reads

    def _is_named(self, name: str, reads: Reads) -> bool:
        patterns = (each for each in reads.patterns if len(each.replace("*", "")) >= _MIN_PATTERN_LENGTH)
        fields = reads.fields if "pydantic_settings" in self._collector.modules.packages else ()
        return (
            name in reads.names
            or name in reads.words
            or any(fnmatchcase(name, pattern) for pattern in patterns)
            or any(_is_fields_name(name, each, reads) for each in fields)
        )

    def _read_indirectly(self, names: set[str], reads: Reads) -> Iterator[str]:
        """Yields the variables that may be read by a library, by another program or under a computed name."""
        stores = [scheme for key, scheme in SCHEMES.items() if _has_uri(key, reads)]
        prefixes = tuple(prefix for scheme in stores for prefix in scheme.variables)
        found = {name for name in names if name.startswith(prefixes) or _fits_pattern(name, reads)}
        yield from found
        installer = {"pip"} if self._options.commands else set()
        yield from read_by_libraries(names - found, self._collector.modules.packages | installer)

    def _may_pass_secret(self, name: str, is_named: bool, by_cell: bool) -> bool:
        if is_network_setting(name) or (is_named and self._is_from_file(name)):
            return True
        return (is_named or by_cell) and not _holds_plain_secret(name, self._values)

    def _hold_back(self, name: str) -> None:
        self._findings.held_back.append(f"${name} (looks secret)")
        self._findings.warnings.append(
            f"{name} looks secret, so it stays behind. If the job needs it, add --secret {name}."
        )


def _is_surely_read(name: str, reads: Reads) -> bool:
    """Returns whether the code looks the name up. A string that merely equals the name does not count."""
    return name in reads.names or _fits_pattern(name, reads)


def _fits_pattern(name: str, reads: Reads) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in reads.patterns)


def _is_fields_name(name: str, field: str, reads: Reads) -> bool:
    """Returns whether pydantic-settings may fill the field from this variable, with a prefix in the code."""
    outermost = name.lower().partition("__")[0]
    prefix = outermost.removesuffix(field.lower())
    return prefix != outermost and (not prefix or not reads.words.isdisjoint((prefix, prefix.upper())))


def _has_uri(scheme: str, reads: Reads) -> bool:
    return any(word.startswith(f"{scheme}://") for word in reads.words)


def _holds_plain_secret(name: str, values: Mapping[str, str]) -> bool:
    plain = {other: value for other, value in values.items() if is_plainly_secret(other, value)}
    return name in plain or bool(Secrets(plain).in_text(values[name]))
