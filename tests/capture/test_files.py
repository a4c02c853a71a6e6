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


def test_files_above_the_notebook_keep_their_place(notebook):
    notebook.write({"data/x.txt": "up", "notebooks/out/old.txt": "", "private.txt": ""})
    notebook.run("import os\nos.chdir('notebooks')")
    body = "open('out/new.txt', 'w').close()\nanswer = open(os.path.join('..', 'data', 'x.txt')).read()"
    job = notebook.pack(body, pull=["answer"])
    assert (shipped(job), job.manifest["cwd"]) == (["data/x.txt"], "notebooks")
    assert job.run().answer() == "up"


def test_include_exclude_and_in_place(notebook):
    notebook.write(
        dict.fromkeys(["data/a.csv", "data/a.log", "data/raw/b.csv", "big/c.csv", "extra/d.txt"], "")
    )
    job = notebook.pack(
        "print(['data', 'big/c.csv'])", include=["extra/*.txt"], exclude=["*.log", "raw/"], in_place=["big"]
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


def test_an_absolute_path_into_the_folder_is_a_warning(notebook):
    notebook.write({"data.csv": ""})
    notebook.run("import os\npath = os.path.abspath('data.csv')")
    (warning,) = notebook.pack("print(path)").warnings
    assert "path ← line 2" in warning and 'Write it as "data.csv"' in warning


def test_links_are_followed_once_and_files_are_copies(notebook):
    notebook.write({"data/a.txt": "original"})
    (notebook.folder / "data" / "loop").symlink_to(".")
    (notebook.folder / "data" / "dangling").symlink_to("nowhere")
    job = notebook.pack("folder = 'data'")
    (job.bundle / "files" / "data" / "a.txt").write_text("changed")
    assert shipped(job) == ["data/a.txt"]
    assert (notebook.folder / "data" / "a.txt").read_text() == "original"
