import ast

import pytest

from jupyter_dtrain.capture.code.names import names_assigned, names_read

NOTEBOOK = """
import functools
def score(): return model
def report(): return score()
@functools.lru_cache
def cached(): return model
class Base:
    @property
    def loss(self): return model
class Evaluator(Base): pass
evaluator = Evaluator()
callbacks = {"end": [functools.partial(score)]}
def shadows(model): return model
"""


@pytest.fixture(scope="module")
def namespace():
    namespace = {"__name__": "__main__"}
    exec(NOTEBOOK, namespace)
    return namespace


@pytest.mark.parametrize(
    "cell",
    [
        "model.eval()",
        "report()",
        "cached()",
        "evaluator.loss",
        "Evaluator().loss",
        "callbacks['end'][0]()",
        "model += 1",
        "del model",
        "if flag: model = 1\nmodel",
        "def f(): return model\nf()",
        "eval('model')",
        "get_ipython().system('echo {model}')",
    ],
)
def test_reads(namespace, cell):
    assert "model" in names_read(ast.parse(cell), namespace)


@pytest.mark.parametrize(
    "cell",
    [
        "shadows(1)",
        "model = 1\nmodel, report()",
        "thing.model, f(model=1), 'model'",
        "[model for model in models]",
        "for model in models: model",
        "if flag: model = 1\nelse: model = 2\nmodel",
        "import model\nmodel",
    ],
)
def test_does_not_read(namespace, cell):
    assert "model" not in names_read(ast.parse(cell), namespace)


def test_assigned():
    cell = """
a, *b = c.d = e[0] = [n for n in o]
import f.g
if h:
    class I: j = 1
def k():
    global l
    l = m = 1
"""
    assert names_assigned(ast.parse(cell)) == {"a", "b", "f", "I", "k", "l"}
