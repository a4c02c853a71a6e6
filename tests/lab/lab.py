"""One browser tab on the server, and what a user does in it."""

import contextlib
import os
from pathlib import Path

import nbformat

from tests.support.jobs import until

PATIENCE = 60_000  # milliseconds, for a busy machine
_NOTEBOOK = "jupyterapp.shell.currentWidget"
_KERNEL = f"{_NOTEBOOK}?.sessionContext?.session?.kernel"
# By the page's own frames and tasks, which stall when it does.
_SETTLE = """async () => {
    for (let turn = 0; turn < 5; turn++) {
        await new Promise(requestAnimationFrame);
        await new Promise(resolve => setTimeout(resolve, 50));
    }
}"""


class Lab:
    def __init__(self, server, page):
        self.server, self.page = server, page
        self.requests = []  # to the server extension, such as "GET jobs?limit=50"
        self.errors = []  # what the extension's scripts threw
        self._unanswered = set()
        page.set_default_timeout(PATIENCE)
        page.on("request", self._note_request)
        page.on("response", lambda response: self._unanswered.discard(response.request))
        page.on("requestfailed", lambda request: self._unanswered.discard(request))
        page.on("framenavigated", lambda frame: self._unanswered.clear())
        page.on("pageerror", self._note_error)

    def open(self, path="lab"):
        """With a fresh layout, and no kernel."""
        self.page.goto(f"{self.server.url}{path}?token={self.server.token}&reset")
        self._await_start()

    def open_notebook(self, *cells, name="train.ipynb", app="lab/tree"):
        """Write a notebook of cells or their sources, and open it. Notebook 7's `app` is "notebooks"."""
        notebook = nbformat.v4.new_notebook(
            cells=[nbformat.v4.new_code_cell(cell) if isinstance(cell, str) else cell for cell in cells],
            metadata={"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}},
        )
        nbformat.write(notebook, self.server.root / name)
        self.open(f"{app}/{name}")
        self.await_kernel()

    def reload(self):
        self.page.reload()
        self._await_start()

    def await_kernel(self, status="idle"):
        connected = f"{_KERNEL}?.connectionStatus === 'connected'"
        self.page.wait_for_function(f"() => {connected} && {_KERNEL}.status === '{status}'")

    def restart_kernel(self):
        self.page.evaluate(f"{_NOTEBOOK}.sessionContext.restartKernel()")
        self.await_kernel()

    def command(self, name, *, wait=True, **arguments):
        """Don't wait for one that opens a dialog."""
        call = "jupyterapp.commands.execute(name, args)"
        self.page.evaluate(
            f"async ([name, args]) => {{ {'await' if wait else ''} {call}; }}", [name, arguments]
        )

    def choose_in_palette(self, label):
        """JupyterLab shuts it whenever any command runs or the focus moves, so it may need opening again."""
        from playwright.sync_api import TimeoutError

        def is_chosen():
            self.command("apputils:activate-command-palette")
            with contextlib.suppress(TimeoutError):
                self.page.locator(".jp-ModalCommandPalette input").fill(label, timeout=10_000)
                self.page.locator(".lm-CommandPalette-item", has_text=label).click(timeout=10_000)
                return True

        self.until(is_chosen)

    def cell(self, index):
        return self.page.locator(".jp-Notebook:visible .jp-Cell").nth(index)

    def run_cell(self, index, *, wait=True):
        self.page.evaluate(f"{_NOTEBOOK}.content.activeCellIndex = {index}")
        self.command("notebook:run-cell", wait=wait)
        return self.cell(index)

    def save(self, name="train.ipynb"):
        """Returns the notebook as it then is on disk."""
        self.page.evaluate(f"{_NOTEBOOK}.context.save()")
        return nbformat.read(self.server.root / name, as_version=4)

    def close_notebook(self):
        """Without the question whether to save, which a card's last update may bring on at any moment."""
        self.page.evaluate(f"{_NOTEBOOK}.dispose()")

    def theme(self, name):
        """Light or Dark."""
        self.command("apputils:change-theme", theme=f"JupyterLab {name}")
        self.page.wait_for_selector(f"body[data-jp-theme-name='JupyterLab {name}']", state="attached")
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")

    def screenshot(self, name):
        """For a person to look at. Taken only when SCREENSHOTS names a folder."""
        if folder := os.environ.get("SCREENSHOTS"):
            self.page.screenshot(path=Path(folder, f"{name}.png"))

    @contextlib.contextmanager
    def unreachable(self):
        """The server extension, as if the network had failed. `server.stop()` ends the kernels too."""
        self.page.route("**/dtrain/api/**", lambda route: route.abort())
        yield
        self.page.unroute("**/dtrain/api/**")

    def requests_during(self, seconds, enough=lambda requests: True):
        """Those that begin once the page has caught up. It listens on until it has `enough`."""
        self.page.evaluate(_SETTLE)
        earlier = set(self._unanswered)
        self.until(lambda: earlier.isdisjoint(self._unanswered))
        self.requests.clear()
        self.page.wait_for_timeout(seconds * 1000)
        self.until(lambda: enough(self.requests))
        return list(self.requests)

    def until(self, condition):
        """Playwright delivers the page's events only while it is being called."""
        return until(lambda: self.page.wait_for_timeout(1) or condition(), PATIENCE / 1000)

    def _await_start(self):
        self.page.wait_for_function("() => window.jupyterapp")
        self.page.evaluate("async () => { await jupyterapp.restored; }")
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")

    def _note_request(self, request):
        if route := request.url.partition("/dtrain/api/")[2]:
            self.requests.append(f"{request.method} {route}")
            self._unanswered.add(request)

    def _note_error(self, error):
        if "jupyter-dtrain" in (error.stack or ""):
            self.errors.append(error.stack)
