"""After an exception, a cancel or a timeout, the work is kept, and comes only when it is pulled."""

import pytest

import jupyter_dtrain as dtrain
from tests.support.jobs import until

WORK = (
    "import ctypes, signal, time\nmodel.append('trained'); open('best.txt', 'w').write('best'); print('up')\n"
)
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


def test_rank_0_keeps_its_work_when_another_fails(notebook, tmp_path):
    body = f"""
import os, time
if dtrain.is_primary():
    steps = 7; open({str(tmp_path / "done")!r}, "w").close(); time.sleep(600)
while not os.path.exists({str(tmp_path / "done")!r}): time.sleep(0.02)
1 / 0
"""
    with pytest.raises(AssertionError, match=r"To bring them: %dtrain pull \w+"):
        notebook.run(f"%%dtrain submit --procs 2{body}")
    notebook.run("%dtrain pull")
    assert notebook.value("steps") == 7
