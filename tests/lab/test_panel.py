"""The pool panel, in the browser."""

import tomllib

from playwright.sync_api import expect

RUN = """\
%%dtrain submit --spec shape --wait --pull size
size = dtrain.world_size()"""


def test_a_two_pool_job_is_built_saved_and_run(lab, project):
    lab.page.set_viewport_size({"width": 1280, "height": 1250})
    lab.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    (project / "dtrain.toml").write_text("# ours\n")
    start = "%load_ext jupyter_dtrain\nimport jupyter_dtrain as dtrain\n%dtrain panel --as shape"
    lab.open_notebook(start, RUN, "print('world', size)")
    panel, keys = lab.run_cell(0).locator(".dtrain-panel"), lab.page.keyboard
    line, totals = panel.get_by_label("The line for your cell"), panel.locator("dd")

    def field(label):
        return panel.get_by_label(label, exact=True)

    def press(name):
        panel.get_by_role("button", name=name).press("Enter")

    # On a list, "d" must choose a backend, where the notebook would take "d d" for deleting the cell.
    field("Backend").focus()
    keys.press("d")
    expect(line).to_have_value("%%dtrain submit --backend dask")
    keys.press("Home")
    expect(line).to_have_value("%%dtrain submit --backend local")
    field("Backend").select_option("vertex")
    expect(panel.get_by_role("alert")).to_contain_text("Vertex needs a bucket")
    field("Staging").fill("<b>bucket</b>")
    expect(panel.get_by_role("alert")).to_contain_text("--staging <b>bucket</b>: Vertex's nodes mount only")
    lab.screenshot("panel-problem")
    field("Staging").fill("gs://bucket")
    field("primary Accelerator").select_option("A100")
    expect(field("primary Count").locator("option")).to_have_text(["1", "2", "4", "8", "16"])
    field("primary Count").select_option("2")
    expect(field("primary Machine").locator("option")).to_contain_text(["Automatic", "a2-highgpu-2g"])
    press("Add pool")
    field("worker Nodes").press_sequentially("12")
    expect(totals).to_have_text(["13", "26", "26"])
    press("Show the request")
    expect(panel.get_by_label("The request")).to_contain_text('"machineType": "a2-highgpu-2g"')
    press("Copy")
    assert lab.page.evaluate("navigator.clipboard.readText()") == (
        "%%dtrain submit --backend vertex --nodes 13 --accelerator A100:2 --staging gs://bucket"
    )
    lab.screenshot("panel-light")

    lab.theme("Dark")
    for name in ("Hide the request", "Show more for worker", "Show the vertex backend's settings"):
        press(name)
    expect(field("--region")).to_be_visible()
    lab.screenshot("panel-dark")
    lab.page.set_viewport_size({"width": 420, "height": 1600})
    lab.command("application:toggle-left-area")
    lab.until(
        lambda: panel.evaluate("panel => panel.scrollWidth <= panel.clientWidth && panel.clientWidth < 420")
    )
    lab.screenshot("panel-narrow")
    lab.page.set_viewport_size({"width": 1280, "height": 1250})

    field("primary Accelerator").select_option("None")
    press("Remove worker")
    expect(field("Role")).to_be_focused()
    field("Backend").select_option("local")
    expect(line).to_have_value("%%dtrain submit --backend local")
    press("Add pool")
    field("worker Processes").fill("2")
    expect(totals).to_have_text(["2", "0", "3"])
    field("Save as profile").fill("pair")
    press("Save")
    expect(line).to_have_value("%%dtrain submit --profile pair")
    saved = (project / "dtrain.toml").read_text()
    assert saved.startswith("# ours\n")
    assert tomllib.loads(saved)["profiles"]["pair"]["pool"] == ["worker:replicas=1,procs=2"]

    lab.run_cell(1)
    expect(lab.run_cell(2)).to_contain_text("world 3")
