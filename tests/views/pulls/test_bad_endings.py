"""After an exception, a cancel or a timeout, the work is kept, and comes only when it is pulled."""

import gzip

import pytest

import jupyter_dtrain as dtrain
from tests.support.jobs import until

WORK = """
import ctypes, gzip, logging.handlers, signal, time
model.append('trained')
best, raw, packed = open('best.txt', 'w'), open('best.bin', 'wb'), gzip.open('best.gz', 'wt')
best.write('best'); raw.write(b'best'); packed.write('best')
logging.root.addHandler(logging.handlers.MemoryHandler(9, target=logging.FileHandler('best.log')))
logging.warning('best'); print('up')
"""
NEVER_RETURNS = "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]); ctypes.CDLL(None).sleep(600)"
SLOW_TO_SAVE = "class Slow:\n    def __reduce__(self): time.sleep(7); return int, ()\nslow = Slow()\n"


@pytest.mark.parametrize(
    ("flags", "ending", "state"),
    [
        pytest.param("", "modle.eval()", "failed", id="exception"),
        pytest.param("", "time.sleep(600)", "cancelled", id="cancel"),
        pytest.param("--timeout 2s", "time.sleep(600)", "failed", id="timeout"),
        pytest.param("", NEVER_RETURNS, "cancelled", id="in native code"),
        pytest.param(
            "", "signal.signal(15, lambda *_: 0); print('!')\nwhile 1: 0", "cancelled", id="own handler"
        ),
        pytest.param(
            "", SLOW_TO_SAVE + "print('!'); time.sleep(600)", "cancelled", id="longer than the grace"
        ),
    ],
)
def test_the_work_is_kept(notebook, project, flags, ending, state):
    notebook.run("model = []\nholder, modle = [model], None")
    notebook.run(f"%%dtrain submit --detach {flags}\n{WORK}{ending}")
    job = dtrain.get_job()
    if state == "cancelled":
        until(lambda: ("!" if "!" in ending else "up") in job.logs())
        job.cancel()
    until(lambda: job.state == state)
    notebook.run("unrelated = 1")
    assert (notebook.value("holder"), (project / "best.txt").exists()) == ([[]], False)
    notebook.run("%dtrain pull")
    assert (notebook.value("holder"), (project / "best.txt").read_text()) == ([["trained"]], "best")
    assert (
        gzip.decompress((project / "best.gz").read_bytes()) == (project / "best.bin").read_bytes() == b"best"
    )
    assert (project / "best.log").read_text() == "best\n"


def test_the_other_ranks_keep_their_work_when_one_fails(notebook, project, tmp_path):
    body = f"""
import ctypes, os, signal, time
if (rank := dtrain.rank()) < 2:
    with open(f"log-{{rank}}.txt", "w") as log:
        steps = log.write("7 steps")
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM] * rank)
        open(f"{tmp_path}/done-{{rank}}", "w").close(); ctypes.CDLL(None).sleep(600)
while not all(os.path.exists(f"{tmp_path}/done-{{rank}}") for rank in (0, 1)): time.sleep(0.02)
1 / 0
"""
    with pytest.raises(AssertionError, match=r"To bring them: %dtrain pull \w+"):
        notebook.run(f"%%dtrain submit --procs 3{body}")
    notebook.run("%dtrain pull")
    assert notebook.value("steps") == 7
    assert [(project / f"log-{rank}.txt").read_text() for rank in (0, 1)] == ["7 steps"] * 2
