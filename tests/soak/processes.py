"""Finds one job's processes by their arguments or variables, so that no other process is killed."""

import contextlib
import json
from pathlib import Path

import psutil


def followers(job_folder):
    return _matching(
        lambda process: (
            any("follower" in each for each in process.cmdline()) and str(job_folder) in process.cmdline()
        )
    )


def ranks(notes):
    return _matching(
        lambda process: "rank" in process.cmdline() and process.environ().get("SOAK_NOTES") == str(notes)
    )


def agents(notes):
    def is_its_agent(process):
        words = process.cmdline()
        if "agent" not in words or "--launch" not in words:
            return False
        launch = Path(process.cwd(), words[words.index("--launch") + 1])
        return json.loads(launch.read_bytes())["env"].get("SOAK_NOTES") == str(notes)

    return _matching(is_its_agent)


def mentioning(*words):
    """Returns the processes that have one of the words in their arguments, variables or working folder."""

    def mentions_one(process):
        text = " ".join([*process.cmdline(), *process.environ().values(), process.cwd()])
        return any(word in text for word in words)

    return _matching(mentions_one)


def _matching(condition):
    found = []
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError, ValueError):
            if condition(process := psutil.Process(pid)):
                found.append(process)
    return found
