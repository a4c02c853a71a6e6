"""Paths that `output_dir()` and `checkpoint_dir()` gave in an earlier cell lead to the job's own folders."""

from pathlib import Path

import jupyter_dtrain as dtrain

EARLIER = """
import dataclasses, json, os, pathlib
@dataclasses.dataclass
class Config:
    output_dir: str

saves, out = dtrain.checkpoint_dir(), dtrain.output_dir()
last, config = os.path.join(saves, "last"), Config(f"{saves}/run")
url, os.environ["SAVES"] = f"sqlite:///{out}/runs.db", str(saves)
(out / "words.txt").write_text("from the kernel")
"""
CELL = """%%dtrain submit --retries 1
assert saves.is_dir()
here = dtrain.checkpoint_dir()
assert (saves, out, last) == (here, dtrain.output_dir(), f"{here}/last")
assert (config.output_dir, url, os.environ["SAVES"]) == (f"{here}/run", f"sqlite:///{out}/runs.db", str(here))
if not os.path.exists(last):
    with dtrain.checkpoint():
        pathlib.Path(last).write_text("7")
    os.kill(os.getpid(), 9)
(model := out / "model.txt").write_text(open(last).read())
"""


def test_a_retry_finds_its_checkpoint_and_later_cells_find_the_files(notebook):
    notebook.run(EARLIER, CELL + "words = (out / 'words.txt').read_text()")
    assert notebook.value("model.read_text(), open(last).read(), words") == ("7", "7", "from the kernel")
    assert dtrain.get_job().artifacts() == ["checkpoints/last", "model.txt"]


def test_they_do_so_as_the_arguments_of_a_script(notebook):
    Path("train.py").write_text(
        "import pathlib, sys, jupyter_dtrain as dtrain\n"
        "assert sys.argv[1] == f'--saves={dtrain.checkpoint_dir()}'\n"
        "(dtrain.checkpoint_dir() / 'last').write_text(open(sys.argv[2]).read())"
    )
    notebook.run(EARLIER, "%dtrain submit train.py -- --saves={saves} {out}/words.txt")
    assert dtrain.get_job().artifacts() == ["checkpoints/last"]
    assert (dtrain.get_job().download("got") / "checkpoints/last").read_text() == "from the kernel"


def test_they_do_so_after_the_notebook_has_changed_its_folder(notebook):
    notebook.run(EARLIER, "os.mkdir('project'); os.chdir('project')", CELL)
    assert (dtrain.list_jobs()[0].download("got") / "model.txt").read_text() == "7"
    assert not Path("dtrain-output/checkpoints/last").exists()
