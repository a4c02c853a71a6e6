"""The card in JupyterLab and Notebook 7."""

import re

import nbformat
from playwright.sync_api import expect

import jupyter_dtrain as dtrain
from jupyter_dtrain.card import MIME_TYPE, mime_bundle
from tests.support.jobs import Gate, submit

LOAD = "%load_ext jupyter_dtrain\nimport jupyter_dtrain as dtrain\nsteps = 40"


def card_of(cell):
    return cell.locator(".dtrain-live-card")


def cell_with(bundle):
    return nbformat.v4.new_code_cell("# a card", outputs=[nbformat.v4.new_output("display_data", bundle)])


def card_requests(lab):
    return [request for request in lab.requests_during(1.2) if "/card" in request]


def await_card(lab, html):
    """Until the page has been served a card with this in it, and has gone on to ask for the next."""
    served = []

    def note(request):
        if "/card" in request.url:
            served.append(request)

    lab.page.on("requestfinished", note)
    lab.until(lambda: served and html in served[-1].response().json()["text/html"])
    lab.page.remove_listener("requestfinished", note)
    lab.until(lambda: card_requests(lab))


def saved_card(lab, state):
    """The page draws a card first, and then puts it into the notebook."""

    def save():
        [output] = lab.save().cells[1].outputs
        return output.data[MIME_TYPE]["snapshot"]["state"] == state and output.data

    return lab.until(save)


def cancel_by_keyboard(lab, card):
    card.get_by_role("button", name="Cancel").press("Enter")
    lab.page.locator(".jp-Dialog .jp-mod-accept").press("Enter")
    expect(card).to_contain_text("Cancelled")


def test_a_card_outlives_the_page_and_the_kernel(lab, project):
    gates = [Gate(project) for _ in range(4)]
    steps = "".join(f"{gate.code}\nprint('<b>passed</b> {index}')\n" for index, gate in enumerate(gates))
    first_lines = "for step in range(steps): print(f'step {step} loss={1 / (step + 1):.3f}')"
    lab.open_notebook(LOAD, f"%%dtrain submit --name watched\n{first_lines}\n{steps}", "\n" * 120)
    lab.run_cell(0)
    card = card_of(lab.run_cell(1))
    expect(card).to_contain_text("step 39")
    expect(card).to_contain_text("Running")
    expect(card.get_by_role("img", name="Curve of loss")).to_be_visible()
    lab.screenshot("card-light")

    lab.save()
    lab.reload()
    lab.await_kernel()
    gates[0].open()
    expect(card).to_contain_text("<b>passed</b> 0")

    # What the user has opened and selected stays, and the log catches up once it is let go.
    card.locator("summary").click()
    log = card.locator("pre").first
    log.select_text()
    gates[1].open()
    job = dtrain.get_job("watched")
    lab.until(lambda: "</b> 1" in job.logs())
    await_card(lab, "&lt;/b&gt; 1")
    assert "</b> 0" in lab.page.evaluate("String(getSelection())")
    expect(log).not_to_contain_text("</b> 1")
    lab.page.evaluate("getSelection().removeAllRanges()")
    expect(log).to_contain_text("</b> 1")
    expect(card.locator("details")).to_have_attribute("open", "")

    scroller = log.locator("../..")
    scroller.press("ArrowUp")
    lab.until(lambda: scroller.evaluate("scroller => scroller.scrollTop < -10"))
    lab.until(lambda: card_requests(lab))
    assert scroller.evaluate("scroller => scroller.scrollTop < -10 && scroller === document.activeElement")
    scroller.evaluate("scroller => { scroller.scrollTop = 0; }")

    lab.page.locator(".jp-Notebook .jp-WindowedPanel-outer").evaluate("pane => pane.scrollTo(0, 1e6)")
    lab.until(lambda: not card_requests(lab))
    lab.page.locator(".jp-Notebook .jp-WindowedPanel-outer").evaluate("pane => pane.scrollTo(0, 0)")

    lab.restart_kernel()
    gates[2].open()
    expect(card).to_contain_text("</b> 2")
    with lab.unreachable():
        expect(card.get_by_role("alert")).to_contain_text("The Jupyter server can't be reached")
        expect(card).to_contain_text("</b> 2")
        lab.theme("Dark")
        lab.screenshot("card-dark-unreachable")
        gates[3].open()
    expect(card).to_contain_text("Succeeded")
    expect(card.get_by_role("alert")).to_have_count(0)
    expect(card.get_by_role("button")).to_have_text(["Open"])

    saved = saved_card(lab, "succeeded")
    assert "Succeeded" in saved["text/html"] and "<b>passed</b> 3" in saved["text/plain"]
    assert card_requests(lab) == []
    card.get_by_role("button", name="Open").click()
    expect(lab.page.get_by_role("tab", name=re.compile("watched"))).to_be_visible()


def test_a_failure_and_a_cancel_while_the_kernel_is_busy(lab, project):
    never = Gate(project).code
    failing = "%%dtrain submit --procs 2\nshare = 1 / (1 - dtrain.rank())"
    lab.open_notebook(LOAD, failing, f"%%dtrain submit --name endless\n{never}", never)
    lab.run_cell(0)
    failed = card_of(lab.run_cell(1))
    expect(failed).to_contain_text("rank 1 failed in cell 2, line 2: ZeroDivisionError")
    expect(failed).to_contain_text("share = 1 / (1 - dtrain.rank())")
    lab.screenshot("card-failed")

    card = card_of(lab.run_cell(2))
    expect(card).to_contain_text("Running")
    lab.run_cell(3, wait=False)
    lab.await_kernel("busy")
    cancel_by_keyboard(lab, card)
    assert dtrain.get_job("endless").state == "cancelled"
    lab.await_kernel("busy")


def test_notebook_7(lab, project):
    lab.open_notebook(LOAD, f"%%dtrain submit\nprint('begun')\n{Gate(project).code}", app="notebooks")
    lab.run_cell(0)
    card = card_of(lab.run_cell(1))
    expect(card).to_contain_text("Running")
    lab.save()
    lab.reload()
    expect(card).to_contain_text("begun")
    lab.screenshot("card-notebook-7")
    cancel_by_keyboard(lab, card)
    assert "Cancelled" in saved_card(lab, "cancelled")["text/html"]


def test_made_up_cards_and_cards_that_have_lost_their_job(lab, project, store):
    job = submit(f"print('private output')\n{Gate(project).code}")
    lab.until(lambda: "private output" in job.logs() and job.state == "running")
    folder = store.folder(job.id)
    script = "window.ran = true"
    markup = f'<p>made up</p><script>{script}</script><img src=x onerror="{script}"><svg onload="{script}">'
    running = {"state": "running", "submitted_at": 1}
    made_up = [
        {"id": job.id, "snapshot": running},
        {"id": "zzzzzzzz", "snapshot": running},
        {"id": f"{job.id}/cancel?", "snapshot": running},
        {"id": ["x"], "snapshot": 7},
    ]
    cells = [cell_with({MIME_TYPE: data, "text/html": markup}) for data in made_up]
    lab.page.set_viewport_size({"width": 1280, "height": 1600})
    lab.open_notebook(*cells, cell_with({MIME_TYPE: {}}), cell_with(mime_bundle(folder.snapshot())))

    expect(card_of(lab.cell(0)).get_by_role("alert")).to_contain_text("is another job")
    expect(card_of(lab.cell(1)).get_by_role("alert")).to_contain_text("zzzzzzzz")
    expect(card_of(lab.cell(4))).to_contain_text("This card is empty")
    for index in range(4):
        expect(card_of(lab.cell(index))).to_contain_text("made up")
        expect(lab.cell(index).get_by_role("button", name="Cancel")).to_have_count(0)

    real = card_of(lab.cell(5))
    expect(real.get_by_role("button", name="Cancel")).to_be_visible()
    state = folder.path / "state.json"
    intact = state.read_bytes()
    # Again and again, since the job's follower may write it anew.
    lab.until(lambda: state.write_text("{") and "is damaged" in real.inner_text())
    lab.screenshot("card-made-up")
    state.write_bytes(intact)
    expect(real.get_by_role("alert")).to_have_count(0)
    assert job.state == "running"

    job.cancel()
    expect(real).to_contain_text("Cancelled")
    assert "private output" not in str(lab.save().cells[:5])
    assert lab.page.evaluate("window.ran") is None
    assert all(
        request.startswith("GET ") and "cancel" not in request.split("?")[0] for request in lab.requests
    )
