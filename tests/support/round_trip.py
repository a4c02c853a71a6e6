"""Runs one notebook twice, with `%%dtrain submit` and without, to compare what later cells see."""

import os
import textwrap

from tests.capture.harness import Notebook

SETTINGS = ("DTRAIN_HOME", "DTRAIN_CACHE", "DTRAIN_STOP_GRACE", "JUPYTER_CONFIG_DIR")


def with_magics(notebook):
    """Loads the extension, after replacing the settings that the process inherited from an earlier test."""
    settings = {name: os.environ[name] for name in SETTINGS}
    notebook.value(f"__import__('os').environ.update({settings!r})")
    notebook.run("%load_ext jupyter_dtrain\nimport jupyter_dtrain as dtrain")
    return notebook


class Twins:
    """Holds the two notebooks. Unless `tracked`, the extension is loaded only at the first submit."""

    def __init__(self, folder, tracked=True):
        for name in ("plain", "submitting"):
            (folder / name).mkdir()
        self.plain = Notebook(folder / "plain", folder)
        self.submitting = Notebook(folder / "submitting", folder, tracked)
        self._both = self.plain, self.submitting
        if tracked:
            with_magics(self.submitting)
        self._is_loaded = tracked

    def write(self, files):
        for notebook in self._both:
            notebook.write({name: textwrap.dedent(text) for name, text in files.items()})

    def run(self, *cells, may_fail=False):
        for notebook in self._both:
            notebook.run(*map(textwrap.dedent, cells), may_fail=may_fail)

    def submit(self, body, flags=""):
        if not self._is_loaded:
            self._is_loaded = with_magics(self.submitting)
        body = textwrap.dedent(body)
        self.plain.run(body)
        self.submitting.run(f"%%dtrain submit {flags}\n{body}")

    def agree_on(self, *expressions):
        """Asserts that each expression has the same value in both notebooks, and returns the last value."""
        for expression in expressions:
            expected = self.plain.value(expression)
            found = self.submitting.value(expression)
            assert found == expected, f"{expression}\n{found}\nand without the line\n{expected}"
        return expected

    def close(self):
        for notebook in self._both:
            notebook.close()
