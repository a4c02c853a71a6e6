"""Runs small notebooks, each modelled on a way in which shipping notebook code has failed for people."""

import ast
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import jupyter_dtrain as dtrain
from tests.support.jobs import write

CASES = json.loads(Path(__file__).with_name("cases.json").read_text(encoding="utf-8"))
WARNS = {"sibling_edited_after_import": ("losses.py", 2222)}


def cases(keep):
    return [
        pytest.param(case, id=case["name"], marks=[pytest.mark.slow] if case.get("needs") else [])
        for case in CASES
        if keep(case)
    ]


def is_pure_python(case):
    return not case.get("needs") and "numpy" not in "".join(case["cells"])


def prepare(notebook, case):
    notebook.write(case.get("files", {}))
    for index, cell in enumerate(case["cells"]):
        notebook.run(cell, may_fail=index in case.get("raises", ()))


def expected(case, job):
    if case["name"] not in WARNS:
        assert job.warnings == ()
        return case["expect"]
    subject, answer = WARNS[case["name"]]
    assert subject in "".join(job.warnings)
    return answer


@pytest.mark.parametrize("case", cases(lambda case: "expect" in case))
def test_the_job_gives_the_kernels_answer_if_the_extension_was_loaded_late(open_notebook, case):
    notebook = open_notebook(tracked=False)
    prepare(notebook, case)
    job = notebook.pack(case["body"], pull=["answer"])
    assert job.run().answer() == expected(case, job)
    exported = [data for name, data in job.contents().items() if "__pycache__" not in name]
    assert sum(map(len, exported)) <= case.get("max_package_bytes", 10**7)
    assert not any(map(job.holds, case.get("must_not_contain", ())))


@pytest.mark.parametrize("case", cases(lambda case: "refuse" in case))
def test_what_cannot_travel_is_refused_by_name(notebook, case):
    prepare(notebook, case)
    assert f"`{case['refuse']}" in notebook.refusal(case["body"], pull=["answer"])


@pytest.mark.slow
@pytest.mark.parametrize("case", cases(lambda case: "expect" in case and is_pure_python(case)))
def test_other_pythons_give_the_same_answer(notebook, case, other_python):
    prepare(notebook, case)
    job = notebook.pack(case["body"], pull=["answer"])
    assert job.run(other_python).answer() == expected(case, job)


def answer_of(export):
    done = subprocess.run(
        [sys.executable, "-i", export], input="print(repr(answer))", env={}, capture_output=True, text=True
    )
    assert "Traceback" not in done.stderr, done.stdout + done.stderr
    return ast.literal_eval(done.stdout.splitlines()[-1])


@pytest.mark.slow
@pytest.mark.usefixtures("index")
@pytest.mark.parametrize("case", cases(lambda case: True))
def test_submit_and_export_in_a_real_kernel(case, kernel, project, monkeypatch):
    for name, text in case.get("files", {}).items():
        write(name, "").write_text(text)
    for number, cell in enumerate(case["cells"]):
        assert bool(kernel.attempt(cell, verbatim=True).error) == (number in case.get("raises", ()))
    export = project.parent / "export"
    exported, submitted = (
        kernel.attempt(f"%%dtrain {verb} --pull answer\n{case['body']}", verbatim=True)
        for verb in (f"export {export}", "submit --wait")
    )
    if "refuse" in case:
        assert f"`{case['refuse']}" in exported.error
        assert f"`{case['refuse']}" in submitted.error
        assert (dtrain.list_jobs(), export.exists()) == ([], False)
        return

    subject, expected = WARNS.get(case["name"], ("", case["expect"]))
    assert exported.error + submitted.error == ""
    assert subject in exported.stderr
    assert subject or "Warning" not in submitted.card["text/plain"]
    assert subject in submitted.card["text/plain"]
    assert kernel.value("answer") == expected

    monkeypatch.chdir(project.parent)
    shutil.rmtree(project)
    contents = b"".join(path.read_bytes() for path in export.rglob("*") if path.is_file())
    assert len(contents) <= case.get("max_package_bytes", 10**7)
    assert not any(text.encode() in contents for text in case.get("must_not_contain", ()))
    assert answer_of(export) == expected
