"""Tests how a rank's output is logged: in large amounts, in odd encodings, and with secrets masked."""

import os
import time

import psutil
import pytest

from jupyter_dtrain.card import render_html
from jupyter_dtrain.runtime.protocol import events as event_log
from jupyter_dtrain.runtime.protocol.events import EventReader, EventWriter
from jupyter_dtrain.runtime.system.log_masking import Masker, read_masked
from tests.support.jobs import Gate, agent_pid, follower_pid, submit, until

pytestmark = pytest.mark.usefixtures("project")

MEGABYTE = 1 << 20


def peak_memory(pid):
    with open(f"/proc/{pid}/status") as status:
        peak = next((int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM")), 0)
    return peak or psutil.Process(pid).memory_info().rss


@pytest.mark.slow
def test_a_flood_leaves_the_card_small_and_the_log_whole(project, store):
    gate = Gate(project)
    job = submit(
        f"""
        for i in range(1_000_000):
            sys.stdout.write(f"line {{i}}\\n")
        print("x" * 50_000_000)
        sys.stdout.buffer.write(b"bad \\xff\\xfe bytes\\n")
        print("<script>alert(1)</script>")
        {gate.code}
        """
    )
    folder = store.folder(job.id)
    until(lambda: folder.snapshot().log_lines == 1_000_003)
    assert peak_memory(agent_pid(job)) < 40 * MEGABYTE
    assert peak_memory(follower_pid(job.id)) < 60 * MEGABYTE
    gate.open()

    lines = job.wait().logs(0).splitlines()
    assert lines[:1_000_000] == [f"line {i}" for i in range(1_000_000)]
    assert lines[1_000_000:] == ["x" * 50_000_000, r"bad \xff\xfe bytes", "<script>alert(1)</script>"]
    html = render_html(folder.snapshot())
    assert len(html) < 100_000
    assert "<script" not in html
    assert "&lt;script&gt;" in html


def test_a_secret_is_masked_even_when_it_is_printed_in_pieces(monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "swordfish-0123")
    code = "for letter in f'<{os.environ[\"HUB_TOKEN\"]}>': print(letter, end=''); time.sleep(0.03)"
    assert submit(code, secret="HUB_TOKEN").wait().logs(0) == "<***>"


def test_a_line_without_an_end_still_arrives(project):
    gate = Gate(project)
    job = submit(f"print('50%', end='')\n{gate.code}")
    until(lambda: job.logs(0) == "50%")
    gate.open()
    assert job.wait().logs(0) == "50%"


def test_an_agent_that_is_held_up_splits_no_line():
    read_end, write_end = os.pipe()
    with open(read_end), open(write_end, "wb", buffering=0) as rank:
        arriving = read_masked(read_end, Masker([]))
        rank.write(b"first\nsec")
        assert next(arriving) == "first\n"
        rank.write(b"ond\n")
        time.sleep(0.3)
        assert next(arriving) == "second\n"


INTERRUPTED_PRINT = """
import multiprocessing

class Pause:
    def __init__(self, begun, interrupted):
        self.begun, self.interrupted = begun, interrupted

    def __str__(self):
        self.begun.set()
        self.interrupted.wait()
        return "first"

def first(begun, interrupted):
    print("the", Pause(begun, interrupted))

def second(begun, interrupted):
    begun.wait()
    print("the", "second")
    interrupted.set()

if __name__ == "__main__":
    context = multiprocessing.get_context({method!r})
    signs = context.Event(), context.Event()
    children = [context.Process(target=work, args=signs) for work in (first, second)]
    for child in children:
        child.start()
    for child in children:
        child.join()
"""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_children_that_print_at_once_keep_their_lines_whole(method):
    assert submit(INTERRUPTED_PRINT.format(method=method)).wait().logs(0) == "the second\nthe first\n"


@pytest.mark.slow
def test_the_children_of_a_cell_keep_their_lines_whole(kernel):
    kernel.run("%%dtrain submit --as job\n" + INTERRUPTED_PRINT.format(method="spawn"))
    assert kernel.run("print(job.wait().logs(0), end='')").stdout == "the second\nthe first\n"


def test_a_child_that_forks_in_the_middle_of_a_line_prints_it_once():
    code = """
        if os.fork() == 0:
            print("once", end="")
            if os.fork() == 0:
                sys.exit()
            os.wait()
            sys.exit()
        os.wait()
        """
    assert submit(code).wait().logs(0) == "once"


def test_children_start_after_the_code_has_detached_its_stream():
    code = """
        out = sys.stdout.detach()
        sys.stdout = open(os.devnull, "w")
        if os.fork() == 0:
            out.write(b"child\\n")
            os._exit(0)
        os.wait()
        """
    assert submit(code).wait().logs(0) == "child\n"


def test_printed_and_logged_metrics(store):
    job = submit(
        "for epoch in range(3): print(f'epoch {epoch} loss={1 / (epoch + 1):.2f}'); dtrain.log(acc=epoch)"
    )
    rows = job.wait().metrics()
    assert [row["loss"] for row in rows if "loss" in row] == [1, 0.5, 0.33]
    assert [row["acc"] for row in rows if "acc" in row] == [0, 1, 2]
    assert {curve.name for curve in store.folder(job.id).snapshot().curves} == {"loss", "acc"}


@pytest.mark.slow
def test_only_the_figures_of_rank_0_reach_the_card(store):
    job = submit(
        "import matplotlib.pyplot as plt\nplt.plot([1, 2]); plt.show()\nplt.hist([1])", procs=2
    ).wait()
    figures = store.folder(job.id).snapshot().figures
    assert [figure[:5] for figure in figures] == ["iVBOR", "iVBOR"]


def test_a_reader_resumes_across_segments_and_waits_for_whole_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(event_log, "SEGMENT_BYTES", 200)
    writer, reader, seen = EventWriter(tmp_path, node=0), EventReader(tmp_path), []
    for number in range(30):
        writer.write("log", rank=0, text=str(number))
        if number % 7 == 0:
            seen += reader.read()
    segments = sorted(tmp_path.glob("events/*/*.jsonl"))
    with open(segments[-1], "a") as last:
        last.write('{"n":30,"time"')
    seen += reader.read()
    assert len(segments) > 3
    assert [event["text"] for event in seen] == [str(number) for number in range(30)]
