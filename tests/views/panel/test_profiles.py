import codecs
import os
import tomllib

import pytest

from jupyter_dtrain.errors import Refused
from jupyter_dtrain.spec.files import read_toml
from jupyter_dtrain.views.panel.profiles import save_profile
from jupyter_dtrain.views.panel.review import review

SETTINGS = """\
# Für das Team
[profiles.wide]  # the big one
nodes = 4  # all that we may have
env = { SEED = 1 }
pool = [
  "worker:procs=2",  # they are larger
]

[defaults]
timeout = '2h'  # no longer
"""


@pytest.mark.parametrize(
    ("bom", "encoding", "newline"),
    [(b"", "utf-8", "\n"), (codecs.BOM_UTF8, "utf-8", "\r\n"), (codecs.BOM_UTF16_LE, "utf-16-le", "\r\n")],
)
def test_a_profile_changes_in_place_and_all_else_stays(draft, project, bom, encoding, newline):
    path = project / "dtrain.toml"
    path.write_bytes(bom + SETTINGS.replace("\n", newline).encode(encoding))
    job = draft(profile="wide").type("worker", replicas="5").type(env="MODE=fast")
    before = review(job)
    save_profile(job, "wide")
    assert (review(job).line, review(job).pools) == ("%%dtrain submit --profile wide", before.pools)
    assert path.read_bytes().startswith(bom)
    text = path.read_bytes().removeprefix(bom).decode(encoding)
    assert text.count("\n") == text.count(newline)
    assert '  "worker:procs=2,replicas=5",  # they are larger' in text
    assert {*SETTINGS.splitlines()} - {*text.splitlines()} == {
        "env = { SEED = 1 }",
        '  "worker:procs=2",  # they are larger',
    }
    assert read_toml(path)["profiles"]["wide"]["env"] == {"SEED": 1, "MODE": "fast"}


def test_the_first_profile_makes_the_file(draft, project):
    job = draft().type("primary", procs="2").type(name="007")
    job.add_pool("worker")
    assert save_profile(job, "my box") == f"Saved the profile my box in {project}/dtrain.toml."
    assert (project / "dtrain.toml").read_text() == (
        '[profiles."my box"]\nbackend = "local"\nnodes = 2\nprocs = 2\nname = "007"\n'
    )
    assert review(job).line == "%%dtrain submit --profile 'my box'"


@pytest.mark.parametrize(
    "layout",
    [
        SETTINGS,
        "profiles = { wide = { nodes = 4 } }",
        "[profiles]\nwide.nodes = 4",
        "[profiles.wide]\nnodes = 4\n[defaults]\n[profiles.other]\n[profiles.wide.env]\nA = 1",
        "[profiles.wide]\nnodes = 4\npools = 'worker:procs=2'",
        "[profiles.wide]\nnodes = 4\n[[profiles.wide.pool]]\nrole = 'workers'  # kept\nprocs = 2",
    ],
)
@pytest.mark.parametrize("name", ["wide", "wider"])
def test_any_layout_is_saved_as_the_panel_shows_it(draft, project, layout, name):
    (project / "dtrain.toml").write_text(layout)
    job = draft(profile="wide").type("worker", procs="3").type(env="B=2")
    job.add_pool("evaluator")
    before = review(job).pools, job.spec().env
    save_profile(job, name)
    assert (review(job).pools, job.spec().env) == before
    assert (project / "dtrain.toml").read_text().count("#") == layout.count("#")


def test_paths_still_lead_to_the_same_files(draft, project, monkeypatch):
    (project / "dtrain.toml").write_text("")
    (project / "notebooks/digits").mkdir(parents=True)
    (project / "notebooks/.env").write_text("A=1")
    monkeypatch.chdir(project / "notebooks")
    job = draft().type(env_file=".env", data="digits")
    save_profile(job, "here")
    saved = read_toml(project / "dtrain.toml")["profiles"]["here"]
    assert (saved["env-file"], saved["data"]) == (["notebooks/.env"], ["digits=notebooks/digits"])
    assert not review(job).problems


def test_a_credential_is_never_copied(draft, project, monkeypatch):
    users = project.parent / "config"
    users.mkdir()
    monkeypatch.setenv("JUPYTER_CONFIG_DIR", str(users))
    own = '[profiles.mine]\nbackend = "ray"\naddress = "http://localhost:1"\ntoken = "swordfish-1"\n'
    (users / "dtrain.toml").write_text(own + 'env = { HF_TOKEN = "swordfish-2", A = 1 }\n')
    job = draft(profile="mine")
    assert "swordfish" not in str(review(job))
    assert save_profile(job, "ours").endswith("Left out, as secret: token, HF_TOKEN.")
    assert tomllib.loads((project / "dtrain.toml").read_text()) == {
        "profiles": {"ours": {"backend": "ray", "address": "http://localhost:1", "env": ["A=1"]}}
    }


def test_a_link_and_the_files_mode_stay(draft, project):
    real = project / "shared.toml"
    real.write_text(SETTINGS)
    real.chmod(0o640)
    (project / "dtrain.toml").symlink_to(real)
    save_profile(draft(), "plain")
    assert "plain" in read_toml(real)["profiles"] and real.stat().st_mode & 0o777 == 0o640


def test_a_refused_or_failed_save_changes_nothing(draft, project, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    (project / "dtrain.toml").write_text(SETTINGS)
    monkeypatch.setattr(os, "fsync", full)
    job = draft().type("primary", procs="2")
    for name, reason in {" ": "a name", "wide": "profile wide already", "new": "No space left"}.items():
        with pytest.raises(Refused, match=reason):
            save_profile(job, name)
    assert job.flags() == {"procs": "2"}
    with pytest.raises(Refused, match="Fix what is listed"):
        save_profile(job.type(timeout="soon"), "new")
    assert {path.name: path.read_text() for path in project.iterdir()} == {"dtrain.toml": SETTINGS}
