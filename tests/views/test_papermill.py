"""Whole notebooks, run headless."""

import re
import shutil
import subprocess
from pathlib import Path

import nbformat
import pytest

import jupyter_dtrain as dtrain
from tests.support.jobs import processes_of, require_model, until, write
from tests.support.notebooks import EXAMPLES, PAPERMILL, papermill, write_notebook

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("project")]


def printed(outputs):
    """A kernel sends its two streams in any order, and cut at any place."""
    return "".join(each.text for each in outputs if each.get("name") == "stdout")


def test_the_quickstart_shares_its_work_and_gives_the_results_that_it_gives_without_the_line():
    notebook = nbformat.read(EXAMPLES / "01-quickstart.ipynb", as_version=4)
    code_cells = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    assert re.findall("%%dtrain.*|dtrain\\.", "\n".join(code_cells)) == ["%%dtrain submit --procs 2"]
    # The same kernel then runs it all again, which saves the imports.
    plain = [cell.replace("%%dtrain submit --procs 2\n", "") for cell in code_cells]
    notebook.cells += map(nbformat.v4.new_code_cell, ["%reset -f", *plain])
    nbformat.write(notebook, "in.ipynb")
    code, outputs = papermill()
    assert code == 0, outputs
    results = re.findall(r"from ([\d.]+) to ([\d.]+)\n.*held-out digits: ([\d.]+)%", printed(outputs))
    with_the_line, without = ([float(number) for number in each] for each in results)
    assert with_the_line == pytest.approx(without, rel=0.005, abs=2e-4) and without[-1] >= 95
    card = next(each.data["text/plain"] for each in outputs if "data" in each)
    assert "`model`: 64 rows a step, 32 on each of 2 ranks" in card and "runs whole" not in card


@pytest.mark.example
def test_the_example_of_ddp_by_hand_trains_a_good_model():
    shutil.copy(EXAMPLES / "11-ddp-by-hand.ipynb", "in.ipynb")
    code, outputs = papermill()
    assert code == 0, outputs
    assert float(re.search(r"held-out digits: ([\d.]+)%", printed(outputs))[1]) >= 95
    assert "[rank 1] My shard has 674 of 1347 digits" in dtrain.get_job().logs()


def test_a_progress_line_goes_and_leaves_what_else_the_cell_printed():
    write("train.py", "pass")
    write_notebook("print('before')\n%dtrain submit train.py --rehearse --dry-run")
    code, outputs = papermill()
    assert code == 0, outputs
    assert printed(outputs).startswith("before\n")
    assert [each["data"] for each in outputs if "data" in each] == [{"text/plain": ""}]


@pytest.mark.example
def test_the_transformers_example_fine_tunes_on_two_ranks():
    require_model("distilbert/distilbert-base-uncased")
    shutil.copy(EXAMPLES / "02-transformers.ipynb", "in.ipynb")
    code, outputs = papermill()
    assert code == 0, outputs
    assert float(re.search(r"held-out reviews: ([\d.]+)%", printed(outputs))[1]) >= 85
    assert "[rank 1] Process 1 of 2" in dtrain.get_job().logs()
    assert any("loss" in row for row in dtrain.get_job().metrics())


def test_parameters_drive_the_flags_and_the_final_card_is_saved():
    write_notebook("%%dtrain submit --procs {procs} --timeout {timeout} --dry-run={dry}\nprint('loss=0.5')")
    code, [card] = papermill("-p", "procs", "3", "-p", "timeout", "None", "-p", "dry", "False")
    assert code == 0
    assert "succeeded" in card.data["text/html"].lower()
    assert "3 procs" in card.data["text/plain"]


def test_a_failed_job_fails_the_run():
    write_notebook("%%dtrain submit\nraise ValueError('bad batch')", "print('later')")
    code, [card, error] = papermill()
    assert code == 1
    assert "failed" in card.data["text/plain"].lower()
    assert (error.ename, "ValueError: bad batch" in error.evalue) == ("JobFailed", True)


def test_a_detached_job_is_waited_for_where_its_result_is_read():
    write_notebook("%%dtrain submit --detach --pull x\nimport time; time.sleep(1); x = 42", "print(x)")
    code, outputs = papermill()
    assert (code, printed(outputs)) == (0, "42\n")
    assert outputs[0].data["text/plain"].startswith("✓ succeeded")


def test_a_killed_run_cancels_its_job():
    write_notebook("%%dtrain submit\nimport time; time.sleep(600)")
    run = subprocess.Popen(PAPERMILL, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    [job] = until(dtrain.list_jobs)
    until(lambda: job.state == "running")
    run.kill()
    run.wait()
    until(lambda: job.state == "cancelled" and not processes_of(job))


def test_a_secrets_value_is_stored_nowhere(store, monkeypatch):
    secret = "swordfish-0123"
    monkeypatch.setenv("HUB_TOKEN", secret)
    Path(".env").write_text(f"API_KEY={secret[::-1]}")
    flags = "--secret HUB_TOKEN --env-file .env --setup 'echo $HUB_TOKEN'"
    body = "import os\nkept = os.environ['HUB_TOKEN']\n"
    body += "print(kept, os.environ['API_KEY']); dtrain.log(**{kept: 1})"
    write_notebook(
        f"%%dtrain submit {flags} --dry-run\n{body}",
        f"%%dtrain submit {flags}\n{body}",
        "%dtrain logs",
        f"%%dtrain submit {flags}\n{body}\nraise PermissionError(kept)",
    )
    code, outputs = papermill()
    assert (code, outputs[-1].evalue.endswith("PermissionError: ***")) == (1, True)
    assert "[rank 0] *** ***" in printed(outputs)
    until(lambda: not any(map(processes_of, dtrain.list_jobs())))  # or a file may go as it is read
    for path in (Path("out.ipynb"), *filter(Path.is_file, store.home.rglob("*"))):
        assert secret.encode() not in path.read_bytes(), path
        assert secret[::-1].encode() not in path.read_bytes(), path
