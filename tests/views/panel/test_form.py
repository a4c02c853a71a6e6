"""The widgets, set as a front end would set them, and the verb in a real kernel."""

import re

import ipywidgets
import pytest

from jupyter_dtrain import backends
from jupyter_dtrain.views.panel.form import Form
from tests.support.jobs import command

FIND = """
def parts(widget):
    return [widget, *(part for child in getattr(widget, "children", ()) for part in parts(child))]

def find(form, label):
    [found] = [
        part for part in parts(form.widget) if re.sub("<.*?>", "", getattr(part, "description", "")) == label
    ]
    return found
"""
helpers = {"re": re}
exec(FIND, helpers)
parts, find = helpers["parts"], helpers["find"]


def html_of(form):
    return "".join(part.value for part in parts(form.widget) if isinstance(part, ipywidgets.HTML))


def open_all(form):
    for part in parts(form.widget):
        if isinstance(part, ipywidgets.Button) and part.description.startswith("Show"):
            part.click()


def test_every_backend_shows_its_options_but_no_credential(project, faulty):
    form = Form({}, {})
    for name, backend in backends.loadable().items():
        find(form, "Backend").value = name
        open_all(form)
        labels = {getattr(part, "description", "") for part in parts(form.widget)}
        for flag in backends.flags_of(backend.Options).values():
            assert (f"--{flag.name}" in labels) == (not flag.credential)
    find(form, "Backend").value = "faulty"
    assert "Set $FAULTY_KEY" in html_of(form)


def test_what_users_write_stays_text(project):
    tag = "</textarea><img src=x onerror=alert(1)>"
    (project / "dtrain.toml").write_text(f"[profiles.'{tag}']\nbackend = 'codeflare'\nmachine = '{tag}'")
    form = Form({"profile": tag}, {})
    open_all(form)
    seen = [html_of(form)]
    for label in ("--timeout", "--name"):
        find(form, "Backend").value = "vertex"
        find(form, "Staging").value = "gs://bucket"
        find(form, "--timeout").value = ""
        find(form, label).value = tag
        seen.append(html_of(form))
    find(form, "Save").click()
    seen.append(html_of(form))
    assert "Saved the profile" in seen[-1]
    assert all("&lt;img" in html and "<img" not in html for html in seen)


def test_a_broken_file_or_profile_is_told_and_the_panel_recovers(project):
    path = project / "dtrain.toml"
    path.write_text("[profiles.odd]\nbackend = 'nowhere'")
    form = Form({}, {})
    find(form, "Profile").value = "odd"
    assert "no such backend" in html_of(form) and find(form, "Profile").value == ""
    path.write_text("[profiles")
    find(form, "primary Processes").value = "2"
    assert "dtrain.toml, line 1" in html_of(form)
    path.unlink()
    find(form, "primary Processes").value = "3"
    assert "%%dtrain submit --procs 3" in html_of(form)


def test_settings_that_change_meanwhile_show_through(project):
    form = Form({}, {})
    find(form, "primary Processes").value = "2"
    (project / "dtrain.toml").write_text("[defaults]\nbackend = 'dask'\nnodes = 3")
    assert form.current().backend == find(form, "Backend").value == "dask"
    assert find(form, "worker Nodes").placeholder == "2"
    assert "%%dtrain submit --pool primary:procs=2<" in html_of(form)


def test_replaced_widgets_are_closed(project):
    form, alive = Form({}, {}), ipywidgets.widgets.widget._instances
    before = len(alive)
    find(form, "Add pool").click()
    for name in ("vertex", "local"):
        find(form, "Backend").value = name
    find(form, "Remove worker").click()
    assert len(alive) == before


def test_a_shell_is_told_that_it_needs_a_notebook():
    done = command("panel", check=False)
    assert done.returncode == 2 and "The panel needs a notebook" in done.stderr


@pytest.mark.slow
def test_the_bound_spec_is_live(kernel, project):
    assert not kernel.value("'ipywidgets' in __import__('sys').modules")
    assert "--as 1x: expected the name" in kernel.error_of("%dtrain panel --as 1x")
    assert "no such profile" in kernel.error_of("%dtrain panel --profile none")
    assert "application/vnd.jupyter.widget-view+json" in kernel.run("%dtrain panel --as shape").card

    kernel.run(f"import re\n{FIND}\nfind(shape, 'primary Processes').value = 'many'")
    error = kernel.error_of("%%dtrain submit --spec shape\npass")
    assert "the panel shows what to fix" in error and "--procs many" in error

    kernel.run("find(shape, 'primary Processes').value = '2'\nfind(shape, 'Add pool').click()")
    kernel.run("%dtrain panel --as shape")  # as Run All would
    assert kernel.run("shape").value == "<live spec: %%dtrain submit --nodes 2 --procs 2>"
    kernel.run("%%dtrain submit --spec shape --procs 1 --wait --pull size\nsize = dtrain.world_size()")
    assert kernel.value("size") == 2
