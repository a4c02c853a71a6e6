"""Runs a one-process notebook with and without its `%%dtrain` line, and compares what it prints."""

import re
from pathlib import Path

import pytest

import jupyter_dtrain as dtrain
from tests.support.jobs import events

FOLDER = Path(__file__).parents[1] / "runtime/distribute/notebooks"
IN_FLOAT64 = "import torch; torch.set_default_dtype(torch.float64)"  # so that rounding hides no fault
_PROGRESS_BAR = re.compile(r"\r[^\r\n]*?%\|[^\r\n]*?\]")  # the kernel sends these to stderr
_FRACTION = re.compile(r"(-?\d+\.\d+(?:e-?\d+)?)")


def cells_of(name):
    return (FOLDER / f"{name}.ipy").read_text().split("# ---\n")


def assert_same_with_the_line(kernel, cells, flags="", tolerance=1e-8):
    """Returns the job. It runs first, so that its later cells can't read the files of the other run."""
    [at] = [index for index, cell in enumerate(cells) if cell.startswith("%%dtrain")]
    line, _, body = cells[at].partition("\n")

    def run(training):
        kernel.run("%reset -f")
        return [kernel.run(cell).stdout for cell in (*cells[:at], training, *cells[at + 1 :])][at:]

    _, *later = run(f"{line} {flags}\n{body}")
    job = dtrain.get_job()
    expected = run(body)
    log = _PROGRESS_BAR.sub("", job.logs(0))
    found, wanted = (_FRACTION.split("".join(each)) for each in ([log, *later], expected))
    assert _words(found) == _words(wanted)
    assert _numbers(found) == pytest.approx(_numbers(wanted), rel=tolerance, abs=tolerance)
    assert job.logs(1) == ""
    return job


def shares_of(job):
    """Returns the shares of each kind of call, by its model and whether it trains. A whole call has none."""
    return [(each["name"], each["is_training"], each["shares"]) for each in events(job, "split")]


def _words(parts):
    return " # ".join(parts[::2]).split()


def _numbers(parts):
    return [float(each) for each in parts[1::2]]
