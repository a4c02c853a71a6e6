"""Classifies environment variables, to decide which must not travel between the kernel and a job."""

from __future__ import annotations

import os
import re
import stat

from .secret_shapes import find_secret, kind_by_label, looks_random

# Matches whole words, so that TOKENIZERS_PARALLELISM and MAX_TOKENS are not secrets.
_SECRET_NAME = re.compile(
    r"(^|_)(TOKEN|SECRETS?|PASSPHRASE|APIKEY|CREDENTIALS?|CONNECTION_STRING)(_|$)"
    r"|(API|ACCESS|PRIVATE)_KEY|_(KEY|PAT|PASS|PWD)$|PASSW(OR)?D"
)
_DESCRIBES_A_SECRET = re.compile(r"_(FILE|PATH|DIR|URL|URI|NAME|TYPE|LIMIT|LENGTH)$|TOKEN_ID$")
# Masking the value of SORT_KEY=id would spoil every log.
_NAMES_A_FIELD = re.compile(
    r"(^|_)((TARGET|LABEL|TEXT|IMAGE|FEATURE|INPUT|OUTPUT|DATA|DATASET|SPLIT|METRIC|CONFIG|MODEL|ID|INDEX|SORT"
    r"|GROUP|JOIN|PRIMARY|PARTITION|CACHE|OBJECT|FILE|S3)_KEY|(PAD|EOS|BOS|UNK|SEP|CLS|MASK)_TOKEN)$"
)
_WORDS_OR_FILE = re.compile(r"([A-Za-z]{1,12}\d{0,2}([_./-]|$)){1,6}|[<\[][\w|/]+[>\]]|[\w=./-]+\.[a-z]{2,8}")
_NAMES_AN_ID = re.compile(r"(^|_)(ID|NAME|MODEL|RUN|VERSION|REVISION|HASH|CHECKSUM|DIGEST|SEED)$")
_SWITCH_OR_PATH = re.compile(r"|\d{1,5}|true|false|yes|no|on|off|[~.]?/[\w./-]*\.\w{2,5}", re.IGNORECASE)
_URL_WITH_PASSWORD = re.compile(r"://[^/\s:@]*:[^/\s@]+@")
_NETWORK_SETTING = re.compile(r"(HTTPS?|ALL)_PROXY|(PIP|UV)_(EXTRA_|DEFAULT_)?INDEX(_URL)?", re.IGNORECASE)
_LOOPBACK_PORT = re.compile(r"(?:localhost|127\.0\.0\.1|\[::1\])[:-](\d{2,5})(?!\d)")

_KERNELS_OWN = re.compile(
    r"(JPY|PYDEVD|DEBUGPY|VSCODE)_\w+|KERNEL_(ID|LAUNCH_TIMEOUT)|MPLBACKEND|(GIT_)?PAGER|TERM"
    r"|CLICOLOR(_FORCE)?|FORCE_COLOR|DTRAIN_(HOME|STOP_GRACE|USAGE_INTERVAL|REHEARSAL_DATA)"
    r"|DTRAIN_(HEARTBEAT|ROLL_CALL|STALL|REHEARSAL)_LIMIT"
    r"|WANDB_SERVICE|(CLEARML|TRAINS)_PROC_MASTER_ID"  # these make a process look like a library's child
)
_DESCRIBES_THIS_MACHINE = re.compile(
    r"PATH|(LD_LIBRARY_|PYTHON)PATH|LD_PRELOAD|HOME|TMPDIR|(CUDA|HIP)_VISIBLE_DEVICES"
    r"|GOOGLE_APPLICATION_CREDENTIALS|CLOUDSDK_CONFIG|KUBECONFIG|AWS_\w+_FILE|REGISTRY_AUTH_FILE"
    r"|AZURE_CONFIG_DIR|OCI_(CLI_)?CONFIG_FILE|(REQUESTS|CURL|AWS)_CA_BUNDLE|SSL_CERT_(FILE|DIR)"
    r"|(DOCKER|CONTAINERS|XDG)_\w+|DTRAIN_(CACHE|ENGINE)"
)
# Libraries set these variables as they load, and will set them again on the nodes.
_SET_BY_LIBRARIES = re.compile(
    r"KMP_\w+|TF2_BEHAVIOR|TF_CPP_MIN_LOG_LEVEL|TPU_ML_PLATFORM\w*|ENABLE_RUNTIME_UPTIME_TELEMETRY"
    r"|CUDA_MODULE_LOADING|TORCHINDUCTOR_CACHE_DIR|QT_\w+|LC_CTYPE|LINES|COLUMNS|PYTEST_\w+|ACCELERATE_\w+|_\w*"
)
_DESCRIBES_A_RANK = re.compile(
    r"(\w+_)?(RANK|WORLD_SIZE)|(MASTER|TORCHELASTIC|DTRAIN|NCCL|GLOO|RAY|DASK)_\w+|TF_CONFIG"
)


def looks_secret(name: str, value: str) -> bool:
    return is_plainly_secret(name, value) or bool(find_secret(value) or kind_by_label(name, value))


def hides_a_secret(name: str, value: str) -> bool:
    """Tells whether an entry of a .env file is secret. Any random string counts, unless named as an id."""
    return looks_secret(name, value) or (looks_random(value) and not _NAMES_AN_ID.search(name.upper()))


def is_plainly_secret(name: str, value: str) -> bool:
    """Tells whether the variable is named like a secret, as `HF_TOKEN` is, or is a URL with a password."""
    name = name.upper()
    if _URL_WITH_PASSWORD.search(value):
        return True
    if _DESCRIBES_A_SECRET.search(name) or _SWITCH_OR_PATH.fullmatch(value):
        return False
    if _NAMES_A_FIELD.search(name) and _WORDS_OR_FILE.fullmatch(value):
        return False
    return bool(_SECRET_NAME.search(name))


def is_network_setting(name: str) -> bool:
    """Tells whether a job needs the variable, password included, to reach the hosts that the kernel does."""
    return bool(_NETWORK_SETTING.fullmatch(name))


def loopback_ports(value: str) -> set[int]:
    return set(map(int, _LOOPBACK_PORT.findall(value)))


def points_to_process(name: str, value: str, pid: int) -> bool:
    """Tells whether the variable holds a socket's path, or `pid` in a *PID name or with a local port."""
    if str(pid) in re.findall(r"\d+", value) and (name.upper().endswith("PID") or loopback_ports(value)):
        return True
    try:
        return "/" in value and stat.S_ISSOCK(os.stat(value[value.index("/") :]).st_mode)
    except (OSError, ValueError):
        return False


def belongs_to_kernel(name: str) -> bool:
    """Tells whether Jupyter, a library or jupyter-dtrain sets this variable for the kernel's own use."""
    return bool(_KERNELS_OWN.fullmatch(name))


def belongs_to_machine(name: str) -> bool:
    return bool(_DESCRIBES_THIS_MACHINE.fullmatch(name))


def belongs_to_rank(name: str) -> bool:
    return bool(_DESCRIBES_A_RANK.fullmatch(name))


def set_by_library(name: str) -> bool:
    return bool(_SET_BY_LIBRARIES.fullmatch(name))
