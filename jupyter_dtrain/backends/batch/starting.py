"""The follower's side of `node`: the one file that a node runs, its secrets, and its last words."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from ..base import PlanInput
from . import bootstrap, encryption

TIMEOUT_MARGIN = 900  # seconds; the agents' own deadline comes first, which lets them save what they have
_OUR_IMPORTS = re.compile(
    r"^from (__future__|\.encryption|\.\.batch\.bootstrap) import (\([^)]*\)|.*)\n", re.MULTILINE
)


def script_of(start: ModuleType) -> bytes:
    """A backend's start module as one file. Of our code, it imports only names from `..batch.bootstrap`."""
    first, *rest = (
        Path(str(each.__file__)).read_text(encoding="utf-8") for each in (encryption, bootstrap, start)
    )
    return "\n\n".join([first, *(_OUR_IMPORTS.sub("", text) for text in rest)]).encode()


def secret_variables(plan_input: PlanInput) -> dict[str, str]:
    """Returns the references into the platform's secret store. Values travel in staging: see `secrets`."""
    references = {name: plan_input.spec.secret.get(name) for name in plan_input.launch.secret_names}
    return {
        bootstrap.SECRET_REFERENCE + name: reference for name, reference in references.items() if reference
    }


def fault_in(log: Iterable[str]) -> str | None:
    """Why a node did not start its agent, if the platform's log has its word on that. Advice follows."""
    faults = [line for text in log for line in text.splitlines() if line.startswith(bootstrap.FAULT)]
    if not faults:
        return None
    cause, _, advice = faults[-1].removeprefix(bootstrap.FAULT).partition(". ")
    return f"{cause}\n{advice or 'Check that the account that the job runs as may use the bucket.'}"
