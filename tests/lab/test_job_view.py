import contextlib
import re

import pytest

from tests.support.jobs import Gate, failure_of, submit, write

expect = pytest.importorskip("playwright.sync_api").expect

HTML = "<img src=x onerror=window.ran=1>"
LINES = 80_000  # more than the view holds at once

_TOP_LINE = """pane => {
    const { left, top } = pane.getBoundingClientRect();
    return document.elementFromPoint(left + 20, top + 4).closest('.dtrain-log-row')?.textContent ?? '';
}"""
# Scrolls to the edge of what is loaded until the wanted line is drawn, and notes any gap on the way.
_TRAVEL = """async (pane, [upwards, wanted]) => {
    const frame = () => new Promise(requestAnimationFrame);
    const numberOf = row => parseInt(row.textContent.split('line ')[1]);
    const seen = { faults: [], mostDrawn: 0, mostHeld: 0 };
    for (;;) {
        pane.scrollTop = upwards ? 0 : pane.scrollHeight;
        await frame(), await frame();
        const drawn = [...pane.querySelectorAll('.dtrain-log-row')].map(numberOf);
        if (drawn.some((number, index) => index && number !== drawn[index - 1] + 1)) seen.faults.push(drawn);
        seen.mostDrawn = Math.max(seen.mostDrawn, drawn.length);
        seen.mostHeld = Math.max(seen.mostHeld, pane.scrollHeight / 18);
        if (drawn.includes(wanted)) return seen;
    }
}"""
_AT_REST = """async pane => {
    for (let still = 0, last; still < 20; last = pane.scrollTop) {
        await new Promise(requestAnimationFrame);
        still = pane.scrollTop === last ? still + 1 : 0;
    }
}"""
_INK = """(canvas, name) => {
    const probe = document.createElement('canvas').getContext('2d');
    probe.fillStyle = getComputedStyle(canvas).getPropertyValue(name);
    probe.fillRect(0, 0, 1, 1);
    const [wanted] = new Uint32Array(probe.getImageData(0, 0, 1, 1).data.buffer);
    const pixels = canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height).data;
    return new Uint32Array(pixels.buffer).includes(wanted);
}"""


def open_job(lab, job):
    lab.command("dtrain:open-job", id=job.id)
    return lab.page.locator(".dtrain-job:visible")


def open_tab(view, name):
    view.get_by_role("tab", name=name).click()
    return view.get_by_role("tabpanel")


def expect_polled(lab, job, wanted):
    def routes(requests):
        paths = (request.partition("?")[0] for request in requests)
        return {path.partition(job.id)[2] for path in paths if job.id in path}

    assert routes(lab.requests_during(1.5, enough=lambda requests: routes(requests) >= wanted)) == wanted


@contextlib.contextmanager
def moved_away(path):
    aside = path.rename(path.parents[2] / f"aside-{path.name}")
    yield
    aside.rename(path)


def test_a_live_log_reads_as_in_a_terminal_and_rests_when_hidden(lab, project):
    first, second = Gate(project), Gate(project)
    job = submit(
        rf"""
        rank = int(os.environ["RANK"])
        print(f"hello from {{rank}}")
        if rank == 0:
            print({HTML!r}, "\x1b]8;;javascript:1\x07link\x1b]8;;\x07")
            print("\x1b[31mred\x1b[0m \x1b[1;32mgreen\x1b[0m \x1b[44mon blue\x1b[0m")
            print("abcdef\rXY\ngone\r\x1b[2Kkept\nold\n\x1b[Anew\nab\bc\td")
            print("bar 10%", end="", flush=True)
            {first.code}
            print("\rbar 100%")
        {second.code}
        """,
        procs=2,
        name="chatty",
        timeout="2h",
    )
    lab.open()
    view = open_job(lab, job)
    rows = view.locator(".dtrain-log-row")
    expect(rows.filter(has_text="hello")).to_have_count(2)
    expect(rows.last).to_have_text("rank 0 bar 10%")
    expect(view.locator(".dtrain-job-header")).to_contain_text(re.compile(r"times out in [12]h"))
    first.open()
    expect(rows.filter(has_text="bar")).to_have_text(["rank 0 bar 100%"])
    lab.screenshot("job-log")

    view.get_by_label("Rank", exact=True).select_option("0")
    printed = [
        "hello from 0",
        f"{HTML} link",
        "red green on blue",
        "XYcdef",
        "kept",
        "new",
        "ac      d",
        "bar 100%",
    ]
    lab.until(lambda: rows.all_text_contents() == printed)
    colours = rows.nth(2).locator("span").evaluate_all("all => all.map(span => getComputedStyle(span).color)")
    assert len(set(colours)) == 3
    expect(view.locator("img, a")).to_have_count(0)

    view.get_by_label("Rank", exact=True).select_option("")
    view.get_by_label("Search the log").fill("HELLO F")
    expect(rows).to_have_count(2)
    expect(view.locator("mark")).to_have_text(["hello f"] * 2)
    view.get_by_label("Search the log").fill("(.*")
    expect(view).to_contain_text("No line holds this text.")

    expect_polled(lab, job, {"", "/logs"})
    nodes = open_tab(view, "Nodes")
    expect(nodes.get_by_role("listitem")).to_have_text(["rank 0 ●Running", "rank 1 ●Running"])
    lab.screenshot("job-nodes")
    expect_polled(lab, job, {""})
    lab.command("launcher:create")
    expect_polled(lab, job, set())

    open_job(lab, job)
    expect(lab.page.locator(".dtrain-job")).to_have_count(1)
    view.get_by_role("button", name="Cancel").press("Enter")
    lab.page.locator(".jp-Dialog .jp-mod-accept").click()
    expect(view.locator("header")).to_contain_text("Cancelled")
    view.get_by_role("button", name="Delete").press("Enter")
    lab.page.locator(".jp-Dialog .jp-mod-accept").click()
    expect(view.get_by_role("alert")).to_contain_text("may have been deleted")


def test_a_long_log_can_be_read_from_end_to_end(lab, project):
    burst, end = Gate(project), Gate(project)
    job = submit(
        f"""
        print("line 0 needle")
        {burst.code}
        for number in range(1, {LINES}): print(f"line {{number}} {{'.' * 20}}")
        {end.code}
        print("line {LINES} needle")
        """
    )
    lab.open()
    view = open_job(lab, job)
    pane, follow = view.get_by_role("log"), view.get_by_label("Follow")
    expect(pane).to_contain_text("line 0 needle")

    # Left far behind, it goes straight to the tail.
    with lab.unreachable():
        burst.open()
        lab.until(lambda: f"line {LINES - 1} " in job.logs())
    expect(pane.get_by_text(f"line {LINES - 1} ")).to_be_in_viewport()
    assert pane.evaluate("pane => pane.scrollHeight / 18") < LINES / 4
    expect(follow).to_be_checked()

    pane.press("PageUp")
    expect(follow).not_to_be_checked()
    pane.evaluate(_AT_REST)  # the scroll is animated
    height = pane.evaluate("pane => pane.scrollHeight")
    with lab.unreachable():
        pane.evaluate("pane => pane.scrollTop = 180")
        pane.evaluate(_AT_REST)
        reading = lab.until(lambda: pane.evaluate(_TOP_LINE))
    lab.until(lambda: pane.evaluate("pane => pane.scrollHeight") > height)
    open_tab(view, "Nodes"), open_tab(view, "Log")
    lab.until(lambda: pane.evaluate(_TOP_LINE) == reading)

    for upwards, wanted in (True, 0), (False, LINES - 1):
        seen = pane.evaluate(_TRAVEL, [upwards, wanted])
        assert seen["faults"] == []
        assert seen["mostDrawn"] < 200
        assert seen["mostHeld"] < LINES * 0.6

    pane.press("Home")
    expect(pane.get_by_text("line 0 needle")).to_be_in_viewport()
    expect(follow).not_to_be_checked()
    pane.press("End")
    expect(follow).to_be_checked()
    end.open()
    expect(pane.get_by_text(f"line {LINES} needle")).to_be_in_viewport()
    view.get_by_label("Search the log").fill("needle")
    expect(pane.locator(".dtrain-log-row")).to_have_text(
        ["rank 0 line 0 needle", f"rank 0 line {LINES} needle"]
    )


def test_curves_are_read_zoomed_and_overlaid(lab, store):
    code = f"""
        for step in range(201):
            dtrain.log(step=step, loss=float(sys.argv[1]) / (step + 1), **{{{HTML!r}: step % 50 - 10}})
        dtrain.log(step=0, accuracy=0.5, broken=float("nan"))
        print(*(f"{{chr(27)}}[{{code}}m colour" for code in [*range(30, 38), 90, 0, *range(41, 47)]))
        """
    job, other = submit(code, "1", name="first"), submit(code, "3", name=HTML)
    job.wait(), other.wait()
    lab.open()
    view = open_job(lab, job)
    view.get_by_role("tab", name="Log").press("ArrowRight")
    expect(view.get_by_role("tab", name="Curves")).to_be_focused()
    expect(view.locator(".dtrain-chart h3")).to_have_text(["loss", HTML, "accuracy", "broken"])
    expect(view.get_by_role("figure", name="broken")).to_contain_text("not finite")
    chart = view.get_by_role("figure", name="loss")
    plot, canvas, values = chart.get_by_role("application"), chart.locator("canvas"), chart.locator("strong")
    expect(values).to_have_text(["0.004975"])

    overlay = view.get_by_role("button", name="Overlay")
    expect(overlay).to_have_attribute("aria-disabled", "false")  # the other jobs come by their own request
    overlay.press("Enter")
    expect(values).to_have_text(["0.004975", "0.01493"])
    expect(chart.get_by_role("listitem").last).to_contain_text(HTML)
    assert len({path.get_attribute("stroke-dasharray") for path in chart.locator("path").all()}) == 2
    plot.press("Home"), plot.press("ArrowRight")
    expect(values).to_have_text(["0.5", "1.5"])
    plot.press("+")
    expect(chart.get_by_role("button", name="Reset zoom")).to_be_visible()
    plot.press("End")
    expect(chart.get_by_role("listitem").first).to_contain_text("step 100")
    plot.press("0")
    expect(chart.get_by_role("button", name="Reset zoom")).to_be_hidden()

    box, mouse = chart.locator(".u-over").bounding_box(), lab.page.mouse
    mouse.move(box["x"] + box["width"] * 0.25, box["y"] + 50)
    expect(chart.get_by_role("listitem").first).to_contain_text("step 50")
    mouse.down(), mouse.move(box["x"] + box["width"] * 0.75, box["y"] + 50, steps=3), mouse.up()
    expect(chart.get_by_role("button", name="Reset zoom")).to_be_visible()
    plot.press("Home")
    expect(chart.get_by_role("listitem").first).to_contain_text(re.compile("step 5[01]"))
    plot.dblclick()
    expect(chart.get_by_role("button", name="Reset zoom")).to_be_hidden()
    lab.screenshot("job-curves")

    linear = canvas.evaluate("canvas => canvas.toDataURL()")
    for switch in view.get_by_label("Log scale").all():
        switch.press("Space")
    lab.until(lambda: canvas.evaluate("canvas => canvas.toDataURL()") != linear)
    lab.until(lambda: canvas.evaluate(_INK, "--dtrain-curve-0"))
    lab.theme("Dark")
    lab.until(lambda: canvas.evaluate(_INK, "--jp-border-color2"))
    lab.screenshot("job-curves-dark")
    expect(open_tab(view, "Log")).to_contain_text("colour")
    lab.screenshot("job-log-dark")
    expect(open_tab(view, "Curves").get_by_label("Log scale").first).to_be_checked()
    lab.page.set_viewport_size({"width": 680, "height": 800})
    lab.until(lambda: canvas.bounding_box()["width"] <= chart.bounding_box()["width"] + 1 < 400)
    lab.screenshot("job-curves-narrow")

    with moved_away(store.folder(other.id).path):
        expect(view.get_by_role("alert")).to_contain_text("may have been deleted")
        expect(values).to_have_count(1)
    expect(values).to_have_count(2)
    view.get_by_role("button", name="Remove").press("Enter")
    expect(values).to_have_count(1)
    expect(view.locator("img")).to_have_count(0)


def test_a_failed_job_shows_its_error_code_and_artifacts_through_every_outage(lab, store):
    write("helper.py", "def divide(a, b):\n    return a / b\n")
    job = submit(
        f"""
        import helper
        for name in [{HTML!r}, *(f"part/{{number:03}}.txt" for number in range(120))]:
            path = dtrain.output_dir() / name
            path.parent.mkdir(exist_ok=True)
            path.write_text("<script>kept</script>")
        helper.divide(1, 0)
        """,
        name=HTML,
    )
    failure_of(job)
    lab.open()
    view = open_job(lab, job)
    expect(view.get_by_role("heading", level=2)).to_have_text(HTML)
    expect(view.get_by_role("tabpanel", name="Error")).to_contain_text(
        re.compile("return a / b.*ZeroDivisionError", re.S)
    )
    lab.screenshot("job-error")

    code = open_tab(view, "Code")
    expect(code.locator("code span[class]").first).to_have_text("import")
    expect(code).to_contain_text(HTML)
    lab.screenshot("job-code")
    code.get_by_label("File").select_option(index=1)
    expect(code).to_contain_text("return a / b")
    expect(open_tab(view, "Receipt")).to_contain_text("helper")
    lab.screenshot("job-receipt")

    artifacts = open_tab(view, "Artifacts")
    with lab.page.expect_download() as download:
        artifacts.get_by_role("link", name=HTML).press("Enter")
    assert download.value.path().read_text() == "<script>kept</script>"
    lab.screenshot("job-artifacts")
    artifacts.get_by_role("button", name="Next").press("Enter")
    expect(artifacts.get_by_role("link")).to_have_count(21)
    expect(view.locator("img")).to_have_count(0)

    alert, folder = view.get_by_role("alert"), store.folder(job.id).path
    with lab.unreachable():
        expect(alert).to_contain_text("can't be reached")
        expect(artifacts).to_be_visible()
    expect(alert).to_have_count(0)
    with moved_away(folder):
        expect(alert).to_contain_text("may have been deleted")
    expect(view.locator("header")).to_contain_text("Failed")
    record = (folder / "job.json").read_bytes()
    (folder / "job.json").write_text("{")
    expect(view.locator("header")).to_contain_text("Damaged")
    expect(view.get_by_role("button", name="Delete")).to_be_visible()
    lab.screenshot("job-damaged")
    (folder / "job.json").write_bytes(record)
    expect(view.locator("header")).to_contain_text("Failed")

    detail = lab.server.request("GET", f"dtrain/api/jobs/{job.id}").json()
    lab.page.route(re.compile(rf"/jobs/{job.id}(\?|$)"), lambda route: route.fulfill(json=detail))
    for link, links in ("https://console.example/job", 1), ("javascript:window.ran=1", 0):
        detail["link"] = link
        expect(view.get_by_role("link", name="Console")).to_have_count(links)
    assert lab.page.evaluate("window.ran") is None

    lab.reload()
    expect(view.get_by_role("heading", level=2)).to_have_text(HTML)


def test_notebook_7_shows_the_view_beside_the_notebook(lab):
    job = submit("print('hello')")
    lab.open_notebook("", app="notebooks")
    view = open_job(lab, job)
    expect(view.get_by_role("log")).to_contain_text("hello")
    expect(view.get_by_text("hello")).to_be_in_viewport()
    expect(view.get_by_role("tab", name="Artifacts")).to_be_in_viewport()
    expect(lab.cell(0)).to_be_visible()
