"""Every capture case through both front doors, in a real kernel."""

import ast
import shutil
import subprocess
import sys

import pytest

import jupyter_dtrain as dtrain
from tests.capture.test_cases import CASES, WARNS, is_pure_python
from tests.support.jobs import write
from tests.support.pythons import find_python

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("index")]


def answer_of(export, python):
    done = subprocess.run(
        [python, "-i", export], input="print(repr(answer))", env={}, capture_output=True, text=True
    )
    assert "Traceback" not in done.stderr, done.stdout + done.stderr
    return ast.literal_eval(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_submit_and_export(case, kernel, project, monkeypatch):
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
    assert subject in submitted.card["text/plain"]
    assert kernel.value("answer") == expected

    monkeypatch.chdir(project.parent)
    shutil.rmtree(project)
    contents = b"".join(path.read_bytes() for path in export.rglob("*") if path.is_file())
    assert len(contents) <= case.get("max_package_bytes", 10**7)
    assert not any(text.encode() in contents for text in case.get("must_not_contain", ()))
    for python in [sys.executable, *map(find_python, ["3.10", "3.13"] if is_pure_python(case) else [])]:
        assert answer_of(export, python) == expected
