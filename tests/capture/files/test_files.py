import pytest


def shipped(job):
    return sorted(job.contents("files"))


def test_paths_in_values_and_in_built_strings_travel(notebook):
    names = [
        "a/1.jpg",
        "a/2.jpg",
        "b/x.txt",
        "c/y.txt",
        "shard0.bin",
        "conf.yaml",
        "d/from-conf.csv",
        "e/arg.txt",
    ]
    notebook.write(
        {**dict.fromkeys([*names, "a/unused.jpg", "unused.txt"], ""), "conf.yaml": "rows: d/from-conf.csv"}
    )
    notebook.run(
        "import pathlib\nimages = ['a/1.jpg'] * 2000 + ['a/2.jpg']",
        "root, cfg = pathlib.Path('b'), {'folder': 'c'}",
    )
    job = notebook.pack("images, root, cfg, 'shard%d.bin' % 0, 'conf.yaml'", args=["--list=e/arg.txt"])
    assert shipped(job) == sorted(names)


def test_keys_and_attributes_do_not_ship_folders_of_the_same_name(notebook):
    notebook.write({"data/big.bin": "", "train/big.bin": ""})
    notebook.run("class Batch: pass\nbatch = Batch()\nbatch.data = {'train': 1}")
    assert (
        shipped(notebook.pack("mode = batch.data['train'] == 'train'\nprint('data', f'{mode}', '.', '*')"))
        == []
    )


def test_an_imported_name_does_not_ship_a_folder_of_the_same_name(notebook):
    notebook.write({"json/a.txt": "", "string/b.txt": "", "csv/c.txt": "", "sys/d.txt": ""})
    notebook.run(
        "import json, csv\nfrom string import Template\nfrom sys import flags\nplaces = {'rows': 'csv'}"
    )
    assert shipped(notebook.pack("json, csv, Template, flags, places")) == ["csv/c.txt"]


def test_files_above_the_notebook_keep_their_place(notebook):
    notebook.write({"data/x.txt": "up", "notebooks/out/old.txt": "", "private.txt": ""})
    notebook.run("import os\nos.chdir('notebooks')")
    body = "open('out/new.txt', 'w').close()\nanswer = open(os.path.join('..', 'data', 'x.txt')).read()"
    job = notebook.pack(body, pull=["answer"])
    assert (shipped(job), job.manifest["cwd"]) == (["data/x.txt"], "notebooks")
    assert job.run().answer() == "up"


def test_include_exclude_and_external_paths(notebook):
    notebook.write(
        dict.fromkeys(["data/a.csv", "data/a.log", "data/raw/b.csv", "big/c.csv", "extra/d.txt"], "")
    )
    job = notebook.pack(
        "print(['data', 'big/c.csv'])",
        include=["extra/*.txt"],
        exclude=["*.log", "raw/"],
        external_paths=["big"],
    )
    assert shipped(job) == ["data/a.csv", "extra/d.txt"]
    assert not (job.bundle / "files" / "big").exists()
    assert "--include nothing: there is no such file" in notebook.refusal("pass", include=["nothing"])


@pytest.mark.parametrize(
    "name", [".env", "conf/service-account.json", "conf/id_rsa", "conf/hf_token.txt", "conf/sa.json"]
)
def test_credentials_travel_only_when_named_by_include(notebook, name):
    made_up_key = "-----BEGIN PRIVATE KEY-----\\n" + "A" * 40
    notebook.write({name: made_up_key if "sa.json" in name else "x", "conf/tokenizer.json": "{}"})
    job = notebook.pack(f"paths = {name!r}, 'conf'")
    assert shipped(job) == ["conf/tokenizer.json"]
    assert f"--include {name}" in job.warnings[0]
    assert name not in shipped(notebook.pack("pass", include=["conf"]))
    assert name in shipped(notebook.pack("pass", include=[name]))


def test_absolute_paths_in_values_lead_to_the_jobs_copy_and_back(notebook):
    notebook.write({"data/a.txt": "a", "b.txt": "b", "c.txt": "c", "d/e.txt": "e", "unused.txt": ""})
    notebook.run(
        "import os, pathlib\nroot = os.getcwd()\ndata = pathlib.Path('data').resolve()",
        "config, many = {'b': os.path.abspath('b.txt')}, [os.path.abspath('c.txt')] * 2000",
    )
    job = notebook.pack(
        "texts = [open(path).read() for path in (data / 'a.txt', config['b'], many[-1], f'{root}/d/e.txt')]\n"
        "(data / 'a.txt').write_text('changed')\nanswer = texts, config",
        pull=["answer"],
    )
    assert (shipped(job), job.warnings) == (["b.txt", "c.txt", "d/e.txt", "data/a.txt"], ())
    assert job.run().answer() == (list("abce"), notebook.value("config"))
    assert (job.place / "root" / "data" / "a.txt").read_text() == "changed"


def test_other_absolute_paths_stay_as_they_are(notebook):
    notebook.write({".cache/model.bin": "", "shared/rows.csv": ""})
    paths = [f"{notebook.folder}{rest}" for rest in ("/.cache/model.bin", "/shared/rows.csv", "-old/x.txt")]
    notebook.run(f"paths = {paths}")
    job = notebook.pack("answer = ' ' + ' '.join(paths)", pull=["answer"], exclude=["shared"])
    assert (shipped(job), job.run().answer().split()) == ([], paths)


def test_an_absolute_path_that_cannot_follow_the_job_is_a_warning(notebook):
    notebook.write({"pyproject.toml": "", "data.csv": "", "notebooks/rows.csv": ""})
    notebook.run("import os\npath = os.path.abspath('data.csv')\nos.chdir('notebooks')")
    (above,) = notebook.pack("open(path)").warnings
    notebook.write({"notebooks/train.py": f"open('{notebook.folder}/notebooks/rows.csv')"})
    (in_code,) = notebook.pack(("Script", "'train.py'")).warnings
    assert "path ← line 2" in above and 'Write it as "../data.csv"' in above
    assert 'Write it as "rows.csv"' in in_code


def test_a_modules_constants_lead_to_its_data(notebook):
    notebook.write(
        {
            "src/kit.py": "from pathlib import Path\nROOT = Path(__file__).parents[1]\n"
            "def load(): return (ROOT / 'data' / 'x.txt').read_text()",
            "data/x.txt": "rows",
            "notebooks/notes.txt": "",
        }
    )
    notebook.run("import os, sys\nsys.path.append(os.path.abspath('src'))\nos.chdir('notebooks')\nimport kit")
    assert notebook.answer("answer = kit.load()") == "rows"


@pytest.mark.parametrize(
    "call",
    ["os.listdir()", "os.walk('.')", "Path.cwd().iterdir()", "root.rglob('*')", "os.listdir(args.root)"],
)
def test_listing_the_notebooks_folder_is_a_warning(notebook, call):
    notebook.write({"a.csv": "", "data/b.csv": ""})
    notebook.run("import argparse, os\nfrom pathlib import Path")
    notebook.run("root, data, args = Path.cwd(), 'data', argparse.Namespace(root='.')")
    assert "list the notebook's folder (line 2)" in notebook.pack(call).warnings[0]
    assert notebook.pack(call, include=["*.csv"]).warnings == ()
    assert notebook.pack("os.listdir(data), os.listdir(root / 'data')").warnings == ()


def test_links_are_followed_once_and_files_are_copies(notebook):
    notebook.write({"data/a.txt": "original"})
    (notebook.folder / "data" / "loop").symlink_to(".")
    (notebook.folder / "data" / "dangling").symlink_to("nowhere")
    job = notebook.pack("folder = 'data'")
    (job.bundle / "files" / "data" / "a.txt").write_text("changed")
    assert shipped(job) == ["data/a.txt"]
    assert (notebook.folder / "data" / "a.txt").read_text() == "original"
