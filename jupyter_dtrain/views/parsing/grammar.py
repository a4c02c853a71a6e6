"""Declares each verb with its words and flags. The magics and the command share this grammar."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ...spec import values
from ...spec.flags import Flag
from ...spec.layers import ONLY_FOR_A_LAUNCH, SUBMIT_FLAGS
from .arguments import by_name_or_letter


@dataclass(frozen=True)
class Verb:
    words: str  # the positional arguments, as the usage line shows them
    summary: str
    flags: Mapping[str, Flag] = field(default_factory=dict)
    backend_flags: bool = False  # whether the verb also takes each backend's own flags

    @property
    def takes_program(self) -> bool:
        return "SCRIPT" in self.words

    def all_flags(self) -> dict[str, Flag]:
        from ...backends import all_flags

        return {**(all_flags() if self.backend_flags else {}), **self.flags}

    def lookup(self, typed: str) -> Flag | None:
        return by_name_or_letter(self.flags, typed) or by_name_or_letter(self.all_flags(), typed)


def _flags(*flags: Flag) -> dict[str, Flag]:
    """Returns the flags by name. A flag's `field` defaults to its name, with underscores."""
    return {each.name: replace(each, field=each.field or each.name.replace("-", "_")) for each in flags}


def _switch(name: str, help: str, short: str = "") -> Flag:
    return Flag(name, "", help, values.switch, "switch", short=short)


WHERE = {name: SUBMIT_FLAGS[name] for name in ("backend", "profile", "staging")}


def _on_jobs(words: str, summary: str, *flags: Flag) -> Verb:
    """Declares a verb that acts on jobs. With --backend, it also finds jobs submitted from elsewhere."""
    return Verb(words, summary, _flags(*flags) | WHERE, backend_flags=True)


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
_PACKING = {
    name: each
    for name, each in SUBMIT_FLAGS.items()
    if name not in ("as", "wait", "detach", "new", *ONLY_FOR_A_LAUNCH)
}
FORMATS = ("folder", "sdist", "docker")
_FORMAT = Flag(
    "format",
    "FORMAT",
    "folder (the default), sdist for a source distribution, or docker for a build context.",
    values.one_of(FORMATS),
    choices=FORMATS,
    group="what",
)

CLUSTER_ACTIONS = ("up", "list", "status", "down")
CLUSTER_SHAPE = {
    name: each
    for name, each in SUBMIT_FLAGS.items()
    if each.group == "shape" or name in ("image", "env", "secret")
} | _flags(
    _switch("detach", "Return without waiting for the cluster to be ready."),
    _switch("dry-run", "Show what would be created, and create nothing."),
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
        {**_PROGRAM, **_flags(_FORMAT), **_PACKING},
        backend_flags=True,
    ),
    "build": Verb(
        "[SCRIPT | -m MODULE] [-- ARGS]",
        "Bake the job into an image, push it to --image-repo, and print its digest.",
        {**_PROGRAM, **_PACKING},
        backend_flags=True,
    ),
    "list": _on_jobs("", "List all jobs, newest first.", _JSON),
    "status": _on_jobs("[JOB]", "Show a job's card.", _JSON),
    "logs": _on_jobs(
        "[JOB]",
        "Print a job's whole log.",
        Flag("rank", "N", "Only this rank's, without tags.", values.whole_number(0, 1 << 24)),
        _switch("follow", "Go on printing until the job ends.", short="f"),
    ),
    "attach": _on_jobs("[JOB]", "Show a job live, and take those of its variables that this kernel lacks."),
    "wait": _on_jobs(
        "[JOB]",
        "Wait for a job, and fail unless it succeeds.",
        Flag("timeout", "DURATION", "Give up after this long.", values.duration),
    ),
    "stacks": _on_jobs(
        "[JOB]",
        "Show where each rank is now, with identical stacks folded.",
        _switch("full", "Show every frame."),
        _JSON,
    ),
    "cancel": _on_jobs("[JOB…]", "Stop jobs."),
    "delete": _on_jobs(
        "[JOB…]",
        "Remove jobs that have ended, with all that they stored.",
        Flag("older-than", "DURATION", "All that ended this long ago, such as 30d.", values.age),
        _switch("model", "Remove the models that were registered from them too."),
    ),
    "pull": _on_jobs(
        "[JOB] [NAMES]", "Bring a job's variables and files into this kernel, however it ended."
    ),
    "download": _on_jobs(
        "[JOB | URI]",
        "Copy a job's artifacts, or what is in an object store, to this disk. No file is overwritten.",
        Flag("to", "DIR", "Default: named after the job's id, or as in the store."),
    ),
    "register": _on_jobs(
        "[JOB]",
        "Put a job's model into its backend's model registry.",
        Flag("path", "FOLDER", "The model's, among the artifacts. Default: where one is seen."),
        Flag("serving-image", "URI", "Default: the backend's own for such a model."),
        Flag("model-name", "NAME", "Default: the job's.", values.job_name),
    ),
    "cluster": Verb(
        f"{'|'.join(CLUSTER_ACTIONS)} [NAME]",
        "Manage long-lived clusters, which `submit --cluster NAME` uses.",
        {
            **_flags(_JSON),
            **{name: SUBMIT_FLAGS[name] for name in ("backend", "profile", "spec")},
            **CLUSTER_SHAPE,
        },
        backend_flags=True,
    ),
    "upload": Verb("PATH URI", "Copy a file or folder to an object store, skipping what is there."),
    "panel": Verb(
        "",
        "Choose a backend, pools and accelerators in a form, in a notebook.",
        _flags(
            Flag("as", "NAME", "Bind a live spec, for --spec NAME.", values.variable_name, field="name"),
            Flag("backend", "NAME", "Start with this backend."),
            Flag("profile", "NAME", "Start with this profile."),
        ),
    ),
    "doctor": Verb(
        "",
        "Check what is installed and configured, and say how to fix what is not.",
        WHERE | {name: SUBMIT_FLAGS[name] for name in ("data", "mount")},
        backend_flags=True,
    ),
}
