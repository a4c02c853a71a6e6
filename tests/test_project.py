"""Rules that hold for the project as a whole."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

from jupyter_dtrain.views.grammar import VERBS

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "jupyter_dtrain"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
MAY_IMPORT = {
    "spec": {"errors"},
    "storage": {"boot", "errors"},
    "runtime": {"errors", "storage"},
    "capture": {"errors", "spec", "runtime"},
    "bundle": {"errors", "spec", "runtime", "capture"},
    "images": {"errors", "spec", "runtime", "bundle"},
    "backends": {"boot", "bundle", "images", "snapshot", "storage", "errors", "locks", "spec", "runtime"},
    "server": {"backends", "card", "errors", "jobs", "runtime", "snapshot", "spec", "views"},
    "card": {"errors", "escapes", "snapshot"},
}


def parts_imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level == len(path.relative_to(PACKAGE).parts):
            yield from [node.module.partition(".")[0]] if node.module else [each.name for each in node.names]


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_imports_follow_the_layers(layer):
    imported = {part for path in (PACKAGE / layer).rglob("*.py") for part in parts_imported_by(path)}
    assert imported <= {*MAY_IMPORT[layer], layer, "__version__"}


def test_the_follower_imports_only_the_standard_library():
    code = "import sys; old = set(sys.modules)"
    code += "; import jupyter_dtrain.jobs.follower, jupyter_dtrain.backends.local"
    loaded = subprocess.check_output(
        [sys.executable, "-c", f"{code}; print(*set(sys.modules) - old)"], text=True
    )
    assert {name.partition(".")[0] for name in loaded.split()} - sys.stdlib_module_names == {"jupyter_dtrain"}


def test_every_verb_and_flag_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    wanted = {f"`{verb}" for verb in VERBS} | {
        f"--{flag}" for verb in VERBS.values() for flag in verb.all_flags()
    }
    assert {word for word in wanted if word not in manual} == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_in_the_manual_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.slow
def test_the_contract_can_be_run_on_the_users_own_service(project):
    (project / "dtrain.toml").write_text("[profiles.live-local]\nprocs = 1\n")
    command = [sys.executable, "-m", "pytest", "-v", ROOT / "tests/backends/test_contract.py", "--live=local"]
    done = subprocess.run([*command, "-k", "metrics or delete"], capture_output=True, text=True)
    assert re.findall(r"\[(\w+)\] (\w+)", done.stdout) == [("live", "PASSED")] * 2, done.stdout


def test_the_guard_stops_a_lookup_in_any_process_before_it_is_made():
    # Only the audit event is raised, so nothing would be sent even without the guard.
    code = "import sys; sys.audit('socket.getaddrinfo', 'example.invalid', 80, 0, 0, 0)"
    assert (
        "must not reach"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )
