"""The environment variables that the notebook set."""

from __future__ import annotations

import os
import re
from collections.abc import Container, Mapping
from functools import cache

from ..runtime.environment import belongs_to_kernel, looks_secret
from ..runtime.graph.blame import Secrets
from .findings import Findings

_DESCRIBES_THIS_MACHINE = re.compile(
    r"PATH|(LD_LIBRARY_|PYTHON)PATH|LD_PRELOAD|HOME|TMPDIR|(CUDA|HIP)_VISIBLE_DEVICES"
    r"|GOOGLE_APPLICATION_CREDENTIALS|CLOUDSDK_CONFIG|KUBECONFIG|AWS_\w+_FILE|REGISTRY_AUTH_FILE"
    r"|AZURE_CONFIG_DIR|OCI_(CLI_)?CONFIG_FILE|(REQUESTS|CURL|AWS)_CA_BUNDLE|SSL_CERT_(FILE|DIR)"
    r"|(DOCKER|CONTAINERS|XDG)_\w+|DTRAIN_(CACHE|ENGINE)"
)
# Libraries set these as they load, and will again on the nodes.
_SET_BY_LIBRARIES = re.compile(
    r"KMP_\w+|TF2_BEHAVIOR|TF_CPP_MIN_LOG_LEVEL|TPU_ML_PLATFORM\w*|ENABLE_RUNTIME_UPTIME_TELEMETRY"
    r"|CUDA_MODULE_LOADING|TORCHINDUCTOR_CACHE_DIR|QT_\w+|LC_CTYPE|LINES|COLUMNS|PYTEST_\w+|ACCELERATE_\w+|_\w*"
)


def known_secrets(named: Mapping[str, str]) -> Secrets:
    guessed = {
        name: value for name, value in os.environ.items() if looks_secret(name, value) and len(value) >= 8
    }
    return Secrets({**guessed, **named})


def set_by_notebook(
    written: Container[str], named: Container[str], secrets: Secrets, findings: Findings
) -> dict[str, str]:
    """`written` are the variables that cells set by name, and `named` those that travel as secrets."""
    shipped, at_start = {}, _at_start()
    for name, value in sorted(os.environ.items()):
        is_own = not (belongs_to_kernel(name) or _SET_BY_LIBRARIES.fullmatch(name))
        changed = is_own and at_start and value != at_start.get(name)
        if name in named or not (changed or name in written):
            continue
        if looks_secret(name, value) or secrets.in_text(value):
            findings.held_back.append(f"${name} (looks secret)")
            findings.warnings.append(
                f"{name} looks secret, so it stays behind. If the job needs it, add --secret {name}."
            )
        elif _DESCRIBES_THIS_MACHINE.fullmatch(name):
            findings.held_back.append(f"${name} (describes this machine; --env sets it)")
        else:
            shipped[name] = value
    return shipped


@cache
def _at_start() -> dict[str, str]:
    """From the system, which remembers it however late we were loaded. Empty if it won't say."""
    import psutil

    try:
        return psutil.Process().environ()
    except psutil.Error:
        return {}
