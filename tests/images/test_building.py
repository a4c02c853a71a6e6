"""The verb `build`, and the bases that take a container engine."""

import json
import os

import pytest

from jupyter_dtrain.images import DEFAULT_BASE, ImageError
from jupyter_dtrain.images.dockerfiles import Dockerfile
from tests.standins.registry import PASSWORD, USER, crane, files_of, log_in, registry
from tests.support.jobs import command, write
from tests.support.wheels import build_wheel

pytestmark = pytest.mark.usefixtures("project")


def run_image(buildah, image):
    """Runs the image as a user whom it doesn't know."""
    container = buildah("from", "--quiet", "--tls-verify=false", image)
    entrypoint = json.loads(crane("config", image))["config"]["Entrypoint"]
    return buildah("run", "--isolation=chroot", "--user=12345", container, "--", *entrypoint)


@pytest.mark.slow
def test_a_cell_becomes_an_image_that_runs_it(start_kernel, python_base, repository, buildah):
    kernel = start_kernel()
    kernel.run("numbers = list(range(1_000_000))")
    cell = f"%%dtrain build --image-repo {repository} --image {python_base} --nodes 2\nprint(sum(numbers))"
    output = kernel.run(cell)
    assert "Pushing the image" in output.stderr
    assert kernel.run(cell).stdout == output.stdout
    assert run_image(buildah, output.stdout.strip()).count("499999500000") == 2


@pytest.mark.slow
def test_packages_are_built_in_once(python_base, repository, buildah, tmp_path):
    crane("mutate", python_base, "--user", "1000", "--tag", base := f"{repository}-base")
    wheel = build_wheel(tmp_path, "tiny", "1.5")
    flags = ["--image-repo", repository, "--image", base, "--pip", wheel]
    assert "Installing the packages" in command("build", write("train.py", "pass"), *flags).stderr
    assert buildah("containers", "--quiet") == ""

    second = command("build", write("train.py", "print('has', __import__('tiny').VERSION)"), *flags)
    assert "Installing" not in second.stderr
    printed = run_image(buildah, second.stdout.strip())
    assert "has 1.5" in printed and "Building" not in printed


@pytest.mark.slow
def test_a_dockerfile_is_built_with_the_proxy_and_the_callbacks_login(
    publish, python_base, monkeypatch, request
):
    monkeypatch.setenv("FTP_PROXY", "http://user:hidden@proxy.invalid")
    dockerfile = write("Dockerfile", 'ARG BASE\nFROM ${BASE}\nRUN echo "$FTP_PROXY" > /seen\nCOPY note /')
    write("note", "first")
    with registry("basic") as private:
        credentials = {private: (USER, PASSWORD)}.get
        options = {"dockerfile": dockerfile, "repository": f"{private}/jobs/a", "credentials": credentials}
        image = publish(python_base, **options)
        log_in(private)
        files = files_of(image)
        assert (files["note"][1], files["seen"][1]) == (b"first", b"http://user:hidden@proxy.invalid\n")
        assert "hidden" not in crane("config", image)

        request.getfixturevalue("no_engine")  # the registry has it now
        assert publish(python_base, **options) == image
        write("note", "second")
        with pytest.raises(ImageError, match=r"needs Docker, Podman or Buildah.*docker says `out of order`"):
            publish(python_base, **options)


def test_a_failed_build_quotes_the_engine(publish, base, buildah):
    with pytest.raises(ImageError, match=r"(?s)buildah could not build the image.*absent"):
        publish(base, dockerfile=write("Dockerfile", "FROM scratch\nCOPY absent /"))


@pytest.mark.parametrize(
    ("asked", "reason"), [("six", "no container engine"), ("-i https://${TOKEN}@index.invalid", "a secret")]
)
def test_packages_that_cant_be_built_in_are_left_to_the_node(publish, base, no_engine, asked, reason):
    said = []
    assert publish(base, asked=(asked,), progress=said.append) == publish(base)
    assert "each time that the image starts" in said[0] and reason in said[0]


@pytest.mark.parametrize(
    ("instruction", "counted"),
    [
        ("RUN true", set()),
        ("COPY a.txt /", {"a.txt"}),
        ("copy --chown=1 *.txt \\\n# a comment\n  src /app/", {"a.txt", "b c.txt", "src/d.py"}),
        ('ADD ["b c.txt", "/"]', {"b c.txt"}),
        ("COPY --from=other a.txt /", set()),
        ("COPY $FILE /", {"a.txt", "b c.txt", "src/d.py"}),
        ("RUN --mount=target=/x true", {"a.txt", "b c.txt", "src/d.py"}),
        ("RUN --mount=type=cache,target=/x true", set()),
    ],
)
def test_a_dockerfiles_digest_covers_what_it_copies(instruction, counted):
    path = write("Dockerfile", f"FROM scratch\n{instruction}\n")
    write(".dockerignore", "data/")
    files = [write(name, "") for name in ("a.txt", "b c.txt", "src/d.py", "data/e")]

    def counts(file):
        before = Dockerfile.read(path, None).digest()
        file.write_text("changed")
        return Dockerfile.read(path, None).digest() != before

    assert set(map(str, filter(counts, files))) == counted


def test_a_dry_run_shows_the_recipe_and_stores_nothing(store):
    words = ["build", write("train.py", "pass"), "--image-repo", "registry.invalid/a", "--dry-run"]
    shown = command(*words).stdout
    assert f'"base": "{DEFAULT_BASE}"' in shown and "ignored" not in shown
    assert not store.home.exists()


def test_mistakes_are_reported_together():
    words = ["build", write("train.py", "pass"), "--image", "Python", "--dockerfile", "absent"]
    said = command(*words, check=False).stderr
    assert all(part in said for part in ("--image-repo ghcr.io", "--image Python", "absent: there is no"))


def test_a_registrys_error_reaches_the_user_and_no_draft_stays(repository, store):
    words = ["build", write("train.py", "pass"), "--image-repo", repository, "--image", f"{repository}:typo"]
    done = command(*words, check=False)
    assert done.returncode and "There is no image" in done.stderr and "Traceback" not in done.stderr
    assert os.listdir(store.home / "drafts") == []


def test_an_exported_context_starts_from_the_image(project):
    command("export", "job", write("train.py", "pass"), "--format", "docker", "--image", "ghcr.io/a/b:1")
    assert (project / "job" / "Dockerfile").read_text().startswith("ARG BASE=ghcr.io/a/b:1\n")
