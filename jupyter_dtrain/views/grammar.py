"""The one grammar of the magics and the command: each verb, its words and its flags."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..spec import values
from ..spec.flags import Flag
from ..spec.layers import SUBMIT_FLAGS
from .arguments import by_name_or_letter


@dataclass(frozen=True)
class Verb:
    words: str  # what it takes besides flags
    summary: str
    flags: Mapping[str, Flag] = field(default_factory=dict)
    backend_flags: bool = False  # whether it takes each backend's own flags too

    def all_flags(self) -> dict[str, Flag]:
        from ..backends import all_flags

        return {**(all_flags() if self.backend_flags else {}), **self.flags}

    def lookup(self, typed: str) -> Flag | None:
        return by_name_or_letter(self.flags, typed) or by_name_or_letter(self.all_flags(), typed)


def _flags(*flags: Flag) -> dict[str, Flag]:
    return {each.name: each for each in flags}


def _switch(name: str, help: str, short: str = "") -> Flag:
    return Flag(name, "", help, values.switch, "switch", short=short, field=name)


_JSON = _switch("json", "Print JSON.")
_PROGRAM = _flags(
    Flag("module", "MODULE", "Run a module, as `python -m` does.", short="m", group="what"),
    Flag("parameter", "NAME VALUE", "Set a parameter of a notebook.", kind="pairs", short="p", group="what"),
    Flag(
        "raw-parameter",
        "NAME TEXT",
        "The same, but the value stays text.",
        kind="pairs",
        short="r",
        group="what",
    ),
)
FORMATS = ("folder", "sdist", "docker")
_FORMAT = Flag(
    "format",
    "FORMAT",
    "folder (the default), sdist for a source distribution, or docker for a build context.",
    values.one_of(FORMATS),
    choices=FORMATS,
    group="what",
)

VERBS = {
    "submit": Verb(
        "[SCRIPT | -m MODULE] [-- ARGS]",
        "Run the cell, a script, a notebook or a module on many workers.",
        {**_PROGRAM, **SUBMIT_FLAGS},
        backend_flags=True,
    ),
    "export": Verb(
        "DIR [SCRIPT | -m MODULE] [-- ARGS]",
        "Write the job as a folder that runs without jupyter-dtrain, and launch nothing.",
        {
            **_PROGRAM,
            **_flags(_FORMAT),
            **{name: each for name, each in SUBMIT_FLAGS.items() if name != "as"},
        },
        backend_flags=True,
    ),
    "list": Verb("", "List all jobs, newest first.", _flags(_JSON)),
    "status": Verb("[JOB]", "Show a job's card.", _flags(_JSON)),
    "logs": Verb(
        "[JOB]",
        "Print a job's whole log.",
        _flags(
            Flag(
                "rank", "N", "Only this rank's, without tags.", values.whole_number(0, 1 << 24), field="rank"
            ),
            _switch("follow", "Go on printing until the job ends.", short="f"),
        ),
    ),
    "attach": Verb("[JOB]", "Show a job live, and take over the variables that it pulls."),
    "wait": Verb(
        "[JOB]",
        "Wait for a job, and fail unless it succeeds.",
        _flags(Flag("timeout", "DURATION", "Give up after this long.", values.duration, field="timeout")),
    ),
    "cancel": Verb("[JOB…]", "Stop jobs."),
    "delete": Verb(
        "[JOB…]",
        "Remove jobs that have ended, with all that they stored.",
        _flags(
            Flag(
                "older-than",
                "DURATION",
                "All that ended this long ago, such as 30d.",
                values.duration,
                field="age",
            )
        ),
    ),
    "pull": Verb("[JOB] [NAMES]", "Bind a job's pulled variables in this kernel."),
    "download": Verb(
        "[JOB]",
        "Copy a job's artifacts to this disk. No file is overwritten.",
        _flags(Flag("to", "DIR", "Default: a folder named after the job's id.", field="to")),
    ),
    "doctor": Verb(
        "",
        "Check what is installed and configured, and say how to mend what is not.",
        {name: SUBMIT_FLAGS[name] for name in ("backend", "profile")},
        backend_flags=True,
    ),
}
