"""Redirects paths that `output_dir()` returned in the kernel to the job's own output folder, inside a job."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

from .launch import CHECKPOINTS

OUTPUT_VARIABLE = "DTRAIN_OUTPUT_DIR"
OUTPUT_NAME = "dtrain-output"  # the folder's name outside a job

given: set[str] = set()  # each folder that `output_dir()` has returned in this process, outside a job


def make_output_folder() -> Path:
    """Creates and returns the folder of `output_dir()`. Outside a job, also adds the folder to `given`."""
    folder = Path(os.environ.get(OUTPUT_VARIABLE, OUTPUT_NAME)).absolute()
    if OUTPUT_VARIABLE not in os.environ:
        given.add(str(folder))
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def given_in(texts: Iterable[str]) -> list[str]:
    """Returns those folders in `given` that occur in any of these strings."""
    texts = [text for text in texts if OUTPUT_NAME in text]
    return sorted(folder for folder in given if any(folder in text for text in texts))


def is_named(paths: Iterable[str]) -> bool:
    """Tells whether any of these relative paths leads into the output folder of the working folder."""
    return os.path.abspath(OUTPUT_NAME) in given and any(
        path.removeprefix("./").partition("/")[0] == OUTPUT_NAME for path in paths
    )


def redirected(output: str, text: str, folders: Iterable[str]) -> str:
    """Returns the text with each of the folders replaced by `output`."""
    choices = "|".join(map(re.escape, sorted(folders, key=len, reverse=True)))
    return re.sub(rf"(?:{choices})(?![\w-])", lambda _: output, text) if choices else text


def as_relative(text: str) -> str:
    """Returns the text with the working folder's output folder written as a relative path."""
    return redirected(OUTPUT_NAME, text, given & {os.path.abspath(OUTPUT_NAME)})


def pack(text: str, folders: list[str]) -> bytes:
    """Encodes a string and its folders as bytes, so that the pickler does not treat it as a path again."""
    return json.dumps([text, folders]).encode()


def unpack(packed: bytes) -> str:
    return in_job(*json.loads(packed))


def in_job(text: str, folders: Iterable[str]) -> str:
    """Returns the text with the folders replaced by the job's output folder, or unchanged outside a job."""
    if not (output := os.environ.get(OUTPUT_VARIABLE)):
        return text
    text, checkpoints = redirected(output, text, folders), os.path.join(output, CHECKPOINTS)
    if checkpoints in text:  # create the folder, as `checkpoint_dir()` did in the kernel
        os.makedirs(checkpoints, exist_ok=True)
    return text
