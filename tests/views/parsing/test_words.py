"""From a magic's line to flags."""

import pytest
from IPython.core.inputtransformer2 import TransformerManager

from jupyter_dtrain.views.parsing import arguments, cell_text, words
from jupyter_dtrain.views.parsing.grammar import VERBS

NAMESPACE = {"n": 2, "none": None, "title": "two words", "names": ["a", "b"], "yes": True, "no": False}


def parse(line):
    problems = []
    return arguments.parse(
        words.split(line, dict(NAMESPACE), problems), VERBS["submit"].lookup, problems
    ), problems


@pytest.mark.parametrize(
    ("line", "flags"),
    [
        ("--procs {n} --nodes $n", {"procs": 2, "nodes": 2}),
        ("--procs={n * 2}", {"procs": 4}),
        ("--name {title}", {"name": "two words"}),
        ('--name "run $n of {n + 1}"', {"name": "run 2 of 3"}),
        ("--setup 'echo $HOME {x}'", {"setup": ["echo $HOME {x}"]}),
        ("--name {{n}}$$n", {"name": "{n}$n"}),
        ("--procs {none} --nodes={none} --env K={none} --new", {"new": True}),
        ("--pull {names}", {"pull": [["a", "b"]]}),
        ("--pull a b,c --new", {"pull": ["a", "b,c"], "new": True}),
        ("{['--procs', n]}", {"procs": 2}),
        ("--wait={no} --new=true --spot {yes}", {"wait": False, "new": "true", "spot": True}),
        ("--env {dict(A={'x': 1}['x'])}", {"env": [{"A": 1}]}),
        ("--procs 2  # a note", {"procs": "2"}),
    ],
)
def test_expansion(line, flags):
    found, problems = parse(line)
    assert (found.flags, found.words, problems) == (flags, [], [])


def test_the_programs_own_arguments():
    found, _ = parse("--procs 2 -- --n {n} --skip {none} --names {names} {title} --procs")
    assert found.rest == ["--n", "2", "--names", "a", "b", "two words", "--procs"]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("--procs {missing}", "{missing} can't be expanded: NameError"),
        ("--setup $HOME", "put it in single quotes"),
        ("--procs {1 +}", "is not a Python expression"),
        ("--name 'open", "never closed"),
        ("--procs", "--procs needs a value"),
        ("--name “run”", "curly quote"),
    ],
)
def test_a_failure_to_expand_is_an_error(line, said):
    assert said in "".join(parse(line)[1])


def test_a_continued_line_and_comments_above_keep_the_bodys_line_numbers():
    cell = ["# note\n", "%%dtrain submit \\\n", "  --new\n", "body\n"]
    tidied = cell_text.tidy(cell)
    assert tidied[0].split() == ["%%dtrain", "submit", "--new"]
    assert tidied[1:] == ["\n", "\n", "body\n"]
    assert cell_text.tidy(["# note\n", "x = 1\n"]) == ["# note\n", "x = 1\n"]


@pytest.mark.parametrize(
    "middle", ["  --procs 2 \\\n  # --nodes 2 \\", "  --procs 2 \\  # two", "  --procs 2  # it's two \\"]
)
def test_a_comment_in_a_continued_line_hides_no_later_flag(middle):
    cell = f"%%dtrain submit --name 'a #1' \\\n{middle}\n  --dry-run\nbody\n"
    found, problems = parse(cell_text.tidy(cell.splitlines(keepends=True))[0].removeprefix("%%dtrain submit"))
    assert (found.flags, found.words, problems) == (
        {"name": "a #1", "procs": "2", "dry-run": True},
        [],
        [],
    )


@pytest.mark.parametrize("typed", ["%%dtrain submit", "%%dtrain submit \\\n --new", "%%dtrain submit\nx = 1"])
def test_a_terminal_waits_for_the_cells_body(typed):
    terminal = TransformerManager()
    terminal.cleanup_transforms.append(cell_text.tidy)
    assert terminal.check_complete(typed)[0] == "incomplete"
    assert terminal.check_complete(f"{typed}\ny = 2\n\n")[0] == "complete"
