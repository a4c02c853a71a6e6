"""Small notebooks, each modelled on a way in which shipping notebook code has failed for people."""

import json
from pathlib import Path

import pytest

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


@pytest.mark.parametrize("tracked", [True, False], ids=["tracked", "loaded_late"])
@pytest.mark.parametrize("case", cases(lambda case: "expect" in case))
def test_the_job_gives_the_kernels_answer(open_notebook, case, tracked):
    notebook = open_notebook(tracked)
    prepare(notebook, case)
    job = notebook.pack(case["body"], pull=["answer"])
    assert job.run().answer() == expected(case, job)
    assert sum(map(len, job.contents().values())) <= case.get("max_package_bytes", 10**7)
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


@pytest.mark.slow
@pytest.mark.parametrize("case", cases(lambda case: True))
def test_through_a_real_kernel_and_job(kernel, project, case):
    for name, text in case.get("files", {}).items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(text, encoding="utf-8")
    for index, cell in enumerate(case["cells"]):
        assert bool(kernel.attempt(cell).error) == (index in case.get("raises", ()))
    submit = "%%dtrain submit --wait --pull answer\n" + case["body"]
    if "refuse" in case:
        assert f"`{case['refuse']}" in kernel.error_of(submit)
    else:
        kernel.run(submit)
        assert kernel.value("answer") == (WARNS[case["name"]][1] if case["name"] in WARNS else case["expect"])
