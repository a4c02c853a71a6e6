import base64
import json
import os
import shutil
import socket

import pytest

from jupyter_dtrain.images import ImageError
from jupyter_dtrain.images.publishing import pin
from tests.images.front import front
from tests.standins.registry import (
    PASSWORD,
    USER,
    Handler,
    crane,
    files_of,
    log_in,
    push_base,
    registry,
    serving,
)
from tests.support.jobs import write

JOB = "opt/dtrain/job"


def valid(image):
    return crane("validate", "--remote", image).startswith("PASS")


def through(relay, image):
    return f"{relay.host}/{image.partition('/')[2]}"


def add_value(bundle, size):
    path = write(bundle / "values" / f"{os.urandom(16).hex()}.bin", "")
    path.write_bytes(os.urandom(size))
    return path


@pytest.mark.parametrize("kind", ["oci", "docker"])
def test_the_image_is_the_base_with_the_bundle_in_the_bases_media_types(publish, repository, kind):
    image = publish(push_base(f"{repository}-base", oci=kind == "oci"))
    assert image.startswith(f"{repository}@sha256:") and valid(image)
    manifest, files = json.loads(crane("manifest", image)), files_of(image)
    assert all(kind in each["mediaType"] for each in [manifest, manifest["config"], *manifest["layers"]])
    assert (files["base.txt"][1], files[f"{JOB}/cells/cell.py"][1]) == (b"base", b"# cells/cell.py")
    assert crane("digest", f"{repository}:{crane('ls', repository)}") == image.partition("@")[2]


def test_any_user_can_read_the_job(publish, base, bundle):
    write(bundle / "files" / "run ü.sh", "").chmod(0o700)
    (bundle / "files" / "empty").mkdir(mode=0o700)
    (bundle / "manifest.json").chmod(0o600)
    modes = {name: entry.mode for name, (entry, _) in files_of(publish(base)).items()}
    assert modes[f"{JOB}/manifest.json"] == 0o644
    assert {modes[name] for name in (JOB, f"{JOB}/files/empty", f"{JOB}/files/run ü.sh")} == {0o755}


def test_only_a_runnable_bundle_becomes_the_entrypoint(publish, base, bundle):
    crane("mutate", base, "--entrypoint", "own", "--cmd", "argument")
    assert json.loads(crane("config", publish(base)))["config"]["Entrypoint"] == ["own"]
    write(bundle / "__main__.py", "")
    settings = json.loads(crane("config", publish(base)))["config"]
    assert (settings["Entrypoint"], settings["Cmd"]) == (["python3", "/opt/dtrain/job"], None)
    assert settings["Env"] == json.loads(crane("config", base))["config"]["Env"]


def test_the_same_bundle_gives_the_same_image(publish, base, bundle, tmp_path):
    add_value(bundle, 2 << 20)
    first = publish(base)
    for path in bundle.rglob("*"):
        os.utime(path, (1, 1))
    assert publish(base, cache=tmp_path / "another") == first


def test_after_an_edit_nothing_large_is_read_or_sent(publish, host, repository, bundle):
    base = push_base(f"{repository}-base", contents=os.urandom(1 << 20))
    model = add_value(bundle, 3 << 20)
    (bundle / "files" / "data.csv").write_bytes(os.urandom(500_000))
    with front(host) as relay:
        places = {"base": through(relay, base), "repository": through(relay, repository)}
        publish(**places)
        assert relay.downloaded < 100_000
        weights, relay.uploaded = model.read_bytes(), 0
        model.write_bytes(bytes(len(weights)))  # which would show, were it read again
        write(bundle / "cells" / "cell.py", "edited")
        write(bundle / "files" / "helper.py", "edited")
        files = files_of(publish(**places))
        assert relay.uploaded < 10_000
    assert (files[f"{JOB}/values/{model.name}"][1], files[f"{JOB}/files/helper.py"][1]) == (
        weights,
        b"edited",
    )


def test_a_large_file_that_changes_is_sent_again_whatever_its_date(publish, base, bundle):
    for contents in (os.urandom(2 << 20), os.urandom(2 << 20)):
        (bundle / "files" / "data").write_bytes(contents)
        os.utime(bundle / "files" / "data", (1, 1))
        assert files_of(publish(base))[f"{JOB}/files/data"][1] == contents


def test_a_cached_layer_is_sent_to_a_repository_that_lacks_it(publish, base, bundle, repository):
    add_value(bundle, 2 << 20)
    publish(base)
    assert valid(publish(base, repository=f"{repository}-other"))


def test_many_large_values_share_layers(publish, base, bundle):
    values = [add_value(bundle, 1 << 20) for _ in range(40)]
    image = publish(base)
    assert len(json.loads(crane("manifest", image))["layers"]) <= 31
    assert {f"{JOB}/values/{value.name}" for value in values} <= files_of(image).keys()
    shutil.rmtree(bundle)


@pytest.mark.parametrize("form", [[], ["--docker-empty-base"]], ids=["oci", "docker"])
def test_an_index_gives_its_amd64_image(publish, repository, form):
    arm = push_base(f"{repository}-base:arm", platform="linux/arm64", contents=b"arm")
    amd = push_base(f"{repository}-base:amd", contents=b"amd")
    crane("index", "append", *form, "-m", arm, "-m", amd, "-t", index := f"{repository}-base:both")
    assert files_of(publish(index))["base.txt"][1] == b"amd"
    assert pin(index) == f"{repository}-base@{crane('digest', index)}"

    crane("index", "append", *form, "-m", arm, "-t", index)
    for unfit in (arm, index):
        with pytest.raises(ImageError, match=r"is for linux/arm64\. Choose an image for linux/amd64"):
            publish(unfit)


def test_a_base_in_another_registry_is_streamed_once(publish):
    said = []
    with registry() as other, front(other) as relay:
        base = through(relay, push_base(f"{other}/base", contents=os.urandom(2 << 20)))
        assert valid(publish(base, progress=said.append))
        publish(base)
        assert 2 << 20 < relay.downloaded < 3 << 20
    assert any("Copying 2" in line for line in said)


def test_relative_locations_and_a_declined_mount(publish, host, base, repository):
    with front(host, relative_locations=True, declines_mounts=True) as relay:
        assert valid(publish(through(relay, base), repository=through(relay, repository)))
    assert any("mount=" in path for _, path, _ in relay.requests)


def test_a_redirect_to_another_host_carries_no_login(publish):
    login = "Basic " + base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
    with (
        registry("basic") as private,
        front(private, login=login) as storage,
        front(private, storage=storage.host) as relay,
    ):
        log_in(private, relay.host)
        assert valid(publish(through(relay, push_base(f"{private}/base"))))
    assert login in {proof for _, _, proof in relay.requests}
    assert {proof for _, _, proof in storage.requests} == {None}


def test_a_missing_base_is_a_permanent_error(publish, repository):
    with pytest.raises(ImageError, match=f"There is no image {repository}:typo") as caught:
        publish(f"{repository}:typo")
    assert caught.value.permanent


@pytest.mark.parametrize("status", [429, 503])
def test_an_outage_is_not_permanent(publish, host, base, repository, status):
    with front(host, outage=status) as relay, pytest.raises(ImageError, match=rf"\({status}") as refused:
        publish(base, repository=through(relay, repository))
    with socket.socket() as closed, pytest.raises(ImageError, match="can't be reached") as gone:
        closed.bind(("127.0.0.1", 0))  # held, so that no other server gets the port
        pin(f"127.0.0.1:{closed.getsockname()[1]}/base")
    assert not refused.value.permanent and not gone.value.permanent


def test_a_blob_that_the_registry_is_still_storing_is_sent_again(publish, host, base, repository):
    with front(host, is_storing=True) as relay:
        image = publish(base, repository=through(relay, repository))
    assert image.partition("@")[2] == publish(base).partition("@")[2] != ""


def test_a_server_that_is_no_registry_is_told_apart(publish, base):
    class Site(Handler):
        def do_GET(self):
            self.reply(200, b"<html>")

    with serving(Site) as site, pytest.raises(ImageError, match="is not a container image"):
        publish(f"{site}/base")


def test_other_hosts_are_reached_by_tls_through_the_proxy_and_loopback_directly(base, monkeypatch):
    tunnels = []

    class Proxy(Handler):
        def do_CONNECT(self):
            tunnels.append(self.path)
            self.reply(502)

    with serving(Proxy) as proxy:
        for name in ("HTTP_PROXY", "HTTPS_PROXY"):
            monkeypatch.setenv(name, f"http://{proxy}")
        with pytest.raises(ImageError, match="can't be reached"):
            pin("registry.invalid/a")
        assert "@sha256:" in pin(base)
    assert tunnels == ["registry.invalid:443"]
