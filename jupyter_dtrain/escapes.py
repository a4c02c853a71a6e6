"""Removes terminal escapes from users' text, with or without its colours."""

import re

COLOUR = re.compile(r"(\x1b\[[0-9;]{0,40}m)")
_UNPRINTABLE = re.compile(
    r"\x1b\[[0-?]*+[ -/]*+[@-~]?"  # cursor and screen commands
    r"|\x1b[\]PX^_][^\x07\x1b\n]*+"  # titles, links and images
    r"|\x1b[ -/]*+[0-~]?"
    r"|[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def printable(text: str) -> str:
    """Drops every escape and control character except colours, tabs and line ends."""
    return _UNPRINTABLE.sub(lambda found: found[0] if COLOUR.fullmatch(found[0]) else "", text)


def uncoloured(text: str) -> str:
    return _UNPRINTABLE.sub("", text)
