"""Tests that the output and the files of a distributed job are those of one process."""

import re
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from jupyter_dtrain.runtime.setup import rank_folders
from tests.support.folders import paths_under
from tests.support.jobs import failure_of, submit, write

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("project")]

# The rank is read in a way that the submit can't see. A late rank shows any race.
START = """
        import torch
        me = int(os.environ.get("DTRAIN_" + "rank".upper(), 0))
        def lag(rank): time.sleep(0.02 * (me == rank))
"""
FILES = """
        import glob, logging, pathlib, shutil, sqlite3, subprocess, tempfile, zipfile
        import h5py, numpy as np, safetensors.torch
        sys.modules["tensorflow"] = None  # TensorBoard would take seconds to import it
        from torch.utils.tensorboard import SummaryWriter

        def work(folder):
            seen = []
            os.makedirs(f"{folder}/run/deep")
            try:
                os.mkdir(f"{folder}/run")
            except FileExistsError as error:
                seen.append(error.errno)
            logger = logging.getLogger(folder)
            logger.addHandler(logging.FileHandler(f"{folder}/train.log"))
            for epoch in range(3):
                lag(epoch)
                if not os.path.exists(built := f"{folder}/built.npy"):
                    np.save(built, np.arange(3))
                    seen.append("built")
                with open(f"{folder}/log.csv", "a") as log:
                    seen.append(log.tell())
                    lag(0)
                    log.write(f"{epoch}\\n")
                seen.append(pathlib.Path(folder, "log.csv").read_text())
                logger.warning("epoch %d", epoch)
                torch.save(torch.full([9], epoch), f"{folder}/best.pt")
                safetensors.torch.save_file({"a": torch.full([2], epoch)}, f"{folder}/run/{epoch}.st")
                lag(1)
                seen += [torch.load(f"{folder}/best.pt").sum().item(), np.load(built).tolist()]
                seen.append(safetensors.torch.load_file(f"{folder}/run/{epoch}.st")["a"].tolist())
                if epoch:
                    os.remove(f"{folder}/run/{epoch - 1}.st")
                seen.append(sorted(map(os.path.basename, glob.glob(f"{folder}/run/*"))))
                with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as draft:
                    draft.write(str(epoch))
                os.replace(draft.name, f"{folder}/latest.txt")
                with h5py.File(f"{folder}/all.h5", "a") as file:
                    file[str(epoch)] = epoch
                    seen.append(list(file))
                with sqlite3.connect(f"{folder}/.runs.db") as database:
                    database.execute("CREATE TABLE IF NOT EXISTS runs (epoch)")
                    database.execute("INSERT INTO runs VALUES (?)", [epoch])
                    seen.append(database.execute("SELECT * FROM runs").fetchall())
                os.system(f"echo {epoch} >> {folder}/shell.txt")
                seen.append(subprocess.check_output(["cat", f"{folder}/shell.txt"], text=True))
            with zipfile.ZipFile(f"{folder}/all.zip", "w") as archive:
                archive.write(f"{folder}/shell.txt", "inner/shell.txt")
            zipfile.ZipFile(f"{folder}/all.zip").extractall(f"{folder}/unpacked")
            shutil.copytree(f"{folder}/unpacked", f"{folder}/copy")
            shutil.rmtree(f"{folder}/unpacked")
            shutil.move(f"{folder}/copy/inner", name := f"moved-{os.path.basename(folder)}")
            shutil.move(shutil.copy(f"{name}/shell.txt", "away.txt"), folder)
            seen += [open(f"{name}/shell.txt").read(), os.path.exists("away.txt"), sorted(os.listdir(folder))]
            with SummaryWriter(f"{folder}/board") as writer:
                writer.add_text("name", "text")
            return seen

        with open("large.bin", "ab") as file:
            file.write(b"x")
        seen = [work("out"), work(sys.argv[1]), os.path.getsize("large.bin")]
        print(seen)
        print("to stderr", file=sys.stderr)
        os.write(1, b"native\\n")
"""


def files_in(folder):
    names = (str(path.relative_to(folder)) for path in paths_under(folder) if path.is_file())
    return sorted(re.sub(r"tfevents.*", "", name) for name in names)


def test_output_and_files_are_those_of_one_process(project, tmp_path_factory):
    alone, outside_alone, outside = (tmp_path_factory.mktemp("at") / "shared" for _ in range(3))
    for folder in (alone, project):
        folder.mkdir(exist_ok=True)
        (folder / "large.bin").write_bytes(bytes(rank_folders.LARGEST_COPY + 1))
    ending = """
        if "DTRAIN_JOB_ID" in os.environ:
            group = sys.modules["jupyter_dtrain.runtime.distribute.group"].world()
            assert group.exchange("compares", seen) == [seen] * 4
            dtrain.log(1, loss=me)
            (dtrain.output_dir() / "mine.txt").write_text(str(me))
            with dtrain.checkpoint() as folder:
                torch.save(me, folder / "last.pt")
    """
    job = submit(START + FILES + ending, str(outside), nodes=2, procs=2)
    command = [sys.executable, project / "train.py", outside_alone]
    expected = subprocess.run(command, cwd=alone, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    job.wait()
    assert job.logs(0).endswith(expected.stdout) and not any(map(job.logs, (1, 2, 3)))
    assert [point["rank"] for point in job.metrics()] == [0]
    kept = job.download(project / "kept")
    assert (kept / "mine.txt").read_text() == "0"
    assert files_in(kept) == sorted([*files_in(alone), "checkpoints/last.pt", "mine.txt"])
    assert files_in(outside) == files_in(outside_alone)
    assert (kept / "large.bin").stat().st_size == rank_folders.LARGEST_COPY + 2
    for folder in (kept / "out", outside):
        assert (folder / "train.log").read_text() == "epoch 0\nepoch 1\nepoch 2\n"
        with closing(sqlite3.connect(folder / ".runs.db")) as database:
            assert database.execute("SELECT * FROM runs").fetchall() == [(0,), (1,), (2,)]


def test_a_retry_resumes_on_every_rank_and_a_crash_shows_its_last_lines():
    code = """
        last = dtrain.checkpoint_dir() / "last.pt"
        if not last.exists():
            with dtrain.checkpoint():
                torch.save(7, last)
            os.system("true")  # waits for all ranks
            if me == 1:
                os.kill(os.getpid(), 9)
            time.sleep(600)
        assert torch.load(last) == 7
        os.system("true")
        if me == 1:
            os.write(2, b"a native library gives up\\n")
            os.abort()
        time.sleep(600)
    """
    job = submit(START + code, nodes=2, retries=1)
    assert "rank 1 was killed by SIGABRT" in failure_of(job)
    assert "a native library gives up" in job.logs(1)
    assert job.artifacts() == ["checkpoints/last.pt"]


def test_every_rank_has_effects_once_the_code_asks_for_its_rank():
    code = """
        folder = os.path.abspath("out")
        lag(0)
        os.makedirs(folder)
        print("before")
        rank = getattr(sys.modules["jupyter_" + "dtrain"], "ra" + "nk".lower())()
        print(rank)
        dtrain.log(1, loss=rank)
        open(f"{folder}/{rank}.txt", "w").close()
    """
    job = submit(
        START.replace("import torch", "def never_called(): import torch") + code, nodes=2, procs=2
    ).wait()
    assert [job.logs(rank) for rank in range(4)] == ["before\n0\n", "1\n", "2\n", "3\n"]
    assert sorted(point["rank"] for point in job.metrics()) == [0, 1, 2, 3]
    assert job.artifacts() == [f"out/{rank}.txt" for rank in range(4)]


def test_one_rank_downloads_uploads_and_starts_a_run():
    write("wandb.py", "def init(mode='online'): return mode")
    code = """
        import http.server, threading, urllib.request, huggingface_hub, wandb
        requests = []

        class Service(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                requests.append(self.path)
                self.rfile.read(int(self.headers.get("content-length", 0)))
                self.send_response(200)
                self.end_headers()
                self.wfile.write(f'{{"url": "{address}/me/model"}}'.encode())
            do_POST = do_GET

        server = http.server.HTTPServer(("127.0.0.1", 0), Service)
        address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        urllib.request.urlretrieve(f"{address}/data", "data.json")
        assert "me/model" in open("data.json").read()
        assert huggingface_hub.HfApi(address, token=False).create_repo("me/model").repo_id == "me/model"
        expected = ([], "disabled") if me else (["/data", "/api/repos/create"], "online")
        assert (requests, wandb.init(mode="online")) == expected
    """
    submit(START + code, procs=2, env={"HF_HUB_OFFLINE": "0"}).wait()
