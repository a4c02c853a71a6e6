"""The sidebar, status bar, notifications and commands. A page is slow to load, so each test is a tour."""

import dataclasses
import json
import re
import shutil
import time

import nbformat
import pytest
from playwright.sync_api import expect

from jupyter_dtrain.snapshot import State
from jupyter_dtrain.store.store import JobStore
from tests.support.jobs import Gate, submit
from tests.support.server import add_finished_job

MARKUP = "<img src=x onerror=alert(1)>"
LIGHT_POLL = "GET jobs?limit=10"


class Sidebar:
    def __init__(self, lab):
        self.lab, self.page = lab, lab.page
        self.node = self.page.locator("#dtrain-sidebar")
        self.rows = self.node.locator("[data-job]")
        self.names = self.rows.locator(".dtrain-row-name")
        self.search = self.node.get_by_role("searchbox")
        self.dialog = self.page.locator(".jp-Dialog")
        self.count = self.page.locator(".dtrain-status")

    def open(self):
        self.lab.open()
        self.page.wait_for_selector(".jp-Launcher")  # which takes the focus as it opens
        self.lab.command("dtrain:show-jobs")

    def row(self, job):
        return self.node.locator(f"[data-job={job.id}]")

    def summary(self, job):
        return self.row(job).locator(".dtrain-row-summary")

    def answer(self, text, button):
        expect(self.dialog).to_contain_text(text)
        expect(self.dialog.locator("img")).to_have_count(0)
        answered = self.dialog.element_handle()
        self.dialog.get_by_role("button", name=re.compile(f"^{button}$", re.I)).click()
        answered.wait_for_element_state("hidden")  # its going moves the focus

    def notifications(self):
        return self.page.locator(".jp-toast-message").all_inner_texts()

    def requests_during(self, seconds):
        """Without the number that Jupyter adds to defeat caches."""
        return {re.sub(r"[?&]\d+$", "", each) for each in self.lab.requests_during(seconds)}

    def hide_page(self, hidden):
        """A headless browser never hides a page by itself."""
        self.page.evaluate(
            """hidden => {
                Object.defineProperty(document, 'hidden', { value: hidden, configurable: true });
                document.dispatchEvent(new Event('visibilitychange'));
            }""",
            hidden,
        )

    def photograph(self, name):
        self.lab.screenshot(f"sidebar-{name}")


@pytest.fixture
def sidebar(lab):
    return Sidebar(lab)


def end_a_job(store, *details):
    """While the page polls. The server would give a half-written job a follower."""
    store.publish(add_finished_job(JobStore(store.home / "aside"), time.time(), *details))


def amend(folder, **changes):
    folder.save(dataclasses.replace(folder.snapshot(), **changes))
    return folder


def give_origin(folder, notebook, cell_id):
    path = folder.path / "job.json"
    origin = {"folder": str(notebook.parent), "notebook": str(notebook), "cell_id": cell_id}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"origin": origin}))
    return folder


def write_long_notebook(path):
    cells = [nbformat.v4.new_code_cell(f"step = {number}", id=f"cell-{number}") for number in range(60)]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), path)
    return path


def expect_active_cell(page, source):
    cell = page.locator(".jp-Notebook .jp-Cell.jp-mod-active")
    expect(cell).to_contain_text(source)
    expect(cell).to_be_in_viewport()


def test_the_empty_sidebar_teaches_cells_that_work_and_leads_back_to_them(sidebar, lab):
    page = lab.page
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    lab.open_notebook("", "")
    page.locator(".lm-TabBar-tab[data-id=dtrain-sidebar]").click()
    expect(sidebar.node).to_contain_text("No jobs yet")
    expect(sidebar.node).to_contain_text("No clusters.")
    sidebar.photograph("empty")
    for index in range(2):
        sidebar.node.locator(".dtrain-first-job-cell button").nth(index).click()
        lab.cell(index).locator(".cm-content").click()
        page.keyboard.insert_text(page.evaluate("navigator.clipboard.readText()"))
        lab.run_cell(index)
    expect(sidebar.rows).to_contain_text(re.compile(r"just now.*Succeededloss 0\.0101local.*2 procs"))

    lab.cell(0).locator(".cm-content").click()
    lab.save()
    lab.close_notebook()
    sidebar.rows.get_by_role("button", name="Go to cell").click()
    expect_active_cell(page, "%%dtrain submit")
    lab.command("notebook:delete-cell")
    sidebar.rows.get_by_role("button", name="Go to cell").click()
    sidebar.answer("is no longer in train.ipynb", "OK")


def test_a_large_store_is_paged_searched_and_steered_by_keyboard(sidebar, lab, store):
    page, keys, long_ago = lab.page, lab.page.keyboard, time.time() - 5400
    old = [add_finished_job(store, long_ago + number, f"old-{number}") for number in range(98)]
    failed = add_finished_job(store, long_ago + 100, "bert", State.FAILED, "vertex")
    linked = amend(add_finished_job(store, long_ago + 101, "gpt", backend="ray"), link="https://ray.test/1")
    marked = amend(
        add_finished_job(store, long_ago + 102, MARKUP), link="javascript:alert(1)", activity=MARKUP
    )
    sidebar.open()
    expect(sidebar.search).to_be_focused()
    expect(sidebar.rows).to_have_count(50)
    expect(sidebar.row(failed)).to_contain_text("bert1h ago✗Failedloss 0.5vertex · 1 node × 1 proc")
    expect(sidebar.names.first).to_have_text(MARKUP)
    expect(sidebar.node.locator("img")).to_have_count(0)
    expect(sidebar.rows.get_by_role("link")).to_have_count(1)
    expect(sidebar.row(linked).get_by_role("link")).to_have_attribute("href", "https://ray.test/1")

    keys.type("OLD-9 local")
    expect(sidebar.names).to_have_text([f"old-{number}" for number in (*range(97, 89, -1), 9)])
    keys.type("x")
    expect(sidebar.node).to_contain_text("No job matches.")
    keys.press("Escape")
    for name, value, only in (("State", "failed", "bert"), ("Backend", "ray", "gpt")):
        sidebar.node.get_by_role("combobox", name=name).select_option(value)
        expect(sidebar.names).to_have_text([only])
        sidebar.node.get_by_role("combobox", name=name).select_option("")
    expect(sidebar.rows).to_have_count(50)

    # The list is one stop for Tab, with that job's buttons.
    sidebar.search.press("ArrowDown")
    expect(sidebar.summary(marked)).to_be_focused()
    keys.press("End")
    expect(sidebar.summary(old[51])).to_be_focused()
    for name in ("Delete job", "Newer jobs", "Older jobs"):
        keys.press("Tab")
        expect(page.locator(":focus")).to_have_accessible_name(name)
    for shown in ("51–100 of 101", "101–101 of 101"):
        keys.press("Enter")
        expect(sidebar.node).to_contain_text(shown)
    expect(sidebar.names).to_have_text(["old-0"])
    store.remove(old[0])
    expect(sidebar.node).to_contain_text("51–100 of 100")
    sidebar.node.get_by_role("button", name="Newer jobs").click()
    expect(sidebar.names.first).to_have_text(MARKUP)

    sidebar.search.press("ArrowDown")
    keys.press("Delete")
    expect(sidebar.dialog).to_contain_text(f"Delete {MARKUP} ({marked.id})")
    keys.press("Enter")
    expect(sidebar.summary(marked)).to_be_focused()
    assert marked.exists
    keys.press("Delete")
    expect(sidebar.dialog.get_by_role("button", name="Keep")).to_be_focused()
    keys.press("Tab")
    keys.press("Enter")
    expect(sidebar.summary(linked)).to_be_focused()
    assert not marked.exists
    keys.press("Enter")
    expect(page.locator(".lm-DockPanel .lm-TabBar-tab.lm-mod-current")).to_contain_text("gpt")

    assert sidebar.notifications() == []
    assert lab.server.request("GET", "api/kernels").json() == []


def test_jobs_are_counted_cancelled_and_announced(sidebar, lab, store, project):
    page, gate = lab.page, Gate(project)
    add_finished_job(store, time.time(), "before-the-page")
    slow = submit(f"dtrain.log(loss=0.3125)\n{gate.code}\n1 / 0", name="slow")
    unwanted = submit("time.sleep(600)", name="unwanted")
    lab.open()
    expect(sidebar.count).to_have_text("2 running")
    sidebar.count.press("Enter")
    expect(sidebar.row(slow)).to_contain_text(re.compile("Running.*loss 0.3125"))

    sidebar.photograph("running")
    sidebar.row(unwanted).get_by_role("button", name="Cancel job").click()
    sidebar.answer(f"Cancel unwanted ({unwanted.id}) on local?", "Keep Running")
    lab.command("dtrain:delete-job", id=unwanted.id, wait=False)
    sidebar.answer("Cancel it first", "OK")
    assert not store.folder(unwanted.id).cancel_requested_at
    lab.choose_in_palette("Cancel Job…")
    sidebar.dialog.get_by_role("combobox").select_option(f"unwanted ({unwanted.id}), running")
    sidebar.answer("Cancel Job", "OK")
    sidebar.answer("Its ranks will stop", "Cancel Job")
    lab.until(lambda: sidebar.notifications() == ["Job unwanted was cancelled."])
    expect(sidebar.count).to_have_text("1 running")

    # Between two polls, and then more than one poll asks for. They bury the slow job.
    end_a_job(store, MARKUP)
    lab.until(lambda: f"Job {MARKUP} succeeded." in sidebar.notifications())
    expect(page.locator(".Toastify img")).to_have_count(0)
    sidebar.hide_page(True)
    assert lab.requests_during(3.2) == []
    for state in [State.SUCCEEDED] * 11 + [State.FAILED]:
        end_a_job(store, "sweep", state)
    sidebar.hide_page(False)
    lab.until(lambda: "12 jobs ended: 1 failed, 11 succeeded." in sidebar.notifications())

    gate.open()
    toast = page.locator(".Toastify__toast", has_text="Job slow failed.")
    expect(toast).to_contain_text("ZeroDivisionError")
    expect(toast).not_to_contain_text("Traceback")
    expect(sidebar.count).to_have_count(0)
    sidebar.photograph("notifications")
    lab.command("application:toggle-left-area")
    assert sidebar.requests_during(2) <= {LIGHT_POLL}
    assert sum("12 jobs" in each or "slow" in each for each in sidebar.notifications()) == 2
    toast.get_by_role("button", name="Open").click()
    expect(page.locator(".lm-DockPanel .lm-TabBar-tab.lm-mod-current")).to_contain_text("slow")


def test_clusters_and_errors_are_shown_plainly(sidebar, lab, store):
    page = lab.page
    ready = {"place": "p1", "backend": "codeflare", "name": "trainers", "state": "ready", "ours": True}
    ready |= {"shape": "head + 2 workers × 1 GPU", "activity": "", "link": "https://ray.test/"}
    ready |= {"where": "namespace=team-a"}
    theirs = ready | {"name": MARKUP, "state": "starting", "ours": False, "link": "javascript:alert(1)"}
    problem = {"place": "p2", "backend": "codeflare", "message": "The token has expired."}
    answer, deletions = {"clusters": [ready, theirs], "problems": [problem]}, []
    page.route("**/dtrain/api/clusters*", lambda route: route.fulfill(json=answer))
    page.route("**/dtrain/api/clusters/p1/trainers*", lambda route: deletions.append(route))
    kept, broken, gone = (
        add_finished_job(store, time.time() - 90, name) for name in ("kept", "broken", "gone")
    )
    sidebar.open()
    expect(sidebar.rows).to_have_count(3)

    state = broken.path / "state.json"
    sound = state.read_text()
    state.write_text("{")
    expect(sidebar.row(broken)).to_contain_text(re.compile("Damaged.*is damaged"))
    clusters = sidebar.node.get_by_role("list", name="Clusters").get_by_role("listitem")
    expect(clusters).to_contain_text(["Readycodeflare · namespace=team-a · head + 2 workers", MARKUP])
    expect(clusters.last.locator("a, button, img")).to_have_count(0)
    expect(sidebar.node).to_contain_text("codeflare: The token has expired.")
    sidebar.row(kept).hover()
    sidebar.photograph("light")
    state.write_text(sound)
    expect(sidebar.row(broken)).to_contain_text("Succeeded")
    (broken.path / "job.json").write_text("")
    expect(sidebar.row(broken)).to_contain_text("Damaged")
    sidebar.row(broken).get_by_role("button", name="Delete job").click()
    sidebar.answer(f"Delete {broken.id}", "Delete")
    expect(sidebar.row(broken)).to_have_count(0)

    shutil.rmtree(gone.path)
    lab.command("dtrain:cancel-job", id=gone.id, wait=False)
    sidebar.answer("It may have been deleted.", "OK")
    lab.command("dtrain:show-cell", id=kept.id, wait=False)
    sidebar.answer("did not come from a notebook", "OK")
    expect(sidebar.names).to_have_text(["kept"])

    lab.command("dtrain:show-clusters")
    expect(clusters.first.get_by_role("link")).to_be_focused()
    down = clusters.get_by_role("button", name="Bring down trainers")
    down.press("Enter")
    sidebar.answer("Bring down trainers on codeflare (namespace=team-a)?", "Keep")
    assert deletions == []

    def bring_down():
        down.click()
        sidebar.answer("Any jobs on it end with it.", "Bring Down")
        expect(clusters.first).to_contain_text("Stopping")
        route = lab.until(lambda: deletions).pop()
        assert route.request.method == "DELETE"
        return route

    bring_down().fulfill(status=409, json={"message": "Not allowed."})
    sidebar.answer("Not allowed.", "OK")
    route = bring_down()
    answer["clusters"].remove(ready)
    route.fulfill(status=204)
    expect(clusters).to_have_count(1)

    with lab.unreachable():
        expect(sidebar.node.get_by_role("alert").first).to_contain_text("can't be reached")
        expect(sidebar.names).to_have_text(["kept"])
        end_a_job(store, "meanwhile, with a name that is too long for its row")
        lab.theme("Dark")
        sidebar.photograph("dark")
    lab.until(lambda: any("meanwhile" in each for each in sidebar.notifications()))  # first, as it fades
    expect(sidebar.rows).to_have_count(2)
    expect(sidebar.node).not_to_contain_text("can't be reached")

    page.add_style_tag(content=".dtrain-section { max-width: 170px }")
    sidebar.photograph("narrow")
    assert sidebar.node.locator(".dtrain-section").evaluate_all(
        "sections => sections.every(each => each.scrollWidth <= each.clientWidth)"
    )
    sidebar.node.locator(".jp-AccordionPanel-title", has_text="Jobs").press("Enter")
    assert sidebar.requests_during(1.5) <= {LIGHT_POLL, "GET clusters"}


def test_notebook_7_has_the_sidebar_too(sidebar, lab, store, project):
    here, there = (write_long_notebook(project / name) for name in ("here.ipynb", "there #2.ipynb"))
    near = give_origin(add_finished_job(store, 2, "near"), here, "cell-50")
    far = give_origin(add_finished_job(store, 1, "far"), there, "cell-40")
    lab.open("notebooks/here.ipynb")
    lab.await_kernel()
    assert sidebar.requests_during(1.2) <= {LIGHT_POLL}
    lab.command("dtrain:show-jobs")
    sidebar.row(near).get_by_role("button", name="Go to cell").click()
    expect_active_cell(lab.page, "step = 50")
    expect(lab.page.locator(".jp-Cell").last).to_contain_text("step = 59")
    end_a_job(store, "short")
    lab.until(lambda: sidebar.notifications() == ["Job short succeeded."])
    sidebar.photograph("notebook-7")
    with lab.page.expect_popup() as opened:
        sidebar.row(far).get_by_role("button", name="Go to cell").click()
    expect_active_cell(opened.value, "step = 40")
