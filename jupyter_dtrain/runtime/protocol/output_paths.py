"""Paths that `output_dir()` gave outside a job, which lead to the job's own folder once they are in one."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

from .launch import CHECKPOINTS

OUTPUT_VARIABLE = "DTRAIN_OUTPUT_DIR"
OUTPUT_NAME = "dtrain-output"  # of the folder, outside a job

given: set[str] = set()  # each folder that `output_dir()` has returned in this process, outside a job


def make_output_folder() -> Path:
    """Creates and returns the folder of `output_dir()`. Outside a job, it also adds it to `given`."""
    folder = Path(os.environ.get(OUTPUT_VARIABLE, OUTPUT_NAME)).absolute()
    if OUTPUT_VARIABLE not in os.environ:
        given.add(str(folder))
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def given_in(texts: Iterable[str]) -> list[str]:
    """Returns the given folders that occur in any of these strings."""
    texts = [text for text in texts if OUTPUT_NAME in text]
    return sorted(folder for folder in given if any(folder in text for text in texts))


def is_named(paths: Iterable[str]) -> bool:
    """Tells whether any of these relative paths leads into the one that was given in the working folder."""
    return os.path.abspath(OUTPUT_NAME) in given and any(
        path.removeprefix("./").partition("/")[0] == OUTPUT_NAME for path in paths
    )


def leading_to(output: str, text: str, folders: Iterable[str]) -> str:
    """Returns a string in which those folders are replaced by `output`."""
    choices = "|".join(map(re.escape, sorted(folders, key=len, reverse=True)))
    return re.sub(rf"(?:{choices})(?![\w-])", lambda _: output, text) if choices else text


def as_relative(text: str) -> str:
    """Returns a string in which the folder that was given in the working folder is named from there."""
    return leading_to(OUTPUT_NAME, text, given & {os.path.abspath(OUTPUT_NAME)})


def pack(text: str, folders: list[str]) -> bytes:
    """Returns a string and its folders in a form in which the pickler finds no path."""
    return json.dumps([text, folders]).encode()


def unpack(packed: bytes) -> str:
    return in_job(*json.loads(packed))


def in_job(text: str, folders: Iterable[str]) -> str:
    """Returns the string, which in a job leads to that job's folder instead of those."""
    if not (output := os.environ.get(OUTPUT_VARIABLE)):
        return text
    text, checkpoints = leading_to(output, text, folders), os.path.join(output, CHECKPOINTS)
    if checkpoints in text:  # as `checkpoint_dir()` did in the kernel
        os.makedirs(checkpoints, exist_ok=True)
    return text
