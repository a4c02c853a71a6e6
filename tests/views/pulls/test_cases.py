"""Notebooks that go on after the training cell, under Run All in a live kernel."""

import json
from pathlib import Path

import pytest

CASES = json.loads(Path(__file__).with_name("cases.json").read_text(encoding="utf-8"))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_later_cells_give_what_they_gave_without_the_line(case, kernel, twins, project):
    bodies = [case["body"]] * case.get("times", 1)
    twins.plain.write(case.get("files", {}))
    twins.plain.run(*case["cells"], *bodies, *case["after"])

    for name, text in case.get("files", {}).items():
        (project / name).write_text(text)
    line = f"%%dtrain submit {case.get('flags', '')}\n"
    cells = [*case["cells"], *(line + body for body in bodies), *case["after"]]
    outputs = [kernel.start(cell, f"cell-{number}", verbatim=True) for number, cell in enumerate(cells)]
    kernel.read_until(lambda: outputs[-1].done)
    assert [each.error for each in outputs if each.error] == []
    assert all(line.startswith("Waiting for") for each in outputs for line in each.stderr.splitlines())
    assert kernel.value("answer") == twins.plain.value("answer")
