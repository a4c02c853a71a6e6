"""Defines `%dtrain` and `%%dtrain`. Loading them imports little; the rest is imported on first use."""

from __future__ import annotations

import os
from typing import Any

from IPython.core.magic import (
    Magics,
    line_cell_magic,
    line_magic,
    magics_class,
    needs_local_scope,
    no_var_expand,
)

from ..capture import hooks
from ..errors import Refused, public_api
from . import lab_extension
from .parsing import cell_text
from .parsing.completion import complete
from .pulls import Pulls


@magics_class
class DTrainMagics(Magics):
    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self.pulls: Pulls = shell.meta.setdefault("dtrain_pulls", Pulls(shell))  # outlives a %reload_ext
        self.defaults: Any = None

    def declare_defaults(self, cell: Any) -> None:
        """Declares the `%config` traits once a cell mentions them. Doing so on load doubles load time."""
        if self.defaults is None and "config" in cell.raw_cell:
            from .config_traits import DTrain

            shell: Any = self.shell
            self.defaults = DTrain()
            self.defaults.update_config(shell.config)
            shell.configurables.append(self.defaults)

    @no_var_expand
    @needs_local_scope
    @line_cell_magic
    @public_api
    def dtrain(self, line: str, cell: str | None = None, local_ns: dict[str, Any] | None = None) -> Any:
        """Run a cell on many workers, and manage such jobs.

            %%dtrain submit --procs 2

        `%dtrain --help` lists the verbs, and `%dtrain submit --help` the flags.
        """
        from ..context import interrupts_raised_at_once
        from . import dispatch
        from .parsing import words
        from .session import Session

        shell: Any = self.shell
        program = None
        if cell and cell_text.has_body(cell):
            from ..capture import Cell

            program = Cell(
                cell, cell_text.first_line_of_body(self.pulls.cell_text), shell.displayhook.prompt_count
            )
        problems: list[str] = []
        typed = words.split(line, {**shell.user_ns, **(local_ns or {})}, problems)
        with interrupts_raised_at_once():
            job = dispatch.run(Session(self.pulls, shell.user_ns), typed, problems, program)
        # The card is displayed already, so return the job only for `job = %dtrain submit …`.
        return job if cell is None and cell_text.assigns_magic(self.pulls.cell_text) else None

    @no_var_expand
    @line_magic("%dtrain")  # type: ignore[arg-type]
    @public_api
    def misplaced(self, line: str) -> None:
        """Refuses `%%dtrain` below a line of code, where IPython reads it as a line magic of this name."""
        raise Refused(
            "%%dtrain must come first in its cell, with only comments above it. Split the cell at that line."
        )


def load(shell: Any) -> None:
    unload(shell)
    magics = DTrainMagics(shell)
    shell.register_magics(magics)
    shell.events.register("pre_run_cell", magics.declare_defaults)
    shell.input_transformers_cleanup.append(cell_text.tidy)
    shell.Completer.custom_matchers.append(complete)
    magics.pulls.install()
    hooks.install(shell)
    _warn_if_extension_is_unbuilt(shell)


def _warn_if_extension_is_unbuilt(shell: Any) -> None:
    """Warns once, and only in a kernel that a Jupyter server started."""
    if "JPY_SESSION_NAME" not in os.environ or shell.meta.get("dtrain_told"):
        return
    shell.meta["dtrain_told"] = True
    if reason := lab_extension.why_unbuilt():
        print(f"The magics work, but the JupyterLab extension was not built: {reason}\n{lab_extension.FIX}")


def unload(shell: Any) -> None:
    magics = shell.magics_manager.registry.pop(DTrainMagics.__name__, None)
    if magics is None:
        return
    for kind, names in magics.magics.items():
        for name in names:
            shell.magics_manager.magics[kind].pop(name, None)
    shell.configurables[:] = [each for each in shell.configurables if each not in (magics, magics.defaults)]
    shell.events.unregister("pre_run_cell", magics.declare_defaults)
    shell.input_transformers_cleanup.remove(cell_text.tidy)
    shell.Completer.custom_matchers.remove(complete)
    magics.pulls.uninstall()
    hooks.uninstall(shell)
