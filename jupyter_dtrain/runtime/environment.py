"""Which environment variables must stay behind when a job leaves the kernel."""

from __future__ import annotations

import re

# By whole words, so that TOKENIZERS_PARALLELISM and MAX_TOKENS pass.
_SECRET_NAME = re.compile(
    r"(^|_)(TOKEN|SECRETS?|PASSPHRASE|APIKEY|CREDENTIALS?|CONNECTION_STRING)(_|$)"
    r"|(API|ACCESS|PRIVATE)_KEY|_(KEY|PAT|PASS|PWD)$|PASSW(OR)?D"
)
_DESCRIBES_A_SECRET = re.compile(r"_(FILE|PATH|DIR|URL|URI|NAME|TYPE|LIMIT|LENGTH)$|TOKEN_ID$")
_SWITCH_OR_PATH = re.compile(r"|\d{1,5}|true|false|yes|no|on|off|[~.]?/[\w./-]*\.\w{2,5}", re.IGNORECASE)
_URL_WITH_PASSWORD = re.compile(r"://[^/\s:@]*:[^/\s@]+@")
# Without these a job could not reach the network that the kernel reaches.
_NETWORK_SETTING = re.compile(r"(HTTPS?|ALL)_PROXY|(PIP|UV)_(EXTRA_|DEFAULT_)?INDEX(_URL)?")

_KERNELS_OWN = re.compile(
    r"(JPY|PYDEVD|DEBUGPY|VSCODE)_\w+|KERNEL_(ID|LAUNCH_TIMEOUT)|MPLBACKEND|(GIT_)?PAGER|TERM"
    r"|CLICOLOR(_FORCE)?|FORCE_COLOR|DTRAIN_(HOME|STOP_GRACE|USAGE_INTERVAL|CHECKPOINT_REST|REHEARSAL_DATA)"
    r"|DTRAIN_(HEARTBEAT|ROLL_CALL|STALL|REHEARSAL)_LIMIT"
)


def looks_secret(name: str, value: str) -> bool:
    name = name.upper()
    if _URL_WITH_PASSWORD.search(value):
        return not _NETWORK_SETTING.fullmatch(name)
    if _DESCRIBES_A_SECRET.search(name) or _SWITCH_OR_PATH.fullmatch(value):
        return False
    return bool(_SECRET_NAME.search(name))


def belongs_to_kernel(name: str) -> bool:
    """Whether Jupyter, or we, set this variable for the kernel's own use."""
    return bool(_KERNELS_OWN.fullmatch(name))
