"""Runs a notebook in a process of its own, and its bundles on a bare node."""

import io
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace

from jupyter_dtrain.errors import Refused

NODE = """
import json, os, sys
from pathlib import Path

bundle, root, results = map(Path, sys.argv[1:4])
sys.path[0] = str(bundle / "lib")
from jupyter_dtrain.runtime.rank.loader import Loader

loader = Loader(bundle, root, int(os.environ["DTRAIN_RANK"]))
secrets = json.loads(sys.argv[4])
loader.prepare()
loader.load(with_entropy=os.environ["DTRAIN_RANK"] == "0")
loader.run()
loader.save_results(results, secrets)
"""

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([__name__, "tests.capture.preloaded"])
_KEPT_VARIABLES = ("PATH", "PYTHONPATH", "HF_HUB_OFFLINE", "OPENBLAS_NUM_THREADS", "OMP_WAIT_POLICY")


class Notebook:
    def __init__(self, folder, scratch, tracked=True):
        self.folder, self._scratch = folder, scratch
        self._connection, theirs = _context.Pipe()
        self._process = _context.Process(
            target=_serve, args=(theirs, folder, os.environ["IPYTHONDIR"], tracked)
        )
        self._process.start()
        theirs.close()
        self.value("None")  # so that no test writes to the folder, or hides it, while the process starts

    def write(self, files):
        for name, text in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text, encoding="utf-8")

    def run(self, *cells, may_fail=False):
        for cell in cells:
            error = self._ask("run", cell)
            assert may_fail or not error, error

    def value(self, expression):
        return self._ask("value", expression)

    def pack(self, program, exact=False, **options):
        """Bundles a cell's body, or a kind of program and its arguments as text. Raises `Refused`."""
        place = self._scratch / f"job-{len(list(self._scratch.glob('job-*')))}"
        place.mkdir(parents=True)
        packed = self._ask("pack", program, options, place / "bundle", self._scratch / "blobs", exact)
        return Job(self, place, secrets=options.get("secrets", {}), **packed)

    def refusal(self, program, **options):
        try:
            self.pack(program, **options)
        except Refused as refusal:
            return str(refusal)
        raise AssertionError("it was not refused")

    def answer(self, body, **options):
        """Runs the cell as a job, and returns what it leaves in `answer`."""
        return self.pack(body, pull=["answer"], **options).run().answer()

    def check(self, world_size=2, framework="torch", gpus=False, shape=None):
        """Checks the latest capture against a job of this shape, and returns the warnings."""
        return self._ask("check", world_size, framework, gpus, False, shape)

    def pull(self, job):
        """Binds the job's results as `pulled`, and returns the problems."""
        return self._ask("pull", job.results, job.bundle, job.rank)

    def close(self):
        self._process.kill()
        self._process.join()

    def _ask(self, *request):
        self._connection.send(request)
        error, reply = self._connection.recv()
        if error:
            raise error
        return reply


class Job(SimpleNamespace):
    rank = 0  # the one that ran last

    def __init__(self, notebook, place, **packed):
        super().__init__(
            notebook=notebook, place=place, bundle=place / "bundle", results=place / "results", **packed
        )

    @property
    def manifest(self):
        return json.loads((self.bundle / "manifest.json").read_text())

    def contents(self, folder=""):
        files = (path for path in (self.bundle / folder).rglob("*") if path.is_file())
        return {str(path.relative_to(self.bundle / folder)): path.read_bytes() for path in files}

    def holds(self, text):
        return any(text.encode() in data for data in self.contents().values())

    def run(self, python=sys.executable, rank=0, may_fail=False):
        """Runs the bundle with the notebook's folder gone, and a clean environment."""
        root, hidden = self.place / "root", self.place / "hidden"
        shutil.rmtree(root, ignore_errors=True)
        shutil.copytree(self.bundle / "files", root)
        kept = {name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ}
        env = {
            **kept,
            "HOME": str(self.place),
            "DTRAIN_RANK": str(rank),
            **self.manifest["env"],
            **{each.name: each.value for each in self.passed},
            **self.secrets,
        }
        command = [python, "-c", NODE, self.bundle, root, self.results, json.dumps(self.secrets)]
        self.notebook.folder.rename(hidden)
        try:
            done = subprocess.run(command, env=env, cwd=self.place, capture_output=True, text=True)
        finally:
            hidden.rename(self.notebook.folder)
        self.output, self.errors, self.rank = done.stdout, done.stderr, rank
        assert may_fail or done.returncode == 0, done.stderr
        return self

    def answer(self, name="answer"):
        assert self.notebook.pull(self) == {}
        return self.notebook.value(f"pulled[{name!r}]")


def find_python(version):
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"), "versions")
    for candidate in (*sorted(pyenv.glob(f"{version}.*/bin/python")), shutil.which(f"python{version}")):
        if candidate and subprocess.run([candidate, "-c", ""], capture_output=True).returncode == 0:
            return str(candidate)
    return None


class _Kernel:
    def __init__(self, tracked):
        from IPython.core.interactiveshell import InteractiveShell
        from traitlets.config import Config

        from jupyter_dtrain.capture import hooks
        from jupyter_dtrain.capture.kernel import environment

        environment._at_start = os.environ.copy().copy
        sys.path[:] = [*(entry for entry in sys.path if entry), ""]
        self.shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
        if tracked:
            hooks.install(self.shell)

    def run(self, cell):
        result = self.shell.run_cell(cell, store_history=True)
        error = result.error_before_exec or result.error_in_exec
        return error and "".join(traceback.format_exception(error))

    def value(self, expression):
        return eval(expression, self.shell.user_ns)

    def pack(self, program, options, bundle, blobs, exact):
        from jupyter_dtrain import capture
        from jupyter_dtrain.bundle import write_bundle

        if isinstance(program, str):
            program = capture.Cell(program, first_line=2, number=self.shell.execution_count)
        else:
            program = getattr(capture, program[0])(*self.value(f"[{program[1]}]"))
        found = self.captured = capture.capture(program, capture.Options(**options), self.shell.user_ns)
        progress = []
        digest = write_bundle(
            found, bundle, blobs, lambda *step: progress.append(step), compiled=not exact, entropy=not exact
        )
        facts = {name: getattr(found, name) for name in ("warnings", "packages", "references", "passed")}
        return {"digest": digest, "progress": progress, "receipt": found.receipt, **facts}

    def check(self, *shape):
        return self.captured.check(*shape)

    def pull(self, folder, bundle, rank):
        from jupyter_dtrain.runtime.results import load_results

        self.shell.user_ns["pulled"], problems = load_results(folder, bundle, self.shell.user_ns, rank=rank)
        return problems


def _serve(connection, folder, profile, tracked):
    os.chdir(folder)
    os.environ["IPYTHONDIR"] = profile
    sys.stdout, sys.stderr = io.StringIO(), io.StringIO()
    kernel = _Kernel(tracked)
    while True:
        method, *args = connection.recv()
        try:
            connection.send((None, getattr(kernel, method)(*args)))
        except Refused as refusal:
            connection.send((refusal, None))
        except Exception:
            connection.send((AssertionError(traceback.format_exc()), None))
