"""Runs definitions, rebinding, mutation, aliasing, deletion and failing cells in random order.

NOTEBOOKS sets how many.
"""

import os
import random

import pytest

from tests.support.round_trip import Twins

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


# Every variable, with a number for each object, so that a lost or a false alias shows.
DESCRIBE = """
def describe(value, numbers):
    import types
    if value is None or type(value) in (int, str, bool):
        return value
    if id(value) in numbers:
        return f"#{numbers[id(value)][0]}"
    numbers[id(value)] = len(numbers), value
    if type(value) is list:
        parts = value
    elif type(value) is types.MethodType:
        parts = [value.__self__, value.__func__]
    elif type(value) is types.FunctionType:
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        parts = [value.__qualname__, value.__globals__ is globals(), *(value.__defaults__ or ()), *cells]
    else:
        own = [part for item in sorted(vars(value).items()) if item[0][0] != "_" for part in item]
        parts = [*own, *(value.__mro__[1:-1] if type(value) is type else [type(value)])]
    return [type(value).__name__, *(describe(part, numbers) for part in parts)]

def whole_namespace():
    numbers = {}
    return {name: describe(globals()[name], numbers) for name in "abcfghABpq" if name in globals()}
"""


def cell_of(rng):
    return "\n".join(fill(line, rng) for line in rng.choices(STATEMENTS, k=rng.randint(1, 4)))


def probes_of(rng):
    return OBSERVE.format(", ".join(f"lambda: {fill(probe, rng)}" for probe in rng.choices(PROBES, k=6)))


@pytest.fixture
def twins(tmp_path, seed):
    pair = Twins(tmp_path, tracked=seed % 2)
    yield pair
    pair.close()


@pytest.mark.parametrize("seed", range(int(os.environ.get("NOTEBOOKS", 20))))
def test_the_job_and_every_later_cell_give_the_kernels_answer(twins, seed):
    rng = random.Random(seed)
    cells = [rng.choice(["", "", "", "%%time\n"]) + cell_of(rng) for _ in range(12)]
    twins.run(DESCRIBE, START, *rng.choices(cells, k=20), may_fail=True)

    steps = (fill(line, rng).replace("\n", "\n    ") for line in rng.choices(STATEMENTS, k=6))
    body = "".join(f"try:\n    {step}\nexcept Exception:\n    pass\n" for step in steps) + probes_of(rng)
    for _ in range(2):
        twins.submit(body)
        twins.agree_on("answer", "whole_namespace()")
        twins.run(cell_of(rng), cell_of(rng), probes_of(rng), may_fail=True)
        twins.agree_on("answer", "whole_namespace()")
