"""Recognises a secret by its format alone, or by its format together with the name that it is kept under."""

from __future__ import annotations

import re

_ISSUED = re.compile(
    r"\b(?<!-)(?:"
    r"(?:hf|api_org|gh[pousr]|gsk|r8|npm|[sr]k_(?:live|test)|whsec|dop_v1|shpat)_(?=[A-Za-z]*\d|\w{30})[A-Za-z0-9]{20,}"
    r"|(?:github_pat|wandb_v1|lsv2_(?:pt|sk)|pcsk|dckr_pat)_[\w-]{24,}"
    r"|(?:glpat|nvapi|pplx|xai|tvly|xox[abeprs]|xapp|sk|pypi)-(?:[A-Za-z0-9]*[_-]){0,6}"
    r"(?=[A-Za-z]*\d|[A-Za-z]{24})[A-Za-z0-9]{16}[\w-]*"
    r"|(?:AKIA|ASIA)(?=[A-Z]*\d)[A-Z0-9]{16}\b"  # without a digit, it may be a peptide
    r"|AIza[\w-]{35}|ya29\.[\w-]{30,}|dapi[0-9a-f]{32}|SG\.[\w-]{20,}\.[\w-]{20,}"
    r"|eyJ[\w-]{10,}\.eyJ[\w-]{10,}\.[\w-]{10,}"
    r")"
)
# Each entry is a kind, a substring that is checked first for speed, and the pattern.
_IN_CONTEXT = (
    ("a private key", "PRIVATE KEY", r"-----BEGIN [A-Z ]*PRIVATE KEY-----(?:\s|\\n)+(?P<it>[\w+/]{20,})"),
    ("an access token", "Bearer ", r"Bearer (?=[A-Za-z_.-]*\d)(?P<it>[\w+/=.~-]{20,})"),
    ("an access token", "login", r"\blogin(?:\((?:\w*key=)?[\"']| (?:--\w+ )*)(?P<it>[0-9a-f]{40})\b"),
    ("an access token", "wandb", r"\bwandb\W*\n(?:[ \t]*\w.*\n){0,8}?[ \t]*key\W+(?P<it>[0-9a-f]{40})\b"),
    (
        "a connection string with a password",
        "=",
        r"(?i)=[^\s;,='\"]*[; ](?:password|pwd)=(?=[^\s;'\"]*\d)(?P<it>[^\s;'\"]{6,})",
    ),
    ("a storage key", "Key=", r"(?:Account|SharedAccess)Key=(?P<it>[\w+/]{20,}=*)"),
    (
        "a webhook",
        "://",
        r"://(?:hooks\.[\w.-]+|[\w.-]+\.webhook\.[\w.-]+|api\.telegram\.org|[\w.:-]+(?:/[\w.-]+)*?/(?:web)?hooks?)"
        r"/(?P<it>[\w/@:.-]*?(?=[A-Za-z]*\d|[A-Za-z]{24})[A-Za-z0-9]{12}[\w/@:.-]*)",
    ),
    (
        "a signed URL",
        "=",
        r"(?i)[?&](?:sig|[\w-]*signature|(?:access_|auth_|private_)?token|api[_-]?key)=(?P<it>[\w%+/=.~-]{12,})",
    ),
    ("a URL with a password", "@", r"://(?P<user>[^/\s:@'\"]*):(?P<it>[^/\s@'\"]+)@[\w\[]"),
    ("a URL with a token", "@", r"https?://(?=[A-Za-z_-]*\d)(?P<it>[\w-]{20,})@\w"),
)
_PLACEHOLDER = re.compile(
    r"(?i)[{}<>]|^[$%*.]+[A-Z_(]*$|^%\(|^\$\(|^%s$|\*\*\*|x{6}|example|your[_-]|change_?me|placeholder|redacted"
    r"|^(my_?)?(pass(wo?rd)?|pwd?|secret|token)$"
    r"|^tiger$"  # as in the example URL of SQLAlchemy's manual
)

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_NAMES_A_SECRET = re.compile(
    r"(^|_)(token|secret|apikey|authtoken|auth|authorization|credentials?|pat"
    r"|(api|access|private|secret|account|subscription|license|encryption|signing|app|client|auth"
    r"|wandb|comet|neptune|kaggle|openai|azure)_key)$"
)
_NAMES_A_PASSWORD = re.compile(
    r"(^|_)(password|passwd|passphrase)$|(db|sql|pg|smtp|mail|ftp|user|admin|proxy)_(pass|pwd)$"
)
_NAMES_OTHER_TOKENS = re.compile(
    r"(^|_)(pad|eos|bos|unk|sep|cls|mask|special|start|end|stop|image|placeholder|page|next|continuation)_token$"
)
_OPAQUE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+/=.:~-]{16,}", re.ASCII)
_FILE = re.compile(r"[~.]{0,2}/[\w./-]*|[\w./-]*\.[a-z]{2,5}|[a-z0-9_.-]+(/[a-z0-9_.-]+)+")
_PASSWORD = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[!-~]{6,128}")
_RUN = re.compile(r"[A-Za-z0-9+/]{16,}")
_CHANGE_OF_CLASS = re.compile(r"(?=[a-z][A-Z0-9]|[A-Z]\d|\d[A-Za-z])")


def find_secret(text: str) -> tuple[str, str] | None:
    """Returns the kind and value of a secret anywhere in the text, recognised by its format, or None."""
    for match in _ISSUED.finditer(text):
        if not _PLACEHOLDER.search(match[0]):
            return "an access token", match[0]
    for kind, word, pattern in _IN_CONTEXT:
        for match in re.finditer(pattern, text) if word in text else ():
            if not _PLACEHOLDER.search(match["it"]) and match["it"] != match.groupdict().get("user"):
                return kind, match["it"]
    return None


def is_issued_token(text: str) -> bool:
    return bool(_ISSUED.fullmatch(text)) and not _PLACEHOLDER.search(text)


def names_a_secret(label: str) -> bool:
    return bool(_NAMES_A_SECRET.search(label.lower()))


def kind_by_label(label: str, value: str) -> str | None:
    """Returns the kind of secret that a value is, if both its name and its format suggest one."""
    if not _PASSWORD.fullmatch(value[:128]):
        return None
    name = "_".join(_WORDS.findall(label)).lower()
    if not name.endswith(("key", "webhook", "webhook_url")) and not (
        _NAMES_A_SECRET.search(name) or _NAMES_A_PASSWORD.search(name)
    ):
        return None
    if _PLACEHOLDER.search(value) or _NAMES_OTHER_TOKENS.search(name):
        return None
    if "webhook" in name and value.startswith("https://"):
        return "a webhook"
    if _FILE.fullmatch(value) and not looks_random(value):
        return None
    if _NAMES_A_PASSWORD.search(name):
        return "a password"
    # Any other key may be a cache's or a table's, which are hashes and words, so it must look random.
    is_secret = _OPAQUE.fullmatch(value) if _NAMES_A_SECRET.search(name) else looks_random(value)
    return "an access token" if is_secret else None


def looks_random(value: str) -> bool:
    """Tells whether the value looks like a generated key, and not like words, a path or a hex digest."""
    if not _OPAQUE.fullmatch(value) or value.count("/") * 10 > len(value):
        return False
    return any(
        run not in (run.lower(), run.upper()) and len(_CHANGE_OF_CLASS.findall(run)) * 3 >= len(run)
        for run in _RUN.findall(value)
    )
