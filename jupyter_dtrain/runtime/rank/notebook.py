"""Runs a whole notebook in a rank's own process, under IPython, and records its outputs as a kernel would."""

from __future__ import annotations

import base64
import contextlib
import json
import os
import sys
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, TextIO

from IPython.core.compilerop import CachingCompiler
from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from ..protocol.launch import SECRETS_VARIABLE
from ..system.log_masking import Masker
from .display import show_png
from .helpers import output_dir

_MOST_TEXT = 1 << 20  # characters of one cell's output in the saved copy; the log has all of it


def run(notebook: Path, files: Sequence[Path], main: ModuleType, name: str | None) -> None:
    """Runs the code cells from `files`, so that tracebacks name them. Saves the executed copy as `name`."""
    document = json.loads(notebook.read_bytes())
    masker = Masker(os.environ[each] for each in os.environ[SECRETS_VARIABLE].split())
    os.environ["MPLBACKEND"] = "module://matplotlib_inline.backend_inline"
    config = Config({"HistoryManager": {"hist_file": ":memory:"}})
    shell: Any = _Shell.instance(
        config=config,
        user_module=main,
        compiler_class=_Compiler,
        displayhook_class=_ResultRecorder,
        display_pub_class=_DisplayRecorder,
    )
    with (
        contextlib.redirect_stdout(_Tee(sys.stdout, "stdout")),
        contextlib.redirect_stderr(_Tee(sys.stderr, "stderr")),
    ):
        for cell, file in zip((each for each in document["cells"] if each["cell_type"] == "code"), files):
            cell["execution_count"], _cell.outputs, _cell.file = shell.execution_count, cell["outputs"], file
            _cell.printed = 0
            try:
                result = shell.run_cell(file.read_text(encoding="utf-8"), store_history=True)
                error = result.error_before_exec or result.error_in_exec
                if isinstance(error, SystemExit) and error.code in (None, 0):
                    return
                if error:
                    _record_error(error)
                    if "raises-exception" not in cell["metadata"].get("tags", ()):
                        raise error
            finally:
                if name:  # after each cell, so that a killed job leaves a copy too
                    (output_dir() / name).write_text(masker.mask(json.dumps(document, indent=1)) + "\n")


class _RunningCell:
    def __init__(self) -> None:
        self.outputs: list[dict[str, Any]] = []
        self.file: Path | None = None
        self.printed = 0


_cell = _RunningCell()


class _Shell(InteractiveShell):
    def showtraceback(self, *args: Any, **kwargs: Any) -> None:
        """Shows nothing, since the agent reports the error."""

    showsyntaxerror = showindentationerror = showtraceback

    def enable_gui(self, gui: Any = None) -> None:
        """Does nothing, so that %matplotlib works without a screen. Figures go to the card."""

    def init_ipython_dir(self, ipython_dir: Any) -> None:
        # Avoid the user's IPython folder, whose settings are for interactive use.
        self._profile = tempfile.TemporaryDirectory()
        self.ipython_dir = self._profile.name


class _Compiler(CachingCompiler):
    def get_code_name(self, raw_code: str, transformed_code: str, number: int) -> str:
        file, _cell.file = _cell.file, None  # a nested `run_cell` has no file
        return str(file or super().get_code_name(raw_code, transformed_code, number))

    def format_code_name(self, name: str) -> None:
        return None


class _ResultRecorder(DisplayHook):
    def write_output_prompt(self) -> None:
        """Writes no `Out[n]` prompt."""

    def write_format_data(self, format_dict: Any, md_dict: Any = None) -> None:
        _record("execute_result", format_dict, md_dict, execution_count=self.prompt_count)

    def start_displayhook(self) -> None:
        """Writes no blank line."""

    finish_displayhook = start_displayhook


class _DisplayRecorder(DisplayPublisher):
    _by_id: ClassVar[dict[str, dict[str, Any]]] = {}

    def publish(self, data: Any, metadata: Any = None, source: Any = None, **options: Any) -> None:
        display_id = (options.get("transient") or {}).get("display_id", "")
        if not options.get("update"):
            self._by_id[display_id] = _record("display_data", data, metadata)
        elif display_id in self._by_id:
            self._by_id[display_id]["data"] = dict(_as_text(data))

    def clear_output(self, wait: bool = False) -> None:
        _cell.outputs.clear()


class _Tee:
    def __init__(self, stream: TextIO, name: str) -> None:
        self._stream, self._name = stream, name

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        if _cell.printed < _MOST_TEXT:
            if not (_cell.outputs and _cell.outputs[-1].get("name") == self._name):
                _cell.outputs.append({"output_type": "stream", "name": self._name, "text": ""})
            _cell.printed += len(text)
            more = "\n[The rest is in the job's log.]\n" if _cell.printed >= _MOST_TEXT else ""
            _cell.outputs[-1]["text"] += text[:_MOST_TEXT] + more
        return self._stream.write(text)


def _record(kind: str, data: dict[str, Any], metadata: Any, **fields: Any) -> dict[str, Any]:
    output = {"output_type": kind, "data": dict(_as_text(data)), "metadata": metadata or {}, **fields}
    _cell.outputs.append(output)
    png = output["data"].get("image/png")
    if not (png and show_png(base64.b64decode(png))) and "text/plain" in data:
        print(data["text/plain"], file=sys.__stdout__)
    return output


def _record_error(error: BaseException) -> None:
    lines = traceback.format_exception_only(type(error), error)
    _cell.outputs.append(
        {"output_type": "error", "ename": type(error).__name__, "evalue": str(error), "traceback": lines}
    )


def _as_text(data: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for kind, value in data.items():
        yield kind, base64.b64encode(value).decode() if isinstance(value, bytes) else value
