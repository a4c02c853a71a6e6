"""What a cell writes under the notebook's folder is there afterwards, and nothing of the user's is lost."""

import json
import os
from pathlib import Path

import pytest

import jupyter_dtrain as dtrain
from jupyter_dtrain.runtime.setup.workspace import written_elsewhere
from tests.support.jobs import Gate, command, write

TREE = "{str(each): each.is_dir() or each.read_text() for each in Path().rglob('*')}"


def replaced(store):
    folder = store.folder(dtrain.list_jobs()[0].id).replaced
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def test_the_folder_ends_up_as_the_cell_would_have_left_it(twins, store):
    twins.write({"best.txt": "old", "log.txt": "1", "runs/last.txt": "last", "unnamed.txt": "unnamed"})
    twins.run("import os, shutil\nfrom pathlib import Path\nhere = Path.cwd()")
    twins.submit(
        """
        Path("best.txt").write_text("new"); open("log.txt", "a").write("2")
        shutil.move("runs/last.txt", "first.txt"); os.rmdir("runs")
        os.makedirs("empty/inside"); (here / "by-value.txt").write_text("absolute")
        open("".join(reversed("txt.demannu")), "w").write("computed")
        os.symlink("best.txt", "latest"); os.chmod("best.txt", 0o644)
        for number in (2, 1):
            Path(f"epoch-{number}").write_text(""); os.utime(f"epoch-{number}", (10 - number, 10 - number))
        """
    )
    twins.agree_on(TREE, "os.readlink('latest'), max(Path().glob('epoch-*'), key=os.path.getmtime).name")
    assert replaced(store) == {
        "best.txt": "old",
        "log.txt": "1",
        "runs/last.txt": "last",
        "unnamed.txt": "unnamed",
    }


def test_a_path_that_is_written_out_leads_into_the_jobs_folder(notebook, project, store):
    notebook.write({"in.txt": "data", "out.txt": "old"})
    notebook.run(f"def save(name, text): open(f'{project}/{{name}}', 'w').write(text)")
    body = f"def read(): return open('{project}/in.txt').read()\nsave('out.txt', read())"
    notebook.run(f"%%dtrain submit --pull none\n{body}")
    assert (Path("out.txt").read_text(), dtrain.get_job().artifacts()) == ("old", ["out.txt"])
    notebook.run(f"%%dtrain submit\n{body}")
    assert (Path("out.txt").read_text(), replaced(store)) == ("data", {"out.txt": "old"})
    notebook.write({"in.txt": "later"})
    assert notebook.value("read()") == "later"


def test_absolute_paths_in_modules_and_configuration_lead_into_the_jobs_folder_and_back(
    notebook, project, store
):
    config = f'{{"data": "rows", "out": "{project}/out.txt", "other": "{project}-old"}}'
    kit = f"def read(): return open('{project}/in.txt').read()"
    notebook.write({"in.txt": "in", "out.txt": "old", "rows/a": "a", "config.json": config, "kit.py": kit})
    notebook.run("import json, os, kit")
    body = """
config = json.load(open("config.json"))
open(config["out"], "w").write(kit.read() + str(os.listdir(config["data"])))
with open("best.json", "w") as file: json.dump([os.path.abspath("out.txt"), config["other"]], file)
"""
    notebook.run(f"%%dtrain submit{body}")
    assert (Path("out.txt").read_text(), replaced(store)) == ("in['a']", {"out.txt": "old"})
    assert dtrain.get_job().artifacts() == ["best.json", "out.txt"]
    assert json.loads(Path("best.json").read_text()) == [f"{project}/out.txt", f"{project}-old"]
    assert notebook.value("config") == json.loads(config)


def test_a_script_that_the_cell_runs_gets_its_own_modules_and_data(twins):
    script = "import kit\nopen('out.txt', 'w').write(kit.read())"
    twins.write({"tools/train.py": script, "tools/kit.py": "def read(): return open('in.txt').read()"})
    twins.write({"in.txt": "in", "kit.py": "NAME = 'the notebook kit'"})
    twins.run("import kit, sys")
    twins.submit("!{sys.executable} tools/train.py\nname = kit.NAME")
    assert twins.agree_on("name, open('out.txt').read()") == ("the notebook kit", "in")


def test_a_file_beside_the_notebooks_folder_comes_back_too(notebook, project):
    (project.parent / "models").mkdir()
    notebook.run("%%dtrain submit\nopen('../models/net.txt', 'w').write('trained')")
    assert (project.parent / "models/net.txt").read_text() == "trained"


def test_output_and_the_files_of_a_sweep_or_a_script_stay_with_the_job(notebook, project):
    write("train.py", "open('script.txt', 'w').close()")
    notebook.run(
        "%%dtrain submit\n(dtrain.output_dir() / 'output.txt').touch()",
        "%%dtrain submit --sweep n=1,2\nopen(f'trial-{n}.txt', 'w').close()",
        "%dtrain submit train.py",
    )
    assert os.listdir(project) == ["train.py"]
    assert sorted(name for job in dtrain.list_jobs() for name in job.artifacts()) == [
        *("output.txt", "script.txt", "trial-1.txt", "trial-2.txt")
    ]


@pytest.mark.slow
def test_a_file_that_the_user_has_changed_is_left_alone_and_its_reader_is_told(kernel, project):
    gate = Gate(project)
    write("best.txt", "yesterday")
    body = "for name in ('best.txt', 'new.txt', 'other.txt'): open(name, 'w').write('job')"
    kernel.run(f"%%dtrain submit\n{gate.code}\n{body}")
    for name in ("best.txt", "new.txt"):
        write(name, "mine")
    gate.open()
    job = dtrain.get_job().wait()
    assert kernel.run("print(open('other.txt').read())").stderr == ""
    cell = kernel.run("print(open('best.txt').read())")
    assert (cell.stdout, Path("new.txt").read_text()) == ("mine\n", "mine")
    assert f"best.txt has changed since job {job.id} was submitted" in cell.stderr
    kernel.run("%dtrain pull")
    assert Path("best.txt").read_text() == "mine"

    said = command("download", job.id, "--to", ".").stdout
    assert f"best.txt was a different file, which is now best.before-{job.id}.txt" in said
    assert (Path("best.txt").read_text(), Path(f"best.before-{job.id}.txt").read_text()) == ("job", "mine")


@pytest.mark.slow
def test_of_two_jobs_that_write_one_file_the_later_counts_whichever_ends_first(kernel, project):
    for order in ((0, 1), (1, 0)):
        gates, name = [Gate(project), Gate(project)], f"''.join(reversed('txt.{order[0]}'))"
        for number, gate in enumerate(gates):
            kernel.run(
                f"%%dtrain submit\n{gate.code}\nopen({name}, 'w').write('{number}');", f"cell-{number}"
            )
        jobs = dtrain.list_jobs()[1::-1]
        for number in order:
            gates[number].open()
            jobs[number].wait()
        assert Path(f"{order[0]}.txt").read_text() == "1"


def test_only_new_files_at_the_named_places_are_taken_from_elsewhere(tmp_path):
    old = write(tmp_path / "home/runs [1]/old.pt", "")
    since = old.stat().st_ctime_ns
    for name in ("home/runs [1]/new.pt", "home/unnamed.pt", "scratch/epoch-1.pt", "node/own.pt"):
        while write(tmp_path / name, "").stat().st_ctime_ns == since:
            pass
    patterns = ["~/runs [1]", "~/", f"{tmp_path}/scratch/epoch-*.pt", str(tmp_path)]
    found = [
        str(name) for name, _ in written_elsewhere(patterns, since, tmp_path / "node", tmp_path / "home")
    ]
    assert found == ["_home/runs [1]/new.pt", f"_root{tmp_path}/scratch/epoch-1.pt"]


def test_closed_files_travel_both_ways_with_their_names_and_modes(twins):
    twins.run(
        """
        import bz2, gzip, io, os, zipfile
        with open("before.txt", "x") as before: before.write("kept")
        def facts(it): return type(it).__name__, it.closed, getattr(it, "name", 0), getattr(it, "mode", 0)
        """
    )
    twins.submit(
        """
        seen, same = (facts(before), open(before.name).read()), before
        files = [open("a", "w", encoding="latin-1"), open("a", "ab"), open("a", "rb", 0), open("a", "r+")]
        files += [gzip.open("b", "wt"), gzip.open("b"), gzip.open("c", "wb")]
        files += [bz2.open("d", "w"), io.StringIO()]
        for file in files: file.close()
        with zipfile.ZipFile("e", "w") as archive: archive.writestr("inside", "")
        os.remove("a")
        """
    )
    twins.agree_on(
        "seen, same is before, list(map(facts, files)), files[0].encoding, archive.namelist()",
        "sorted(os.listdir()), open('before.txt').read()",
    )


def test_a_log_and_a_database_that_the_kernel_has_open_go_on(twins):
    twins.run(
        """
        import logging, sqlite3
        log = logging.getLogger("training"); log.addHandler(logging.FileHandler("train.log"))
        log.warning("before")
        runs = sqlite3.connect("runs.db", isolation_level=None); runs.execute("create table t (n)")
        """
    )
    twins.submit(
        "log.warning('during')\nwith sqlite3.connect('runs.db') as db: db.execute('insert into t values (1)')"
    )
    twins.run("log.warning('after'); runs.execute('insert into t values (2)')")
    twins.agree_on("open('train.log').read(), runs.execute('select * from t').fetchall()")


def test_what_setup_did_to_the_jobs_folder_is_not_done_to_the_notebooks(notebook, project):
    notebook.write({"mine.txt": "mine"})
    setup = "rm mine.txt; mkdir -p tools/empty; touch tools/built both.txt"
    notebook.run(f"%%dtrain submit --setup '{setup}'\nopen('both.txt', 'a').write('cell'); name = 'mine.txt'")
    assert sorted(os.listdir(project)) == ["both.txt", "mine.txt"]
    assert dtrain.get_job().artifacts() == ["both.txt", "tools/built"]
