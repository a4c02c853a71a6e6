"""Tests changes to libraries that involve the user's modules, that stay behind, or that must come back."""

import pytest

from tests.support.round_trip import Twins

DISPATCHER = "from functools import singledispatch\n@singledispatch\ndef encode(value): return 0\n"


@pytest.mark.parametrize("tracked", [True, False])
def test_registrations_on_a_dispatcher_in_the_users_module(open_notebook, tracked):
    notebook = open_notebook(tracked)
    notebook.write({"prep.py": DISPATCHER})
    notebook.run("from prep import encode\n@encode.register\ndef _(value: str): return -1")
    notebook.run("encode.register(list, len)")
    assert notebook.answer("answer = encode('a'), encode([1, 2]), encode(2.5)") == (-1, 2, 0)


def test_a_module_that_was_imported_only_for_its_effect(notebook):
    set_up = """
import shutil, string
def unpack(*args): return "unpacked"
def install(): string.octdigits = "07"
shutil.register_unpack_format("mine", [".mine"], unpack)
"""
    notebook.write({"set_up.py": set_up, "unrelated.py": "import shutil\nNOTE = 'quince'"})
    notebook.run("import shutil, string, set_up, unrelated\nset_up.install()")
    job = notebook.pack("answer = shutil._UNPACK_FORMATS['mine'][1](), string.octdigits", pull=["answer"])
    assert job.run().answer() == ("unpacked", "07")
    assert not job.holds("quince")


def test_a_patch_comes_before_the_imports_that_followed_it(notebook):
    notebook.write({"old.py": "from collections import Mapping\nfrom string import digits"})
    notebook.run("import collections.abc, string\ncollections.Mapping = collections.abc.Mapping")
    notebook.run("string.digits = '01'", "import old")
    assert notebook.answer("answer = isinstance({}, old.Mapping), old.digits") == (True, "01")


def test_a_read_only_view_of_a_registry_is_not_a_patch(notebook):
    notebook.run(
        "import fsspec\nclass Mine(fsspec.AbstractFileSystem): pass",
        "fsspec.register_implementation('mine', Mine)",
    )
    job = notebook.pack("answer = type(fsspec.filesystem('mine')).__name__", pull=["answer"])
    assert (job.warnings, job.run().answer()) == ((), "Mine")


def test_a_library_that_the_job_does_not_use_keeps_its_changes(notebook):
    notebook.run("import statistics\nBIG = 'quince'\nsetattr(statistics, 'mean', lambda values: BIG)")
    job = notebook.pack("print(1)")
    assert not job.holds("quince")
    assert "statistics" not in job.packages


@pytest.mark.slow
def test_a_traced_function_keeps_its_globals_or_is_refused(notebook):
    notebook.run("import jax, torch\nweights, options = jax.numpy.ones(2), {'bias': 1}\ndef act(x): return x")
    notebook.run("@jax.jit\ndef f(x): return act(x * weights) + options['bias']\nf(1.0)")
    notebook.run("weights = weights + 1\noptions['bias'] = 5\ndef act(x): return -x", "f(1.0)")
    assert notebook.answer("answer = f(1.0).tolist(), weights.tolist()") == ([2, 2], [2, 2])
    notebook.run(
        "@jax.jit\ndef f(x): return x * weights\nf(1.0)\nweights = weights * 2",
        "torch.library.define('mine::square', '(Tensor x) -> Tensor')",
    )
    refusal = notebook.refusal("f(1.0), torch.ops.mine.square")
    assert "`f` is a compiled function that has an earlier value of `weights` built in" in refusal
    assert "The operator mine::square was made with torch.library.define" in refusal


@pytest.mark.slow
def test_scripted_modules_and_mapped_classes_make_the_round_trip(tmp_path):
    twins = Twins(tmp_path)
    try:
        twins.run("""
            import torch, sqlalchemy as sa
            from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column
            torch.manual_seed(0)
            model = torch.jit.script(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)))
            optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.9)
            class Base(DeclarativeBase): pass
            class Run(Base):
                __tablename__ = "run"
                id: Mapped[int] = mapped_column(primary_key=True)
        """)
        twins.submit("""
            model(torch.rand(4, 2)).square().sum().backward()
            optimizer.step()
            model.eval()
            class Score(Base):
                __tablename__ = "score"
                loss: Mapped[float] = mapped_column(primary_key=True)
            rows = Run(id=1), Score(loss=0.5)
        """)
        twins.agree_on(
            "str(model.state_dict())",
            "model.training",
            "optimizer.param_groups[0]['params'][0] is next(model.parameters())",
            "sorted(Base.metadata.tables), type(rows[0]) is Run, rows[0].id, rows[1].loss",
        )
    finally:
        twins.close()
