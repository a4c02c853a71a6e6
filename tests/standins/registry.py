"""Debian's docker-registry on loopback, open or behind a login, and base images to put in it."""

import base64
import contextlib
import datetime
import functools
import http.server
import io
import json
import os
import re
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import threading
import time
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import psutil

from tests.support.jobs import require, until

USER, PASSWORD, REFRESH_TOKEN = "ada", "open sesame:1", "a-refresh-token"
_PASSWORD_HASH = "$2b$04$Kxxf3RpU6Q7CEfxbSeAqxuDZhFFJU4eZxDq0NYpJp9PLchYjrsLea"
_UNNEEDED = re.compile(
    r"(^|/)(tests?|__pycache__|(site|dist)-packages|idlelib|tkinter|lib2to3|pydoc_data|config-[^/]*)(/|$)"
    r"|_test|_tkinter|_sqlite|_curses|_dbm|_gdbm|readline|nis\.|sitecustomize|EXTERNALLY"
)


@contextlib.contextmanager
def registry(auth=None):
    """Yields its host. `auth` is None, "basic" or "token"; with tokens, anyone may pull from public/.

    crane refuses a token service on a private address, so it can't fill or judge the last kind.
    """
    program = require("docker-registry", "apt-get install docker-registry")
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        settings = {
            "version": "0.1",
            "log": {"level": "error", "accesslog": {"disabled": True}},
            "storage": {"filesystem": {"rootdirectory": str(folder / "data")}},
            "http": {"addr": "127.0.0.1:0"},  # a port chosen here could be taken before it binds
        }
        if auth == "basic":
            (folder / "htpasswd").write_text(f"{USER}:{_PASSWORD_HASH}\n")
            settings["auth"] = {"htpasswd": {"realm": "tests", "path": str(folder / "htpasswd")}}
        elif auth == "token":
            issuer = stack.enter_context(serving(_token_service(folder / "issuer.pem")))
            token = {"realm": f"http://{issuer}/token", "service": "tests", "issuer": "tests"}
            settings["auth"] = {"token": token | {"rootcertbundle": str(folder / "issuer.pem")}}
        (folder / "config.yml").write_text(json.dumps(settings))
        # It reads every REGISTRY_ variable as a setting, Podman's included.
        server = stack.enter_context(
            subprocess.Popen([program, "serve", folder / "config.yml"], env={}, stderr=subprocess.DEVNULL)
        )
        stack.callback(server.kill)
        yield f"127.0.0.1:{until(lambda: _port_of(server))}"


def isolated_environment(folder):
    """Returns variables that keep clients and engines from the user's logins, images and Docker daemon."""
    storage = f'[storage]\ndriver = "vfs"\ngraphroot = "{folder}/graph"\nrunroot = "{folder}/run"\n'
    (folder / "storage.conf").write_text(storage)
    (folder / "auth.json").write_text("{}")
    return {
        "HOME": str(folder),
        "DOCKER_CONFIG": str(folder / "docker"),
        "DOCKER_HOST": f"unix://{folder}/no-daemon.sock",
        "REGISTRY_AUTH_FILE": str(folder / "auth.json"),
        "XDG_RUNTIME_DIR": str(folder),
        "XDG_CONFIG_HOME": str(folder / "config"),
        "CONTAINERS_STORAGE_CONF": str(folder / "storage.conf"),
        "DTRAIN_ENGINE": "buildah",
    }


def log_in(*hosts, password=PASSWORD):
    """Saves a login to the registry, as `docker login` does."""
    entry = {"auth": base64.b64encode(f"{USER}:{password}".encode()).decode()}
    write_docker_config(auths=dict.fromkeys(hosts, entry))


def write_docker_config(**settings):
    folder = Path(os.environ["DOCKER_CONFIG"])
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings))


def crane(*arguments, text=True):
    program = require("crane", "micromamba install -c conda-forge crane")
    done = subprocess.run([program, *map(str, arguments)], capture_output=True, text=text)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip() if text else done.stdout


def push_base(image, *, oci=False, platform="linux/amd64", contents=b"base"):
    """Pushes an image of one small file, which can't be run. Returns `image`."""
    with tempfile.NamedTemporaryFile(suffix=".tar") as file:
        with tarfile.open(file.name, "w") as layer:
            _add_text(layer, "base.txt", contents)
        return _push(file.name, image, oci, platform)


def push_python_base(image):
    """Pushes an image with this Python's standard library and a shell. Returns `image`."""
    with tempfile.NamedTemporaryFile(suffix=".tar") as file:
        with tarfile.open(file.name, "w", dereference=True) as layer:
            for name, path in _python_files().items():
                layer.add(path, name.lstrip("/"))
            _add_text(layer, "etc/passwd", b"root:x:0:0::/root:/bin/sh\n")
            _add_text(layer, "base.txt", b"base")
            scratch = tarfile.TarInfo("tmp")
            scratch.type, scratch.mode = tarfile.DIRTYPE, 0o1777
            layer.addfile(scratch)
        return _push(file.name, image, False, "linux/amd64")


def files_of(image):
    """Returns each file's tar entry and contents by its path, as crane unpacks them."""
    with tarfile.open(fileobj=io.BytesIO(crane("export", image, "-", text=False))) as archive:
        return {each.name: (each, each.isfile() and archive.extractfile(each).read()) for each in archive}


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128  # a push opens more connections at once than the default of five


@contextlib.contextmanager
def serving(handler):
    with _Server(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Handler(http.server.BaseHTTPRequestHandler):
    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def log_message(self, *arguments):
        pass


def _token_service(certificate_file):
    sign = _signer(certificate_file)

    class TokenService(Handler):
        def do_GET(self):
            given = self.headers.get("Authorization", "").removeprefix("Basic ")
            if given and base64.b64decode(given).decode() != f"{USER}:{PASSWORD}":
                return self.reply(401)
            return self.grant("token", parse_qs(urlsplit(self.path).query).get("scope", []), bool(given))

        def do_POST(self):
            form = parse_qs(self.body().decode())
            if form.get("refresh_token") != [REFRESH_TOKEN]:
                return self.reply(401)
            return self.grant("access_token", form["scope"][0].split(), True)

        def grant(self, key, scopes, known):
            access = [
                {"type": kind, "name": name, "actions": actions.split(",") if known else ["pull"]}
                for kind, name, actions in (scope.split(":") for scope in scopes)
                if known or name.startswith("public/")
            ]
            claims = {"iss": "tests", "aud": "tests", "exp": int(time.time()) + 600, "access": access}
            self.reply(200, json.dumps({key: sign(claims)}).encode())

    return TokenService


def _signer(certificate_file):
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import padding, rsa

    key, name = rsa.generate_private_key(65537, 2048), x509.Name.from_rfc4514_string("CN=tests")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day).sign(
        key, hashes.SHA256()
    )
    certificate_file.write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
    chain = [base64.b64encode(certificate.public_bytes(serialization.Encoding.DER)).decode()]

    def encode(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    def sign(claims):
        parts = ({"alg": "RS256", "typ": "JWT", "x5c": chain}, claims)
        signed = b".".join(encode(json.dumps(part).encode()) for part in parts)
        return (signed + b"." + encode(key.sign(signed, padding.PKCS1v15(), hashes.SHA256()))).decode()

    return sign


def _push(layer, image, oci, platform):
    crane("append", "--new_layer", layer, "--new_tag", image, *(["--oci-empty-base"] if oci else []))
    crane("mutate", image, "--set-platform", platform, "--env", "PATH=/usr/local/bin:/usr/bin:/bin")
    return image


@functools.cache
def _python_files():
    """Lists Python's files by their paths in the image. The interpreter finds its library beside itself."""
    library = Path(sysconfig.get_path("stdlib"))
    files = {"/usr/local/bin/python3": os.path.realpath(sys.executable), "/bin/sh": "/bin/sh"}
    for parent, folders, names in os.walk(library):
        folders[:] = [name for name in folders if not _UNNEEDED.search(name)]
        for path in (Path(parent, name) for name in names if not _UNNEEDED.search(name)):
            files[f"/usr/local/lib/{path.relative_to(library.parent)}"] = str(path)
    programs = [path for name, path in files.items() if name.endswith(".so") or "/bin/" in name]
    linked = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    for path in re.findall(r"(/\S+) \(0x", linked):
        files[os.path.normpath(path)] = path
        if Path(os.path.normpath(path)).parent == library.parent:  # a conda build finds these beside itself
            files[f"/usr/local/lib/{os.path.basename(path)}"] = path
    if wheels := sysconfig.get_config_var("WHEEL_PKG_DIR"):  # where Debian keeps ensurepip's
        files |= {str(path): str(path) for path in Path(wheels).glob("*.whl")}
    return files


def _add_text(layer, name, contents):
    entry = tarfile.TarInfo(name)
    entry.size = len(contents)
    layer.addfile(entry, io.BytesIO(contents))


def _port_of(server):
    assert server.poll() is None, "the registry did not start"
    sockets = psutil.Process(server.pid).net_connections("tcp")
    return next((each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN), None)
