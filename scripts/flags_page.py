"""Writes docs/reference/flags.md from the flags' own declarations. Usage: python -m scripts.flags_page"""

import re
from collections.abc import Iterable
from pathlib import Path

from jupyter_dtrain import backends
from jupyter_dtrain.spec.flags import Flag, flags_of
from jupyter_dtrain.views.parsing.grammar import VERBS
from jupyter_dtrain.views.parsing.help import grouped, spelling

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "flags.md"
BACKENDS = ("local", "ray", "codeflare", "dask", "vertex", "oci", "azure")
INTRODUCTION = """\
<!-- Made by `make docs` from the flags' declarations. Edit those. -->
# Flags

The flags of `submit`, except for those under "What", are also keys of [`dtrain.toml`](settings.md). Apart
from `--as`, they are also keywords of [`dtrain.submit`](python.md). A flag marked ↻ can be repeated. A flag
that the chosen backend does not support is an error, except on `local`, which says that it ignored the flag.

Sizes are always binary, so `16G`, `16GB` and `16GiB` are the same. Write a duration as `45s`, `90m`, `1h30m`,
`1:30:00`, `30d` or `2w`. A bare number means seconds. `6M` is refused, because it could mean minutes or
months: write `6min` or `180d`."""


def page() -> str:
    submit = VERBS["submit"].flags
    parts = [INTRODUCTION, "## `submit`"]
    for group, flags in grouped(submit.values()).items():
        parts += [f"### {group.capitalize()}", table(flags)]
    parts.append("## Each backend's flags")
    for name in BACKENDS:
        options = backends.load(backends.reference_to(name)).Options
        parts += [f"### [`{name}`](../how-to/backends/{name}.md)", table(flags_of(options).values())]
    parts.append("## Other verbs")
    for name, verb in VERBS.items():
        if own := [flag for flag in verb.flags.values() if flag != submit.get(flag.name)]:
            parts += [f"### `{name}`", table(own)]
    return "\n\n".join(parts) + "\n"


def table(flags: Iterable[Flag]) -> str:
    rows = [(f"`{spelling(flag)}`{' ↻' * flag.repeats}", as_markdown(flag.help)) for flag in flags]
    lines = (" | ".join(cell.replace("|", r"\|") for cell in row) for row in rows)
    return "| flag | meaning |\n|---|---|\n" + "\n".join(f"| {line} |" for line in lines)


def as_markdown(help: str) -> str:
    """Returns a flag's help with backticks around the flags, variables and placeholders in it."""
    literal = r"--[a-z-]+|\S*[<\[$~*_]\S*[^\s.,;:]"
    return re.sub(rf"`[^`]*`|({literal})", lambda found: f"`{found[1]}`" if found[1] else found[0], help)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
