import os
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

from jupyter_dtrain.bundle import write_bundle
from jupyter_dtrain.bundle.packages import write_packages
from jupyter_dtrain.capture import Options, Script, capture
from jupyter_dtrain.capture.files.requirements import Requirements
from jupyter_dtrain.errors import Refused
from tests.support.jobs import write

CELLS = """
import dataclasses, enum, numpy as np
class Kind(enum.Enum): A, B, C = range(3)
@dataclasses.dataclass
class Config:
    tags: set
def work(): return config, kinds, array, open("rows.txt")
config, kinds, array = Config({"a", "b", "c", "d", ("e", 1)}), frozenset(Kind), np.arange(300_000)
"""
EXPORT = f"""
import pathlib, sys
from IPython.core.interactiveshell import InteractiveShell
from jupyter_dtrain.bundle import write_bundle
from jupyter_dtrain.capture import Cell, Options, capture

shell, folder = InteractiveShell.instance(), pathlib.Path(sys.argv[1])
shell.run_cell({CELLS!r}, store_history=True).raise_error()
captured = capture(Cell("work()"), Options(), shell.user_ns)
write_bundle(captured, folder, folder.parent / "blobs", compiled=False, entropy=False)
"""


@pytest.mark.slow
def test_two_kernels_write_the_same_bytes(project, tmp_path):
    (project / "rows.txt").write_text("rows")
    for seed in "12":
        env = {**os.environ, "PYTHONHASHSEED": seed}
        subprocess.run([sys.executable, "-c", EXPORT, tmp_path / seed], env=env, check=True)
    first, second = (
        {path.relative_to(tmp_path / seed): path.read_bytes() for path in (tmp_path / seed).rglob("*.*")}
        for seed in "12"
    )
    orders = Path("values/set-orders.json")  # which are each kernel's own
    assert first.pop(orders) != second.pop(orders)
    assert first == second
    assert not any(str(tmp_path).encode() in data or path.suffix == ".pyc" for path, data in first.items())


def test_the_digest_follows_code_values_and_files_but_not_cell_numbers(notebook):
    notebook.write({"rows.txt": "1"})
    notebook.run(CELLS)
    digests = [notebook.pack("work()").digest]
    notebook.run("unrelated = 1", CELLS)
    notebook.write({"rows.txt": "1"})
    assert notebook.pack("work()").digest == digests[0]
    for change in ("array[-1] = 0", "config.tags.add('z')", "open('rows.txt', 'w').write('2')"):
        notebook.run(change)
        digests.append(notebook.pack("work()").digest)
    digests += [notebook.pack("work(); 1").digest, notebook.pack("work()", args=["-v"]).digest]
    assert len(set(digests)) == 6


def test_a_file_that_vanishes_before_it_is_packed_is_named(project, tmp_path):
    rows = write("rows.txt", "1")
    captured = capture(Script(write("train.py", "open('rows.txt')")), Options(), {})
    rows.unlink()
    with pytest.raises(Refused, match=r"rows\.txt vanished"):
        write_bundle(captured, tmp_path / "bundle", tmp_path / "blobs")


def test_large_values_are_stored_once_and_linked(notebook):
    notebook.run(
        "import numpy as np\nweights = np.ones(3_000_000)\ntexts = [str(n) for n in range(300_000)]\nlr = 1"
    )
    first = notebook.pack("print(weights, texts)")
    notebook.run("lr = 2")
    second = notebook.pack("print(lr, weights, texts)")
    blobs = list((first.place.parent / "blobs").iterdir())
    assert [blob.stat().st_nlink for blob in blobs] == [3, 3]
    assert all((second.bundle / "values" / blob.name).samefile(blob) for blob in blobs)
    assert (
        first.progress == sorted(first.progress)
        and first.progress[-1][0] == first.progress[-1][1] > 24_000_000
    )


def test_ranks_map_large_values_and_their_writes_stay_private(notebook):
    notebook.run("import numpy as np\nweights = np.ones(3_000_000)")
    job = notebook.pack(
        "weights += 1\nanswer = float(weights[0]), type(weights.base).__name__", pull=["answer"]
    )
    assert job.run().answer() == job.run().answer() == (2, "mmap")


def test_a_damaged_blob_is_written_again(notebook):
    notebook.run("data = bytes(2**21)")
    (blob,) = (notebook.pack("data").place.parent / "blobs").iterdir()
    blob.unlink()
    blob.write_bytes(b"short")
    assert notebook.answer("answer = len(data)") == 2**21


def test_the_runtime_is_not_compiled_again(notebook):
    job = notebook.pack("pass")
    before = job.contents("lib")
    job.run()
    assert job.contents("lib") == before and any(name.endswith(".pyc") for name in before)


def test_only_what_is_needed_travels(notebook):
    notebook.run(
        "stale, used = 'stale-marker', 1\ndef reads_stale(): return stale",
        "def unused(): return 'unused-marker'",
    )
    job = notebook.pack("def train(): return stale, used\nstale = 2\ntrain(), reads_stale()")
    assert not job.holds("stale-marker") and not job.holds("unused-marker")
    assert job.run().output == "((2, 1), 2)\n"


def test_the_receipt_says_what_travels_and_why(notebook):
    notebook.write({"vocab.txt": "x" * 2048, ".env": ""})
    notebook.run(
        "import os\ntokenizer = bytes(2**20)\ndef collate(): return tokenizer, open('vocab.txt'), os.sep"
    )
    receipt = notebook.pack("x = 1\ny = '.env'\ncollate()").receipt
    lines = [" ".join(line.split()) for line in receipt.lines()]
    assert lines[0] == "value 1 MiB tokenizer ← collate() ← line 4"
    assert lines[1].startswith("function") and lines[1].endswith("collate ← line 4")
    assert lines[2:] == ["file 2 KiB vocab.txt ← collate()", "import os", "held back .env (credentials)"]
    assert receipt.summary() == "1 value, 1 function, 1 file (1 MiB); 1 held back"


def test_a_repacked_wheel_has_its_own_record_though_it_vendors_another_package(tmp_path):
    own, vendored = "kit-1.dist-info", "kit/_vendor/six-1.dist-info"
    names = ["kit/__init__.py", f"{own}/WHEEL", f"{vendored}/WHEEL"]
    for name in names:
        write(tmp_path / "site" / name, "")
    write(tmp_path / "site" / own / "RECORD", "".join(f"{name},,\n" for name in names))
    requirements = Requirements()
    wheel = requirements.ship(metadata.Distribution.at(tmp_path / "site" / own), "kit-1-py3-none-any.whl")
    write_packages(requirements, tmp_path / "bundle")
    with zipfile.ZipFile(tmp_path / "bundle" / wheel) as archive:
        assert set(archive.namelist()) == {*names, f"{own}/RECORD"}
