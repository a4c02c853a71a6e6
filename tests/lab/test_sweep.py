"""A sweep's card, its row in the sidebar and its view; and the job view's stacks, usage and attempts."""

import dataclasses
import re
import time

from playwright.sync_api import expect

import jupyter_dtrain as dtrain
from tests.card.samples import STALLED
from tests.support.jobs import Gate, submit

MARKUP = "<img src=x>"


def test_a_sweep_is_one_card_one_row_and_one_notification(lab, project):
    page, gate = lab.page, Gate(project)
    cell = f"""%%dtrain submit --name grid --sweep rate=1,2,3,4 --max-parallel 1
for step in range(20): dtrain.log(loss=0.9 ** (rate * step))
if rate == 2: raise ValueError({MARKUP!r})
if rate == 3:
    {gate.code}
"""
    lab.open_notebook("%load_ext jupyter_dtrain\nimport jupyter_dtrain as dtrain\nrate = 0", cell)
    lab.run_cell(0)
    card = lab.run_cell(1).locator(".dtrain-live-card")
    expect(card).to_contain_text("sweep of 4 trials")
    lab.save()
    lab.reload()
    expect(card).to_contain_text("1 pending · 1 running · 1 succeeded · 1 failed")
    expect(card).to_contain_text(f"ValueError: {MARKUP}")
    expect(card.get_by_role("img")).to_have_attribute("alt", re.compile("Curves of loss"))

    lab.command("dtrain:show-jobs")
    sidebar = page.locator("#dtrain-sidebar")
    group, trials = sidebar.locator("[data-sweep] .dtrain-row-summary"), sidebar.locator("[data-job]")
    expect(group).to_contain_text("4 trials")
    expect(trials).to_have_count(0)
    group.press("ArrowRight")
    expect(trials.locator(".dtrain-row-name")).to_have_text([f"{each}: rate={each + 1}" for each in range(4)])
    group.press("ArrowDown")
    expect(trials.first.locator(".dtrain-row-summary")).to_be_focused()
    lab.screenshot("sweep-card")
    sidebar.get_by_role("searchbox").fill("rate=2")
    expect(group).to_contain_text("1 of 4 trials")
    expect(trials).to_have_count(1)
    sidebar.get_by_role("searchbox").fill("")

    card.get_by_role("button", name="Cancel").click()
    page.locator(".jp-Dialog .jp-mod-accept").click()
    expect(card).to_contain_text("1 succeeded · 1 failed · 2 cancelled")
    expect(page.locator(".jp-toast-message")).to_have_text(
        ["Sweep grid ended: 2 cancelled, 1 failed, 1 succeeded."]
    )

    expect(group).to_contain_text("2 cancelled")  # till then, its Delete key would cancel
    group.hover()
    sidebar.get_by_role("button", name="Compare trials").click()
    view = page.locator(".dtrain-job:visible")
    legend = view.locator(".dtrain-chart-legend .dtrain-chart-job")
    expect(legend).to_contain_text(["rate=1", "rate=2"])
    lab.screenshot("sweep-view")
    view.get_by_role("checkbox", name="Draw grid-0").uncheck()
    expect(legend.first).to_have_text("rate=2")

    group.press("Delete")
    page.locator(".jp-Dialog .jp-mod-accept").click()
    expect(view).to_contain_text("There is no sweep")
    assert dtrain.list_jobs() == []


def test_the_job_view_takes_stacks_and_shows_usage_and_attempts(lab, project, store, tmp_path):
    gate = Gate(project)
    code = f"""
        import pathlib, signal
        died = pathlib.Path({str(tmp_path / "died")!r})
        for step in range(10, 20) if died.exists() else range(10):
            dtrain.log(step=step, loss=0.9**step)
        if not died.exists():
            died.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        {gate.code}
    """
    job = submit(code, retries=1)
    lab.open()
    lab.command("dtrain:open-job", id=job.id)
    view = lab.page.locator(".dtrain-job")

    def tab(name):
        view.get_by_role("tab", name=name).click()
        return view.get_by_role("tabpanel")

    expect(view).to_contain_text("attempt 2 of 2")
    expect(tab("Curves")).to_contain_text("1 restart")
    lab.screenshot("job-restarts")
    expect(tab("Attempts")).to_contain_text("SIGKILL")
    expect(view.get_by_role("status").first).to_contain_text("Running")
    tab("Stacks").get_by_role("button", name="Take stacks now").click()
    expect(view.locator("summary").first).to_contain_text("rank")
    gate.open()
    job.wait()

    folder = store.folder(job.id)
    stacks = dataclasses.replace(STALLED.stacks, taken_at=time.time(), headline=MARKUP)
    folder.save(dataclasses.replace(folder.snapshot(), stacks=stacks, usage=STALLED.usage))
    expect(view.get_by_role("heading", name=MARKUP)).to_be_visible()
    expect(view.get_by_text("queue.get()")).to_be_visible()
    expect(view.get_by_text("all_reduce(total)")).to_be_hidden()
    lab.screenshot("job-stacks")
    expect(view).to_contain_text(re.compile("6 GPU-hours.*Hint: The GPUs of node 1 sit idle"))
    expect(tab("Nodes").get_by_role("row").last).to_contain_text("2 × 90%")
    lab.screenshot("job-usage")
