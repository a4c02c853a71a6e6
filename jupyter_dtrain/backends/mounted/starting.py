"""The follower's side of `node`: the one file that a node runs, its secrets, and its last words."""

from __future__ import annotations

import base64
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import ModuleType

from ...runtime.masking import MASK
from ..base import Brief
from . import node

TIMEOUT_MARGIN = 900  # seconds; the agents' own deadline comes first, which lets them save what they have
_OUR_IMPORTS = re.compile(r"^from (__future__|\.\.mounted\.node) import (\([^)]*\)|.*)\n", re.MULTILINE)


def script_of(start: ModuleType) -> bytes:
    """A backend's start module as one file. Of our code, it may import only names from `..mounted.node`."""
    shared, own = (Path(str(each.__file__)).read_text(encoding="utf-8") for each in (node, start))
    return f"{shared}\n\n{_OUR_IMPORTS.sub('', own)}".encode()


def secret_variables(brief: Brief) -> dict[str, str]:
    """For a plan, so with values masked. All other variables travel in staging, which fewer can read."""
    references = {name: brief.spec.secret.get(name) for name in brief.launch.secret_names}
    return {
        (node.SECRET_REFERENCE if reference else node.SECRET_VALUE) + name: reference or MASK
        for name, reference in references.items()
    }


def unmasked(variables: Mapping[str, str], secrets: Mapping[str, str]) -> dict[str, str]:
    """The values are encoded, since a platform may expand a $(…) or a ${{…}} in them."""
    return {
        name: _encoded(secrets[name.removeprefix(node.SECRET_VALUE)])
        if name.startswith(node.SECRET_VALUE)
        else value
        for name, value in variables.items()
    }


def _encoded(value: str) -> str:
    return base64.b64encode(value.encode(errors="surrogateescape")).decode()


def note_on_secrets(brief: Brief, platform: str, vault: str = "") -> Iterator[str]:
    if by_value := [name for name in brief.launch.secret_names if not brief.spec.secret.get(name)]:
        other_way = f" --secret {by_value[0]}=NAME takes it from {vault} instead." if vault else ""
        yield (
            f"{platform} can carry {', '.join(by_value)} only as a job setting, which anyone who can read "
            f"the job can read.{other_way}"
        )


def fault_in(log: Iterable[str]) -> str | None:
    """Why a node did not start its agent, if the platform's log has its word on that. Advice follows."""
    faults = [line for text in log for line in text.splitlines() if line.startswith(node.FAULT)]
    if not faults:
        return None
    cause, _, advice = faults[-1].removeprefix(node.FAULT).partition(". ")
    return f"{cause}\n{advice or 'Check that the account that the job runs as may use the bucket.'}"
