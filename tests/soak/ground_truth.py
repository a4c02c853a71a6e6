"""The soak's training program, and the notes that it writes to disk without going through jupyter-dtrain."""

import re
from dataclasses import dataclass

# Each process notes a line before it prints it. The file `end` tells it when and how to end.
PROGRAM = """
import itertools, os, pathlib, time
folder, rank, run = pathlib.Path(os.environ["SOAK_NOTES"]), os.environ["RANK"], os.urandom(4).hex()
with open(folder / f"run-{time.time_ns()}-{rank}-{os.getpid()}-{run}", "w", buffering=1) as notes:
    for number in itertools.count():
        print("line", file=notes)
        print(f"<{run} {number}>")
        if (folder / "end").exists():
            break
        time.sleep(0.05)
    raises = os.readlink(folder / "end") == "raise" and int(rank) == int(os.environ["WORLD_SIZE"]) - 1
    print("raised" if raises else "done", file=notes)
if raises:
    raise ValueError("as planned")
"""
_LINE = re.compile(r"<([0-9a-f]{8}) (\d+)>")


@dataclass(frozen=True)
class Run:
    """Describes what one process of one rank did."""

    name: str
    rank: int
    pid: int
    lines: int  # it may have been killed before printing the last one
    ending: str  # raised or done, if it got that far


def runs_in(folder):
    """Returns the runs that left notes in the folder, oldest first."""
    found = []
    for path in sorted(folder.glob("run-*")):
        *_, rank, pid, name = path.name.split("-")
        words = path.read_text().split()
        ending = "".join(word for word in words if word != "line")
        found.append(Run(name, int(rank), int(pid), words.count("line"), ending))
    return found


def tell_to_end(folder, ending):
    (folder / ending).touch()
    (folder / "end").symlink_to(ending)


def lines_in(text):
    """Returns each of the program's lines in the text, as its run's name and its line number."""
    return [(run, int(number)) for run, number in _LINE.findall(text)]
