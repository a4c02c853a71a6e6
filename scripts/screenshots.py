"""Remakes the pictures in the README and the docs from real jobs in a real JupyterLab: `make screenshots`."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from playwright.sync_api import expect

from jupyter_dtrain.store.store import JobStore
from tests.browser import chromium
from tests.lab.lab import Lab
from tests.lab.server import Server

FOLDER = Path(__file__).parents[1] / "docs" / "screenshots"
TIMEOUT = 180_000  # milliseconds

SETUP = """\
%load_ext jupyter_dtrain
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

pixels, digits = load_digits(return_X_y=True)
images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
loader = DataLoader(TensorDataset(images, labels), batch_size=256, shuffle=True, drop_last=True)
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

def train(model, lr, epochs):
    optimiser = torch.optim.Adam(model.parameters(), lr=lr)
    for epoch in range(1, epochs + 1):
        for x, y in loader:
            loss = nn.functional.cross_entropy(model(x), y)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        with torch.no_grad():
            accuracy = (model(images).argmax(1) == labels).float().mean()
        print(f"epoch {epoch} loss={loss:.4f} accuracy={accuracy:.3f}")"""
TRAIN = """\
%%dtrain submit --name {name} --procs 2{flags}
train(model, lr={lr}, epochs=40)"""
SWEEP = """\
%%dtrain submit --name digits --procs 2 --sweep lr=3e-4,1e-3,1e-2 --sweep epochs=20,40 --max-parallel 2
train(model, lr, epochs)"""
CELLS = [
    SETUP,
    "%%dtrain submit --name check-data\nassert len(pixels) == 2000, 'digits are missing'",
    TRAIN.format(name="digits-slow", flags=" --pull none", lr=0.001),
    TRAIN.format(name="digits", flags="", lr=0.005),
]


@contextlib.contextmanager
def running_lab() -> Iterator[Lab]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, chromium() as browser:
        server = Server(Path(folder))
        server.start()
        try:
            page = browser.new_page(viewport={"width": 1200, "height": 790}, device_scale_factor=1.5)
            yield Lab(server, page)
        finally:
            server.stop()


def take_notebook(lab: Lab) -> None:
    lab.open_notebook(*CELLS, name="digits.ipynb")
    for index in range(len(CELLS)):
        lab.run_cell(index)
    lab.command("dtrain:show-jobs")
    expect(lab.page.locator("#dtrain-sidebar [data-job]").filter(has_text="Succeeded")).to_have_count(2)
    expect(lab.cell(3)).to_contain_text("Succeeded")
    lab.cell(3).evaluate("cell => cell.scrollIntoView({ block: 'end' })")
    take(lab, "notebook")


def take_job_view(lab: Lab) -> None:
    newest, earlier, _ = JobStore(lab.server.store).newest_first()
    lab.command("dtrain:open-job", id=newest.id)
    view = lab.page.locator(".dtrain-job")
    view.get_by_role("tab", name="Curves").click()
    view.get_by_label("Job to overlay").select_option(earlier.id)
    view.get_by_role("button", name="Overlay").click()
    expect(view.get_by_role("figure", name="loss").get_by_role("listitem")).to_have_count(2)
    lab.theme("Dark")
    lab.page.set_viewport_size({"width": 1200, "height": 540})
    take(lab, "job-view")
    lab.theme("Light")


def take_sweep(lab: Lab) -> None:
    lab.page.set_viewport_size({"width": 1200, "height": 735})
    lab.open_notebook(SETUP, SWEEP, name="sweep.ipynb")
    lab.run_cell(0)
    expect(lab.run_cell(1)).to_contain_text("6 succeeded")
    lab.command("dtrain:show-jobs")
    lab.page.locator("[data-sweep] .dtrain-row-summary").click()
    expect(lab.page.locator("[data-trial-of]")).to_have_count(6)
    lab.cell(1).evaluate("cell => cell.scrollIntoView({ block: 'end' })")
    take(lab, "sweep")


def take_panel(lab: Lab) -> None:
    lab.page.set_viewport_size({"width": 1500, "height": 1100})
    lab.open_notebook("%load_ext jupyter_dtrain\n%dtrain panel", name="panel.ipynb")
    panel = lab.run_cell(0).locator(".dtrain-panel")
    panel.get_by_label("Backend", exact=True).select_option("vertex")
    panel.get_by_label("Staging", exact=True).fill("gs://my-bucket")
    panel.get_by_label("primary Accelerator").select_option("A100")
    panel.get_by_label("primary Count").select_option("2")
    panel.get_by_role("button", name="Add pool").click()
    panel.get_by_label("worker Nodes").fill("3")
    expect(panel.locator("dd")).to_have_text(["4", "8", "8"])
    panel.screenshot(path=FOLDER / "panel.png")


def take(lab: Lab, name: str) -> None:
    lab.page.mouse.move(0, 0)
    lab.page.wait_for_timeout(1000)  # for transitions
    lab.page.screenshot(path=FOLDER / f"{name}.png", style=".Toastify { display: none }")


if __name__ == "__main__":
    expect.set_options(timeout=TIMEOUT)
    with running_lab() as lab:
        take_notebook(lab)
        take_job_view(lab)
        take_sweep(lab)
        take_panel(lab)
