"""Names the parts of a bundle that describe its program, and reads its manifest and sweep values."""

from __future__ import annotations

import ast
import json
from pathlib import Path
from typing import Any

MANIFEST = "manifest.json"
ENTROPY = "entropy.json"  # the state of random generators that the notebook never seeded
VALUES = "values"  # the folder of pickled variables
SWEPT = "swept.json"  # a trial's parameter values: the one file in which the bundles of a sweep differ
CALL = "<call>"  # a name in angle brackets is loaded for its effect, and never bound
RETURNED = "return"  # the variable that holds what a submitted function returned


def read_manifest(bundle: Path) -> Any:
    return json.loads((bundle / MANIFEST).read_bytes())


class SweepValues:
    def __init__(self, bundle: Path) -> None:
        saved = json.loads((bundle / SWEPT).read_bytes()) if (bundle / SWEPT).exists() else []
        self.globals, self.keywords = (
            {each["name"]: _value(each) for each in saved if each["as"] == way}
            for way in ("global", "keyword")
        )
        self.arguments = [f"{each['as']}={_value(each)}" for each in saved if each["as"].startswith("-")]


def value_from(written: str) -> Any:
    """Parses the `repr` of a swept value."""
    return float(written) if written in ("inf", "-inf", "nan") else ast.literal_eval(written)


def _value(saved: dict[str, Any]) -> Any:
    value = value_from(saved["value"])
    return Path(value) if saved["is_path"] and isinstance(value, str) else value
