"""Notebooks of definitions, rebinding, mutation, aliasing, deletion and failing cells, in random order."""

import random

import pytest

STATEMENTS = (
    """
{v} = [{n}]
{v} = {w}
{v} = [{w}, {n}]
{v}.append({n})
{v}.append({w})
del {v}
del {f}
def {f}(): return [{n}, {v}]
def {f}(kept={v}): return kept
def {f}():\n    global {v}\n    {v} = [{n}]\n    return {w}
def {f}(): return [{g}()]
{f} = {g}
{f}, {g} = lambda: {v}, lambda: [{n}]
{f} = (lambda seen: lambda: seen.append({n}) or seen)({v})
{v} = {f}()
class {C}:\n    shared = {v}\n    def get(self): return [self.shared, {f}()]
class {C}({D}):\n    def get(self): return [{n}, super().get()]
{C}.get = lambda self: [{v}]
{C}.shared = {v}
del {C}
{o} = {C}()
{o}.shared = {v}
{f} = {o}.get
if len({v}) % 2:\n    {w} = [{n}]\nelse:\n    def {f}(): return {w}
for {v} in {w}[:0]: pass
1 / 0
""".strip()
    .replace("\n    ", "\0    ")
    .replace("\nelse", "\0else")
    .split("\n")
)

START = """
a, b, c = [0], [1], [2]
f = g = h = lambda: a
class A:
    def get(self): return b
B, p, q = A, A(), A()
"""
OBSERVE = """
def observe(probe):
    try:
        return probe()
    except (NameError, AttributeError, RecursionError) as error:
        return type(error).__name__
answer = repr([observe(probe) for probe in ({})])
"""
PROBES = ["{v}", "{f}()", "{o}.get()", "{C}().get()", "{v} is {w}", "isinstance({o}, {C})", "{v}.append(0)"]


def fill(template, rng):
    pools = {"v": "abc", "w": "abc", "f": "fgh", "g": "fgh", "C": "AB", "D": "AB", "o": "pq", "n": range(100)}
    return template.replace("\0", "\n").format(**{key: rng.choice(pool) for key, pool in pools.items()})


@pytest.mark.parametrize("seed", range(40))
def test_the_job_gives_the_kernels_answer(open_notebook, seed):
    rng = random.Random(seed)
    notebook = open_notebook(tracked=seed % 2)
    cells = [
        "\n".join(fill(line, rng) for line in rng.choices(STATEMENTS, k=rng.randint(1, 4))) for _ in range(12)
    ]
    cells = [rng.choice(["", "", "", "%%time\n"]) + cell for cell in cells]
    notebook.run(START, *rng.choices(cells, k=20), may_fail=True)

    steps = (fill(line, rng).replace("\n", "\n    ") for line in rng.choices(STATEMENTS, k=4))
    body = "".join(f"try:\n    {step}\nexcept Exception:\n    pass\n" for step in steps)
    body += OBSERVE.format(", ".join(f"lambda: {fill(probe, rng)}" for probe in rng.choices(PROBES, k=6)))
    answer = notebook.answer(body)
    notebook.run(body)
    assert answer == notebook.value("answer")
