"""Reads a trial's parameter values from the one file in which the bundles of a sweep's trials differ."""

from __future__ import annotations

import ast
import json
from pathlib import Path
from typing import Any

SWEPT = "swept.json"


class SweepValues:
    def __init__(self, bundle: Path) -> None:
        saved = json.loads((bundle / SWEPT).read_bytes()) if (bundle / SWEPT).exists() else []
        self.globals, self.keywords = (
            {each["name"]: _value(each) for each in saved if each["as"] == way}
            for way in ("global", "keyword")
        )
        self.arguments = [f"{each['as']}={_value(each)}" for each in saved if each["as"].startswith("-")]


def value_from(written: str) -> Any:
    return float(written) if written in ("inf", "-inf", "nan") else ast.literal_eval(written)


def _value(saved: dict[str, Any]) -> Any:
    value = value_from(saved["value"])
    return Path(value) if saved["is_path"] and isinstance(value, str) else value
