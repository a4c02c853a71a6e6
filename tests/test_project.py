"""Rules that hold for the project as a whole."""

import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from jupyter_dtrain.submission.config import _LIMIT_VARIABLES
from jupyter_dtrain.views.parsing.grammar import VERBS
from scripts import flags_page
from tests.support.kernel import Kernel

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def test_the_follower_imports_only_the_standard_library():
    code = "import sys; old = set(sys.modules)"
    code += "; import jupyter_dtrain.follower.main, jupyter_dtrain.backends.local"
    loaded = subprocess.check_output(
        [sys.executable, "-c", f"{code}; print(*set(sys.modules) - old)"], text=True
    )
    assert {name.partition(".")[0] for name in loaded.split()} - sys.stdlib_module_names == {"jupyter_dtrain"}
    assert not {"hashlib", "tarfile"} & set(loaded.split())  # they would add a fifth to its memory


def test_the_page_of_flags_is_current():
    assert flags_page.PAGE.read_text() == flags_page.page(), "Run: make docs"


def test_every_verb_flag_and_setting_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    flags = {f"--{flag}" for verb in VERBS.values() for flag in verb.all_flags()}
    wanted = {f"`{verb}" for verb in VERBS} | flags | set(_LIMIT_VARIABLES.values())
    assert {word for word in wanted if word not in manual} == set()


def anchors_of(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text())
    titles = (re.sub(r"\]\(.*?\)", "", title) for title in re.findall(r"(?m)^#+ (.*)", prose))
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_in_the_manual_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


@pytest.mark.parametrize("page", ["architecture", "internals/running-a-job", "internals/round-trip"])
def test_the_source_that_a_page_names_exists(page):
    named = re.findall(r"`([\w/]+\.py|(?:\w+/)+)`", (ROOT / f"docs/{page}.md").read_text())
    assert named
    source = ROOT / "jupyter_dtrain"
    folders = [ROOT, source, source / "runtime", source / "backends"]
    in_source = [path for path in named if not path.startswith("out/")]  # that one is in a job's folder
    assert [path for path in in_source if not any((top / path).exists() for top in folders)] == []


def test_the_index_links_to_every_page():
    index = ROOT / "docs/README.md"
    linked = {index.parent / path for path in re.findall(r"\]\(([^)#]+)", index.read_text())}
    assert set(ROOT.glob("docs/**/*.md")) - linked == {index}


@pytest.mark.parametrize("backend", flags_page.BACKENDS)
def test_the_pages_of_all_backends_share_one_outline(backend):
    page = ROOT / f"docs/how-to/backends/{backend}.md"
    assert re.findall(r"(?m)^## (.*)", page.read_text()) == [
        "Setup and permissions",
        "Machines",
        "Software",
        "Files and secrets",
        "Failures",
        "What has been tested",
    ]


@pytest.mark.slow
def test_the_tutorial_prints_what_it_says(project):
    text = (ROOT / "docs/tutorial/first-job.md").read_text()
    [shown] = re.findall(r"(?s)```text\n(.*?)```", text)
    with closing(Kernel(project, set_up="")) as kernel:
        printed = [kernel.run(cell).stdout for cell in re.findall(r"(?s)```python\n(.*?)```", text)]
    assert shown in printed


@pytest.mark.slow
def test_the_contract_can_be_run_on_the_users_own_service(project):
    (project / "dtrain.toml").write_text("[profiles.live-local]\nprocs = 1\n")
    command = [sys.executable, "-m", "pytest", "-v", ROOT / "tests/backends/test_contract.py", "--live=local"]
    command += [f"--basetemp={project.parent}/temporary", "-k", "all_output or straight_after"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert re.findall(r"\[(\w+)\] (\w+)", done.stdout) == [("live", "PASSED")] * 2, done.stdout


def test_the_guard_stops_a_lookup_in_any_process_before_it_is_made():
    # Only the audit event is raised, so nothing would be sent even without the guard.
    code = "import sys; sys.audit('socket.getaddrinfo', 'example.invalid', 80, 0, 0, 0)"
    assert (
        "must not reach"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )
